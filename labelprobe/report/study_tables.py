"""The tables that span a study: the paper's Tables 4 to 9, and the statistics behind them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from labelprobe.analysis.comparisons import Comparison, make_comparisons
from labelprobe.analysis.naming import short_model
from labelprobe.analysis.panels import Panel
from labelprobe.analysis.progression import efficiency_table
from labelprobe.report.formats import Cell, Tags, TextTable, percent
from labelprobe.report.rendering import fixed_text
from labelprobe.report.tables import over_seeds, overview_table, run_tags
from labelprobe.store.record import About, Published

METRICS = {"macro_f1": "macro-F1", "micro_f1": "micro-F1", "accuracy": "accuracy"}
COSTS = {
    "train_tokens_per_second": ("training tokens/s", ",.0f"),
    "validation_tokens_per_second": ("validation tokens/s", ",.0f"),
    "peak_gb": ("peak memory (GB)", ".2f"),
    "wall_seconds": ("wall time (s)", ",.0f"),
}
NO_TEST = "–"


def study_tables(panels: Sequence[Panel], about: About, tuning: pd.DataFrame) -> dict[str, TextTable]:
    comparisons = make_comparisons(panels, about.alpha, about.margin)
    names = {panel.first.record.data.name for panel in panels}
    published = [figure for figure in about.published if figure.data in names] or list(about.published)
    tables = {
        kind: _captioned(kind, _scores(chosen, published), about, chosen)
        for kind in ("strategies", "layouts")
        if (chosen := [comparison for comparison in comparisons if comparison.kind == kind])
    }
    query = "split == @split and metric == 'macro_f1' and member != best"
    differences = {c: c.differences.query(query, local_dict={"split": c.first.split()}) for c in comparisons}
    effects = {comparison: comparison.effects for comparison in comparisons if len(comparison.effects)}
    for name, tested, words in (("differences", differences, ["member", "best"]), ("effects", effects, ["effect"])):
        if tested:
            tables[name] = _captioned(name, _tests(tested, words), about, list(tested))
    if len(costs := efficiency_table(panels)):
        tables["efficiency"] = _captioned("efficiency", _efficiency(costs, panels, published), about)
    if len(tuning):
        tables["tuning"] = _captioned("tuning", _tuning(tuning), about)
    return tables | ({"summary": overview_table(panels)} if panels else {})


def _captioned(name: str, table: TextTable, about: About, comparisons: Sequence[Comparison] = ()) -> TextTable:
    title, caption = fixed_text("captions")[name]
    seeds = sorted({seed for comparison in comparisons for seed in comparison.seeds}) or [0]
    uneven = any(len(variant.runs) < len(seeds) for own in comparisons for variant in own.members.values())
    levels = {"alpha": f"{about.alpha:g}", "margin": f"{100 * about.margin:g}"}
    caption = caption.format(**levels, over_seeds=over_seeds(seeds), seeds=", ".join(map(str, seeds)))
    return replace(table, title=title, caption=caption + " Not every layout has every seed." * uneven)


def _tags(comparison: Comparison) -> dict[str, str]:
    tags = run_tags(comparison.first)
    return {name: value for name, value in tags.items() if name != "head" or comparison.kind == "layouts"}


def _scores(comparisons: Sequence[Comparison], published: Sequence[Published]) -> TextTable:
    """A column for each strategy or layout, with the paper's rows under those of the same data."""
    members = list(dict.fromkeys(name for comparison in comparisons for name in comparison.members))
    lines: dict[tuple[str, ...], dict[str, Cell]] = {}
    tags: dict[tuple[str, ...], Tags] = {}
    for comparison in comparisons:
        for row in comparison.differences.itertuples():
            text = percent(row.mean) + ("" if pd.isna(row.sd) else f" ± {percent(row.sd)}")
            text += (
                f" ({row.seeds} of {of} seeds)" if row.seeds < (of := len(comparison.members[row.member].runs)) else ""
            )
            place = row.comparison, row.data, row.split, METRICS[row.metric]
            lines.setdefault(place, {})[row.member] = Cell(text, row.as_good_as_best, row.member == row.best)
            tags[place] = _tags(comparison)
    for comparison in comparisons:
        for name, variant in comparison.members.items():
            spec = variant.runs[0].spec
            own = spec.strategy, variant.name, spec.instruction
            for figure in published:
                if (figure.strategy, figure.layout, figure.instruction) == own and figure.metric in METRICS:
                    stem = f" {spec.strategy.rpartition('-')[0]}" if comparison.kind == "layouts" else ""
                    place = (
                        f"paper: {short_model(figure.model)}{stem}",
                        figure.data,
                        figure.split,
                        METRICS[figure.metric],
                    )
                    text = f"{figure.value:.1f}" + ("" if figure.sd is None else f" ± {figure.sd:.1f}")
                    lines.setdefault(place, {})[name] = Cell(text)
                    tags[place] = {"source": "paper"}
    data_names = list(dict.fromkeys(place[1] for place in lines))

    def order(place: tuple[str, ...]) -> tuple[Any, ...]:
        return data_names.index(place[1]), place[2] != "test", place[2], place[3] != "macro-F1"

    places = sorted(lines, key=order)
    rows = [[*map(Cell, (p[1], p[0], *p[2:])), *(lines[p].get(name, Cell("")) for name in members)] for p in places]
    return TextTable(
        ["data", "model", "split", "metric", *members],
        rows,
        4,
        pd.concat(comparison.differences for comparison in comparisons),
        tags=[tags[place] for place in places],
        layouts=members if comparisons[0].kind == "layouts" else (),
    )


