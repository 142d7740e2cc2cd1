"""The account of a mended copy. It is counted from the source and from the copy as written, and knows of no marker."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from difflib import SequenceMatcher
from heapq import nlargest
from itertools import zip_longest
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.scanning.characters import quoted, visible
from labelprobe.scanning.kinds import is_prose_mark

SHOWN = 3
MOST_COMPARED, MOST_WORDINGS = 2000, 30  # Changed cells that are searched for recurring wording, and wordings counted.
RECURRING = 0.02  # The share of those cells that a wording must have gone from.
CONTEXT = 20  # Characters shown on either side of a change.
WORD_PAIR = re.compile(r"(?<!\w)(?=(\w+[^\w\n]{1,2}\w+))")


class Cells(NamedTuple):
    """One column of one table, in the source and in the copy. `rows` numbers the source's rows as a user does."""

    table: str
    column: str
    rows: Sequence[int]
    before: Sequence[str]
    after: Sequence[str]


@dataclass(frozen=True)
class Change:
    """A cell before and after, cut down to where they differ."""

    place: str
    column: str
    deleted: int
    before: str
    after: str


@dataclass(frozen=True)
class Account:
    """What a mend did to the columns that it changes, and what it left.

    `characters` counts those columns in the source, and `deleted` what the copy has fewer. `emptied` has the cells left
    blank, by column. `wording_left` has wording that was deleted from many rows, and how many rows or lines still have
    it. `unmended_files` were copied as they are. `left` names each leak and suspect of the copy.
    """

    rows: int
    rows_changed: int
    characters: int
    deleted: int
    largest: tuple[Change, ...]
    emptied: Mapping[str, int]
    wording_left: Mapping[str, int]
    unmended_files: tuple[str, ...]
    left: tuple[str, ...] = ()

    @property
    def share_deleted(self) -> float:
        return self.deleted / max(self.characters, 1)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"share_deleted": round(self.share_deleted, 6)}

    def sentences(self) -> Iterator[str]:
        """What was done, then what is left."""
        yield (
            f"{self.rows_changed:,} of {self.rows:,} rows changed. {self.deleted:,} characters were deleted, "
            f"{self.share_deleted:.1%} of the mended columns."
            if self.rows_changed
            else "No row changed."
        )
        if self.largest:
            yield "The largest changes:"
        for change in self.largest:
            before, after = visible(change.before), visible(change.after)
            yield f'- {change.place}, {quoted(change.column)}: "{before}" became "{after}"'
        for column, count in self.emptied.items():
            yield f"{quoted(column)} is left empty in {count:,} rows, since the marker was all it held."
        if self.wording_left:
            counts = ", ".join(f"{quoted(wording)} in {count:,}" for wording, count in self.wording_left.items())
            yield f"Wording that was deleted elsewhere is still in some rows: {counts}. It may be content. Read them."
        if self.unmended_files:
            yield f"Copied as they are, with no column found to mend: {', '.join(self.unmended_files)}."
        if self.left:
            yield "Left in the copy:"
        yield from (f"- {each}" for each in self.left)


def count_changes(columns: Iterable[Cells], rows: int, unmended: Mapping[str, Sequence[str]]) -> Account:
    """`rows` counts the source's rows, and `unmended` has the lines of each file that was copied as it is."""
    columns = list(columns)
    changed = [
        (cells, row, before, after)
        for cells in columns
        for row, before, after in zip_longest(cells.rows, cells.before, cells.after, fillvalue="")
        if before != after
    ]
    largest = nlargest(SHOWN, changed, key=lambda each: (len(each[2]) - len(each[3]), len(each[2])))
    wordings = _deleted_wording(
        [(before, after) for _, _, before, after in changed[:: len(changed) // MOST_COMPARED + 1]]
    )
    return Account(
        rows=rows,
        rows_changed=len({(cells.table, row) for cells, row, _, _ in changed}),
        characters=sum(len(text) for cells in columns for text in cells.before),
        deleted=sum(max(len(before) - len(after), 0) for _, _, before, after in changed),
        largest=tuple(
            Change(f"{cells.table}, row {row}", cells.column, len(before) - len(after), *_excerpts(before, after))
            for cells, row, before, after in largest
        ),
        emptied=Counter(cells.column for cells, _, before, after in changed if before.strip() and not after.strip()),
        wording_left=_still_there(wordings, [*(cells.after for cells in columns), *unmended.values()]),
        unmended_files=tuple(unmended),
    )


def _common_ends(before: str, after: str) -> tuple[int, int]:
    """How many characters two texts share at their start, and then at their end."""
    start = _shared(before, after)
    return start, _shared(before[start:][::-1], after[start:][::-1])


def _shared(one: str, other: str) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: not other.startswith(one[: at + 1]))


def _deleted_wording(changed: Sequence[tuple[str, str]]) -> list[str]:
    """What went from many cells: a whole stretch, or two words that stood side by side."""
    counts = Counter[str]()
    for before, after in changed:
        before, after = before.lower(), after.lower()
        start, end = _common_ends(before, after)
        gone = set(Counter(WORD_PAIR.findall(before)) - Counter(WORD_PAIR.findall(after)))
        stretch = before[start : len(before) - end].strip()
        if start + end == len(after) and not all(each.isspace() or is_prose_mark(each) for each in stretch):
            gone.add(stretch)
        counts.update(sorted(gone))
    return [
        wording for wording, count in counts.most_common(MOST_WORDINGS) if count >= max(3, RECURRING * len(changed))
    ]


def _still_there(wordings: Sequence[str], texts: Sequence[Sequence[str]]) -> dict[str, int]:
    """The first few that some texts have, and how many those are."""
    cells, found = pa.chunked_array([pa.array(each, pa.large_string()) for each in texts], pa.large_string()), {}
    for wording in wordings:
        first, last = (r"\b" * (each.isascii() and each.isalnum()) for each in (wording[0], wording[-1]))
        pattern = first + "".join(f"\\x{{{ord(each):x}}}" for each in wording) + last
        if count := pc.sum(pc.match_substring_regex(cells, pattern, ignore_case=True)).as_py():
            found[wording] = count
        if len(found) == SHOWN:
            break
    return found


def _excerpts(before: str, after: str) -> tuple[str, str]:
    """Both texts round the longest stretch in which they differ."""
    start, end = _common_ends(before, after)
    old, new = (re.findall(r"\w+|\W", text[start : len(text) - end]) for text in (before, after))
    edits = [each for each in SequenceMatcher(None, old, new).get_opcodes() if each[0] != "equal"]
    _, *places = max(edits, key=lambda each: len("".join(old[each[1] : each[2]])))
    excerpts = []
    for text, words, span in ((before, old, places[:2]), (after, new, places[2:])):
        first, stop = (start + len("".join(words[:at])) for at in span)
        first, stop = max(first - CONTEXT, 0), stop + CONTEXT
        part = (
            text[first:stop]
            if stop - first < 8 * CONTEXT
            else f"{text[first : first + 5 * CONTEXT]}…{text[stop - 3 * CONTEXT : stop]}"
        )
        excerpts.append("…" * (first > 0) + part + "…" * (stop < len(text)))
    return excerpts[0], excerpts[1]
