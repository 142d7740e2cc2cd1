"""Proof and Repair: what a marker costs, and how a repair came out."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from labelprobe.store.conditions import ADVICE, KEPT_FROM, MEND_BOTH, Conditions, opening, points, scores_in_words
from labelprobe.store.results import COLLAPSED_FROM, HELD_FROM

Foretold = Literal["held", "degraded", "collapsed", "inconclusive"]

RepairOutcome = Literal["cured", "marker-free", "left alone", "not cured"]
CURE_NAMES = {
    "readout": "refitting its last layer",
    "training": "training on with a marker that tells nothing",
    "readout+training": "refitting its last layer and training on with a marker that tells nothing",
    "retraining": "training again from the base model, which discards the fine-tuning",
}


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


@dataclass(frozen=True, repr=False)
class Repair:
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
    def outcome(self) -> RepairOutcome:
        if self.after.leaning != "does not lean" or not self.after.has_learnt("absent"):
            return "not cured"
        if self.method is None:
            return "left alone"
        if self.retained is not None and self.retained >= KEPT_FROM:
            return "cured"
        return "not cured" if self.is_worse else "marker-free"

    @property
    def retained(self) -> float | None:
        """The share of a retraining's lead over guessing that it keeps in its worst condition."""
        if self.retrained is None or not self.retrained.has_learnt("absent"):
            return None
        return (self.after.worst - self.after.chance) / (self.retrained["absent"] - self.after.chance)

    @property
    def headline(self) -> str:
        if self.outcome == "left alone":
            return opening(self.before, self.model, self.marker)
        if self.method is None:
            if self.before.has_learnt("absent"):
                return f"{self.model} is not cured of {self.marker}: no change to it did better on validation rows."
            return f"{self.model} cannot be cured: without {self.marker} it is at chance, so it never learnt the task."
        how = CURE_NAMES[self.method]
        if self.outcome != "not cured":
            return f"{self.model} is {'cured' if self.outcome == 'cured' else 'free'} of {self.marker}, by {how}."
        faults = {"leans": "still leans on it", "unclear": "may still lean on it", "inconclusive": "is at chance"}
        fault = faults.get(self.after.leaning, "scores less than it did" if self.is_worse else "is at chance")
        return f"{self.model} is not cured of {self.marker}: after {how}, it {fault}."

    @property
    def details(self) -> str:
        """The scores behind the headline."""
        before = f"It scored {scores_in_words(self.before)} (chance is {points(self.before.chance)})."
        if self.method is None:
            return f"{before} Nothing was changed."
        if self.retrained is None:
            against = "No retraining was given or made, and one may score more."
        else:
            against = f"A retraining scores {points(self.retrained['absent'])}"
            if self.retained is None:
                against += ", which is no better than chance. A better one may score more."
            else:
                against += f", and this model keeps {self.retained:.0%} of its lead over guessing."
        return f"{before} As it is saved, it scores {scores_in_words(self.after)}. {against}"

    @property
    def summary(self) -> str:
        return f"{self.headline} {self.details}"

    @property
    def advice(self) -> str:
        if self.outcome == "left alone":
            return ADVICE[self.before.leaning]
        use = f"Use the model in {self.folder}, and mend the data before you train on it again."
        if self.outcome == "cured":
            return use
        if self.method == "retraining" or (self.retraining_seconds and self.outcome == "not cured"):
            return "Train again with your own settings, on a mended copy (add --mend FILE to a scan of the data)."
        retrain = "--retrain trains again from the base model (for a full fine-tune, name that with --base)."
        return f"{use} To compare, {retrain}" if self.outcome == "marker-free" else f"Adding {retrain}"

    def to_dict(self) -> dict[str, Any]:
        facts = ("outcome", "method", "seconds", "summary", "marker", "model", "split", "scored_by", "retained")
        return {
            **{name: getattr(self, name) for name in (*facts, "retraining_seconds", "classes", "answers", "template")},
            **{name: (own := getattr(self, name)) and own.to_dict() for name in ("before", "after", "retrained")},
            "folder": self.folder and str(self.folder),
            "notices": self.notices,
        }

    def write_report(self, folder: str | Path) -> Path:
        return import_module("labelprobe.report.marker_pages").write_repair(self, Path(folder))

    def _repr_html_(self) -> str:
        return import_module("labelprobe.report.marker_pages").repair_html(self)

    def __repr__(self) -> str:
        return f"Repair({self.outcome}: {self.summary})"
