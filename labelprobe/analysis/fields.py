"""Attention and attribution by the column of the data that the tokens come from."""

import pandas as pd

from labelprobe.analysis.panels import Panel, Variant
from labelprobe.store.run import Run

SHARES = ["attention", "pretrained", "uniform"]
FIXED, LABEL, MARKER = "(fixed words)", "(label)", "(marker)"


def attention_by_role(variant: Variant) -> pd.DataFrame:
    """The mean share by layer, head and role, over texts and seeds."""
    return _over_seeds([_summed(_attention(run), ["layer", "head", "role"], ["row"]) for run in variant.runs])


def field_table(panel: Panel) -> pd.DataFrame:
    """A row for each layout and field, in the training layout. Empty unless there are fields to tell apart."""
    tables = {variant.name: table for variant in panel.variants if (table := _by_field(variant)) is not None}
    if len({field for table in tables.values() for field in table.field} - {FIXED, LABEL, MARKER}) < 2:
        return pd.DataFrame()
    return pd.concat(tables, names=["layout"]).reset_index(level=0).reset_index(drop=True)


def part_names(tokens: pd.DataFrame) -> pd.Series:
    """Each token's field, unless it is the label or a fixed word. A label inside a field is a marker."""
    label, bare = tokens.role == "label", tokens.field == ""
    return tokens.field.mask(bare, FIXED).mask(label, MARKER).mask(label & bare, LABEL)


def _by_field(variant: Variant) -> pd.DataFrame | None:
    stored = [table for run in variant.runs if "field" in (table := _attention(run))]
    if not stored:
        return None
    table = _over_seeds(
        [_summed(own.assign(field=part_names(own)), ["field"], ["row", "layer", "head"]) for own in stored]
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


def _over_seeds(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables).groupby(level=list(tables[0].index.names), sort=False).mean().reset_index()
