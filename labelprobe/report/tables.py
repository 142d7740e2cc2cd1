"""The report's tables: those of a panel, and those that span a study, which are the paper's Tables 4 to 9."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from labelprobe.judgement import Score
from labelprobe.pages.rendering import Cell, Tags, TextTable, fixed_text, percent
from labelprobe.pages.text import CONDITIONS, UNPARSED
from labelprobe.report.curves import efficiency_table, sweep_points, sweep_table
from labelprobe.report.panels import Panel, Variant, short_model
from labelprobe.report.statistics import Comparison, make_comparisons, seed_scores, too_few_seeds
from labelprobe.store.conditions import Conditions
from labelprobe.store.record import About, Published
from labelprobe.store.run import Run
from perturbations.errors import and_list

EXAMPLES, LONGEST_EXAMPLE = 6, 200
REPLIES, LONGEST_REPLY = 3, 400
OF_REPLIES = (
    "macro_f1",
    "training_layout_f1",
    "swap_follow",
    "unparsed_share",
    "label_loss_share",
    "label_token_share",
)
WORDS = ("layout", "input", "data", "model", "head", "set-up", "verdict", "outcome", "route", "sweep", "at")
NOT_SCORED = NO_TEST = "–"
UNEVEN = " Not every layout has every seed."

METRICS = {"macro_f1": "macro-F1", "micro_f1": "micro-F1", "accuracy": "accuracy"}
COSTS = {
    "train_tokens_per_second": ("training tokens/s", ",.0f"),
    "validation_tokens_per_second": ("validation tokens/s", ",.0f"),
    "peak_gb": ("peak memory (GB)", ".2f"),
    "wall_seconds": ("wall time (s)", ",.0f"),
}


def conditions_frame(models: Mapping[str, Conditions]) -> pd.DataFrame:
    return pd.DataFrame(
        {"model": name, "condition": condition, **score._asdict(), "chance": conditions.chance, "rows": conditions.rows}
        for name, conditions in models.items()
        for condition, score in conditions.scores.items()
    )


def conditions_table(
    models: Mapping[str, Conditions], split: str, seconds: Mapping[str, float | None] | None = None
) -> TextTable:
    rows = [
        {
            "model": name,
            "on the marker": conditions.leaning,
            **{CONDITIONS[condition]: _with_interval(score) for condition, score in conditions.scores.items()},
            "follows it": _with_interval(conditions.swap_follow, 0) if conditions.swap_follow else "",
            "worst group": percent(conditions.worst_group.accuracy, 0),
            "seconds": "" if (cost := (seconds or {}).get(name)) is None else f"{cost:,.1f}",
        }
        for name, conditions in models.items()
    ]
    table, first = pd.DataFrame(rows).fillna(""), next(iter(models.values()))
    caption = (
        f"Percentages on the same {first.rows:,} {split} texts, with 95% intervals over texts. "
        f"Scores are macro-F1, in which each class weighs alike; guessing gets {percent(first.chance)}."
    )
    return TextTable.of(
        table.loc[:, (table != "").any()], 2, title="Scores with and without the marker", caption=caption
    )


def _with_interval(score: Score, digits: int = 1) -> str:
    value, low, high = (percent(number, digits) for number in score)
    return f"{value} ({low}–{high})"


def run_tags(run: Run) -> dict[str, str]:
    """What the page's filter knows a set-up by."""
    spec = run.spec
    tags = {"data": run.record.data.name, "model": short_model(spec.model), "head": spec.head}
    return tags | ({"method": spec.method} if run.record.fitting else {})


def over_seeds(seeds: Sequence[int]) -> str:
    listed = and_list(map(str, seeds))
    return (
        f"mean ± standard deviation over the seeds {listed}" if len(seeds) > 1 else f"from one training (seed {listed})"
    )


def summary_table(panel: Panel) -> TextTable:
    """A row for each layout, as means over seeds; then the same model untrained, if it was run so."""
    rows = [_summary_row(panel, variant) for variant in (*panel.variants, *panel.frozen)]
    tags = [*({"layout": variant.name} for variant in panel.variants), *({} for _ in panel.frozen)]
    return _table(rows, tags, "Results", f"{panel.plain_title}. {_summary_caption([panel])}")


