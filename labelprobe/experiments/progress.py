"""Progress on standard error: bars in a terminal or notebook, and a line for each run."""

from collections.abc import Sequence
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

from labelprobe.report.panels import short_model
from labelprobe.store.record import Plan

MEASURING_STEPS = 12  # What measuring one run costs, roughly, in training steps.


def describe(plan: Plan) -> str:
    spec = plan.spec
    point = "".join(f", {name} {getattr(spec, name)}" for name in plan.tuning.grid) if plan.tuning else ""
    return f"{short_model(spec.model)} {spec.strategy} {spec.layout.name} seed {spec.seed}{point}"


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
        self.bars.update(self.fit, completed=step)
        self.advance(plan.fit, step)

    def advance(self, fit: str, step: int) -> None:
        """Word from a cluster may come late, or be of another study's fit."""
        if fit in self.steps:
            self.done[fit] = max(self.done[fit], min(step, self.steps[fit]))
            self.bars.update(self.study, completed=self._completed)

    def finish(self, plan: Plan, result: str) -> None:
        self.done[plan.fit] = self.steps[plan.fit]
        self.finished += 1
        self.bars.update(self.study, completed=self._completed)
        left = (monotonic() - self.started) * (self.total / self._completed - 1)
        remaining = f" ({timedelta(seconds=round(left))} left)" if self.finished < self.runs else ""
        print_line(self.bars, f"[{self.finished}/{self.runs}] {describe(plan)}: {result}{remaining}")

    @property
    def _completed(self) -> int:
        return sum(self.done.values()) + MEASURING_STEPS * self.finished


def bars(show: bool) -> Progress:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    return Progress(
        *columns, console=console, transient=True, disable=not show, refresh_per_second=2, speed_estimate_period=600
    )


def print_line(progress: Progress, line: str) -> None:
    if not progress.disable and not progress.console.is_jupyter:
        progress.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
