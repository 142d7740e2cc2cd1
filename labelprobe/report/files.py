"""The report's figures and tables as files. A figure whose data and drawing code are unchanged is kept."""

import re
from base64 import b64encode
from functools import cache
from importlib.resources import files
from pathlib import Path

from labelprobe.plots.style import cjk_fonts
from labelprobe.report.charts import Chart
from labelprobe.report.formats import TextTable, to_csv
from labelprobe.spec import digest

FIGURE_FORMATS = ("png", "svg", "pdf")


class ReportFiles:
    """`new` has the files to write, and `stamps` every file of this report with a hash of its source."""

    def __init__(self, folder: Path, drawn: dict[str, str]) -> None:
        self.folder, self.drawn = folder, drawn
        self.new: dict[str, bytes] = {}
        self.stamps: dict[str, str] = {}

    def figure(self, chart: Chart) -> dict[str, str]:
        """What the page needs to show it."""
        stem, data = f"figures/{slug(chart.subject)}-{chart.kind}", to_csv(chart.data)
        stamp = digest(data, _drawing_code(), cjk_fonts())
        names = {form: f"{stem}.{form}" for form in (*FIGURE_FORMATS, "csv")}
        self.stamps |= dict.fromkeys(names.values(), stamp)
        if any(self.drawn.get(name) != stamp for name in names.values()):
            figure = chart.draw()
            self.new |= {names[form]: figure.file(form) for form in FIGURE_FORMATS} | {names["csv"]: data.encode()}
        image = self.new.get(names["png"]) or (self.folder / names["png"]).read_bytes()
        return {"kind": chart.kind, "subject": chart.subject, "stem": stem, "source": data_address(image)}

    def table(self, name: str, table: TextTable) -> None:
        texts = {"csv": to_csv(table.data), "md": table.markdown(), "tex": table.latex()}
        written = {f"tables/{name}.{form}": text.encode() for form, text in texts.items()}
        self.new |= written
        self.stamps |= dict.fromkeys(written, "")


def slug(title: str) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', title.lower())[:50].strip('-')}-{digest(title)[:4]}".lstrip("-")


def data_address(png: bytes) -> str:
    return f"data:image/png;base64,{b64encode(png).decode()}"


@cache
def _drawing_code() -> str:
    sources = [item for item in files("labelprobe.plots").iterdir() if item.name.endswith(".py")]
    return digest(sorted(item.read_text(encoding="utf-8") for item in sources))
