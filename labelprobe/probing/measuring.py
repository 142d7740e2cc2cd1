"""The measurements that every trained run gets, on each held-out split: scores, attention, gradients and swaps."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from labelprobe.data.metrics import NO_LABEL, Targets, chance_level, collapse, f1_scores
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import SPLITS, Split, Task
from labelprobe.encoding.alignment import choose_specimen, short_rows, specimen_split
from labelprobe.encoding.prompt import Encoded
from labelprobe.encoding.replies import lacks_gold_replies
from labelprobe.models.backbone import not_finite
from labelprobe.models.classifier import Classifier, Scored, in_batches, reply_positions, score_all, token_losses
from labelprobe.probing.contrast import (
    Contrast,
    Known,
    conditions_table,
    input_key,
    log_odds,
    once_each,
    parsed,
    shown_role,
    written,
)
from labelprobe.store.record import Fitting, Measures, Plan, Record
from labelprobe.store.run import Files, further_files, run_files
from perturbations import Role

TEXTS = 3  # That are stored token by token.
MOST_TOKENS = 200  # Of longer texts, one is enough.

Part = tuple[str, str, str]  # A role, a field, and the kind of attention that reaches them.


def attention_table(classifier: Classifier, inputs: Sequence[Encoded], known: Known | None = None) -> pd.DataFrame:
    """For each text, layer, head, role and field: the trained share, the share before training, and the uniform one.

    An encoder-decoder's rows have a `kind`. The shares of its "cross" attention sum to 1, as do those of "self".
    """
    order, known = [role.value for role in Role], {} if known is None else known
    parts_of = [_parts(classifier, encoded) for encoded in inputs]
    parts = sorted(dict.fromkeys(part for each in parts_of for part in each), key=lambda part: order.index(part[0]))

    def shares(model: str) -> NDArray[np.floating]:
        seen = list(map(classifier.visible, inputs))
        keys = [(model, input_key(encoded), *encoded.parts) for encoded in seen]
        found = once_each(known, keys, seen, partial(attention_shares, classifier))
        none = np.zeros_like(next(iter(found[0].values())))
        return np.stack([np.stack([text.get(part, none) for part in parts], axis=-1) for text in found])

    trained = shares("trained")
    pretrained = np.full_like(trained, np.nan)
    if untrained := classifier.method.untrained():
        with untrained:
            pretrained = shares("pretrained")
    alike = (_by_part(_uniform(classifier, e), each) for e, each in zip(inputs, parts_of, strict=True))
    uniform = np.array([[text.get(part, 0) for part in parts] for text in alike], dtype=np.float32)
    example, layer, head, part = np.indices(trained.shape).reshape(4, -1)
    places = {"example": example, "layer": np.array(classifier.backbone.attending_layers)[layer], "head": head}
    role, field, kind = np.array(parts, dtype=object)[part].T
    names = {"role": role, "field": field} | ({"kind": kind} if classifier.prompt.architecture.has_target else {})
    values = {"attention": trained.ravel(), "pretrained": pretrained.ravel(), "uniform": uniform[example, part]}
    return pd.DataFrame(places | names | values)


def attention_shares(
    classifier: Classifier, inputs: Sequence[Encoded]
) -> list[dict[Part, Float[np.ndarray, "layer head"]]]:
    """Split the read position's attention among the parts of each input."""
    shares: dict[int, dict[Part, np.ndarray]] = {}

    def measure(group: list[int]) -> None:
        for at, weights in zip(group, _attention(classifier, [inputs[at] for at in group]), strict=True):
            shares[at] = _by_part(weights, _parts(classifier, inputs[at]))

    with torch.no_grad():
        in_batches(classifier, inputs, measure, padded=False)
    return [shares[at] for at in range(len(inputs))]


def _attention(classifier: Classifier, batch: Sequence[Encoded]) -> list[Float[np.ndarray, "layer head key"]]:
    """The keys are each input's own tokens, and last all virtual tokens as one."""
    weights = classifier.attention(batch).numpy()
    virtual = weights[..., max(len(encoded.ids) for encoded in batch) :].sum(axis=-1, keepdims=True)
    return [np.concatenate([weights[at, ..., : len(e.ids)], virtual[at]], axis=-1) for at, e in enumerate(batch)]


def _parts(classifier: Classifier, encoded: Encoded) -> list[Part]:
    """Of each key. Virtual tokens are a part only if the run has any."""
    parts = [(*part, "cross" if at < encoded.target else "self") for at, part in enumerate(encoded.parts)]
    if not classifier.backbone.virtual:
        return parts
    return [*parts, (Role.VIRTUAL.value, "", "cross" if _virtual_in_source(classifier) else "self")]


