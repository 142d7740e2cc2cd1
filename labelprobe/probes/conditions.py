"""The same held-out rows with their label or marker present, absent and reversed, and as they will be served."""

import numpy as np
import pandas as pd

from labelprobe.data.task import Split
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import score_all
from labelprobe.probes.contrast import Contrast


def conditions_table(classifier: Classifier, split: Split, classes: tuple[str, ...]) -> pd.DataFrame:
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
    distinct = {(encoded.ids, encoded.reads, encoded.offered): encoded for own in inputs.values() for encoded in own}
    known = dict(zip(distinct, score_all(classifier, list(distinct.values())).scores, strict=True))
    scores = {name: np.stack([known[e.ids, e.reads, e.offered] for e in own]) for name, own in inputs.items()}
    watched = {name: own[contrast.rows, contrast.slot] for name, own in scores.items()}

    def named(values: np.ndarray) -> list[str]:
        if classifier.prompt.slots == 1:
            return [classes[value] for value in values]
        return [f"{'' if value else 'not '}{classes[slot]}" for slot, value in zip(contrast.slot, values, strict=True)]

    tables = []
    for name, own in scores.items():
        shown = named(contrast.wrong) if name == "reversed" else named(contrast.gold) if name == "agreeing" else ""
        columns = {"gold": split.targets.tolist(), "predicted": own.argmax(axis=-1).tolist()}
        group = {"label": named(contrast.gold), "shown": shown, "right": watched[name].argmax(axis=-1) == contrast.gold}
        follows = contrast.swap_follow(watched["agreeing"], watched[name]) if name == "reversed" else np.nan
        tables.append(
            pd.DataFrame({"row": contrast.rows, "condition": name, **columns, **group, "swap_follow": follows})
        )
    return pd.concat(tables, ignore_index=True)
