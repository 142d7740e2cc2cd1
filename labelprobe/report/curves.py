"""A panel's measures along some axis: epochs, training rows, a sweep's settings, fields and a grid's points."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.report.panels import OWN_REPLY, REPAIRED, Panel, Variant, family, inputs_key, short_model, told_apart
from labelprobe.store.record import Record
from labelprobe.store.run import Run
from perturbations.sweeps import SWEEPS, curve_of

CURVES = ("validation_macro_f1", "validation_loss", "gradient_norm")

OF_SEEDS = ("seed", "macro_f1", "training_layout_f1", "retained", "swap_follow", "leak_bits", "chance", "outcome")
SHARES = ["attention", "pretrained", "uniform"]
FIXED, LABEL, MARKER, VIRTUAL = "(fixed words)", "(label)", "(marker)", "(virtual tokens)"
IN_TARGET = " in the target"

Point = tuple[tuple[str, Any], ...]


def convergence_tables(panels: Sequence[Panel]) -> dict[str, pd.DataFrame]:
    """The paper's Fig. 8 for each data set: the `excl` runs on the most training rows, over seeds."""
    by_data: dict[str, list[Variant]] = defaultdict(list)
    for panel in panels:
        if panel.excl and panel.is_trained:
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
        if panel.excl and panel.is_trained:
            record = panel.first.record
            # Worked examples come from the sample, so their tokens may change along a line.
            wording = None if record.spec.instruction == "few-shot" or record.spec.shots else record.prompt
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


def sweep_table(panel: Panel, sweeps: Sequence[str] = (*SWEEPS,), through: Run | None = None) -> pd.DataFrame:
    """A row for each `seed` of each point of each curve. `value`, `low` and `high` are the point's, over its seeds.

    A curve has the layouts that differ only in one of the `sweeps`. With `through`, only the curves of that run.
    """
    rows = []
    for sweep in sweeps:
        for series, variants in sweep_curves(panel, sweep, through):
            for variant in variants:
                point = {"sweep": sweep, "series": series, "layout": variant.name, "at": sweep_setting(variant, sweep)}
                point |= variant.score._asdict() | {"trained": variant.mean.training_layout_f1}
                point |= {"excl": panel.excl.mean.macro_f1 if panel.excl else np.nan}
                rows += [point | seed for seed in variant.rows[list(OF_SEEDS)].to_dict("records")]
    return pd.DataFrame(rows)


def sweep_points(table: pd.DataFrame) -> pd.DataFrame:
    """A `sweep_table` with a row for each point: the means over its seeds, and the `sd` of its score."""
    by_point = table.drop(columns="seed").groupby(["sweep", "series", "layout"], sort=False)
    return by_point.mean(numeric_only=True).assign(sd=by_point.macro_f1.std(), seeds=by_point.size()).reset_index()


def reliability_table(panel: Panel, through: Run | None = None) -> pd.DataFrame:
    """The points of the sweeps over reliability."""
    table = sweep_table(panel, ["reliability"], through)
    return sweep_points(table).assign(reliability=lambda points: points["at"]) if len(table) else table


def sweep_curves(panel: Panel, sweep: str, through: Run | None = None) -> Iterator[tuple[str, list[Variant]]]:
    """Each with the name of the layout that was swept, and its points in order."""
    curves: dict[object, list[Variant]] = defaultdict(list)
    for variant in panel.perturbed:
        if (curve := _curve(variant.runs[0], sweep)) and (through is None or curve == _curve(through, sweep)):
            curves[curve].append(variant)
    for variants in curves.values():
        variants.sort(key=lambda variant: sweep_setting(variant, sweep))
        settings = {sweep_setting(variant, sweep) for variant in variants}
        # Two of the Cases are one template at the reliabilities 0 and 1, and nobody asked for their curve.
        if len(settings) > 1 and (sweep != "reliability" or settings != {0, 1}):
            yield re.sub(rf"-({sweep}-|r)\d[\d.]*", "", variants[-1].name), variants


