"""A study file's data sets, read and planned."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from labelprobe.data.loading import BUILT_IN, load_task
from labelprobe.data.task import Task
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.experiments.command import reading_arguments
from labelprobe.experiments.continuing import Begun
from labelprobe.experiments.designs import DataEntry, StudyFile, beside
from labelprobe.experiments.tuning import Search
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import listing

log = logging.getLogger("labelprobe")


def file_searches(
    file: StudyFile,
    folder: Path,
    models: Sequence[str],
    sources: Mapping[str, Any],
    only: Sequence[str],
    trust_remote_code: bool,
    begun: Begun,
) -> list[Search]:
    """`models` and `sources` stand in for the file's own, and `only` picks data sets by name."""
    names = [entry.name or Path(entry.source or BUILT_IN).stem for entry in file.data]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f'Two data sets are called "{repeated[0]}". Give each [[data]] a name of its own.')
    if unknown := [name for name in (*sources, *only) if name not in names]:
        raise InputError(f"The study has no data set {listing(unknown)}, only {listing(names, len(names))}.")
    seeds = file.seeds[:1] if file.tuning == "first-seed" else file.seeds
    searches = []
    for name, entry in zip(names, file.data, strict=True):
        if only and name not in only:
            continue
        try:
            if entry.source is None and name not in (*sources, Path(BUILT_IN).stem):
                raise InputError(f"It has no source. Give one in the file, or with --data {name}=PATH.")
            specs = begun.specs(file.specs(entry, folder, models, trust_remote_code))
            source = sources.get(name, entry.source and beside(folder, entry.source))
            task, arguments = begun.task(_task(entry, name, source, folder)), reading_arguments(source, entry.reading)
            specs = _within_limits(specs) if models else specs
            searches.append(Search(task, specs, file.checked_grid(), seeds, arguments))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    return searches


def _task(entry: DataEntry, name: str, source: Any, folder: Path) -> Task:
    reading: dict[str, Any] = entry.reading | {
        "also_eval": {own: beside(folder, path) for own, path in entry.also_eval.items()}
    }
    return replace(source if isinstance(source, Task) else load_task(source, **reading), name=name)


def _within_limits(specs: list[RunSpec]) -> list[RunSpec]:
    """A model that stands in for the file's own may take shorter inputs."""
    limits = {spec.model: spec.trust_remote_code for spec in specs if spec.max_length}
    for model, trusted in limits.items():
        limit = open_pretrained(model, trusted).max_length
        over = [bool(limit and spec.model == model and (spec.max_length or 0) > limit) for spec in specs]
        if any(over):
            log.warning(f"{model} takes at most {limit:,} tokens, which stands in for the study's max_length.")
            specs = [
                s.model_copy(update={"max_length": limit}) if cut else s for s, cut in zip(specs, over, strict=True)
            ]
    return specs
