"""What a study found, in sentences computed from its results."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from labelprobe.analysis.leaning import scores_in_words
from labelprobe.analysis.naming import counted
from labelprobe.analysis.outcomes import RELIES_FROM
from labelprobe.analysis.panels import Panel, Variant
from labelprobe.store.run import Run
from perturbations.errors import and_list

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
