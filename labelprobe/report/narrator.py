"""What a study found, in sentences that are computed from its results: the answer, and remarks on each panel."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from labelprobe.encoding.verdict import Verdict
from labelprobe.judgement import HARMED, beats_chance, follows
from labelprobe.pages.rendering import percent
from labelprobe.probing import PROBES
from labelprobe.report.panels import Panel, Variant, counted, label_comes_last, list_inputs
from labelprobe.store.conditions import Conditions, evidence, leaning_advice, opening
from labelprobe.store.run import Run
from perturbations.errors import and_list, option
from perturbations.templates import CHOICES

OUTCOMES = {
    "held": "kept the score",
    "degraded": "lost some of it",
    "collapsed": "collapsed",
    "undertrained": "learnt too little to tell",
    "inconclusive": "cannot be judged",
    "no baseline": "cannot be compared",
}
# The verdicts that are counted together, and what is said of one run and of several.
LEAKING = (
    (("leak",), "leaks", "leak"),
    (("suspect",), "may leak", "may leak"),
    (("safe", "mismatch"), "does not leak", "do not leak"),
)
LEANING_TONES = {"leans": "leak", "unclear": "", "inconclusive": "", "does not lean": "safe"}  # The worst comes first.
ONE_CLASS_FROM = 0.8  # The share of texts with one prediction that is worth a sentence.
SCAN = "That covers how the input is built. For a label hidden in the texts themselves, scan the data."
ALIKE = "Train on the input that the model gets in use"
SCORED_WITH_IT = "These runs cannot tell, since the texts that they are scored on have it too."


class Result(NamedTuple):
    """One layout's runs, with the panel that they are judged in."""

    panel: Panel
    variant: Variant

    @property
    def verdict(self) -> Verdict:
        return self.variant.runs[0].record.verdict

    @property
    def is_harmed(self) -> bool:
        return not HARMED.isdisjoint(self.variant.outcomes)


class Conclusion(NamedTuple):
    """`tone` is the worst verdict, and `shown` the layout whose input explains it best.

    Without `advice`, all that is left to do is a scan. `command` carries out either, and is to be pasted whole.
    """

    tone: str
    happened: str
    cost: str = ""
    advice: str = ""
    shown: Result | None = None
    command: str = ""
    where: str = ""
    tally: str = ""

    @property
    def points(self) -> list[tuple[str, str]]:
        """What follows `happened`, each under its name."""
        advice = self.advice or (SCAN if self.shown else "")
        named = {"Where": self.where, "What it costs": self.cost, "All runs": self.tally, "What to do": advice}
        return [(name, text) for name, text in named.items() if text]

    def __str__(self) -> str:
        sentences = " ".join([self.happened, *(text for _, text in self.points)])
        return f"{sentences}\n{self.command}" if self.command else sentences


def conclude(panels: Sequence[Panel]) -> Conclusion:
    """Whether the label leaks is known from the tokens, so that is said however training went.

    Where it does not, what the scan of the data found stands in the way of an all-clear.
    """
    results = [Result(panel, variant) for panel in panels for variant in panel.variants]
    if not results:
        return Conclusion("", "No run has finished.")
    found = _from_runs(results)
    if found.tone == "leak":
        return found
    if suspects := [r for r in results if r.verdict.suspect and not r.variant.examined_on_marker]:
        return _suspected(max(suspects, key=lambda r: (r.variant.keeps_marker, r.verdict.leak_bits)), found)
    if doubts := [doubt for result in results if (doubt := result.variant.runs[0].record.data_doubt)]:
        happened, advice = f"{found.happened} The data itself may leak it.", _joined(found.advice, doubts[0])
        return found._replace(tone="suspect", happened=happened, advice=advice)
    return found


def suspicion(verdict: Verdict) -> str:
    """The headline for a verdict that has a suspect."""
    return (
        f'The label may leak through the field "{verdict.suspect_field}": {verdict.leak_bits:.2f} bits of it are '
        f"given by {verdict.suspect}."
    )


