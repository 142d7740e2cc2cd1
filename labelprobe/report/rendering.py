"""Templates to HTML. A page extends base.html, and is made of the macros in parts.html."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from labelprobe.plots.colours import ROLE_COLOURS


class Heading(NamedTuple):
    anchor: str
    text: Markup
    below: list["Heading"]


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@cache
def fixed_text(name: str) -> dict[str, Any]:
    """`captions` or `terms`."""
    return tomllib.loads((files("labelprobe.report") / "templates" / f"{name}.toml").read_text(encoding="utf-8"))


def _headings(body: str) -> list[Heading]:
    """The contents list is read off the page, so it misses nothing. Users' text is escaped, and holds no tags."""
    found: list[Heading] = []
    for level, anchor, text in re.findall(r'<h([23]) id="([^"]+)">([^<]*)', body):
        (found[-1].below if level == "3" and found else found).append(Heading(anchor, Markup(text), []))
    return found


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("labelprobe.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"roles": ROLE_COLOURS, "terms": fixed_text("terms")}
    templates.filters["headings"] = _headings
    return templates
