"""Whether the class can still be read from the text: a ridge classifier on each layer's states."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from labelprobe.data.splits import stratified_rows
from labelprobe.plots.mechanism import plot_linear_probe
from labelprobe.probing.probe import Probe, Unavailable, label_noun, means
from labelprobe.store.run import Run
from perturbations import Role
from perturbations.errors import option

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from labelprobe.encoding.prompt import Encoded
    from labelprobe.probing.bench import Bench


FITTING_ROWS = 300
MARGIN = 0.05  # The loss of accuracy below which the task counts as still there.
LEAST_LEAD = 0.1  # Of the probe over the run's own head, for the class to count as readable.


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """Whether a ridge classifier, fitted on training texts with no label shown, gets each held-out text right."""
    from sklearn.linear_model import RidgeClassifierCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from labelprobe.models.fastpath import stand_ins

    classifier, train, split = bench.classifier, bench.run.task.splits.get("train"), bench.split
    rows = stratified_rows(split, texts if train else min(texts, len(split) // 2))
    train = train or split.take(np.setdiff1d(np.arange(len(split)), rows))  # A held-out file has no other rows.
    if not len(rows) or len(np.unique(train.targets, axis=0)) < 2:
        raise Unavailable("too-few-to-fit")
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
            features = _features(bench, inputs).numpy()
        for layer, at in np.ndindex(features.shape[1:3]):
            known, new = np.split(features[:, layer, at].astype(np.float64), [len(fitting)])
            ridge = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 5, 6))).fit(known, targets)
            right = (ridge.predict(new).reshape(held_out.targets.shape) == held_out.targets).all(axis=1)
            keys = {"model": model, "site": ("read position", "text")[at], "layer": layer, "measure": "accuracy"}
            tables.append(pd.DataFrame({"row": rows, **keys, "value": right.astype(float)}))
    return pd.concat(tables)


def _features(bench: Bench, inputs: Sequence[Encoded]) -> Float[Tensor, "text layer site hidden"]:
    """The mean state at the read positions, and over the text unless that is in another stack."""
    import torch

    from labelprobe.models.backbone import recording
    from labelprobe.models.classifier import CPU_TOKENS
    from labelprobe.models.rows import by_budget
    from labelprobe.probing.contrast import from_end

    def pool(sites: Tensor, states: Tensor) -> Tensor:
        return sites @ states[:, -sites.shape[-1] :].float().cpu()

    features: dict[int, Tensor] = {}
    for group in by_budget([len(encoded.ids) for encoded in inputs], CPU_TOKENS, padded=True):
        batch = [inputs[at] for at in group]
        members = [[[at for positions in encoded.reads for at in positions] for encoded in batch]]
        if not bench.classifier.prompt.architecture.has_target:
            members.append([[at for at, role in enumerate(encoded.roles) if role is Role.TEXT] for encoded in batch])
        sites = torch.zeros(len(batch), len(members), max(len(encoded.ids) - encoded.target for encoded in batch))
        for site, positions in enumerate(members):
            for text, places in enumerate(from_end(batch, positions)):
                sites[text, site, places] = 1
        sites /= sites.sum(dim=-1, keepdim=True).clamp(min=1)
        with recording(bench.layers, partial(pool, sites)) as pooled:
            bench.classifier.logits(batch)
        features |= dict(zip(group, torch.stack(pooled, dim=1), strict=True))
    return torch.stack([features[at] for at in range(len(inputs))])


def _summarize(per_text: pd.DataFrame) -> pd.DataFrame:
    """The trained model's rows also get their paired difference from the pretrained model's."""
    table = means("measure", "model", "site", "layer")(per_text)
    right = per_text.pivot(index=["site", "layer", "row"], columns="model", values="value")
    if "pretrained" not in right:
        return table
    changes = (right.trained - right.pretrained).groupby(["site", "layer"]).apply(_paired_interval).unstack()
    return table.merge(changes.assign(model="trained").reset_index(), how="left")


def _paired_interval(changes: pd.Series) -> pd.Series:
    """Agresti and Min's 95% interval. Unlike a bootstrap's, it has a width where all of a few texts agree."""
    gained, lost, texts = (changes > 0).sum() + 0.5, (changes < 0).sum() + 0.5, len(changes) + 2
    middle, half = (gained - lost) / texts, 1.96 * (gained + lost - (gained - lost) ** 2 / texts) ** 0.5 / texts
    return pd.Series({"change": changes.mean(), "change_low": middle - half, "change_high": middle + half})


def _describe(run: Run, table: pd.DataFrame) -> str:
    last = table[(table.layer == table.layer.max()) & (table.site == "read position")].set_index("model")
    head, trained = run.record.measures[table.attrs["split"]].accuracy, last.loc["trained"]
    readable = trained.low > head + LEAST_LEAD
    start = (
        f"With no {label_noun(run)} shown, a linear probe on the last layer's read position gets "
        f"{trained.value:.0%} right"
    )
    if "pretrained" not in last.index:
        return f"{start}, and the model's own head {head:.0%}." if readable else ""
    if not readable and trained.change_high >= 0:
        return ""
    change = f"{100 * trained.change_low:+.0f} to {100 * trained.change_high:+.0f} points on the same texts"
    points = f"{100 * MARGIN:.0f} points"
    if readable and trained.change_low > -MARGIN:
        lost = f"only the readout is lost, as the probe has lost under {points}"
    elif trained.change_high < 0:
        lost = "training has also cost some of the task"
    else:
        lost = f"it cannot be told whether the probe has lost {points} or more; raise {option('texts')}"
    start += f" ({last.value['pretrained']:.0%} before training)"
    return f"{start}, and the run's own head {head:.0%}: {lost} ({change})."


PROBE = Probe(
    "linear_probe",
    "Linear probe",
    "How well a simple classifier (ridge) can read the class from each layer's states, with no label in the input, "
    "before and after training. Bands are 95% intervals over texts.",
    measure=_measure,
    summarize=_summarize,
    draw=plot_linear_probe,
    describe=_describe,
    texts=200,
)
