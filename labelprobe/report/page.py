"""report.html: one page that needs no other file."""

import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from labelprobe.analysis.findings import finding, headline, remarks
from labelprobe.analysis.panels import Panel
from labelprobe.report.figures import panel_figures, score_figure
from labelprobe.report.tables import example_rows, mechanism_table, summary_table
from labelprobe.spec import digest


def report_files(panels: Sequence[Panel], failures: Sequence[Mapping[str, Any]]) -> dict[str, bytes]:
    """The figures and the page, by their paths in the output folder."""
    files: dict[str, bytes] = {}
    sections = []
    for panel in panels:
        stem = f"{re.sub('[^a-z0-9]+', '-', panel.title.lower())[:50].strip('-')}-{digest(panel.title)[:4]}"
        images = {name: figure.png() for name, figure in panel_figures(panel).items()}
        files |= {f"figures/{stem}-{name}.png": image for name, image in images.items()}
        record = panel.first.record
        runs = [run for variant in panel.variants for run in variant.runs]
        settings = record.spec.model_dump(exclude={"layout", "read_at", "seed"}, exclude_none=True)
        sections.append(
            {
                **_overview(panel, images),
                "id": stem,
                "finding": finding(panel),
                "notices": list(dict.fromkeys(notice for run in runs for notice in run.record.notices)),
                "mechanism": mechanism_table(panel),
                "examples": example_rows(panel),
                "record": record,
                "measures": record.measures[panel.split],
                "seeds": sorted({run.spec.seed for run in runs}),
                "settings": {name: value for name, value in settings.items() if value != {}},
            }
        )
    page = (
        _templates().get_template("report.html").render(headline=headline(panels), sections=sections, failures=failures)
    )
    return files | {"report.html": page.encode()}


def notebook_view(panels: Sequence[Panel], failures: Sequence[Mapping[str, Any]]) -> str:
    sections = [_overview(panel, {"scores": score_figure(panel).png(dpi=85)}) for panel in panels]
    return (
        _templates()
        .get_template("notebook.html")
        .render(headline=headline(panels), sections=sections, failures=failures)
    )


def _overview(panel: Panel, images: Mapping[str, bytes]) -> dict[str, Any]:
    sources = {name: f"data:image/png;base64,{b64encode(image).decode()}" for name, image in images.items()}
    return {"panel": panel, "summary": summary_table(panel), "remarks": remarks(panel), "images": sources}


@cache
def _templates() -> Environment:
    loader = PackageLoader("labelprobe.report")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
