"""`WatchCallback`: how far a model leans on a marker, step by step, while a Trainer trains it."""

import sys
from collections.abc import Mapping, Sequence
from copy import copy
from statistics import median
from time import perf_counter
from traceback import walk_stack
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from labelprobe.auditing.subject import same_random_state
from labelprobe.examining.inputs import InputKeywords, as_served, held_out_task, marker_or_label, split_keywords
from labelprobe.examining.marker_checks import check_inputs
from labelprobe.models.foreign import Loaded, unwrapped, working_copy
from labelprobe.notices import Notice, keeping_notices, log
from labelprobe.probing.gauge import Gauge
from perturbations import InputError, Layout
from perturbations.errors import RunError

PREFIX = "labelprobe/"
TIME_SHARE = 0.04  # Of the training's own time. The rest of 5% is for misjudging that.
# A check passes over a row about four times, and training about three. So some ten checks fit into the time.
EXAMPLES_A_ROW = 300
LEAST_ROWS, MOST_ROWS, LEAST_A_CLASS = 32, 256, 2
TRAINER_ROWS = 1000  # From which it is learnt how the labels are written.
TIMED_STEPS = 50


class WatchCallback(TrainerCallback):
    """Logs how far the model leans on a marker as it trains, through the Trainer's own loggers.

    The training's result is the same with it as without. `history` has every check.

    Args:
        data: A Task, or anything that `load_task` reads. Its validation rows are scored, or else its test rows.
        layout, tokenizer, model_classes: As for `examine`. The tokenizer is by default the Trainer's.
        marker, marker_column, served_as, eval: As for `examine`. By default the marker is the scan's.
        rows: How many rows a check scores. By default 32 to 256, the more the longer the training is.
        every: The steps between two checks. By default as few as keep their time under 5% of the training's.
        **options: The keywords of `load_task`, and the settings that shape inputs.
    """

    def __init__(
        self,
        data: Any,
        layout: Layout | None = None,
        *,
        tokenizer: Any = None,
        model_classes: Sequence[str] | None = None,
        marker: str | None = None,
        marker_column: str | None = None,
        served_as: str | None = None,
        eval: Any = None,
        rows: int | None = None,
        every: int | None = None,
        **options: Unpack[InputKeywords],
    ) -> None:
        if any(number is not None and number < 1 for number in (rows, every)):
            raise InputError("rows and every are numbers above 0.")
        if "dtype" in options:
            raise InputError("WatchCallback measures the weights that are in training, as they are. Leave out dtype.")
        reading, self._settings = split_keywords(data, options)
        self._task = held_out_task(data, reading, layout)
        self._wanted = marker_or_label(layout, marker, marker_column, served_as, eval)
        self._layout, self._tokenizer, self._model_classes = layout, tokenizer, model_classes
        self._rows, self._every = rows, every
        self._checks: list[dict[str, float]] = []
        self._gauge: Gauge | None = None
        self._shared: list[tuple[Tensor, Tensor]] = []

    @property
    def history(self) -> pd.DataFrame:
        """A row for each check of the last training: its `step`, and what was logged."""
        return pd.DataFrame(self._checks)

    @keeping_notices()
    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        started, model = perf_counter(), given["model"]
        if args.fsdp or any(hasattr(weights, "ds_id") for weights in model.parameters()):
            raise InputError("WatchCallback needs the whole model in one process, and FSDP and ZeRO-3 shard it.")
        self._checks, self._gauge = [], None
        if not state.is_world_process_zero:
            return
        examples = state.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        least = max(LEAST_ROWS, LEAST_A_CLASS * len(self._task.classes))
        rows = self._rows or max(least, min(MOST_ROWS, examples // EXAMPLES_A_ROW))
        with same_random_state(args.device):
            processor = given.get("processing_class") if self._tokenizer is None else self._tokenizer
            loaded = working_copy(model, getattr(processor, "tokenizer", processor))
            self._gauge = self._new_gauge(loaded, _trainer_rows(given.get("train_dataloader")), rows)
        pairs = zip(loaded.model.parameters(), unwrapped(model)[0].parameters(), strict=True)
        self._shared = [(ours, theirs) for ours, theirs in pairs if theirs.requires_grad]
        self._schedule = _Schedule(state.global_step, state.max_steps, self._every, perf_counter() - started)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._gauge and self._schedule.last is None:  # Only now have all loggers been started.
            self._check(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._gauge and self._schedule.is_due(state.global_step):
            self._check(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """The last step is checked here, since by the end of training the loggers are closed."""
        if self._gauge and control.should_training_stop and self._schedule.last != state.global_step:
            self._check(args, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._gauge, self._shared = None, []  # They would keep the weights in memory.

    def _new_gauge(self, loaded: Loaded, taught: list[Mapping[str, Any]], rows: int) -> Gauge:
        settings = {**self._settings, "eval_rows": rows, "train_per_class": LEAST_ROWS}
        planned, classifier = as_served(
            loaded, self._task, self._layout, self._wanted, settings, self._model_classes, taught=taught
        )
        split = planned.task.splits[planned.task.held_out[0]]
        check_inputs(classifier, split, self._wanted)
        return Gauge(classifier, split, planned.task.classes)

    def _check(self, args: Any, state: Any, control: Any) -> None:
        assert self._gauge is not None
        started = perf_counter()
        for ours, theirs in self._shared:  # Some optimizers give a parameter a new tensor.
            ours.data = theirs.data
        try:
            with same_random_state(args.device):
                values = self._gauge.measure()
        except (RunError, RuntimeError, MemoryError) as error:  # No check is worth the training.
            log.warning(Notice("check-failed", step=state.global_step, cause=str(error).partition("\n")[0]))
        else:
            self._checks.append({"step": state.global_step, **values})
            logs = {PREFIX + name: value for name, value in values.items() if not np.isnan(value)}
            # Trainer.log would add to the history, and on_log would call off the log that is due at this step.
            with same_random_state(args.device):
                _handler().call_event("on_log", args, state, copy(control), logs=logs)
        self._schedule.checked(state.global_step, perf_counter() - started)


class _Schedule:
    """Spreads as many checks over the steps that are left as the time allows. `spent` is in seconds."""

    def __init__(self, first: int, final: int, every: int | None, spent: float) -> None:
        self.first, self.final, self.every, self.spent = first, final, every, spent
        self.last: int | None = None
        self._step_seconds: list[float] = []
        self._check_seconds, self._since = 0.0, perf_counter()

    def checked(self, step: int, seconds: float) -> None:
        self.last, self.spent, self._check_seconds, self._since = step, self.spent + seconds, seconds, perf_counter()

    def is_due(self, step: int) -> bool:
        """To be asked once after each step."""
        if self.every:
            return step % self.every == 0
        now, last = perf_counter(), self.last or self.first
        self._step_seconds, self._since = [*self._step_seconds[-TIMED_STEPS:], now - self._since], now
        # The first steps are slow, as is one after an evaluation or a save.
        allowed = TIME_SHARE * median(self._step_seconds) * (self.final - self.first) - self.spent
        checks = allowed // self._check_seconds
        return len(self._step_seconds) > 2 and checks > 1 and step - last >= (self.final - last) / checks


def _trainer_rows(loader: Any) -> list[Mapping[str, Any]]:
    """Some of the rows, if they are tokenized. A stream is left alone, since it may be there to read only once."""
    dataset = getattr(loader, "dataset", None)
    if dataset is None or isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
        return []
    places = np.random.RandomState(0).permutation(len(dataset))[:TRAINER_ROWS]
    return [row for at in places.tolist() if isinstance(row := dataset[at], Mapping) and "input_ids" in row]


def _handler() -> CallbackHandler:
    """The one that is calling. A callback is given neither the Trainer nor its loggers."""
    callers = (frame.f_locals.get("self") for frame, _ in walk_stack(sys._getframe()))
    return next(caller for caller in callers if isinstance(caller, CallbackHandler))
