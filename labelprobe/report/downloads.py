"""Figures and tables as a page shows them, with their files inside it, so that it can be sent alone."""

import gzip
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from labelprobe.report.rendering import TextTable, to_csv

if TYPE_CHECKING:
    from labelprobe.plots.style import Figure

FIGURE_FORMATS = ("png", "svg", "pdf")
MEDIA = {"png": "image/png", "svg": "image/svg+xml", "pdf": "application/pdf", "csv": "text/csv", "tex": "text/x-tex"}
PACKED_FROM = 8_000  # Bytes. A page of 200 runs would be mostly SVG.


class Download(NamedTuple):
    """A link. The page's script unpacks a file whose `name` ends in `.gz`."""

    label: str
    name: str
    address: str


class Geometry(NamedTuple):
    """A figure's size in inches, and each layout's part of it: left, top, width and height, as percentages."""

    width: float
    height: float
    parts: Sequence[tuple[str, float, float, float, float]] = ()

    @classmethod
    def of(cls, figure: "Figure") -> "Geometry":
        return cls(round(figure.get_figwidth(), 2), round(figure.get_figheight(), 2), figure.parts())


class Picture(NamedTuple):
    source: str
    geometry: Geometry


class ShownFigure(NamedTuple):
    """For the macro `figure`. `layouts` are those that it has, and `narrow` stands in for `picture` on a phone."""

    name: str
    title: str
    caption: str
    picture: Picture
    downloads: list[Download]
    layouts: Sequence[str] = ()
    narrow: Picture | None = None


class ShownTable(NamedTuple):
    """For the macro `table`. `terms` are those of terms.toml that are explained under it."""

    name: str
    table: TextTable
    downloads: list[Download]
    terms: Sequence[str] = ()


def embed_figure(name: str, title: str, caption: str, figure: "Figure", data: pd.DataFrame) -> ShownFigure:
    """`name` is that of its files, and its anchor."""
    return stored_figure(name, title, caption, figure_files(figure, data), Geometry.of(figure))


def embed_picture(figure: "Figure") -> Picture:
    return Picture(data_address(figure.file("png")), Geometry.of(figure))


def figure_files(figure: "Figure", data: pd.DataFrame) -> dict[str, bytes]:
    """The figure is laid out once, for its first file, and then stays as it is."""
    files = {"csv": to_csv(data).encode()}
    for form in FIGURE_FORMATS:
        files[form] = figure.file(form)
        figure.set_layout_engine(None)
    return files


def stored_figure(name: str, title: str, caption: str, files: Mapping[str, bytes], geometry: Geometry) -> ShownFigure:
    downloads = [download(f"{name}.{form}", files[form]) for form in ("pdf", "svg", "csv")]
    return ShownFigure(name, title, caption, Picture(data_address(files["png"]), geometry), downloads)


def embed_table(name: str, table: TextTable, terms: Sequence[str] = ()) -> ShownTable:
    return ShownTable(name, table, [download(*file) for file in table_files(name, table).items()], terms)


def table_files(name: str, table: TextTable) -> dict[str, bytes]:
    return {f"{name}-shown.csv": table.csv().encode(), f"{name}-shown.tex": table.latex().encode()}


def download(name: str, data: bytes) -> Download:
    form = name.rpartition(".")[2]
    label = "LaTeX" if form == "tex" else form.upper()
    if len(data) >= PACKED_FROM and form not in ("png", "pdf"):
        return Download(label, f"{name}.gz", packed_address(data))
    return Download(label, name, data_address(data, MEDIA.get(form, "text/plain")))


def packed_address(data: bytes) -> str:
    return data_address(gzip.compress(data, compresslevel=6, mtime=0), "application/gzip")


def data_address(data: bytes, media: str = "image/png") -> str:
    return f"data:{media};base64,{b64encode(data).decode()}"
