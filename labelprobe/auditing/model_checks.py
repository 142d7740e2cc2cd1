"""What only the model can show: whether its masks hold, and where a classifier pools. A few rows are enough."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from labelprobe.auditing.answers import Answer
from labelprobe.auditing.diagram import diagram
from labelprobe.auditing.examples import Supervised, by_line
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.models.layers import editing_output, find_layers
from perturbations import InputError

MOST_LINES, TOKEN_BUDGET, WATCHED = 4, 512, 8


def broken_causal_mask(subject: Subject, examples: Sequence[Supervised], answers: Sequence[Answer]) -> Finding | None:
    """Change the answer and all that follows it. No logit before it may move."""
    starts = {answer.example: answer.places[0] for answer in answers if answer.places}
    for line in _few(sorted(by_line(examples), key=lambda line: line[0].padding)):
        example = line[:2][-1]
        if (start := starts.get(example, 0)) <= 1:
            start = len(example.ids) // 2
        before, after = example.positions[:start].tolist(), example.positions[start:].tolist()
        if before and _moves(subject, line, after, before[-WATCHED:]):
            targets = {start - 1: subject.token(example.ids[start]).strip()}
            return Finding(
                "leak",
                "Changing later tokens changes the logits before them: the causal mask is broken, "
                "so every position sees its own target.",
                "Pass a 2-D attention_mask or none, or make a 4-D one causal, and check the config's is_causal.",
                rows_of(examples),
                diagram(subject, f"row {example.row}", example.ids, targets, [start], len(example.ids)),
            )
    return None


def cross_talk(subject: Subject, examples: Sequence[Supervised]) -> Finding | None:
    """Change one example of a packed row. The next one's logits may not move."""
    packed = [line for line in by_line(examples) if len(line) > 1]
    for line in _few(packed):
        first, second = line[:2]
        if _moves(subject, line, first.positions.tolist(), second.positions[:WATCHED].tolist()):
            ids = first.ids + second.ids
            return Finding(
                "cross-talk",
                "Changing one example of a packed row changes the logits of the next, so they see each other.",
                "Give position_ids that restart at each example, and no attention_mask, as Transformers' "
                "DataCollatorWithFlattening does; or switch packing off.",
                rows_of(example for line in packed for example in line),
                diagram(subject, f"row {first.row}", ids, {len(ids) - 2: subject.token(ids[-1]).strip()}),
            )
    return None


def pooled_positions(subject: Subject, examples: Sequence[Supervised]) -> dict[Supervised, list[int]]:
    """For the rows most likely to go wrong, the places in their line whose last state reaches the logits."""
    layers, end = find_layers(subject.base), subject.tokenizer.eos_token_id
    if layers is None:
        return {}
    suspects = [max(examples, key=lambda e: e.ids[:-1].count(end)), *sorted(examples, key=lambda e: -e.padding)]
    kept: list[Tensor] = []

    def track(states: Tensor) -> Tensor:
        kept[:] = [states.detach().requires_grad_()]
        return kept[0].clone()

    pooled = {}
    for example in [*suspects[:MOST_LINES], suspects[-1]]:
        with torch.enable_grad(), editing_output(layers[-1], track):
            logits = _logits(subject, _line(example), example)
            gradient = torch.autograd.grad(logits.square().sum(), kept)[0]
        pooled[example] = gradient[0].abs().sum(dim=-1).nonzero()[:, 0].tolist()
    return {example: places for example, places in pooled.items() if places}


def wrong_pooling(
    subject: Subject, examples: Sequence[Supervised], pooled: Mapping[Supervised, list[int]]
) -> Finding | None:
    pad, end = subject.base.config.get_text_config().pad_token_id, subject.tokenizer.eos_token_id
    for example, places in pooled.items():
        # Transformers takes a closing token for padding if it has that id. It does so at inference too.
        last = max((at for at, token in zip(example.positions, example.ids, strict=True) if token != pad), default=0)
        if not set(places) <= set(example.positions):
            message, affected = "at padding", [other for other in examples if other.padding]
            mend = (
                f"Set model.config.pad_token_id, now {pad}, to the id that the collator pads with."
                if subject.causal
                else 'Set tokenizer.padding_side = "right", and leave padding out of a mean.'
            )
        elif subject.causal and places[-1] < last:
            at_end_token = end in example.whole_line[places[-1] : places[-1] + 2]
            message = "at an end-of-text token inside the row" if at_end_token else "before the row's last token"
            affected = [other for other in examples if end in other.ids[:-1] or not at_end_token]
            mend = "Pool at the last token that the attention mask keeps, or give padding a token of its own."
        else:
            continue
        drawn = diagram(subject, f"row {example.row}", example.whole_line, dict.fromkeys(places, "class"))
        return Finding("misaligned", f"The classifier pools {message}.", mend, rows_of([example, *affected]), drawn)
    return None


def _few(lines: Sequence[list[Supervised]]) -> Iterator[list[Supervised]]:
    """From both ends of the list in turn, as long as the budget lasts."""
    spent = 0
    for at in range(min(MOST_LINES, len(lines))):
        line = lines[-(at + 1) // 2 if at % 2 else at // 2]
        yield line
        spent += sum(len(example.ids) for example in line[:2])
        if spent > TOKEN_BUDGET:
            return


def _line(example: Supervised, width: int | None = None) -> dict[str, Any]:
    """The example's line as a batch of one, with every key, cut to `width` tokens."""
    lines, full = example.batch.values["input_ids"].shape
    values = {}
    for key, value in example.batch.values.items():
        if key.startswith("cu_seq_lens"):
            value = value.clamp(max=width or full).unique()
        elif isinstance(value, Tensor) and value.ndim:
            value = value[example.line : example.line + 1] if len(value) == lines else value
            for axis in range(1, value.ndim):
                value = value.narrow(axis, 0, width or full) if value.shape[axis] == full else value
        values[key] = value
    return values


@torch.no_grad()
def _moves(subject: Subject, line: Sequence[Supervised], changed: list[int], watched: list[int]) -> bool:
    values = _line(line[0], int(line[1].positions[-1]) + 1 if len(line) > 1 else None)
    ordinary = [index for index in range(len(subject.special) + 202) if index not in subject.special][-2:]
    other = values["input_ids"].clone()
    other[0, changed] = torch.where(other[0, changed] == ordinary[0], ordinary[1], ordinary[0]).to(other.dtype)
    # Only the watched positions are projected: a long row's logits would take gigabytes.
    head = subject.base.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, arguments: (arguments[0][:, watched], *arguments[1:])):
        passes = [_logits(subject, values | {"input_ids": ids}, line[0])[0] for ids in (values["input_ids"], other)]
    one, two = (logits if len(logits) == len(watched) else logits[watched] for logits in passes)
    # A dense model repeats exactly. One that routes tokens to experts differs by rounding.
    tolerance = 1e-4 if subject.base.dtype == torch.float32 else 1e-2
    return bool(((one - two).norm(dim=-1) > tolerance * (one - one.mean(dim=-1, keepdim=True)).norm(dim=-1)).any())


def _logits(subject: Subject, values: Mapping[str, Any], example: Supervised) -> Tensor:
    try:
        logits = subject.logits(values)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"The model cannot run row {example.row} ({len(example.ids):,} tokens): {cause}") from error
    if not logits.isfinite().all():
        raise InputError(f"The model's logits for row {example.row} are not finite, so nothing can be judged.")
    return logits
