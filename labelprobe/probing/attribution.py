"""What the prediction rests on: Integrated Gradients of the gold class's log-odds, from the mean embedding."""

from __future__ import annotations

from contextlib import ExitStack
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from labelprobe.plots.mechanism import plot_attribution
from labelprobe.probing.probe import Probe, label_noun, label_role, means
from labelprobe.store.run import Run
from perturbations import Role

if TYPE_CHECKING:
    from torch import Tensor

    from labelprobe.models.classifier import Classifier
    from labelprobe.probing.bench import Bench
    from labelprobe.probing.contrast import Contrast


STEPS = (16, 48, 144)  # Each is tried if a text's attributions did not add up with fewer.
RELATIVE_ERROR, ABSOLUTE_ERROR = 0.05, 0.05
TOKENS_AT_ONCE = 4096  # Of the vocabulary, whose embeddings would be a second copy of that matrix.


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """A row for each token, with the true label shown. `total` is what a text's attributions should sum to."""
    import torch

    from labelprobe.models.fastpath import stand_ins

    classifier, contrast = bench.classifier, bench.contrast(texts)
    tokens = torch.arange(classifier.vocabulary.rows, device=classifier.backbone.device)
    # A zero vector would do badly: a normalised stream jumps as soon as it leaves zero.
    centres = [
        torch.stack([module(some).float().sum(dim=0) for some in tokens.split(TOKENS_AT_ONCE)]).sum(dim=0) / len(tokens)
        for module in classifier.backbone.embeddings
    ]
    with stand_ins(classifier.backbone):
        return pd.concat(_attribute(classifier, contrast.take([at]), centres) for at in range(len(contrast)))


def _attribute(classifier: Classifier, pair: Contrast, centres: list[Tensor]) -> pd.DataFrame:
    """`centres` has the mean embedding of each of the model's stacks."""
    import torch
    from captum.attr import IntegratedGradients

    from labelprobe.probing.contrast import held_tokens, log_odds

    (encoded,), modules, device = pair.true, classifier.backbone.embeddings, centres[0].device
    lengths = [length for length in (encoded.target, len(encoded.ids) - encoded.target) if length]

    def forward(embedded: Tensor) -> Tensor:
        copies, stacks = pair.take([0] * len(embedded)), cycle(embedded.split(lengths, dim=1))

        def put(module: object, arguments: object, output: Tensor) -> Tensor:
            given = next(stacks).to(output)
            return torch.cat([output[:, : -given.shape[1]], given], dim=1)  # Virtual tokens come first, and stay.

        with ExitStack() as hooks:
            for module in set(modules):
                hooks.enter_context(module.register_forward_hook(put))
            return log_odds(copies.scores(classifier, copies.true), copies.gold)

    with torch.no_grad():
        ids = torch.tensor([encoded.ids], device=device).split(lengths, dim=1)
        actual = torch.cat([module(some).float() for module, some in zip(modules, ids, strict=True)], dim=1)
        mean = torch.cat([mean.expand(length, -1) for mean, length in zip(centres, lengths, strict=True)])
        special = torch.tensor([role is Role.SPECIAL for role in encoded.roles], device=device)
        baseline = torch.where(special[:, None], actual, mean)
        total = float(forward(actual) - forward(baseline))
    at_once = max(1, held_tokens(classifier) // len(encoded.ids))
    for steps in STEPS:
        with torch.enable_grad():
            attributed = IntegratedGradients(forward).attribute(
                actual, baseline, n_steps=steps, internal_batch_size=at_once
            )
        values = attributed[0].sum(dim=-1).detach().cpu().numpy().astype(np.float64)
        error = values.sum() - total
        if complete := abs(error) <= max(ABSOLUTE_ERROR, RELATIVE_ERROR * abs(total)):
            break
    return pd.DataFrame(
        {
            "row": pair.rows[0],
            "position": range(len(values)),
            "token": classifier.vocabulary.tokens(encoded.ids),
            "role": [role.value for role in encoded.roles],
            "field": [field for _, field in encoded.parts],
            "value": values,
            "total": total,
            "error": error,
            "steps": steps,
            "complete": complete,
        }
    )


def _by_role(tokens: pd.DataFrame) -> pd.DataFrame:
    """Texts whose attributions do not add up stay in, and `incomplete` counts them."""
    sums = tokens.groupby(["row", "role"], sort=False).value.sum().reset_index()
    sizes = sums.value.abs()
    shares = sums.assign(value=sizes / sizes.groupby(sums.row).transform("sum"), measure="share")
    table = means("measure", "role")(pd.concat([sums.assign(measure="log-odds"), shares]))
    if "field" in tokens and tokens.field[tokens.field != ""].nunique() > 1:
        table = pd.concat([table.assign(field=""), _by_field(tokens)], ignore_index=True)
    return table.assign(incomplete=tokens.row[~tokens.complete].nunique())


def _by_field(tokens: pd.DataFrame) -> pd.DataFrame:
    sizes = tokens.groupby(["row", "role", "field"], sort=False).value.sum().abs()
    shares = (sizes / sizes.groupby("row").transform("sum")).reset_index().assign(measure="share by field")
    return means("measure", "role", "field")(shares[shares.field != ""])


def _describe(run: Run, table: pd.DataFrame) -> str:
    shares = table[table.measure == "share"].set_index("role")
    if not {label_role(run).value, "text"} <= set(shares.index):
        return ""
    incomplete, texts = shares.incomplete.iloc[0], shares.texts.max()
    doubt = f"; on {incomplete} of {texts} texts the attributions do not add up" if incomplete else ""
    label, text = shares.value[label_role(run).value], shares.value["text"]
    return (
        f"The {label_noun(run)} gets {label:.0%} of the attribution, the text {text:.0%} and the fixed words the "
        f"rest{doubt}."
    )


PROBE = Probe(
    "attribution",
    "Attribution",
    "How much each part of the input adds to the right answer. It is measured as Integrated Gradients of that class's "
    "log-odds (the logarithm of its odds), with the true label shown, summed by role. Fixed words get a share, since "
    "the model needs them to answer at all. Lines are 95% intervals over texts. A text is incomplete if its "
    "attributions miss their total by over 5% at the most steps.",
    measure=_measure,
    summarize=_by_role,
    draw=plot_attribution,
    describe=_describe,
    texts=10,
)
