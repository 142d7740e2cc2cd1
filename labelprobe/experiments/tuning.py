"""A grid: trials of every point on the tuning seeds, then each cell's winner on every seed."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from labelprobe.data.task import Task
from labelprobe.encoding.compiling import in_turns
from labelprobe.experiments.plan import Planned, plan_runs
from labelprobe.report.curves import choose_points
from labelprobe.spec import RunSpec
from labelprobe.store.record import Record, Tuning


class Search:
    """A cell is a spec apart from its seed and the grid's settings. Without a grid there are no trials."""

    def __init__(
        self,
        task: Task,
        specs: Sequence[RunSpec],
        grid: Mapping[str, tuple[Any, ...]],
        seeds: Sequence[int] = (),
        arguments: Sequence[str] = (),
    ) -> None:
        task = in_turns(task) if all(spec.chat_template for spec in specs) else task
        self.task, self.arguments, self.trials = task, arguments, list[Planned]()
        self.tuning = Tuning(grid=dict(grid), seeds=tuple(sorted(set(seeds))), trial=False) if grid else None
        points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        self.untuned = plan_runs(task, [spec.model_copy(update=points[0]) for spec in specs], self.tuning, arguments)
        if self.tuning:
            tried = [spec.model_copy(update=point) for spec in specs if spec.seed in seeds for point in points]
            self.trials = plan_runs(task, tried, self.tuning.model_copy(update={"trial": True}))

    def winners(self, trials: Sequence[Record]) -> list[Planned]:
        """The runs to report. A cell whose trials all failed has none."""
        if self.tuning is None:
            return self.untuned
        chosen = choose_points(trials)
        cells = [(plan.spec, plan.condition("seed")) for plan, *_ in self.untuned]
        specs = [spec.model_copy(update=chosen[cell]) for spec, cell in cells if cell in chosen]
        planned = plan_runs(self.task, specs, self.tuning, self.arguments)
        # Each layout is tuned for itself, so it is held against the winner among the excl runs.
        excl = {plan.condition("layout", "read_at"): plan.key for plan, *_ in planned if plan.spec.is_baseline}
        baselines = [excl.get(plan.condition("layout", "read_at"), plan.baseline) for plan, *_ in planned]
        return [
            item._replace(plan=item.plan.model_copy(update={"baseline": key}))
            for item, key in zip(planned, baselines, strict=True)
        ]
