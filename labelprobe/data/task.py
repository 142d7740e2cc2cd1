"""Task: classes, and labelled texts in three splits."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from perturbations.wording import Language, detect_language

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Example:
    """One row. `text` is its text columns, a line each; `fields` has columns by name, and `choices` its own options."""

    text: str
    fields: Mapping[str, str] = field(default_factory=dict)
    target: tuple[int, ...] = ()
    choices: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Split:
    """Examples, by column. `targets` is `[example, slot]`: one class index, or a 0 or 1 for each class."""

    texts: list[str]
    targets: NDArray[np.integer]
    fields: Mapping[str, Sequence[str]] = field(default_factory=dict)
    choices: Sequence[tuple[str, ...]] = ()

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def examples(self) -> list[Example]:
        rows = zip(self.texts, self.targets.tolist(), self.choices or repeat(()), *self.fields.values(), strict=False)
        return [
            Example(text, dict(zip(self.fields, cells, strict=True)), tuple(target), choices)
            for text, target, choices, *cells in rows
        ]

    def take(self, rows: Sequence[int] | NDArray[np.integer]) -> "Split":
        fields = {name: [cells[row] for row in rows] for name, cells in self.fields.items()}
        choices = [self.choices[row] for row in rows] if self.choices else ()
        return Split([self.texts[row] for row in rows], self.targets[np.asarray(rows, dtype=int)], fields, choices)


@dataclass(frozen=True, eq=False, repr=False)
class Task:
    """A classification task. `splits` always has train and validation, and test where there are test labels."""

    name: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    multi_label: bool = False
    notices: tuple[str, ...] = field(default=())

    @property
    def held_out(self) -> list[str]:
        return [name for name in SPLITS[1:] if name in self.splits]

    @cached_property
    def language(self) -> Language:
        texts = self.splits["train"].texts
        return detect_language(text[:500] for text in texts[:: max(1, len(texts) // 1000)])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, whatever file it came from."""
        hasher = hashlib.sha256(json.dumps([self.classes, self.multi_label]).encode())
        for name, split in sorted(self.splits.items()):
            hasher.update(json.dumps([name, split.texts]).encode())
            hasher.update(split.targets.astype("<i4").tobytes())
        return hasher.hexdigest()[:16]

    def counts(self) -> pd.DataFrame:
        """Rows by class and split."""
        counts = {
            name: split.targets.sum(axis=0)
            if self.multi_label
            else np.bincount(split.targets[:, 0], minlength=len(self.classes))
            for name, split in self.splits.items()
        }
        return pd.DataFrame(counts, index=pd.Index(self.classes, name="class"))

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        kind = "multi-label " if self.multi_label else ""
        return f"Task({self.name!r}: {len(self.classes)} {kind}classes; {sizes})"

    def _repr_html_(self) -> str:
        return self.counts().to_html(max_rows=30)


def class_names(target: Sequence[int], classes: Sequence[str], multi_label: bool) -> str | list[str]:
    """One example's target as a class name, or as the names of the classes it has."""
    if multi_label:
        return [name for name, value in zip(classes, target, strict=True) if value]
    return classes[target[0]]