def remarks(panel: Panel) -> dict[str, list[str]]:
    """What a reader must know before quoting the panel, each with the layouts that it is about."""
    notes: dict[str, list[str]] = {}

    def note(variants: Sequence[Variant], remark: str) -> None:
        if variants:
            notes[f"{_layout_names(variants)}: {remark}"] = [variant.name for variant in variants]

    partial = [variant for variant in panel.perturbed if panel.left_out(variant)]
    note(
        partial,
        "reads only a part of excl's input, so a lower score is to be expected, whatever the outcome is called.",
    )
    judged = [variant for variant in panel.perturbed if not variant.keeps_marker and variant not in partial]
    note(
        [variant for variant in judged if variant.verdict == "leak" and "held" in variant.outcomes],
        "the verdict is leak, yet the score held. A shortcut can take longer than this to set in.",
    )
    note(
        [variant for variant in judged if variant.verdict in ("safe", "mismatch") and HARMED & set(variant.outcomes)],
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
    slow = [variant for variant in panel.perturbed if "undertrained" in variant.outcomes and variant not in partial]
    advice = "Train longer."
    # A leaking run's validation score never rises, so its best checkpoint stays early however long it trains.
    if any(variant.verdict == "leak" and _scored_early(run) for variant in slow for run in variant.runs):
        advice = f"The best checkpoint may have come before it, so try {option('checkpoint', 'last')}."
    note(slow, f"low in the training layout too, so this shows no shortcut. {advice}")
    for groups, remark in (
        (panel.shared_fits(), "show the model the same tokens, so they are one training, not independent results."),
        (panel.namesakes(), "are one layout with other wording, field contents or settings, so they are not pooled."),
    ):
        notes |= {f"{and_list(names)} {remark}": names for names in groups}
    return notes


def mechanism(run: Run) -> list[str]:
    """A sentence for each probe that has been run and has something to say."""
    return [sentence for probe in PROBES.values() if (sentence := probe.sentence(run))]


def _from_runs(results: Sequence[Result]) -> Conclusion:
    """The first of these that applies: a model that leans, a marker, a leak, a mismatch, a partial input, none."""
    examined = [(r, scores) for r in results if r.variant.examined_on_marker and (scores := r.variant.conditions)]
    if len(examined) == len(results) or any(scores.leaning == "leans" for _, scores in examined):
        return _leaning(*min(examined, key=lambda pair: (list(LEANING_TONES).index(pair[1].leaning), pair[1].worst)))
    results = [result for result in results if not result.variant.examined_on_marker]
    tried = [result for result in results if result.variant is not result.panel.excl]
    partial = [result for result in tried if result.panel.left_out(result.variant)]
    if marked := [result for result in results if result.variant.keeps_marker and result.variant.marker]:
        found = _marked(marked, tried)
    elif leaking := [result for result in tried if result.variant.verdict == "leak"]:
        found = _leaking(leaking, tried)
    elif odd := [r for r in tried if r not in partial and (r.is_harmed or r.variant.verdict == "mismatch")]:
        found = _mismatched(odd)
    elif partial:
        found = _partial(max(partial, key=lambda result: result.variant.mean.macro_f1))
    else:
        found = _safe(tried) if tried else _baselines_alone(results)
    return found._replace(tally=_tally([result.variant for result in tried]))


def _leaning(result: Result, found: Conditions) -> Conclusion:
    happened = opening(found, result.panel.plain_title, result.variant.runs[0].spec.layout.marker)
    return Conclusion(LEANING_TONES[found.leaning], happened, evidence(found), leaning_advice(found), result)


def _marked(marked: Sequence[Result], tried: Sequence[Result]) -> Conclusion:
    """A layout that leaks too would hide what the marker alone does, so it is the last to be quoted."""
    first = min(marked, key=lambda result: result.verdict.route is not None)
    verdict, record = first.verdict, first.variant.runs[0].record
    happened = f"The label leaks through the data itself: it is given away by {verdict.marker}."
    cost = _marker_cost(first)
    if leaking := [result for result in tried if result.verdict.route]:
        cost += f" Besides that, the model can see the label itself in {_inputs(leaking, tried)}."
    if verdict.marker_field in set(record.spec.layout.columns) - {CHOICES, *record.data.text_columns}:
        advice = f"Take {verdict.marker_field} out of the template. Scan the data to see the rows."
        return Conclusion("leak", happened, cost, advice, first, _scan_command(first))
    advice = "Scan the data to see the rows and get a mended copy, and train on that."
    return Conclusion("leak", happened, cost, advice, first, _scan_command(first, mend=True))


def _leaking(leaking: Sequence[Result], tried: Sequence[Result]) -> Conclusion:
    worst, several = _worst(leaking), len(leaking) > 1
    place, where = worst.variant.plain_name, ""
    if several:
        place = f"{'each' if len(leaking) == len(tried) else len(leaking)} of the {len(tried)} training inputs tried"
        where = f"In {_inputs(leaking, tried)}."
    happened = f"The label leaks in {place}: in training, the model can see the answer that it is asked to give."
    if worst.variant.marker:
        happened += f" It is given away by {worst.variant.marker}."
    cost = _joined(_scores(worst, several), _reading(worst))
    return Conclusion("leak", happened, cost, _leak_advice(worst.variant, leaking), worst, where=where)


def _leak_advice(worst: Variant, leaking: Sequence[Result]) -> str:
    taken = worst.train_only if worst.marker and worst.train_only else ("the label", *worst.train_only)
    advice = f"{ALIKE}: take {and_list(taken)} out of it"
    if movable := [result.variant for result in leaking if _can_read_earlier(result.variant)]:
        names = and_list(dict.fromkeys(variant.plain_name for variant in movable))
        some = f". With a decoder and {names}, you can instead" if len(movable) < len(leaking) else ", or"
        advice += f"{some} have the model answer before the label ({option('read_at', 'label')})"
    if worst.outcome == "inconclusive":
        advice += ". To measure the cost, train longer or on more data"
    return f"{advice}."


def _mismatched(odd: Sequence[Result]) -> Conclusion:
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
    return Conclusion("mismatch", happened, _joined(_scores(worst), _reading(worst)), f"{ALIKE}.", worst)


def _partial(result: Result) -> Conclusion:
    """A score above guessing without a field that the task needs means that the other fields give hints."""
    rows, missing = result.variant.rows, and_list(result.panel.left_out(result.variant))
    start = f"Without {missing}, {result.panel.plain_title}"
    cost = f"With {result.variant.plain_name}, {_scores(result, baseline='on the whole input')}"
    if not beats_chance(rows.macro_f1.mean(), rows.chance.mean(), rows.chance_sd.mean()):
        happened = f"{start} does not clearly beat guessing. No layout leaks the label."
        return Conclusion("", happened, cost, shown=result, command=_scan_command(result))
    happened = f"{start} still beats guessing: the rest of the input gives some of the answer away."
    advice = f"If the task should need {missing}, do not trust the score on the whole input alone: test on rows "
    advice += f"whose other fields give no hint ({option('also_eval')}), and scan the data for what gives it."
    return Conclusion("suspect", happened, cost, advice, result, _scan_command(result))


def _safe(tried: Sequence[Result]) -> Conclusion:
    worst = _worst(tried)
    place = worst.variant.plain_name if len(tried) == 1 else f"any of the {len(tried)} training inputs tried"
    happened = f"The label does not leak in {place}: the model cannot see the right one when it answers."
    cost = f"Nothing that these runs show. {_scores(worst, len(tried) > 1)}"
    return Conclusion("safe", happened, cost, shown=worst, command=_scan_command(worst))


def _baselines_alone(results: Sequence[Result]) -> Conclusion:
    best, *rest = sorted(results, key=lambda result: -result.variant.mean.macro_f1)
    scores = f"{best.panel.plain_title} scores {percent(best.variant.mean.macro_f1)} {_scale(best)}"
    if rest:
        panel, worst = rest[-1]
        scores = f"The best, {scores}; the worst, {panel.plain_title} {percent(worst.mean.macro_f1)}"
    happened = f"No run has the label put in its input. {scores}."
    return Conclusion("safe", happened, shown=best, command=_scan_command(best))


def _suspected(result: Result, of_layouts: Conclusion) -> Conclusion:
    """`of_layouts` is what would be said if the data had no suspect."""
    happened, command = suspicion(result.verdict), _scan_command(result)
    advice = "Scan the data to see the rows, and judge whether that is part of the task."
    if result.variant.keeps_marker:
        advice = (
            "If the field was written with the answer in hand, take it out of the template. If it is part of the "
            f"task, give it with {option('text_column')}. Scan the data to see the rows."
        )
        cost = _marker_cost(result)
    elif of_layouts.tone == "safe":
        cost = f"{SCORED_WITH_IT} {_scores(result)}"
    else:
        return of_layouts._replace(
            tone="suspect",
            happened=f"{happened} {of_layouts.happened}",
            advice=of_layouts.advice or advice,
            command=of_layouts.command or command,
        )
    return Conclusion("suspect", happened, cost, advice, result, command, tally=of_layouts.tally)


def _tally(tried: Sequence[Variant]) -> str:
    """How the runs of several layouts came out, by verdict, where any could be held against a baseline."""
    if len(tried) < 2 or not any(variant.rows.retained.notna().any() for variant in tried):
        return ""
    sentences = []
    for verdicts, of_one, of_several in LEAKING:
        if outcomes := Counter(name for variant in tried if variant.verdict in verdicts for name in variant.outcomes):
            counts = and_list(f"{count} {OUTCOMES[name]}" for name, count in outcomes.most_common())
            runs = outcomes.total()
            sentences.append(f"Of {counted(runs, 'run')} that {of_one if runs == 1 else of_several}, {counts}.")
    # Runs that share a fit are one piece of evidence.
    foretold = {
        row.fit: (variant.verdict == "leak") == (row.outcome in HARMED)
        for variant in tried
        for row in variant.rows.itertuples()
        if row.outcome in ("held", *HARMED) and not variant.keeps_marker and variant.verdict != "suspect"
    }
    if foretold:
        right, fits = sum(foretold.values()), counted(len(foretold), "fit")
        sentences.append(f"The verdict, given before training, foretold {right} of {fits} with a clear outcome.")
    return " ".join(sentences)


def _scores(result: Result, one_of_many: bool = False, baseline: str = "with no label") -> str:
    """`baseline` says how the `excl` run was trained."""
    panel, variant = result
    mean, model = variant.mean, panel.plain_title
    if variant.outcome == "inconclusive":
        clean = f"scores {percent(panel.excl.mean.macro_f1)} {_scale(result)}, which is" if panel.excl else "is"
        return f"These runs are too weak to measure it: even trained {baseline}, {model} {clean} too near guessing."
    scores = f"{percent(mean.macro_f1)} in use {_scale(result)}"
    if percent(mean.training_layout_f1) != percent(mean.macro_f1):
        scores = f"{percent(mean.training_layout_f1)} on inputs like those it trained on, and {scores}"
    means = {split: variant.mean_score(split) for split in panel.further_splits}
    if further := [f"{percent(score)} on {split}" for split, score in means.items() if pd.notna(score)]:
        scores += f", and {and_list(further)}"
    return _joined(
        f"The worst is {variant.plain_name}:" if one_of_many else "",
        f"{model} scores {scores}.",
        f"Trained {baseline}, it scores {percent(panel.excl.mean.macro_f1)}." if panel.excl else "",
    )


def _reading(result: Result) -> str:
    """What the scores mean. A model that was trained elsewhere has no baseline, so a swap has to tell."""
    variant = result.variant
    mean, trained_here = variant.mean, variant.runs[0].record.fitting is not None
    if not trained_here and pd.notna(mean.swap_follow):
        if follows(mean.swap_follow):
            return (
                f"It follows a wrong label on {mean.swap_follow:.0%} of texts: there it has learnt to copy the label."
            )
        return f"It follows a wrong label on only {mean.swap_follow:.0%} of texts."
    if result.is_harmed and mean.top_class_share >= ONE_CLASS_FROM:
        return f"In use it gives {mean.top_class_share:.0%} of the texts one and the same answer."
    if variant.outcome == "held":
        caveat = ", but that may not last in longer training" if variant.verdict == "leak" else ""
        return f"So the score held in these runs{caveat}."
    if variant.outcome == "undertrained":
        return "It is low either way, so these runs do not show the cost."
    if variant.outcome == "no baseline" and trained_here:
        return "There is no run without the label to compare with."
    return ""


def _marker_cost(result: Result) -> str:
    mean, marker = result.variant.mean, result.variant.measured_marker
    given = "it" if marker in ("", result.verdict.marker, result.verdict.suspect) else marker
    scores = f"With {given}, {result.panel.plain_title} scores {percent(mean.macro_f1)} {_scale(result)}"
    if pd.isna(mean.macro_f1_without_marker):
        return f"{SCORED_WITH_IT} {scores}, and may score far less without it."
    cost = f"{scores}, and without it {percent(mean.macro_f1_without_marker)}."
    if pd.notna(mean.swap_follow):
        cost += f" Given another class's, it follows that on {mean.swap_follow:.0%} of texts."
    if (excl := result.panel.excl) and not excl.keeps_marker:
        cost += f" Trained without it, it scores {percent(excl.mean.macro_f1)}."
    return cost


def _scan_command(result: Result, mend: bool = False) -> str:
    """The scan of the columns that the run read. Nothing if its data was not read from a source that can be named."""
    record = result.variant.runs[0].record
    words, texts = list(record.data.arguments), record.data.text_columns
    if not words:
        return ""
    if added := [name for name in record.spec.layout.columns if name not in (CHOICES, *texts)]:
        for name in added if "--text-column" in words else (*texts, *added):
            words += ["--text-column", name]
    if mend:
        words += ["--mend", f"mended-{Path(words[0]).name}"]
    return shlex.join(["labelprobe", "scan", *words])


def _worst(results: Sequence[Result]) -> Result:
    def badness(result: Result) -> tuple[bool, float, float]:
        mean = result.variant.mean
        return not result.is_harmed, float("inf") if pd.isna(mean.retained) else mean.retained, mean.macro_f1

    return min(results, key=badness)


def _can_read_earlier(variant: Variant) -> bool:
    """With several labels a text, each slot would still see the earlier ones."""
    spec, several = variant.runs[0].spec, variant.runs[0].record.data.multi_label
    return spec.read_at == "last" and label_comes_last(spec.layout) and not variant.marker and not several


def _scored_early(run: Run) -> bool:
    fitting = run.record.fitting
    return run.spec.checkpoint == "best" and fitting is not None and fitting.best_step < fitting.steps


def _inputs(chosen: Sequence[Result], tried: Sequence[Result]) -> str:
    return list_inputs(*([result.variant.plain_name for result in some] for some in (chosen, tried)))


def _layout_names(variants: Sequence[Variant]) -> str:
    names = list(dict.fromkeys(variant.name for variant in variants))
    if any(variant.runs[0].spec.case is None for variant in variants):
        return and_list(names)
    return f"{'Cases' if len(names) > 1 else 'Case'} {and_list(name.removeprefix('case-') for name in names)}"


def _scale(result: Result) -> str:
    seeds = len(result.variant.runs)
    repeats = f", mean of {seeds} repeats" if seeds > 1 else ""
    return f"(macro-F1 out of 100{repeats}; guessing gets {percent(result.variant.rows.chance.mean())})"


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
