"""A few lines of the batches, put through the model as cheaply as is faithful to training."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from labelprobe.auditing.examples import Supervised
from labelprobe.auditing.subject import Subject
from labelprobe.models.layers import editing_output
from perturbations import InputError

MOST_LINES, TOKEN_BUDGET = 4, 512


def few(lines: Sequence[list[Supervised]]) -> Iterator[list[Supervised]]:
    """From both ends of the list in turn, as long as the budget lasts."""
    spent = 0
    for at in range(min(MOST_LINES, len(lines))):
        line = lines[-(at + 1) // 2 if at % 2 else at // 2]
        yield line
        spent += sum(len(example.ids) for example in line[:2])
        if spent > TOKEN_BUDGET:
            return


def line_of(example: Supervised, start: int = 0, end: int | None = None) -> dict[str, Any]:
    """The example's line as a batch of one, with every key, cut to the tokens from `start` to `end`."""
    lines, full = example.batch.values["input_ids"].shape
    width = (end or full) - start
    values = {}
    for key, value in example.batch.values.items():
        if key.startswith("cu_seq_lens"):  # These count through all lines of the batch.
            value = (value - example.line * full - start).clamp(0, width).unique()
        elif key == "position_ids" and value.ndim == 3:  # Qwen-VL has an axis before the batch's.
            value = value[:, example.line : example.line + 1, start:end]
        elif isinstance(value, Tensor) and value.ndim:
            value = value[example.line : example.line + 1] if len(value) == lines else value
            for axis in range(1, value.ndim):
                value = value.narrow(axis, start, width) if value.shape[axis] == full else value
        values[key] = value
    return values


def logits_of(subject: Subject, values: Mapping[str, Any], example: Supervised) -> Tensor:
    try:
        logits = subject.logits(values)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"The model cannot run row {example.row} ({len(example.ids):,} tokens): {first_line(error)}"
        ) from error
    if not logits.isfinite().all():
        raise InputError(f"The model's logits for row {example.row} are not finite, so nothing can be judged.")
    return logits


@torch.no_grad()
def logits_at(
    subject: Subject, values: Mapping[str, Any], example: Supervised, places: list[int], line: int = 0
) -> Tensor:
    """A language model's, at these places alone: a long row's logits would take gigabytes."""

    def narrow(_: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return (arguments[0][line : line + 1, places], *arguments[1:])

    with subject.base.get_output_embeddings().register_forward_pre_hook(narrow):
        logits = logits_of(subject, values, example)
    return logits[0] if logits.shape[:2] == (1, len(places)) else logits[line, places]


@contextmanager
def last_states(subject: Subject) -> Iterator[list[Tensor]]:
    """The last layer's output in each pass, as a leaf to take gradients at. Empty if the layers cannot be found."""
    kept: list[Tensor] = []

    def track(states: Tensor) -> Tensor:
        kept.append(states.detach().requires_grad_())
        return kept[-1].clone()

    with torch.enable_grad():
        if subject.layers is None:
            yield kept
        else:
            with editing_output(subject.layers[-1], track):
                yield kept


def places_reached(gradient: Tensor) -> list[int]:
    """The positions of a batch of one at which the states have a gradient."""
    return gradient.abs().sum(dim=-1).reshape(-1, gradient.shape[-2]).sum(dim=0).nonzero()[:, 0].tolist()


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
