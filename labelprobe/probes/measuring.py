"""The three measurements that every trained run gets, on each held-out split."""

from random import Random
from typing import NamedTuple

import numpy as np
import pandas as pd

from labelprobe.data.metrics import chance_level, collapse, f1_scores
from labelprobe.data.sampling import stratified_rows
from labelprobe.data.task import Split
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import Scored, score_all
from labelprobe.probes.attention_rows import attention_table
from labelprobe.probes.label_use import label_use_table, swap_follow
from labelprobe.store.record import Measures


class Scoring(NamedTuple):
    """A split's scores in both layouts. Runs that share a fit share these."""

    evaluation: Scored
    training: Scored


def score_layouts(classifier: Classifier, split: Split) -> Scoring:
    evaluation, training = classifier.encode(split.texts), _training_inputs(classifier, split)
    scored = score_all(classifier, evaluation)
    alike = all(
        classifier.prompt.visible(one) == classifier.prompt.visible(other) and one.reads == other.reads
        for one, other in zip(evaluation, training, strict=True)
    )
    return Scoring(scored, scored if alike else score_all(classifier, training))


def measure(classifier: Classifier, split: Split, scoring: Scoring) -> tuple[Measures, dict[str, pd.DataFrame]]:
    """The summary, and tables with a `row` for each text's place in the split."""
    evaluation, prompt = scoring.evaluation, classifier.prompt
    predictions = {
        "row": np.arange(len(split)),
        "gold": split.targets.tolist(),
        "predicted": evaluation.predicted.tolist(),
        "predicted_in_training_layout": scoring.training.predicted.tolist(),
        "scores": list(evaluation.scores.reshape(len(split), -1)),
    }
    rows = stratified_rows(split, classifier.spec.probe_rows)
    training = _training_inputs(classifier, split)
    probed = {"attention": attention_table(classifier, [training[row] for row in rows])}
    summary: dict[str, float | None] = {}
    if classifier.spec.layout.shows_label:
        probed["label_use"] = use = label_use_table(classifier, split.take(rows))
        heads = probed["attention"].query("role == 'label'").groupby(["layer", "head"]).mean(numeric_only=True)
        summary = {
            "label_attention": heads.attention.mean(),
            "label_attention_pretrained": heads.pretrained.mean(),
            "label_attention_uniform": heads.uniform.mean(),
            "label_gradient_share": (use.label_gradient / use.total_gradient.clip(lower=1e-30)).mean(),
            "swap_follow": swap_follow(use),
        }
        if heads.attention.max() > 0:
            layer, head = heads.attention.idxmax()
            summary |= {"top_layer": layer, "top_head": head, "top_head_attention": heads.attention.max()}
    for table in probed.values():
        table.insert(0, "row", rows[table.pop("example")])

    lengths = np.array([len(ids) for ids in prompt.tokenize(classifier.vocabulary, split.texts, training=False)])
    measures = Measures.model_validate(
        {
            **f1_scores(split.targets, evaluation.predicted),
            **collapse(evaluation.predicted),
            **chance_level(split.targets),
            **summary,
            "rows": len(split),
            "probed_rows": len(rows),
            "training_layout_f1": f1_scores(split.targets, scoring.training.predicted)["macro_f1"],
            "truncated_share": (lengths > prompt.room).mean(),
            "outside_share": None if evaluation.outside is None else evaluation.outside.mean(),
        }
    )
    return measures, {"predictions": pd.DataFrame(predictions), **probed}


def _training_inputs(classifier: Classifier, split: Split) -> list[Encoded]:
    random = Random(f"{classifier.spec.seed}/held-out")
    shown = [classifier.prompt.draw(gold, random) for gold in split.targets.tolist()]
    return classifier.prompt.encode(classifier.vocabulary, split.texts, shown)
