"""Faults that show when a few rows go through the model: in its loss, its masks, its pooling and its padding."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from math import inf, isclose, isfinite
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from labelprobe.auditing.answers import RowAnswer, diagram
from labelprobe.auditing.examples import Supervised, by_line
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import IN_DECODER, Subject, boundary_of, places_of
from labelprobe.encoding.vocabulary import IGNORED, Ids
from labelprobe.models.backbone import editing_output
from labelprobe.models.rounding import beyond_rounding, computing_in_float32
from labelprobe.notices import Notice, first_line
from perturbations import InputError

MOST_LINES, TOKEN_BUDGET = 4, 512  # What one check sends through the model.
MOST_TARGETS = 16  # That the loss is run on.
LAGS = (1, 0, 2, -1, 3)  # How far before its label a loss may read, the likeliest first.
WATCHED = 8  # Positions whose logits must not move.
# Padding changes the order of sums, and so the rounding. That seldom moves a vector by these shares of its length.
MOVED, MOVED_AT_16_BITS = 0.005, 0.1
PAD_RUN = 3  # Two pad tokens in a row may be an end token and a start token that have its id.


def _few_lines(lines: Sequence[list[Supervised]]) -> Iterator[list[Supervised]]:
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
    places = _from_the_end(places, values)

    def narrow(_: object, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return (arguments[0][line : line + 1, places], *arguments[1:])

    with subject.base.get_output_embeddings().register_forward_pre_hook(narrow):
        logits = logits_of(subject, values, example)
    return logits[0] if logits.shape[:2] == (1, len(places)) else logits[line, places]


def _from_the_end(places: Sequence[int], values: Mapping[str, Any]) -> list[int]:
    """Outputs end where their line does. They begin before it with virtual tokens, and inside it with two stacks."""
    return [place - values["input_ids"].shape[1] for place in places]


@contextmanager
def last_states(subject: Subject) -> Iterator[list[Tensor]]:
    """The last layer's output in each pass, as a leaf to take gradients at. Empty if the layers cannot be found."""
    kept: list[Tensor] = []

    def track(states: Tensor) -> Tensor:
        kept.append(states.detach().requires_grad_())
        return kept[-1].clone()

    with torch.enable_grad(), nullcontext() if subject.layers is None else editing_output(subject.layers[-1], track):
        yield kept


def places_reached(gradient: Tensor, values: Mapping[str, Any]) -> list[int]:
    """The places in a batch of one line at which the states have a gradient. A virtual token's is negative."""
    length = gradient.shape[-2]
    reached = gradient.abs().sum(dim=-1).reshape(-1, length).sum(dim=0).nonzero()[:, 0].tolist()
    return [place - length + values["input_ids"].shape[1] for place in reached]


class LossCheck(NamedTuple):
    """With `reads_in_place`, a causal model's loss shifts nothing, and each label stands where it is predicted."""

    finding: Finding | None = None
    unchecked: Notice | None = None
    reads_in_place: bool = False


class _Pass(NamedTuple):
    """`reads` are the positions whose last state reaches the loss, and `raised` the logit that it raises at each."""

    value: float
    reads: list[int] | None
    raised: dict[int, int]


