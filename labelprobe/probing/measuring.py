"""The measurements that every trained run gets, on each held-out split: scores, attention, gradients and swaps."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from labelprobe.data.metrics import chance_level, collapse, f1_scores
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import SPLITS, Split, Task
from labelprobe.encoding.alignment import choose_specimen, short_rows
from labelprobe.encoding.architectures import Architecture
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.backbone import Row, not_finite
from labelprobe.models.classifier import Classifier, Scored, in_batches, score_all
from labelprobe.models.fastpath import stand_ins
from labelprobe.probing.contrast import Contrast, conditions_table, log_odds
from labelprobe.store.record import Fitting, Measures, Plan, Record
from labelprobe.store.run import Files, further_files, run_files
from perturbations import Role
from perturbations.errors import RunError

TEXTS = 3  # That are stored token by token.
MOST_TOKENS = 200  # Of longer texts, one is enough.


def attention_table(classifier: Classifier, inputs: Sequence[Encoded]) -> pd.DataFrame:
    """For each text, layer, head, role and field: the trained share, the share before training, and the uniform one."""
    order = [role.value for role in Role]
    parts = sorted(dict.fromkeys(part for e in inputs for part in e.parts), key=lambda part: order.index(part[0]))
    members = [torch.tensor([[part == wanted for wanted in parts] for part in e.parts]).float() for e in inputs]
    trained = attention_shares(classifier, inputs, members)
    pretrained = torch.full_like(trained, torch.nan)
    if untrained := classifier.method.untrained():
        with untrained:
            pretrained = attention_shares(classifier, inputs, members)
    architecture = classifier.prompt.architecture
    uniform = np.array([_uniform_share(e, m.numpy(), architecture) for e, m in zip(inputs, members, strict=True)])
    example, layer, head, part = np.indices(trained.shape).reshape(4, -1)
    places = {"example": example, "layer": np.array(classifier.backbone.attending_layers)[layer], "head": head}
    role, field = np.array(parts, dtype=object)[part].T
    shares = {"attention": trained.numpy().ravel(), "pretrained": pretrained.numpy().ravel()}
    return pd.DataFrame(
        {**places, "role": role, "field": field, **shares, "uniform": uniform[example, part].astype("f")}
    )


@torch.no_grad()
def attention_shares(
    classifier: Classifier, inputs: Sequence[Encoded], members: Sequence[Float[Tensor, "token part"]]
) -> Float[Tensor, "example layer head part"]:
    """Split the read position's attention among the parts that each input's tokens are members of."""
    shares: dict[int, Tensor] = {}

    def measure(group: list[int]) -> None:
        weights = read_attention(classifier, [inputs[at] for at in group])
        for at, row in zip(group, weights, strict=True):
            shares[at] = row[..., : len(members[at])] @ members[at]

    with classifier.evaluating(), stand_ins(classifier.backbone):
        in_batches(classifier, inputs, measure, padded=True)
    return torch.stack([shares[at] for at in range(len(inputs))])


def read_attention(classifier: Classifier, batch: Sequence[Encoded]) -> Float[Tensor, "example layer head key"]:
    """Eager attention weights, averaged over the read positions. Each layer's matrix is dropped as it is made."""
    backbone = classifier.backbone
    inputs = backbone.pad([Row((encoded.ids,), (0,), encoded.types) for encoded in batch])
    width = inputs.arguments["input_ids"].shape[1]
    pooling = torch.zeros(len(batch), width)
    for row, encoded in zip(pooling, batch, strict=True):
        for group in encoded.reads:
            row[list(group)] += 1 / (len(group) * len(encoded.reads))

    def pooled(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim == 4 and value.shape[2:] == (width, width):
            return (pooling.to(value.device)[:, None, None] @ value.float()).squeeze(2).cpu()
        return value

    def keep_read_rows(module: object, arguments: object, output: Any) -> Any:
        return (output[0], *map(pooled, output[1:])) if type(output) is tuple else output

    with backbone.attention("eager"), ExitStack() as hooks:
        for module in backbone.model.modules():
            if "Attention" in type(module).__name__:
                hooks.enter_context(module.register_forward_hook(keep_read_rows, prepend=True))
        layers = getattr(backbone.trunk(inputs, output_attentions=True), "attentions", None) or [None]
    layers = [pooled(layer) for layer in layers if layer is not None]
    if len(layers) != len(backbone.attending_layers) or any(
        layer.ndim != 3 or layer.shape[2] != width for layer in layers
    ):
        raise RunError(f"{classifier.spec.model} does not return attention weights, so they cannot be measured.")
    weights = torch.stack(layers, dim=1)
    if not weights.isfinite().all():
        raise not_finite("The model's attention weights are not finite")
    return weights


def _uniform_share(encoded: Encoded, members: np.ndarray, architecture: Architecture) -> np.ndarray:
    """What each part would get if the read positions attended alike to all that they see."""
    so_far = members.cumsum(axis=0) / np.arange(1, len(members) + 1)[:, None]
    last_seen = ([architecture.horizon(at, len(members)) - 1 for at in group] for group in encoded.reads)
    return np.mean([so_far[places].mean(axis=0) for places in last_seen], axis=0)


def label_use_table(classifier: Classifier, split: Split) -> pd.DataFrame:
    """For each text, the gradient by role with the gold label shown, and what a wrong label does."""
    contrast = Contrast.of(classifier, split, len(split), whole=True)
    norms, before = _gradient_norms(classifier, contrast.true, split.targets, contrast.slot)
    if classifier.readout.whole_answer:  # Its first token alone does not rank the classes.
        before = score_all(classifier, contrast.true, plain=True).scores[contrast.rows, contrast.slot]
    after = score_all(classifier, contrast.swapped, plain=True).scores[contrast.rows, contrast.slot]

    def total(role: Role) -> list[float]:
        return [float(row[np.array(e.roles) == role].sum()) for row, e in zip(norms, contrast.true, strict=True)]

    return pd.DataFrame(
        {
            "example": contrast.rows,
            "label_gradient": total(Role.LABEL),
            "text_gradient": total(Role.TEXT),
            "total_gradient": [float(row.sum()) for row in norms],
            "slot": contrast.slot,
            "swapped_to": contrast.wrong,
            "before_swap": before.argmax(axis=1),
            "after_swap": after.argmax(axis=1),
            "swap_follow": contrast.swap_follow(before, after),
        }
    )


def _gradient_norms(
    classifier: Classifier, inputs: Sequence[Encoded], gold: NDArray[np.integer], slots: NDArray[np.integer]
) -> tuple[list[NDArray[np.floating]], NDArray[np.floating]]:
    """Each token embedding's gradient norm for one slot's gold log-odds, and that slot's logits.

    The loss's gradient is this one times 1 - p, which underflows once a shortcut makes p nearly 1.
    """
    norms: list[NDArray[np.floating]] = [np.empty(0)] * len(inputs)
    scores = np.empty((len(inputs), classifier.prompt.choices))
    by_token = classifier.readout.whole_answer
    embedded: list[Tensor] = []

    def track(module: object, arguments: object, output: Tensor) -> Tensor:
        embedded[:] = [output.detach().requires_grad_()]
        return embedded[0].clone()

    def measure(group: list[int]) -> None:
        logits = classifier.logits([inputs[at] for at in group], full_vocab=by_token)
        logits = logits[np.arange(len(group)), slots[group]]
        target = gold[group, slots[group]]
        target = classifier.label_tokens.cpu().numpy()[target] if by_token else target
        gradient = torch.autograd.grad(log_odds(logits, target).sum(), embedded)[0].float().norm(dim=-1).cpu()
        if not (gradient.isfinite().all() and logits.isfinite().all()):
            raise not_finite("The gradient at the input is not finite")
        scores[group] = (logits[:, classifier.label_tokens] if by_token else logits).detach().cpu().numpy()
        for at, row in zip(group, gradient.numpy(), strict=True):
            norms[at] = row[: len(inputs[at].ids)]

    embeddings = classifier.backbone.model.get_input_embeddings()
    with torch.enable_grad(), classifier.evaluating(), embeddings.register_forward_hook(track):
        in_batches(classifier, inputs, measure, padded=True)
    return norms, scores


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
        summary, tables = _measure(classifier, task.splits[name], scorings[name], probe_rows)
        if classifier.marking:  # On every row, and not only the probed ones.
            tables["conditions"] = conditions_table(classifier, task.splits[name], task.classes)
            follows = tables["conditions"].swap_follow.mean()
            summary = summary.model_copy(update={"swap_follow": float(follows) if pd.notna(follows) else None})
            layout = plan.spec.layout
            if not layout.marker and any(m.column not in layout.train_only for m in classifier.marking.markers):
                absent = np.stack(tables["conditions"].query("condition == 'absent'").sort_values("row").predicted)
                score = f1_scores(task.splits[name].targets, absent)["macro_f1"]
                summary = summary.model_copy(update={"macro_f1_without_marker": score})
        tables = {table: rows.assign(split=name) for table, rows in tables.items()}
        if name not in SPLITS:
            files |= further_files(name, task.splits[name], summary, tables)
            continue
        measures[name] = summary
        for table, rows in tables.items():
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
