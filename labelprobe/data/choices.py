"""Multiple choice: each row's options, and the place of the right one."""

import ast
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, get_args

import pandas as pd

from labelprobe.data.fields import Places, cell_text
from labelprobe.data.labels import label_text
from labelprobe.data.nesting import LISTS
from labelprobe.data.reading import GoldForm
from labelprobe.data.table import Table, cleaned
from perturbations import InputError
from perturbations.errors import listing

GOLD_FORMS: dict[GoldForm, str] = {
    "key": "the option's own label",
    "letter": "a letter",
    "text": "the option's text",
    "from-0": "a number from 0",
    "from-1": "a number from 1",
}


class Offered(NamedTuple):
    """One row's options, and their own labels if they have any."""

    texts: tuple[str, ...]
    keys: tuple[str, ...] = ()


def letter(place: int) -> str:
    """A to Z, then AA, as a spreadsheet names its columns."""
    return (letter(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)


def holds_options(cells: pd.Series) -> bool:
    """Whether a column has lists that differ by row. One list on every row only names the classes."""
    return len({found.texts for cell in cells.head(200) if (found := offered(cell)) and len(found.texts) > 1}) > 1


def read_options(table: Table, columns: Sequence[str], has_text: Sequence[Any], raw: bool) -> list[Offered]:
    """From one column of lists, or from a column for each option. A row without text may have none."""
    if len(columns) > 1:
        # Columns called A and B, or 1 and 2, are their options' labels.
        keys = tuple(name.rpartition(".")[2] for name in columns)
        keys = keys if all(len(key) == 1 for key in keys) else ()
        cells = zip(*(table.texts(name, raw=True) for name in columns), strict=True)
        rows: list[Offered | None] = [Offered(texts, keys) for texts in cells]
    else:
        rows = list(map(offered, table.cells[columns[0]].tolist()))
    options = []
    for at, row in enumerate(rows):
        texts = list(row.texts) if row else []
        while texts and not texts[-1].strip():
            texts.pop()
        if has_text[at] and len(texts) < 2:
            raise InputError(
                f"{table.place(at)}: {listing(columns)} must hold two options or more. Give --choices-column a "
                "column of lists, or repeat it with a column for each option."
            )
        if has_text[at] and (gaps := [place for place, text in enumerate(texts) if not text.strip()]):
            column = columns[gaps[0] if len(columns) > 1 else 0]
            raise InputError(
                f'{table.place(at)}: option {letter(gaps[0])} in "{column}" is empty, and a later one is not. '
                "Fill it in, or remove the row."
            )
        options.append(Offered(tuple(texts if raw else map(cleaned, texts)), row.keys[: len(texts)] if row else ()))
    return options


def gold_places(
    golds: Sequence[str], options: Sequence[Offered], places: Places, form: str | None, likely: GoldForm | None = None
) -> tuple[list[int], GoldForm]:
    """Each right option's place, by the one way of reading the golds that fits every row. `likely` settles a tie."""
    if form is not None and form not in GOLD_FORMS:
        raise InputError(f'--gold-form takes {", ".join(get_args(GoldForm))}, not "{form}".')
    rows = list(zip(golds, options, strict=True))
    found = {name: [_READERS[name](*row) for row in rows] for name in GOLD_FORMS if form in (None, name)}
    fitting = [name for name, places_found in found.items() if -1 not in places_found]
    if not fitting:
        best = min(found, key=lambda name: found[name].count(-1))
        at, misses = found[best].index(-1), found[best].count(-1)
        rest = f" Other rows give {GOLD_FORMS[best]}, and {misses:,} in all do not." if misses < len(rows) else ""
        raise InputError(
            f'{places.describe(at)}: the answer "{golds[at]}" is not among the options {listing(options[at].texts)}.'
            f"{rest} Correct it, or choose another --label-column."
        )
    first = likely if likely in fitting else fitting[0]
    if first not in ("key", likely) and (other := next((n for n in fitting if found[n] != found[first]), None)):
        at = next(at for at in range(len(rows)) if found[first][at] != found[other][at])
        raise InputError(
            f'{places.describe(at)}: the answer "{golds[at]}" may be {GOLD_FORMS[first]} or {GOLD_FORMS[other]}, and '
            f"every row fits both. Say which with --gold-form {first} or --gold-form {other}."
        )
    return found[first], first


def unwritten(cell: Any) -> Any:
    """A list or an object that was saved to CSV comes back as its text."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, _python_list):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(cell.strip())
    return cell


def offered(cell: Any) -> Offered | None:
    """The options in one cell, if that is what it holds."""
    cell = unwritten(cell)
    if isinstance(cell, dict):
        texts, keys = (cell["text"], cell.get("label")) if "text" in cell else (list(cell.values()), list(cell))
    elif isinstance(cell, LISTS) and all(isinstance(item, dict) and "text" in item for item in cell):
        texts, keys = [item["text"] for item in cell], [item.get("label") for item in cell]
    else:
        texts, keys = cell, None
    if not isinstance(texts, LISTS) or any(isinstance(text, (dict, *LISTS)) for text in texts):
        return None
    return Offered(tuple(map(cell_text, texts)), tuple(map(cell_text, keys)) if isinstance(keys, LISTS) else ())


def _python_list(text: str) -> Any:
    """NumPy writes no commas, and Python would join ['a' 'b'] into one string."""
    string = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?"""
    return ast.literal_eval(re.sub(string, lambda found: found[1] + "," * bool(found[2]), text))


def _among(gold: str, names: Sequence[str]) -> int:
    for spelt in (str, str.casefold):
        if spelt(gold) in (spellings := [spelt(name) for name in names]):
            return spellings.index(spelt(gold))
    return -1


def _by_number(gold: str, row: Offered, start: int) -> int:
    return int(gold) - start if gold.isdecimal() and len(gold) < 9 and 0 <= int(gold) - start < len(row.texts) else -1


_READERS: dict[GoldForm, Callable[[str, Offered], int]] = {
    "key": lambda gold, row: (
        _among(gold.strip("()."), [key.strip("(). ") for key in row.keys]) if gold.strip("().") else -1
    ),
    "letter": lambda gold, row: _among(gold.strip("()."), [letter(place) for place in range(len(row.texts))]),
    "text": lambda gold, row: _among(gold, [label_text(text) for text in row.texts]),
    "from-0": lambda gold, row: _by_number(gold, row, 0),
    "from-1": lambda gold, row: _by_number(gold, row, 1),
}
