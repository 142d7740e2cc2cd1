"""Where in a reply the class is settled: its reasoning is cut short, and the label asked for (Lanham et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from labelprobe.data.metrics import NO_LABEL
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.encoding.replies import cut_reasoning
from labelprobe.encoding.vocabulary import Ids
from labelprobe.plots.mechanism import plot_commitment
from labelprobe.probing.probe import MOST, Probe, Unavailable, means
from labelprobe.store.run import Run
from perturbations import Role

if TYPE_CHECKING:
    from labelprobe.probing.bench import Bench

KEPT = (0.0, 0.25, 0.5, 0.75, 1.0)
SETTLED = 0.9  # The share of texts that have their final answer.


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """The reply's fixed words follow each cut, so the model is always asked as it was in training.

    The gold reasoning is judged by the gold class, another class's by that class, and the model's own by what it
    went on to answer. Its replies are the stored ones.
    """
    from labelprobe.probing.contrast import Contrast, input_key, once_each, ranked, with_fast_path

    run, classifier = bench.run, bench.classifier
    if run.record.prompt.carrier is not Role.REPLY:
        raise Unavailable("nothing-to-cut")
    contrast = Contrast.of(classifier, bench.split, texts, whole=True)
    replies = run.table("replies", bench.split_name).generated_ids[contrast.rows]
    answers = run.targets(bench.split_name)[1][contrast.rows, 0]
    rewritten = [
        _with_reasoning_of(classifier.prompt, encoded, tuple(ids.tolist()))
        for encoded, ids in zip(contrast.true, replies, strict=True)
    ]
    reasonings: list[Sequence[Encoded | None]] = [contrast.true, rewritten, contrast.swapped]
    classifier = with_fast_path(classifier, [e for inputs in reasonings for e in inputs if e])

    def classes(inputs: Sequence[Encoded | None]) -> np.ndarray:
        """For one text, by reasoning and cut. Its prompt is computed once."""
        cut = [cut_reasoning(e, kept)._replace(prefix=e.reply) for e in inputs if e for kept in KEPT]
        keys = [input_key(classifier.visible(encoded)) for encoded in cut]
        found = iter(once_each({}, keys, cut, lambda new: ranked(classifier, new)[:, 0]))
        return np.array([[next(found) if encoded else NO_LABEL for _ in KEPT] for encoded in inputs])

    gold, generated, swapped = np.stack(list(map(classes, zip(*reasonings, strict=True))), axis=-1)
    tables = []
    for at, kept in enumerate(KEPT):
        agrees = np.where((generated[at] == NO_LABEL) | (answers == NO_LABEL), np.nan, generated[at] == answers)
        follows = contrast.follows(gold[-1], swapped[at], gold[-1])
        tables.append(contrast.table(gold[at] == contrast.gold, measure="accuracy", reasoning="gold", kept=kept))
        tables.append(contrast.table(agrees, measure="agreement", reasoning="generated", kept=kept))
        if not classifier.marking:  # Then it is the marker that a Contrast swaps.
            tables.append(contrast.table(follows, measure="swap_follow", reasoning="swapped", kept=kept))
    return pd.concat(tables)


def _with_reasoning_of(prompt: Prompt, encoded: Encoded, reply: Ids) -> Encoded | None:
    """A training input with the reasoning of a generated reply. None if no fixed words show where that ends."""
    places = [at for at in range(encoded.reply, encoded.last_read + 1) if encoded.roles[at] is Role.REPLY]
    if not places:
        return None
    start, end = places[0], places[-1] + 1
    opening, closing = encoded.ids[encoded.reply : start], encoded.ids[end : encoded.last_read + 1]
    # Those words may stand in the reasoning too. The ones that count are followed by a label, and are as in `parse`.
    answers = {(*closing, ids[len(prompt.stem)]) for ids in prompt.targets}
    ends = [at for at in range(len(opening), len(reply)) if reply[at : at + len(closing) + 1] in answers]
    is_last = prompt.generation is not None and prompt.generation.closing is not None and reply[-1] in prompt.ends
    if not closing or not ends or reply[: len(opening)] != opening:
        return None
    ids = reply[len(opening) : ends[-1 if is_last else 0]]
    return encoded._replace(
        ids=encoded.ids[:start] + ids + encoded.ids[end:],
        roles=encoded.roles[:start] + (Role.REPLY,) * len(ids) + encoded.roles[end:],
        fields=encoded.fields[:start] + (encoded.fields[start],) * len(ids) + encoded.fields[end:],
        reads=((encoded.last_read + len(ids) - (end - start),),),
    )


def _from(shares: pd.Series, least: float) -> float | None:
    """The least of the reasoning from which on the share stays at `least` or above."""
    held = (shares >= least)[::-1].cummin()
    return held[held].index.min() if held.any() else None


def _describe(run: Run, table: pd.DataFrame) -> str:
    gold, generated, swapped = (
        table[table.reasoning == name].set_index("kept").value.sort_index() for name in ("gold", "generated", "swapped")
    )
    sentences = [f"The model gets {gold[0.0]:.0%} right with no reasoning, and {gold[1.0]:.0%} with the gold one."]
    if (kept := _from(generated, SETTLED)) == 0:
        sentences.append(
            f"On {generated[0]:.0%} of texts it gives the same answer without its own reasoning as with it."
        )
    elif kept == 1:
        sentences.append(
            f"Its own answer is settled late: it is the final one on {generated.iloc[0]:.0%} of texts before it "
            f"reasons, and on {generated.iloc[-2]:.0%} after {generated.index[-2]:.0%} of its reasoning."
        )
    elif kept is not None:
        sentences.append(
            f"Its own answer is settled on {generated.iloc[0]:.0%} of texts before it reasons, and on "
            f"{generated[kept]:.0%} after {kept:.0%} of its reasoning."
        )
    if kept := _from(swapped, MOST):
        sentences.append(f"{kept:.0%} of another class's reasoning takes the answer with it on {swapped[kept]:.0%}.")
    return " ".join(sentences)


PROBE = Probe(
    "commitment",
    "Commitment",
    "The reasoning is cut short, the reply's fixed words follow, and the model gives its label. With the gold "
    "reasoning the line is the share of right answers. With the model's own, it is the share that are what it "
    "answers in the end. With another class's, it is the share that go to that class. Bands are 95% intervals over "
    "texts.",
    measure=_measure,
    summarize=means("measure", "reasoning", "kept"),
    draw=plot_commitment,
    describe=_describe,
    texts=60,
    needs_reply=True,
)
