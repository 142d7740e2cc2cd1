"""report.html: one page that needs no other file. The answer comes first, then the evidence, then the detail."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from markupsafe import Markup

from labelprobe.plots.tokens import attribution_html
from labelprobe.report.charts import ReportFiles, leading_chart, panel_charts, probed_run, slug, study_charts
from labelprobe.report.downloads import ShownFigure, ShownTable, data_address
from labelprobe.report.inputs import input_key, marked_inputs, token_view
from labelprobe.report.narrator import Conclusion, conclude, conclude_layout, finding, mechanism, remarks, tally
from labelprobe.report.panels import Panel, describe_setting
from labelprobe.report.rendering import TextTable, fixed_text, render
from labelprobe.report.tables import (
    examples_table,
    fields_table,
    marker_table,
    mechanism_table,
    overview_table,
    run_tags,
    study_tables,
    summary_table,
)
from labelprobe.store.record import About

FEW_PANELS = 8  # Beyond this, set-ups with nothing but an excl run appear in the tables alone.
LEADING = ("summary", "strategies", "layouts")
Failures = Sequence[Mapping[str, Any]]


def render_report(
    panels: Sequence[Panel], failures: Failures, about: About, tuning: pd.DataFrame, out: ReportFiles
) -> str:
    """The page. Its figures and tables go to `out` as well."""
    tables, several, page = study_tables(panels, about, tuning), len(panels) > 1, _Page(out, panels)
    leading = [page.table(name, tables.pop(name)) for name in LEADING if several and name in tables]
    sections = [page.section(panel) for panel in panels if panel.perturbed or len(panels) <= FEW_PANELS]
    if "summary" in tables:  # The one section has it.
        out.table("summary", tables.pop("summary"))
    trailing = [page.table(name, table) for name, table in tables.items()]
    fittings = [run.record.fitting for panel in panels for variant in panel.variants for run in variant.runs]
    conclusion, in_sections = conclude(panels), {notice for section in sections for notice in section["notices"]}
    notices = [notice for notice in _notices(panels) if notice not in in_sections]
    shown = {*in_sections, *notices}
    return render(
        "report.html",
        lead=lead(conclusion),
        lead_figure=_lead_figure(conclusion, sections, several, out),
        notices=notices,
        printed={command: [n for n in about.notices.get(command, ()) if n not in shown] for command in about.commands},
        tally=tally(panels),
        several=several,
        about=about,
        failures=failures,
        switches=_switches(panels),
        leading=leading,
        trailing=trailing,
        charts=[(chart, out.figure(chart)) for chart in study_charts(panels)],
        sections=sections,
        explained=sorted({*page.explained, "seed", "fit"}, key=str.lower),
        versions=sorted({pair for fitting in fittings if fitting for pair in fitting.versions.items()}),
    )


def notebook_view(panels: Sequence[Panel], failures: Failures, about: About) -> str:
    few = len(panels) <= 2
    sections = [
        {
            "panel": panel,
            "image": data_address(leading_chart(panel).draw().png(dpi=85)),
            "tables": [table for table in (marker_table(panel), summary_table(panel)) if table],
            "remarks": remarks(panel),
        }
        for panel in (panels if few else ())
    ]
    tables = {} if few else study_tables(panels, about, pd.DataFrame())
    shown = [table for name, table in tables.items() if name in ("strategies", "layouts")]
    return render(
        "notebook.html",
        lead=lead(conclude(panels)),
        sections=sections,
        tables=shown if few or shown else [overview_table(panels)],
        failures=failures,
        notices=_notices(panels),
    )


def lead(conclusion: Conclusion) -> dict[str, Any]:
    """For the macro `conclusion`: the answer, and the input that it is about."""
    variant = conclusion.shown.variant if conclusion.shown else None
    return {
        "conclusion": conclusion,
        "variant": variant,
        "inputs": marked_inputs(variant) if variant else (),
        "key": input_key(variant) if variant else "",
    }


def _lead_figure(
    conclusion: Conclusion, sections: Sequence[dict[str, Any]], several: bool, out: ReportFiles
) -> ShownFigure | None:
    """The scores of the set-up that the answer is about. It moves up out of a lone section, and is else repeated."""
    if conclusion.shown is None:
        return None
    panel = conclusion.shown.panel
    chart = leading_chart(panel)
    charts = next((section["charts"] for section in sections if section["panel"] is panel), None)
    if charts and not several:
        return charts.pop(chart.kind)
    shown = charts[chart.kind] if charts else out.figure(chart)
    return shown._replace(name="answer-figure", title=f"{shown.title}: {panel.plain_title}", layouts=())


def _notices(panels: Sequence[Panel]) -> list[str]:
    runs = (run for panel in panels for variant in panel.variants for run in variant.runs)
    return list(dict.fromkeys(notice for run in runs for notice in run.record.notices))


class _Page:
    """Parts are asked for in the order of the page, so that a term is explained where it first appears."""

    def __init__(self, out: ReportFiles, panels: Sequence[Panel]) -> None:
        self.out, self.explained = out, list[str]()
        self.layouts = sum(len(panel.variants) for panel in panels)

    def table(self, name: str, table: TextTable) -> ShownTable:
        new = [term for term in table.header if term in fixed_text("terms") and term not in self.explained]
        new = [term for term in new if term not in table.layouts]
        self.explained += new
        return self.out.table(name, table, new)

    def section(self, panel: Panel) -> dict[str, Any]:
        record, variants, anchor = panel.first.record, panel.variants, slug(panel.title)
        probed = {variant.name: run for variant in variants if (run := probed_run(variant))}
        attributions = {name: run.probe_table("attribution") for name, run in probed.items()}
        charts = panel_charts(panel)
        if panel.only_markers:  # The conditions have those scores, and name them better.
            del charts["scores"]
        tables = {
            "conditions": marker_table(panel),
            "summary": summary_table(panel),
            "fields": fields_table(charts["fields"].data) if "fields" in charts else None,
            "label-use": mechanism_table(panel),
            "examples": examples_table(panel),
        }
        hidden = {"layout", "read_at", "seed", *(record.tuning.grid if record.tuning else ())}
        settings = record.spec.model_dump(exclude=hidden, exclude_none=True) if record.fitting else {}
        tags = run_tags(panel.first)
        design = {"head": record.spec.head, "instruction": record.spec.instruction, "method": tags.get("method")}
        return {
            "panel": panel,
            "id": anchor,
            "tags": tags,
            "design": ", ".join(describe_setting(name, value) for name, value in design.items() if value),
            "lead": lead(conclude([panel])),
            "leads": {variant.name: lead(conclude_layout(panel, variant)) for variant in panel.perturbed},
            "finding": finding(panel),
            "notices": _notices([panel]),
            "charts": {kind: self.out.figure(chart) for kind, chart in charts.items()},
            "tables": {name: self.table(f"{anchor}-{name}-table", t) for name, t in tables.items() if t is not None},
            "remarks": remarks(panel),
            "tokens": token_view(panel, self.layouts),
            "inputs": {variant.name: variant.description for variant in variants},
            "mechanisms": {name: said for name, run in probed.items() if (said := mechanism(run))},
            "skipped": {f"{v.name}: {note}": [v.name] for v in variants for note in v.runs[0].skipped_probes()},
            "attributions": {n: Markup(attribution_html(t, n, 1)) for n, t in attributions.items() if t is not None},
            "record": record,
            "measures": record.measures[panel.split],
            "settings": {name: value for name, value in settings.items() if value != {}},
        }


def _switches(panels: Sequence[Panel]) -> dict[str, dict[str, str]]:
    """For each thing that varies, its values and the words for them."""
    switches: dict[str, dict[str, str]] = {}
    for panel in panels:
        for name, value in run_tags(panel.first).items():
            plain = f"{value}: {describe_setting(name, value)}" if name in ("head", "method") else value
            switches.setdefault(name, {})[value] = plain
    switches["layout"] = {v.name: f"{v.name}: {v.description}" for panel in panels for v in panel.perturbed}
    return {name: values for name, values in switches.items() if len(values) > 1}
