"""What each layer holds: read by the model's own head (the logit lens), and by a new linear probe."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from labelprobe.data.splits import stratified_rows
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.backbone import editing_output, find_layers, recording
from labelprobe.models.classifier import CPU_TOKENS, Classifier
from labelprobe.models.fastpath import stand_ins
from labelprobe.models.rows import by_budget
from labelprobe.probes.bench import Bench
from labelprobe.probes.contrast import Contrast, distinct, log_odds
from labelprobe.probes.deeper.probe import Unavailable
from perturbations import Role

FITTING_ROWS = 300


def lens_table(bench: Bench, texts: int) -> pd.DataFrame:
    """The gold class's log-odds if the model ended after `layer` layers, by what the input shows."""
    classifier, split, tables = bench.classifier, bench.split, []
    for batch in bench.contrast(texts).batches():
        shown = {"no label": classifier.encode(split.take(batch.rows).examples)}
        if classifier.marking or classifier.spec.layout.shows_class:
            shown |= {"true label": batch.true, "wrong label": batch.swapped}
        for name, inputs in shown.items():
            for layer, scores in enumerate(_lens(classifier, batch, inputs)):
                keys = {"shown": name, "layer": layer}
                tables.append(batch.table(log_odds(scores, batch.gold).cpu(), measure="gold log-odds", **keys))
                right = scores.argmax(dim=-1).cpu().numpy() == batch.gold
                tables.append(batch.table(right, measure="accuracy", **keys))
    return pd.concat(tables)


def linear_probe_table(bench: Bench, texts: int) -> pd.DataFrame:
    """Whether a ridge classifier, fitted on training texts with no label shown, gets each held-out text right."""
    from sklearn.linear_model import RidgeClassifierCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    classifier, train, split = bench.classifier, bench.run.task.splits.get("train"), bench.split
    rows = stratified_rows(split, texts if train else min(texts, len(split) // 2))
    train = train or split.take(np.setdiff1d(np.arange(len(split)), rows))  # A held-out file has no other rows.
    if not len(rows) or len(np.unique(train.targets, axis=0)) < 2:
        raise Unavailable("There are too few texts to fit a probe on some and try it on others.")
    fitting, held_out = (
        train.take(stratified_rows(train, max(FITTING_ROWS, classifier.prompt.choices))),
        split.take(rows),
    )
    inputs = classifier.encode([*fitting.examples, *held_out.examples])
    targets = fitting.targets if classifier.prompt.slots > 1 else fitting.targets[:, 0]
    tables = []
    for model, weights in (("trained", nullcontext()), ("pretrained", classifier.method.untrained())):
        if weights is None:
            continue
        with weights, stand_ins(classifier.backbone):
            features = _features(classifier, inputs).numpy().astype(np.float64)
        for layer, at in np.ndindex(features.shape[1:3]):
            known, new = np.split(features[:, layer, at], [len(fitting)])
            ridge = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 5, 6))).fit(known, targets)
            right = (ridge.predict(new).reshape(held_out.targets.shape) == held_out.targets).all(axis=1)
            keys = {"model": model, "site": ("read position", "text")[at], "layer": layer, "measure": "accuracy"}
            tables.append(pd.DataFrame({"row": rows, **keys, "value": right.astype(float)}))
    return pd.concat(tables)


def _layers(classifier: Classifier) -> nn.ModuleList:
    if (layers := find_layers(classifier.backbone.model)) is None:
        raise Unavailable("This model has no plain stack of layers.")
    return layers


def _lens(classifier: Classifier, contrast: Contrast, inputs: Sequence[Encoded]) -> list[Tensor]:
    layers = _layers(classifier)
    groups = [encoded.reads[slot] for encoded, slot in zip(inputs, contrast.slot, strict=True)]
    texts, positions = zip(*((text, position) for text, group in enumerate(groups) for position in group), strict=True)
    with recording(layers, lambda states: states[list(texts), list(positions)]) as states:
        expected = contrast.scores(classifier, inputs)
    # One-token inputs carry each state through whatever this model does after its last layer.
    token = Encoded(classifier.backbone.sample_ids(1), (Role.TEXT,), ((0,),) * classifier.prompt.slots)
    by_layer = []
    for state in states:
        with editing_output(layers[-1], lambda _, state=state: state[:, None]):  # type: ignore[misc]
            logits = classifier.logits([token._replace(offered=inputs[at].offered) for at in texts])[
                np.arange(len(texts)), contrast.slot[list(texts)]
            ]
        by_layer.append(
            distinct(classifier, torch.stack([part.mean(0) for part in logits.split(list(map(len, groups)))]))
        )
    if not torch.allclose(by_layer[-1], expected, rtol=1e-4, atol=1e-3):
        raise Unavailable("The lens at the last layer does not give this model's own scores.")
    return by_layer


def _features(classifier: Classifier, inputs: Sequence[Encoded]) -> Float[Tensor, "text layer site hidden"]:
    """The mean state at the read positions, and over the text."""
    features: dict[int, Tensor] = {}
    for group in by_budget([len(encoded.ids) for encoded in inputs], CPU_TOKENS, padded=True):
        batch = [inputs[at] for at in group]
        sites = torch.zeros(len(batch), 2, max(len(encoded.ids) for encoded in batch))
        for (reads, text), encoded in zip(sites, batch, strict=True):
            reads[[position for positions in encoded.reads for position in positions]] = 1
            text[: len(encoded.roles)] = torch.tensor([role is Role.TEXT for role in encoded.roles])
        sites /= sites.sum(dim=-1, keepdim=True).clamp(min=1)
        with recording(_layers(classifier), lambda states, sites=sites: sites @ states.float().cpu()) as pooled:  # type: ignore[misc]
            classifier.logits(batch)
        features |= dict(zip(group, torch.stack(pooled, dim=1), strict=True))
    return torch.stack([features[at] for at in range(len(inputs))])
