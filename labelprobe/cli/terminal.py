"""Results on standard output, with users' text never read as markup."""

import sys
from collections.abc import Iterable, Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from labelprobe.cli.messages import printable
from labelprobe.plots.style import ROLE_COLOURS
from labelprobe.report.marking import Stretch

STYLES = {
    "leak": "red",
    "collapsed": "red",
    "mismatch": "yellow",
    "suspect": "yellow",
    "degraded": "yellow",
    "undertrained": "yellow",
}


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 120)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], words: Iterable[str]) -> Table:
    """Columns named in `words` are set left, and the others right."""
    left = set(words)
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    drawn.title, drawn.title_justify = (
        Text("\n" + printable(title), "bold", no_wrap=True, overflow="ignore"),
        "left",
    )
    for name in header:
        drawn.add_column(name, justify="left" if name in left else "right", overflow="fold", no_wrap=name not in left)
    for row in rows:
        styles = [
            STYLES.get(str(c), "") if n in ("verdict", "outcome") else "" for n, c in zip(header, row, strict=True)
        ]
        drawn.add_row(*(Text(printable(cell), style) for cell, style in zip(row, styles, strict=True)))
    return drawn


def marked_line(stretches: Iterable[Stretch]) -> Text:
    """Marked text stands between » and «, which show without colour too."""
    line = Text()
    for marked, group in groupby(stretches, lambda stretch: stretch.marked):
        part = Text.assemble(*((printable(s.text), "dim" if s.spelt and not marked else "") for s in group))
        line += Text.assemble("»", part, "«", style=f"black on {ROLE_COLOURS['label']}") if marked else part
    return line


def print_indented(out: Console, text: Text, spaces: int = 2) -> None:
    for line in text.wrap(out, out.width - spaces, overflow="fold"):
        line.rstrip()
        out.print(Text(" " * spaces) + line)


def print_tokens(out: Console, name: str, tokens: Sequence[str], roles: Sequence[str], reads: Sequence[int]) -> None:
    """Without colour, each stretch of tokens is named by its role instead."""
    line = Text().append(printable(f"{name:<8}"), "bold")
    for at, (token, role) in enumerate(zip(tokens, roles, strict=True)):
        if not out.color_system and (at == 0 or role != roles[at - 1]):
            line.append(f" {role}:")
        word = printable(token.replace("\n", "↵")).strip(" ") or "␣"
        style = f"black on {ROLE_COLOURS[role]}"
        line.append(" ").append(*((f"»{word}«", f"bold underline {style}") if at in reads else (word, style)))
    out.print(line, soft_wrap=True)
