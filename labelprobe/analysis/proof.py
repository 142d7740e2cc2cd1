"""Proof: what a marker costs, from two short runs."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from labelprobe.analysis.leaning import points
from labelprobe.analysis.outcomes import COLLAPSED_FROM, HELD_FROM
from labelprobe.store.conditions import Conditions

Foretold = Literal["held", "degraded", "collapsed", "inconclusive"]


@dataclass(frozen=True, repr=False)
class Proof:
    """`as_is` and `mended` are the models trained on the data with and without the marker, on `rows` examples each.

    `repeated` says that the first was trained again with a fitted last layer, since its own did not learn the marker.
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

    @property
    def retained(self) -> float | None:
        """The share of the mended model's margin over chance that the other keeps on the rows of a live system."""
        if not self.mended.has_learnt("absent") or not self.as_is.has_learnt("present"):
            return None
        return (self.as_is[self.as_is.live] - self.mended.chance) / (self.mended["absent"] - self.mended.chance)

    @property
    def outcome(self) -> Foretold:
        if (retained := self.retained) is None:
            return "inconclusive"
        if self.as_is.leaning == "does not lean":  # Two short runs differ by luck too.
            return "held"
        if retained >= HELD_FROM:
            return "held" if self._would_show_a_loss else "inconclusive"
        if self.as_is.leaning != "leans":
            return "inconclusive"
        return "collapsed" if retained <= COLLAPSED_FROM else "degraded"

    @property
    def _would_show_a_loss(self) -> bool:
        """Whether the loss that ends `held` is more than the score's standard error, a quarter of its interval."""
        score = self.as_is.scores[self.as_is.live]
        return (1 - HELD_FROM) * (self.mended["absent"] - self.mended.chance) > (score.high - score.low) / 4

    @property
    def summary(self) -> str:
        own, mended = self.as_is, points(self.mended["absent"])
        scores = f"{points(own['present'])} on your {self.split} set, {points(own['absent'])} once the marker is gone"
        scores += f" and {points(own['served'])} as it will be served" if own.live == "served" else ""
        scores = f"A short run of {self.model} scores {scores}; {mended} if you train on the mended file."
        return f"{self._reading} {scores} With another class's marker it scores {points(own['reversed'])}."

    @property
    def advice(self) -> str:
        if self.outcome == "inconclusive":
            more = "Give the runs more tokens with --prove-tokens, or try another --model."
            return more + " Mending the file (scan --mend) is the safe course." * (self.as_is.leaning == "leans")
        if self.outcome == "held" and self.as_is.leaning == "does not lean":
            return "A longer run may still pick it up, so mending the file is the safe course."
        return "Train on a mended copy (scan --mend), or cure a model that you have with labelprobe repair."

    @property
    def _reading(self) -> str:
        if self.retained is None:
            chance = points(self.mended.chance)
            return f"Inconclusive: {self.steps} steps are too few to learn the task (chance is {chance})."
        if self.outcome == "inconclusive" and self.retained >= HELD_FROM:
            uses = "uses" if self.as_is.leaning == "leans" else "may use"
            return f"Inconclusive: the model {uses} the marker, and these scores are too rough to show what that costs."
        if self.outcome == "inconclusive":
            return "Inconclusive: the loss without the marker is not beyond chance on so few rows."
        if self.outcome == "held":
            follows = ", but a wrong one misleads the model" * (self.as_is.leaning == "leans")
            return f"Losing the marker costs little{follows}."
        return f"The marker {'ruins' if self.outcome == 'collapsed' else 'harms'} the model."

    def to_dict(self) -> dict[str, Any]:
        facts = ("outcome", "retained", "summary", "marker", "model", "split", "rows", "steps", "seconds", "repeated")
        runs = {"as_is": self.as_is.to_dict(), "mended": self.mended.to_dict()}
        return {name: getattr(self, name) for name in facts} | runs

    def write_report(self, folder: str | Path) -> Path:
        return import_module("labelprobe.report.marker_pages").write_proof(self, Path(folder))

    def _repr_html_(self) -> str:
        return import_module("labelprobe.report.marker_pages").proof_html(self)

    def __repr__(self) -> str:
        return f"Proof({self.outcome}: {self.summary})"
