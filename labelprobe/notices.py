"""What is logged while a command runs, kept for its page and its JSON."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("labelprobe")
_kept: ContextVar[list[str] | None] = ContextVar("notices", default=None)


@contextmanager
def keeping_notices() -> Iterator[None]:
    """A context, or a decorator, within which `notices_so_far` knows what was logged. Printing is left as it is."""
    outer, notices = _kept.get(), list[str]()

    def keep(record: logging.LogRecord) -> bool:
        if _kept.get() is notices:  # Not so in an inner context, or on another thread.
            notices.append(record.getMessage())
        return True

    # A handler would not do: with any handler, Python stops printing warnings by default.
    token = _kept.set(notices)
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)
        _kept.reset(token)
        if outer is not None:
            outer += notices


def notices_so_far(*known: str) -> tuple[str, ...]:
    """The `known` notices, then those logged in the innermost `keeping_notices`. Each comes once."""
    return tuple(dict.fromkeys((*known, *(_kept.get() or ()))))
