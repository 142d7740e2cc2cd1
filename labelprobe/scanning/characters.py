"""What a character is, in any script, and how to show one that cannot be seen."""

import re
import unicodedata
from collections.abc import Sequence

from labelprobe.data.copies import UNSPACED as UNSPACED
from labelprobe.data.copies import is_unspaced as is_unspaced

# Letters, with their marks, of the scripts that put spaces between words. Any other letter is a token by itself.
LETTER = (
    r"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u02af\u0300-\u034e\u0370-\u060b\u0620-\u065f\u066e-\u06d3"
    r"\u0900-\u0963\u0971-\u0dff\u10a0-\u10ff\u1200-\u135f\u1e00-\u1fff\uac00-\ud7a3"
)
ALNUM = rf"[{LETTER}\d]"
BEFORE_WORD, AFTER_WORD = f"(?<!{ALNUM})", f"(?!{ALNUM})"
SENTENCE_ENDS = frozenset(".!?…。！？．؟।")
# Inside running text these belong to the content, as words do.
PUNCTUATION = frozenset(".,;:'\"-()/%?，。、；：（）《》．％،।")
PAIRS = dict(zip("([{<（【「『《〈〔“‘«", ")]}>）】」』》〉〕”’»", strict=True))
MARKUP = frozenset("*_|\\{}[]<>~^`•§¶†‡※")
is_alnum = re.compile(ALNUM).match
_NAMES = {"\n": "line break", "\r": "carriage return", "\t": "tab"}
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}


def is_invisible(character: str) -> bool:
    if character.isspace() or unicodedata.category(character)[0] in "CZ":
        return True
    name = unicodedata.name(character, "")
    return any(word in name for word in ("VARIATION SELECTOR", "FILLER", "JOINER", "BLANK"))


def is_prose_mark(character: str) -> bool:
    """Punctuation and signs that say something in running text, as in "we'll", "$5" or "C++"."""
    category = unicodedata.category(character)
    return character not in MARKUP and (category[0] == "P" or category == "Sc" or character in "+=°±×")


def family(character: str) -> str:
    """A name for characters that are alike, in the plural."""
    category, script = unicodedata.category(character), unicodedata.name(character, "?").split()[0]
    if is_invisible(character):
        return "unusual spaces and line breaks" if character.isspace() else "invisible characters"
    if script == "FULLWIDTH" and character not in PUNCTUATION:
        return "full-width characters"
    if category[0] == "M":
        return "combining marks"
    if category[0] in "LN":
        accented = "accented " if script == "LATIN" and not character.isascii() else ""
        return f"{accented}{script.title()} characters"
    return "punctuation marks" if category[0] == "P" or character.isascii() else "symbols"


def name_of(character: str) -> str:
    return _NAMES.get(character) or unicodedata.name(character, "a control code").lower()


def visible(text: str) -> str:
    return "".join(_ESCAPES.get(c) or (f"\\u{ord(c):04x}" if c != " " and is_invisible(c) else c) for c in text)


def quoted(text: str, most: int = 60) -> str:
    return f'"{visible(text if len(text) <= most else text[: most - 1] + "…")}"'


def some_of(names: Sequence[str], most: int = 4) -> str:
    """The first few in quotation marks, and how many more there are."""
    shown = [quoted(name) for name in names[:most]]
    if len(names) > most:
        shown.append(f"{len(names) - most:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def first_few(names: Sequence[str], most: int = 3, width: int = 60) -> str:
    listed = ", ".join(quoted(name, width) for name in names[:most])
    return f"{listed}, …" if len(names) > most else listed


def whole_word(pattern: str, first: str, last: str) -> str:
    """`pattern`, which starts with `first` and ends with `last`, but not as a part of a longer word."""
    return (BEFORE_WORD if is_alnum(first) else "") + pattern + (AFTER_WORD if is_alnum(last[-1:]) else "")