def further_tables(panel: Panel) -> list[TextTable]:
    """Those that follow the summary wherever it is shown."""
    return [table for table in (replies_table([panel]), sweeps_table([panel])) if table]


def replies_table(panels: Sequence[Panel]) -> TextTable | None:
    """What the gold reply adds to the score of each layout that has one."""
    found = [(panel, variant) for panel in panels for variant in panel.variants if variant.spec.layout.reply]
    rows, numbers = [], []
    for panel, variant in found:
        mean, place = variant.mean, {"set-up": panel.title if len(panels) > 1 else "", "layout": variant.name}
        gain = variant.flattered_by
        rows.append(
            place
            | {"input": variant.description, "generated": _score(variant, panel.split)}
            | {"gold reply": percent(mean.training_layout_f1), "flattered by": _mean_and_sd(gain)}
            | {"swap follow": percent(mean.swap_follow, 0), "unparsed": percent(mean.unparsed_share)}
            | {"label loss": percent(mean.label_loss_share), "label tokens": percent(mean.label_token_share)}
        )
        numbers.append(
            {"set_up": panel.title, "layout": variant.name, **mean[list(OF_REPLIES)], "flattered_by": gain.mean()}
        )
    if not rows:
        return None
    caption = f"{_summary_caption(panels)} Only the generated score is one that the model gets in use."
    if marked := [variant.name for _, variant in found if variant.spec.layout.marker]:
        caption += (
            f" For {and_list(dict.fromkeys(marked))} it is without the marker; what the gold reply adds is measured "
            "with the marker on both sides."
        )
    return _table(rows, [{"layout": row["layout"]} for row in rows], "Replies", caption, pd.DataFrame(numbers))


def sweeps_table(panels: Sequence[Panel]) -> TextTable | None:
    """A row for each point of each curve. Its `data` have one for each seed."""
    tables = {panel.title: table for panel in panels if len(table := sweep_table(panel))}
    rows = [
        {"set-up": title if len(panels) > 1 else "", "layout": point.layout, "sweep": point.sweep}
        | {"at": f"{point.at:g}", "macro-F1": percent(point.value) + _spread(point.sd)}
        | {"95% interval": f"{percent(point.low)} to {percent(point.high)}", "training layout": percent(point.trained)}
        | {"swap follow": percent(point.swap_follow, 0), "leak bits": f"{point.leak_bits:.2f}"}
        for title, table in tables.items()
        for point in sweep_points(table).itertuples()
    ]
    if not rows:
        return None
    numbers = pd.concat(tables, names=["set_up"]).droplevel(1).reset_index()
    caption = f"{_summary_caption(panels)} The interval is that of the mean, over texts."
    return _table(rows, [{"layout": row["layout"]} for row in rows], "Points of the sweep", caption, numbers)


def generated_table(panel: Panel) -> TextTable | None:
    """At the first seed: the first text of each of a few classes, and the first whose reply has no label."""
    rows, tags = [], []
    for variant in (variant for variant in panel.variants if variant.spec.generates):
        replies = variant.runs[0].replies().fillna({"prediction": UNPARSED})
        chosen = (
            replies.drop_duplicates("label").index[:REPLIES].union(replies.index[replies.prediction == UNPARSED][:1])
        )
        for row in replies.loc[chosen].itertuples():
            words = variant.name, _shortened(row.text, LONGEST_EXAMPLE), _shortened(row.gold), _shortened(row.generated)
            rows.append([*map(Cell, words), Cell(row.prediction, bold=row.prediction != row.label)])
            tags.append({"layout": variant.name})
    header = ["layout", "text", "gold", "written", "read as"]
    caption = (
        f"The first {panel.split} text of each of up to {REPLIES} classes at the first seed, and the first whose reply "
        "names no label. Wrong answers are bold. In Python, run.replies() has them all."
    )
    return TextTable(header, rows, len(header), None, "Generated replies", caption, tags) if rows else None


