"""In which layer the answer is formed: the model's own head is applied to each layer's state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from labelprobe.encoding.prompt import Encoded
from labelprobe.plots.mechanism import plot_logit_lens
from labelprobe.probing.probe import MOST, Probe, Unavailable, label_noun, means
from labelprobe.store.run import Run
from perturbations import Role

if TYPE_CHECKING:
    from torch import Tensor

    from labelprobe.probing.bench import Bench
    from labelprobe.probing.contrast import Contrast


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """The gold class's log-odds if the model ended after `layer` layers, by what the input shows."""
    from labelprobe.probing.contrast import log_odds

    classifier, split, tables = bench.classifier, bench.split, []
    for batch in bench.contrast(texts).batches():
        shown = {"no label": classifier.encode(split.take(batch.rows).examples)}
        if classifier.marking or classifier.spec.layout.shows_class:
            shown |= {"true label": batch.true, "wrong label": batch.swapped}
        for name, inputs in shown.items():
            for layer, scores in enumerate(_lens(bench, batch, inputs)):
                keys = {"shown": name, "layer": layer}
                tables.append(batch.table(log_odds(scores, batch.gold).cpu(), measure="gold log-odds", **keys))
                right = scores.argmax(dim=-1).cpu().numpy() == batch.gold
                tables.append(batch.table(right, measure="accuracy", **keys))
    return pd.concat(tables)


def _lens(bench: Bench, contrast: Contrast, inputs: Sequence[Encoded]) -> list[Tensor]:
    import torch

    from labelprobe.models.backbone import editing_output, recording
    from labelprobe.probing.contrast import agree, distinct, from_end

    classifier, layers = bench.classifier, bench.layers
    groups = [encoded.reads[slot] for encoded, slot in zip(inputs, contrast.slot, strict=True)]
    texts = [text for text, group in enumerate(groups) for _ in group]
    positions = [at for group in from_end(inputs, groups) for at in group]
    with recording(layers, lambda states: states[texts, positions]) as states:
        expected = contrast.scores(classifier, inputs)
    # The shortest inputs carry each state through whatever this model does after its last layer.
    read = int(classifier.prompt.architecture.has_target)
    ids, reads = classifier.backbone.sample_ids(read + 1), ((read,),) * classifier.prompt.slots
    token = Encoded(ids, (Role.TEXT,) * len(ids), reads, target=read)
    tokens, by_layer = [token._replace(offered=inputs[at].offered) for at in texts], []
    for state in states:
        with editing_output(layers[-1], lambda last, state=state: state[:, None].expand_as(last)):  # type: ignore[misc]
            logits = classifier.logits(tokens)[np.arange(len(texts)), contrast.slot[texts]]
        pooled = torch.stack([part.mean(0) for part in logits.split(list(map(len, groups)))])
        by_layer.append(distinct(classifier, pooled))
    if not agree(classifier, by_layer[-1], expected):
        raise Unavailable("lens-differs")
    return by_layer


def _describe(run: Run, table: pd.DataFrame) -> str:
    right = table[table.measure == "accuracy"].pivot(index="layer", columns="shown", values="value")
    gap = right["true label"] - right["wrong label"]
    if gap.iloc[-1] < MOST:
        return ""
    settled = (gap >= MOST * gap.iloc[-1])[::-1].cummin()
    if (first := settled[settled].index.min()) == 0:
        return f"The lens reads the {label_noun(run)} off the embedding, before any layer."
    return f"The lens shows the {label_noun(run)} deciding the answer after {first} of {gap.index[-1]} layers."


PROBE = Probe(
    "logit_lens",
    "Logit lens",
    "What the model would answer if it stopped early: its own head, applied to the read position after each layer. "
    "Where the lines for the true and the wrong label part, the label has begun to decide the answer. Bands are 95% "
    "intervals over texts.",
    measure=_measure,
    summarize=means("measure", "shown", "layer"),
    draw=plot_logit_lens,
    describe=_describe,
    texts=40,
)
