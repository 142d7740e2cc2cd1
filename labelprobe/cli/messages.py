"""Errors and notices on standard error, and the exit status."""

import errno
import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from labelprobe.notices import keeping_notices, notices_so_far
from perturbations.errors import ON_COMMAND_LINE, InputError, RunError

RUN_FAILED, FAULT_FOUND, BAD_INPUT, INTERRUPTED = 1, 1, 2, 130
KEPT = "Finished work is kept, and the same command continues from it."


def printable(text: object) -> str:
    """Control characters in users' text are spelt out, so that they cannot steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(text))


def say(kind: str, message: object) -> None:
    print(f"{kind}: " + printable(message).replace("\n", "\n" + " " * (len(kind) + 2)), file=sys.stderr)


def print_json(value: dict[str, Any] | list[dict[str, Any]]) -> None:
    """The object, or each object of a list, has under `notices` its own and those printed for the whole command."""
    objects = value if isinstance(value, list) else [value]
    owned = {notice for one in objects for notice in one.get("notices", ())}
    general = [notice for notice in notices_so_far() if notice not in owned]
    objects = [one | {"notices": [*one.get("notices", ()), *general]} for one in objects]
    print(json.dumps(objects if isinstance(value, list) else objects[0], indent=1))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say("note", record.getMessage())


@contextmanager
def reporting() -> Iterator[None]:
    """Print notices, and turn what a user can put right into a message and an exit status."""
    log, handler = logging.getLogger("labelprobe"), _Notices()
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    token = ON_COMMAND_LINE.set(True)
    try:
        with keeping_notices():
            yield
    except InputError as error:
        say("error", error)
        raise typer.Exit(BAD_INPUT) from None
    except RunError as error:
        say("error", error)
        raise typer.Exit(RUN_FAILED) from None
    except KeyboardInterrupt:
        say("stopped", KEPT)
        raise typer.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        say("error", f"{cause}. {KEPT}" if full else f"{cause}.")
        raise typer.Exit(RUN_FAILED if full else BAD_INPUT) from None
    finally:
        ON_COMMAND_LINE.reset(token)
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
