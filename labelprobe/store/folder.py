"""An output folder. Whatever appears in it is whole, whoever else is writing and whenever they are killed."""

import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
from filelock import FileLock

from labelprobe.data.task import SPLITS, Task
from labelprobe.notices import notices_so_far
from labelprobe.spec import digest
from labelprobe.store.migrate import is_earlier_failure_of
from labelprobe.store.record import FORMAT, About, Plan, read_record, read_versioned, split_table, table_bytes
from labelprobe.store.run import FURTHER, Files, Run
from perturbations import InputError
from perturbations.errors import option

MARKER = "labelprobe.json"
SUMMARIES = ("results.csv", "report.html", "figures", "tables", "runs")


class Folder:
    """`work/` holds locks, checkpoints, half-written runs and the report's cache. Nothing finished lives there."""

    def __init__(self, path: str | Path, create: bool = False) -> None:
        self.path = Path(path).expanduser().resolve()
        if create:
            self._create()
        if not (self.path / MARKER).is_file():
            raise InputError(f"{path} holds no study. Give a folder that was written with {option('out')}.")
        read_versioned(self.path / MARKER)

    def has(self, key: str) -> bool:
        return (self.path / "runs" / key).is_dir()

    def run(self, key: str) -> Run:
        return Run(self.path / "runs" / key)

    def finished(self) -> set[str]:
        return {path.name for path in self.path.glob("runs/[0-9a-f]*/") if len(path.name) == 16}

    def runs(self) -> list[Run]:
        return [self.run(key) for key in sorted(self.finished())]

    def lock(self, name: str) -> FileLock:
        """The operating system releases it when its holder dies."""
        return FileLock(self._work(f"{name}.lock"))

    def add_task(self, key: str, task: Task) -> None:
        """Further test sets are kept in the runs."""
        path = self.path / "tasks" / f"{key}.parquet"
        if not path.exists():
            splits = [split_table(split).assign(split=name) for name, split in task.splits.items() if name in SPLITS]
            write_atomically(path, table_bytes(pd.concat(splits)))

    def add_run(self, key: str, files: Files) -> None:
        """A new run, or further test sets for one that is there. The caller holds the lock of the run's fit."""
        staging, target = self._work(f"{key}.staging"), self.path / "runs" / key
        shutil.rmtree(staging, ignore_errors=True)
        try:
            for name, data in files.items():
                _write(staging / name, data)
            for source in list(staging.glob(f"{FURTHER}/*")) if self.has(key) else [staging]:
                place = target / source.relative_to(staging)
                place.parent.mkdir(exist_ok=True)
                source.rename(place)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        (self.path / "failures" / f"{key}.json").unlink(missing_ok=True)

    def add_failure(self, key: str, failure: dict[str, str | int]) -> None:
        stored = json.dumps({"format": FORMAT, **failure}, indent=1)
        write_atomically(self.path / "failures" / f"{key}.json", stored.encode())

    def failures(self) -> list[dict[str, str | int]]:
        return [
            {name: value for name, value in failure.items() if name != "format"}
            for failure in self._failures().values()
            if failure.get("further") or not self.has(failure["run"])
        ]

    def forget_earlier_failures(self, plans: Sequence[Plan]) -> None:
        """Of plans that are about to be tried again."""
        for path, failure in self._failures().items():
            if any(is_earlier_failure_of(failure, plan) for plan in plans):
                path.unlink(missing_ok=True)

    def _failures(self) -> dict[Path, dict[str, Any]]:
        return {path: json.loads(path.read_bytes()) for path in sorted(self.path.glob("failures/*.json"))}

    def about(self) -> About:
        path = self.path / "about.json"
        return read_record(path, About) if path.exists() else About()

    def describe(self, command: str | None = None, **changes: Any) -> None:
        """Note a command that added to the folder, and whatever else the report should say."""
        with self.lock("about"):
            about = self.about()
            commands = tuple(dict.fromkeys((*about.commands, *([command] if command else []))))
            dtypes = changes.pop("dtypes", {}) | about.dtypes
            notices = about.notices | changes.pop("notices", {})
            merged = {"commands": commands, "dtypes": dtypes, "notices": notices}
            about = About.model_validate({**dict(about), **changes, **merged})
            write_atomically(self.path / "about.json", about.model_dump_json(indent=1).encode())

    def keep_notices(self, command: str) -> None:
        """Store what has been logged so far as that command's, for the report."""
        self.describe(command, notices={command: notices_so_far()})

    def drawn(self) -> dict[str, str]:
        """The figures and tables of the present report, each with a hash of what it was made from."""
        index = self._work("report.json")
        stamps = json.loads(index.read_bytes()) if index.exists() else {}
        return {name: stamp for name, stamp in stamps.items() if _is_report_file(name) and (self.path / name).exists()}

    def replace_report(self, files: Files, stamps: Mapping[str, str]) -> None:
        """Write new files, and remove those of the previous report that `stamps` no longer names."""
        previous, index = self.drawn(), self._work("report.json")
        # Unstamped while they are written, so that an interrupted report is drawn again.
        write_atomically(index, json.dumps(previous | dict.fromkeys(files, "")).encode())
        for name, data in files.items():
            write_atomically(self.path / name, data)
        for name in previous.keys() - stamps.keys():
            (self.path / name).unlink()
        write_atomically(index, json.dumps(stamps).encode())

    def report_sources(self) -> str:
        """A hash that changes with any file that a report is made from, and with labelprobe itself."""
        stored = [path for name in ("runs", "failures") for path in (self.path / name).rglob("*")]
        code = [path for path in Path(__file__).parents[1].rglob("*.*") if path.suffix != ".pyc"]
        about, times = self.about().model_dump(mode="json"), []
        for path in sorted((*stored, *code)):
            with suppress(FileNotFoundError):  # Another process may be replacing it.
                times.append((str(path), path.stat().st_mtime_ns))
        return digest(about, times)

    def note_report(self, sources: str) -> None:
        write_atomically(self._work("report.sources"), digest(sources, self._report_files()).encode())

    def report_is_current(self) -> bool:
        """Whether neither its sources nor its own files have changed since it was written."""
        noted = self._work("report.sources")
        return noted.exists() and noted.read_text() == digest(self.report_sources(), self._report_files())

    def _report_files(self) -> list[tuple[str, int]]:
        paths = [self.path / name for name in ("results.csv", "report.html", *sorted(self.drawn()))]
        return [(path.name, path.stat().st_mtime_ns) for path in paths if path.exists()]

    def checkpoint(self, fit: str) -> Path:
        return self._work(f"{fit}.safetensors")

    def has_checkpoints(self) -> bool:
        return any(self.path.glob("work/*.safetensors"))

    def _work(self, name: str) -> Path:
        (self.path / "work").mkdir(exist_ok=True)
        return self.path / "work" / name

    def _create(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give a folder with {option('out')}.")
        # Looked for before the marker, which another process writes before any of them.
        theirs = [name for name in SUMMARIES if (self.path / name).exists()]
        if (self.path / MARKER).exists():
            return
        if theirs:
            raise InputError(
                f"{self.path} holds {theirs[0]}, which labelprobe did not write and would overwrite. "
                f"Choose another folder with {option('out')}."
            )
        write_atomically(self.path / MARKER, json.dumps({"format": FORMAT}).encode())


def _is_report_file(name: str) -> bool:
    return re.fullmatch(r"(figures|tables)/[\w.-]+|work/[\w-]+\.png", name) is not None


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{uuid4().hex[:8]}")
    try:
        _write(temporary, data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
