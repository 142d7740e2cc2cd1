"""The loss that training will use, held against the cross-entropy of the model's logits on one row.

Its gradient shows which positions it reads, whatever weights or smoothing it has. Its value shows whether it is plain.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import isclose
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from labelprobe.auditing.diagram import diagram
from labelprobe.auditing.examples import Supervised, by_line
from labelprobe.auditing.lines import first_line, last_states, line_of, logits_at, logits_of, places_reached
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import IGNORED

MOST_TARGETS = 16
LAGS = (1, 0, 2, -1, 3)
MEND = "Give the logits and the labels to the loss as they are, and let exactly one step shift them."


class LossCheck(NamedTuple):
    """With `reads_in_place`, a causal model's loss shifts nothing, and each label stands where it is predicted."""

    finding: Finding | None = None
    unchecked: str | None = None
    reads_in_place: bool = False


class _Pass(NamedTuple):
    """`reads` are the positions whose last state reaches the loss, and `raised` the logit that it raises at each."""

    value: float
    reads: list[int] | None
    raised: Tensor | None


def check_loss(subject: Subject, examples: Sequence[Supervised]) -> LossCheck:
    lines = [line for line in by_line(examples) if not line[0].batch.has_media and _targets(subject, line[0])]
    if not lines or subject.has_stand_in_head:
        return LossCheck(unchecked="the loss")
    line = min(lines, key=lambda line: len(line[0].ids))
    example, targets = line[0], _targets(subject, line[0])
    values = line_of(example, end=int(example.positions[-1]) + 1 if len(line) > 1 else None)
    if not subject.classifies:
        values |= {
            key: _only(values[key], targets, lag) for key, lag in (("labels", 0), ("shift_labels", 1)) if key in values
        }
    try:
        ran = _run(subject, values)
    except Exception as error:  # It is the user's code, and may need what only a real step has.
        return LossCheck(unchecked=f"the loss, which failed on row {example.row} alone ({first_line(error)})")

    places = list(targets)
    reads = [place - subject.shift for place in places]
    if not subject.classifies and ran.reads is not None and ran.reads != reads:
        width = values["input_ids"].shape[1]
        lag = next((k for k in LAGS if ran.reads == [at - k for at in places if at - k < width]), None)
        holds_own_tokens = all(example.whole_line[place] == target for place, target in targets.items())
        if lag == 0 and not holds_own_tokens:
            return _check_value(subject, examples, example, values, ran, places)._replace(reads_in_place=True)
        if ran.reads and (lag is not None or set(ran.reads).isdisjoint(reads)):
            return LossCheck(_read_elsewhere(subject, examples, example, ran.reads, lag))
        return LossCheck(unchecked="what the loss rewards (it reads other positions than those that have labels)")
    return _check_value(subject, examples, example, values, ran, reads)


def _check_value(
    subject: Subject,
    examples: Sequence[Supervised],
    example: Supervised,
    values: dict[str, Any],
    ran: _Pass,
    reads: list[int],
) -> LossCheck:
    if subject.classifies:
        with torch.no_grad():
            logits = logits_of(subject, values, example)
    else:
        logits = logits_at(subject, values, example, reads)
    targets = torch.tensor(list(_targets(subject, example).values()), device=logits.device)

    def equals(plain: Tensor) -> bool:
        tolerance = 2e-2 if subject.rounds_coarsely else 1e-4
        return any(isclose(ran.value, float(plain) * n, rel_tol=tolerance, abs_tol=1e-4) for n in (1, len(targets)))

    if subject.classifies and (len(example.labels) > 1 or subject.regresses):
        if len(targets) != logits.numel():
            return LossCheck(unchecked="what the loss rewards (the labels are not one for each of the logits)")
        plain = (mse_loss if subject.regresses else binary_cross_entropy_with_logits)(logits[0], targets.float())
    else:
        plain = cross_entropy(logits, targets.long())
        raised = None if ran.raised is None or len(ran.raised) <= reads[-1] else ran.raised[reads].to(logits.device)
        if raised is not None and (raised != targets).any() and equals(cross_entropy(logits, raised)):
            names = [f"class {int(ids)}" if subject.classifies else subject.quote(ids) for ids in (raised, targets)]
            message = f"In row {example.row} the loss rewards {names[0]}, where the labels say {names[1]}."
            return LossCheck(Finding("misaligned", message, MEND, rows_of(examples)))
    if equals(plain):
        return LossCheck(unchecked="which positions the loss reads" if ran.reads is None else None)
    found = f"on row {example.row} it is {ran.value:.4g}, and the plain loss of the logits {float(plain):.4g}"
    return LossCheck(unchecked=f"what the loss rewards ({found})")


def _read_elsewhere(
    subject: Subject, examples: Sequence[Supervised], example: Supervised, reads: list[int], lag: int | None
) -> Finding:
    targets = _targets(subject, example)
    if subject.causal and lag in (0, 2):
        cause = (
            "shifts twice, so the model learns to skip a token"
            if lag
            else "does not shift, so the model learns to copy"
        )
    else:
        cause = "is taken at the wrong positions"
    first = min(targets)
    message = (
        f"The loss {cause}: in row {example.row} the label at token {first} is scored from position {reads[0]}, "
        f"though position {first - subject.shift} predicts it."
    )
    mend = MEND if subject.causal else "Give the logits and the labels to the loss as they are, with no shift."
    read = {at: subject.token(target).strip() for at, target in zip(reads, targets.values(), strict=False)}
    drawn = diagram(subject, f"row {example.row}", example.whole_line, read, targets)
    return Finding("misaligned", message, mend, rows_of(examples), drawn)


def _targets(subject: Subject, example: Supervised) -> dict[int, Any]:
    """The last few, by their place in the line. None is at its very start, where a shift would lose it."""
    if subject.classifies:
        return {} if IGNORED in example.labels else dict(enumerate(example.labels))
    pairs = zip(example.positions.tolist(), example.labels, strict=True)
    return dict([(place, label) for place, label in pairs if label != IGNORED and place >= max(LAGS)][-MOST_TARGETS:])


def _only(labels: Tensor, targets: dict[int, Any], lag: int) -> Tensor:
    kept, places = torch.full_like(labels, IGNORED), [place - lag for place in targets]
    kept[0, places] = labels[0, places]
    return kept


def _run(subject: Subject, values: dict[str, Any]) -> _Pass:
    with last_states(subject) as states, _all_logits(subject) as logits:
        loss = subject.loss(values).sum()
        gradients = torch.autograd.grad(loss, [*states, *logits], allow_unused=True) if states else ()
    reached = {place for own in gradients[: len(states)] if own is not None for place in places_reached(own)}
    raised = next((own.flatten(0, -2).argmin(dim=-1) for own in gradients[len(states) :] if own is not None), None)
    return _Pass(float(loss.detach()), sorted(reached) if states else None, raised)


@contextmanager
def _all_logits(subject: Subject) -> Iterator[list[Tensor]]:
    """Of each pass that makes them. A fused loss, such as SFTTrainer's, never does."""
    kept: list[Tensor] = []

    def keep(_: object, __: object, logits: Tensor) -> None:
        kept.extend([logits] if logits.requires_grad else [])

    if subject.classifies:
        with subject.model.register_forward_hook(lambda _, __, output: keep(_, __, output.logits)):
            yield kept
    else:
        with subject.base.get_output_embeddings().register_forward_hook(keep):
            yield kept
