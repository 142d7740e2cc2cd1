"""The command that a report names as its origin, and the words that name its data in another command."""

from collections.abc import Mapping
from contextvars import ContextVar
from os import PathLike, fspath
from typing import Any

COMMAND_LINE: ContextVar[str] = ContextVar("command_line", default="")


def call(function: str, subject: object, **arguments: Any) -> str:
    """What the report gives as its command: the command line, or else the Python call."""
    given = [repr(subject), *(f"{name}={value!r}" for name, value in arguments.items() if value is not None)]
    return COMMAND_LINE.get() or f"lp.{function}({', '.join(given)})"


def reading_arguments(source: Any, reading: Mapping[str, Any]) -> tuple[str, ...]:
    """A source and the keywords of `load_task` as a command line has them. Nothing for data that is only in memory."""
    if not isinstance(source, str | PathLike):
        return ()
    words = [fspath(source)]
    for name, value in reading.items():
        if not value or name in ("also_eval", "raw"):
            continue
        if name == "class_names" and not isinstance(value, str):
            value = ",".join(map("{0[0]}={0[1]}".format, value.items()) if isinstance(value, Mapping) else value)
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        else:
            words += [
                word for item in (value if isinstance(value, list | tuple) else [value]) for word in (flag, str(item))
            ]
    return tuple(words)
