"""Whether the heads that copy a label are the pretrained model's induction heads (Olsson et al., 2022).

Each set of heads is ablated in two tasks: copying the label in the trained model, and learning from demonstrations in
the pretrained one.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from labelprobe.encoding.compiling import Compiler
from labelprobe.notices import Notice, log
from labelprobe.plots.mechanism import plot_induction
from labelprobe.probing import ablation
from labelprobe.probing.ablation import HeadSets, ablated, carrying_heads, halves, head_names, head_places
from labelprobe.probing.probe import MOST, HeadPlace, Probe, Unavailable, label_noun, means
from labelprobe.store.run import Run
from perturbations import InputError, Layout, baseline
from perturbations.errors import and_list

if TYPE_CHECKING:
    from labelprobe.models.backbone import Backbone
    from labelprobe.models.classifier import Classifier
    from labelprobe.probing.bench import Bench
    from labelprobe.probing.contrast import Contrast

SEQUENCES, PERIOD = 8, 24  # Of random tokens, each given twice.
USUAL_HEADS = 8  # In each set, where ablation names no few.
DRAWS = 5  # Of random heads.
USUAL_SHOTS = 16  # Two a class up to this many, and at least one.
LEVEL = 0.05  # Of the test for more overlap than chance gives.
SCORE = "induction score"
WHOLE_NUMBERS = dict.fromkeys(("layer", "head", "count", "shots"), "Int64")  # Each measure has some of them.


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """The score's rows are sequences. The others are the texts on which ablation did not choose its heads."""
    from labelprobe.probing.heads import Heads

    architecture = bench.run.record.prompt.architecture
    if architecture.looks_ahead:
        raise Unavailable("induction-needs-decoder")
    found, classifier = ablation.PROBE.summarize(bench.table(ablation.PROBE)), bench.classifier
    scores = induction_scores(classifier.backbone).assign(model="trained")
    if untrained := classifier.method.untrained():
        with untrained:
            scores = pd.concat([induction_scores(classifier.backbone).assign(model="pretrained"), scores])

    named, top = carrying_heads(found), head_places(found[found.chosen == "top"].heads.iloc[-1])
    copying = top[: bench.options.heads or (USUAL_HEADS if named is None else named["count"])]
    ranked = _by_score(scores[scores.model == scores.model.iloc[0]])
    induction, random = ranked[: len(copying)], np.random.RandomState(bench.run.spec.seed)
    choosing, measuring = halves(contrast := bench.contrast(texts, aligned=True), random)
    others = [place for place in ranked if place not in (*copying, *induction)]
    others = others if len(others) >= len(copying) else ranked
    sets: HeadSets = [("copying", copying), ("induction", induction)] + [
        ("random", [others[at] for at in random.permutation(len(others))[: len(copying)]]) for _ in range(DRAWS)
    ]

    def tried(model: Classifier, whole: Contrast, usual: Contrast, measured: Contrast) -> pd.DataFrame:
        heads = Heads(model, whole)
        return ablated(heads, measured, sets, heads.outputs(usual, usual.true) + heads.outputs(usual, usual.swapped))

    tables = [scores, tried(classifier, contrast, choosing, measuring).assign(task="copying", shots=0)]
    try:
        learner, contrast = _in_context(bench, contrast.rows)
    except InputError as reason:
        log.warning(Notice("no-in-context-task", run=bench.run.key, reason=str(reason)))
    else:
        parts = (contrast.take(np.flatnonzero(np.isin(contrast.rows, half.rows))) for half in (choosing, measuring))
        with classifier.method.untrained() or nullcontext():
            tables.append(tried(learner, contrast, *parts).assign(task="in-context", shots=learner.spec.shots))
    return pd.concat(tables).astype(WHOLE_NUMBERS)