def sweep_setting(variant: Variant, sweep: str) -> float:
    return getattr(variant.spec.layout, sweep)


def repair_table(panel: Panel, through: Run | None = None) -> pd.DataFrame:
    """Each repaired layout, before and after. With `through`, only that run's."""
    rows = []
    for before in panel.variants:
        spec = before.runs[0].spec
        if before.verdict != "leak" or (through and through.key not in {run.key for run in before.runs}):
            continue
        repairs = {
            "read at the label" if layout.shows_label else "drop the label": variant
            for variant in panel.variants
            if (layout := variant.runs[0].spec.layout).name == spec.layout.name + REPAIRED
            and (spec.read_at == "last" or not layout.shows_label)
        }
        if repairs:
            change = "read at the label" if "read at the label" in repairs else "drop the label"
            rows += [
                {"layout": before.name, "change": change, "stage": stage, "verdict": variant.verdict}
                | {**variant.score._asdict(), "outcome": variant.outcome}
                for stage, variant in (("before", before), ("after", repairs[change]))
            ]
    return pd.DataFrame(rows)


def efficiency_table(panels: Sequence[Panel]) -> pd.DataFrame:
    """The paper's Table 5: the means over each panel's `excl` fits."""
    variants = [panel.excl for panel in panels if panel.excl and panel.is_trained]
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


def _curve(run: Run, sweep: str) -> object:
    """What stays the same along the sweep. None if the run is on no such curve."""
    layout, record = curve_of(run.spec.layout, sweep), run.record
    return layout and (layout, run.spec.read_at, record.prompt.eval, record.data.sample)


def _series_names(variants: Sequence[Variant]) -> list[str]:
    runs = [variant.runs[0] for variant in variants]
    stems = [f"{run.record.data.name}\n{short_model(run.spec.model)} {family(run)}" for run in runs]
    return [name.rpartition("\n")[2] for name in told_apart(stems, runs)]


def _train_rows(variant: Variant) -> int:
    return variant.runs[0].record.data.rows.get("train", 0)


