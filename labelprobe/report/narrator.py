"""What a study found, in sentences that are computed from its results: the answer, and remarks on each panel."""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from labelprobe.encoding.verdict import Verdict
from labelprobe.judgement import HARMED, beats_chance, follows, holds
from labelprobe.pages.rendering import percent
from labelprobe.report.curves import sweep_curves, sweep_setting
from labelprobe.report.panels import Panel, Variant, counted, describe_shots, label_comes_last, list_inputs
from labelprobe.store.conditions import Conditions, evidence, leaning_advice, mend_advice, opening
from labelprobe.store.run import Run
from perturbations.errors import and_list, option
from perturbations.sweeps import SWEEPS
from perturbations.templates import CHOICES, content_fields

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
    (("reply",), "reasons before the label", "reason before the label"),
)
LEANING_TONES = {"leans": "leak", "unclear": "", "inconclusive": "", "does not lean": "safe"}  # The worst comes first.
ONE_CLASS_FROM = 0.8  # The share of texts with one prediction that is worth a sentence.
UNPARSED_FROM = 0.1  # The share of replies with no label that explains a score.
MOST_CURVES = 3  # That are spelt out.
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
    `also` has further findings, each under its name.
    """

    tone: str
    happened: str
    cost: str = ""
    advice: str = ""
    shown: Result | None = None
    command: str = ""
    where: str = ""
    tally: str = ""
    also: tuple[tuple[str, str], ...] = ()
    about_reply: bool = False

    @property
    def points(self) -> list[tuple[str, str]]:
        """What follows `happened`, each under its name."""
        advice = self.advice or (SCAN if self.shown else "")
        named = {"Where": self.where, "What it costs": self.cost, **dict(self.also)}
        named |= {"All runs": self.tally, "What to do": advice}
        return [(name, text) for name, text in named.items() if text]

    def __str__(self) -> str:
        sentences = " ".join([self.happened, *(text for _, text in self.points)])
        return f"{sentences}\n{self.command}" if self.command else sentences


def conclude(panels: Sequence[Panel]) -> Conclusion:
    """The answer is about the trained runs, if there are any."""
    results = [Result(panel, variant) for panel in panels for variant in panel.variants]
    if not results:
        return Conclusion("", "No run has finished.")
    trained = [result for result in results if not result.variant.is_frozen]
    found = _with_doubts(_from_runs(trained) if trained else _untrained(results), trained or results)
    replies = [result for result in trained if result.variant.spec.layout.reply]
    replies = [result for result in replies if not (found.about_reply and result == found.shown)]
    beside = found.shown.panel.frozen if found.shown else ()
    also = {
        "Other replies" if found.about_reply else "Replies": _other_replies(replies, found.about_reply),
        "Sweep": _sweeps(panels),
        "Without training": f"The pretrained model scores {_frozen_scores(beside)}." if beside else "",
    }
    return found._replace(also=(*found.also, *also.items()))


def _with_doubts(found: Conclusion, results: Sequence[Result]) -> Conclusion:
    """Whether the label leaks is known from the tokens, so that is said however training went.

    Where it does not, what the scan of the data found stands in the way of an all-clear.
    """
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

    def seeds(variants: Sequence[Variant], outcomes: Collection[str]) -> str:
        return "" if all(name in outcomes for v in variants for name in v.outcomes) else " at some seeds"

    partial = [variant for variant in panel.perturbed if panel.left_out(variant)]
    note(
        partial,
        "reads only a part of excl's input, so a lower score is to be expected, whatever the outcome is called.",
    )
    note(
        [variant for variant in panel.variants if variant.reasons_first and not variant.measured_marker],
        "macro-F1 is by generation. The training layout has the gold reasoning, and label attention and swap follow "
        "are that reasoning's.",
    )
    note(
        [variant for variant in panel.variants if variant.mean.unparsed_share >= UNPARSED_FROM],
        "many replies name no label, and count as wrong. Read some of them before quoting the score or the outcome.",
    )
    note(
        [variant for variant in panel.variants if variant.is_frozen and variant.spec.layout.shows_label],
        "nothing was trained. The training layout is the pretrained model's score with the row's own label in sight.",
    )
    judged = [v for v in panel.perturbed if not (v.keeps_marker or v.spec.layout.reply or v in partial)]
    held = [variant for variant in judged if variant.verdict == "leak" and "held" in variant.outcomes]
    always, in_some_rows = ([v for v in held if (v.spec.layout.coverage == 1) == shown] for shown in (True, False))
    note(
        always,
        f"the verdict is leak, yet the score held{seeds(always, ['held'])}. A shortcut can take longer than this to "
        "set in.",
    )
    note(
        in_some_rows,
        f"the verdict is leak, yet the score held{seeds(in_some_rows, ['held'])}: the rows that show no label train "
        "the model as excl's do.",
    )
    note(
        [v for v in judged if v.spec.head == "answer" and v.verdict == "safe" and label_comes_last(v.spec.layout)],
        "the model writes the class's name where the label stands, so it never sees that label or what follows it.",
    )
    fell = [v for v in judged if v.verdict in ("safe", "mismatch") and HARMED & set(v.outcomes)]
    note(
        fell,
        f"the verdict finds no leak, yet the score fell{seeds(fell, HARMED)}. Compare its inputs in training and in "
        "use.",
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
    note(slow, f"low in the training layout too{seeds(slow, ['undertrained'])}, so this shows no shortcut. {advice}")
    for groups, remark in (
        (panel.shared_fits(), "show the model the same tokens, so they are one training, not independent results."),
        (panel.namesakes(), "are one layout with other wording, field contents or settings, so they are not pooled."),
    ):
        notes |= {f"{and_list(names)} {remark}": names for names in groups}
    return notes


def mechanism(run: Run) -> list[str]:
    """A sentence for each probe that has been run and has something to say."""
    from labelprobe.probing import PROBES  # It loads Matplotlib, which the other sentences do without.

    return [sentence for probe in PROBES.values() if (sentence := probe.sentence(run))]


def _from_runs(results: Sequence[Result]) -> Conclusion:
    """The first of these that applies: a model that leans, a marker, a leak, a mismatch, a reply, a partial input."""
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
    elif odd := [r for r in tried if r not in partial and (_falls_unexplained(r) or r.variant.verdict == "mismatch")]:
        found = _mismatched(odd)
    elif replies := [result for result in tried if result.variant.spec.layout.reply]:
        found = _replying(_most_flattered(replies))
    elif partial:
        found = _partial(max(partial, key=lambda result: result.variant.mean.macro_f1))
    else:
        found = _safe(tried) if tried else _baselines_alone(results)
    return found._replace(tally=_tally(tried))


def _falls_unexplained(result: Result) -> bool:
    return result.is_harmed and not result.variant.spec.layout.reply


def _leaning(result: Result, found: Conditions) -> Conclusion:
    happened = opening(found, result.panel.plain_title, result.variant.runs[0].spec.layout.marker)
    spec, advice = result.variant.spec, leaning_advice(found)
    if found.leaning == "leans" and (spec.layout.reply or spec.label_in or spec.virtual_tokens):
        advice = f"A repair does not take this kind of model, so {mend_advice()}."
    return Conclusion(LEANING_TONES[found.leaning], happened, evidence(found), advice, result)


def _marked(marked: Sequence[Result], tried: Sequence[Result]) -> Conclusion:
    """A layout that leaks too would hide what the marker alone does, so it is the last to be quoted."""
    first = min(marked, key=lambda result: result.verdict.route in ("self", "attention"))
    verdict, record = first.verdict, first.variant.runs[0].record
    happened = f"The label leaks through the data itself: it is given away by {verdict.marker}."
    cost = _marker_cost(first)
    if leaking := [result for result in tried if result.verdict.route in ("self", "attention")]:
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


def _replying(result: Result) -> Conclusion:
    panel, variant = result
    mean, chance = variant.mean, variant.rows.chance.mean()
    trained_here = variant.runs[0].record.fitting is not None
    start = f"With {variant.plain_name}," if trained_here else f"In the replies of {panel.plain_title},"
    if variant.reasons_first:
        happened = f"{start} the label is read from reasoning that the model writes first. That is no leak, but only "
        happened += "generation can score it."
        advice = "Report the score by generation, and choose checkpoints by it. A score or a loss with the gold "
        advice += "reasoning does not show how often the model is right."
        if not trained_here:
            advice += " The model needs no repair: in use it has only its own reasoning."
    else:
        happened, advice = f"{start} the label comes before any reasoning, so the reply cannot give it away.", ""
    if mean.unparsed_share >= UNPARSED_FROM:
        more = (
            f"let it write more ({option('max_new_tokens')}) or train longer" if trained_here else "check the template"
        )
        advice = _joined(advice, f"Read the replies that name no label, and {more}.")
    elif not beats_chance(mean.macro_f1, chance, variant.rows.chance_sd.mean()):
        advice = _joined(advice, "By itself, this model has not learnt the task: it does not clearly beat guessing.")
    cost = _reply_scores(result)
    if panel.excl:
        cost += f" Trained with no reply, it scores {percent(panel.excl.mean.macro_f1)}."
    reference = mean.macro_f1 if pd.isna(mean.training_layout_f1) else mean.training_layout_f1
    is_sound = holds(mean.macro_f1, reference, chance) and not result.is_harmed
    tone = "safe" if is_sound else "mismatch"
    return Conclusion(tone, happened, cost, advice, result, "" if advice else _scan_command(result), about_reply=True)


def _most_flattered(replies: Sequence[Result]) -> Result:
    return max(replies, key=lambda r: (r.variant.reasons_first, r.variant.flattered_by.fillna(0).mean()))


def _reply_scores(result: Result) -> str:
    variant, mean = result.variant, result.variant.mean
    generated, scale = percent(mean.macro_f1), _scale(result)
    if variant.spec.layout.marker and variant.conditions:
        generated = f"{percent(variant.conditions['present'])} with the marker and {generated} without it"
    elif pd.notna(mean.macro_f1_without_marker):
        generated += f" with the marker and {percent(mean.macro_f1_without_marker)} without it"
    sentences = [f"Writing its own reply, {result.panel.plain_title} scores {generated} {scale}."]
    if pd.isna(mean.training_layout_f1):
        sentences.append(f"The {result.panel.split} rows lack gold replies, so there is no score with those.")
    elif variant.reasons_first:
        has_marker = variant.spec.layout.marker or pd.notna(mean.macro_f1_without_marker)
        given = and_list(["the gold reasoning", *(["the marker"] if has_marker else []), *variant.train_only])
        gold = f"Given {given}, it scores {percent(mean.training_layout_f1)}"
        gain = round(mean.training_layout_f1, 3) - round(mean.training_layout_f1 - variant.flattered_by.mean(), 3)
        if gain > 0:
            gold += f"{': the reasoning' if has_marker else ', which'} flatters it by {percent(gain)} points"
        elif pd.notna(gain):
            gold += ", which is no more"
        sentences.append(f"{gold}.")
        if pd.notna(mean.swap_follow) and not variant.measured_marker:
            sentences.append(f"Given another class's, it answers with that class on {mean.swap_follow:.0%} of texts.")
        if (cut := variant.runs[0].probe_table("commitment")) is not None:
            right = cut.query("measure == 'accuracy' and reasoning == 'gold' and kept == 0").value
            sentences.append(f"With no reasoning at all, it gets {right.mean():.0%} of {len(right)} texts right.")
        if pd.notna(mean.label_loss_share):
            sentences.append(f"The label has {mean.label_loss_share:.1%} of the loss on gold replies.")
    if mean.unparsed_share > 0:
        sentences.append(_unparsed(variant))
    return " ".join(sentences)


def _unparsed(variant: Variant) -> str:
    return f"Of its replies, {variant.mean.unparsed_share:.1%} name no label and count as wrong."


def _other_replies(replies: Sequence[Result], in_brief: bool) -> str:
    """Unless `in_brief`, the one that is flattered most is told in full."""
    if not replies:
        return ""
    if not in_brief:
        first = _most_flattered(replies)
        return f"{_replying(first).happened} {_reply_scores(first)}"
    several = len({result.panel for result in replies}) > 1
    scores = [
        f"{percent(variant.mean.macro_f1)} with {variant.plain_name}{f' of {panel.plain_title}' if several else ''}"
        for panel, variant in replies
    ]
    return f"By generation, the score is {list_inputs(scores, scores)}."


def _untrained(results: Sequence[Result]) -> Conclusion:
    """About the panel that scores best."""
    best = max(results, key=lambda result: (result.variant.spec.is_baseline, result.variant.mean.macro_f1))
    plain = [variant for variant in best.panel.variants if variant.spec.is_baseline] or [best.variant]
    happened = f"Nothing was trained. {best.panel.plain_title} scores {_frozen_scores(plain)} {_scale(best)}."
    shown = ""
    if labelled := [v for v in best.panel.variants if v.spec.layout.shows_class and not v.spec.layout.reply]:
        most = max(labelled, key=lambda variant: variant.mean.training_layout_f1)
        shown = f"With the row's own label in its input, it scores up to {percent(most.mean.training_layout_f1)}"
        swapped = f", and there follows a wrong one on {most.mean.swap_follow:.0%} of texts"
        shown += f" ({most.name}){swapped if pd.notna(most.mean.swap_follow) else ''}."
    advice = "To set trained runs beside these, run the same model and data into this folder with another method."
    return Conclusion("", happened, "", advice, best, also=(("With the label shown", shown),))


def _frozen_scores(variants: Sequence[Variant]) -> str:
    shots = [describe_shots(variant.spec) for variant in variants]
    named = (
        f"{words} ({v.name})" if shots.count(words) > 1 else words for words, v in zip(shots, variants, strict=True)
    )
    return and_list(f"{percent(v.mean.macro_f1)} with {words}" for v, words in zip(variants, named, strict=True))


def _sweeps(panels: Sequence[Panel]) -> str:
    curves = [(panel, sweep, *curve) for panel in panels for sweep in SWEEPS for curve in sweep_curves(panel, sweep)]
    sentences = []
    for panel, sweep, name, variants in curves[:MOST_CURVES]:
        scores = and_list(f"{percent(v.mean.macro_f1)} at {sweep_setting(v, sweep):g}" for v in variants)
        sentences.append(f"By {sweep}, {name}{f' of {panel.plain_title}' if len(panels) > 1 else ''} scores {scores}.")
    if len(curves) > MOST_CURVES:
        sentences.append(f"The report has {counted(len(curves) - MOST_CURVES, 'more curve')}.")
    return " ".join(sentences)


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
    advice = "Scan the data to see the rows, and judge whether what the field gives away is part of the task."
    if result.variant.keeps_marker:
        advice = (
            "If the field was written with the answer in hand, take it out of the template. If it is part of the "
            f"task, give it with {option('text_column')}. Scan the data to see the rows."
        )
        cost = _marker_cost(result)
    elif of_layouts.tone == "safe" and not of_layouts.about_reply:
        cost = f"{SCORED_WITH_IT} {_scores(result)}"
    else:
        return of_layouts._replace(
            tone="suspect",
            happened=f"{happened} {of_layouts.happened}",
            advice=of_layouts.advice
            if of_layouts.advice and of_layouts.command
            else _joined(of_layouts.advice, advice),
            command=of_layouts.command or command,
        )
    return Conclusion("suspect", happened, cost, advice, result, command, tally=of_layouts.tally)


def _tally(tried: Sequence[Result]) -> str:
    """How the runs of several layouts came out, by verdict, where any could be held against a baseline."""
    variants = [result.variant for result in tried]
    if len(variants) < 2 or not any(variant.rows.retained.notna().any() for variant in variants):
        return ""
    sentences = []
    for verdicts, of_one, of_several in LEAKING:
        alike = [v for v in variants if ("reply" if v.reasons_first and v.verdict != "leak" else v.verdict) in verdicts]
        if outcomes := Counter(name for variant in alike for name in variant.outcomes):
            counts = and_list(f"{count} {OUTCOMES[name]}" for name, count in outcomes.most_common())
            runs = outcomes.total()
            sentences.append(f"Of {counted(runs, 'run')} that {of_one if runs == 1 else of_several}, {counts}.")
    if foretold := _foretold(tried):
        right, fits = sum(foretold), counted(len(foretold), "fit")
        stacks = {s: _foretold([r for r in tried if r.variant.spec.label_in == s]) for s in ("source", "target")}
        each = [f"{sum(some)} of {len(some)} with the label in the {stack}" for stack, some in stacks.items() if some]
        apart = f": {and_list(each)}" if len(each) > 1 else ""
        sentences.append(
            "The verdict, given before training, expects a loss from a leak and from nothing else. It foretold "
            f"{right} of {fits} with a clear outcome{apart}."
        )
    if same := sum(fit in _baseline_fits(panel) for panel, variant in tried for fit in variant.rows.fit):
        sentences.append(f"In {counted(same, 'run')} the training is excl's own, and so no test of the verdict.")
    return " ".join(sentences)


def _foretold(tried: Sequence[Result]) -> list[bool]:
    """For each fit, since runs that share one are one piece of evidence. What reasoning costs, no verdict foretells.

    The baseline's own fit holds by definition.
    """
    by_fit = {
        row.fit: (variant.verdict == "leak") == (row.outcome in HARMED)
        for panel, variant in tried
        if not (variant.keeps_marker or variant.reasons_first or variant.verdict == "suspect")
        for row in variant.rows.itertuples()
        if row.outcome in ("held", *HARMED) and row.fit not in _baseline_fits(panel)
    }
    return list(by_fit.values())


def _baseline_fits(panel: Panel) -> set[str]:
    return set(panel.excl.rows.fit) if panel.excl else set()


def _scores(result: Result, one_of_many: bool = False, baseline: str = "with no label") -> str:
    """`baseline` says how the `excl` run was trained."""
    panel, variant = result
    mean, model = variant.mean, panel.plain_title
    if variant.outcome == "inconclusive":
        clean = f"scores {percent(panel.excl.mean.macro_f1)} {_scale(result)}, which is" if panel.excl else "is"
        return f"These runs are too weak to measure it: even trained {baseline}, {model} {clean} too near guessing."
    scores = f"{percent(mean.macro_f1)} in use {_scale(result)}"
    if pd.notna(mean.training_layout_f1) and percent(mean.training_layout_f1) != percent(mean.macro_f1):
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
    if mean.unparsed_share >= UNPARSED_FROM:
        return _unparsed(variant)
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
    asked = content_fields(f"{record.spec.layout.train} {record.spec.layout.eval}")  # A reply is meant to tell.
    if added := [name for name in dict.fromkeys(asked) if name not in ("text", CHOICES, *texts)]:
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
    """With several labels a text, each slot would still see the earlier ones. A source is seen from everywhere."""
    spec, several = variant.spec, variant.runs[0].record.data.multi_label
    stays_in_sight = several or variant.marker or spec.label_in == "source"
    return spec.read_at == "last" and label_comes_last(spec.layout) and not stays_in_sight


def _scored_early(run: Run) -> bool:
    fitting = run.record.fitting
    return run.spec.checkpoint == "best" and fitting is not None and fitting.best_step < fitting.steps


def _inputs(chosen: Sequence[Result], tried: Sequence[Result]) -> str:
    return list_inputs(*([result.variant.plain_name for result in some] for some in (chosen, tried)))


def _layout_names(variants: Sequence[Variant]) -> str:
    names = list(dict.fromkeys(variant.name for variant in variants))
    if any(variant.spec.case is None or variant.is_frozen for variant in variants):
        return and_list(names)
    return f"{'Cases' if len(names) > 1 else 'Case'} {and_list(name.removeprefix('case-') for name in names)}"


def _scale(result: Result) -> str:
    seeds = len(result.variant.runs)
    repeats = f", mean of {seeds} repeats" if seeds > 1 else ""
    return f"(macro-F1 out of 100{repeats}; guessing gets {percent(result.variant.rows.chance.mean())})"


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
