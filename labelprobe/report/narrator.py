"""What a study found, in sentences that are computed from its results."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from labelprobe.encoding.verdict import Verdict
from labelprobe.probes.deeper import PROBES
from labelprobe.report.curves import score_with_interval
from labelprobe.report.panels import REPAIRED, Panel, Variant, counted, label_comes_last, list_inputs
from labelprobe.store.conditions import ADVICE, Conditions, evidence, opening, scores_in_words
from labelprobe.store.results import LEAST_DEVIATIONS, LEAST_MARGIN, RELIES_FROM
from labelprobe.store.run import Run
from perturbations.errors import and_list
from perturbations.templates import CHOICES

VERBS = {
    "held": "held",
    "degraded": "degraded",
    "collapsed": "collapsed",
    "undertrained": "stayed undertrained",
}
PLAIN_VERBS = {
    "held": "kept the score",
    "degraded": "lost some of it",
    "collapsed": "collapsed",
    "undertrained": "learnt too little to tell",
    "inconclusive": "cannot be judged",
    "without a baseline": "cannot be compared",
}
UNJUDGED = {"no baseline": "had no baseline", "inconclusive": "cannot be judged"}
HARMED = {"collapsed", "degraded"}

ONE_CLASS_FROM = 0.8
SCAN = "That covers how the input is built. For a label hidden in the texts themselves, scan the data."
LEANING_TONES = {"leans": "leak", "unclear": "", "inconclusive": "", "does not lean": "safe"}  # The worst comes first.
DOUBTS = ("The data leaks.", "The data may leak.")  # How the notices of running/markers.py begin.
COMMAND = "Command"
ALIKE = "Train on the input that the model gets in use"

__all__ = ["REPAIRED", "mechanism", "repair_table"]


def tally(panels: Sequence[Panel]) -> str:
    """How the runs came out, in the project's own terms. conclusions.py has the answer in everyday words."""
    if not panels:
        return "No run has finished."
    variants = [variant for panel in panels for variant in panel.perturbed]
    if len(panels) == 1:
        return f"{finding(panels[0])} {_agreement(variants)}".strip()
    if all(panel.first.record.fitting is None for panel in panels):
        return " ".join(map(finding, panels))
    if not variants:
        worst, *_, best = sorted(panels, key=lambda panel: panel.variants[0].mean.macro_f1)
        given = "no label put in the input" + " but the data's marker" * any(p.variants[0].keeps_marker for p in panels)
        ends = (f"{_span(panel.variants)} ({panel.title})" for panel in (worst, best))
        return f"Across {len(panels)} set-ups with {given}, macro-F1 runs from {' to '.join(ends)}."
    clauses = [
        outcome_counts(own, subject)
        for verdicts, subject in (
            (("leak",), "that leak"),
            (("suspect",), "that may leak"),
            (("safe", "mismatch"), "that do not leak"),
        )
        if (own := [variant for variant in variants if variant.verdict in verdicts])
    ]
    return f"Across {len(panels)} set-ups: {'; '.join(clauses)}. {_agreement(variants)}".strip()


def finding(panel: Panel) -> str:
    if panel.first.record.fitting is None:
        return " ".join(_examined(panel, variant) for variant in panel.variants)
    if panel.excl is None:
        scores = and_list(f"{variant.name} scores {_span([variant])}" for variant in panel.variants)
        return f"With {panel.title}, {scores} {panel.split} macro-F1; there is no excl run to compare with."
    start = f"With no label put in its input, {panel.title} scores {_span([panel.excl])} {panel.split} macro-F1"
    if panel.excl.keeps_marker:
        start = (
            f"With the data's marker in its input, {panel.title} scores {_span([panel.excl])} {panel.split} macro-F1"
        )
        start += _without_marker([panel.excl])
    elif panel.excl.outcome == "inconclusive" and not any(variant.keeps_marker for variant in panel.variants):
        chance = 100 * panel.excl.rows.chance.mean()
        return f"{start}, not clearly above chance ({chance:.1f}), so no cost shows. Train longer or on more data."
    groups: dict[str, list[Variant]] = {name: [] for name in VERBS}
    for variant in panel.perturbed:
        outcome = variant.outcome if variant.outcome in VERBS else UNJUDGED.get(variant.outcome, "varied by seed")
        groups.setdefault("read a part of the input" if panel.left_out(variant) else outcome, []).append(variant)
    clauses = [
        f"{layout_names(group)} {VERBS.get(outcome, outcome)} ({_span(group)}{_without_marker(group)})"
        for outcome, group in groups.items()
        if group
    ]
    return "; ".join([start, *clauses]) + "."