def check_loss(subject: Subject, examples: Sequence[Supervised]) -> LossCheck:
    """The loss's gradient shows which positions it reads, whatever its weights. Its value shows whether it is plain."""
    lines = [line for line in by_line(examples) if not line[0].batch.has_media and _targets(subject, line[0])]
    if not lines or subject.has_stand_in_head:
        return LossCheck(unchecked=Notice("unchecked-loss"))
    line = min(lines, key=lambda line: len(line[0].ids))
    example, targets = line[0], _targets(subject, line[0])
    values = line_of(example, end=int(example.positions[-1]) + 1 if len(line) > 1 else None)
    if not subject.classifies and not subject.has_two_stacks:
        values |= {
            key: _only(values[key], targets, lag) for key, lag in (("labels", 0), ("shift_labels", 1)) if key in values
        }
    failure = None
    with _decoder_inputs(subject) as fed:
        try:
            ran = _run(subject, values)
        except Exception as error:  # It is the user's code, and may need what only a real step has.
            ran, failure = None, Notice("loss-failed", row=example.row, error=first_line(error))
    if fed and (check := _check_decoder_inputs(subject, examples, example, fed[0])):
        return check
    if ran is not None and (not isfinite(ran.value) or ran.reads == []):
        failure = Notice("loss-teaches-nothing", row=example.row, value=ran.value)
    if ran is None or failure:
        finding = Finding("inconclusive", failure, Notice("try-a-step")) if failure else None
        return LossCheck(finding, Notice("unchecked-loss"))

    places = list(targets)
    reads = [place - subject.shift for place in places]
    if not subject.classifies and ran.reads is not None and ran.reads != reads:
        first, width = boundary_of(values) or -inf, values["input_ids"].shape[1]
        lags = (*LAGS, *(places[0] - at for at in ran.reads[:1]))
        lag = next((k for k in lags if ran.reads == [at - k for at in places if first <= at - k < width]), None)
        holds_own_tokens = all(example.whole_line[place] == target for place, target in targets.items())
        if lag == 0 and not holds_own_tokens and not subject.has_two_stacks:
            return _check_value(subject, examples, example, values, ran, places)._replace(reads_in_place=True)
        # A loss on an answer's first tokens alone reads as one that shifts twice, but rewards the right tokens.
        rewarded = [ran.raised.get(at) for at in ran.reads]
        is_right = rewarded == [targets.get(at + subject.shift) for at in ran.reads]
        if ran.reads and not is_right and (lag is not None or set(ran.reads).isdisjoint(reads)):
            return LossCheck(_read_elsewhere(subject, examples, example, ran.reads, lag))
        return LossCheck(unchecked=Notice("unchecked-loss-reads-elsewhere"))
    return _check_value(subject, examples, example, values, ran, reads)


def _check_decoder_inputs(
    subject: Subject, examples: Sequence[Supervised], example: Supervised, fed: Ids
) -> LossCheck | None:
    """A trainer's loss may make the decoder's inputs itself. None if they are those of the batch."""
    if not fed:
        return LossCheck(Finding("misaligned", Notice("decoder-fed-nothing"), Notice("decoder-fed-other-mend")))
    boundary = boundary_of(example.batch.values)
    expected = tuple(example.whole_line[boundary : max(_targets(subject, example))])
    if fed[: len(expected)] == expected:
        return None
    targets = {place - boundary - 1: label for place, label in _targets(subject, example).items()}
    if len(fed) == len(example.whole_line) - boundary and all(fed[at] == label for at, label in targets.items()):
        return LossCheck(Finding.of("leak", Notice("decoder-fed-targets"), rows_of(examples)))
    if len(targets) < 2 or places_of(tuple(targets.values())[:-1], fed):
        return LossCheck(unchecked=Notice("unchecked-loss-reads-elsewhere"))
    quotes = {"fed": subject.quote(fed[:WATCHED]), "expected": subject.quote(expected[:WATCHED])}
    return LossCheck(
        Finding.of("misaligned", Notice("decoder-fed-other", row=example.row, **quotes), rows_of(examples))
    )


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
            return LossCheck(unchecked=Notice("unchecked-loss-label-count"))
        plain = (mse_loss if subject.regresses else binary_cross_entropy_with_logits)(logits[0], targets.float())
    else:
        plain = cross_entropy(logits, targets.long())
        raised = torch.tensor([ran.raised.get(at, IGNORED) for at in reads], device=logits.device)
        if IGNORED not in raised and (raised != targets).any() and equals(cross_entropy(logits, raised)):
            names = [f"class {int(ids)}" if subject.classifies else subject.quote(ids) for ids in (raised, targets)]
            message = Notice("loss-rewards-another", row=example.row, rewarded=names[0], labelled=names[1])
            return LossCheck(Finding("misaligned", message, Notice("shift-once"), rows_of(examples)))
    if equals(plain):
        return LossCheck(unchecked=Notice("unchecked-loss-positions") if ran.reads is None else None)
    return LossCheck(unchecked=Notice("unchecked-loss-value", row=example.row, value=ran.value, plain=float(plain)))


def _read_elsewhere(
    subject: Subject, examples: Sequence[Supervised], example: Supervised, reads: list[int], lag: int | None
) -> Finding:
    targets = _targets(subject, example)
    causes: dict[int | None, str] = {0: "loss-does-not-shift", 2: "loss-shifts-twice"} if subject.shift else {}
    first = min(targets)
    where = Notice("loss-position", row=example.row, place=first, read=reads[0], right=first - subject.shift)
    message = Notice(causes.get(lag, "loss-at-wrong-positions"), where=where)
    mend = Notice("shift-once" if subject.shift and not subject.has_two_stacks else "shift-never")
    if subject.has_virtual_tokens and not subject.has_two_stacks:
        mend = Notice("count-virtual-tokens", mend=mend)
    read = {at: subject.token(target).strip() for at, target in zip(reads, targets.values(), strict=False)}
    drawn = diagram(subject, f"row {example.row}", example.whole_line, read, targets)
    return Finding("misaligned", message, mend, rows_of(examples), drawn)