def _shortened(text: str, most: int = LONGEST_REPLY) -> str:
    """Without its middle, since a reply's label is at one end."""
    text = text.strip().replace("\n", "↵") or "(empty)"
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def marker_table(panel: Panel) -> TextTable | None:
    models = panel.conditions
    return conditions_table(models, panel.split) if models else None


def overview_table(panels: Sequence[Panel]) -> TextTable:
    """Every panel's summary, in brief. Its `data` are the means behind it."""
    rows, tags, numbers = [], [], []
    for panel in panels:
        place, spec = run_tags(panel.first), panel.first.spec
        where = {name: place[name] for name in ("data", "model", "head")}
        where["set-up"] = panel.title.removeprefix(f"{place['model']} {spec.head}-")
        for variant in panel.variants:
            row = where | _summary_row(panel, variant)
            rows.append({name: cell for name, cell in row.items() if name not in ("top class", "label attention")})
            tags.append(place | {"layout": variant.name})
            words = {name: row[name] for name in WORDS if name in row}
            further = {f"macro_f1_{split}": variant.mean_score(split) for split in panel.further_splits}
            numbers.append({**words, "split": panel.split, "seeds": len(variant.runs), **variant.mean, **further})
    same = {name: rows[0][name] for name in ("data", "head", "set-up") if len({row[name] for row in rows}) == 1}
    rows = [{name: cell for name, cell in row.items() if name not in same} for row in rows]
    caption = _summary_caption(panels)
    if "data" in same:
        caption += f" The data set is {same['data']}."
    return _table(rows, tags, "Verdicts and outcomes", caption, pd.DataFrame(numbers))


def mechanism_table(panel: Panel) -> TextTable | None:
    """How each layout that shows a label uses it."""
    rows = []
    for variant in panel.variants:
        run, mean = variant.runs[0], variant.mean
        first = run.record.measures[panel.split]
        head = f"layer {first.top_layer}, head {first.top_head} ({percent(first.top_head_attention or 0)})"
        if run.shows_label:
            rows.append(
                {
                    "layout": variant.name,
                    "route": run.record.verdict.route or "",
                    "label attention": percent(mean.label_attention),
                    "before training": percent(mean.label_attention_pretrained),
                    "uniform": percent(mean.label_attention_uniform),
                    "swap follow": percent(mean.swap_follow, 0),
                    "label gradient": percent(mean.label_gradient_share),
                    "strongest head": "" if first.top_layer is None else head,
                    "leak bits": f"{mean.leak_bits:.2f}",
                    "effective classes": f"{mean.effective_classes:.1f}",
                }
            )
    caption = (
        f"Shares are percentages, over {panel.first.record.measures[panel.split].probed_rows} {panel.split} texts. "
        "Attention does not show that the label is used: the swap tests whether it is, and patching tests how."
    )
    if any(variant.reasons_first for variant in panel.variants):
        caption += " Where the route is reply, all this is measured on the gold reasoning, and not on the label."
    return _table(rows, [{"layout": row["layout"]} for row in rows], "Use of the label", caption) if rows else None


def fields_table(shares: pd.DataFrame) -> TextTable:
    """`shares` is a `field_table`."""
    names = {
        "attention": "attention",
        "pretrained": "before training",
        "uniform": "uniform",
        "attribution": "attribution",
    }
    rows = [
        {"layout": row["layout"], "field": row["field"] + (" (in training only)" if row["training_only"] else "")}
        | {shown: percent(row.get(name)) for name, shown in names.items()}
        for row in shares.to_dict("records")
    ]
    caption = "Percentages in the training layout, as means over held-out texts, layers, heads and seeds."
    return _table(rows, [{"layout": row["layout"]} for row in rows], "Shares by field", caption, words=2)


