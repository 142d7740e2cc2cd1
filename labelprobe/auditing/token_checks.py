"""Faults that show in the tokens alone: in the labels, in the prompts at inference, and in preference pairs."""

from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile, takewhile
from math import isfinite

import pandas as pd

from labelprobe.auditing.answers import MOSTLY, RowAnswer, diagram, supervised_from
from labelprobe.auditing.examples import Batch, Supervised, last_reply
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.prompt import common_stem
from labelprobe.encoding.vocabulary import IGNORED, Ids
from perturbations.errors import listing

SPARSEST = 100  # Where the number of classes is unknown, one in this many numbers must be in use.

LONGEST_ENDING, ENOUGH_PROMPTS, QUOTED = 16, 4, 8
NEARLY_ALL = 0.99
SENTENCE_ENDS = set(".?!。？！")

UNCHECKED = (
    "markers that tell the chosen reply from the rejected one, such as its length",
    "the loss, the model's masks and the padding",
    "the prompts at inference",
)


def shifted_already(subject: Subject, examples: Sequence[Supervised]) -> list[Supervised]:
    """Transformers shifts a causal model's labels itself, and a masked model's not at all."""
    if subject.classifies:
        return []
    mask = subject.tokenizer.mask_token_id

    def is_shifted(example: Supervised) -> bool:
        ids = (*example.ids, None)
        targets = [(at, label) for at, label in enumerate(example.labels) if label != IGNORED]
        if not subject.shift:
            return all(ids[at] != mask and mask in (ids[at - 1], ids[at + 1]) for at, _ in targets)
        ahead = sum(label == ids[at + 1] != ids[at] for at, label in targets)
        return ahead > sum(label == ids[at] != ids[at + 1] for at, label in targets)

    def is_in_place(example: Supervised) -> bool:
        pairs = zip(example.ids, example.labels, strict=True)
        return all(label == IGNORED or token == (label if subject.shift else mask) for token, label in pairs)

    # Where labels are not the row's own tokens, a few stand before their like by chance.
    supervised = [example for example in examples if set(example.labels) != {IGNORED}]
    shifted = list(filter(is_shifted, supervised))
    return shifted if shifted and len(shifted) + sum(map(is_in_place, supervised)) >= MOSTLY * len(supervised) else []


def shifted_twice(subject: Subject, shifted: Sequence[Supervised]) -> Finding:
    message = (
        "Each label is the token after its own place. The model shifts labels itself, so it learns to skip a token."
        if subject.shift
        else "Each label stands next to the mask token, so the mask's own output is never trained."
    )
    example = supervised_from(subject, shifted[0], shifted[0].labels, 0).draw(subject)
    return Finding("misaligned", message, "Put each label at its own token's place.", rows_of(shifted), example)


def impossible_classes(subject: Subject, examples: Sequence[Supervised]) -> tuple[list[Supervised], Finding | None]:
    """A classifier's other rows, and a finding for those whose label is none of its classes."""
    if not subject.classifies:
        return list(examples), None
    used = {example.labels for example in examples}
    count = SPARSEST * len(used) if subject.has_stand_in_head else subject.base.config.num_labels
    fractions = sum(label % 1 != 0 for example in examples for label in example.labels[:1])
    is_score = 2 * fractions > len(examples) if subject.has_stand_in_head else subject.regresses

    def is_possible(labels: tuple[float, ...]) -> bool:
        if is_score:
            return all(map(isfinite, labels))
        if len(labels) > 1:
            fits = subject.has_stand_in_head or len(labels) == count
            return fits and all(0 <= label <= 1 or label == IGNORED for label in labels)
        return all(label == IGNORED or (label % 1 == 0 and 0 <= label < count) for label in labels)

    impossible = {labels for labels in used if not is_possible(labels)}
    odd = [example for example in examples if example.labels in impossible]
    if not odd:
        return list(examples), None
    shown = dict.fromkeys(" ".join(f"{label:g}" for label in example.labels) for example in odd)
    wanted = "a whole number from 0" + ("" if subject.has_stand_in_head else f" to {count - 1}")
    if is_score or len(odd[0].labels) > 1:
        wanted = "a finite number" if is_score else "a value from 0 to 1 for each of the model's classes"
    finding = Finding(
        "no-target",
        f"{len(odd):,} of {len(examples):,} rows have a label that is no class: {listing(list(shown), 3)}.",
        f"Give each row {wanted}, and drop the rows that have no label.",
        rows_of(odd),
    )
    return [example for example in examples if example.labels not in impossible], finding


