"""A panel's figures. Confusion matrices are summed over seeds, and attention is averaged."""

import pandas as pd

from labelprobe.analysis.panels import Panel, Variant
from labelprobe.plots.alignment import plot_alignment
from labelprobe.plots.attention import plot_attention
from labelprobe.plots.confusion import plot_confusion
from labelprobe.plots.scores import plot_scores
from labelprobe.plots.style import Figure
from labelprobe.store.views import attention_table, confusion_table


def score_figure(panel: Panel) -> Figure:
    rows = [v.rows.assign(name=_long_name(v), is_baseline=v is panel.excl) for v in panel.variants]
    return plot_scores(pd.concat(rows), panel.split)


def panel_figures(panel: Panel) -> dict[str, Figure]:
    variants = panel.variants
    return {
        "scores": score_figure(panel),
        "confusion": plot_confusion({variant.name: _confusion(variant) for variant in variants}),
        "attention": plot_attention({variant.name: _attention(variant) for variant in variants}),
        "alignment": plot_alignment(
            {_long_name(v): v.runs[0].table("alignment").query("stage == 'training'") for v in variants}
        ),
    }


def _long_name(variant: Variant) -> str:
    return f"{variant.name}: {variant.description}"


def _confusion(variant: Variant) -> pd.DataFrame:
    table = pd.concat(map(confusion_table, variant.runs))
    if "class" in table:
        return table.groupby("class", sort=False).mean().reset_index()
    return table.groupby(["gold", "predicted"], observed=True).sum().reset_index()


def _attention(variant: Variant) -> pd.DataFrame:
    return pd.concat(map(attention_table, variant.runs)).groupby(["layer", "head", "role"]).mean().reset_index()
