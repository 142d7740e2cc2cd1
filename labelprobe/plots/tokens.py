"""Tokens as HTML, in their roles' colours, with a bar for a measured value and its number on hover."""

from collections.abc import Mapping
from html import escape
from typing import Any

import pandas as pd

from labelprobe.plots.style import NEGATIVE, POSITIVE, ROLE_COLOURS

MOST_TOKENS = 400
TOKEN = "display:inline-block;margin:1px;padding:0 3px 6px;color:black;font:13px/1.6 monospace;white-space:pre"


def tokens_html(table: pd.DataFrame, name: str, column: str = "attention") -> str:
    """`table` has `token` and `role`, and may have `read`, `visible` and `column`."""
    values = table[column] if column in table else pd.Series(0.0, table.index)
    scale, spans = values.abs().max() or 1, []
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
    unseen = ", out of the read position's sight" * (not token.get("visible", True))
    return token["role"] + field + ", read position" * bool(token.get("read")) + unseen


def attribution_html(tokens: pd.DataFrame, name: str, texts: int) -> str:
    """The first few texts of an attribution table, each marked if its attributions do not add up."""
    return "".join(
        tokens_html(
            text.rename(columns={"value": "attribution"}),
            name if text.complete.all() else f"{name} (incomplete: off by {text.error.iloc[0]:+.2f})",
            "attribution",
        )
        for _, text in list(tokens.groupby("row", sort=False))[:texts]
    )
