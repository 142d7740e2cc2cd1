"""The command that a report names as its origin."""

from contextvars import ContextVar
from typing import Any

COMMAND_LINE: ContextVar[str] = ContextVar("command_line", default="")


def call(function: str, subject: object, **arguments: Any) -> str:
    """What the report gives as its command: the command line, or else the Python call."""
    given = [repr(subject), *(f"{name}={value!r}" for name, value in arguments.items() if value is not None)]
    return COMMAND_LINE.get() or f"lp.{function}({', '.join(given)})"
