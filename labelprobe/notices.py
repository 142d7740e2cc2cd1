"""Notices: what a user should know about a result. Each is a code and its values, worded in `sentences/`."""

import logging
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any, Self

from perturbations.errors import listing, option

log = logging.getLogger("labelprobe")
_kept: ContextVar[list["Notice"] | None] = ContextVar("notices", default=None)


class Notice(str):
    """It reads as its sentence, worded for the command line or for Python. Code asks for its `code` and `values`.

    Only those two are stored, so values are what JSON can hold, and a sentence can be reworded in any release.
    """

    code: str
    values: dict[str, Any]

    def __new__(cls, code: str, /, **values: Any) -> Self:
        notice = super().__new__(cls, _Wording().format(_sentences()[code], **values))
        notice.code, notice.values = code, values
        return notice

    def to_dict(self) -> dict[str, Any]:
        values = {name: item.to_dict() if isinstance(item, Notice) else item for name, item in self.values.items()}
        return {"code": self.code, "values": values}

    @classmethod
    def of(cls, saved: str | Mapping[str, Any]) -> "Notice":
        """From what `to_dict` gives, or from words that have no code."""
        if isinstance(saved, str):
            return saved if isinstance(saved, Notice) else cls("text", text=saved)
        try:
            return cls(saved["code"], **saved["values"])
        except KeyError:  # A stored run must open even if a later release has no such sentence.
            return cls("text", text=f"{saved['code']}: {saved['values']}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Notice.of, (self.to_dict(),)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        from pydantic_core import core_schema

        stored = core_schema.plain_serializer_function_ser_schema(lambda item: cls.of(item).to_dict(), when_used="json")
        return core_schema.no_info_plain_validator_function(cls.of, serialization=stored)


def first_line(error: Exception) -> str:
    """What a message quotes of a library's error."""
    return str(error).strip().partition("\n")[0]


class _Wording(Formatter):
    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not field_name.startswith("--"):
            return super().get_field(field_name, args, kwargs)
        name, _, value = field_name[2:].partition("=")
        return option(name.replace("-", "_"), value or None), field_name

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if conversion == "l":
            return listing(value)
        return Notice.of(value) if conversion == "n" else super().convert_field(value, conversion)


@cache
def _sentences() -> dict[str, str]:
    files = sorted(Path(__file__).with_name("sentences").glob("*.toml"))
    return {code: text for path in files for code, text in tomllib.loads(path.read_text("utf-8")).items()}


@contextmanager
def keeping_notices() -> Iterator[None]:
    """A context, or a decorator, within which `notices_so_far` knows what was logged. Printing is left as it is."""
    outer, notices = _kept.get(), list[Notice]()

    def keep(record: logging.LogRecord) -> bool:
        if _kept.get() is notices:  # Not so in an inner context, or on another thread.
            notices.append(record.msg if isinstance(record.msg, Notice) else Notice.of(record.getMessage()))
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


def notices_so_far(*known: str) -> tuple[Notice, ...]:
    """The `known` notices, then those logged in the innermost `keeping_notices`. Each comes once."""
    return tuple(dict.fromkeys(map(Notice.of, (*known, *(_kept.get() or ())))))
