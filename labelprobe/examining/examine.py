"""`examine`: the measurements, the deeper probes and the report for a model that was trained elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from labelprobe.data.loading import TICKETS
from labelprobe.examining.inputs import Examined, InputKeywords, as_served, held_out_task, split_keywords
from labelprobe.examining.marker_checks import check_marker
from labelprobe.experiments.command import call, reading_arguments
from labelprobe.experiments.job import unmeasured
from labelprobe.experiments.plan import MarkerOptions
from labelprobe.experiments.probe import probe_runs
from labelprobe.experiments.study import Study
from labelprobe.models.foreign import working_copy
from labelprobe.notices import keeping_notices
from labelprobe.probing import PROBES, probe_names
from labelprobe.probing.measuring import Trained, measured_files
from labelprobe.probing.probe import ProbeOptions
from labelprobe.store.folder import Folder
from labelprobe.store.run import Run
from perturbations import Layout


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
    eval_rows: int | None = None,
    probe_rows: int | None = None,
    out: str | Path = "out",
    device: str = "auto",
    quantize: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
    **options: Unpack[InputKeywords],
) -> Study:
    """Measure a model that was trained elsewhere, as it is served. Nothing is trained or changed.

    Args:
        model: A Transformers or PEFT model, or the name of a model or of an adapter's folder.
        tokenizer: Its tokenizer. With None it is the model's own.
        task: A Task, or anything that `load_task` reads. Data without splits is scored whole, as unseen rows.
        layout: The template that it was trained with. With a marker, a classifier or a chat model needs none.
            Nor does a model that writes the data's replies, whose labels `answer_pattern` picks out.
        adapter: The folder of a PEFT adapter for the named model.
        model_classes: The class of each of a sequence classifier's outputs, in turn.
        marker: A label in disguise in the data: "auto" for the scan's, or a regular expression.
        marker_column: A whole field that is the marker, or that holds `marker`.
        served_as: What a live system puts in the marker's frame.
        eval: Unlabelled rows as they will be served, to learn that from.
        probes: The deeper probes to run. By default, all that need no training.
        texts: Held-out texts for each deeper probe.
        split: The split that they probe.
        eval_rows: Score at most this many rows of each held-out split.
        probe_rows: Rows of each split for attention, gradient and swap. By default 64.
        out: The folder for the run and its report.
        device: Where a named model is loaded.
        quantize: "4bit" loads a named model in 4 bits, as for QLoRA.
        trust_remote_code: Run code that comes with the model.
        progress: Show progress bars.
        **options: The keywords of `load_task`, and the settings that shape inputs.

    Returns:
        A Study of one run. With a marker, that run's `conditions()` say whether the model leans on it.
    """
    wanted = MarkerOptions(marker, marker_column, served_as, eval)
    reading, settings = split_keywords(task, options)
    settings |= {
        name: rows for name, rows in (("eval_rows", eval_rows), ("probe_rows", probe_rows)) if rows is not None
    }
    names = [name for name in probe_names(probes) if not PROBES[name].needs_training]
    probing = ProbeOptions.checked({"texts": texts, "split": split})
    arguments = reading_arguments(task, reading)
    task = held_out_task(TICKETS if wanted and task is None else task, reading, layout)
    asked = {"layout": layout, "marker": marker, "marker_column": marker_column, "model_classes": model_classes}
    command = call("examine", task.name, **asked, probes=probes, **settings)
    loaded = working_copy(model, tokenizer, adapter, device, trust_remote_code, quantize)
    examined = as_served(loaded, task, layout, wanted, settings, model_classes, arguments)
    check_marker(examined.classifier, examined.planned.task, wanted)
    folder = Folder(out, create=True)
    folder.describe(command)
    run = _stored(examined, folder)
    if names:
        probe_runs([run], names, probing, progress, given=examined.classifier)
    folder.keep_notices(command)
    study = Study(out, {run.key})
    study.write_report()
    return study


def _stored(examined: Examined, folder: Folder) -> Run:
    """A run without weights."""
    plan, task, _ = examined.planned
    folder.add_task(plan.data.sample, task)
    with folder.lock(plan.fit):
        if splits := unmeasured(folder.run(plan.key), plan, task) if folder.has(plan.key) else task.held_out:
            untrained = Trained(None, pd.DataFrame(), {})
            folder.add_run(plan.key, measured_files(examined.classifier, plan, task, splits, {}, untrained))
    return folder.run(plan.key)
