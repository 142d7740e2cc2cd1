"""The words round a text and a label. They are data: built in for two languages, or a user's own."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import resources
from pathlib import Path
from string import Formatter
from typing import Any, Literal, Self

from perturbations.errors import InputError, listing, read_toml

Language = Literal["en", "zh"]
CLASS_KEYS = ("code", "synonym", "paraphrase")
INSTRUCTION_FIELDS = {
    "list": {"classes"},
    "question": {"classes"},
    "few-shot": {"classes", "examples"},
    "multi-label": set(),
}


@dataclass(frozen=True)
class Wording:
    """Phrases, instructions, and the forms a user has chosen for classes."""

    cue: str
    lead: str
    trailer: str
    paraphrase: str
    codes: Sequence[str]
    synonyms: Sequence[str]
    instructions: Mapping[str, str]
    classes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @classmethod
    def builtin(cls, language: Language = "en") -> Self:
        source = resources.files("perturbations") / "languages" / f"{language}.toml"
        return cls(**tomllib.loads(source.read_text(encoding="utf-8")))

    def updated(self, changes: Mapping[str, Any]) -> Self:
        changes = check_wording(changes)
        instructions = {**self.instructions, **changes.get("instructions", {})}
        return replace(self, **{**changes, "instructions": instructions})


def write_instruction(
    style: str,
    wording: Wording,
    classes: Sequence[str],
    codes: Sequence[str] | None,
    examples: Sequence[tuple[str, str]] = (),
    multi_label: bool = False,
) -> str:
    """Fill one of the wording's instructions. `examples` are pairs of a text and its answer.

    Without `codes`, where the answer is a name or a row of values, the classes are listed by name.
    """
    entries = classes if codes is None else [f"{code}: {name}" for code, name in zip(codes, classes, strict=True)]
    text = wording.instructions[style].format(
        classes=", ".join(entries),
        examples="\n".join(f"{example} {wording.cue} {answer}" for example, answer in examples),
    )
    if multi_label:
        text = f"{wording.instructions['multi-label'].format()}\n{text}"
    return text.rstrip("\n") + "\n"


def detect_language(texts: Iterable[str]) -> Language:
    """Chinese where Han characters outnumber words in Latin letters."""
    joined = " ".join(texts)
    return "zh" if len(re.findall("[\u3400-\u9fff]", joined)) > len(re.findall("[A-Za-z]+", joined)) else "en"


def read_wording(path: str | Path) -> dict[str, Any]:
    """The checked keys of a wording file."""
    keys = read_toml(path, "wording")
    try:
        return check_wording(keys)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def check_wording(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Check a user's keys, and trim the spaces that the layouts supply themselves."""
    checked: dict[str, Any] = {}
    for key, value in _table(changes, "the wording", [item.name for item in fields(Wording)]).items():
        if key == "classes":
            checked[key] = {
                _as_typed(str(name)): {
                    form: _words(words, f"classes.{name}.{form}")
                    for form, words in _table(forms, f"classes.{name}", CLASS_KEYS).items()
                }
                for name, forms in _table(value, key).items()
            }
        elif key == "instructions":
            checked[key] = {
                style: _template(words, f"instructions.{style}", INSTRUCTION_FIELDS[style])
                for style, words in _table(value, key, list(INSTRUCTION_FIELDS)).items()
            }
        elif key in ("codes", "synonyms"):
            if not isinstance(value, list | tuple):
                raise InputError(f"{key} must be a list of words.")
            checked[key] = [_words(word, key) for word in value]
        elif key == "paraphrase":
            checked[key] = _template(value, key, {"name"})
            if "{name}" not in checked[key]:
                raise InputError("paraphrase must hold {name}, or every class would get the same one.")
        else:
            words = _words(value, key)
            checked[key] = _as_typed(value).rstrip(" ") if key == "trailer" else words
    return checked


def _table(value: Any, place: str, keys: Sequence[str] | None = None) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{place} must be a table of keys and values.")
    if keys is not None and (unknown := [key for key in value if key not in keys]):
        raise InputError(f"{place} has no key {listing(unknown)}. Its keys are {listing(keys)}.")
    return value


def _words(value: Any, place: str) -> str:
    if not isinstance(value, str) or not _as_typed(value).strip(" "):
        raise InputError(f"{place} must be text in quotes, and not empty.")
    return _as_typed(value).strip(" ")


def _as_typed(text: str) -> str:
    """Without the no-break spaces and split accents that pasting brings, which would tokenize differently."""
    return unicodedata.normalize("NFC", text.replace("\xa0", " "))


def _template(value: Any, place: str, allowed: set[str]) -> str:
    template = _words(value, place)
    try:
        used = [item[1:] for item in Formatter().parse(template) if item[1] is not None]
    except ValueError as error:
        raise InputError(f"{place} has an unmatched brace. Write a literal one twice.") from error
    if any(name not in allowed or form or conversion for name, form, conversion in used):
        known = ", ".join(f"{{{name}}}" for name in sorted(allowed)) or "none"
        raise InputError(f"{place} has an unknown field (allowed: {known}). Write a literal brace twice.")
    return template