def _targets(subject: Subject, example: Supervised) -> dict[int, Any]:
    """The last few, by their place in the line. None is at its very start, where a shift would lose it."""
    if subject.classifies:
        return {} if IGNORED in example.labels else dict(enumerate(example.labels))
    pairs = zip(example.positions.tolist(), example.labels, strict=True)
    if subject.has_two_stacks:  # Its decoder's inputs are made of its labels, so none can be left out.
        line = example.batch.values["labels"][example.line].tolist()
        return {place: label for place, label in enumerate(line) if label != IGNORED}
    return dict([(place, label) for place, label in pairs if label != IGNORED and place >= max(LAGS)][-MOST_TARGETS:])


def _only(labels: Tensor, targets: dict[int, Any], lag: int) -> Tensor:
    kept, places = torch.full_like(labels, IGNORED), [place - lag for place in targets]
    kept[0, places] = labels[0, places]
    return kept


def _run(subject: Subject, values: dict[str, Any]) -> _Pass | None:
    logits: list[Tensor] = []  # A fused loss, such as SFTTrainer's, never makes them.

    def keep(_: object, __: object, output: Any) -> None:
        made = getattr(output, "logits", output)
        logits.extend([made] if made.requires_grad else [])

    head = subject.model if subject.classifies else subject.base.get_output_embeddings()
    with last_states(subject) as states, head.register_forward_hook(keep):
        if (loss := subject.loss(values)) is None:
            return None
        loss = loss.sum()
        gradients = torch.autograd.grad(loss, [*states, *logits], allow_unused=True) if states else ()
    reached = {place for part in gradients[: len(states)] if part is not None for place in places_reached(part, values)}
    raised = next((g.flatten(0, -2).argmin(dim=-1).tolist() for g in gradients[len(states) :] if g is not None), [])
    first = 0 if subject.classifies else values["input_ids"].shape[1] - len(raised)
    return _Pass(float(loss.detach()), sorted(reached) if states else None, dict(enumerate(raised, first)))


