"""The alignment checked on the model: does a gradient reach the label, and does a swapped label get followed?"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from labelprobe.data.task import Split
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier
from labelprobe.models.errors import RunError
from labelprobe.models.scoring import in_batches, score_all
from labelprobe.probes.contrast import Contrast, log_odds
from perturbations import Role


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
            raise RunError("The gradient at the input is not finite. Lower --lr, or use --dtype float32.")
        scores[group] = (logits[:, classifier.label_tokens] if by_token else logits).detach().cpu().numpy()
        for at, row in zip(group, gradient.numpy(), strict=True):
            norms[at] = row[: len(inputs[at].ids)]

    embeddings = classifier.backbone.model.get_input_embeddings()
    with torch.enable_grad(), classifier.evaluating(), embeddings.register_forward_hook(track):
        in_batches(classifier, inputs, measure, padded=True)
    return norms, scores
