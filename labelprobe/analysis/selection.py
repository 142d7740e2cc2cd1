"""Choosing among the points of a grid. Trials have no test scores, so none can play a part."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import pandas as pd

from labelprobe.analysis.naming import inputs_key
from labelprobe.store.record import Record

Point = tuple[tuple[str, Any], ...]


def choose_points(trials: Sequence[Record]) -> dict[str, dict[str, Any]]:
    """For each cell, the point with the best mean validation macro-F1; of equals, the first in the grid.

    A point that failed on any tuning seed is out, or its mean would be that of its lucky seeds.
    """
    chosen = {}
    for cell, points in _by_cell(trials).items():
        complete = {point: runs for point, runs in points.items() if len(runs) == len(_tuning(runs[0]).seeds)}
        if complete:
            best = min(complete, key=lambda point: (-_score(complete[point]), _place(complete[point][0])))
            chosen[cell] = dict(best)
    return chosen


def tuning_table(trials: Sequence[Record]) -> pd.DataFrame:
    """A row for each cell and point."""
    by_inputs: dict[str, list[Record]] = defaultdict(list)
    for trial in trials:
        by_inputs[inputs_key(trial)].append(trial)
    return pd.DataFrame([row for alike in by_inputs.values() for row in _tuning_rows(alike)])


def _tuning_rows(trials: Sequence[Record]) -> list[dict[str, Any]]:
    chosen, rows = choose_points(trials), []
    for cell, points in _by_cell(trials).items():
        for point, runs in sorted(points.items(), key=lambda item: _place(item[1][0])):
            spec = runs[0].spec
            rows.append(
                {
                    "data": runs[0].data.name,
                    **{name: getattr(spec, name) for name in ("model", "strategy", "instruction")},
                    "layout": spec.layout.name,
                    "train_rows": runs[0].data.rows["train"],
                    **dict(point),
                    "seeds": len(runs),
                    "validation_macro_f1": _score(runs),
                    "chosen": chosen.get(cell) == dict(point),
                }
            )
    return rows


def _by_cell(trials: Sequence[Record]) -> dict[str, dict[Point, list[Record]]]:
    cells: dict[str, dict[Point, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        point = tuple((name, getattr(trial.spec, name)) for name in _tuning(trial).grid)
        cells[trial.condition("seed")][point].append(trial)
    return cells


def _tuning(trial: Record) -> Any:
    return trial.tuning


def _place(trial: Record) -> list[int]:
    return [values.index(getattr(trial.spec, name)) for name, values in _tuning(trial).grid.items()]


def _score(runs: Sequence[Record]) -> float:
    return fmean(run.measures["validation"].macro_f1 for run in runs)
