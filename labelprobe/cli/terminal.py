"""Results on standard output, with users' text never read as markup; errors and notices on standard error."""

import errno
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from textwrap import fill
from typing import TYPE_CHECKING, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from labelprobe.notices import keeping_notices, log, notices_so_far
from labelprobe.pages.text import ROLE_COLOURS, Stretch
from perturbations.errors import ON_COMMAND_LINE, InputError, RunError

if TYPE_CHECKING:
    from labelprobe.pages.rendering import TextTable

MODEL_WIDTH = 30
RUN_FAILED, FAULT_FOUND, BAD_INPUT, INTERRUPTED = 1, 1, 2, 130
KEPT = "Finished work is kept, and the same command continues from it."

STYLES = {
    "leak": "red",
    "collapsed": "red",
    "mismatch": "yellow",
    "suspect": "yellow",
    "degraded": "yellow",
    "undertrained": "yellow",
}


def printable(text: object) -> str:
    """Control characters in users' text are spelt out, so that they cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(text))


def print_message(kind: str, message: object) -> None:
    print(f"{kind}: " + printable(message).replace("\n", "\n" + " " * (len(kind) + 2)), file=sys.stderr)


def print_json(value: dict[str, Any] | list[dict[str, Any]]) -> None:
    """The object, or each object of a list, has under `notices` its own and those printed for the whole command."""
    objects = value if isinstance(value, list) else [value]
    included = {notice for one in objects for notice in one.get("notices", ())}
    general = [notice for notice in notices_so_far() if notice not in included]
    objects = [one | {"notices": [*one.get("notices", ()), *general]} for one in objects]
    print(json.dumps(objects if isinstance(value, list) else objects[0], indent=1))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message("note", record.getMessage())


@contextmanager
def reporting() -> Iterator[None]:
    """Print notices, and turn what a user can put right into a message and an exit status."""
    handler = _Notices()
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    token = ON_COMMAND_LINE.set(True)
    try:
        with keeping_notices():
            yield
    except InputError as error:
        print_message("error", error)
        raise typer.Exit(BAD_INPUT) from None
    except RunError as error:
        print_message("error", error)
        raise typer.Exit(RUN_FAILED) from None
    except KeyboardInterrupt:
        print_message("stopped", KEPT)
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        print_message("error", f"{cause}. {KEPT}" if full else f"{cause}.")
        raise typer.Exit(RUN_FAILED if full else BAD_INPUT) from None
    finally:
        ON_COMMAND_LINE.reset(token)
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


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


def print_conditions(out: Console, scores: "TextTable", unit: str) -> None:
    """A `conditions_table`, with a column for each model, since their names are long and their figures wide."""
    by_model = scores.frame.set_index("model")
    rows = [[name, *cells] for name, cells in by_model.items()]
    header = ["", *(fill(printable(name), MODEL_WIDTH) for name in by_model.index)]
    out.print(table(f"{scores.title} ({unit})", header, rows, [""]))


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


def print_tokens(
    out: Console,
    name: str,
    tokens: Sequence[str],
    roles: Sequence[str],
    reads: Sequence[int],
    starts: Mapping[int | None, str] | None = None,
) -> None:
    """Without colour, each stretch of tokens is named by its role instead. `starts` names what begins at a token."""
    line = Text().append(printable(f"{name:<8}"), "bold")
    for at, (token, role) in enumerate(zip(tokens, roles, strict=True)):
        if starts and at in starts:
            line.append(f" | {starts[at].upper()}", "bold")
        if not out.color_system and (at == 0 or role != roles[at - 1]):
            line.append(f" {role}:")
        word = printable(token.replace("\n", "↵")).strip(" ") or "␣"
        style = f"black on {ROLE_COLOURS[role]}"
        line.append(" ").append(*((f"»{word}«", f"bold underline {style}") if at in reads else (word, style)))
    out.print(line, soft_wrap=True)
