"""The three measurements that every trained run gets, on each held-out split."""

from collections.abc import Mapping
from random import Random
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from labelprobe.data.metrics import chance_level, collapse, f1_scores
from labelprobe.data.sampling import stratified_rows
from labelprobe.data.task import Split, Task
from labelprobe.encoding.prompt import Encoded
from labelprobe.encoding.specimen import choose_specimen
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import Scored, score_all
from labelprobe.probes.attention_rows import attention_table, read_attention
from labelprobe.probes.label_use import label_use_table
from labelprobe.store.record import Measures, Plan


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


def measure_task(
    classifier: Classifier, plan: Plan, task: Task, scorings: Mapping[str, Scoring]
) -> tuple[dict[str, Measures], dict[str, pd.DataFrame]]:
    """A run's summary for each scored split, and its tables. A trial of a grid is not probed."""
    probe_rows = 0 if plan.is_trial else plan.spec.probe_rows
    measured = {name: _measure(classifier, task.splits[name], s, probe_rows) for name, s in scorings.items()}
    tables = {
        table: pd.concat([parts[table].assign(split=name) for name, (_, parts) in measured.items()])
        for table in measured["validation"][1]
    }
    if probe_rows:
        specimen = choose_specimen(plan.prompt, plan.codes, task, classifier.vocabulary)
        with torch.no_grad(), classifier.evaluating():
            weights = {s: read_attention(classifier, [e]).mean(dim=(0, 1, 2)) for s, e in specimen.inputs.items()}
        tokens = specimen.table[["stage", "position", "visible"]].itertuples(index=False)
        tables["alignment"] = specimen.table.assign(
            attention=[float(weights[stage][position]) if visible else 0.0 for stage, position, visible in tokens]
        )
    return {name: summary for name, (summary, _) in measured.items()}, tables


def _measure(
    classifier: Classifier, split: Split, scoring: Scoring, probe_rows: int
) -> tuple[Measures, dict[str, pd.DataFrame]]:
    """The summary, and tables with a `row` for each text's place in the split."""
    evaluation, prompt = scoring.evaluation, classifier.prompt
    predictions = {
        "row": np.arange(len(split)),
        "gold": split.targets.tolist(),
        "predicted": evaluation.predicted.tolist(),
        "predicted_in_training_layout": scoring.training.predicted.tolist(),
        "scores": list(evaluation.scores.reshape(len(split), -1)),
    }
    rows = stratified_rows(split, probe_rows)
    summary, probed = _probe(classifier, split, rows) if probe_rows else ({}, {})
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


def _probe(
    classifier: Classifier, split: Split, rows: NDArray[np.integer]
) -> tuple[dict[str, float | None], dict[str, pd.DataFrame]]:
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
            "swap_follow": use.swap_follow.mean(),
        }
        if heads.attention.max() > 0:
            layer, head = heads.attention.idxmax()
            summary |= {"top_layer": layer, "top_head": head, "top_head_attention": heads.attention.max()}
    for table in probed.values():
        table.insert(0, "row", rows[table.pop("example")])
    return {name: value for name, value in summary.items() if pd.notna(value)}, probed


def _training_inputs(classifier: Classifier, split: Split) -> list[Encoded]:
    random = Random(f"{classifier.spec.seed}/held-out")
    shown = [classifier.prompt.draw(gold, random) for gold in split.targets.tolist()]
    return classifier.prompt.encode(classifier.vocabulary, split.texts, shown)
