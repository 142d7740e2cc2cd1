"""The batch of any step, from the seed and the step alone."""

from random import Random
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from labelprobe.data.task import Split
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.spec import RunSpec


class Steps(Protocol):
    """The inputs and the gold classes of each step."""

    per_epoch: int

    def __len__(self) -> int: ...

    def __getitem__(self, step: int) -> tuple[list[Encoded], Tensor]: ...


class Batches:
    """Every layout under one seed gets the same texts at the same step."""

    def __init__(self, spec: RunSpec, prompt: Prompt, vocabulary: Vocabulary, split: Split) -> None:
        self.spec, self.prompt, self.split = spec, prompt, split
        self.texts = prompt.tokenize(vocabulary, split.examples, training=True)
        self.per_epoch = spec.steps(len(split)) // spec.epochs
        self._order = (-1, np.empty(0, dtype=int))

    def __len__(self) -> int:
        return self.per_epoch * self.spec.epochs

    def __getitem__(self, step: int) -> tuple[list[Encoded], Tensor]:
        epoch, at = divmod(step, self.per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, np.random.RandomState([self.spec.seed, epoch]).permutation(len(self.split))
        rows = self._order[1][at * self.spec.batch_size : (at + 1) * self.spec.batch_size]
        gold = self.split.targets[rows].tolist()
        random = Random(f"{self.spec.seed}/{step}")
        inputs = [
            self.prompt.assemble(self.texts[row], self.prompt.draw(target, random, self.texts[row].offered))
            for row, target in zip(rows, gold, strict=True)
        ]
        return inputs, torch.tensor(gold)


class Ready:
    """Inputs that are encoded already, taken once in their order."""

    def __init__(self, inputs: list[Encoded], targets: NDArray[np.integer], size: int) -> None:
        self.inputs, self.targets, self.size = inputs, targets, size
        self.per_epoch = -(-len(inputs) // size)

    def __len__(self) -> int:
        return self.per_epoch

    def __getitem__(self, step: int) -> tuple[list[Encoded], Tensor]:
        rows = slice(step * self.size, (step + 1) * self.size)
        return self.inputs[rows], torch.tensor(self.targets[rows].tolist())