def induction_scores(backbone: Backbone) -> pd.DataFrame:
    """In random tokens that come twice, each head's attention to the token after the current one's first coming."""
    import torch

    from labelprobe.models.rows import Row

    vocabulary, tables = backbone.pretrained.vocabulary, []
    opening = vocabulary.wrapping(False).before or (vocabulary.slot,)
    queries = torch.arange(1 - PERIOD, 0)  # From the end, since virtual tokens may come first.
    for seed in range(SEQUENCES):
        inputs = backbone.pad([Row((opening + backbone.sample_ids(PERIOD, seed) * 2,), (0,))])
        with backbone.attention("eager"):
            layers = [w for w in backbone.trunk(inputs, output_attentions=True).attentions or () if w is not None]
        if len(layers) != len(backbone.attending_layers):
            raise Unavailable("no-head-outputs")
        for layer, weights in zip(backbone.attending_layers, layers, strict=True):
            by_head = weights[0].float().cpu()[:, queries, queries - PERIOD + 1].mean(dim=1).tolist()
            tables += [(seed, layer, head, value) for head, value in enumerate(by_head)]
    return pd.DataFrame(tables, columns=["row", "layer", "head", "value"]).assign(measure=SCORE)


def _by_score(scores: pd.DataFrame) -> list[HeadPlace]:
    return scores.groupby(["layer", "head"]).value.mean().sort_values(ascending=False, kind="stable").index.tolist()


def _in_context(bench: Bench, rows: np.ndarray) -> tuple[Classifier, Contrast]:
    """These rows after demonstrations with their true labels, and after the same ones with flipped labels.

    The difference between the two is what the model takes from the labels, whatever tokens it favours anyway.
    """
    from labelprobe.models.classifier import Classifier
    from labelprobe.models.foreign import is_classifier
    from labelprobe.models.heads import HEADS
    from labelprobe.probing.contrast import Contrast

    run, trained = bench.run, bench.classifier
    task, backbone, layout = run.task, trained.backbone, run.spec.layout
    if task.multi_label or task.has_choices:
        raise Unavailable("no-class-to-demonstrate")
    if is_classifier(backbone.model) or not trained.method.untrained():
        raise Unavailable("no-pretrained-model")
    backbone.require_lm_head()
    asks = trained.readout.fills_slot and not layout.reply
    settings = {
        "head": run.spec.head if trained.readout.fills_slot else "voc",
        "layout": Layout(baseline("voc").name, layout.eval, layout.eval) if asks else baseline("voc"),
        "read_at": "label",
        "shots": bench.options.shots or max(len(task.classes), min(2 * len(task.classes), USUAL_SHOTS)),
        "max_length": backbone.pretrained.max_length or run.spec.max_length,
    }

    def demonstrating(labels: str) -> Classifier:
        spec = run.spec.model_copy(update=settings | {"shot_labels": labels})
        prompt = Compiler(spec, HEADS[spec.head], task, trained.vocabulary).prompt
        learner = Classifier(backbone, spec, prompt, method=trained.method)
        learner.marking = trained.marking
        return learner

    true, flipped = demonstrating("true"), demonstrating("flipped")
    return true, Contrast.of_flipped(true, flipped, bench.split, rows)


