"""Progress on standard error: bars in a terminal or notebook, and a line for each run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from labelprobe.store.record import Plan

MEASURING_STEPS = 12  # What measuring one run costs, roughly, in training steps.


def describe(plan: Plan) -> str:
    spec = plan.spec
    return f"{spec.model.rstrip('/').rpartition('/')[2]} {spec.strategy} {spec.layout.name} seed {spec.seed}"


def steps_of(plan: Plan) -> int:
    return plan.spec.steps(plan.data.rows["train"])


class Tracker:
    """Follows a study's fits. `steps` has the training steps that each one still needs."""

    def __init__(self, bars: Progress, steps: dict[str, int], plans: Sequence[Plan]) -> None:
        self.bars, self.steps = bars, steps
        self.done = dict.fromkeys(steps, 0)
        self.runs, self.finished = len(plans), 0
        self.total = sum(steps.values()) + MEASURING_STEPS * len(plans)
        self.study = bars.add_task("study", total=self.total)
        self.fit = bars.add_task("", visible=False)
        self.started = monotonic()

    def start(self, plan: Plan) -> None:
        self.bars.reset(self.fit, total=steps_of(plan), description=describe(plan), visible=True)

    def step(self, plan: Plan, step: int) -> None:
        self.done[plan.fit] = min(step, self.steps[plan.fit])
        self.bars.update(self.fit, completed=step)
        self.bars.update(self.study, completed=self._completed)

    def finish(self, plan: Plan, result: str) -> None:
        self.done[plan.fit] = self.steps[plan.fit]
        self.finished += 1
        self.bars.update(self.study, completed=self._completed)
        left = (monotonic() - self.started) * (self.total / self._completed - 1)
        remaining = f" ({timedelta(seconds=round(left))} left)" if self.finished < self.runs else ""
        if not self.bars.disable and not self.bars.console.is_jupyter:
            line = f"[{self.finished}/{self.runs}] {describe(plan)}: {result}{remaining}"
            self.bars.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @property
    def _completed(self) -> int:
        return sum(self.done.values()) + MEASURING_STEPS * self.finished


@contextmanager
def tracking(steps: dict[str, int], plans: Sequence[Plan], show: bool) -> Iterator[Tracker]:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        disable=not show,
        refresh_per_second=2,
        speed_estimate_period=600,
    ) as bars:
        yield Tracker(bars, steps, plans)
