"""The error for anything a user can put right, and help with its messages."""

import shlex
import tomllib
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
ON_COMMAND_LINE = ContextVar("on_command_line", default=False)


class InputError(ValueError):
    """Bad data, settings or wording. The message names the cause and the way out."""


class RunError(RuntimeError):
    """A run cannot give a trustworthy number."""


def option(name: str, value: object = None) -> str:
    """An option as its user writes it: `--max-length 64` on the command line, and `max_length=64` in Python."""
    if not ON_COMMAND_LINE.get():
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = "--" + name.replace("_", "-")
    if value is None or value is True:
        return flag
    word = shlex.quote(",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
    return f"{flag}={word}" if word.startswith("-") else f"{flag} {word}"


def listing(items: Iterable[object], most: int = 12) -> str:
    """Quote items for a message, keeping it short however many or long they are."""
    texts = [str(item) for item in items]
    shown = ", ".join(f'"{text[:57]}..."' if len(text) > 60 else f'"{text}"' for text in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def and_list(items: Iterable[str]) -> str:
    *most, last = items
    return f"{', '.join(most)} and {last}" if most else last


def read_toml(path: str | Path, kind: str) -> dict[str, Any]:
    """A file that a user wrote, with errors that name it."""
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the {kind} file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8, which TOML requires. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


class Named(dict[str, Item]):
    """A list's items by their `name`, with an error for any other that says what there is."""

    def __init__(self, kind: str, items: Iterable[Item]) -> None:
        super().__init__((getattr(item, "name"), item) for item in items)  # noqa: B009
        self.kind = kind

    def __missing__(self, name: Any) -> Item:
        raise InputError(f'There is no {self.kind} "{name}". Choose from {listing(self, len(self))}.')
