"""A few short texts token by token, with the read position's attention, for diagrams and the token view."""

import numpy as np
import pandas as pd
import torch

from labelprobe.data.task import Task
from labelprobe.encoding.prompt import Encoded
from labelprobe.encoding.specimen import choose_specimen, short_rows
from labelprobe.models.classifier import Classifier
from labelprobe.probes.attention_rows import read_attention
from labelprobe.store.record import Plan

TEXTS = 3
MOST_TOKENS = 200  # Of longer texts, one is enough.


@torch.no_grad()
def token_tables(classifier: Classifier, plan: Plan, task: Task) -> dict[str, pd.DataFrame]:
    """`alignment` has one text, with attention averaged. `tokens` has that one first, by layer and head."""
    name, tables = task.held_out[0], list[pd.DataFrame]()
    split = task.splits[name]
    rows, marking = short_rows(split), classifier.marking
    if marking:
        rows.sort(key=lambda row: not any(marking.present(split.examples[row]).spans.values()))
    for row in rows[:TEXTS]:
        specimen = choose_specimen(plan.prompt, plan.codes, task, classifier.vocabulary, row, classifier.marking)
        if tables and len(specimen.inputs["training"].ids) > MOST_TOKENS:
            break
        for stage, tokens in specimen.table.groupby("stage", sort=False):
            tables.append(_attended(classifier, specimen.inputs[str(stage)], tokens).assign(split=name, row=row))
    first = pd.concat(tables[:2]).groupby(["stage", "position"], sort=False, as_index=False)
    alignment = first.first().assign(attention=first.attention.mean().attention)
    return {"alignment": alignment[[*specimen.table.columns, "attention"]], "tokens": pd.concat(tables)}


def _attended(classifier: Classifier, encoded: Encoded, tokens: pd.DataFrame) -> pd.DataFrame:
    with classifier.evaluating():
        (weights,) = read_attention(classifier, [encoded]).numpy()
    seen = np.zeros((*weights.shape[:2], len(tokens)), dtype=np.float32)
    seen[..., : tokens.visible.sum()] = weights[..., : tokens.visible.sum()]
    layer, head, position = np.indices(seen.shape).reshape(3, -1)
    numbers = np.array(classifier.backbone.attending_layers)
    return tokens.iloc[position].assign(layer=numbers[layer], head=head, attention=seen.ravel())
