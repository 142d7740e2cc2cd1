"""`audit`: somebody else's training set-up, before it trains."""

from collections.abc import Sized
from pathlib import Path
from typing import Any

from labelprobe.auditing.batches import gather, read_rows
from labelprobe.auditing.judging import MAX_ROWS, audit_batches, nothing_left
from labelprobe.auditing.result import Audit
from labelprobe.auditing.subject import Subject, same_random_state
from labelprobe.auditing.trainers import TrainingLoop, loop_of
from labelprobe.encoding.vocabulary import IGNORED
from labelprobe.models.foreign import is_saved_classifier, load_foreign, tokenizer_of
from perturbations import InputError


def audit(
    model: Any,
    batches: Any = None,
    *,
    tokenizer: Any = None,
    eval_batches: Any = None,
    answer_after: str | None = None,
    max_rows: int = MAX_ROWS,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Audit:
    """Judge a Trainer, or a model and its batches. Nothing is trained, and nothing is changed.

    `batches` and `eval_batches` are a DataLoader, batches or single rows with `input_ids` (and for training `labels`),
    or a JSON Lines file of rows. `answer_after` is the text before the answer, for a loss on every token.
    `model` may be a name too, and is then loaded on `device`.
    """
    loop, has_stand_in_head = TrainingLoop(), False
    with same_random_state():
        if hasattr(model, "get_train_dataloader"):
            trainer, model = model, model.model
            if batches is None and trainer.train_dataset is None:
                raise InputError("The trainer has no train_dataset to audit.")
            dataset = trainer.train_dataset if batches is None else None
            loop = loop_of(trainer.args, dataset, trainer)
            if isinstance(dataset, Sized) and not len(dataset):
                return nothing_left(loop)
            batches = trainer.get_train_dataloader() if batches is None else batches
            own = trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None)
            tokenizer = tokenizer_of(model, tokenizer, *own)
        elif batches is None:
            raise InputError("Give a Trainer, or a model and its batches: lp.audit(model, batches, tokenizer=...).")
        elif isinstance(model, str | Path):
            batches = read_rows(batches) if isinstance(batches, str | Path) else batches
            batches = batches if hasattr(batches, "__len__") else list(batches)
            outputs = _outputs(batches)
            model, own = load_foreign(str(model), None, device, trust_remote_code, outputs)
            tokenizer = tokenizer_of(model, tokenizer, own)
            has_stand_in_head = outputs is not None and not is_saved_classifier(model.config)
        subject = Subject(model, tokenizer_of(model, tokenizer), loop, has_stand_in_head)
        return audit_batches(subject, batches, eval_batches, answer_after, max_rows)


def _outputs(batches: Any) -> int | None:
    """Rows with one label, or a row of values, call for a sequence classifier. Its head's size does not matter."""
    values = [batch.values for batch in gather(batches, 100).batches if "labels" in batch.values]
    per_token = [own["labels"].shape == own["input_ids"].shape or (own["labels"] == IGNORED).any() for own in values]
    return 2 if 2 * sum(per_token) < len(per_token) or any(own["labels"].ndim == 1 for own in values) else None
