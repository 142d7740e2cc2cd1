"""Classify new examples with a stored run."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from labelprobe.data.task import Example, class_names
from labelprobe.models.classifier import ABSENT, Classifier
from labelprobe.models.scoring import score_all
from perturbations import InputError

log = logging.getLogger("labelprobe")


def prediction_table(
    classifier: Classifier, classes: Sequence[str], rows: pd.DataFrame, examples: list[Example]
) -> pd.DataFrame:
    """`rows` with `prediction`, `probability` and a score for each class. A row without text gets none."""
    prompt, multi_label = classifier.prompt, classifier.prompt.slots > 1
    places = [at for at, example in enumerate(examples) if example.text]
    present = [examples[at] for at in places]
    if over := [at for at in places if len(examples[at].choices) > len(classes)]:
        raise InputError(f"Row {over[0] + 1} has more options than the {len(classes)} that the run was trained with.")
    if len(places) < len(examples):
        log.warning(f"{len(examples) - len(places):,} of {len(examples):,} rows have no text, and get no prediction.")
    if cut := sum(len(own) > prompt.room for own in prompt.tokenize(classifier.vocabulary, present, training=False)):
        log.warning(
            f"{cut:,} of {len(examples):,} texts are cut to their first {prompt.room:,} tokens, as in training."
        )
    scored = score_all(classifier, classifier.encode(present))
    scores = scored.scores[..., 1] - scored.scores[..., 0] if multi_label else scored.scores[:, 0]
    added = pd.DataFrame(np.where(scores == ABSENT, np.nan, scores), places, [f"score_{name}" for name in classes])
    probability = torch.from_numpy(scored.scores).softmax(dim=-1).amax(dim=-1).prod(dim=-1)
    added.insert(0, "probability", probability.numpy())
    added.insert(0, "prediction", [class_names(row, classes, multi_label) for row in scored.predicted.tolist()])
    if any(example.choices for example in present):
        added.insert(1, "choice", [e.choices[at] for e, (at,) in zip(present, scored.predicted, strict=True)])
    theirs = rows.rename(columns={name: f"input_{name}" for name in added.columns})
    return pd.concat([theirs, added.reindex(range(len(examples))).set_axis(rows.index)], axis=1)
