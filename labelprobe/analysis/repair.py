"""Repair: what was tried on a model that leans on a marker, and how it came out."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple

from labelprobe.analysis.leaning import ADVICE, opening, points, scores_in_words
from labelprobe.store.conditions import KEPT_FROM, Conditions

RepairOutcome = Literal["cured", "not cured", "left alone"]
CURE_NAMES = {
    "readout": "refitting the last layer",
    "votes": "writing each token's vote into its embedding and refitting the last layer",
    "training": "brief training with a marker that tells nothing",
    "reset+readout": "going back to the pretrained layers and refitting the last one",
    "reset+votes": (
        "going back to the pretrained layers, writing each token's vote into its embedding and refitting the last layer"
    ),
    "reset+training": "going back to the pretrained layers and training briefly with a marker that tells nothing",
}


class Yardstick(NamedTuple):
    """The score, without the marker, that a cure is held against."""

    name: str
    score: float

    def needed(self, chance: float, share: float = KEPT_FROM) -> float:
        """The score that keeps this share of its lead over guessing."""
        return chance + share * (self.score - chance)


class Attempt(NamedTuple):
    """One cure, scored on validation rows."""

    method: str
    conditions: Conditions
    seconds: float

    @property
    def has_votes(self) -> bool:
        return self.method.endswith("votes")

    @property
    def was_reset(self) -> bool:
        return self.method.startswith("reset+")

    @staticmethod
    def best(tried: Sequence["Attempt"]) -> "Attempt":
        """Of those that have learnt the task and follow no wrong marker, the one with the most merit."""
        return max(tried, key=lambda one: (_is_sound(one.conditions), _merit(one)))


def _merit(attempt: Attempt) -> float:
    """The score in the worst condition, less the share of rows on which a wrong marker is followed.

    Layers that were kept may still carry the marker, and on a few rows that shows sooner in the share than in a score.
    Reset layers never saw it, so there the share is only what the marker's words mean.
    """
    follows = None if attempt.was_reset else attempt.conditions.swap_follow
    return attempt.conditions.worst + allowance(attempt) - (follows.value if follows else 0.0)


def allowance(attempt: Attempt) -> float:
    """Votes have learnt from more rows than training sees, so they give way only by more than a standard error."""
    weakest = min(attempt.conditions.scores.values())
    return (weakest.high - weakest.low) / 4 if attempt.has_votes else 0.0


def is_cured(own: Conditions, yardstick: Yardstick, share: float = KEPT_FROM) -> bool:
    """It keeps this share of the yardstick's lead over guessing in every condition, and follows no wrong marker."""
    return own.worst >= yardstick.needed(own.chance, share) and _is_sound(own)


def _is_sound(own: Conditions) -> bool:
    return own.has_learnt("absent") and not own.follows


@dataclass(frozen=True, repr=False)
class Repair:
    """`before`, `after`, `retrained` and `yardstick` are scored on `split`.

    `seconds` covers all cures and choosing among them. `folder` holds the model that was written, if any.
    """

    marker: str
    model: str
    split: str
    before: Conditions
    after: Conditions
    tried: tuple[Attempt, ...]
    yardstick: Yardstick | None
    seconds: float
    retrained: Conditions | None = None
    retraining_seconds: float | None = None
    folder: Path | None = None
    notices: tuple[str, ...] = ()

    @property
    def method(self) -> str | None:
        return Attempt.best(self.tried).method if self.tried else None

    @property
    def outcome(self) -> RepairOutcome:
        """A cure is chosen on validation rows, and must then hold on the test rows too."""
        if self.yardstick is None:
            return "not cured" if self.before.leaning == "leans" else "left alone"
        holds = is_cured(self.after, self.yardstick) and (self.retrained is not None or self.after.leaning != "leans")
        return "cured" if holds else "not cured"

    @property
    def headline(self) -> str:
        if self.method is None:
            return opening(self.before, self.model, self.marker)
        if self.outcome == "cured":
            return f"{self.model} is cured of {self.marker}, by {CURE_NAMES[self.method]}."
        return f"No cure is good enough for {self.model}."

    @property
    def details(self) -> str:
        """The scores behind the headline."""
        before = f"It scored {scores_in_words(self.before)}."
        if self.method is None:
            return f"{before} Nothing was changed."
        after = f"{scores_in_words(self.after)}. {self._held_against}"
        if self.outcome == "cured":
            return f"{before} Now it scores {after}"
        return f"{before} After {CURE_NAMES[self.method]}, the best, it scores {after}"

    @property
    def summary(self) -> str:
        return f"{self.headline} {self.details}"

    @property
    def advice(self) -> str:
        if self.outcome == "left alone":
            return ADVICE[self.before.leaning]
        if self.outcome == "cured":
            return f"Use the model in {self.folder}, and mend the data before you train on it again."
        return "Retrain on the mended data (labelprobe scan --mend), or give the cures more rows with --train-rows."

    @property
    def _held_against(self) -> str:
        if self.retrained:
            return f"A model that never saw the marker scores {points(self.retrained['absent'])}."
        assert self.yardstick is not None
        return (
            f"It is held against {self.yardstick.name}, which scores {points(self.yardstick.score)}. "
            "No retrained model was given, and one may well score more."
        )

    def to_dict(self) -> dict[str, Any]:
        facts = ("outcome", "method", "seconds", "summary", "marker", "model", "split", "retraining_seconds", "notices")
        return {
            **{name: getattr(self, name) for name in facts},
            **{name: (own := getattr(self, name)) and own.to_dict() for name in ("before", "after", "retrained")},
            "tried": [{"method": one.method, "seconds": one.seconds, **one.conditions.to_dict()} for one in self.tried],
            "yardstick": self.yardstick and self.yardstick._asdict(),
            "folder": self.folder and str(self.folder),
        }

    def write_report(self, folder: str | Path) -> Path:
        return import_module("labelprobe.report.marker_pages").write_repair(self, Path(folder))

    def _repr_html_(self) -> str:
        return import_module("labelprobe.report.marker_pages").repair_html(self)

    def __repr__(self) -> str:
        return f"Repair({self.outcome}: {self.summary})"
