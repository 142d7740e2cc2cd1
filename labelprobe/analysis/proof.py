"""Proof: what a marker costs, from two short runs."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from labelprobe.analysis.leaning import MEND_BOTH, points, scores_in_words
from labelprobe.analysis.outcomes import COLLAPSED_FROM, HELD_FROM
from labelprobe.store.conditions import Conditions

Foretold = Literal["held", "degraded", "collapsed", "inconclusive"]


@dataclass(frozen=True, repr=False)
class Proof:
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
    def scored_on(self) -> str:
        """The kind of rows that were scored, as in "200 test rows"."""
        return "set-aside" if self.set_aside else self.split

    @property
    def summary(self) -> str:
        return " ".join(filter(None, (self.headline, self.details, self.why_mended_leans)))

    @property
    def details(self) -> str:
        """The scores behind the headline."""
        own, mended = self.as_is, points(self.mended["absent"])
        rows = "that were set aside from the training data" if self.set_aside else f"of your {self.split} set"
        scores = f"{points(own['present'])} with the marker, {points(own['absent'])} once it is gone"
        scores += f" and {points(own['served'])} as it will be served" if own.live == "served" else ""
        return (
            f"On {own.rows:,} rows {rows}, a short run of {self.model} scores {scores}. "
            f"With another class's marker it scores {points(own['reversed'])}. "
            f"Trained and scored without the marker, it scores {mended}."
        )

    @property
    def why_mended_leans(self) -> str:
        """Nothing, unless the model that was trained without the marker leans on it all the same."""
        if self.mended.leaning != "leans":
            return ""
        return (
            f"The model trained on the mended data leans too: it scores {scores_in_words(self.mended)}. "
            "It never saw the marker in training, so it has learnt no shortcut. It reads the marker as part of the "
            "text, whose words can point to a class. That cannot happen once live inputs are mended as well."
        )

    @property
    def advice(self) -> str:
        safe = f"The safe course is to {MEND_BOTH}."
        if self.outcome == "inconclusive":
            more = "Give the runs more tokens with --prove-tokens, or try another --model."
            return f"{more} {safe}" if "leans" in (self.as_is.leaning, self.mended.leaning) else more
        if self.outcome == "held" and self.as_is.leaning == "does not lean":
            return f"A longer run may still pick it up. {safe}"
        return f"{safe} A model that you have already can be cured with labelprobe repair."

    @property
    def headline(self) -> str:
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
        return {name: getattr(self, name) for name in (*facts, "set_aside", "notices")} | runs

    def write_report(self, folder: str | Path) -> Path:
        return import_module("labelprobe.report.marker_pages").write_proof(self, Path(folder))

    def _repr_html_(self) -> str:
        return import_module("labelprobe.report.marker_pages").proof_html(self)

    def __repr__(self) -> str:
        return f"Proof({self.outcome}: {self.summary})"