@contextmanager
def _decoder_inputs(subject: Subject) -> Iterator[list[Ids]]:
    fed: list[Ids] = []

    def keep(_: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if options.get("input_ids") is not None:
            fed.append(tuple(options["input_ids"][0].tolist()))
        elif not arguments and options.get("inputs_embeds") is None:
            fed.append(())

    if not subject.has_two_stacks:
        yield fed
        return
    with subject.base.get_decoder().register_forward_pre_hook(keep, with_kwargs=True):
        yield fed


def broken_causal_mask(
    subject: Subject, examples: Sequence[Supervised], answers: Sequence[RowAnswer]
) -> Finding | None:
    """Change the answer and all that follows it. No logit before it may move."""
    starts = {answer.example: answer.places[0] for answer in answers if answer.places}
    for line in _few_lines(sorted(by_line(examples), key=lambda line: line[0].padding)):
        example = line[:2][-1]
        if not 1 < (start := starts.get(example, 0)) < len(example.ids):
            start = len(example.ids) - 1 if example.batch.has_media else len(example.ids) // 2
            start = max(start, example.source + 1)
        before, after = example.positions[example.source : start].tolist(), example.positions[start:].tolist()
        if before and after and _moves(subject, line, after, before[-WATCHED:]):
            targets = {start - 1: subject.token(example.ids[start]).strip()}
            drawn = diagram(subject, f"row {example.row}", example.ids, targets, [start], len(example.ids))
            return Finding.of("leak", Notice("broken-causal-mask"), rows_of(examples), drawn)
    return None


def cross_talk(subject: Subject, examples: Sequence[Supervised], **options: Any) -> Finding | None:
    """Change one example of a packed row. The next one's logits may not move. `options` go to the model."""
    packed = [line for line in by_line(examples) if len(line) > 1]
    for line in _few_lines(packed):
        first, second = line[:2]
        if _moves(subject, line, first.positions.tolist(), second.positions[:WATCHED].tolist(), **options):
            ids = first.ids + second.ids
            drawn = diagram(subject, f"row {first.row}", ids, {len(ids) - 2: subject.token(ids[-1]).strip()})
            rows = rows_of(example for line in packed for example in line)
            message = Notice("cross-talk", attention=subject.attention)
            mend = Notice("pack-nothing" if subject.has_virtual_tokens else "cross-talk-mend")
            return Finding("cross-talk", message, mend, rows, drawn)
    return None


def _moves(
    subject: Subject, line: Sequence[Supervised], changed: list[int], watched: list[int], **options: Any
) -> bool:
    example = line[0]
    # Flash attention finds the borders of examples in one of three ways, by the batch's size and its padding.
    if "flash" in subject.attention or example.batch.has_media:
        values, at = example.batch.values | options, example.line
    else:
        values, at = line_of(example, end=int(line[1].positions[-1]) + 1 if len(line) > 1 else None) | options, 0
    ordinary = [index for index in range(len(subject.special) + 202) if index not in subject.special][-2:]
    other = values["input_ids"].clone()
    other[at, changed] = torch.where(other[at, changed] == ordinary[0], ordinary[1], ordinary[0]).to(other.dtype)
    one, two = (
        logits_at(subject, values | {"input_ids": ids}, example, watched, at) for ids in (values["input_ids"], other)
    )
    # A dense model repeats exactly. One that routes tokens to experts differs by rounding.
    tolerance = 1e-2 if subject.rounds_coarsely else 1e-4
    return bool(((one - two).norm(dim=-1) > tolerance * (one - one.mean(dim=-1, keepdim=True)).norm(dim=-1)).any())


def pooled_positions(subject: Subject, examples: Sequence[Supervised]) -> dict[Supervised, list[int]]:
    """For the rows most likely to go wrong, the places in their line whose last state reaches the logits."""
    if subject.layers is None:
        return {}
    end = subject.tokenizer.eos_token_id
    suspects = [max(examples, key=lambda e: e.ids[:-1].count(end)), *sorted(examples, key=lambda e: -e.padding)]
    pooled = {}
    for example in [*suspects[:MOST_LINES], suspects[-1]]:
        with last_states(subject) as states:
            logits = logits_of(subject, values := line_of(example), example)
            pooled[example] = places_reached(torch.autograd.grad(logits.square().sum(), states[-1])[0], values)
    return {example: places for example, places in pooled.items() if places}


def wrong_pooling(
    subject: Subject, examples: Sequence[Supervised], pooled: Mapping[Supervised, list[int]]
) -> Finding | None:
    pad, end = subject.base.config.get_text_config().pad_token_id, subject.tokenizer.eos_token_id
    pools_last = subject.architecture.pooling == "last"
    for example, places in pooled.items():
        # Transformers takes a closing token for padding if it has that id. It does so at inference too.
        last = max((at for at, token in zip(example.positions, example.ids, strict=True) if token != pad), default=0)
        if not {place for place in places if place >= 0} <= set(example.positions):
            message, affected = Notice("pools-at-padding"), [other for other in examples if other.padding]
            mend = Notice("set-pad-token", pad=pad) if pools_last else Notice("pad-right-for-pooling")
            mend = Notice("pad-nothing") if pools_last and subject.has_virtual_tokens else mend
        elif pools_last and places[-1] < last:
            at_end_token = end in example.whole_line[places[-1] : places[-1] + 2]
            message = Notice("pools-at-end-token" if at_end_token else "pools-early")
            affected = [other for other in examples if end in other.ids[:-1] or not at_end_token]
            mend = Notice("pool-last")
        else:
            continue
        drawn = diagram(subject, f"row {example.row}", example.whole_line, dict.fromkeys(places, "class"))
        return Finding("misaligned", message, mend, rows_of([example, *affected]), drawn)
    return None


def moves_with_padding(
    subject: Subject, answers: Sequence[RowAnswer], pooled: Mapping[Supervised, list[int]]
) -> Finding | None:
    """A row must give the same with its padding as without, since at inference it will have other padding or none."""
    padded = [a for a in answers if a.example.padding and not a.example.batch.has_media]
    for answer in sorted(padded, key=lambda answer: -answer.example.padding)[:2]:
        example = answer.example
        if subject.classifies:
            reads = pooled.get(example, [])
        else:
            reads = example.positions[[place - subject.shift for place in answer.places[:2]]].tolist()
        moves = partial(_padding_moves, subject, example, reads)
        if not (beyond_rounding(moves, computing_in_float32(subject.base)) if subject.rounds_coarsely else moves()):
            continue
        message = Notice("moves-with-padding", row=example.row, padding=example.padding)
        mask = example.batch.values.get("attention_mask")
        is_masked = mask is not None and not mask[example.line, ..., 0].all()
        mend = Notice("pad-right" if example.positions[0] and is_masked else "mask-padding")
        if subject.has_virtual_tokens and mend.code == "pad-right":
            mend = Notice("pad-nothing" if subject.classifies else "pad-right-behind-virtual-tokens")
        drawn = diagram(subject, f"row {example.row}", example.whole_line, dict.fromkeys(reads, answer.name(subject)))
        return Finding("misaligned", message, mend, rows_of(padded), drawn)
    return None


def _padding_moves(subject: Subject, example: Supervised, places: list[int]) -> bool:
    with_padding, without = _read(subject, example, places, True), _read(subject, example, places, False)
    moved = float((with_padding - without).norm() / without.norm())
    return not moved <= (MOVED_AT_16_BITS if subject.rounds_coarsely else MOVED)


def padding_before_targets(subject: Subject, examples: Sequence[Supervised]) -> Finding | None:
    """Padding inside a language model's row, as when a prompt is padded before its answer is joined to it."""
    lasts = {example: last for example in examples if (last := _last_target(subject, example))}
    runs = {example: _longest_pad_run(subject, example.ids[example.source : last]) for example, last in lasts.items()}
    # A pad token that is also the end token may part turns or examples, but as often in one row as in another.
    shortest, longest = min(runs.values(), default=0), max(runs.values(), default=0)
    unmasked = {e for e, run in runs.items() if run > min(shortest, 1)} if longest >= max(shortest + 1, PAD_RUN) else ()
    padded = [e for e, last in lasts.items() if e in unmasked or _has_masked_gap(subject, e, last)]
    if not padded:
        return None
    example = padded[0]
    pairs = zip(example.positions.tolist(), example.labels, strict=True)
    targets = {place: label for place, label in pairs if label != IGNORED and place >= subject.shift}
    reads = {place - subject.shift: subject.token(label).strip() for place, label in targets.items()}
    message = Notice("padding-before-label", count=len(padded), total=len(examples))
    drawn = diagram(subject, f"row {example.row}", example.whole_line, reads, targets)
    return Finding.of("misaligned", message, rows_of(padded), drawn)


def _last_target(subject: Subject, example: Supervised) -> int:
    """The place of the last one that is no pad token, or 0."""
    unused = (IGNORED, subject.tokenizer.pad_token_id)
    return next((at for at in reversed(range(len(example.labels))) if example.labels[at] not in unused), 0)


def _longest_pad_run(subject: Subject, ids: Ids) -> int:
    """After the first other token. Where the unknown token pads, only a run that ends `ids` is taken for padding."""
    tokenizer = subject.tokenizer
    if (pad := tokenizer.pad_token_id) not in ids:
        return 0
    runs = [len(list(run)) * is_pad for is_pad, run in groupby(ids, lambda token: token == pad)][1:]
    return max(runs[-1:] if tokenizer.unk_token_id == pad != tokenizer.eos_token_id else runs, default=0)


def _has_masked_gap(subject: Subject, example: Supervised, last: int) -> bool:
    """A masked gap does no harm if position_ids count on across it and no target is read from inside it."""
    positions = example.positions[: last + 1]
    counted = example.batch.values.get("position_ids")
    for at in np.flatnonzero(np.diff(positions) > 1).tolist():
        if at + 1 == example.source:  # It is the end of an encoder's line.
            continue
        if counted is None or (subject.shift and example.labels[at + 1] != IGNORED):
            return True
        line = (counted[0] if counted.ndim == 3 else counted).expand_as(example.batch.values["input_ids"])[example.line]
        if line[positions[at + 1]] - line[positions[at]] != 1:
            return True
    return False


def _read(subject: Subject, example: Supervised, places: list[int], padded: bool) -> Tensor:
    """A classifier's few logits may be near zero by chance, so the states that it pools stand in for them."""
    values, start = line_of(example), int(example.positions[0])
    if not padded and subject.has_two_stacks:
        values |= {key: values[key][:, example.positions] for key in ("input_ids", "attention_mask", IN_DECODER)}
        places = np.searchsorted(example.positions, places).tolist()
    elif not padded:
        values = line_of(example, start, int(example.positions[-1]) + 1)
        places = [place - start if place >= 0 else place for place in places]
    if not subject.classifies:
        logits = logits_at(subject, values, example, places)
        return logits - logits.mean(dim=-1, keepdim=True)
    with last_states(subject) as states, torch.no_grad():
        logits = logits_of(subject, values, example)
    return states[-1].detach()[..., _from_the_end(places, values), :].float() if places else logits
