"""Models side by side, each with a marker present, absent and reversed."""

from collections.abc import Mapping

import pandas as pd

from labelprobe.plots.conditions import CONDITIONS
from labelprobe.report.formats import TextTable, percent
from labelprobe.store.conditions import Conditions, Score


def conditions_frame(models: Mapping[str, Conditions]) -> pd.DataFrame:
    return pd.DataFrame(
        {"model": name, "condition": condition, **score._asdict(), "chance": own.chance, "rows": own.rows}
        for name, own in models.items()
        for condition, score in own.scores.items()
    )


def conditions_table(
    models: Mapping[str, Conditions], split: str, title: str, seconds: Mapping[str, float | None] | None = None
) -> TextTable:
    rows = [
        {
            "model": name,
            "on the marker": own.leaning,
            **{CONDITIONS[condition]: _with_interval(score) for condition, score in own.scores.items()},
            "follows it": _with_interval(own.swap_follow, 0) if own.swap_follow else "",
            "worst group": percent(own.worst_group.accuracy, 0),
            "seconds": "" if (cost := (seconds or {}).get(name)) is None else f"{cost:,.1f}",
        }
        for name, own in models.items()
    ]
    table, first = pd.DataFrame(rows).fillna(""), next(iter(models.values()))
    caption = (
        f"Percentages on the same {first.rows:,} {split} texts, with 95% intervals over texts. "
        f"Scores are macro-F1, in which each class weighs alike; guessing gets {percent(first.chance)}."
    )
    return TextTable.of(table.loc[:, (table != "").any()], 2, title=title, caption=caption)


def _with_interval(score: Score, digits: int = 1) -> str:
    value, low, high = (percent(number, digits) for number in score)
    return f"{value} ({low}–{high})"
