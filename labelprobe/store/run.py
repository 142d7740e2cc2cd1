"""Run: a finished run's folder, and its measurements summed over texts."""

from collections.abc import Mapping
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.data.metrics import NO_LABEL, Targets
from labelprobe.data.task import Split, Task, class_names
from labelprobe.notices import Notice
from labelprobe.pages.text import UNPARSED, tokens_html
from labelprobe.spec import RunSpec
from labelprobe.store.conditions import Conditions
from labelprobe.store.migrate import is_outdated_probe, stored_notice, upgraded_table
from labelprobe.store.record import (
    Further,
    Measures,
    Record,
    read_record,
    read_table,
    split_table,
    table_bytes,
    table_split,
)
from perturbations import InputError
from perturbations.errors import option

Files = dict[str, bytes]
FURTHER = "splits"


class Run:
    """A finished run, read from its folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        path = self.folder / "run.json"
        if not path.is_file():
            raise InputError(f"{folder} is not a run. Give one of the folders in OUT/runs.")
        record, further = read_record(path, Record), sorted(self.folder.glob(f"{FURTHER}/*/split.json"))
        self.further = {path.parent.name: read_record(path, Further) for path in further}
        measures = record.measures | {name: test_set.measures for name, test_set in self.further.items()}
        self.record = record.model_copy(update={"measures": measures})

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
    def shows_label(self) -> bool:
        """Whether its training inputs hold a label: the layout's, or a marker that it was measured on."""
        return self.spec.layout.shows_label or self.record.marking is not None

    @property
    def shows_class(self) -> bool:
        """Whether that can follow the class, as `{random}` cannot."""
        return self.spec.layout.shows_class or self.record.marking is not None

    @property
    def weights(self) -> Path:
        """The folder of the checkpoint that was scored: a PEFT adapter, or a whole model."""
        return self._checkpoint(self.spec.checkpoint)

    @property
    def curves(self) -> pd.DataFrame:
        """Loss, gradient norm and validation score, twice an epoch."""
        return self.table("curves")

    @cached_property
    def task(self) -> Task:
        """The rows that the run was trained and measured on."""
        data = self.record.data
        table = read_table(self.folder.parents[1] / "tasks" / f"{data.sample}.parquet")
        splits = {str(name): table_split(rows) for name, rows in table.groupby("split", sort=False)}
        splits |= {
            name: table_split(read_table(self.folder / FURTHER / name / "rows.parquet")) for name in self.further
        }
        return Task(data.name, data.classes, splits, data.multi_label, (), data.text_columns, data.reading)

    def split(self, name: str | None = None) -> str:
        """`name` if the run was measured on it. By default test, or validation where there is no test."""
        measured = self.record.measures
        if name is not None and name not in measured:
            raise InputError(f'Run {self.key} was not measured on "{name}", only on {" and ".join(measured)}.')
        return name or ("test" if "test" in measured else "validation")

    def has_gold_replies(self, split: str | None = None) -> bool:
        """False if the run has a reply and rows of the split lack theirs, so that nothing was teacher-forced."""
        return self.record.measures[self.split(split)].training_layout_f1 is not None

    def predictions(self, split: str | None = None) -> pd.DataFrame:
        """Held-out texts with their gold and predicted class names. A reply that names no class predicts None."""
        split = self.split(split)
        table, data = self.table("predictions", split), self.record.data
        names = {
            column: [
                None if NO_LABEL in row else class_names(row, data.classes, data.multi_label) for row in table[source]
            ]
            for column, source in (("label", "gold"), ("prediction", "predicted"))
        }
        return pd.DataFrame({"text": self.task.splits[split].texts, **names})

    def replies(self, split: str | None = None) -> pd.DataFrame:
        """`predictions`, with the reply that the model `generated` for each text, and the `gold` one."""
        if not self.spec.generates:
            raise InputError(f"Run {self.key} wrote no replies. Give it a reply, or {option('score', 'generate')}.")
        return self.predictions(split).join(self.table("replies", self.split(split)).set_index("row"))

    def conditions(self, split: str | None = None) -> Conditions:
        """The scores with the marker present, absent and reversed, for a run that was measured on one."""
        if self.record.marking is None:
            raise InputError(
                f"Run {self.key} was not measured on a marker. Use examine with {option('marker', 'auto')}."
            )
        return Conditions.of(self.table("conditions", self.split(split)))

    def targets(self, split: str | None = None) -> tuple[Targets, Targets]:
        """The gold and the predicted classes `[text, slot]`."""
        table = self.table("predictions", self.split(split))
        return np.stack(table.gold.tolist()), np.stack(table.predicted.tolist())

    def table(self, name: str, split: str | None = None) -> pd.DataFrame:
        """A stored table, whole or for one split."""
        further = [self.folder / FURTHER / test_set for test_set in self.further if split in (None, test_set)]
        main, *others = (folder / f"{name}.parquet" for folder in (self.folder, *further))
        tables = [upgraded_table(name, read_table(path)) for path in (main, *filter(Path.exists, others))]
        table = pd.concat(tables, ignore_index=True) if len(tables) > 1 else tables[0]
        return table if split is None else table[table.split == split].drop(columns="split").reset_index(drop=True)

    def probe_files(self, name: str) -> dict[Path, dict[str, Any]]:
        """Each stored table of a deeper probe, with its options. The reported split is first, and in it the largest."""
        found = {path: read_table(path, []).attrs for path in self.folder.glob(f"probes/{name}.*parquet")}
        order = [self.split(), *self.record.measures]

        def rank(path: Path) -> tuple[int, ...]:
            options, is_outdated = found[path], is_outdated_probe(found[path], self.spec.layout)
            return order.index(options["split"]), is_outdated, -options["texts"], -options.get("steps", 0)

        return {path: found[path] for path in sorted(found, key=rank)}

    def probe_path(self, name: str, split: str | None = None) -> Path:
        paths = (path for path, options in self.probe_files(name).items() if split in (None, options["split"]))
        return next(paths, self.folder / "probes" / f"{name}.parquet")

    def probe_table(self, name: str, split: str | None = None) -> pd.DataFrame | None:
        """A deeper probe's largest table, with a row for each text, if it was run. Its `attrs` hold the options."""
        splits = self.probe_splits(name)
        return read_table(self.probe_path(name, split)) if splits and split in (None, *splits) else None

    def probe_splits(self, name: str) -> list[str]:
        return list(dict.fromkeys(options["split"] for options in self.probe_files(name).values()))

    def skipped_probes(self) -> list[Notice]:
        """Why each deeper probe that was asked for could not be run."""
        return [
            Notice("probe-skipped", probe=path.stem, reason=stored_notice(path.read_text(encoding="utf-8")))
            for path in sorted(self.folder.glob("probes/*.skipped"))
        ]

    def checkpoint_files(self, checkpoint: str) -> Files:
        return {path.name: path.read_bytes() for path in self._checkpoint(checkpoint).glob("*.*")}

    def _checkpoint(self, checkpoint: str) -> Path:
        kind = "model" if (self.folder / "model").is_dir() else "adapter"
        return self.folder / f"{kind}{_suffix(self.spec, checkpoint)}"

    def __repr__(self) -> str:
        spec, score = self.spec, self.record.measures[self.split()].macro_f1
        return (
            f"Run({self.key}: {spec.model}, {spec.strategy}, {spec.layout.name}, seed {spec.seed}; "
            f"{self.record.verdict.verdict}, {self.split()} macro-F1 {score:.3f})"
        )

    def _repr_html_(self) -> str:
        stages = self.table("alignment").groupby("stage", sort=False)
        return f"<p>{escape(repr(self))}</p>" + "".join(tokens_html(rows, str(stage)) for stage, rows in stages)


