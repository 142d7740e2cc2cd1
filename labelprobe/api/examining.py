"""`examine`: the measurements, the deeper probes and the report for a model that was trained elsewhere."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from labelprobe.api.probing import probe_names
from labelprobe.api.training import READING
from labelprobe.data.held_out import load_held_out, without_made_splits
from labelprobe.data.task import Task
from labelprobe.encoding.turns import in_turns
from labelprobe.models.classifier import Classifier
from labelprobe.models.foreign import is_classifier, load_foreign, tokenizer_of, unwrapped
from labelprobe.probes.deeper import PROBES
from labelprobe.probes.deeper.probe import ProbeOptions
from labelprobe.running.examining import plan_examination, store_examination, working_copy
from labelprobe.running.markers import MarkerOptions, fields_of, scanned
from labelprobe.running.planning import Planned
from labelprobe.running.probing import probe_runs
from labelprobe.scanning.reading import TICKETS
from labelprobe.store.folder import Folder
from labelprobe.studies.command import call
from labelprobe.studies.study import Study
from perturbations import InputError, Layout, baseline
from perturbations.errors import listing
from perturbations.wording import read_wording

log = logging.getLogger("labelprobe")

SETTINGS = (
    *("head", "instruction", "read_at", "pooling", "chat_template", "max_length", "language", "wording"),
    *("eval_rows", "probe_rows", "seed"),
)


def examine(
    model: Any,
    tokenizer: Any,
    task: Any,
    layout: Layout | None = None,
    *,
    adapter: str | Path | None = None,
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
    With `tokenizer=None` it is the model's own. `settings` are those of RunSpec that shape inputs and samples,
    and those of `load_task`. Data without splits is scored whole, as rows that the model has not seen.

    `marker` ("auto" for the scan's, or a regular expression) or `marker_column` names a label in disguise in the data.
    It is then what is measured, no layout is needed, and the run's `conditions()` say whether the model leans on it.
    `served_as` is what a live system puts in its place; or that is learnt from the unlabelled rows of `eval`.
    """
    wanted = MarkerOptions(marker, marker_column, served_as, eval)
    reading, settings = split_settings("examine", task, settings, SETTINGS)
    names = [name for name in probe_names(probes) if not PROBES[name].needs_training]
    options = ProbeOptions.checked({"texts": texts, "split": split})
    if isinstance(task, Task):
        task = without_made_splits(task)
    else:
        source = TICKETS if wanted and task is None else task
        task = load_held_out(source, **{"raw": bool(wanted), **reading})
        if isinstance(layout, Layout) and not wanted:
            task = _with_trimmed_leaks(task, source, reading, layout)
    command = call(
        "examine", task.name, layout=layout, marker=marker, marker_column=marker_column, probes=probes, **settings
    )
    loaded = foreign_model(model, tokenizer, adapter, device, trust_remote_code)
    item, examined = marked_examination(*loaded, task, layout, wanted, settings)
    folder = Folder(out, create=True)
    folder.describe(command)
    run = store_examination(item, examined, folder)
    if names:
        probe_runs([run], names, options, progress, given=examined)
    study = Study(out, {run.key})
    study.write_report()
    return study


def _with_trimmed_leaks(task: Task, source: Any, reading: Mapping[str, Any], layout: Layout) -> Task:
    """Texts are trimmed as they are read, but the model may have been trained on a final line break."""
    disabled, log.disabled = log.disabled, True  # The reader's notices have been given once.
    try:
        raw = load_held_out(source, **{**reading, "raw": True})
    finally:
        log.disabled = disabled
    fields = fields_of(task, layout)
    if raw.fingerprint == task.fingerprint or scanned(task, fields).at("leak"):
        return task
    notices = [
        f"The data leaks. {found.message} That is trimmed from the rows scored here. Test it with --marker auto."
        for found in scanned(raw, fields).at("leak")
    ]
    for notice in notices:
        log.warning(notice)
    return replace(task, notices=(*task.notices, *notices))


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


def foreign_model(
    model: Any, tokenizer: Any, adapter: str | Path | None, device: str, trust_remote_code: bool
) -> tuple[Any, Any]:
    """A working copy of the model, and its tokenizer."""
    if isinstance(model, str | Path):
        model, own = load_foreign(str(model), adapter, device, trust_remote_code)
    elif adapter is None:
        model, own = working_copy(model), None
    else:
        raise InputError("adapter= goes with a model's name. Give a loaded model with its adapter on.")
    return model, tokenizer_of(model, tokenizer, own)


def marked_examination(
    model: Any, tokenizer: Any, task: Task, layout: Layout | None, wanted: MarkerOptions, settings: Mapping[str, Any]
) -> tuple[Planned, Classifier]:
    """Find the marker, if one is wanted, and how the model reads its rows. Says what had to be assumed."""
    if layout is None and not wanted:
        raise InputError("Give the --template that the model was trained on, or --marker auto to test a marker.")
    if not isinstance(layout, Layout | None):
        raise InputError('layout takes a Layout, such as Layout("mine", "{text} Answer: {label}").')
    said = set(task.notices)
    if settings.get("chat_template") or (layout is None and not is_classifier(unwrapped(model)[1])):
        task = in_turns(task)
    marking = wanted.marking(task, layout or baseline("lab")) if wanted else None
    item, examined = plan_examination(model, tokenizer, task, {**settings, "layout": layout}, marking)
    for notice in item.plan.notices:
        if notice not in said:
            log.warning(notice)
    return item, examined
