"""Users' text as it is shown: in stretches with its marker marked, or as tokens in their roles' colours."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pandas as pd


AROUND, MOST_SPANS = 45, 3
NOTHING, SPACE = "∅", "␣"
# Python calls these printable, yet they leave no ink: a joiner, fillers, a blank and variation selectors.
BLANK = re.compile("[\u034f\u115f\u1160\u180b-\u180f\u2800\u3164\uffa0\ufe00-\ufe0f\U000e0100-\U000e01ef]")

ROLE_COLOURS = {
    "special": "#D9D9D9",
    "instruction": "#CC79A7",
    "lead": "#F0E442",
    "text": "#A6D5F2",
    "cue": "#7FCEB9",
    "label": "#EE8A45",
    "slot": "#FFFFFF",
    "trailer": "#F2CF7F",
    "reply": "#C5B3EE",
    "virtual": "#B9C98B",
}
CONDITIONS = {
    "present": "with the marker",
    "absent": "without it",
    "reversed": "with another class's",
    "served": "as served",
}
UNPARSED = "(no label)"  # What a reply that names no class is read as.
POSITIVE, NEGATIVE = "#00304D", "#B30000"
MOST_TOKENS = 400
TOKEN = "display:inline-block;margin:1px;padding:0 3px 6px;color:black;font:13px/1.6 monospace;white-space:pre"


class Stretch(NamedTuple):
    """`spelt` stands for what could not be seen. `faded` is out of the model's sight, and `read` where it answers."""

    text: str
    marked: bool = False
    spelt: bool = False
    faded: bool = False
    read: bool = False


def marked_text(text: str, spans: Iterable[Sequence[int]] = ()) -> list[Stretch]:
    """The text round its first few spans, or its two ends. A span of no width shows where something is missing."""
    places = sorted((start, end) for start, end in spans)
    edges = [edge for place in places[:MOST_SPANS] for edge in place] or [AROUND, len(text)]
    if len(text) <= 3 * AROUND:
        edges = [AROUND, 2 * AROUND]
    kept = sorted({at for edge in edges for at in range(max(0, edge - AROUND), min(len(text), edge + AROUND))})
    missing, letters, last = {start for start, end in places if start == end}, [], -1
    for at in (*kept, len(text)):
        if at > last + 1:
            letters.append(Stretch("…", any(start <= last < at < end for start, end in places), spelt=True))
        if at in missing:
            letters.append(Stretch(NOTHING, marked=True, spelt=True))
        if at < len(text):
            span = next((place for place in places if place[0] <= at < place[1]), None)
            shown = _space(text, at, span) if text[at] == " " else visible(text[at])
            letters.append(Stretch(shown, span is not None, shown != text[at]))
        last = at
    return joined(letters) or [Stretch("(empty)", spelt=True)]


def visible(letter: str) -> str:
    """The letter, or its escape if it cannot be seen."""
    return letter if letter.isprintable() and not BLANK.match(letter) else letter.encode("unicode_escape").decode()


def joined(stretches: Iterable[Stretch]) -> list[Stretch]:
    """Neighbours that look alike become one."""
    alike = groupby(stretches, lambda stretch: stretch._replace(text=""))
    return [look._replace(text="".join(stretch.text for stretch in group)) for look, group in alike]


def _space(text: str, at: int, span: tuple[int, int] | None) -> str:
    """One space between two words is left as it is, unless it is all of the marker."""
    between = text[max(0, at - 1) : at].strip() and text[at + 1 : at + 2].strip()
    return " " if between and span != (at, at + 1) else SPACE


def tokens_html(table: "pd.DataFrame", name: str, column: str = "attention") -> str:
    """`table` has `token` and `role`, and may have `read`, `visible` and `column`."""
    values = table[column].fillna(0).tolist() if column in table else [0.0] * len(table)
    scale, spans = max(map(abs, values), default=0) or 1, []
    for token, value in zip(table.to_dict("records"), values, strict=True):
        tip = token_tip(token)
        if token.get("visible", True) and column in table:
            tip += f", attention {value:.1%}" if column == "attention" else f", {column} {value:+.2f}"
        bar = NEGATIVE if value < 0 else POSITIVE
        style = (
            f"{TOKEN};background:linear-gradient({bar},{bar}) bottom left/{abs(value) / scale:.0%} 5px no-repeat "
            f"{ROLE_COLOURS[token['role']]};border:{'2px solid black' if token.get('read') else '1px solid #bbb'}"
            f"{'' if token.get('visible', True) else ';opacity:.45'}"
        )
        spans.append(f'<span class="token" title="{escape(tip)}" style="{style}">{escape(token_text(token))}</span>')
    if len(spans) > MOST_TOKENS:
        spans[MOST_TOKENS // 2 : -MOST_TOKENS // 2] = [" … "]
    return f'<div class="tokens tex2jax_ignore mathjax_ignore"><b>{escape(name)}</b> {"".join(spans)}</div>'


def token_text(token: Mapping[str, Any]) -> str:
    """Where the bytes of a character are several tokens, the last shows the character and the others a dot."""
    text, written = str(token["token"]), token.get("written")
    if (
        isinstance(written, str)
        and not text.isascii()
        and written.strip() not in (text.strip(), text.removeprefix("##"))
    ):
        text = written.strip() or "·"
    return text.replace("\n", "↵").strip(" ") or "␣"


def token_tip(token: Mapping[str, Any]) -> str:
    """What a token is: its role and field, and what the read position has to do with it."""
    field = f" of {token['field']}" if token.get("field") not in (None, "", "text") else ""
    read = ", read position" if token.get("read") else ""
    unseen = "" if token.get("visible", True) else ", out of the read position's sight"
    return token["role"] + field + read + unseen


def attribution_html(tokens: "pd.DataFrame", name: str, texts: int) -> str:
    """The first few texts of an attribution table, each marked if its attributions do not add up."""
    return "".join(
        tokens_html(
            text.rename(columns={"value": "attribution"}),
            name if text.complete.all() else f"{name} (incomplete: off by {text.error.iloc[0]:+.2f})",
            "attribution",
        )
        for _, text in list(tokens.groupby("row", sort=False))[:texts]
    )
