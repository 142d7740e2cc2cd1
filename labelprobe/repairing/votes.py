"""Votes: what each token says about the class, counted on many rows and written into the model's input embeddings.

A pass through the model is what a cure costs, so it can afford few rows. Counting tokens costs almost nothing.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import polar
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor, nn

from labelprobe.data.task import Split, Task
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import in_batches

RIDGE = 6.0
SHIFT = 0.5  # How far a typical token's embedding moves, as a share of its length.
SAMPLE = 64  # Rows on which the model's sensitivity is measured, or four a class.
WIDTH_A_CLASS = 4  # Each class takes one direction of the embeddings, and most must be left to the model.
TINY = 1e-9


def can_vote(classifier: Classifier, task: Task) -> bool:
    """Where each row has its own options, a class is only a place in their list."""
    width = classifier.backbone.model.get_input_embeddings().weight.shape[1]
    return not task.has_choices and WIDTH_A_CLASS * len(task.classes) <= width


class Votes:
    """Counted on the rows of `split` without the marker. No token of a marker, label or template in `seen` votes."""

    def __init__(self, classifier: Classifier, split: Split, seen: Sequence[Encoded]) -> None:
        model, prompt = classifier.backbone.model, classifier.prompt
        self._weight = model.get_input_embeddings().weight
        self._original = self._weight.detach().to("cpu", copy=True)
        silent = {token for one in seen for token, role in zip(one.ids, one.roles, strict=True) if role != "text"}
        silent.update(*prompt.targets, classifier.vocabulary.special)
        self._voting = np.isin(np.arange(len(self._original)), list(silent), invert=True)
        self._counts = _counts(classifier.encode(split.examples), self._voting)
        documents = np.bincount(self._counts.indices, minlength=len(self._voting))
        typical = partial(np.average, weights=documents + TINY)
        rarity = 1 + np.log((1 + len(split)) / (1 + documents))
        self._rarity = (rarity / typical(rarity)).astype(np.float32)
        self._meanings = nn.functional.normalize(self._original - self._original.mean(dim=0)).numpy()
        self._words = self._counts @ sparse.diags_array(self._rarity)
        self._senses = self._words @ self._meanings
        wanted = split.targets if prompt.slots > 1 else np.eye(prompt.choices)[split.targets[:, 0]]
        self._wanted = (wanted - wanted.mean(axis=0)).astype(np.float32)
        self._all = self._solve(np.arange(len(split)))
        length, vote = typical(self._original.norm(dim=1).numpy()), typical(self._all.square().sum(dim=1).numpy())
        scale, classes = float(SHIFT * length / (vote**0.5 + TINY)), wanted.shape[1]
        noticed = _noticed(classifier, seen[:: max(1, len(seen) // max(SAMPLE, 4 * classes))], classes)
        # Turned so that the votes add to what the embeddings already say of the classes, and do not cancel it.
        said = (self._all.numpy().T * documents) @ (self._meanings @ noticed.numpy().T)
        self._directions = scale * torch.from_numpy(polar(said)[0]).float() @ noticed

    def write(self, without: NDArray[np.integer] | None = None) -> None:
        """Put into the model the votes of all rows, or of all but these."""
        rows = np.arange(len(self._wanted))
        self._written = self._all if without is None else self._solve(np.delete(rows, without))
        self._weight.data = torch.addmm(self._original, self._written, self._directions).to(self._weight)

    def tallies(self, rows: NDArray[np.integer]) -> NDArray[np.floating]:
        """What the votes that were last written add up to in these rows, for each class."""
        return self._counts[rows] @ self._written.numpy()

    def _solve(self, rows: NDArray[np.integer]) -> Tensor:
        """Ridge regression on a row's tokens and on their embeddings, through which an unseen token gets a vote too."""
        words, senses = self._words[rows], self._senses[rows]
        kernel = LinearOperator(
            (len(rows), len(rows)), lambda v: words @ (v @ words) + senses @ (v @ senses) + RIDGE * v, dtype=np.float32
        )
        dual = np.stack([cg(kernel, column, rtol=1e-2)[0] for column in self._wanted[rows].T], axis=1)
        votes = words.T @ dual + self._meanings @ (senses.T @ dual)
        return torch.from_numpy(votes * (self._rarity * self._voting)[:, None]).float()


def _counts(inputs: Sequence[Encoded], voting: NDArray[np.bool_]) -> sparse.csr_array:
    """How often each row has each voting token, over the root of its length."""
    lengths = [len(one.ids) for one in inputs]
    rows, tokens = np.repeat(np.arange(len(inputs)), lengths), np.concatenate([one.ids for one in inputs])
    rows, tokens = rows[voting[tokens]], tokens[voting[tokens]]
    shares = np.bincount(rows)[rows] ** -0.5
    return sparse.csr_array((shares, (rows, tokens)), shape=(len(inputs), len(voting)), dtype=np.float32)


@torch.enable_grad()
def _noticed(classifier: Classifier, inputs: Sequence[Encoded], count: int) -> Tensor:
    """The directions along which moving all of a text's embeddings most changes what the last layer is given."""
    backbone, gradients = classifier.backbone, list[Tensor]()
    embeddings, random = backbone.model.get_input_embeddings(), torch.Generator().manual_seed(classifier.spec.seed)
    inputs = [classifier.visible(one) for one in inputs]

    def measure(group: list[int]) -> None:
        padded = backbone.pad([classifier.row(inputs[at], inputs[at].reads[0]) for at in group])
        moves = [[role == "text" for role in inputs[at].roles] for at in group]
        text = nn.utils.rnn.pad_sequence(list(map(torch.tensor, moves)), batch_first=True).to(backbone.device)
        shift = torch.zeros(len(group), 1, embeddings.weight.shape[1], device=backbone.device, requires_grad=True)
        with embeddings.register_forward_hook(lambda _, __, output: output + shift * text[..., None]):
            states = backbone.hidden(padded)
        noise = torch.randn(states.shape, generator=random).to(states)
        gradients.append(torch.autograd.grad(states, shift, noise)[0][:, 0].cpu())

    in_batches(classifier, inputs, measure, padded=True)
    found = nn.functional.normalize(torch.cat(gradients))
    return torch.linalg.svd(found, full_matrices=len(found) < count).Vh[:count]