def outcome_counts(variants: Sequence[Variant], subject: str, plain: bool = False) -> str:
    outcomes, verbs = Counter(o for variant in variants for o in _outcomes(variant)), PLAIN_VERBS if plain else VERBS
    counts = and_list(f"{count} {verbs.get(name, name)}" for name, count in outcomes.most_common())
    runs = counted(outcomes.total(), "run")
    return f"of {runs} {subject if outcomes.total() > 1 else _singular(subject)}, {counts}"


def remarks(panel: Panel) -> dict[str, list[str]]:
    """What a reader must know before quoting the panel, each with the layouts that it is about."""
    notes: dict[str, list[str]] = {}

    def note(variants: Sequence[Variant], remark: str) -> None:
        if variants:
            notes[f"{layout_names(variants)}: {remark}"] = [variant.name for variant in variants]

    partial = [variant for variant in panel.perturbed if panel.left_out(variant)]
    note(
        partial,
        "reads only a part of excl's input, so a lower score is to be expected, whatever the outcome is called.",
    )
    judged = [variant for variant in panel.perturbed if not variant.keeps_marker and variant not in partial]
    note(
        [variant for variant in judged if variant.verdict == "leak" and "held" in _outcomes(variant)],
        "the verdict is leak, yet the score held. A shortcut can take longer than this to set in.",
    )
    note(
        [variant for variant in judged if variant.verdict in ("safe", "mismatch") and HARMED & set(_outcomes(variant))],
        "the verdict finds no leak, yet the score fell. Compare its inputs in training and in use.",
    )
    note(
        [variant for variant in panel.variants if variant.examined_on_marker],
        "here the label is the marker. macro-F1 is scored with it taken out, and the training layout has it.",
    )
    measured = [variant for variant in panel.variants if variant.conditions and not variant.examined_on_marker]
    note(
        measured,
        "a marker in the data counts as a label here: label attention and swap follow cover it. The scores with and "
        "without it are those of the first seed.",
    )
    note(
        [variant for variant in measured if variant.keeps_marker],
        "macro-F1 is scored with the marker in the input. retained and the outcome are without it.",
    )
    note(
        [variant for variant in panel.variants if variant.keeps_marker and variant not in measured],
        "the texts hold a marker, in training and when scored, so these scores may be too high.",
    )
    slow = [v for v in panel.perturbed if "undertrained" in _outcomes(v) and v not in partial]
    # A leaking run's validation score never rises, so its best checkpoint stays early however long it trains.
    early = any(v.verdict == "leak" and _scored_early(run) for v in slow for run in v.runs)
    mend = "The best checkpoint may have come before it, so try --checkpoint last." if early else "Train longer."
    note(slow, f"low in the training layout too, so this shows no shortcut. {mend}")
    for groups, remark in (
        (panel.shared_fits(), "show the model the same tokens, so they are one training, not independent results."),
        (panel.namesakes(), "are one layout with other wording, field contents or settings, so they are not pooled."),
    ):
        notes |= {f"{and_list(names)} {remark}": names for names in groups}
    return notes


def _singular(subject: str) -> str:
    return "that leaks" if subject == "that leak" else subject.replace("do not", "does not")


def _scored_early(run: Run) -> bool:
    fitting = run.record.fitting
    return run.spec.checkpoint == "best" and fitting is not None and fitting.best_step < fitting.steps


