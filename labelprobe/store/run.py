"""Run: a spec and a folder."""

import json
from collections.abc import Mapping
from functools import cached_property
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel

from labelprobe.data.metrics import Targets
from labelprobe.data.task import Split, Task, class_names
from labelprobe.spec import RunSpec
from labelprobe.store.record import FORMAT, Record
from perturbations import InputError

Files = dict[str, bytes]
Schema = TypeVar("Schema", bound=BaseModel)


class Run:
    """A finished run, read from its folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        path = self.folder / "run.json"
        if not path.is_file():
            raise InputError(f"{folder} is not a run. Give one of the folders in OUT/runs.")
        self.record = read_record(path, Record)

    @property
    def key(self) -> str:
        return self.record.key

    @property
    def spec(self) -> RunSpec:
        return self.record.spec

    @property
    def classes(self) -> tuple[str, ...]:
        return self.record.data.classes

    @property
    def adapter(self) -> Path:
        """The PEFT adapter of the checkpoint that was scored."""
        return self.folder / checkpoint_folder(self.spec, self.spec.checkpoint)

    @property
    def curves(self) -> pd.DataFrame:
        """Loss, gradient norm and validation score, twice an epoch."""
        return self.table("curves")

    @cached_property
    def task(self) -> Task:
        """The rows that the run was trained and measured on."""
        data = self.record.data
        table = _read_table(self.folder.parents[1] / "tasks" / f"{data.sample}.parquet")
        splits = {
            str(name): Split(rows.text.tolist(), np.stack(rows.target.tolist()))
            for name, rows in table.groupby("split", sort=False)
        }
        return Task(data.name, data.classes, splits, data.multi_label)

    def split(self, name: str | None = None) -> str:
        """`name` if the run was measured on it. By default test, or validation where there is no test."""
        measured = self.record.measures
        if name is not None and name not in measured:
            raise InputError(f'Run {self.key} was not measured on "{name}", only on {" and ".join(measured)}.')
        return name or ("test" if "test" in measured else "validation")

    def predictions(self, split: str | None = None) -> pd.DataFrame:
        """Held-out texts with their gold and predicted class names."""
        split = self.split(split)
        table, data = self.table("predictions", split), self.record.data
        names = {
            column: [class_names(target, data.classes, data.multi_label) for target in table[source]]
            for column, source in (("label", "gold"), ("prediction", "predicted"))
        }
        return pd.DataFrame({"text": self.task.splits[split].texts, **names})

    def targets(self, split: str | None = None) -> tuple[Targets, Targets]:
        """The gold and the predicted classes `[text, slot]`."""
        table = self.table("predictions", self.split(split))
        return np.stack(table.gold.tolist()), np.stack(table.predicted.tolist())

    def table(self, name: str, split: str | None = None) -> pd.DataFrame:
        """A stored table, whole or for one split."""
        table = _read_table(self.folder / f"{name}.parquet")
        return table if split is None else table[table.split == split].drop(columns="split").reset_index(drop=True)

    def probe_path(self, name: str) -> Path:
        return self.folder / "probes" / f"{name}.parquet"

    def probe_table(self, name: str) -> pd.DataFrame | None:
        """A deeper probe's table for each text, if it was run. Its `attrs` hold the probe's options."""
        return _read_table(self.probe_path(name)) if self.probe_path(name).exists() else None

    def probe_split(self, name: str) -> str | None:
        table = self.probe_table(name)
        return None if table is None else table.attrs["split"]

    def skipped_probes(self) -> list[str]:
        """Why each deeper probe that was asked for could not be run."""
        paths = sorted(self.folder.glob("probes/*.skipped"))
        return [f"no {path.stem} probe. {path.read_text(encoding='utf-8')}" for path in paths]

    def checkpoint_files(self, checkpoint: str) -> Files:
        folder = self.folder / checkpoint_folder(self.spec, checkpoint)
        return {path.name: path.read_bytes() for path in folder.glob("*.*")}

    def __repr__(self) -> str:
        spec, score = self.spec, self.record.measures[self.split()].macro_f1
        return (
            f"Run({self.key}: {spec.model}, {spec.strategy}, {spec.layout.name}, seed {spec.seed}; "
            f"{self.record.verdict.verdict}, {self.split()} macro-F1 {score:.3f})"
        )

    def _repr_html_(self) -> str:
        from labelprobe.plots.tokens import tokens_html

        stages = self.table("alignment").groupby("stage", sort=False)
        return f"<p>{escape(repr(self))}</p>" + "".join(tokens_html(rows, str(stage)) for stage, rows in stages)


def run_files(record: Record, tables: Mapping[str, pd.DataFrame], checkpoints: Mapping[str, Files]) -> Files:
    """A run's folder, by relative path."""
    files = {"run.json": record.model_dump_json(indent=1).encode()}
    files |= {f"{name}.parquet": table_bytes(table) for name, table in tables.items()}
    for checkpoint, contents in checkpoints.items():
        files |= {f"{checkpoint_folder(record.spec, checkpoint)}/{name}": data for name, data in contents.items()}
    return files


def checkpoint_folder(spec: RunSpec, checkpoint: str) -> str:
    return "adapter" if checkpoint == spec.checkpoint else f"adapter-{checkpoint}"


def table_bytes(table: pd.DataFrame) -> bytes:
    buffer = BytesIO()
    table.to_parquet(buffer, index=False)
    return buffer.getvalue()


def read_record(path: Path, schema: type[Schema]) -> Schema:
    stored = read_versioned(path)
    try:
        return schema.model_validate(stored)
    except ValueError as error:
        raise _damaged(path) from error


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        newer = stored["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path) from error
    if newer:
        raise InputError(
            f"{path} has format {stored['format']}, and this labelprobe reads up to {FORMAT}. Upgrade labelprobe."
        )
    return stored


def _read_table(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise _damaged(path) from error


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is missing or damaged. Restore it from a copy, or delete it (for a run, its whole folder) "
        "and repeat the command that made it."
    )
