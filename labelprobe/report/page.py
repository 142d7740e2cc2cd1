"""report.html: one page that needs no other file. The answer comes first, then the evidence, then the detail.

Real inputs are shown in it twice: as trained and as used, and token by token with attention.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from markupsafe import Markup

from labelprobe.pages.rendering import (
    ShownFigure,
    ShownTable,
    TextTable,
    data_address,
    fixed_text,
    packed_address,
    render,
)
from labelprobe.pages.text import (
    MOST_TOKENS,
    ROLE_COLOURS,
    attribution_html,
    token_text,
    token_tip,
)
from labelprobe.report.charts import ReportFiles, leading_chart, panel_charts, probed_run, slug, study_charts
from labelprobe.report.inputs import FROZEN_STAGES, MARKED_STAGES, STAGES, input_key, marked_inputs
from labelprobe.report.narrator import Conclusion, conclude, mechanism, remarks
from labelprobe.report.panels import SHOTS, Panel, describe_setting, in_full
from labelprobe.report.tables import (
    examples_table,
    fields_table,
    further_tables,
    generated_table,
    marker_table,
    mechanism_table,
    overview_table,
    replies_table,
    run_tags,
    study_tables,
    summary_table,
    sweeps_table,
)
from labelprobe.store.record import About
from labelprobe.store.run import Run

LEADING = ("summary", "strategies", "layouts")
Failures = Sequence[Mapping[str, Any]]

PAGE_VALUES = 4_000_000  # Attention weights in one page, beyond those of each layout's first text.
TEXTS_BY_ROLE, LONGEST_NAME, LONGEST_TEXT = 3, 60, 200
EXAMPLE = "example"
TokenInputs = dict[str, dict[str, dict[str, Any]]]


def render_report(
    panels: Sequence[Panel], failures: Failures, about: About, tuning: pd.DataFrame, out: ReportFiles
) -> str:
    """The page. Its figures and tables go to `out` as well."""
    tables, several, page = study_tables(panels, about, tuning), len(panels) > 1, _Page(out, panels)
    leading = [page.table(name, tables.pop(name)) for name in LEADING if several and name in tables]
    sections = [page.section(panel) for panel in in_full(panels)]
    for name in ("summary", "replies", "sweep"):  # The sections have these.
        if name in tables:
            out.table(name, tables.pop(name))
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
            "tables": [
                table
                for table in (marker_table(panel), summary_table(panel), *further_tables(panel), generated_table(panel))
                if table
            ],
            "remarks": remarks(panel),
        }
        for panel in (panels if few else ())
    ]
    tables = {} if few else study_tables(panels, about, pd.DataFrame())
    shown = [table for name, table in tables.items() if name in ("strategies", "layouts", "replies", "sweep")]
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
            "replies": replies_table([panel]),
            "sweep": sweeps_table([panel]),
            "fields": fields_table(charts["fields"].data) if "fields" in charts else None,
            "label-use": mechanism_table(panel),
            "generated": generated_table(panel),
            "examples": examples_table(panel),
        }
        hidden = {"layout", "read_at", "seed", *(record.tuning.grid if record.tuning else ())}
        hidden |= set(SHOTS) if panel.is_frozen or not record.spec.shots else set()
        settings = record.spec.model_dump(exclude=hidden, exclude_none=True) if record.fitting else {}
        tags = run_tags(panel.first)
        design = {"head": record.spec.head, "instruction": record.spec.instruction, "method": tags.get("method")}
        design |= {"label_in": record.spec.label_in, "score": "generate" if record.spec.score == "generate" else None}
        return {
            "panel": panel,
            "id": anchor,
            "tags": tags,
            "design": ", ".join(describe_setting(name, value) for name, value in design.items() if value),
            "lead": lead(conclude([panel])),
            "leads": {variant.name: lead(conclude([panel.narrowed_to(variant)])) for variant in panel.perturbed},
            "notices": _notices([panel]),
            "charts": {kind: self.out.figure(chart) for kind, chart in charts.items()},
            "tables": {name: self.table(f"{anchor}-{name}-table", t) for name, t in tables.items() if t is not None},
            "remarks": remarks(panel),
            "tokens": token_view(panel, self.layouts),
            "inputs": {variant.name: variant.description for variant in variants},
            "mechanisms": {name: sentences for name, run in probed.items() if (sentences := mechanism(run))},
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


class TokenView(NamedTuple):
    """`first` has each layout's tokens as the page opens, and `source` all that the script can draw."""

    first: dict[str, list[dict[str, Any]]]
    texts: dict[str, str]
    stages: dict[str, str]
    layers: list[int]
    heads: list[int]
    by_head: bool
    roles: list[str]
    two_stacks: bool
    source: str