def examples_table(panel: Panel) -> TextTable:
    """The paper's Table 10, for the first seed: the first held-out text of each class, whatever it is given."""
    tables = [variant.runs[0].predictions().fillna({"prediction": UNPARSED}) for variant in panel.variants]
    if panel.first.record.data.multi_label:
        named = ("label", "prediction")
        tables = [t.assign(**{c: t[c].map(", ".join).replace("", "none") for c in named}) for t in tables]
    chosen, names = tables[0].drop_duplicates("label").head(EXAMPLES), [variant.name for variant in panel.variants]
    rows = [
        [
            Cell(text if len(text) <= LONGEST_EXAMPLE else f"{text[:LONGEST_EXAMPLE]}…"),
            Cell(label),
            *(Cell(table.prediction[row], bold=table.prediction[row] != label) for table in tables),
        ]
        for row, text, label in zip(chosen.index, chosen.text, chosen.label, strict=True)
    ]
    caption = f"The first {panel.split} text of each class, in use, at the first seed. Wrong answers are bold."
    if marked := [variant.name for variant in panel.variants if variant.runs[0].spec.layout.marker]:
        caption += (
            f" The texts are shown with the marker, and the answers under {and_list(marked)} are given without it."
        )
    return TextTable(["text", "right answer", *names], rows, 2, None, "Example predictions", caption, layouts=names)


def _summary_row(panel: Panel, variant: Variant) -> dict[str, str]:
    mean = variant.mean
    return {
        "layout": variant.name,
        "input": variant.description,
        "verdict": variant.verdict,
        "outcome": variant.outcome,
        "macro-F1": _score(variant, panel.split),
        **{f"macro-F1 on {split}": _score(variant, split) for split in panel.further_splits},
        "micro-F1": percent(mean.micro_f1) if panel.first.record.data.multi_label else "",
        "marker out": percent(mean.macro_f1_without_marker),
        "training layout": "" if variant.is_frozen and variant.spec.is_baseline else percent(mean.training_layout_f1),
        "retained": "" if variant.is_frozen else percent(mean.retained, 0),
        "top class": percent(mean.top_class_share, 0),
        "label attention": percent(mean.label_attention),
        "swap follow": percent(mean.swap_follow, 0),
        "outside labels": "" if variant.spec.generates else percent(mean.outside_share),
        "unparsed": percent(mean.unparsed_share),
    }


def _score(variant: Variant, split: str) -> str:
    scores = list(seed_scores(variant, split, "macro_f1").values())
    if not scores:
        return NOT_SCORED
    some = f" ({len(scores)} of {len(variant.runs)} seeds)" if len(scores) < len(variant.runs) else ""
    return _mean_and_sd(pd.Series(scores)) + some


def _mean_and_sd(values: pd.Series) -> str:
    return percent(values.mean()) + _spread(values.std())


def _spread(sd: float | None) -> str:
    return "" if pd.isna(sd) else f" ± {percent(sd)}"


def _summary_caption(panels: Sequence[Panel]) -> str:
    runs = [variant.runs for panel in panels for variant in panel.variants]
    seeds, splits = sorted({run.spec.seed for repeats in runs for run in repeats}), {panel.split for panel in panels}
    caption = f"Percentages on the {' or '.join(sorted(splits))} texts"
    caption += f", {over_seeds(seeds)}." if len(seeds) > 1 or any(panel.is_trained for panel in panels) else "."
    if any(len(repeats) < len(seeds) for repeats in runs):
        caption += UNEVEN
    if any(pd.isna(v.mean_score(split)) for panel in panels for v in panel.variants for split in panel.further_splits):
        caption += f" {NOT_SCORED} was not scored on that set."
    return caption


def _table(
    rows: Sequence[dict[str, Any]],
    tags: Sequence[Tags],
    title: str,
    caption: str,
    data: pd.DataFrame | None = None,
    words: int | None = None,
) -> TextTable:
    """Words come first, further test sets stand beside the score, and empty columns are left out."""
    table = pd.DataFrame(rows).fillna("")
    table = table.loc[:, (table != "").any()]
    first = [name for name in table if name in WORDS] if words is None else list(table)[:words]
    scores = [name for name in table if name.startswith("macro-F1")]
    table = table[list(dict.fromkeys([*first, *scores, *table]))]
    return TextTable.of(table, len(first), data, title=title, caption=caption, tags=tags)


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
    tables |= {name: t for name, t in (("replies", replies_table(panels)), ("sweep", sweeps_table(panels))) if t}
    return tables | ({"summary": overview_table(panels)} if panels else {})


