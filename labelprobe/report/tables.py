"""A panel's tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.analysis.differences import seed_scores
from labelprobe.analysis.naming import short_model
from labelprobe.analysis.panels import Panel, Variant
from labelprobe.report.conditions import conditions_table
from labelprobe.report.formats import Cell, Tags, TextTable, percent
from labelprobe.store.run import Run
from perturbations.errors import and_list

EXAMPLES, LONGEST_EXAMPLE = 6, 200
WORDS = ("layout", "input", "data", "model", "head", "set-up", "verdict", "outcome", "route")
NOT_SCORED = "–"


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
    """A row for each layout, as means over seeds."""
    rows = [_summary_row(panel, variant) for variant in panel.variants]
    tags = [{"layout": variant.name} for variant in panel.variants]
    return _table(rows, tags, "Results", f"{panel.plain_title}. {_summary_caption([panel])}")


def marker_table(panel: Panel) -> TextTable | None:
    models = panel.conditions
    return conditions_table(models, panel.split, "Scores with and without the marker") if models else None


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
    caption = _summary_caption(panels) + f" The data set is {same.get('data')}." * ("data" in same)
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
        {"layout": row["layout"], "field": row["field"] + " (in training only)" * row["training_only"]}
        | {shown: percent(row.get(name)) for name, shown in names.items()}
        for row in shares.to_dict("records")
    ]
    caption = "Percentages in the training layout, as means over held-out texts, layers, heads and seeds."
    return _table(rows, [{"layout": row["layout"]} for row in rows], "Shares by field", caption, words=2)


def examples_table(panel: Panel) -> TextTable:
    """The paper's Table 10, for the first seed: the first held-out text of each class, whatever it is given."""
    tables = [variant.runs[0].predictions() for variant in panel.variants]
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
        "training layout": percent(mean.training_layout_f1),
        "retained": percent(mean.retained, 0),
        "top class": percent(mean.top_class_share, 0),
        "label attention": percent(mean.label_attention),
        "swap follow": percent(mean.swap_follow, 0),
        "outside labels": percent(mean.outside_share),
    }


def _score(variant: Variant, split: str) -> str:
    scores = list(seed_scores(variant, split, "macro_f1").values())
    if not scores:
        return NOT_SCORED
    spread = f" ± {percent(float(np.std(scores, ddof=1)))}" if len(scores) > 1 else ""
    some = f" ({len(scores)} of {len(variant.runs)} seeds)" * (len(scores) < len(variant.runs))
    return f"{percent(variant.mean_score(split))}{spread}{some}"


def _summary_caption(panels: Sequence[Panel]) -> str:
    runs = [variant.runs for panel in panels for variant in panel.variants]
    seeds, splits = sorted({run.spec.seed for own in runs for run in own}), {panel.split for panel in panels}
    caption = f"Percentages on the {' or '.join(sorted(splits))} texts"
    caption += f", {over_seeds(seeds)}." if any(own[0].record.fitting for own in runs) else "."
    caption += " Not every layout has every seed." * any(len(own) < len(seeds) for own in runs)
    further = [_score(v, split) for panel in panels for v in panel.variants for split in panel.further_splits]
    return caption + f" {NOT_SCORED} was not scored on that set." * (NOT_SCORED in further)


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
