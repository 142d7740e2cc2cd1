"""The three measurements that every trained run gets, on each held-out split."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from labelprobe.data.metrics import chance_level, collapse, f1_scores
from labelprobe.data.sampling import stratified_rows
from labelprobe.data.task import SPLITS, Split, Task
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import Scored, score_all
from labelprobe.probes.attention_rows import attention_table
from labelprobe.probes.conditions import conditions_table
from labelprobe.probes.label_use import label_use_table
from labelprobe.probes.token_views import token_tables
from labelprobe.store.record import Fitting, Measures, Plan, Record
from labelprobe.store.run import Files, further_files, run_files


class Scoring(NamedTuple):
    """A split's scores in both layouts. Runs that share a fit share these."""

    evaluation: Scored
    training: Scored


def score_layouts(classifier: Classifier, split: Split) -> Scoring:
    evaluation, training = classifier.encode(split.examples), classifier.as_trained(split.examples)
    scored = score_all(classifier, evaluation)
    alike = all(
        classifier.prompt.visible(one) == classifier.prompt.visible(other) and one.reads == other.reads
        for one, other in zip(evaluation, training, strict=True)
    )
    return Scoring(scored, scored if alike else score_all(classifier, training))


class Trained(NamedTuple):
    """A finished fit: its record, its curves, and the files of its best and last checkpoints."""

    fitting: Fitting | None
    curves: pd.DataFrame
    checkpoints: dict[str, Files]


def measured_files(
    classifier: Classifier,
    plan: Plan,
    task: Task,
    splits: Sequence[str],
    scorings: dict[str, Scoring],
    trained: Trained,
) -> Files:
    """What a run's folder gets for these splits. `scorings` keeps scores for the next run of the same weights."""
    probe_rows, files = 0 if plan.is_trial else plan.spec.probe_rows, Files()  # A trial of a grid is not probed.
    measures, parts = {}, defaultdict[str, list[pd.DataFrame]](list)
    for name in splits:
        if name not in scorings:
            scorings[name] = score_layouts(classifier, task.splits[name])
        summary, own = _measure(classifier, task.splits[name], scorings[name], probe_rows)
        if classifier.marking:  # On every row, and not only the probed ones.
            own["conditions"] = conditions_table(classifier, task.splits[name], task.classes)
            follows = own["conditions"].swap_follow.mean()
            summary = summary.model_copy(update={"swap_follow": float(follows) if pd.notna(follows) else None})
            layout = plan.spec.layout
            if not layout.marker and any(m.column not in layout.train_only for m in classifier.marking.markers):
                absent = np.stack(own["conditions"].query("condition == 'absent'").sort_values("row").predicted)
                score = f1_scores(task.splits[name].targets, absent)["macro_f1"]
                summary = summary.model_copy(update={"macro_f1_without_marker": score})
        own = {table: rows.assign(split=name) for table, rows in own.items()}
        if name not in SPLITS:
            files |= further_files(name, task.splits[name], summary, own)
            continue
        measures[name] = summary
        for table, rows in own.items():
            parts[table].append(rows)
    if not measures:
        return files
    tables = {table: pd.concat(rows) for table, rows in parts.items()} | {"curves": trained.curves}
    tables |= token_tables(classifier, plan, task) if probe_rows else {}
    record = Record(**dict(plan), fitting=trained.fitting, measures=measures)
    return files | run_files(record, tables, trained.checkpoints, classifier.method.folder)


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
    measures = Measures.model_validate(
        {
            **f1_scores(split.targets, evaluation.predicted),
            **collapse(evaluation.predicted),
            **chance_level(split.targets),
            **summary,
            "rows": len(split),
            "probed_rows": len(rows),
            "training_layout_f1": f1_scores(split.targets, scoring.training.predicted)["macro_f1"],
            "truncated_share": np.mean(prompt.are_cut(classifier.vocabulary, split.examples)),
            "outside_share": None if evaluation.outside is None else evaluation.outside.mean(),
        }
    )
    return measures, {"predictions": pd.DataFrame(predictions), **probed}


def _probe(
    classifier: Classifier, split: Split, rows: NDArray[np.integer]
) -> tuple[dict[str, float | None], dict[str, pd.DataFrame]]:
    training = classifier.as_trained(split.examples)
    probed = {"attention": attention_table(classifier, [training[row] for row in rows])}
    summary: dict[str, float | None] = {}
    if classifier.marking or classifier.spec.layout.shows_label:
        probed["label_use"] = use = label_use_table(classifier, split.take(rows))
        attention = probed["attention"]
        if "label" not in set(attention.role):  # The tokenizer erases the marker, or it is cut off.
            attention = attention.assign(role="label", attention=0.0, pretrained=attention.pretrained * 0, uniform=0.0)
        label = attention.query("role == 'label'").groupby(["example", "layer", "head"])
        heads = label.sum(numeric_only=True, min_count=1).groupby(["layer", "head"]).mean()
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