def _examined(panel: Panel, variant: Variant) -> str:
    """A model trained elsewhere has no excl run, so it is held against itself with the label shown."""
    if variant.conditions:
        return f"{panel.title} scores {scores_in_words(variant.conditions)} ({panel.split} macro-F1)."
    mean, chance = variant.mean, variant.rows.chance.mean()
    start = f"{panel.title} scores {_span([variant])} {panel.split} macro-F1 with no label put in its input"
    start += f" (chance is {100 * chance:.1f})"
    if variant.keeps_marker:
        return f"{start}, but its texts hold {variant.marker}."
    if variant.train_only and not variant.runs[0].spec.layout.shows_label:
        return f"{start}, and {100 * mean.training_layout_f1:.1f} with {and_list(variant.train_only)} in it."
    if variant.verdict != "leak":
        return f"{start}. Its training layout does not let the read position see the gold label."
    start += f" and {100 * mean.training_layout_f1:.1f} in its training layout, where the read position sees the label."
    if not mean.swap_follow >= RELIES_FROM:
        return f"{start} Most texts do not follow a wrong label put in its place."
    return f"{start} It follows a wrong label on {mean.swap_follow:.0%} of texts: it has learnt to copy the label."


def _agreement(variants: Sequence[Variant]) -> str:
    # Runs that share a fit are one piece of evidence.
    foretold = {
        row.fit: (variant.verdict == "leak") == (row.outcome in HARMED)
        for variant in variants
        for row in variant.rows.itertuples()
        if row.outcome in ("held", *HARMED) and not variant.keeps_marker and variant.verdict != "suspect"
    }
    if not foretold:
        return ""
    right, fits = sum(foretold.values()), counted(len(foretold), "fit")
    return f"The verdict, given before training, foretold {right} of {fits} with a clear outcome."


def _outcomes(variant: Variant) -> list[str]:
    return variant.rows.outcome.fillna("without a baseline").tolist()


def layout_names(variants: Sequence[Variant]) -> str:
    numbers = list(dict.fromkeys(variant.name.removeprefix("case-") for variant in variants))
    if all(variant.runs[0].spec.case is not None for variant in variants):
        return f"Case{'s' * (len(numbers) > 1)} {and_list(numbers)}"
    return and_list(dict.fromkeys(variant.name for variant in variants))


def _without_marker(variants: Sequence[Variant]) -> str:
    scores = sorted(100 * score for v in variants if pd.notna(score := v.mean.macro_f1_without_marker))
    span = " to ".join(dict.fromkeys(f"{score:.1f}" for score in scores[:1] + scores[-1:]))
    return f", and {span} without the marker" if scores else ""


def _span(variants: Sequence[Variant]) -> str:
    scores = [100 * variant.mean.macro_f1 for variant in variants]
    return " to ".join(dict.fromkeys(f"{score:.1f}" for score in (min(scores), max(scores))))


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


def mechanism(run: Run) -> list[str]:
    """A sentence for each probe that has been run and has something to say."""
    said = [text for probe in PROBES.values() if (text := probe.sentence(run))]
    return [text.replace("label", "marker") for text in said] if run.record.marking else said


def repair_table(panel: Panel, through: Run | None = None) -> pd.DataFrame:
    """Each repaired layout, before and after. With `through`, only that run's."""
    rows = []
    for before in panel.variants:
        spec = before.runs[0].spec
        if before.verdict != "leak" or (through and through.key not in {run.key for run in before.runs}):
            continue
        repairs = {
            "read at the label" if own.shows_label else "drop the label": variant
            for variant in panel.variants
            if (own := variant.runs[0].spec.layout).name == spec.layout.name + REPAIRED
            and (spec.read_at == "last" or not own.shows_label)
        }
        if repairs:
            change = "read at the label" if "read at the label" in repairs else "drop the label"
            rows += [
                {"layout": before.name, "change": change, "stage": stage, **_repair_row(variant)}
                for stage, variant in (("before", before), ("after", repairs[change]))
            ]
    return pd.DataFrame(rows)


def _repair_row(variant: Variant) -> dict[str, object]:
    return {"verdict": variant.verdict, **score_with_interval(variant), "outcome": variant.outcome}
