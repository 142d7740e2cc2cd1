"""Proof and Repair: what a marker costs, and how a repair came out. report/markers.py has their words."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labelprobe.judgement import Cost, Cure, allowed_loss, judge_cost, retained
from labelprobe.report.markers import MarkerReport, proof_report, repair_report
from labelprobe.store.conditions import Conditions


class _Reported:
    """The ways in which a result shows itself."""

    @property
    def report(self) -> MarkerReport:
        raise NotImplementedError

    @property
    def summary(self) -> str:
        """The answer, and the scores that show it."""
        return self.report.summary

    @property
    def advice(self) -> str:
        return self.report.advice

    def write_report(self, folder: str | Path) -> Path:
        """Write the result as one page in `folder`, and return its path."""
        return self.report.write(Path(folder))

    def _repr_html_(self) -> str:
        return self.report.notebook_html()


@dataclass(frozen=True, repr=False)
class Proof(_Reported):
    """`as_is` and `mended` are the models trained on the data with and without the marker, on `rows` examples each.

    `repeated` says that the first was trained again with a fitted last layer, since its own did not learn the marker.
    `set_aside` says that the data has no such `split`, so that the scored rows were taken out of its training rows.
    """

    marker: str
    model: str
    split: str
    as_is: Conditions
    mended: Conditions
    rows: int
    steps: int
    seconds: float
    repeated: bool = False
    set_aside: bool = False
    notices: tuple[str, ...] = ()

    @property
    def retained(self) -> float | None:
        """The share of the mended model's lead over chance that the other keeps on the rows of a live system."""
        if not self.mended.has_learnt("absent") or not self.as_is.has_learnt("present"):
            return None
        return retained(self.as_is[self.as_is.live], self.mended["absent"], self.mended.chance)

    @property
    def outcome(self) -> Cost:
        if self.retained is None:
            return "inconclusive"
        if self.as_is.leaning == "does not lean":  # Two short runs differ by luck too.
            return "held"
        cost = judge_cost(self.retained)
        is_shown = self._would_show_a_loss if cost == "held" else self.as_is.leaning == "leans"
        return cost if is_shown else "inconclusive"

    @property
    def _would_show_a_loss(self) -> bool:
        """Whether the loss that ends `held` is more than the score's standard error, a quarter of its interval."""
        score = self.as_is.scores[self.as_is.live]
        return allowed_loss(self.mended["absent"], self.mended.chance) > (score.high - score.low) / 4

    @property
    def report(self) -> MarkerReport:
        return proof_report(self)

    def to_dict(self) -> dict[str, Any]:
        facts = ("outcome", "retained", "summary", "marker", "model", "split", "rows", "steps", "seconds", "repeated")
        runs = {"as_is": self.as_is.to_dict(), "mended": self.mended.to_dict()}
        return {name: getattr(self, name) for name in (*facts, "set_aside", "notices")} | runs

    def __repr__(self) -> str:
        return f"Proof({self.outcome}: {self.summary})"


@dataclass(frozen=True, repr=False)
class Repair(_Reported):
    """`before`, `after` and `retrained` are scored on `split`, and `after` is the model in `folder` as it was saved.

    `is_worse` says that it scores less without the marker than the original did. `seconds` is the time of the training
    and of its checks on validation rows. `classes` are in the order of the model's outputs, `answers` are the words
    in which a language model gives them, and `scored_by` is "generation", "label logits" or "class logits".
    """

    marker: str
    model: str
    split: str
    before: Conditions
    after: Conditions
    classes: tuple[str, ...]
    answers: tuple[str, ...]
    template: dict[str, Any]
    scored_by: str
    method: str | None = None
    is_worse: bool = False
    seconds: float = 0.0
    retrained: Conditions | None = None
    retraining_seconds: float | None = None
    folder: Path | None = None
    notices: tuple[str, ...] = ()

    @property
    def outcome(self) -> Cure:
        if self.after.leaning != "does not lean" or not self.after.has_learnt("absent"):
            return "not cured"
        if self.method is None:
            return "left alone"
        if self.retained is not None and judge_cost(self.retained) == "held":
            return "cured"
        return "not cured" if self.is_worse else "marker-free"

    @property
    def retained(self) -> float | None:
        """The share of a retraining's lead over guessing that it keeps in its worst condition."""
        if self.retrained is None or not self.retrained.has_learnt("absent"):
            return None
        return retained(self.after.worst, self.retrained["absent"], self.after.chance)

    @property
    def report(self) -> MarkerReport:
        return repair_report(self)

    def to_dict(self) -> dict[str, Any]:
        facts = ("outcome", "method", "seconds", "summary", "marker", "model", "split", "scored_by", "retained")
        return {
            **{name: getattr(self, name) for name in (*facts, "retraining_seconds", "classes", "answers", "template")},
            **{name: (model := getattr(self, name)) and model.to_dict() for name in ("before", "after", "retrained")},
            "folder": self.folder and str(self.folder),
            "notices": self.notices,
        }

    def __repr__(self) -> str:
        return f"Repair({self.outcome}: {self.summary})"
