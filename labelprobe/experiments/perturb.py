"""Studies that train: `perturb`, `matrix` and `run`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from inspect import signature
from pathlib import Path
from typing import Any

from labelprobe.data.loading import load_task
from labelprobe.data.task import Task
from labelprobe.experiments.command import call, reading_arguments
from labelprobe.experiments.conducting import Machine, conduct, preview
from labelprobe.experiments.continuing import Begun
from labelprobe.experiments.designs import matrix_specs, perturb_specs, read_study
from labelprobe.experiments.preview import Preview
from labelprobe.experiments.searches import file_searches
from labelprobe.experiments.study import Study
from labelprobe.experiments.tuning import Search
from labelprobe.notices import keeping_notices
from labelprobe.spec import DEFAULT_MODEL, RunSpec
from perturbations import InputError, Layout

log = logging.getLogger("labelprobe")

WHERE = ("out", "dry_run", "export", *(field.name for field in fields(Machine)))
READING = tuple(signature(load_task).parameters)[1:]


def perturb(
    data: Any = None,
    *,
    model: str | Sequence[str] = DEFAULT_MODEL,
    head: str | None = None,
    strategies: Sequence[str] | None = None,
    cases: Iterable[int] | None = None,
    layouts: Sequence[Layout] = (),
    seeds: Iterable[int] = (42,),
    **options: Any,
) -> Any:
    """Train Cases 0-8, or `layouts`, beside the `excl` baseline, and write the report to `out`.

    `data` is a Task or anything that `load_task` reads. `options` are the fields of RunSpec, those of
    `load_task`, and `out`,
    `device`, `workers`, `scheduler`, `client`, `progress`, `dry_run` and `export`.
    Returns a Study; with `dry_run` or `export` nothing is trained, and it returns a Preview.
    """
    where = {name: options.pop(name) for name in (*WHERE, *READING) if name in options}
    specs = perturb_specs(model, head, strategies, cases, layouts, seeds, options)
    design = {"model": model, "head": head, "strategies": strategies, "cases": cases, "layouts": layouts or None}
    return _study("perturb", data, specs, {**design, "seeds": seeds, **options}, **where)


def matrix(
    data: Any = None,
    *,
    model: str | Sequence[str] = DEFAULT_MODEL,
    head: str | None = None,
    strategies: Sequence[str] | None = None,
    seeds: Iterable[int] = (42,),
    **options: Any,
) -> Any:
    """Train the eight strategies, each scored at its best checkpoint. Otherwise like `perturb`."""
    where = {name: options.pop(name) for name in (*WHERE, *READING) if name in options}
    specs = matrix_specs(model, head, strategies, seeds, options)
    design = {"model": model, "head": head, "strategies": strategies, "seeds": seeds}
    return _study("matrix", data, specs, design | options, **where)


@keeping_notices()
def run(
    study: str | Path | Mapping[str, Any],
    *,
    model: str | Sequence[str] = (),
    data: Mapping[str, Any] | None = None,
    only: Sequence[str] = (),
    trust_remote_code: bool = False,
    out: str | Path = "out",
    dry_run: bool = False,
    **machine: Any,
) -> Any:
    """Carry out a study file, or a mapping with its keys. Returns a Study, or with `dry_run` a Preview.

    `model` takes the place of the file's models, `data` gives sources by data set name, and `only` picks data sets.
    `machine` takes `device`, `workers`, `scheduler`, `client` and `progress`.
    """
    if unknown := sorted(machine.keys() - {field.name for field in fields(Machine)}):
        raise InputError(f"run has no option {unknown[0]!r}. Settings go in the study, under [settings].")
    file, folder = read_study(study), Path() if isinstance(study, Mapping) else Path(study).parent
    published = file.published_figures(folder)
    models, chosen = ([value] if isinstance(value, str | Path) else value for value in (model, only))
    begun = Begun(out, None if dry_run else Machine(**machine).dtype)
    searches = file_searches(file, folder, list(map(str, models)), data or {}, chosen, trust_remote_code, begun)
    if dry_run:
        return preview(searches)
    command = call("run", study, model=model or None, only=only or None)
    about = {"title": file.title, "published": published, **file.statistics.model_dump(exclude_unset=True)}
    return conduct(searches, out, Machine(**machine), command=command, dtypes=begun.dtypes, **about)


@keeping_notices()
def _study(
    name: str,
    data: Any,
    specs: list[RunSpec],
    arguments: Mapping[str, Any],
    out: str | Path = "out",
    dry_run: bool = False,
    export: str | Path | None = None,
    **machine: Any,
) -> Study | Preview:
    reading = {name: machine.pop(name) for name in READING if name in machine}
    if isinstance(data, Task) and reading:
        raise InputError(
            f"{next(iter(reading))}= says how to read data, and a Task is read already. Give it to load_task."
        )
    task = data if isinstance(data, Task) else load_task(data, **reading)
    trains = not dry_run and export is None
    begun = Begun(out, Machine(**machine).dtype if trains else None)
    searches = [Search(begun.task(task), begun.specs(specs), {}, arguments=reading_arguments(data, reading))]
    if trains:
        return conduct(
            searches,
            out,
            Machine(**machine),
            command=call(name, task.name, **arguments, **{k: v for k, v in reading.items() if k != "also_eval"}),
            dtypes=begun.dtypes,
        )
    shown = preview(searches)
    if export is not None:
        log.info(f"Wrote {len(shown.export(export))} files to {export}. Nothing was trained.")
    return shown