def never_stops(subject: Subject, answers: Sequence[RowAnswer]) -> list[str]:
    endless = [answer for answer in answers if subject.stops.isdisjoint(answer.value[-4:])] if subject.shift else []
    if not endless or len(endless) < MOSTLY * len(answers):
        return []
    is_there = any(not subject.stops.isdisjoint(a.example.ids[a.places[-1] + 1 :]) for a in endless)
    cause = "Add one after the answer, with a label"
    if is_there:
        cause = "Give it a label; a collator that masks padding by its id also masks an end token that has that id"
    how_often = "never a target" if len(endless) == len(answers) else f"no target in {len(endless):,} examples"
    return [f"The end token is {how_often}, so the model will not learn to stop after its answer. {cause}."]


def mismatches(
    subject: Subject, answers: Sequence[RowAnswer], stem: Ids, examples: Sequence[Supervised]
) -> list[Finding | None]:
    """A prompt may go on into `stem`, the start that all answers share."""
    training = [a.example.ids[: (a.reasoning or a.places)[0]] if subject.shift else a.example.ids for a in answers]
    prompts = {example: _prompt(subject, example) for example in examples}
    if any(answer.reasoning for answer in answers):
        stem = common_stem([tuple(a.example.ids[at] for at in a.reasoning) + a.value for a in answers])
    return [_other_ending(subject, training, prompts, stem), _other_beginning(subject, training, prompts)]