def _tests(tested: dict[Comparison, pd.DataFrame], names: list[str]) -> TextTable:
    def p_value(p: float | None) -> str:
        return NO_TEST if p is None or pd.isna(p) else "<0.0001" if p < 1e-4 else f"{p:.4f}"

    records = [(comparison, row) for comparison, table in tested.items() for row in table.to_dict("records")]
    rows = [
        {
            **{"data": row["data"], "model": row["comparison"], **{name: row[name] for name in names}},
            **{name: row[name] for name in ("basis", "reading")},
            "difference": percent(row["difference"]),
            "interval": NO_TEST if pd.isna(row["low"]) else f"{percent(row['low'])} to {percent(row['high'])}",
            "its level": NO_TEST if pd.isna(row["level"]) else f"{100 * row['level']:.5g}%",
            "seeds below 0": f"{row['seeds_below']} of {row['paired_seeds']}",
            **{"p": p_value(row["p"]), "p (Holm)": p_value(row["p_holm"])},
        }
        for _, row in records
    ]
    tags = [_tags(c) | ({"layout": c.members[row["member"]].name} if "member" in row else {}) for c, row in records]
    return TextTable.of(pd.DataFrame(rows), len(names) + 4, pd.concat(tested.values()), tags=tags)


def _efficiency(costs: pd.DataFrame, panels: Sequence[Panel], published: Sequence[Published]) -> TextTable:
    theirs: dict[tuple[str, str], dict[str, float]] = {}
    for figure in published:
        if figure.metric in COSTS:
            run = f"paper: {short_model(figure.model)} {figure.strategy.rpartition('-')[0]}"
            theirs.setdefault((figure.data, run), {})[figure.metric] = figure.value
    rows = [*costs.to_dict("records"), *({"data": d, "run": run, "device": "", **v} for (d, run), v in theirs.items())]
    shown = [
        {name: row[name] for name in ("data", "run", "device")}
        | {label: format(row[name], form) if name in row else "" for name, (label, form) in COSTS.items()}
        for row in rows
    ]
    tags = [run_tags(panel.first) for panel in panels if panel.excl and panel.first.record.fitting]
    return TextTable.of(pd.DataFrame(shown), 3, costs, tags=[*tags, *[{"source": "paper"}] * len(theirs)])


def _tuning(tuning: pd.DataFrame) -> TextTable:
    winners = tuning[tuning.chosen].drop(columns="chosen")
    shown = winners.assign(
        model=winners.model.map(short_model), validation_macro_f1=winners.validation_macro_f1.map(percent)
    )
    tags = shown[["data", "model", "layout"]].assign(head=shown.strategy.str.partition("-")[0]).to_dict("records")
    shown = shown.astype(object).fillna("").rename(columns=lambda name: name.replace("_", " "))
    return TextTable.of(shown, 5, tuning, tags=tags)
