"""`examine`: the measurements, the deeper probes and the report for a model that was trained elsewhere."""

import logging
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from labelprobe.api.probing import probe_names
from labelprobe.api.training import READING
from labelprobe.data.held_out import load_held_out, without_made_splits
from labelprobe.data.task import Task
from labelprobe.models.foreign import load_foreign, tokenizer_of
from labelprobe.probes.deeper import PROBES
from labelprobe.probes.deeper.probe import ProbeOptions
from labelprobe.running.examining import plan_examination, store_examination, working_copy
from labelprobe.running.probing import probe_runs
from labelprobe.store.folder import Folder
from labelprobe.studies.command import call
from labelprobe.studies.study import Study
from perturbations import InputError, Layout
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
    layout: Layout,
    *,
    adapter: str | Path | None = None,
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
    """
    if not isinstance(layout, Layout):
        raise InputError('layout takes a Layout, such as Layout("mine", "{text} Answer: {label}").')
    reading = {name: settings.pop(name) for name in READING if name in settings and not isinstance(task, Task)}
    if unknown := [name for name in settings if name not in SETTINGS]:
        raise InputError(f"examine has no setting {listing(unknown)}. It takes {listing(SETTINGS)}.")
    names = [name for name in probe_names(probes) if not PROBES[name].needs_training]
    options = ProbeOptions.checked({"texts": texts, "split": split})
    task = without_made_splits(task) if isinstance(task, Task) else load_held_out(task, **reading)
    command = call("examine", task.name, layout=layout, probes=probes, **settings)
    if isinstance(settings.get("wording"), str | PathLike):
        settings["wording"] = read_wording(settings["wording"])
    if isinstance(model, str | Path):
        model, own = load_foreign(str(model), adapter, device, trust_remote_code)
    elif adapter is None:
        model, own = working_copy(model), None
    else:
        raise InputError("adapter= goes with a model's name. Give a loaded model with its adapter on.")

    item, examined = plan_examination(model, tokenizer_of(model, tokenizer, own), task, {**settings, "layout": layout})
    for notice in item.plan.notices:
        if notice not in task.notices:
            log.warning(notice)
    folder = Folder(out, create=True)
    folder.describe(command)
    run = store_examination(item, examined, folder)
    if names:
        probe_runs([run], names, options, progress, given=examined)
    study = Study(out, {run.key})
    study.write_report()
    return study
