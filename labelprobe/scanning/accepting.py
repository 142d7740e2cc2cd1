"""Findings that a person has judged, and the file that holds them, so that only new ones fail a scan."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, InstanceOf, ValidationError, field_validator

from labelprobe.notices import Notice
from labelprobe.scanning.characters import visible
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.markers import Marker, Span
from labelprobe.scanning.mending import marker_from_dict
from labelprobe.scanning.result import LEVELS, Accepted, Level, Scan, ScanFinding
from perturbations.errors import InputError, option, read_toml

MOST_ROWS, MOST_CARRIERS = 20_000, 500
SAME_MARKER = 0.95  # Of a finding's rows, those that an accepted marker must cover. Added rows may bring odd forms.
HEADING = """\
# Findings of `labelprobe scan` that a person has judged. With --accept they fail no scan, unless they grow in level.
# Delete those that you do not accept, and say in `reason` why the others are harmless.
"""


class Entry(BaseModel):
    """One accepted finding. `reason` and `what` are for people, and nothing is matched by them.

    A marker in a text is known by the characters that it points at, since its pattern changes as rows are added.
    Anything else is known by its kind and `code`.
    """

    model_config = ConfigDict(extra="forbid")

    reason: str = ""
    what: str = ""
    level: Level
    column: str
    kind: str
    code: str = ""
    marker: InstanceOf[Marker] | None = None

    @field_validator("marker", mode="before")
    @classmethod
    def _loaded(cls, saved: Any) -> Any:
        if not isinstance(saved, str):
            return saved
        try:
            marker = marker_from_dict(json.loads(saved))
            marker.spans("")
        except Exception as error:  # A hand may have damaged any part of it.
            raise ValueError("it is not as the scan wrote it") from error
        return marker

    @classmethod
    def of(cls, found: ScanFinding) -> "Entry":
        marker = None if found.kind == "field" else found.handle
        code = "" if found.handle else found.code or found.marker
        what = visible(found.marker)
        return cls(what=what, level=found.level, column=found.column, kind=found.kind, code=code, marker=marker)

    def written(self) -> str:
        values = self.model_dump(exclude={"marker"} if self.code else {"marker", "code"})
        if self.marker:
            values["marker"] = json.dumps(self.marker.to_dict())
        # A JSON string is a TOML string, but for one control character.
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())
        return "\n[[finding]]\n" + "".join(lines).replace("\x7f", "\\u007f")

    def describes(self, found: ScanFinding, corpus: Corpus) -> bool:
        new = Entry.of(found)
        if self.column != new.column:
            return False
        if not (self.marker and new.marker):
            return (self.kind, self.code, self.marker) == (new.kind, new.code, new.marker)
        # A marker of form, such as letter case, may lie over any wording.
        if "form" in (self.kind, new.kind) and (self.kind, type(self.marker)) != (new.kind, type(new.marker)):
            return False
        covered = list(islice(_covered(self.marker, new.marker, found, corpus), MOST_CARRIERS))
        return bool(covered) and sum(covered) >= SAME_MARKER * len(covered)


def _covered(old: Marker, new: Marker, found: ScanFinding, corpus: Corpus) -> Iterator[bool]:
    """For rows that carry the new marker, whether the old one stands wherever it does."""

    def meet(one: Span, other: Span) -> bool:
        return one == other or (one[0] < other[1] and other[0] < one[1])

    drawn = np.random.default_rng(0).permutation(len(corpus))[:MOST_ROWS]
    rows = np.array([*(example.row for example in found.examples), *drawn], dtype=np.intp)
    columns = corpus.options if new.on_options else [new.column]
    for choices, *texts in zip(corpus.choices(rows), *(corpus.texts(name, rows) for name in columns), strict=True):
        for text in texts:
            if spans := new.spans(text, choices, frame=False) or new.spans(text, choices):
                known = old.spans(text, choices)
                yield all(any(meet(span, other) for other in known) for span in spans)


class AcceptList:
    """The entries of some files. It remembers which of them described a finding."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.entries = [entry for path in dict.fromkeys(paths) for entry in _read(path)]
        self._used, self._grown = set[int](), dict[int, Notice]()

    def apply(self, scan: Scan, corpus: Corpus) -> Scan:
        """The scan with the findings that are accepted set apart."""
        new, accepted = [], list(scan.accepted)
        for found in scan.findings:
            if entry := self._accepting(found, corpus):
                accepted.append(Accepted(found, entry.reason))
            else:
                new.append(found)
        return replace(scan, findings=tuple(new), accepted=tuple(accepted))

    def _accepting(self, found: ScanFinding, corpus: Corpus) -> Entry | None:
        if found.level == "note":
            return None
        same = {at: entry for at, entry in enumerate(self.entries) if entry.describes(found, corpus)}
        self._used.update(same)
        enough = [entry for entry in same.values() if LEVELS.index(entry.level) <= LEVELS.index(found.level)]
        for at, entry in () if enough else same.items():
            self._grown[at] = Notice("accepted-grew", marker=found.marker, was=entry.level, level=found.level)
        return next(iter(enough), None)

    def notices(self) -> list[Notice]:
        gone = [entry.what or entry.column for at, entry in enumerate(self.entries) if at not in self._used]
        return [*self._grown.values(), *([Notice("accepted-gone", findings=gone)] if gone else [])]


def _read(path: Path) -> list[Entry]:
    saved = read_toml(path, "accept")
    way_out = f"Make such a file with {option('save_accept')}."
    if saved.keys() - {"finding"} or not isinstance(saved.get("finding", []), list):
        raise InputError(f"{path} is no list of accepted findings, each under [[finding]]. {way_out}")
    entries = []
    for number, values in enumerate(saved.get("finding", []), start=1):
        try:
            entries.append(Entry.model_validate(values))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ", ".join([f"{path}, finding {number}", *(f'"{key}"' for key in fault["loc"][:1])])
            raise InputError(f"{place}: {fault['msg']}. {way_out}") from error
    return entries


def save_accepted(findings: Sequence[ScanFinding], path: Path) -> None:
    """Add them at the file's end, so that what a person wrote there stays."""
    text = ("" if path.exists() else HEADING) + "".join(Entry.of(found).written() for found in findings)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(text)
