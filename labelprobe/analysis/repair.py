"""Repair: what was done to a model that leans on a marker, and how it came out."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from labelprobe.analysis.leaning import ADVICE, opening, points, scores_in_words
from labelprobe.store.conditions import KEPT_FROM, Conditions

RepairOutcome = Literal["cured", "marker-free", "left alone", "not cured"]
CURE_NAMES = {
    "readout": "refitting its last layer",
    "training": "training on with a marker that tells nothing",
    "readout+training": "refitting its last layer and training on with a marker that tells nothing",
    "retraining": "training again from the base model, which discards the fine-tuning",
}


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
