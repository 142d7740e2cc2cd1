"""The report's figures and tables as files. A figure whose data and drawing code are unchanged is kept."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from labelprobe.plots.style import Figure
from labelprobe.plots.text import cjk_fonts
from labelprobe.report.charts import NARROW_PLOTS, Chart
from labelprobe.report.downloads import (
    FIGURE_FORMATS,
    Geometry,
    Picture,
    ShownFigure,
    ShownTable,
    data_address,
    embed_table,
    figure_files,
    stored_figure,
    table_files,
)
from labelprobe.report.formats import TextTable, to_csv
from labelprobe.spec import digest

__all__ = ["ReportFiles", "data_address", "slug"]


class ReportFiles:
    """`new` has the files to write, and `stamps` every file of this report with a hash of its source.

    A figure's stamp also holds its geometry, which the page needs without drawing it again.
    """

    def __init__(self, folder: Path, drawn: dict[str, str]) -> None:
        self.folder, self.drawn = folder, drawn
        self.new: dict[str, bytes] = {}
        self.stamps: dict[str, str] = {}

    def figure(self, chart: Chart) -> ShownFigure:
        stem = f"{slug(chart.subject)}-{chart.kind}"
        names = {form: f"figures/{stem}.{form}" for form in (*FIGURE_FORMATS, "csv")}
        drawn = self._drawing(chart, names, chart.draw, lambda figure: figure_files(figure, chart.data))
        shown = stored_figure(stem, *chart.words, *drawn)._replace(layouts=chart.layouts)
        if chart.kind not in NARROW_PLOTS:
            return shown
        names = {"png": f"work/{stem}-narrow.png"}
        contents, geometry = self._drawing(chart, names, chart.draw_narrow, lambda figure: {"png": figure.file("png")})
        return shown._replace(narrow=Picture(data_address(contents["png"]), geometry))

    def _drawing(
        self,
        chart: Chart,
        names: Mapping[str, str],
        draw: Callable[[], Figure],
        to_files: Callable[[Figure], dict[str, bytes]],
    ) -> tuple[dict[str, bytes], Geometry]:
        """The contents of the files that `names` has by format: as they are stored if that still holds, or new."""
        source, stamp = digest(to_csv(chart.data), _drawing_code(), cjk_fonts()), self.drawn.get(names["png"], "")
        if stamp.startswith(source) and all(self.drawn.get(name) == stamp for name in names.values()):
            contents = {form: (self.folder / name).read_bytes() for form, name in names.items()}
        else:
            contents = to_files(figure := draw())
            stamp = source + json.dumps(Geometry.of(figure))
            self.new |= {names[form]: data for form, data in contents.items()}
        self.stamps |= dict.fromkeys(names.values(), stamp)
        return contents, Geometry(*json.loads(stamp.removeprefix(source)))

    def table(self, name: str, table: TextTable, terms: Sequence[str] = ()) -> ShownTable:
        contents = table_files(name, table)
        if table.data is not None:
            texts = {"csv": to_csv(table.data), "md": table.markdown(), "tex": table.latex(floating=False)}
            contents |= {f"{name}.{form}": text.encode() for form, text in texts.items()}
        written = {f"tables/{file}": data for file, data in contents.items()}
        self.new |= written
        self.stamps |= dict.fromkeys(written, "")
        return embed_table(name, table, terms)


def slug(title: str) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', title.lower())[:50].strip('-')}-{digest(title)[:4]}".lstrip("-")


@cache
def _drawing_code() -> str:
    sources = [item for item in files("labelprobe.plots").iterdir() if item.name.endswith(".py")]
    return digest(sorted(item.read_text(encoding="utf-8") for item in sources))
