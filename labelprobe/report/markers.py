"""What a marker costs, and how a model was cured of it: each in words, as one page, and in a notebook."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from labelprobe.judgement import HARMED, judge_cost
from labelprobe.pages.rendering import (
    Geometry,
    Picture,
    TextTable,
    data_address,
    embed_figure,
    embed_table,
    figure_files,
    fixed_text,
    percent,
    render,
)
from labelprobe.plots.scores import plot_conditions
from labelprobe.report.tables import conditions_frame, conditions_table
from labelprobe.store.conditions import (
    Conditions,
    evidence,
    leaning_advice,
    mend_advice,
    opening,
    repair_help,
    scores_in_words,
)
from labelprobe.store.folder import write_atomically
from perturbations.errors import ON_COMMAND_LINE, option

if TYPE_CHECKING:
    from labelprobe.examining.results import Proof, Repair

CURE_NAMES = {
    "readout": "refitting its last layer",
    "training": "training on with a marker that tells nothing",
    "readout+training": "refitting its last layer and training on with a marker that tells nothing",
    "retraining": "training again from the base model, which discards the fine-tuning",
}
CURE_TONES = {"not cured": "leak", "cured": "safe", "marker-free": "safe"}
LEANING_TONES = {"leans": "suspect", "does not lean": "safe"}  # For a model that is not shown to be harmed.


class MarkerReport(NamedTuple):
    """`findings` follow the headline, each under its name. `method` says how the figures came about.

    `models` are scored on `split` rows, and some took `seconds` to train.
    """

    file: str
    title: str
    tone: str
    headline: str
    marker: str
    findings: Mapping[str, str]
    advice: str
    method: str
    models: Mapping[str, Conditions]
    split: str
    seconds: Mapping[str, float | None]
    notices: tuple[str, ...]

    @property
    def summary(self) -> str:
        return " ".join([self.headline, *self.findings.values()])

    @property
    def points(self) -> dict[str, str]:
        return {"The marker": f"This is {self.marker}.", **self.findings, "What to do": self.advice}

    @property
    def table(self) -> TextTable:
        return conditions_table(self.models, self.split, self.seconds)

    def write(self, folder: Path) -> Path:
        scores, table = conditions_frame(self.models), self.table
        terms = [term for term in ("marker", *table.header) if term in fixed_text("terms")]
        heading, caption = fixed_text("captions")["conditions"]
        wide, narrow = plot_conditions(scores), plot_conditions(scores, style="narrow")
        figure = embed_figure("marker-scores", heading, caption, figure_files(wide, scores), Geometry.of(wide))
        page = render(
            "marker.html",
            report=self,
            shown=figure._replace(narrow=Picture(data_address(narrow.file("png")), Geometry.of(narrow))),
            scores=embed_table("conditions", table, terms),
            details={name: evidence(conditions) for name, conditions in self.models.items()},
        )
        write_atomically(folder / self.file, page.encode())
        return folder / self.file

    def notebook_html(self) -> str:
        image = data_address(plot_conditions(conditions_frame(self.models)).png(dpi=85))
        return render("marker_notebook.html", report=self, image=image)


def proof_report(proof: "Proof") -> MarkerReport:
    findings = {"The scores": _proof_scores(proof)}
    if proof.mended.leaning == "leans":
        findings["Why the mended model leans"] = (
            f"The model trained on the mended data leans too: it scores {scores_in_words(proof.mended)}. "
            "It never saw the marker in training, so it has learnt no shortcut. It reads the marker as part of the "
            "text, whose words can point to a class. That cannot happen once live inputs are mended as well."
        )
    if proof.outcome == "held":
        tone = LEANING_TONES.get(proof.as_is.leaning, "")
    else:
        tone = "leak" if proof.outcome in HARMED else ""
    return MarkerReport(
        file="proof.html",
        title="What the marker costs",
        tone=tone,
        headline=_proof_headline(proof),
        marker=proof.marker,
        findings=findings,
        advice=_proof_advice(proof),
        method=_proof_method(proof),
        models={"trained on the data as it is": proof.as_is, "trained on the mended data": proof.mended},
        split="set-aside" if proof.set_aside else proof.split,
        seconds={},
        notices=proof.notices,
    )


def _proof_headline(proof: "Proof") -> str:
    leans = proof.as_is.leaning == "leans"
    if proof.retained is None:
        chance = percent(proof.mended.chance)
        return f"Inconclusive: {proof.steps} steps are too few to learn the task (chance is {chance})."
    if proof.outcome == "held":
        return f"Losing the marker costs little{', but a wrong one misleads the model' if leans else ''}."
    if proof.outcome in HARMED:
        return f"The marker {'ruins' if proof.outcome == 'collapsed' else 'harms'} the model."
    if judge_cost(proof.retained) == "held":
        uses = "uses" if leans else "may use"
        return f"Inconclusive: the model {uses} the marker, and these scores are too rough to show what that costs."
    return "Inconclusive: the loss without the marker is not beyond chance on so few rows."


def _proof_scores(proof: "Proof") -> str:
    as_is = proof.as_is
    rows = "that were set aside from the training data" if proof.set_aside else f"of your {proof.split} set"
    scores = f"{percent(as_is['present'])} with the marker, {percent(as_is['absent'])} once it is gone"
    if as_is.live == "served":
        scores += f" and {percent(as_is['served'])} as it will be served"
    return (
        f"On {as_is.rows:,} rows {rows}, a short run of {proof.model} scores {scores}. "
        f"With another class's marker it scores {percent(as_is['reversed'])}. "
        f"Trained and scored without the marker, it scores {percent(proof.mended['absent'])}."
    )


def _proof_advice(proof: "Proof") -> str:
    safe = f"The safe course is to {mend_advice()}."
    if proof.outcome == "inconclusive":
        tokens = option("prove_tokens" if ON_COMMAND_LINE.get() else "tokens")
        more = f"Give the runs more tokens with {tokens}, or try another model with {option('model')}."
        return f"{more} {safe}" if "leans" in (proof.as_is.leaning, proof.mended.leaning) else more
    if proof.outcome == "held" and proof.as_is.leaning == "does not lean":
        return f"A longer run may still pick it up. {safe}"
    return f"{safe} A model that you have already can be cured with a repair ({repair_help()})."


def _proof_method(proof: "Proof") -> str:
    again = "This one did not learn it with its own layer, so that run was set aside and made again. "
    return (
        f"{proof.model} was trained twice, for {proof.steps:,} steps on {proof.rows:,} examples each: once with the "
        "marker and once without. The last layer is fitted to those examples first, if they hold every class, "
        f"except for a decoder that learns a marker which is hardly ever wrong. {again if proof.repeated else ''}"
        f"It took {proof.seconds:,.0f} s in all. A short run is a forecast of a full one, and there is one "
        "run of each, so the intervals leave out the luck of training."
    )


def repair_report(repair: "Repair") -> MarkerReport:
    models = {"before": repair.before, "after": repair.after if repair.method else None, "retrained": repair.retrained}
    method = f"Every model is scored by its {repair.scored_by}, on rows that it was not trained on."
    if repair.method:
        method += (
            " Training went on until validation rows stopped gaining, which took "
            f"{repair.seconds:,.0f} s. The model was then saved, loaded again and scored."
        )
    return MarkerReport(
        file="repair.html",
        title=f"Repair of {repair.model}",
        tone=CURE_TONES.get(repair.outcome) or LEANING_TONES.get(repair.before.leaning, ""),
        headline=_repair_headline(repair),
        marker=repair.marker,
        findings={"The scores": _repair_scores(repair)},
        advice=_repair_advice(repair),
        method=method,
        models={name: conditions for name, conditions in models.items() if conditions},
        split=repair.split,
        seconds={"after": repair.seconds, "retrained": repair.retraining_seconds},
        notices=repair.notices,
    )


def _repair_headline(repair: "Repair") -> str:
    if repair.outcome == "left alone":
        return opening(repair.before, repair.model, repair.marker)
    if repair.method is None:
        if repair.before.has_learnt("absent"):
            return f"{repair.model} is not cured of {repair.marker}: no change to it did better on validation rows."
        return f"{repair.model} cannot be cured: without {repair.marker} it is at chance, so it never learnt the task."
    how = CURE_NAMES[repair.method]
    if repair.outcome != "not cured":
        return f"{repair.model} is {'cured' if repair.outcome == 'cured' else 'free'} of {repair.marker}, by {how}."
    faults = {"leans": "still leans on it", "unclear": "may still lean on it", "inconclusive": "is at chance"}
    fault = faults.get(repair.after.leaning, "scores less than it did" if repair.is_worse else "is at chance")
    return f"{repair.model} is not cured of {repair.marker}: after {how}, it {fault}."


def _repair_scores(repair: "Repair") -> str:
    before = f"It scored {scores_in_words(repair.before)} (chance is {percent(repair.before.chance)})."
    if repair.method is None:
        return f"{before} Nothing was changed."
    if repair.retrained is None:
        against = "No retraining was given or made, and one may score more."
    else:
        against = f"A retraining scores {percent(repair.retrained['absent'])}"
        if repair.retained is None:
            against += ", which is no better than chance. A better one may score more."
        else:
            against += f", and this model keeps {repair.retained:.0%} of its lead over guessing."
    return f"{before} As it is saved, it scores {scores_in_words(repair.after)}. {against}"


def _repair_advice(repair: "Repair") -> str:
    if repair.outcome == "left alone":
        return leaning_advice(repair.before)
    use = f"Use the model in {repair.folder}, and mend the data before you train on it again."
    if repair.outcome == "cured":
        return use
    if repair.method == "retraining" or (repair.retraining_seconds and repair.outcome == "not cured"):
        return f"With your own settings, {mend_advice()}."
    retrain = f"{option('retrain', True)} trains again from the base model"
    retrain += f" (for a full fine-tune, name that with {option('base')})."
    return f"{use} To compare, {retrain}" if repair.outcome == "marker-free" else f"Adding {retrain}"