def _virtual_in_source(classifier: Classifier) -> bool:
    virtual = classifier.backbone.virtual
    return classifier.prompt.architecture.has_target and virtual is not None and virtual.stack == 0


def _by_part(weights: Float[np.ndarray, "... key"], parts: Sequence[Part]) -> dict[Part, np.ndarray]:
    keys = defaultdict(list)
    for at, part in enumerate(parts):
        keys[part].append(at)
    return {part: weights[..., places].sum(axis=-1) for part, places in keys.items()}


def _uniform(classifier: Classifier, encoded: Encoded) -> Float[np.ndarray, " key"]:
    """What each key would get if the read positions attended alike to all that they see."""
    length, target, horizon = len(encoded.ids), encoded.target, classifier.prompt.architecture.horizon
    ends = np.array([horizon(at, length, target) for group in encoded.reads for at in group])
    seen = (np.arange(length + 1) < ends[:, None]).astype(float)
    seen[:, -1] = classifier.backbone.virtual_tokens
    in_source = np.append(np.arange(length) < target, _virtual_in_source(classifier))
    for stack in (in_source, ~in_source):
        seen[:, stack] /= seen[:, stack].sum(axis=1, keepdims=True)
    return seen.mean(axis=0)


def label_use_table(
    classifier: Classifier, split: Split, known: Known | None = None, lenders: Split | None = None
) -> pd.DataFrame:
    """For each text, the gradient by role with the gold label or reply shown, and what a wrong one does."""
    contrast = Contrast.of(classifier, split, len(split), whole=True, lenders=lenders)
    known = {} if known is None else known
    seen, gold = list(map(classifier.visible, contrast.true)), split.targets[contrast.rows, contrast.slot]
    watched = list(zip(seen, contrast.slot.tolist(), gold.tolist(), strict=True))
    keys = [("gradient", input_key(encoded), *rest) for encoded, *rest in watched]
    norms = once_each(known, keys, watched, partial(_gradient_norms, classifier))
    before, after = (
        _scored(classifier, inputs, known).scores[range(len(contrast)), contrast.slot]
        for inputs in (contrast.true, contrast.swapped)
    )

    def total(role: Role) -> list[float]:
        return [float(row[np.array(e.roles) == role].sum()) for row, e in zip(norms, seen, strict=True)]

    return pd.DataFrame(
        {
            "example": contrast.rows,
            "label_gradient": total(shown_role(classifier)),
            "text_gradient": total(Role.TEXT),
            "total_gradient": [float(row.sum()) for row in norms],
            "slot": contrast.slot,
            "swapped_to": contrast.wrong,
            "before_swap": before.argmax(axis=1),
            "after_swap": after.argmax(axis=1),
            "swap_follow": contrast.swap_follow(before, after),
        }
    )


