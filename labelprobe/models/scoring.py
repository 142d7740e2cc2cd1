"""Scores for many texts: dropout off, memory bounded, and never a number that is not finite."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from labelprobe.data.task import Task
from labelprobe.encoding.pretrained import Pretrained
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.models.classifier import Classifier
from labelprobe.models.errors import RunError, is_out_of_memory

CPU_TOKENS = 1024  # Larger batches fall out of the processor's cache and run slower.


class Scored(NamedTuple):
    """`outside` marks the slots where the whole vocabulary's best token is no label; only under a full-vocab loss."""

    scores: NDArray[np.float32]
    outside: NDArray[np.bool_] | None

    @property
    def predicted(self) -> NDArray[np.integer]:
        return self.scores.argmax(axis=-1)


def score_all(classifier: Classifier, inputs: Sequence[Encoded], plain: bool = False) -> Scored:
    """`plain` runs the padded pass on whole inputs, as probes do."""
    full_vocab = classifier.spec.loss == "full-vocab"
    scores = np.empty((len(inputs), classifier.prompt.slots, classifier.prompt.choices), dtype=np.float32)
    outside = np.zeros(scores.shape[:2], dtype=bool)
    if not plain:
        inputs = [classifier.visible(encoded) for encoded in inputs]

    def score(group: list[int]) -> None:
        batch = [inputs[at] for at in group]
        if full_vocab:
            logits = classifier.logits(batch, full_vocab=True)
            outside[group] = ~torch.isin(logits.argmax(dim=-1), classifier.label_tokens).cpu().numpy()
            scores[group] = classifier.offered(logits[..., classifier.label_tokens], batch).cpu().numpy()
        else:
            scores[group] = classifier.scores(batch).cpu().numpy()

    with torch.no_grad(), classifier.evaluating(), nullcontext() if plain else classifier.packed():
        in_batches(classifier, inputs, score, padded=plain)
    if not np.isfinite(scores).all():
        raise RunError("The model's scores are not finite. Lower --lr, or use --dtype float32.")
    return Scored(scores, outside if full_vocab else None)


def in_batches(
    classifier: Classifier, inputs: Sequence[Encoded], work: Callable[[list[int]], None], padded: bool
) -> None:
    """Call `work` on groups of indices, halving a group that does not fit in memory."""
    budget = classifier.spec.micro_batch_tokens
    if classifier.backbone.device.type == "cpu":
        budget = min(budget, CPU_TOKENS)
    groups = classifier.batches(inputs, budget, padded)
    while groups:
        group = groups.pop()
        try:
            work(group)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(group) == 1:
                raise
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]


def longest_input(prompt: Prompt, text_lengths: Sequence[int]) -> int:
    """The most tokens that the fast path will be given for texts of these lengths."""
    answer = max(map(prompt.forced, range(prompt.choices)))
    return (
        max(len(prompt.visible(encoded)) for encoded in prompt.every_form(()))
        + min(max(text_lengths), prompt.room)
        + answer
    )


def longest_in(task: Task, prompt: Prompt, pretrained: Pretrained) -> int:
    """The longest input of a task, in either layout."""
    examples = [example for split in task.splits.values() for example in split.examples]
    tokenized = (prompt.tokenize(pretrained.vocabulary, examples, training) for training in (True, False))
    return longest_input(prompt, [len(ids) for layout in tokenized for ids in layout])
