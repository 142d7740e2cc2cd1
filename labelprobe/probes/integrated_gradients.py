"""Integrated Gradients of the gold class's log-odds, from the vocabulary's mean embedding to each token's."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from labelprobe.models.classifier import CPU_TOKENS, Classifier
from labelprobe.models.fastpath import stand_ins
from labelprobe.probes.bench import Bench
from labelprobe.probes.contrast import Contrast, log_odds
from perturbations import Role

STEPS = (16, 48, 144)
RELATIVE_ERROR, ABSOLUTE_ERROR = 0.05, 0.05


def attribution_table(bench: Bench, texts: int) -> pd.DataFrame:
    """A row for each token, with the true label shown. `total` is what a text's attributions should sum to."""
    classifier, contrast = bench.classifier, bench.contrast(texts)
    embeddings = classifier.backbone.model.get_input_embeddings()
    with torch.no_grad():
        # A zero vector would do badly: a normalised stream jumps as soon as it leaves zero.
        mean = embeddings(torch.arange(classifier.vocabulary.rows, device=classifier.backbone.device)).mean(dim=0)
    with stand_ins(classifier.backbone):
        return pd.concat(_attribute(classifier, contrast.take([at]), mean) for at in range(len(contrast)))


def _attribute(classifier: Classifier, pair: Contrast, mean: Tensor) -> pd.DataFrame:
    from captum.attr import IntegratedGradients

    (encoded,) = pair.true
    embeddings = classifier.backbone.model.get_input_embeddings()

    def forward(embedded: Tensor) -> Tensor:
        copies = pair.take([0] * len(embedded))
        with embeddings.register_forward_hook(lambda *_: embedded.clone()):
            return log_odds(copies.scores(classifier, copies.true), copies.gold)

    with torch.no_grad():
        actual = embeddings(torch.tensor([encoded.ids], device=mean.device))
        special = torch.tensor([role is Role.SPECIAL for role in encoded.roles], device=mean.device)
        baseline = torch.where(special[:, None], actual, mean)
        total = float(forward(actual) - forward(baseline))
    for steps in STEPS:
        with torch.enable_grad():
            attributed = IntegratedGradients(forward).attribute(
                actual, baseline, n_steps=steps, internal_batch_size=max(1, CPU_TOKENS // len(encoded.ids))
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
