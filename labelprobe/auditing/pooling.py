"""Where a classifier pools, and whether padding changes what any model reads."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from labelprobe.auditing.answers import RowAnswer
from labelprobe.auditing.diagram import diagram
from labelprobe.auditing.examples import Supervised
from labelprobe.auditing.lines import MOST_LINES, last_states, line_of, logits_at, logits_of, places_reached
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import IGNORED, Ids

# Padding changes the order of sums, and so the rounding. These shares of a vector's length are well above that.
MOVED, MOVED_AT_16_BITS = 0.005, 0.1
PAD_RUN = 3  # Two pad tokens in a row may be an end token and a start token that have its id.


def pooled_positions(subject: Subject, examples: Sequence[Supervised]) -> dict[Supervised, list[int]]:
    """For the rows most likely to go wrong, the places in their line whose last state reaches the logits."""
    if subject.layers is None:
        return {}
    end = subject.tokenizer.eos_token_id
    suspects = [max(examples, key=lambda e: e.ids[:-1].count(end)), *sorted(examples, key=lambda e: -e.padding)]
    pooled = {}
    for example in [*suspects[:MOST_LINES], suspects[-1]]:
        with last_states(subject) as states:
            logits = logits_of(subject, line_of(example), example)
            pooled[example] = places_reached(torch.autograd.grad(logits.square().sum(), states[-1])[0])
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


def moves_with_padding(
    subject: Subject, answers: Sequence[RowAnswer], pooled: Mapping[Supervised, list[int]]
) -> Finding | None:
    """A row must give the same with its padding as without, since at inference it will have other padding or none."""
    padded = [a for a in answers if a.example.padding and not a.example.batch.has_media]
    for answer in sorted(padded, key=lambda answer: -answer.example.padding)[:2]:
        example = answer.example
        start, end = int(example.positions[0]), int(example.positions[-1]) + 1
        if subject.classifies:
            reads = pooled.get(example, [])
        else:
            reads = example.positions[[place - subject.shift for place in answer.places[:2]]].tolist()
        with_padding, without = _read(subject, example, reads, 0, None), _read(subject, example, reads, start, end)
        moved = float((with_padding - without).norm() / without.norm())
        if moved <= (MOVED_AT_16_BITS if subject.rounds_coarsely else MOVED):
            continue
        mend = "Give an attention_mask that is 0 at the padding."
        if start and _masks_padding(example):
            mend = 'Set tokenizer.padding_side = "right", or give position_ids that count from the first real token.'
        return Finding(
            "misaligned",
            f"The logits move with the padding: row {example.row} scores differently with its {example.padding:,} "
            "tokens of padding than without them, so its answer depends on the other rows of its batch.",
            mend,
            rows_of(padded),
            diagram(subject, f"row {example.row}", example.whole_line, dict.fromkeys(reads, answer.name(subject))),
        )
    return None


def padding_before_targets(subject: Subject, examples: Sequence[Supervised]) -> Finding | None:
    """Padding inside a language model's row, as when a prompt is padded before its answer is joined to it."""
    lasts = {example: last for example in examples if (last := _last_target(subject, example))}
    runs = {example: _longest_pad_run(subject, example.ids[:last]) for example, last in lasts.items()}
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
    return Finding(
        "misaligned",
        f"In {len(padded):,} of {len(examples):,} examples, padding stands between the prompt and the label. The label "
        "is learnt from a pad token, or from a position that it will not have at inference.",
        "Join the prompt and the label first, and then pad the whole row at one end.",
        rows_of(padded),
        diagram(subject, f"row {example.row}", example.whole_line, reads, targets),
    )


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
        if counted is None or (subject.shift and example.labels[at + 1] != IGNORED):
            return True
        line = (counted[0] if counted.ndim == 3 else counted).expand_as(example.batch.values["input_ids"])[example.line]
        if line[positions[at + 1]] - line[positions[at]] != 1:
            return True
    return False


def _masks_padding(example: Supervised) -> bool:
    return "attention_mask" in example.batch.values and not example.batch.values["attention_mask"][example.line].all()


def _read(subject: Subject, example: Supervised, places: list[int], start: int, end: int | None) -> Tensor:
    """A classifier's few logits may be near zero by chance, so the states that it pools stand in for them."""
    values, places = line_of(example, start, end), [place - start for place in places]
    if not subject.classifies:
        logits = logits_at(subject, values, example, places)
        return logits - logits.mean(dim=-1, keepdim=True)
    with last_states(subject) as states, torch.no_grad():
        logits = logits_of(subject, values, example)
    return states[-1].detach()[..., places, :].float() if places else logits
