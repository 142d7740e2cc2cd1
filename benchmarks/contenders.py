"""Ways to train on the same examples: ours, and those of public tools. Each returns its seconds."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

from labelprobe.encoding.vocabulary import IGNORED
from labelprobe.experiments.plan import Planned
from labelprobe.models.backbone import shared_backbone
from labelprobe.models.classifier import Classifier, longest_in
from labelprobe.models.heads import HEADS
from labelprobe.models.methods.adapters import Lora
from labelprobe.models.training import Batches, Fit

Rows = list[dict[str, Any]]


def ours(planned: Planned, steps: int, device: str) -> float:
    plan, task, pretrained = planned
    backbone = shared_backbone(pretrained, device, plan.spec.dtype)
    with Classifier(backbone, plan.spec, plan.prompt, longest_in(planned.task, plan.prompt, pretrained)) as classifier:
        fit = Fit(classifier, task)
        with fit.training():
            for _ in range(steps):
                fit.step()
    return fit.state.tally.seconds


def public_tools(planned: Planned, steps: int, device: str, precision: str) -> dict[str, Callable[[], float]]:
    """The baseline and a packing peer on our batches, and length-grouped peers scaled to as many real tokens."""
    rows, grouped = examples(planned, steps), _length_grouped(planned, steps)
    scale, where = count_tokens(rows) / count_tokens(grouped), (device, precision)
    contenders: dict[str, Callable[[], float]] = {
        "Trainer": partial(trainer_seconds, planned, rows, *where),
        "Trainer, by length": lambda: scale * trainer_seconds(planned, grouped, *where),
    }
    if planned.pretrained.architecture.generates and planned.plan.spec.head == "voc":
        contenders["SFTTrainer, by length"] = lambda: scale * _sft_trainer(planned, grouped, *where, packed=False)
        contenders["SFTTrainer, packed"] = partial(_sft_trainer, planned, rows, *where, packed=True)
    return contenders


def fastest_precision(planned: Planned, steps: int, device: str) -> str:
    """Where we take bfloat16, Trainer gets the best of float32, bfloat16 weights and mixed precision."""
    if planned.plan.spec.dtype != "bfloat16":
        return "float32"
    rows = examples(planned, steps)
    return min(
        ("float32", "bfloat16", "mixed"),
        key=lambda precision: min(trainer_seconds(planned, rows, device, precision) for _ in range(2)),
    )


def count_tokens(rows: Rows) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def _length_grouped(planned: Planned, steps: int) -> Rows:
    """Evenly spaced batches of a sorted group of 50, which is the size that Trainer sorts."""
    size = planned.plan.spec.batch_size
    group = sorted(examples(planned, 50), key=lambda row: len(row["input_ids"]))
    starts = [size * int(50 * (at + 0.5) / steps) for at in range(steps)]
    return [row for start in starts for row in group[start : start + size]]


def examples(planned: Planned, steps: int) -> Rows:
    plan, task, pretrained = planned
    batches = Batches(plan.spec, plan.prompt, pretrained.vocabulary, task.splits["train"])
    return [
        HEADS[plan.spec.head].supervised(plan.prompt, encoded, gold)
        for inputs, targets in (batches[step] for step in range(steps))
        for encoded, gold in zip(inputs, targets.tolist(), strict=True)
    ]


class _Stopwatch(transformers.TrainerCallback):
    """Times the steps alone, without setting up or saving."""

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.started = perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.seconds = perf_counter() - self.started


def trainer_seconds(planned: Planned, rows: Rows, device: str, precision: str) -> float:
    model = _adapted(planned, device, precision)
    with TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(**_arguments(planned, folder, device, precision))
        collate = partial(_collate, pad_id=model.config.pad_token_id)
        return _timed(transformers.Trainer(model, arguments, data_collator=collate, train_dataset=rows))


def trainer_evaluation_seconds(planned: Planned, rows: Rows, device: str, precision: str) -> float:
    model = _adapted(planned, device, precision)
    with TemporaryDirectory() as folder:
        options = {"per_device_eval_batch_size": planned.plan.spec.batch_size, "prediction_loss_only": True}
        arguments = transformers.TrainingArguments(**_arguments(planned, folder, device, precision), **options)
        trainer = transformers.Trainer(
            model, arguments, data_collator=partial(_collate, pad_id=model.config.pad_token_id)
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer.evaluate(rows)["eval_runtime"]


def _sft_trainer(planned: Planned, rows: Rows, device: str, precision: str, packed: bool) -> float:
    import datasets
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    logging.getLogger("trl").setLevel(logging.ERROR)
    with TemporaryDirectory() as folder:
        options = {"activation_checkpointing": False, "padding_free": packed, "max_length": None}
        trainer = SFTTrainer(
            _adapted(planned, device, precision),
            SFTConfig(**_arguments(planned, folder, device, precision), **options),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(planned.plan.spec.model),
        )
        return _timed(trainer)


def _adapted(planned: Planned, device: str, precision: str) -> Any:
    plan, task, pretrained = planned
    backbone = shared_backbone(pretrained, device, plan.spec.dtype)
    config: LoraConfig = Lora.config(backbone, plan.spec)
    options = {"dtype": precision.replace("mixed", "float32"), "pad_token_id": backbone.pad_id}
    if plan.spec.head == "lab":
        auto, config.task_type = transformers.AutoModelForSequenceClassification, "SEQ_CLS"
        options["num_labels"] = len(task.classes)
    else:
        auto = pretrained.language_model_class
    model = auto.from_pretrained(plan.spec.model, **options)
    model.config.use_cache = False
    return get_peft_model(model, config)


def _arguments(planned: Planned, folder: str, device: str, precision: str) -> dict[str, Any]:
    spec = planned.plan.spec
    return {
        "output_dir": folder,
        "per_device_train_batch_size": spec.batch_size,
        "learning_rate": spec.lr,
        "weight_decay": spec.weight_decay,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "bf16": precision == "mixed",
        "use_cpu": device == "cpu",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _timed(trainer: Any) -> float:
    stopwatch = _Stopwatch()
    trainer.add_callback(stopwatch)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return stopwatch.seconds


def _collate(rows: Rows, pad_id: int) -> dict[str, torch.Tensor]:
    def padded(sequences: Sequence[Sequence[int]], fill: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(values) for values in sequences], batch_first=True, padding_value=fill)

    ids, labels = [row["input_ids"] for row in rows], [row["labels"] for row in rows]
    return {
        "input_ids": padded(ids, pad_id),
        "attention_mask": padded([[1] * len(row) for row in ids], 0),
        "labels": torch.tensor(labels) if isinstance(labels[0], int) else padded(labels, IGNORED),
    }
