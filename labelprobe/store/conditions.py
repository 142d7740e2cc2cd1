"""Conditions: a model's scores with a marker present, absent and reversed, and whether it leans on that marker."""

from dataclasses import dataclass
from typing import Any, NamedTuple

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
from labelprobe.judgement import Leaning, Score, beats_chance, judge_leaning
from labelprobe.pages.rendering import percent
from perturbations.errors import ON_COMMAND_LINE, option

NAMES = ("present", "absent", "reversed", "served")
LEAST_GROUP = 5  # Texts. A smaller group is not called the worst, unless all are.

OPENINGS = {
    "leans": "{model} leans on {marker}.",
    "does not lean": "{model} does not lean on {marker}.",
    "unclear": "It cannot be told from {rows:,} rows whether {model} leans on {marker}.",
    "inconclusive": "{model} is no better than chance, so it cannot be told whether it leans on {marker}.",
}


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

    def has_learnt(self, condition: str) -> bool:
        return beats_chance(self[condition], self.chance, self.chance_sd)

    @property
    def leaning(self) -> Leaning:
        if not any(map(self.has_learnt, self.scores)):
            return "inconclusive"
        return judge_leaning(self["present"], self.chance, self.drops, self.swap_follow)

    @property
    def outcome(self) -> Leaning:
        """`leaning`, under the name that a Proof and a Repair give their answer."""
        return self.leaning

    @property
    def summary(self) -> str:
        """Whether the model leans on the marker, and the scores that show it."""
        model = "the model" if self.leaning == "unclear" else "The model"  # The other openings begin with it.
        return f"{opening(self, model, 'the marker')} {evidence(self)}"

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


def opening(conditions: Conditions, model: str, marker: str) -> str:
    return OPENINGS[conditions.leaning].format(model=model, marker=marker, rows=conditions.rows)


def scores_in_words(conditions: Conditions) -> str:
    served = f"{percent(conditions['served'])} as it will be served, " if conditions.live == "served" else ""
    return (
        f"{served}{percent(conditions['present'])} with the marker, {percent(conditions['absent'])} without it and "
        f"{percent(conditions['reversed'])} with another class's"
    )


def evidence(conditions: Conditions) -> str:
    group = conditions.worst_group
    follows = (
        f"Another class's marker takes the prediction with it on {conditions.swap_follow.value:.0%} of texts."
        if conditions.swap_follow
        else "Swapping the marker changes no input that could follow it."
    )
    given = f"the marker of {group.shown}" if group.shown else "no marker"
    return (
        f"Its macro-F1 is {scores_in_words(conditions)} (chance is {percent(conditions.chance)}). {follows} "
        f"It does worst on {group.label} with {given}: {group.accuracy:.0%} right of {group.rows:,}."
    )


def leaning_advice(conditions: Conditions) -> str:
    return {
        "leans": f"Cure it with a repair ({repair_help()}), or {mend_advice()}.",
        "does not lean": "The model can stay as it is.",
        "unclear": "Score more rows.",
        "inconclusive": "Check that the template and the class names are those that it was trained with.",
    }[conditions.leaning]


def repair_help() -> str:
    """A result does not know all that a repair must be given, so advice points to where that is listed."""
    return "labelprobe repair --help" if ON_COMMAND_LINE.get() else "help(labelprobe.repair)"


def mend_advice() -> str:
    return (
        f"train on a mended copy (a scan of the data writes one with {option('mend')}), "
        "and mend live inputs in the same way (labelprobe.load_mend)"
    )
