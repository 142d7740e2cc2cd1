"""A whole study, from searches to a folder with its report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labelprobe.experiments.continuing import as_finished
from labelprobe.experiments.job import native_dtype
from labelprobe.experiments.plan import Planned
from labelprobe.experiments.preview import Preview
from labelprobe.experiments.study import Study
from labelprobe.experiments.tuning import Search
from labelprobe.store.folder import Folder

log = logging.getLogger("labelprobe")


@dataclass(frozen=True)
class Machine:
    """Where runs train, and whether progress is shown. Neither enters a key."""

    device: str = "auto"
    workers: int = 1
    scheduler: str | None = None
    client: Any = None
    progress: bool = True

    def dtype(self, models: Mapping[str, bool]) -> str:
        """What `auto` stands for where the runs will train."""
        from labelprobe.experiments.cluster import connected

        if self.scheduler is None and self.client is None:
            return native_dtype(self.device, models)
        with connected(self.workers, self.scheduler, self.client) as cluster:
            assert cluster is not None
            return cluster.dtype(self.device, models)

    def train(self, planned: Sequence[Planned], folder: Folder) -> None:
        if not planned:
            return
        from labelprobe.experiments.cluster import connected
        from labelprobe.experiments.executing import execute

        execute(planned, folder, self.device, self.progress, connected(self.workers, self.scheduler, self.client))


def preview(searches: Sequence[Search]) -> Preview:
    """Until a grid has run, its first point stands in for each winner."""
    _say_notices(searches)
    return Preview([item for search in searches for item in (*search.untuned, *search.trials)])


def conduct(searches: Sequence[Search], out: str | Path, machine: Machine, command: str, **about: Any) -> Study:
    _say_notices(searches)
    folder = Folder(out, create=True)
    folder.describe(command, **about)
    trials = as_finished([item for search in searches for item in search.trials], folder)
    machine.train(trials, folder)
    tried = [folder.run(item.plan.key).record for item in trials if folder.has(item.plan.key)]
    planned = as_finished([item for search in searches for item in search.winners(tried)], folder)
    machine.train(planned, folder)

    study = Study(out, {item.plan.key for item in (*trials, *planned)})
    if study.failures:
        log.warning(f"{len(study.failures)} of {len(trials) + len(planned)} runs failed.")
    if study.other_runs:
        log.warning(f"results.csv and report.html also cover the {study.other_runs} other runs in {out}.")
    folder.keep_notices(command)
    study.write_report()
    return study


def _say_notices(searches: Sequence[Search]) -> None:
    said = {notice for search in searches for notice in search.task.notices}
    for notice in dict.fromkeys(n for search in searches for item in search.untuned for n in item.plan.notices):
        if notice not in said:
            log.warning(notice)
