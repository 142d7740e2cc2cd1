"""`examine`: the measurements, the deeper probes and the report for a model that was trained elsewhere."""

from collections.abc import Collection, Mapping, Sequence
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from labelprobe.data.loading import load_held_out, load_task, without_made_splits
from labelprobe.data.task import Task
from labelprobe.examining.inputs import Examined, as_served
from labelprobe.examining.marker_checks import check_marker
from labelprobe.experiments.command import call, reading_arguments
from labelprobe.experiments.job import unmeasured
from labelprobe.experiments.plan import MarkerOptions
from labelprobe.experiments.probing import probe_runs
from labelprobe.experiments.study import Study
from labelprobe.models.foreign import working_copy
from labelprobe.notices import keeping_notices
from labelprobe.probes.deeper import PROBES, probe_names
from labelprobe.probes.deeper.probe import ProbeOptions
from labelprobe.probes.measuring import Trained, measured_files
from labelprobe.scanning.reading import TICKETS
from labelprobe.store.folder import Folder
from labelprobe.store.run import Run
from perturbations import InputError, Layout
from perturbations.errors import listing
from perturbations.wording import read_wording

READING = tuple(signature(load_task).parameters)[1:]
SETTINGS = (
    *("head", "instruction", "read_at", "pooling", "chat_template", "max_length", "language", "wording"),
    *("eval_rows", "probe_rows", "seed"),
)


@keeping_notices()
def examine(
    model: Any,
    tokenizer: Any,
    task: Any,
    layout: Layout | None = None,
    *,
    adapter: str | Path | None = None,
    model_classes: Sequence[str] | None = None,
    marker: str | None = None,
    marker_column: str | None = None,
    served_as: str | None = None,
    eval: Any = None,
    probes: Sequence[str] | None = None,
    texts: int | None = None,
    split: str | None = None,
    out: str | Path = "out",
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Study:
    """Measure `model` on `task`, given the `layout` that it was trained with. Nothing is trained or changed.

    `model` is a Transformers or PEFT model, or a name, which is loaded with `adapter` on `device`.
    With `tokenizer=None` it is the model's own. `model_classes` names a sequence classifier's outputs in turn.
    `settings` are those of RunSpec that shape inputs and samples, and those of `load_task`. Data without splits is
    scored whole, as rows that the model has not seen.

    `marker` ("auto" for the scan's, or a regular expression) or `marker_column` names a label in disguise in the data.
    It is then what is measured, no layout is needed, and the run's `conditions()` say whether the model leans on it.
    `served_as` is what a live system puts in its place; or that is learnt from the unlabelled rows of `eval`.
    """
    wanted = MarkerOptions(marker, marker_column, served_as, eval)
    reading, settings = split_settings("examine", task, settings, SETTINGS)
    names = [name for name in probe_names(probes) if not PROBES[name].needs_training]
    options = ProbeOptions.checked({"texts": texts, "split": split})
    arguments = reading_arguments(task, reading)
    if isinstance(task, Task):
        task = without_made_splits(task)
    else:
        task = load_held_out(TICKETS if wanted and task is None else task, **{"raw": True, **reading})
    asked = {"layout": layout, "marker": marker, "marker_column": marker_column, "model_classes": model_classes}
    command = call("examine", task.name, **asked, probes=probes, **settings)
    loaded = working_copy(model, tokenizer, adapter, device, trust_remote_code)
    examined = as_served(
        loaded.model.float(), loaded.tokenizer, task, layout, wanted, settings, model_classes, arguments
    )
    check_marker(examined.classifier, examined.planned.task, wanted)
    folder = Folder(out, create=True)
    folder.describe(command)
    run = _stored(examined, folder)
    if names:
        probe_runs([run], names, options, progress, given=examined.classifier)
    folder.keep_notices(command)
    study = Study(out, {run.key})
    study.write_report()
    return study


def split_settings(
    function: str, data: Any, options: Mapping[str, Any], allowed: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that say how to read `data`, and the settings."""
    reading = {name: value for name, value in options.items() if name in READING and not isinstance(data, Task)}
    settings = {name: value for name, value in options.items() if name not in reading}
    if unknown := [name for name in settings if name not in allowed]:
        raise InputError(f"{function} has no setting {listing(unknown)} here. It takes {listing(allowed) or 'none'}.")
    if isinstance(settings.get("wording"), str | PathLike):
        settings["wording"] = read_wording(settings["wording"])
    return reading, settings


def _stored(examined: Examined, folder: Folder) -> Run:
    """A run without weights."""
    plan, task, _ = examined.planned
    folder.add_task(plan.data.sample, task)
    with folder.lock(plan.fit):
        if splits := unmeasured(folder.run(plan.key), plan, task) if folder.has(plan.key) else task.held_out:
            untrained = Trained(None, pd.DataFrame(), {})
            folder.add_run(plan.key, measured_files(examined.classifier, plan, task, splits, {}, untrained))
    return folder.run(plan.key)
