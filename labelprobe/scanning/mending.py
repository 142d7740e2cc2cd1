"""Mend: the markers to take out, of a whole corpus or of one live input."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa

from labelprobe.data.nesting import cell_text, flat, with_cells
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.markers import (
    FINAL_PUNCTUATION,
    FINAL_SPACE,
    FIRST_SPACE,
    STORED,
    Choices,
    ColumnMarker,
    EchoMarker,
    JointMarker,
    Marker,
    PatternMarker,
)
from perturbations.errors import InputError, listing

FORMAT = 2
CHUNK = 50_000


def marker_from_dict(saved: Mapping[str, Any]) -> Marker:
    """The reverse of `Marker.to_dict`."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    settings = {name: frozen(value) for name, value in saved.items() if name != "type"}
    if "parts" in settings:
        settings["parts"] = tuple(map(marker_from_dict, settings["parts"]))
    return {each.__name__: each for each in STORED}[saved["type"]](**settings)


def strip(markers: Sequence[Marker], text: str, choices: Choices = ()) -> str:
    """Take them all out. One that was not there is tried again, since another may have stood in its way.

    Form is made alike after wording has gone, so that a phrase is not first robbed of its capitals or its full stop.
    """
    if len(markers) == 1:
        return markers[0].remove(text, choices)
    waiting, forms = _in_order(tuple(markers))
    seen = set[str]()
    while text not in seen:
        seen.add(text)
        start, missing = text, []
        for marker in waiting:
            before, text = text, marker.remove(text, choices)
            if text == before:
                missing.append(marker)
        if text == start:
            for marker in forms:
                text = marker.remove(text, choices)
        waiting = missing
    return text


@lru_cache(maxsize=32)
def _in_order(markers: tuple[Marker, ...]) -> tuple[list[Marker], list[Marker]]:
    """The markers that are deleted once, and those of form, for which a second time does no harm."""
    parts = [part for each in markers for part in (each.parts if isinstance(each, JointMarker) else [each])]
    properties = FIRST_SPACE, FINAL_SPACE, FINAL_PUNCTUATION
    forms = [each for each in parts if not isinstance(each, PatternMarker) or each.pattern in properties]
    return [each for each in parts if each not in forms], forms


@dataclass(frozen=True)
class Mend:
    """`unmended` says which leaks it leaves, and what to do about them. `options` names the columns of options."""

    markers: tuple[Marker, ...] = ()
    unmended: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.markers)

    @property
    def columns(self) -> list[str]:
        """Those that it may change."""
        names = (name for each in self.markers for name in (self.options if each.on_options else [each.column]))
        return list(dict.fromkeys(names))

    def _of(self, column: str, options: Sequence[str]) -> list[Marker]:
        return [each for each in self.markers if (column in options if each.on_options else each.column == column)]

    def cell(self, column: str, text: str) -> str:
        """One cell of this column, mended."""
        return strip(self._of(column, self.options), text)

    @property
    def _needs_choices(self) -> bool:
        return any(isinstance(each, EchoMarker) and not each.names for each in self.markers)

    def apply(self, corpus: Corpus) -> Corpus:
        """The same rows without the markers. Columns that have none are the same objects."""
        if missing := {each.column for each in self.markers if not each.on_options} - set(corpus.columns):
            raise InputError(f"This mend is for the column {listing(sorted(missing))}, which {corpus.name} lacks.")
        columns, served = dict(corpus.columns), dict(corpus.served)
        for column in columns:
            if not (markers := self._of(column, corpus.options)):
                continue
            chunks = []
            for rows in np.array_split(np.arange(len(corpus)), len(corpus) // CHUNK + 1):
                cells = zip(corpus.texts(column, rows), corpus.choices(rows), strict=True)
                chunks.append(pa.array([strip(markers, *cell) for cell in cells], pa.large_string()))
            columns[column] = pa.concat_arrays(chunks)
            if column in served:
                served[column] = [strip(markers, text) for text in served[column].to_pylist()]
        return replace(corpus, columns=columns, served=served)

    @overload
    def __call__(self, live: str, choices: Choices = ()) -> str: ...
    @overload
    def __call__(self, live: Mapping[str, Any], choices: Choices = ()) -> dict[str, Any]: ...
    def __call__(self, live: str | Mapping[str, Any], choices: Choices = ()) -> str | dict[str, Any]:
        """One input, a text or its fields by name, as the training rows are after this mend. It needs no label."""
        if not isinstance(live, str | Mapping):
            raise InputError(f"A mend takes one text, or one mapping of fields, not a {type(live).__name__}.")
        cells = flat(live, self.options) if isinstance(live, Mapping) else {}
        choices = choices or [cells[name] for name in self.options if isinstance(cells.get(name), str)]
        if self._needs_choices and not choices:
            raise InputError("This mend takes a question's options out of its text. Pass them: mend(text, choices).")
        if isinstance(live, str):
            if len(columns := list(dict.fromkeys(each.column for each in self.markers))) > 1:
                raise InputError(f"This mend changes the fields {listing(columns)}. Pass a mapping with those names.")
            if any(isinstance(each, ColumnMarker) for each in self.markers):
                raise InputError(
                    f"This mend empties the field {listing(columns)}. Pass a mapping of the input's fields."
                )
            return strip(self.markers, live, choices)
        # A field that goes whole may well be missing from a live input.
        needed = {each.column for each in self.markers if not each.on_options and not isinstance(each, ColumnMarker)}
        if missing := needed - set(cells):
            raise InputError(f"This mend changes {listing(sorted(missing))}, but the input has only {listing(cells)}.")
        texts = {name: cell_text(cell) for name, cell in cells.items() if self._of(name, self.options)}
        mended = {name: strip(self._of(name, self.options), text, choices) for name, text in texts.items()}
        return with_cells(live, {name: text for name, text in mended.items() if text != texts[name]})

    def save(self, path: str | Path) -> Path:
        markers = [marker.to_dict() for marker in self.markers]
        saved = {"format": FORMAT, "markers": markers, "unmended": self.unmended, "options": self.options}
        Path(path).write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
        return Path(path)

    @classmethod
    def load(cls, path: str | Path) -> "Mend":
        try:
            saved = json.loads(Path(path).read_text(encoding="utf-8"))
            if saved["format"] in range(1, FORMAT + 1):
                markers = tuple(map(marker_from_dict, saved["markers"]))
                strip(markers, "")  # A damaged pattern should fail here, and not on the first live input.
                return cls(markers, tuple(saved["unmended"]), tuple(saved["options"]))
        except (OSError, ValueError, KeyError, TypeError, AttributeError, re.error) as error:
            raise InputError(f"{path} is not a saved mend ({error}). Save one with scan.mend.save(path).") from error
        raise InputError(
            f"{path} is a mend of format {saved['format']}; this version reads up to {FORMAT}. Upgrade labelprobe."
        )
