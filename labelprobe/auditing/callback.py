"""An audit at the start of Trainer.train()."""

import warnings
from typing import Any

from transformers import TrainerCallback

from labelprobe.auditing.judging import MAX_ROWS, audit_batches
from labelprobe.auditing.result import Audit
from labelprobe.auditing.subject import Subject
from labelprobe.auditing.trainers import loop_of
from labelprobe.models.foreign import tokenizer_of
from perturbations import InputError


class AuditCallback(TrainerCallback):
    """Warns of a fault or a note before the first step, or with `stop` raises InputError on a fault.

    `result` keeps the audit.
    """

    def __init__(
        self,
        *,
        stop: bool = False,
        tokenizer: Any = None,
        eval_batches: Any = None,
        answer_after: str | None = None,
        max_rows: int = MAX_ROWS,
    ) -> None:
        self.stop, self._tokenizer, self._options = stop, tokenizer, (eval_batches, answer_after, max_rows)
        self.result: Audit | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        model = given["model"]
        tokenizer = tokenizer_of(model, self._tokenizer, given.get("processing_class"))
        loader = given["train_dataloader"]
        loop = loop_of(args, getattr(loader, "dataset", None))
        self.result = audit_batches(Subject(model, tokenizer, loop), loader, *self._options)
        if self.stop and self.result.has_fault:
            # Trainer looks at its stop flag only after a step.
            raise InputError(f"The audit stopped training. {self.result}")
        if self.result.verdict != "safe" or self.result.notes:
            warnings.warn(f"labelprobe audit. {self.result}", stacklevel=2)