def _other_beginning(subject: Subject, training: Sequence[Ids], prompts: dict[Supervised, Ids]) -> Finding | None:
    beginning = _shared_beginning(training)
    text = subject.vocabulary.decode(beginning)

    def begins_so(prompt: Ids) -> bool:  # The template's last token may merge with the first of a text.
        return prompt[: len(beginning)] == beginning or subject.vocabulary.decode(prompt).startswith(text)

    odd = [example for example, prompt in prompts.items() if not begins_so(prompt)]
    if not odd:
        # The prompts may also have more before their text. A word or two that they share may be the texts' own.
        distinct = list(set(prompts.values()))
        theirs = _shared_beginning(distinct)
        extra = theirs[len(beginning) :]
        is_template = len(distinct) >= 2 * ENOUGH_PROMPTS and len(extra) >= 3
        if extra and (extra[0] in subject.special or is_template):
            opening = theirs[: len(beginning) + (1 if extra[0] in subject.special else QUOTED)]
            odd = [] if any(prompt[: len(opening)] == opening for prompt in training) else list(prompts)
    if not odd:
        return None
    ids = prompts[odd[0]]
    usual = next(prompt for prompt in training if prompt[: len(beginning)] == beginning)
    parting = len(common_stem([ids, usual]))
    shown = slice(max(0, parting - QUOTED // 2), parting + QUOTED)
    return Finding(
        "mismatch",
        f"{len(odd):,} of {len(prompts):,} inference prompts begin differently from the training prompt, from token "
        f"{parting} on: {subject.quote(ids[shown])} against {subject.quote(usual[shown])}.",
        "Build both with one function. Look for a start token that both the template and the tokenizer add, "
        "and for another system prompt.",
        rows_of(odd),
        _prompt_diagram(subject, odd[0].row, ids),
    )


def _other_ending(
    subject: Subject, training: Sequence[Ids], prompts: dict[Supervised, Ids], stem: Ids
) -> Finding | None:
    ending = _shared_ending(training)

    def is_sentence_end(token: int) -> bool:  # It may be the texts' own.
        return subject.token(token).strip() in SENTENCE_ENDS

    template = tuple(dropwhile(is_sentence_end, ending))
    allowed = [template + stem[:length] for length in range(len(stem) + 1)]
    odd = [example for example, prompt in prompts.items() if not any(_ends(prompt, end) for end in allowed)]

    # The prompts may also have a fixed token where training has one that varies, such as a slot for a label.
    theirs = _shared_ending(list(set(prompts.values())))
    if len(set(prompts.values())) < ENOUGH_PROMPTS:
        theirs = tuple(takewhile(subject.special.__contains__, theirs[::-1]))[::-1]
    extra = theirs[-len(ending) - 1 :]
    in_answer = any(_ends(theirs, end) for end in allowed[1:])
    if not odd and len(extra) > len(ending) and not is_sentence_end(extra[0]) and not in_answer:
        odd = [] if any(_ends(prompt, extra) for prompt in training) else list(prompts)
    if not odd:
        return None
    ids = prompts[odd[0]]
    return Finding(
        "mismatch",
        f"{len(odd):,} of {len(prompts):,} inference prompts end differently from the training prompt: "
        f"{subject.quote(ids[-QUOTED:])} against {subject.quote(training[0][-QUOTED:])}.",
        "Build both with one function. Look for a trailing space, an added end token, a missing generation prompt, "
        "reasoning that is switched on in only one of them, and truncation.",
        rows_of(odd),
        _prompt_diagram(subject, odd[0].row, ids),
    )


def _prompt_diagram(subject: Subject, row: int, ids: Ids) -> pd.DataFrame:
    targets = {len(ids) - 1: "answer"} if subject.architecture.generates else {}
    return diagram(subject, f"inference row {row}", ids, targets)


def _prompt(subject: Subject, example: Supervised) -> Ids:
    """A row that has its answer, or the read positions that `--export` writes, counts up to there."""
    if not subject.shift:
        return example.ids
    if "reads" in example.batch.values:
        return example.ids[: int(example.batch.values["reads"][example.line].min()) + 1]
    labels = example.labels
    if subject.chat and set(labels[1:]) - {IGNORED} and IGNORED not in labels[1:]:
        return example.ids[: last_reply(subject, subject.chat, example.ids).start]
    starts = [at for at in range(2, len(labels)) if labels[at] != IGNORED == labels[at - 1]]
    return example.ids[: starts[-1]] if starts else example.ids


def _shared_beginning(prompts: Sequence[Ids]) -> Ids:
    agreeing, length = list(prompts), 0
    while True:
        ((token, count),) = Counter(prompt[length : length + 1] for prompt in agreeing).most_common(1)
        if not token or count < NEARLY_ALL * len(prompts):
            return agreeing[0][:length]
        agreeing = [prompt for prompt in agreeing if prompt[length : length + 1] == token]
        length += 1


def _shared_ending(prompts: Sequence[Ids]) -> Ids:
    ending: Ids = ()
    for length in range(1, LONGEST_ENDING + 1):
        ((longer, count),) = Counter(prompt[-length:] for prompt in prompts).most_common(1)
        if count < NEARLY_ALL * len(prompts) or len(longer) < length:
            break
        ending = longer
    return ending


def _ends(prompt: Ids, ending: Ids) -> bool:
    return not ending or prompt[-len(ending) :] == ending


def pair_findings(batches: Sequence[Batch], max_length: int | None) -> list[Finding]:
    """The pairs that are alike, and always that the rest is inconclusive."""
    pairs = [pair for batch in batches for pair in _pairs(batch)]
    alike = {row: len(chosen) for row, chosen, rejected in pairs if chosen == rejected}
    findings = [
        Finding(
            "inconclusive",
            f"The rows are chosen and rejected replies, and only whether the two differ was checked: they do in "
            f"{len(pairs) - len(alike):,} of {len(pairs):,} pairs.",
            "To look for a marker of the chosen reply, run lp.scan(trainer.train_dataset).",
        )
    ]
    if alike:
        cut = sum(length >= max_length for length in alike.values()) if max_length else 0
        causes = {
            f"Raise max_length, or shorten the prompts: {cut:,} are cut at {max_length} before they differ.": cut,
            f"Drop the {len(alike) - cut:,} that have the same reply twice.": len(alike) - cut,
        }
        message = (
            f"In {len(alike):,} of {len(pairs):,} pairs the chosen and the rejected reply reach the model as the same "
            "tokens, so they teach nothing."
        )
        mend = " ".join(cause for cause, count in causes.items() if count)
        findings.append(Finding("no-target", message, mend, tuple(sorted(alike))))
    return findings


def _pairs(batch: Batch) -> list[tuple[int, list[int], list[int]]]:
    """Each row with its two sides, without their padding. The chosen sides are the first half of the batch."""
    ids, mask = batch.values["input_ids"], batch.values.get("attention_mask")
    lines = [(line if mask is None else line[mask[at] != 0]).tolist() for at, line in enumerate(ids)]
    return list(zip(batch.rows, lines[: len(batch.rows)], lines[len(batch.rows) :], strict=True))
