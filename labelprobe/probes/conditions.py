"""The same held-out rows with their label or marker present, absent and reversed, and as they will be served."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from labelprobe.data.metrics import Targets
from labelprobe.data.task import Split
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import score_all
from labelprobe.probes.contrast import Contrast

Predict = Callable[[Classifier, Sequence[Encoded]], Targets]


def ranked(classifier: Classifier, inputs: Sequence[Encoded]) -> Targets:
    """The class with the highest score."""
    return score_all(classifier, inputs).predicted


def conditions_table(
    classifier: Classifier, split: Split, classes: tuple[str, ...], predict: Predict = ranked
) -> pd.DataFrame:
    """A row for each text and condition. `shown` names the class whose form the text was given, if any."""
    contrast, marking = Contrast.of(classifier, split, len(split), whole=True), classifier.marking
    inputs = {
        "present": classifier.as_trained(split.examples),
        "absent": classifier.encode(split.examples),
        "reversed": contrast.swapped,
        "agreeing": contrast.true,
    }
    if marking and marking.served:
        inputs["served"] = classifier.prompt.encode(classifier.vocabulary, list(map(marking.as_served, split.examples)))
    distinct = {_key(encoded): encoded for own in inputs.values() for encoded in own}
    known = dict(zip(distinct, predict(classifier, list(distinct.values())), strict=True))
    predicted = {name: np.stack([known[_key(encoded)] for encoded in own]) for name, own in inputs.items()}
    watched = {name: own[contrast.rows, contrast.slot] for name, own in predicted.items()}
    follows = contrast.follows(watched["agreeing"], watched["reversed"], watched["agreeing"])

    def named(values: np.ndarray) -> list[str]:
        if classifier.prompt.slots == 1:
            return [classes[value] for value in values]
        return [f"{'' if value else 'not '}{classes[slot]}" for slot, value in zip(contrast.slot, values, strict=True)]

    tables = []
    for name, own in predicted.items():
        shown = named(contrast.wrong) if name == "reversed" else named(contrast.gold) if name == "agreeing" else ""
        columns = {"row": contrast.rows, "condition": name, "gold": split.targets.tolist(), "predicted": own.tolist()}
        group = {"label": named(contrast.gold), "shown": shown, "right": watched[name] == contrast.gold}
        tables.append(pd.DataFrame({**columns, **group, "swap_follow": follows if name == "reversed" else np.nan}))
    return pd.concat(tables, ignore_index=True)


def _key(encoded: Encoded) -> tuple[object, ...]:
    return encoded.ids, encoded.types, encoded.reads, encoded.offered
