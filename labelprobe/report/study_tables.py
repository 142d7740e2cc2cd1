"""The tables that span a study: the paper's Tables 4 to 9, and the statistics behind them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from labelprobe.analysis.comparisons import Comparison, make_comparisons
from labelprobe.analysis.naming import short_model
from labelprobe.analysis.panels import Panel
from labelprobe.analysis.progression import efficiency_table
from labelprobe.report.formats import Cell, TextTable, percent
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
        kind: _scores(chosen, published)
        for kind in ("strategies", "layouts")
        if (chosen := [comparison for comparison in comparisons if comparison.kind == kind])
    }
    if comparisons:
        reported = pd.concat(c.differences[c.differences.split == c.first.split()] for c in comparisons)
        tables["differences"] = _tests(reported.query("metric == 'macro_f1' and member != best"), ["member", "best"])
    if effects := [comparison.effects for comparison in comparisons if len(comparison.effects)]:
        tables["effects"] = _tests(pd.concat(effects), ["effect"])
    if len(costs := efficiency_table(panels)):
        tables["efficiency"] = _efficiency(costs, published)
    if len(tuning):
        winners = tuning[tuning.chosen].drop(columns="chosen")
        shown = winners.assign(
            model=winners.model.map(short_model), validation_macro_f1=winners.validation_macro_f1.map(percent)
        )
        tables["tuning"] = TextTable.of(
            shown.astype(object).fillna("").rename(columns=lambda n: n.replace("_", " ")), 5, tuning
        )
    return tables


def _scores(comparisons: Sequence[Comparison], published: Sequence[Published]) -> TextTable:
    """A column for each strategy or layout, with the paper's rows under those of the same data."""
    members = list(dict.fromkeys(name for comparison in comparisons for name in comparison.members))
    lines: dict[tuple[str, ...], dict[str, Cell]] = {}
    for comparison in comparisons:
        for row in comparison.differences.itertuples():
            text = percent(row.mean) + ("" if pd.isna(row.sd) else f" ± {percent(row.sd)}")
            line = lines.setdefault((row.data, row.comparison, row.split, METRICS[row.metric]), {})
            line[row.member] = Cell(text, row.as_good_as_best, row.member == row.best)
    for comparison in comparisons:
        for name, variant in comparison.members.items():
            spec = variant.runs[0].spec
            for figure in published:
                same = (figure.strategy, figure.layout, figure.instruction) == (
                    spec.strategy,
                    variant.name,
                    spec.instruction,
                )
                if same and figure.metric in METRICS:
                    stem = f" {spec.strategy.rpartition('-')[0]}" if comparison.kind == "layouts" else ""
                    place = (
                        figure.data,
                        f"paper: {short_model(figure.model)}{stem}",
                        figure.split,
                        METRICS[figure.metric],
                    )
                    text = f"{figure.value:.1f}" + ("" if figure.sd is None else f" ± {figure.sd:.1f}")
                    lines.setdefault(place, {})[name] = Cell(text)
    data_names = list(dict.fromkeys(place[0] for place in lines))

    def order(place: tuple[str, ...]) -> tuple[Any, ...]:
        return data_names.index(place[0]), place[2] != "test", place[3] != "macro-F1"

    rows = [[*map(Cell, p), *(lines[p].get(name, Cell("")) for name in members)] for p in sorted(lines, key=order)]
    data = pd.concat(comparison.differences for comparison in comparisons)
    return TextTable(["data", "model", "split", "metric", *members], rows, 4, data)


def _tests(table: pd.DataFrame, names: list[str]) -> TextTable:
    def p_value(p: float | None) -> str:
        return NO_TEST if p is None or pd.isna(p) else "<0.0001" if p < 1e-4 else f"{p:.4f}"

    rows = [
        {
            **{"data": row["data"], "model": row["comparison"], **{name: row[name] for name in names}},
            "basis": row["basis"],
            "reading": row["reading"],
            "difference": percent(row["difference"]),
            "interval": NO_TEST if pd.isna(row["low"]) else f"{percent(row['low'])} to {percent(row['high'])}",
            "its level": NO_TEST if pd.isna(row["level"]) else f"{100 * row['level']:.5g}%",
            "seeds below 0": f"{row['seeds_below']} of {row['paired_seeds']}",
            **{"p": p_value(row["p"]), "p (Holm)": p_value(row["p_holm"])},
        }
        for row in table.to_dict("records")
    ]
    return TextTable.of(pd.DataFrame(rows), len(names) + 4, table)


def _efficiency(costs: pd.DataFrame, published: Sequence[Published]) -> TextTable:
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
    return TextTable.of(pd.DataFrame(shown), 3, costs)