def _summarize(per_text: pd.DataFrame) -> pd.DataFrame:
    """Beside the means, each set's paired difference from random heads, and the two sets' overlap with its chance."""
    from scipy.stats import hypergeom

    scores, tasks = per_text[per_text.measure == SCORE], per_text[per_text.measure != SCORE]
    effects = tasks[tasks.measure == "label effect"]
    random = effects[effects.chosen == "random"].set_index(["task", "row"]).value.rename("random")
    chosen = effects[effects.chosen.isin(["copying", "induction"])].join(random, on=["task", "row"])
    beyond = chosen.assign(measure="lost beyond random", value=chosen.random - chosen.value)
    copying, overlaps = head_places(chosen[chosen.chosen == "copying"].heads.iloc[0]), []
    for model, of_model in scores.groupby("model", sort=False):
        ranked, size = _by_score(of_model), len(copying)
        shared = [place for place in copying if place in ranked[:size]]
        by_chance = hypergeom(len(ranked), size, size)
        overlaps.append(
            {"measure": "overlap", "model": model, "count": size, "heads": head_names(shared)}
            | dict.fromkeys(("value", "low", "high"), len(shared))
            | {"chance": by_chance.mean(), "p": by_chance.sf(len(shared) - 1), "texts": SEQUENCES}
        )
    by_set = means("measure", "task", "shots", "chosen", "count", "heads")(pd.concat([tasks, beyond]))
    by_head = means("measure", "model", "layer", "head")(scores)
    return pd.concat([pd.DataFrame(overlaps), by_set, by_head], ignore_index=True).astype(WHOLE_NUMBERS)


def _left(table: pd.DataFrame, task: str) -> tuple[pd.Series, pd.Series] | None:
    """The share of a task's label effect that each set leaves, and whether that is less than random heads leave.

    None where no effect is shown.
    """
    effects, beyond = (
        table[(table.task == task) & (table.measure == measure)].set_index("chosen")
        for measure in ("label effect", "lost beyond random")
    )
    if effects.empty or effects.low["none"] <= 0:
        return None
    return effects.value / effects.value["none"], beyond.low > 0


def _describe(run: Run, table: pd.DataFrame) -> str:
    if (copying := _left(table, "copying")) is None:
        return ""
    overlap, noun = table[table.measure == "overlap"].iloc[0], label_noun(run)
    (left, _), count = copying, overlap["count"]
    carrying = "that carry" if left["copying"] < MOST else "that rank highest for"
    shared = f" ({and_list(overlap.heads.split())})" if overlap.value else ""
    sentences = [
        f"The top heads {carrying} the {noun} and the {overlap.model} model's top induction heads have "
        f"{overlap.value:.0f} of {count} in common{shared}, which is {'more than' if overlap.p < LEVEL else 'within'} "
        f"chance ({overlap.chance:.2g}; p = {overlap.p:.2g}).",
        f"Of the {noun}'s effect in the trained model, {_compared(*copying, 'induction', 'copying')}.",
    ]
    learning = table[(table.task == "in-context") & (table.measure == "accuracy") & (table.chosen == "none")]
    if learning.empty:
        return " ".join([*sentences, "Learning from demonstrations was not tried."])
    shots, right = learning.shots.iloc[0], learning.value.iloc[0]
    start = f"After {shots} demonstrations the pretrained model gets {right:.0%} right"
    if (in_context := _left(table, "in-context")) is None:
        sentences.append(f"{start}. Their labels have no clear effect, so the heads' part in it cannot be told.")
    else:
        sentences.append(f"{start}. Of their labels' effect, {_compared(*in_context, 'copying', 'induction')}.")
    return " ".join(sentences)


def _compared(left: pd.Series, is_less: pd.Series, tested: str, other: str) -> str:
    verdict = "less than" if is_less[tested] else "not shown to be less than"
    return (
        f"ablating the {tested} heads leaves {left[tested]:.0%}, which is {verdict} random heads' "
        f"{left['random']:.0%}; the {other} heads leave {left[other]:.0%}"
    )


PROBE = Probe(
    "induction",
    "Induction heads",
    "An induction head looks for an earlier copy of the current token, and attends to what followed it. Its score is "
    "that attention, in random tokens that come twice. The copying heads are those that ablation ranks highest. Each "
    "set is switched off at the read position: in the trained model, where the label is swapped, and in the "
    "pretrained one, where its demonstrations' labels are flipped. Lines are 95% intervals over texts.",
    measure=_measure,
    summarize=_summarize,
    draw=plot_induction,
    describe=_describe,
    texts=ablation.PROBE.texts,
    needs_label=True,
    settings=lambda options: {"shots": options.shots, "heads": options.heads},
)