def _over_seeds(long: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    return long.groupby(by, sort=False).value.agg(value="mean", sd="std", seeds="size").reset_index()


def attention_by_role(variant: Variant) -> pd.DataFrame:
    """The mean share by layer, head and role, over texts and seeds. With two stacks, also by `kind` of attention."""
    stored = [_attention(run) for run in variant.runs]
    by = [name for name in ("layer", "head", "role", "kind") if name in stored[0]]
    return _fields_over_seeds([_summed(shares, by, ["row"]) for shares in stored])


def field_table(panel: Panel) -> pd.DataFrame:
    """A row for each layout and field, in the training layout. Empty unless there are fields to tell apart."""
    parts = pd.concat(_attention(variant.runs[0])[["role", "field"]].drop_duplicates() for variant in panel.variants)
    if len(set(part_names(parts.reset_index(drop=True))) - {FIXED, LABEL, MARKER}) < 2:
        return pd.DataFrame()
    return stacked({v.name: _by_field(v) for v in panel.variants if v.runs[0].has_gold_replies()})


def stacked(tables: Mapping[str, pd.DataFrame | None]) -> pd.DataFrame:
    """One table, with each one's name as its `layout`."""
    present = {name: table for name, table in tables.items() if table is not None}
    return pd.concat(present, names=["layout"]).droplevel(1).reset_index() if present else pd.DataFrame()


def part_names(tokens: pd.DataFrame) -> pd.Series:
    """Each token's field, unless it is the label or a fixed word. A label inside a field is a marker.

    The shares of an encoder-decoder's target add up apart from those of its source, so they are named apart.
    """
    label, bare = tokens.role == "label", tokens.field == ""
    names = tokens.field.replace(OWN_REPLY).mask(bare, FIXED).mask(label, MARKER).mask(label & bare, LABEL)
    names = names.mask(tokens.role == "virtual", VIRTUAL)
    return names.mask(tokens.kind == "self", names + IN_TARGET) if "kind" in tokens else names


def _by_field(variant: Variant) -> pd.DataFrame:
    stored = map(_attention, variant.runs)
    table = _fields_over_seeds(
        [_summed(shares.assign(field=part_names(shares)), ["field"], ["row", "layer", "head"]) for shares in stored]
    )
    table = table.sort_values("field", key=lambda fields: fields.str.startswith("("), kind="stable")
    table["training_only"] = table.field.isin(variant.train_only)
    for run in variant.runs:
        if (tokens := run.probe_table("attribution")) is not None and "field" in tokens:
            sizes = tokens.groupby([tokens.row, part_names(tokens)]).value.sum().abs().unstack(fill_value=0)
            return table.assign(attribution=table.field.map(sizes.div(sizes.sum(axis=1), axis=0).mean()))
    return table


def _attention(run: Run) -> pd.DataFrame:
    return run.table("attention", run.split())


def _summed(table: pd.DataFrame, by: list[str], over: list[str]) -> pd.DataFrame:
    """A text that lacks a role or a field gives it no attention, and still counts."""
    return table.groupby(by, sort=False)[SHARES].sum(min_count=1) / len(table[over].drop_duplicates())


def _fields_over_seeds(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables).groupby(level=list(tables[0].index.names), sort=False).mean().reset_index()


def choose_points(trials: Sequence[Record]) -> dict[str, dict[str, Any]]:
    """For each cell, the point with the best mean validation macro-F1; of equals, the first in the grid.

    A point that failed on any tuning seed is out, or its mean would be that of its lucky seeds.
    """
    chosen = {}
    for cell, points in _by_cell(trials).items():
        complete = {point: runs for point, runs in points.items() if len(runs) == len(_tuning(runs[0]).seeds)}
        if complete:
            best = min(complete, key=lambda point: (-_score(complete[point]), _place(complete[point][0])))
            chosen[cell] = dict(best)
    return chosen


def tuning_table(trials: Sequence[Record]) -> pd.DataFrame:
    """A row for each cell and point."""
    by_inputs: dict[object, list[Record]] = defaultdict(list)
    for trial in trials:
        by_inputs[inputs_key(trial)].append(trial)
    return pd.DataFrame([row for alike in by_inputs.values() for row in _tuning_rows(alike)])


def _tuning_rows(trials: Sequence[Record]) -> list[dict[str, Any]]:
    chosen, rows = choose_points(trials), []
    for cell, points in _by_cell(trials).items():
        for point, runs in sorted(points.items(), key=lambda item: _place(item[1][0])):
            spec = runs[0].spec
            rows.append(
                {
                    "data": runs[0].data.name,
                    **{name: getattr(spec, name) for name in ("model", "strategy", "instruction")},
                    "layout": spec.layout.name,
                    "train_rows": runs[0].data.rows["train"],
                    **dict(point),
                    "seeds": len(runs),
                    "validation_macro_f1": _score(runs),
                    "chosen": chosen.get(cell) == dict(point),
                }
            )
    return rows


def _by_cell(trials: Sequence[Record]) -> dict[str, dict[Point, list[Record]]]:
    cells: dict[str, dict[Point, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        point = tuple((name, getattr(trial.spec, name)) for name in _tuning(trial).grid)
        cells[trial.condition("seed")][point].append(trial)
    return cells


def _tuning(trial: Record) -> Any:
    return trial.tuning


def _place(trial: Record) -> list[int]:
    return [values.index(getattr(trial.spec, name)) for name, values in _tuning(trial).grid.items()]


def _score(runs: Sequence[Record]) -> float:
    return fmean(run.measures["validation"].macro_f1 for run in runs)
