"""report.html: one page that needs no other file."""

import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from labelprobe.analysis.findings import finding, headline, remarks
from labelprobe.analysis.mechanism import mechanism
from labelprobe.analysis.naming import short_model
from labelprobe.analysis.panels import Panel
from labelprobe.plots.colours import ROLE_COLOURS
from labelprobe.plots.tokens import attribution_html, tokens_html
from labelprobe.probes.deeper import PROBES
from labelprobe.report.charts import panel_charts, probed_run, score_chart, study_charts
from labelprobe.report.files import ReportFiles, data_address, slug
from labelprobe.report.study_tables import study_tables
from labelprobe.report.tables import example_rows, mechanism_table, overview_table, summary_table
from labelprobe.store.record import About

FEW_PANELS = 8  # Beyond this, set-ups with nothing but an excl run appear in the tables alone.
Failures = Sequence[Mapping[str, Any]]


def render_report(
    panels: Sequence[Panel], failures: Failures, about: About, tuning: pd.DataFrame, out: ReportFiles
) -> str:
    """The page. Its figures and tables go to `out` as well."""
    tables = study_tables(panels, about, tuning)
    for name, table in tables.items():
        out.table(name, table)
    fittings = [run.record.fitting for panel in panels for variant in panel.variants for run in variant.runs]
    sections = [_section(panel, out) for panel in panels if panel.perturbed or len(panels) <= FEW_PANELS]
    switches: dict[str, list[str]] = {
        "data": [panel.first.record.data.name for panel in panels],
        "model": [short_model(panel.first.spec.model) for panel in panels],
        "head": [panel.first.spec.head for panel in panels],
        "layout": [variant.name for panel in panels for variant in panel.perturbed],
    }
    return _render(
        "report.html",
        headline=headline(panels),
        about=about,
        failures=failures,
        switches={name: list(dict.fromkeys(values)) for name, values in switches.items() if len(set(values)) > 1},
        overview=overview_table(panels) if len(panels) > 1 else None,
        tables=tables,
        charts=[out.figure(chart) for chart in study_charts(panels)],
        sections=sections,
        versions=sorted({pair for fitting in fittings if fitting for pair in fitting.versions.items()}),
        roles=ROLE_COLOURS,
    )


def notebook_view(panels: Sequence[Panel], failures: Failures, about: About) -> str:
    few = len(panels) <= 2
    sections = [
        {
            "panel": panel,
            "image": data_address(score_chart(panel).draw().png(dpi=85)),
            "summary": summary_table(panel),
            "remarks": remarks(panel),
        }
        for panel in (panels if few else ())
    ]
    tables = {} if few else study_tables(panels, about, pd.DataFrame())
    shown = [table for name, table in tables.items() if name in ("strategies", "layouts")]
    overview = None if few or shown else overview_table(panels)
    return _render(
        "notebook.html",
        headline=headline(panels),
        sections=sections,
        tables=shown,
        overview=overview,
        failures=failures,
    )


def _section(panel: Panel, out: ReportFiles) -> dict[str, Any]:
    record, variants = panel.first.record, panel.variants
    runs = [run for variant in variants for run in variant.runs]
    probed = {variant.name: run for variant in variants if (run := probed_run(variant))}
    attributions = {name: run.probe_table("attribution") for name, run in probed.items()}
    hidden = {"layout", "read_at", "seed", *(record.tuning.grid if record.tuning else ())}
    settings = record.spec.model_dump(exclude=hidden, exclude_none=True) if record.fitting else {}
    return {
        "panel": panel,
        "id": slug(panel.title),
        "model": short_model(record.spec.model),
        "finding": finding(panel),
        "notices": list(dict.fromkeys(notice for run in runs for notice in run.record.notices)),
        "charts": {kind: out.figure(chart) for kind, chart in panel_charts(panel).items()},
        "summary": summary_table(panel),
        "remarks": remarks(panel),
        "label_use": mechanism_table(panel),
        "tokens": {
            v.name: Markup(tokens_html(v.runs[0].table("alignment").query("stage == 'training'"), v.name))
            for v in variants
        },
        "mechanisms": {name: " ".join(said) for name, run in probed.items() if (said := mechanism(run))},
        "skipped": [f"{v.name}: {note}" for v in variants for note in v.runs[0].skipped_probes()],
        "attributions": {n: Markup(attribution_html(t, n, 1)) for n, t in attributions.items() if t is not None},
        "examples": example_rows(panel),
        "record": record,
        "measures": record.measures[panel.split],
        "seeds": sorted({run.spec.seed for run in runs}),
        "settings": {name: value for name, value in settings.items() if value != {}},
    }


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> Environment:
    loader = PackageLoader("labelprobe.report")
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    captions = files("labelprobe.report") / "templates" / "captions.toml"
    of_probes = {name: [probe.heading, probe.caption] for name, probe in PROBES.items()}
    templates.globals["captions"] = tomllib.loads(captions.read_text(encoding="utf-8")) | of_probes
    return templates
