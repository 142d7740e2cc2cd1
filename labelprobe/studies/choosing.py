"""Which stored runs to probe, and the controls that go beside them."""

from collections.abc import Mapping, Sequence
from typing import Any

from labelprobe.store.run import Run
from labelprobe.studies.study import Study
from perturbations import InputError


def chosen_runs(study: Study, columns: Mapping[str, Any], every_seed: bool) -> list[Run]:
    """The runs with these values. Unless they name layouts, only those that leak every time, if any does."""
    keys = {run.key for run in study.select(**columns)}
    if not keys:
        wanted = ", ".join(f"{name}={value!r}" for name, value in columns.items())
        raise InputError(f"No run has {wanted}." if columns else f"{study.out} holds no finished run.")
    seeds = [[run for run in variant.runs if run.key in keys] for panel in study.panels for variant in panel.variants]
    runs = [run for own in seeds for run in (own if every_seed or "seed" in columns else own[:1])]
    if columns.keys() & {"case", "layout", "run", "verdict"}:
        return runs
    leaking = [run for run in runs if run.record.verdict.verdict == "leak" or run.record.marking]
    return [run for run in leaking if run.spec.layout.reliability == 1] or runs


def with_controls(study: Study, runs: Sequence[Run]) -> list[Run]:
    """Add each run's `excl` baseline and its template with a random label, where the study has them."""
    keys = {run.key for run in runs} | {run.record.baseline for run in runs}
    templates = {_template(run) for run in runs}
    return [
        run
        for run in study.runs
        if run.key in keys or (run.spec.layout.reliability == 0 and _template(run) in templates)
    ]


def _template(run: Run) -> tuple[str, str]:
    return run.record.condition("layout"), run.spec.layout.train
