"""A study's answer in everyday words: what happened, on which input, what it costs, and what to do."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from labelprobe.analysis.findings import HARMED, outcome_counts
from labelprobe.analysis.leaning import ADVICE, evidence, opening
from labelprobe.analysis.outcomes import LEAST_DEVIATIONS, LEAST_MARGIN, RELIES_FROM
from labelprobe.analysis.panels import Panel, Variant
from labelprobe.analysis.plain_names import label_comes_last, list_inputs
from labelprobe.encoding.verdict import Verdict
from labelprobe.store.conditions import Conditions
from perturbations.errors import and_list
from perturbations.templates import CHOICES

ONE_CLASS_FROM = 0.8
SCAN = "That covers how the input is built. For a label hidden in the texts themselves, scan the data."
LEANING_TONES = {"leans": "leak", "unclear": "", "inconclusive": "", "does not lean": "safe"}  # The worst comes first.
DOUBTS = ("The data leaks.", "The data may leak.")  # How the notices of running/markers.py begin.
COMMAND = "Command"
ALIKE = "Train on the input that the model gets in use"


class Placed(NamedTuple):
    panel: Panel
    variant: Variant


class Conclusion(NamedTuple):
    """`tone` is the worst verdict, and `shown` the layout whose input explains it best.

    `command` carries out the advice, and is to be pasted whole.
    """

    tone: str
    happened: str
    cost: str = ""
    advice: str = ""
    shown: Placed | None = None
    command: str = ""
    where: str = ""

    @property
    def points(self) -> list[tuple[str, str]]:
        named = {"Where": self.where, "What it costs": self.cost, "What to do": self.advice, COMMAND: self.command}
        return [(name, text) for name, text in named.items() if text]

    def __str__(self) -> str:
        sentences = " ".join(filter(None, (self.happened, self.where, self.cost, self.advice)))
        return f"{sentences}\n{self.command}" if self.command else sentences


def conclude(panels: Sequence[Panel]) -> Conclusion:
    """Whether the label leaks is known from the tokens, so that is said however training went.

    Where it does not, what the scan of the data found stands in the way of an all-clear.
    """
    found = _from_runs(panels)
    if found.tone == "leak":
        return found
    placed = [Placed(panel, variant) for panel in panels for variant in panel.variants]
    if suspects := [own for own in placed if _verdict(own).suspect and not own.variant.examined_on_marker]:
        return _suspected(max(suspects, key=lambda own: (own.variant.keeps_marker, _verdict(own).leak_bits)), found)
    notices = (notice for own in placed for notice in own.variant.runs[0].record.notices)
    if (doubt := next((notice for notice in notices if notice.startswith(DOUBTS)), None)) is None:
        return found
    advice = doubt if found.advice == SCAN else f"{found.advice} {doubt}"
    return found._replace(tone="suspect", happened=f"{found.happened} The data itself may leak it.", advice=advice)


def suspicion(verdict: Verdict) -> str:
    """The headline for a verdict that has a suspect."""
    return (
        f'The label may leak through the field "{verdict.suspect_field}": {verdict.leak_bits:.2f} bits of it are '
        f"given by {verdict.suspect}."
    )


def _verdict(own: Placed) -> Verdict:
    return own.variant.runs[0].record.verdict


def _suspected(own: Placed, of_layouts: Conclusion) -> Conclusion:
    """`of_layouts` is what would be said if the data had no suspect."""
    verdict, command = _verdict(own), _scan_command(own)
    advice = "Scan the data to see the rows, and judge whether that is part of the task."
    if own.variant.keeps_marker:
        advice = (
            "If the field was written with the answer in hand, take it out of the template. If it is part of the "
            "task, give it as a --text-column. Scan the data to see the rows."
        )
        return Conclusion("suspect", suspicion(verdict), _marker_cost(own), advice, own, command)
    if of_layouts.tone == "safe":
        cost = f"These runs cannot tell, since the texts that they are scored on have it too. {_scores(own, False)}"
        return Conclusion("suspect", suspicion(verdict), cost, advice, own, command)
    return of_layouts._replace(
        tone="suspect",
        happened=f"{suspicion(verdict)} {of_layouts.happened}",
        advice=advice if of_layouts.advice == SCAN else of_layouts.advice,
        command=of_layouts.command or command,
    )


def _scan_command(own: Placed, mend: bool = False) -> str:
    """The scan of the columns that the run read. Nothing if its data was not read from a source that can be named."""
    record = own.variant.runs[0].record
    words, texts = list(record.data.arguments), record.data.text_columns
    if not words:
        return ""
    if added := [name for name in record.spec.layout.columns if name not in (CHOICES, *texts)]:
        for name in added if "--text-column" in words else (*texts, *added):
            words += ["--text-column", name]
    return shlex.join(["labelprobe", "scan", *words, *(["--mend", f"mended-{Path(words[0]).name}"] if mend else [])])


def _from_runs(panels: Sequence[Panel]) -> Conclusion:
    everything = [Placed(panel, variant) for panel in panels for variant in panel.variants]
    tried = [Placed(panel, variant) for panel in panels for variant in panel.perturbed]
    if not everything:
        return Conclusion("", "No run has finished.")
    examined = [
        (own, found) for own in everything if own.variant.examined_on_marker and (found := own.variant.conditions)
    ]
    if len(examined) == len(everything) or any(found.leaning == "leans" for _, found in examined):
        return _leaning(*min(examined, key=lambda pair: (list(LEANING_TONES).index(pair[1].leaning), pair[1].worst)))
    everything, tried = ([own for own in some if not own.variant.examined_on_marker] for some in (everything, tried))
    if marked := [own for own in everything if own.variant.keeps_marker and own.variant.marker]:
        return _marked(marked, tried)
    if leaking := [own for own in tried if own.variant.verdict == "leak"]:
        return _leaking(leaking, tried)
    partial = [own for own in tried if own.panel.left_out(own.variant)]
    if odd := [own for own in tried if own not in partial and (_harmed(own) or own.variant.verdict == "mismatch")]:
        return _mismatched(odd)
    if partial:
        return _partial(max(partial, key=lambda own: own.variant.mean.macro_f1))
    best, *rest = sorted(everything, key=lambda own: -own.variant.mean.macro_f1)
    if tried:
        worst = _worst(tried)
        where = worst.variant.plain_name if len(tried) == 1 else f"any of the {len(tried)} training inputs tried"
        happened = f"The label does not leak in {where}: the model cannot see the right one when it answers."
        cost = f"Nothing that these runs show. {_scores(worst, len(tried) > 1)}"
        return Conclusion("safe", happened, cost, SCAN, worst, _scan_command(worst))
    scores = f"{best.panel.plain_title} scores {_score(best.variant.mean.macro_f1)} {_scale(best)}"
    if rest:
        scores = f"The best, {scores}; the worst, {rest[-1].panel.plain_title} {_score(rest[-1].variant.mean.macro_f1)}"
    return Conclusion("safe", f"No run has the label put in its input. {scores}.", "", SCAN, best, _scan_command(best))


def conclude_layout(panel: Panel, variant: Variant) -> Conclusion:
    return conclude([panel.narrowed_to(variant)])


def _leaning(own: Placed, found: Conditions) -> Conclusion:
    happened = opening(found, own.panel.plain_title, own.variant.runs[0].spec.layout.marker)
    return Conclusion(LEANING_TONES[found.leaning], happened, evidence(found), ADVICE[found.leaning], own)


def _leaking(leaking: Sequence[Placed], tried: Sequence[Placed]) -> Conclusion:
    worst = _worst(leaking)
    variant = worst.variant
    where = f"{'each' if len(leaking) == len(tried) else len(leaking)} of the {len(tried)} training inputs tried"
    if len(leaking) == 1:
        where = variant.plain_name
    happened = f"The label leaks in {where}: in training, the model can see the answer that it is asked to give."
    if variant.marker:
        happened += f" It is given away by {variant.marker}."
    cost = _scores(worst, len(leaking) > 1) + _reading(worst)
    if len(leaking) > 1 and any(own.variant.rows.retained.notna().any() for own in leaking):
        cost += f" {outcome_counts([own.variant for own in leaking], 'that leak', plain=True).capitalize()}."
    taken = and_list(["the label"] * (not variant.marker or not variant.train_only) + list(variant.train_only))
    advice = f"{ALIKE}: take {taken} out of it"
    if movable := [own.variant for own in leaking if _can_read_earlier(own.variant)]:
        names = and_list(dict.fromkeys(variant.plain_name for variant in movable))
        some = f". With a decoder and {names}, you can instead" if len(movable) < len(leaking) else ", or"
        advice += f"{some} have the model answer before the label (--read-at label)"
    if variant.outcome == "inconclusive":
        advice += ". To measure the cost, train longer or on more data"
    inputs = f"In {_inputs(leaking, tried)}." if len(leaking) > 1 else ""
    return Conclusion("leak", happened, cost, f"{advice}.", worst, where=inputs)


def _inputs(chosen: Sequence[Placed], tried: Sequence[Placed]) -> str:
    return list_inputs(*([own.variant.plain_name for own in some] for some in (chosen, tried)))


def _can_read_earlier(variant: Variant) -> bool:
    """With several labels a text, each slot would still see the earlier ones."""
    spec, several = variant.runs[0].spec, variant.runs[0].record.data.multi_label
    return spec.read_at == "last" and label_comes_last(spec.layout) and not variant.marker and not several


def _mismatched(odd: Sequence[Placed]) -> Conclusion:
    worst = _worst(odd)
    variant = worst.variant
    if variant.train_only:
        happened = f"No leak of the label was found, but with {variant.plain_name} the model trains on "
        happened += f"{and_list(variant.train_only)}, which it does not get in use."
    elif variant.verdict == "mismatch":
        happened = f"The layout does not leak, but with {variant.plain_name} the model trains on "
        happened += "other input than it gets in use."
    else:
        happened = f"The layout does not leak the label, yet the score falls with {variant.plain_name}."
    return Conclusion("mismatch", happened, _scores(worst, False) + _reading(worst), f"{ALIKE}.", worst)


def _partial(own: Placed) -> Conclusion:
    """A score above guessing without a field that the task needs means that the other fields give hints."""
    rows, missing = own.variant.rows, and_list(own.panel.left_out(own.variant))
    beats = (rows.macro_f1 - rows.chance).mean() > max(LEAST_MARGIN, LEAST_DEVIATIONS * rows.chance_sd.mean())
    start = f"Without {missing}, {own.panel.plain_title}"
    cost = f"With {own.variant.plain_name}, {_scores(own, False).replace('with no label', 'on the whole input')}"
    if not beats:
        happened = f"{start} does not clearly beat guessing. No layout leaks the label."
        return Conclusion("", happened, cost, SCAN, own, _scan_command(own))
    happened = f"{start} still beats guessing: the rest of the input gives some of the answer away."
    advice = f"If the task should need {missing}, do not trust the score on the whole input alone: test on rows "
    advice += "whose other fields give no hint (--also-eval), and scan the data for what gives it."
    return Conclusion("suspect", happened, cost, advice, own, _scan_command(own))


def _marked(marked: Sequence[Placed], tried: Sequence[Placed]) -> Conclusion:
    """A layout that leaks too would hide what the marker alone does, so it is the last to be quoted."""
    first = min(marked, key=lambda own: _verdict(own).route is not None)
    verdict, record = _verdict(first), first.variant.runs[0].record
    happened = f"The label leaks through the data itself: it is given away by {verdict.marker}."
    cost = _marker_cost(first)
    if leaking := [own for own in tried if _verdict(own).route]:
        cost += f" Besides that, the model can see the label itself in {_inputs(leaking, tried)}."
    if verdict.marker_field in set(record.spec.layout.columns) - {CHOICES, *record.data.text_columns}:
        advice = f"Take {verdict.marker_field} out of the template. Scan the data to see the rows."
        return Conclusion("leak", happened, cost, advice, first, _scan_command(first))
    advice = "Scan the data to see the rows and get a mended copy, and train on that."
    return Conclusion("leak", happened, cost, advice, first, _scan_command(first, mend=True))


def _marker_cost(own: Placed) -> str:
    mean = own.variant.mean
    marker = own.variant.measured_marker
    given = "it" if marker in ("", _verdict(own).marker, _verdict(own).suspect) else marker
    scores = f"With {given}, {own.panel.plain_title} scores {_score(mean.macro_f1)} {_scale(own)}"
    if pd.isna(mean.macro_f1_without_marker):
        return (
            f"These runs cannot tell, since the texts that they are scored on have it too. {scores}, and may score "
            "far less without it."
        )
    cost = f"{scores}, and without it {_score(mean.macro_f1_without_marker)}."
    if pd.notna(mean.swap_follow):
        cost += f" Given another class's, it follows that on {mean.swap_follow:.0%} of texts."
    if (excl := own.panel.excl) and not excl.keeps_marker:
        cost += f" Trained without it, it scores {_score(excl.mean.macro_f1)}."
    return cost


def _scores(own: Placed, one_of_many: bool) -> str:
    panel, variant = own
    mean, model = variant.mean, panel.plain_title
    start = f"The worst is {variant.plain_name}: " if one_of_many else ""
    if variant.outcome == "inconclusive":
        clean = f"scores {_score(panel.excl.mean.macro_f1)} {_scale(own)}, which is" if panel.excl else "is"
        return f"These runs are too weak to measure it: even trained with no label, {model} {clean} too near guessing."
    in_use = f"{_score(mean.macro_f1)} in use {_scale(own)}"
    if _score(mean.training_layout_f1) != _score(mean.macro_f1):
        in_use = f"{_score(mean.training_layout_f1)} on inputs like those it trained on, and {in_use}"
    clean = f" Trained with no label, it scores {_score(panel.excl.mean.macro_f1)}." if panel.excl else ""
    means = {split: variant.mean_score(split) for split in panel.further_splits}
    further = and_list([f"{_score(score)} on {split}" for split, score in means.items() if pd.notna(score)] or [""])
    return f"{start}{model} scores {in_use}{f', and {further}' if further else ''}.{clean}"


def _reading(own: Placed) -> str:
    variant = own.variant
    mean, record = variant.mean, variant.runs[0].record
    if record.fitting is None and pd.notna(mean.swap_follow):
        if mean.swap_follow < RELIES_FROM:
            return " On most texts it does not follow a wrong label put in the right one's place."
        return f" It follows a wrong label on {mean.swap_follow:.0%} of texts: it has learnt to copy the label."
    if _harmed(own):
        one_class = mean.top_class_share >= ONE_CLASS_FROM
        return f" In use it gives {mean.top_class_share:.0%} of the texts one and the same answer." * bool(one_class)
    readings = {
        "held": " So the score held in these runs"
        + ", but that may not last in longer training" * (variant.verdict == "leak"),
        "undertrained": " It is low either way, so these runs do not show the cost",
        "no baseline": " There is no run without the label to compare with" * (record.fitting is not None),
    }
    return f"{said}." if (said := readings.get(variant.outcome)) else ""


def _worst(placed: Sequence[Placed]) -> Placed:
    def badness(own: Placed) -> tuple[bool, float, float]:
        mean = own.variant.mean
        return not _harmed(own), float("inf") if pd.isna(mean.retained) else mean.retained, mean.macro_f1

    return min(placed, key=badness)


def _harmed(own: Placed) -> bool:
    return bool(HARMED & set(own.variant.rows.outcome))


def _scale(own: Placed) -> str:
    seeds = f", mean of {len(own.variant.runs)} repeats" * (len(own.variant.runs) > 1)
    return f"(macro-F1 out of 100{seeds}; guessing gets {_score(own.variant.rows.chance.mean())})"


def _score(value: float) -> str:
    return f"{100 * value:.1f}"