def _gradient_norms(classifier: Classifier, watched: Sequence[tuple[Encoded, int, int]]) -> list[NDArray[np.floating]]:
    """For each input, slot and gold class: each token embedding's gradient norm for that class's log-odds.

    The loss's gradient is this one times 1 - p, which underflows once a shortcut makes p nearly 1.
    """
    inputs = [encoded._replace(prefix=0) for encoded, _, _ in watched]  # A shared token's gradient would be a sum.
    slots, gold = np.array([rest for _, *rest in watched]).T
    backbone, by_token = classifier.backbone, classifier.readout.whole_answer
    gold = classifier.label_tokens.cpu().numpy()[gold] if by_token else gold
    norms: dict[int, NDArray[np.floating]] = {}
    embedded: list[Tensor] = []

    def track(module: object, arguments: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    def measure(group: list[int]) -> None:
        batch = [inputs[at] for at in group]
        embedded.clear()
        logits = classifier.logits(batch, full_vocab=by_token)[np.arange(len(group)), slots[group]]
        gradients = torch.autograd.grad(log_odds(logits, gold[group]).sum(), embedded[-len(backbone.embeddings) :])
        sizes = [gradient.float().norm(dim=-1).cpu() for gradient in gradients]
        if not all(values.isfinite().all() for values in (*sizes, logits)):
            raise not_finite("The gradient at the input is not finite")
        if classifier.fast:
            rows = [sizes[0][0, places[backbone.virtual_tokens :]] for places in classifier.fast.line.places]
        else:
            rows = backbone.flat(backbone.pad([classifier.row(encoded, encoded.reads[0]) for encoded in batch]), sizes)
        norms.update(zip(group, map(Tensor.numpy, rows), strict=True))

    with torch.enable_grad(), classifier.evaluating(), classifier.packed(), ExitStack() as hooks:
        for module in set(backbone.embeddings):
            hooks.enter_context(module.register_forward_hook(track))
        in_batches(classifier, inputs, measure, padded=False)
    return [norms[at] for at in range(len(inputs))]


def reply_losses(classifier: Classifier, inputs: Sequence[Encoded]) -> list[NDArray[np.floating]]:
    """The loss of each token of each training input's reply, given all before it."""
    return token_losses(classifier, inputs, list(map(reply_positions, inputs)))


def token_tables(classifier: Classifier, plan: Plan, task: Task, known: Known) -> dict[str, pd.DataFrame]:
    """`alignment` has one text, with attention averaged. `tokens` has that one first, by layer and head."""
    name, stages = specimen_split(plan.prompt, task), list[tuple[Encoded, pd.DataFrame]]()
    split = task.splits[name]
    rows, marking = short_rows(split), classifier.marking
    if marking:
        rows.sort(key=lambda row: not any(marking.present(split.examples[row]).spans.values()))
    for row in rows[:TEXTS]:
        specimen = choose_specimen(plan.prompt, plan.codes, task, classifier.vocabulary, row, classifier.marking)
        if stages and len(specimen.inputs["training"].ids) > MOST_TOKENS:
            break
        table = specimen.table
        if plan.prompt.has_reply:
            table, training = table.assign(loss=np.nan), specimen.inputs["training"]
            (losses,) = reply_losses(classifier, [training])
            table.loc[(table.stage == "training") & (table.position >= training.reply), "loss"] = losses
        for stage, tokens in table.groupby("stage", sort=False):
            stages.append((classifier.visible(specimen.inputs[str(stage)]), tokens.assign(split=name, row=row)))
    inputs = [encoded for encoded, _ in stages]
    weights = once_each(known, [("tokens", input_key(e)) for e in inputs], inputs, partial(_attention, classifier))
    tables = [_attended(classifier, seen, tokens) for seen, (_, tokens) in zip(weights, stages, strict=True)]
    first = pd.concat(tables[:2]).groupby(["stage", "position"], sort=False, as_index=False)
    alignment = first.first().assign(attention=first.attention.mean().attention)
    return {"alignment": alignment[[*table.columns, "attention"]], "tokens": pd.concat(tables)}


def _attended(classifier: Classifier, weights: np.ndarray, tokens: pd.DataFrame) -> pd.DataFrame:
    seen = np.zeros((*weights.shape[:2], len(tokens)), dtype=np.float32)
    seen[..., : tokens.visible.sum()] = weights[..., : tokens.visible.sum()]
    layer, head, position = np.indices(seen.shape).reshape(3, -1)
    numbers = np.array(classifier.backbone.attending_layers)
    return tokens.iloc[position].assign(layer=numbers[layer], head=head, attention=seen.ravel())


class Scoring(NamedTuple):
    """A split's evaluation `inputs`, its class scores in both layouts, and all else that is `known` of it so far.

    Runs that share a fit share these. A run with a reply has class scores only after the gold reply.
    """

    inputs: list[Encoded]
    evaluation: Scored
    training: Scored
    known: Known


def score_layouts(classifier: Classifier, split: Split) -> Scoring:
    inputs, training, known = classifier.encode(split.examples), classifier.as_trained(split.examples), Known()
    evaluation = _scored(classifier, training if classifier.prompt.has_reply else inputs, known)
    return Scoring(inputs, evaluation, _scored(classifier, training, known), known)


def _scored(classifier: Classifier, inputs: Sequence[Encoded], known: Known) -> Scored:
    def by_text(new: list[Encoded]) -> list[tuple[Any, Any]]:
        scores, outside = score_all(classifier, new)
        return [(row, None if outside is None else outside[at]) for at, row in enumerate(scores)]

    keys = [("scores", input_key(classifier.visible(encoded))) for encoded in inputs]
    scores, outside = zip(*once_each(known, keys, inputs, by_text), strict=True)
    return Scored(np.stack(scores), None if outside[0] is None else np.stack(outside))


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
    tables |= token_tables(classifier, plan, task, scorings[next(iter(measures))].known) if probe_rows else {}
    record = Record(**dict(plan), fitting=trained.fitting, measures=measures)
    return files | run_files(record, tables, trained.checkpoints, classifier.method.folder)


def _measure(
    classifier: Classifier, split: Split, scoring: Scoring, probe_rows: int
) -> tuple[Measures, dict[str, pd.DataFrame]]:
    """The summary, and tables with a `row` for each text's place in the split."""
    evaluation, prompt, rows = scoring.evaluation, classifier.prompt, stratified_rows(split, probe_rows)
    is_forced = not lacks_gold_replies(prompt, split)
    summary, tables = (
        _probe(classifier, split, rows if is_forced else rows[:1], scoring.known) if probe_rows else ({}, {})
    )
    if not is_forced:  # The tables keep their columns.
        summary, tables = {}, {name: table.head(0) for name, table in tables.items()}
    predicted = evaluation.predicted
    if classifier.spec.generates:
        predicted, tables["replies"] = _generated(classifier, split, scoring)
        summary["unparsed_share"] = float(np.mean(predicted == NO_LABEL))
    predictions = {
        "row": np.arange(len(split)),
        "gold": split.targets.tolist(),
        "predicted": predicted.tolist(),
        "predicted_in_training_layout": scoring.training.predicted.tolist() if is_forced else None,
        "scores": list(evaluation.scores.reshape(len(split), -1)) if is_forced else None,
    }
    as_trained = f1_scores(split.targets, scoring.training.predicted)["macro_f1"]
    measures = Measures.model_validate(
        {
            **f1_scores(split.targets, predicted),
            **collapse(predicted),
            **chance_level(split.targets),
            **summary,
            "rows": len(split),
            "probed_rows": len(rows) if is_forced else 0,
            "training_layout_f1": as_trained if is_forced else None,
            "truncated_share": np.mean(prompt.are_cut(classifier.vocabulary, split.examples)),
            "outside_share": None if evaluation.outside is None or not is_forced else evaluation.outside.mean(),
        }
    )
    return measures, {"predictions": pd.DataFrame(predictions), **tables}


def _generated(classifier: Classifier, split: Split, scoring: Scoring) -> tuple[Targets, pd.DataFrame]:
    """The classes that the model writes, and its replies beside the gold ones."""
    prompt, vocabulary = classifier.prompt, classifier.vocabulary
    replies = written(classifier, scoring.inputs, scoring.known)
    gold = map(prompt.gold_reply, classifier.as_trained(split.examples), split.targets[:, 0].tolist())
    table = {
        "row": np.arange(len(split)),
        "generated": [prompt.reply_text(vocabulary, ids) for ids in replies],
        "gold": "" if lacks_gold_replies(prompt, split) else [prompt.reply_text(vocabulary, ids) for ids in gold],
        "generated_ids": list(map(list, replies)),
    }
    return parsed(classifier, scoring.inputs, replies), pd.DataFrame(table)


def _probe(
    classifier: Classifier, split: Split, rows: NDArray[np.integer], known: Known
) -> tuple[dict[str, float | None], dict[str, pd.DataFrame]]:
    training = classifier.as_trained(split.examples)
    training = [training[row] for row in rows]
    attention = attention_table(classifier, training, known)
    probed, summary = {"attention": attention}, dict[str, float | None]()
    if classifier.marking or classifier.spec.layout.shows_label:
        probed["label_use"] = use = label_use_table(classifier, split.take(rows), known, lenders=split)
        summary = _label_attention(attention, shown_role(classifier)) | {
            "label_gradient_share": (use.label_gradient / use.total_gradient.clip(lower=1e-30)).mean(),
            "swap_follow": use.swap_follow.mean(),
        }
    if classifier.prompt.has_reply:
        losses = np.concatenate(reply_losses(classifier, training))
        # A marker has the role of a label too, in a column that both the prompt and the reply hold.
        is_label = np.array(
            [part == (Role.LABEL, "") for encoded in training for part in encoded.parts[encoded.reply :]]
        )
        summary["label_loss_share"] = float(losses[is_label].sum() / max(losses.sum(), 1e-30))
        summary["label_token_share"] = float(is_label.mean())
    for table in probed.values():
        table.insert(0, "row", rows[table.pop("example")])
    return {name: value for name, value in summary.items() if pd.notna(value)}, probed


def _label_attention(attention: pd.DataFrame, role: Role) -> dict[str, float | None]:
    # No token has the role if the tokenizer erases the marker, or if it is cut off.
    shares = attention[["attention", "pretrained", "uniform"]].mul(attention.role == role.value, axis=0)
    by_text = shares.groupby([attention.example, attention.layer, attention["head"]]).sum(min_count=1)
    heads = by_text.groupby(["layer", "head"]).mean()
    summary = {
        "label_attention": heads.attention.mean(),
        "label_attention_pretrained": heads.pretrained.mean(),
        "label_attention_uniform": heads.uniform.mean(),
    }
    if heads.attention.max() > 0:
        layer, head = heads.attention.idxmax()
        summary |= {"top_layer": layer, "top_head": head, "top_head_attention": heads.attention.max()}
    return summary