def _captioned(name: str, table: TextTable, about: About, comparisons: Sequence[Comparison] = ()) -> TextTable:
    title, caption = fixed_text("captions")[name]
    seeds = sorted({seed for comparison in comparisons for seed in comparison.seeds}) or [0]
    uneven = any(len(variant.runs) < len(seeds) for each in comparisons for variant in each.members.values())
    levels = {"alpha": f"{about.alpha:g}", "margin": f"{100 * about.margin:g}"}
    caption = caption.format(**levels, over_seeds=over_seeds(seeds), seeds=", ".join(map(str, seeds)))
    if uneven:
        caption += UNEVEN
    if name in ("differences", "effects") and (few := too_few_seeds([each.size for each in comparisons], about.alpha)):
        caption += f" {few}"
    return replace(table, title=title, caption=caption)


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
            text = percent(row.mean) + _spread(row.sd)
            text += (
                f" ({row.seeds} of {of} seeds)" if row.seeds < (of := len(comparison.members[row.member].runs)) else ""
            )
            place = row.comparison, row.data, row.split, METRICS[row.metric]
            lines.setdefault(place, {})[row.member] = Cell(text, row.as_good_as_best, row.member == row.best)
            tags[place] = _tags(comparison)
    for comparison in comparisons:
        for name, variant in comparison.members.items():
            spec = variant.runs[0].spec
            design = spec.strategy, variant.name, spec.instruction
            for figure in published:
                if (figure.strategy, figure.layout, figure.instruction) == design and figure.metric in METRICS:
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

    def interval(low: float, high: float) -> str:
        return NO_TEST if pd.isna(low) else f"{percent(low)} to {percent(high)}"

    records = [(comparison, row) for comparison, table in tested.items() for row in table.to_dict("records")]
    rows = [
        {
            **{"data": row["data"], "model": row["comparison"], **{name: row[name] for name in names}},
            **{name: row[name] for name in ("basis", "reading")},
            "difference": percent(row["difference"]),
            "over texts": interval(row["texts_low"], row["texts_high"]),
            "over seeds": interval(row["low"], row["high"]) if row["basis"] == "seeds" else NO_TEST,
            "its level": NO_TEST if row["basis"] != "seeds" else f"{100 * row['level']:.5g}%",
            "seeds below 0": f"{row['seeds_below']} of {row['paired_seeds']}",
            **{"p": p_value(row["p"]), "p (Holm)": p_value(row["p_holm"])},
        }
        for _, row in records
    ]
    tags = [_tags(c) | ({"layout": c.members[row["member"]].name} if "member" in row else {}) for c, row in records]
    shown = pd.DataFrame(rows)
    return TextTable.of(shown.loc[:, (shown != NO_TEST).any()], len(names) + 4, pd.concat(tested.values()), tags=tags)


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
    tags = [run_tags(panel.first) for panel in panels if panel.excl and panel.is_trained]
    return TextTable.of(pd.DataFrame(shown), 3, costs, tags=[*tags, *[{"source": "paper"}] * len(theirs)])


def _tuning(tuning: pd.DataFrame) -> TextTable:
    winners = tuning[tuning.chosen].drop(columns="chosen")
    shown = winners.assign(
        model=winners.model.map(short_model), validation_macro_f1=winners.validation_macro_f1.map(percent)
    )
    tags = shown[["data", "model", "layout"]].assign(head=shown.strategy.str.partition("-")[0]).to_dict("records")
    shown = shown.astype(object).fillna("").rename(columns=lambda name: name.replace("_", " "))
    return TextTable.of(shown, 5, tuning, tags=tags)
