"""Users' text as labels that fit: measured in the figure's font, and never read as mathematics."""

import logging
import re
import warnings
from functools import cache, lru_cache

from matplotlib import font_manager
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

CJK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Microsoft YaHei",
    "SimHei",
    "WenQuanYi Zen Hei",
)
SIZE, TITLE_SIZE = 9, 9.5
SANS, MONO = "DejaVu Sans", "DejaVu Sans Mono"
SLACK = 1.06  # On a grid of pixels, letters come out a little wider than their outlines.


def plain(text: object, most: int = 32) -> str:
    """On one line, and shortened in the middle to `most` characters."""
    return _inert(_shortened(_one_line(text), most))


def wrapped(text: object, room: float, most_lines: int = 3, size: float = SIZE) -> str:
    """In lines of at most `room` inches. What needs more than `most_lines` loses its middle."""
    whole = _one_line(text)
    most = min(len(whole), int(most_lines * room * 300 / size))
    while len(lines := _lines(_shortened(whole, most), room, size)) > most_lines:
        most = min(most - 1, int(0.93 * most))
    return _inert("\n".join(lines))


def inches(label: str, size: float = SIZE, font: str = SANS) -> float:
    """The width of its longest line."""
    return size * max(sum(_letter_inches(c, font) for c in line) for line in label.replace(r"\$", "$").split("\n"))


def height(label: str, size: float = SIZE) -> float:
    """In inches. A CJK font's lines are the taller."""
    return (label.count("\n") + 1) * size * (1.5 if re.search("[\u2e80-\uffff]", label) else 1.25) / 72


@cache
def cjk_fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in CJK_FONTS if name in installed][:1]


def _lines(text: str, room: float, size: float) -> list[str]:
    """Broken after a space, a hyphen or an underscore, or else anywhere."""
    lines = [""]
    for word in re.findall(r"[^ _-]*[ _-]|[^ _-]+", text):
        for piece in [word] if inches(word.rstrip(), size) <= room else word:
            if lines[-1] and inches((lines[-1] + piece).rstrip(), size) > room:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


@lru_cache(maxsize=20_000)
def _letter_inches(letter: str, font: str) -> float:
    """At a size of one point. It is measured between two bars, since a space has no outline."""
    properties = FontProperties(family=[font, SANS, *cjk_fonts()], size=100)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        wide, bare = (
            text_to_path.get_text_width_height_descent(s, properties, False)[0] for s in (f"|{letter}|", "||")
        )
    return SLACK * (wide - bare) / 100 / 72


def _one_line(text: object) -> str:
    line = re.sub(r"[\x00-\x1f\x7f]", " ", str(text).replace("\n", "↵"))
    if re.search("[\u3400-\u9fff]", line) and not cjk_fonts():
        _say_no_cjk_font()
    return line


def _shortened(line: str, most: int) -> str:
    return line if len(line) <= most else f"{line[: most // 2]}…{line[len(line) - (most - 1) // 2 :]}"


def _inert(line: str) -> str:
    return line.replace("$", r"\$")


@cache
def _say_no_cjk_font() -> None:
    logging.getLogger("labelprobe").warning(
        "Chinese text in figures needs a CJK font. Install Noto Sans CJK (on Debian, fonts-noto-cjk), "
        "delete Matplotlib's font cache, and run `labelprobe report`."
    )
