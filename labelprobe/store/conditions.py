"""Conditions: a model's scores with a marker present, absent and reversed, and whether it leans on that marker."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from labelprobe.data.metrics import (
    chance_level,
    f1_scores,
    mean_over_texts,
    percentile_interval,
    resampled_macro_f1,
    score_interval,
)

NAMES = ("present", "absent", "reversed", "served")
KEPT_FROM = 0.9  # Of a score's margin over chance.
FOLLOWS_FROM = 0.1
LEAST_MARGIN, LEAST_DEVIATIONS = 0.05, 3
LEAST_GROUP = 5
Leaning = Literal["leans", "does not lean", "unclear", "inconclusive"]

OPENINGS = {
    "leans": "{model} leans on {marker}.",
    "does not lean": "{model} does not lean on {marker}.",
    "unclear": "It cannot be told from {rows:,} rows whether {model} leans on {marker}.",
    "inconclusive": "{model} is no better than chance, so it cannot be told whether it leans on {marker}.",
}
MEND_BOTH = (
    "train on a mended copy (add --mend FILE to a scan of the data), "
    "and mend live inputs in the same way (labelprobe.load_mend)"
)
ADVICE = {
    "leans": f"Cure it with labelprobe repair, or {MEND_BOTH}.",
    "does not lean": "The model can stay as it is.",
    "unclear": "Score more rows.",
    "inconclusive": "Check that the template and the class names are those that it was trained with.",
}


class Score(NamedTuple):
    """With its 95% interval over texts."""

    value: float
    low: float
    high: float


class Group(NamedTuple):
    """The texts of one class that were given one class's marker, or none."""

    label: str
    shown: str
    accuracy: float
    rows: int


@dataclass(frozen=True)
class Conditions:
    """`scores` are macro-F1 by condition, and `drops` the paired differences from `present`."""

    scores: dict[str, Score]
    drops: dict[str, Score]
    swap_follow: Score | None
    worst_group: Group
    chance: float
    chance_sd: float
    rows: int

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Conditions":
        """From a table with a row for each text and condition."""
        values, resamples = {}, {}
        for name in (name for name in NAMES if name in set(table.condition)):
            gold, predicted = (np.stack(table[column][table.condition == name]) for column in ("gold", "predicted"))
            values[name], resamples[name] = f1_scores(gold, predicted)["macro_f1"], resampled_macro_f1(gold, predicted)
        scores = {name: Score(value, *score_interval(resamples[name], len(gold))) for name, value in values.items()}
        drops = {
            name: Score(values["present"] - value, *percentile_interval(resamples["present"] - resamples[name]))
            for name, value in values.items()
            if name != "present"
        }
        follows = mean_over_texts(table.assign(measure="share", value=table.swap_follow), ["measure"], ["share"])
        groups = (
            table[~table.condition.isin(["present", "served"])].groupby(["label", "shown"]).right.agg(["mean", "size"])
        )
        groups = groups[groups["size"] >= min(LEAST_GROUP, groups["size"].max())]
        (label, shown), (accuracy, size) = next(
            groups.sort_values(["mean", "size"], ascending=[True, False]).iterrows()
        )
        swap_follow = Score(*follows[["value", "low", "high"]].iloc[0].tolist()) if len(follows) else None
        return cls(
            scores,
            drops,
            swap_follow,
            Group(label, shown, float(accuracy), int(size)),
            rows=len(gold),
            **chance_level(gold),
        )

    def __getitem__(self, condition: str) -> float:
        return self.scores[condition].value

    @property
    def live(self) -> str:
        """The condition that a live system will meet."""
        return "served" if "served" in self.scores else "absent"

    @property
    def worst(self) -> float:
        return min(score.value for score in self.scores.values())

    @property
    def follows(self) -> bool:
        """Whether a wrong marker is followed too often for a sound model."""
        return self.swap_follow is not None and self.swap_follow.value >= FOLLOWS_FROM

    def has_learnt(self, condition: str) -> bool:
        return self[condition] - self.chance > max(LEAST_MARGIN, LEAST_DEVIATIONS * self.chance_sd)

    @property
    def leaning(self) -> Leaning:
        """Leaning takes a loss that is both large and beyond chance, and not leaning takes no large loss at all."""
        if not any(map(self.has_learnt, self.scores)):
            return "inconclusive"
        allowed = (1 - KEPT_FROM) * max(0, self["present"] - self.chance)
        # A wrong marker's words may mean something, and sway even a model that never saw it. So that may cost double.
        large = [own.low > 0 for name, own in self.drops.items() if own.value > allowed * (1 + (name == "reversed"))]
        if self.swap_follow and self.follows:
            large.append(self.swap_follow.low > FOLLOWS_FROM / 2)
        return "leans" if any(large) else "unclear" if large else "does not lean"

    @property
    def outcome(self) -> Leaning:
        """`leaning`, under the name that a Proof and a Repair give their answer."""
        return self.leaning

    @property
    def summary(self) -> str:
        """Whether the model leans on the marker, and the scores that show it."""
        return import_module("labelprobe.store.conditions").summary(self)

    def to_dict(self) -> dict[str, Any]:
        figures = {name: self.scores.get(name) for name in NAMES} | {"swap_follow": self.swap_follow}
        return {
            **{name: score and score.value for name, score in figures.items()},
            "intervals": {name: [score.low, score.high] for name, score in figures.items() if score},
            "worst_group": self.worst_group._asdict(),
            "chance": self.chance,
            "rows": self.rows,
            "leaning": self.leaning,
        }


def points(score: float) -> str:
    return f"{100 * score:.1f}"


def opening(conditions: Conditions, model: str, marker: str) -> str:
    return OPENINGS[conditions.leaning].format(model=model, marker=marker, rows=conditions.rows)


def scores_in_words(own: Conditions) -> str:
    served = f"{points(own['served'])} as it will be served, " if own.live == "served" else ""
    return (
        f"{served}{points(own['present'])} with the marker, {points(own['absent'])} without it and "
        f"{points(own['reversed'])} with another class's"
    )


def evidence(own: Conditions) -> str:
    group = own.worst_group
    follows = (
        f"Another class's marker takes the prediction with it on {own.swap_follow.value:.0%} of texts."
        if own.swap_follow
        else "Swapping the marker changes no input that could follow it."
    )
    given = f"the marker of {group.shown}" if group.shown else "no marker"
    return (
        f"Its macro-F1 is {scores_in_words(own)} (chance is {points(own.chance)}). {follows} It does worst on "
        f"{group.label} with {given}: {group.accuracy:.0%} right of {group.rows:,}."
    )


def summary(own: Conditions) -> str:
    model = "the model" if own.leaning == "unclear" else "The model"  # The other openings begin with it.
    return f"{opening(own, model, 'the marker')} {evidence(own)}"