def token_view(panel: Panel, layouts_in_page: int) -> TokenView:
    """Each layout is shown at its first seed."""
    stored = {variant.name: _inputs(variant.runs[0], PAGE_VALUES // layouts_in_page) for variant in panel.variants}
    keys = list(dict.fromkeys(key for inputs in stored.values() for key in inputs))
    common = next(
        (k for k in keys if k.startswith("tokens") and all(k in by_text for by_text in stored.values())), EXAMPLE
    )
    if common == EXAMPLE:
        stored = {variant.name: _example(variant.runs[0]) | stored[variant.name] for variant in panel.variants}
    owners = {key: variant.runs[0] for variant in reversed(panel.variants) for key in stored[variant.name]}
    names = {key: _name(key, owners[key]) for key in dict.fromkeys([common, *keys])}
    first = {name: inputs[common]["training"] for name, inputs in stored.items()}
    heads = {
        tuple(head)
        for by_text in stored.values()
        for stages in by_text.values()
        for head in stages["training"]["heads"]
    }
    return TokenView(
        {name: _drawn(shown) for name, shown in first.items()},
        names,
        MARKED_STAGES if panel.only_markers else FROZEN_STAGES if panel.is_frozen else STAGES,
        sorted({layer for layer, _ in heads}),
        sorted({head for _, head in heads}),
        any(shown["heads"] for shown in first.values()),
        [role for role in ROLE_COLOURS if any(role in set(variant.example.role) for variant in panel.variants)],
        panel.first.spec.label_in is not None,
        packed_address(json.dumps(stored, separators=(",", ":")).encode()),
    )


def _inputs(run: Run, room: int) -> TokenInputs:
    """By text, then by stage. A run that stored no tokens by head has each role's share by head."""
    if not (run.folder / "tokens.parquet").exists():
        return _by_role(run)
    inputs: TokenInputs = {}
    for (split, row), text in run.table("tokens").groupby(["split", "row"], sort=False):
        if not inputs or (room := room - len(text)) >= 0:
            inputs[f"tokens {row} {split}"] = {
                str(stage): _input(tokens) for stage, tokens in text.groupby("stage", sort=False)
            }
    return inputs


def _by_role(run: Run) -> TokenInputs:
    table, texts, inputs = run.table("attention", run.split()), run.task.splits[run.split()].texts, {}
    order = list(dict.fromkeys(run.table("alignment").query("stage == 'training'").role))
    for row in table.row.unique()[:TEXTS_BY_ROLE]:
        shares = table[(table.row == row) & table.role.isin(order)]
        shares = shares.groupby(["layer", "head", "role"], as_index=False).attention.sum()
        words = shares.role.map(lambda role: f"({role})").mask(shares.role == "text", texts[row][:LONGEST_TEXT])
        inputs[f"roles {row} {run.split()}"] = {
            "training": _input(shares.assign(token=words, position=shares.role.map(order.index)))
        }
    return inputs


def _example(run: Run) -> TokenInputs:
    return {
        EXAMPLE: {str(stage): _input(tokens) for stage, tokens in run.table("alignment").groupby("stage", sort=False)}
    }


def _input(table: pd.DataFrame) -> dict[str, Any]:
    tokens = table.drop_duplicates("position").sort_values("position")
    if len(tokens) > MOST_TOKENS:
        tokens = pd.concat([tokens.head(MOST_TOKENS // 2), tokens.tail(MOST_TOKENS // 2)])
    shown, by_head = [_token(token) for token in tokens.to_dict("records")], "layer" in table
    if len(shown) < table.position.nunique():
        shown[MOST_TOKENS // 2]["text"] = f"… {shown[MOST_TOKENS // 2]['text']}"
    shares = table.pivot(index=["layer", "head"], columns="position", values="attention") if by_head else None
    values = tokens[["attention"]].T if shares is None else shares[tokens.position]
    return {
        "tokens": shown,
        "heads": [] if shares is None else [[int(layer), int(head)] for layer, head in shares.index],
        "attention": (1000 * values.fillna(0)).round().astype(int).to_numpy().tolist(),
    }


def _token(token: dict[str, Any]) -> dict[str, Any]:
    seen = bool(token.get("visible", True))
    look = f"role-{token['role']}{' read' if token.get('read') else ''}{'' if seen else ' faded'}"
    return {"text": token_text(token), "look": look, "tip": token_tip(token), "seen": seen}


def _drawn(shown: dict[str, Any]) -> list[dict[str, Any]]:
    shares = [sum(values) / len(values) / 10 for values in zip(*shown["attention"], strict=True)]
    most = max(shares) or 1
    return [
        {
            **token,
            "bar": round(100 * share / most),
            "tip": f"{token['tip']}, attention {share:.1f}%" if token["seen"] else token["tip"],
        }
        for token, share in zip(shown["tokens"], shares, strict=True)
    ]


def _name(key: str, run: Run) -> str:
    if key == EXAMPLE:
        return "the example, by token, over all heads"
    kind, row, split = key.split(" ", 2)
    text = " ".join(run.task.splits[split].texts[int(row)].split())
    name = text if len(text) <= LONGEST_NAME else f"{text[:LONGEST_NAME]}…"
    return f"by role: {name}" if kind == "roles" else name
