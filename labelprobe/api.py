"""The Python twins of the commands."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from labelprobe.data.loading import load_task
from labelprobe.data.task import Task
from labelprobe.spec import DEFAULT_MODEL, RunSpec
from labelprobe.store.folder import Folder
from labelprobe.store.run import Run
from labelprobe.studies.designs import matrix_specs, perturb_specs
from labelprobe.studies.planning import plan_runs
from labelprobe.studies.preview import Preview
from labelprobe.studies.study import Study
from perturbations import Layout

if TYPE_CHECKING:
    from labelprobe.models.classifier import Classifier

log = logging.getLogger("labelprobe")

WHERE = ("out", "device", "workers", "scheduler", "client", "progress", "dry_run", "export")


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

    `data` is a Task or anything that `load_task` reads. `options` are the fields of RunSpec, and `out`,
    `device`, `workers`, `scheduler`, `client`, `progress`, `dry_run` and `export`.
    Returns a Study; with `dry_run` or `export` nothing is trained, and it returns a Preview.
    """
    where = {name: options.pop(name) for name in WHERE if name in options}
    return _study(data, perturb_specs(model, head, strategies, cases, layouts, seeds, options), **where)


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
    where = {name: options.pop(name) for name in WHERE if name in options}
    return _study(data, matrix_specs(model, head, strategies, seeds, options), **where)


def load_study(out: str | Path) -> Study:
    """Every run in an output folder."""
    return Study(out)


def load_run(folder: str | Path) -> Run:
    """One run, from its folder under `OUT/runs`."""
    return Run(folder)


def load_classifier(
    run: Run | str | Path, *, model: str | None = None, device: str = "auto", trust_remote_code: bool = False
) -> "Classifier":
    """A run's trained model, with `model`, `tokenizer`, `encode` and `scores`. Give `model` if its folder moved."""
    from labelprobe.models.restoring import restore

    return restore(run if isinstance(run, Run) else Run(run), model, device, trust_remote_code)


def predict(
    run: Run | str | Path,
    data: Any,
    *,
    text_column: str | None = None,
    config: str | None = None,
    encoding: str | None = None,
    model: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> pd.DataFrame:
    """Classify a list of texts, or any table that `load_task` reads, in the run's evaluation layout."""
    run = run if isinstance(run, Run) else Run(run)
    from labelprobe.models.restoring import restore
    from labelprobe.studies.predicting import prediction_table, read_texts

    rows, texts = read_texts(data, text_column, config, encoding)
    return prediction_table(restore(run, model, device, trust_remote_code, texts), run.classes, rows, texts)


def _study(
    data: Any,
    specs: list[RunSpec],
    out: str | Path = "out",
    device: str = "auto",
    workers: int = 1,
    scheduler: str | None = None,
    client: Any = None,
    progress: bool = True,
    dry_run: bool = False,
    export: str | Path | None = None,
) -> Study | Preview:
    task = data if isinstance(data, Task) else load_task(data)
    planned = plan_runs(task, specs)
    for notice in dict.fromkeys(notice for item in planned for notice in item.plan.notices):
        if notice not in task.notices:
            log.warning(notice)
    if dry_run or export is not None:
        preview = Preview(planned)
        if export is not None:
            log.info(f"Wrote {len(preview.export(export))} files to {export}. Nothing was trained.")
        return preview

    from labelprobe.studies.cluster import connected
    from labelprobe.studies.executing import execute

    execute(planned, Folder(out, create=True), device, progress, connected(workers, scheduler, client))
    study = Study(out, {item.plan.key for item in planned})
    study.write_report()
    if study.failures:
        log.warning(f"{len(study.failures)} of {len(planned)} runs failed.")
    if study.other_runs:
        log.warning(f"results.csv and report.html also cover the {study.other_runs} other runs in {out}.")
    return study