def run_files(record: Record, tables: Mapping[str, pd.DataFrame], checkpoints: Mapping[str, Files], kind: str) -> Files:
    """A run's folder, by relative path. The weights go in folders named for their `kind`."""
    files = {"run.json": record.model_dump_json(indent=1).encode()}
    files |= {f"{name}.parquet": table_bytes(table) for name, table in tables.items()}
    for checkpoint, contents in checkpoints.items():
        files |= {f"{kind}{_suffix(record.spec, checkpoint)}/{name}": data for name, data in contents.items()}
    return files


def further_files(name: str, split: Split, measures: Measures, tables: Mapping[str, pd.DataFrame]) -> Files:
    """A further test set has a folder of its own in a run, so that it can be added to one that is finished."""
    files = {f"{table}.parquet": table_bytes(rows) for table, rows in {**tables, "rows": split_table(split)}.items()}
    files["split.json"] = Further(fingerprint=split.fingerprint, measures=measures).model_dump_json(indent=1).encode()
    return {f"{FURTHER}/{name}/{path}": data for path, data in files.items()}


def _suffix(spec: RunSpec, checkpoint: str) -> str:
    return "" if checkpoint == spec.checkpoint else f"-{checkpoint}"


def confusion_table(run: Run, split: str | None = None) -> pd.DataFrame:
    """Texts by `gold` and `predicted` class, leaving out empty cells. Multi-label: each class's four counts."""
    gold, predicted = run.targets(split)
    if run.record.data.multi_label:
        cells = {
            "true_positive": (1, 1),
            "false_positive": (0, 1),
            "false_negative": (1, 0),
            "true_negative": (0, 0),
        }
        counts = {name: ((gold == has) & (predicted == gets)).sum(axis=0) for name, (has, gets) in cells.items()}
        shares = {"gold_share": gold.mean(axis=0), "predicted_share": predicted.mean(axis=0)}
        return pd.DataFrame({"class": run.classes, **counts, **shares})
    classes = [*run.classes, UNPARSED] if NO_LABEL in predicted else list(run.classes)
    pairs = pd.DataFrame(
        {
            name: pd.Categorical.from_codes(values[:, 0] % len(classes), classes)
            for name, values in (("gold", gold), ("predicted", predicted))
        }
    )
    return pairs.groupby(["gold", "predicted"], observed=True).size().rename("texts").reset_index()


def attention_table(run: Run, split: str | None = None, by_field: bool = False) -> pd.DataFrame:
    """The read position's mean attention by layer, head and role, beside the pretrained and the uniform share."""
    per_text = run.table("attention", run.split(split))
    keys = [name for name in ("layer", "head", "kind", "role") if name in per_text] + (["field"] if by_field else [])
    shares = per_text.groupby(["row", *keys], sort=False)[["attention", "pretrained", "uniform"]].sum(min_count=1)
    return shares.groupby(keys, sort=False).mean().reset_index()
