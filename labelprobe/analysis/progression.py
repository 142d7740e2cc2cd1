"""Scores along some axis: epochs, training rows and a label's reliability. And what training cost."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from labelprobe.analysis.naming import family, short_model, told_apart
from labelprobe.analysis.panels import Panel, Variant
from labelprobe.data.intervals import resampled_macro_f1, score_interval
from labelprobe.store.run import Run

CURVES = ("validation_macro_f1", "validation_loss", "gradient_norm")


def convergence_tables(panels: Sequence[Panel]) -> dict[str, pd.DataFrame]:
    """The paper's Fig. 8 for each data set: the `excl` runs on the most training rows, over seeds."""
    by_data: dict[str, list[Variant]] = defaultdict(list)
    for panel in panels:
        if panel.excl and panel.first.record.fitting:
            by_data[panel.first.record.data.name].append(panel.excl)
    tables = {}
    for data, variants in by_data.items():
        most = max(_train_rows(variant) for variant in variants)
        variants = [variant for variant in variants if _train_rows(variant) == most]
        curves = [
            run.curves.assign(series=name)
            for name, variant in zip(_series_names(variants), variants, strict=True)
            for run in variant.runs
        ]
        long = pd.concat(curves).melt(["series", "epoch"], list(CURVES), "measure")
        tables[data] = _over_seeds(long, ["series", "measure", "epoch"])
    return tables


def scale_table(panels: Sequence[Panel]) -> pd.DataFrame:
    """The paper's Fig. 9: `excl` by the number of training rows, wherever there are several."""
    lines: dict[object, dict[int, Variant]] = defaultdict(dict)
    for panel in panels:
        if panel.excl and (record := panel.first.record).fitting:
            # Worked examples come from the sample, so their tokens may change along a line.
            wording = None if record.spec.instruction == "few-shot" else record.prompt
            # Two limits that both take every row are one point, and not twice the seeds.
            lines[record.condition("seed", "train_per_class"), wording].setdefault(_train_rows(panel.excl), panel.excl)
    several = [list(variants.values()) for variants in lines.values() if len(variants) > 1]
    firsts = [variants[0].runs[0] for variants in several]
    groups = [f"{short_model(run.spec.model)} on {run.record.data.name}" for run in firsts]
    names = told_apart(
        [f"{g}\n{family(run)}" for g, run in zip(groups, firsts, strict=True)], firsts, ["train_per_class"]
    )
    rows = [
        {"group": group, "series": name.rpartition("\n")[2], "train_rows": _train_rows(variant), "value": score}
        for group, name, variants in zip(groups, names, several, strict=True)
        for variant in variants
        for score in variant.rows.macro_f1
    ]
    return _over_seeds(pd.DataFrame(rows), ["group", "series", "train_rows"]) if rows else pd.DataFrame()


def reliability_table(panel: Panel, through: Run | None = None) -> pd.DataFrame:
    """Macro-F1 against `leak_bits`, for each template that was trained at a reliability between 0 and 1.

    With `through`, only the series that this run lies on.
    """
    by_template: dict[object, list[Variant]] = defaultdict(list)
    for variant in panel.perturbed:
        if through is None or _series(variant.runs[0]) == _series(through):
            by_template[_series(variant.runs[0])].append(variant)
    rows = []
    for variants in by_template.values():
        variants.sort(key=lambda variant: variant.runs[0].spec.layout.reliability)
        if len(variants) > 1 and any(0 < variant.runs[0].spec.layout.reliability < 1 for variant in variants):
            rows += [
                {
                    "series": variants[-1].name,
                    "layout": variant.name,
                    "reliability": variant.runs[0].spec.layout.reliability,
                    "leak_bits": variant.mean.leak_bits,
                    **score_with_interval(variant),
                    "retained": variant.mean.retained,
                    "swap_follow": variant.mean.swap_follow,
                    "excl": panel.excl.mean.macro_f1 if panel.excl else np.nan,
                }
                for variant in variants
            ]
    return pd.DataFrame(rows)


def score_with_interval(variant: Variant) -> dict[str, float]:
    """Mean macro-F1 over seeds, with a bootstrap interval over the held-out texts."""
    resampled = np.mean([resampled_macro_f1(*run.targets()) for run in variant.runs], axis=0)
    low, high = score_interval(resampled, int(variant.rows["rows"].iloc[0]))
    return {"value": variant.mean.macro_f1, "low": low, "high": high}


def efficiency_table(panels: Sequence[Panel]) -> pd.DataFrame:
    """The paper's Table 5: the means over each panel's `excl` fits."""
    variants = [panel.excl for panel in panels if panel.excl and panel.first.record.fitting]
    rows = []
    for name, variant in zip(_series_names(variants), variants, strict=True):
        mean = variant.rows.mean(numeric_only=True)
        fitting = variant.runs[0].record.fitting
        rows.append(
            {
                "data": variant.runs[0].record.data.name,
                "run": name,
                "device": f"{fitting.device}, {fitting.dtype}" if fitting else "",
                "train_tokens_per_second": mean.train_tokens / mean.train_seconds,
                "validation_tokens_per_second": mean.validation_tokens / mean.validation_seconds,
                "peak_gb": mean.peak_bytes / 1e9,
                "wall_seconds": mean.train_seconds + mean.validation_seconds,
            }
        )
    return pd.DataFrame(rows)


def _series(run: Run) -> object:
    """What stays the same while the label's reliability varies."""
    layout, record = run.spec.layout, run.record
    return layout.train, layout.eval, run.spec.read_at, replace(record.prompt, reliability=1.0), record.data.sample


def _series_names(variants: Sequence[Variant]) -> list[str]:
    runs = [variant.runs[0] for variant in variants]
    stems = [f"{run.record.data.name}\n{short_model(run.spec.model)} {family(run)}" for run in runs]
    return [name.rpartition("\n")[2] for name in told_apart(stems, runs)]


def _train_rows(variant: Variant) -> int:
    return variant.runs[0].record.data.rows.get("train", 0)


def _over_seeds(long: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    return long.groupby(by, sort=False).value.agg(value="mean", sd="std", seeds="size").reset_index()
