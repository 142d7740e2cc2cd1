"""A panel's tables, as text."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from labelprobe.analysis.naming import short_model
from labelprobe.analysis.panels import Panel
from labelprobe.report.formats import percent

EXAMPLES = 6


def overview_table(panels: Sequence[Panel]) -> pd.DataFrame:
    """Every panel's summary, in brief."""
    tables = []
    for panel in panels:
        spec, model = panel.first.spec, short_model(panel.first.spec.model)
        summary = summary_table(panel).drop(columns=["input", "top class", "label attention"], errors="ignore")
        place = {"data": panel.first.record.data.name, "model": model, "head": spec.head}
        place["set-up"] = panel.title.removeprefix(f"{model} {spec.head}-")
        tables.append(pd.concat([pd.DataFrame(place, summary.index), summary], axis=1))
    return pd.concat(tables).fillna("")


def summary_table(panel: Panel) -> pd.DataFrame:
    """A row of text for each layout, as means over seeds."""
    rows = []
    for variant in panel.variants:
        mean, scores = variant.mean, variant.rows.macro_f1
        rows.append(
            {
                "layout": variant.name,
                "input": variant.description,
                "verdict": variant.verdict,
                "macro-F1": percent(mean.macro_f1) + (f" ± {percent(scores.std())}" if len(scores) > 1 else ""),
                "micro-F1": percent(mean.micro_f1) if panel.first.record.data.multi_label else "",
                "training layout": percent(mean.training_layout_f1),
                "retained": percent(mean.retained, 0),
                "outcome": variant.outcome,
                "top class": percent(mean.top_class_share, 0),
                "label attention": percent(mean.label_attention),
                "swap follow": percent(mean.swap_follow, 0),
                "outside labels": percent(mean.outside_share),
            }
        )
    return _without_empty_columns(rows)


def mechanism_table(panel: Panel) -> pd.DataFrame:
    """How each layout that shows a label uses it. The strongest head is that of the first seed."""
    rows = []
    for variant in panel.variants:
        run, mean = variant.runs[0], variant.mean
        first = run.record.measures[panel.split]
        head = f"layer {first.top_layer}, head {first.top_head} ({percent(first.top_head_attention or 0)})"
        if run.spec.layout.shows_label:
            rows.append(
                {
                    "layout": variant.name,
                    "leak bits": f"{mean.leak_bits:.2f}",
                    "route": run.record.verdict.route or "",
                    "label attention": percent(mean.label_attention),
                    "before training": percent(mean.label_attention_pretrained),
                    "uniform": percent(mean.label_attention_uniform),
                    "strongest head": "" if first.top_layer is None else head,
                    "label gradient": percent(mean.label_gradient_share),
                    "swap follow": percent(mean.swap_follow, 0),
                    "effective classes": f"{mean.effective_classes:.1f}",
                }
            )
    return _without_empty_columns(rows)


def example_rows(panel: Panel) -> list[dict[str, Any]]:
    """The paper's TextTable 10, for the first seed: the first held-out text of each class, whatever it is given."""
    tables = [variant.runs[0].predictions() for variant in panel.variants]
    if panel.first.record.data.multi_label:
        tables = [t.assign(**{c: t[c].map(", ".join).replace("", "none") for c in t.columns[1:]}) for t in tables]
    chosen = tables[0].drop_duplicates("label").head(EXAMPLES)
    return [
        {"text": text, "label": label, "predictions": [table.prediction[row] for table in tables]}
        for row, text, label in zip(chosen.index, chosen.text, chosen.label, strict=True)
    ]


def _without_empty_columns(rows: list[dict[str, str]]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    return table.loc[:, (table != "").any()]
