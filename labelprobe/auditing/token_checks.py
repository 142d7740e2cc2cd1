"""Faults that show in the tokens alone: in labels, chats, the prompts at inference and preference pairs."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile, takewhile
from math import isfinite

import pandas as pd

from labelprobe.auditing.answers import MOSTLY, RowAnswer, diagram, supervised_from
from labelprobe.auditing.examples import Batch, Supervised, last_reply
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.generation import THOUGHT_TAGS
from labelprobe.encoding.prompt import common_stem
from labelprobe.encoding.vocabulary import IGNORED, Ids
from labelprobe.notices import Notice
from perturbations.errors import listing

SPARSEST = 100  # Where the number of classes is unknown, one in this many numbers must be in use.

LONGEST_ENDING, ENOUGH_PROMPTS, QUOTED = 16, 4, 8
NEARLY_ALL = 0.99
SENTENCE_ENDS = set(".?!。？！")

# Data may have these in its text, whatever the template writes.
RESULT_TAGS = ("<tool_response>", "<|tool_response>", "<tool_result>", "<tool_output>", "<function_response>")
FIRST_TOKENS = 4  # Of a tool's result, which show whether it is empty.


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
    example = supervised_from(subject, shifted[0], shifted[0].labels, 0).draw(subject)
    if subject.architecture.has_target:
        return Finding.of("misaligned", Notice("decoder-inputs-shifted-twice"), rows_of(shifted), example)
    message = Notice("labels-shifted-already" if subject.shift else "labels-beside-mask")
    return Finding("misaligned", message, Notice("put-labels-in-place"), rows_of(shifted), example)


def fed_their_targets(subject: Subject, examples: Sequence[Supervised]) -> Finding | None:
    """Each target is the very token at the position that predicts it. One alone may be so by chance."""

    def is_fed(example: Supervised) -> bool:
        targets = [(at, label) for at, label in enumerate(example.labels) if at and label != IGNORED]
        behind = sum(label == example.ids[at - 1] for at, label in targets)
        return behind >= max(2, MOSTLY * len(targets)) and any(label != example.ids[at] for at, label in targets)

    fed = list(filter(is_fed, examples)) if subject.shift else []
    if not fed:
        return None
    message = Notice("decoder-fed-targets" if subject.architecture.has_target else "labels-lag-behind")
    return Finding.of("leak", message, rows_of(fed), supervised_from(subject, fed[0], fed[0].labels, 0).draw(subject))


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
    wanted = Notice("wanted-class") if subject.has_stand_in_head else Notice("wanted-class-up-to", last=count - 1)
    if is_score or len(odd[0].labels) > 1:
        wanted = Notice("wanted-score" if is_score else "wanted-shares")
    message = Notice("label-is-no-class", count=len(odd), total=len(examples), labels=listing(shown, 3), wanted=wanted)
    finding = Finding.of("no-target", message, rows_of(odd))
    return [example for example in examples if example.labels not in impossible], finding


def supervised_tool_results(subject: Subject, examples: Sequence[Supervised]) -> list[Notice]:
    if not subject.shift:
        return []
    openings = [tag for tag in (subject.chat.reporting if subject.chat else "", *RESULT_TAGS) if tag]

    def is_affected(example: Supervised) -> bool:
        text = "".join(subject.vocabulary.decode(example.ids).split())
        return any("".join(tag.split()) in text and _has_loss_after(subject, example, tag) for tag in openings)

    return _note_on_rows("loss-on-tool-results", list(filter(is_affected, examples)), len(examples))


def thoughts_closed_twice(subject: Subject, examples: Sequence[Supervised]) -> list[Notice]:
    if not subject.shift:
        return []
    chat, tags = subject.chat, list(THOUGHT_TAGS)
    if chat and (opening := chat.thinking.removeprefix(chat.replying).strip()):
        tags += [(opening, end.strip()) for end in chat.ends_of_thought if chat.replying not in end]

    def is_affected(example: Supervised) -> bool:
        replies = [subject.vocabulary.decode(example.ids)]
        if chat and chat.replying.strip() in replies[0]:  # An instruction may name the tags as often as it likes.
            replies = replies[0].split(chat.replying.strip())[1:]
            replies = [reply.partition(chat.asking.strip())[0] if chat.asking.strip() else reply for reply in replies]
        return any(
            start in reply and reply.rpartition(start)[2].count(end) > 1 for reply in replies for start, end in tags
        )

    return _note_on_rows("think-block-closed-twice", list(filter(is_affected, examples)), len(examples))


def start_token_twice(subject: Subject, examples: Sequence[Supervised]) -> list[Notice]:
    start = subject.tokenizer.bos_token_id
    return _note_on_rows("start-token-twice", [e for e in examples if e.ids[:2] == (start, start)], len(examples))


def _has_loss_after(subject: Subject, example: Supervised, opening: str) -> bool:
    """After any `opening` that has something in it. An instruction may show an empty pair of tags."""
    end = len(example.ids)
    while end and (start := subject.place_after(example.ids[:end], opening)):
        first = range(start, min(start + FIRST_TOKENS, len(example.ids)))
        is_empty = re.match(r"\s*</", subject.vocabulary.decode(example.ids[start : first.stop]))
        if first and not is_empty and all(example.labels[at] != IGNORED for at in first[:2]):
            return True
        end = start - 1
    return False


def _note_on_rows(code: str, affected: Sequence[Supervised], total: int) -> list[Notice]:
    return [Notice(code, count=len(affected), total=total, row=affected[0].row)] if affected else []


def mismatches(
    subject: Subject, answers: Sequence[RowAnswer], stem: Ids, examples: Sequence[Supervised]
) -> list[Finding | None]:
    """A prompt may go on into `stem`, the start that all answers share."""
    training = [a.example.ids[: (a.reasoning or a.places)[0]] if subject.shift else a.example.ids for a in answers]
    prompts = {example: _prompt(subject, example) for example in examples}
    if any(answer.reasoning for answer in answers):
        stem = common_stem([tuple(a.example.ids[at] for at in a.reasoning) + a.value for a in answers])
    return [_other_ending(subject, training, prompts, stem), _other_beginning(subject, training, prompts)]


def prompt_ending(subject: Subject, examples: Sequence[Supervised]) -> Ids:
    """What the prompts at inference end with."""
    return shared_ending([_prompt(subject, example) for example in examples]) if examples else ()


def _other_beginning(subject: Subject, training: Sequence[Ids], prompts: dict[Supervised, Ids]) -> Finding | None:
    beginning = shared_beginning(training)
    text = subject.vocabulary.decode(beginning)

    def begins_so(prompt: Ids) -> bool:  # The template's last token may merge with the first of a text.
        return prompt[: len(beginning)] == beginning or subject.vocabulary.decode(prompt).startswith(text)

    odd = [example for example, prompt in prompts.items() if not begins_so(prompt)]
    if not odd:
        # The prompts may also have more before their text. A word or two that they share may be the texts' own.
        distinct = list(set(prompts.values()))
        theirs = shared_beginning(distinct)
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
    quotes = {"inference": subject.quote(ids[shown]), "training": subject.quote(usual[shown])}
    message = Notice("prompts-begin-differently", count=len(odd), total=len(prompts), place=parting, **quotes)
    return Finding.of("mismatch", message, rows_of(odd), _prompt_diagram(subject, odd[0].row, ids))


def _other_ending(
    subject: Subject, training: Sequence[Ids], prompts: dict[Supervised, Ids], stem: Ids
) -> Finding | None:
    ending = shared_ending(training)

    def is_sentence_end(token: int) -> bool:  # It may be the texts' own.
        return subject.token(token).strip() in SENTENCE_ENDS

    template = tuple(dropwhile(is_sentence_end, ending))
    allowed = [template + stem[:length] for length in range(len(stem) + 1)]
    odd = [example for example, prompt in prompts.items() if not any(_ends(prompt, end) for end in allowed)]

    # The prompts may also have a fixed token where training has one that varies, such as a slot for a label.
    theirs = shared_ending(list(set(prompts.values())))
    if len(set(prompts.values())) < ENOUGH_PROMPTS:
        theirs = tuple(takewhile(subject.special.__contains__, theirs[::-1]))[::-1]
    extra = theirs[-len(ending) - 1 :]
    in_answer = any(_ends(theirs, end) for end in allowed[1:])
    if not odd and len(extra) > len(ending) and not is_sentence_end(extra[0]) and not in_answer:
        odd = [] if any(_ends(prompt, extra) for prompt in training) else list(prompts)
    if not odd:
        return None
    ids = prompts[odd[0]]
    quotes = {"inference": subject.quote(ids[-QUOTED:]), "training": subject.quote(training[0][-QUOTED:])}
    if (
        template
        and subject.vocabulary.decode(ids).endswith(subject.vocabulary.decode(template))
        and not _ends(ids, template)
    ):
        # The same text is split into other tokens.
        split = (" ".join(subject.quote([token]) for token in each[-QUOTED // 2 :]) for each in (ids, template))
        quotes = dict(zip(quotes, split, strict=True))
    message = Notice("prompts-end-differently", count=len(odd), total=len(prompts), **quotes)
    return Finding.of("mismatch", message, rows_of(odd), _prompt_diagram(subject, odd[0].row, ids))


def _prompt_diagram(subject: Subject, row: int, ids: Ids) -> pd.DataFrame:
    targets = {len(ids) - 1: "answer"} if subject.architecture.generates else {}
    return diagram(subject, f"inference row {row}", ids, targets)


def _prompt(subject: Subject, example: Supervised) -> Ids:
    """A row that has its answer, or the read positions that `--export` writes, counts up to there."""
    if not subject.shift:
        return example.ids
    if "reads" in example.batch.values:
        return example.ids[: example.source + int(example.batch.values["reads"][example.line].min()) + 1]
    labels = example.labels
    if subject.chat and set(labels[1:]) - {IGNORED} and IGNORED not in labels[1:]:
        return example.ids[: last_reply(subject, subject.chat, example.ids).start]
    starts = [at for at in range(2, len(labels)) if labels[at] != IGNORED == labels[at - 1]]
    return example.ids[: starts[-1]] if starts else example.ids


def shared_beginning(prompts: Sequence[Ids]) -> Ids:
    agreeing, length = list(prompts), 0
    while True:
        ((token, count),) = Counter(prompt[length : length + 1] for prompt in agreeing).most_common(1)
        if not token or count < NEARLY_ALL * len(prompts):
            return agreeing[0][:length]
        agreeing = [prompt for prompt in agreeing if prompt[length : length + 1] == token]
        length += 1


def shared_ending(prompts: Sequence[Ids]) -> Ids:
    return shared_beginning([prompt[-LONGEST_ENDING:][::-1] for prompt in prompts])[::-1]


def _ends(prompt: Ids, ending: Ids) -> bool:
    return not ending or prompt[-len(ending) :] == ending


def pair_findings(batches: Sequence[Batch], max_length: int | None) -> list[Finding]:
    """The pairs that are alike, and always that the rest is inconclusive."""
    pairs = [pair for batch in batches for pair in _pairs(batch)]
    alike = {row: len(chosen) for row, chosen, rejected in pairs if chosen == rejected}
    compared = Notice("pairs-only-compared", count=len(pairs) - len(alike), total=len(pairs))
    findings = [Finding.of("inconclusive", compared)]
    if alike:
        count = sum(length >= max_length for length in alike.values()) if max_length else 0
        cut = Notice("pairs-cut", count=count, limit=max_length)
        repeated = Notice("pairs-repeated", count=len(alike) - count)
        both = Notice("pairs-cut-or-repeated", cut=cut, repeated=repeated)
        mend = cut if count == len(alike) else both if count else repeated
        message = Notice("pairs-alike", count=len(alike), total=len(pairs))
        findings.append(Finding("no-target", message, mend, tuple(sorted(alike))))
    return findings


def _pairs(batch: Batch) -> list[tuple[int, list[int], list[int]]]:
    """Each row with its two sides, without their padding. The chosen sides are the first half of the batch."""
    ids, mask = batch.values["input_ids"], batch.values.get("attention_mask")
    lines = [(line if mask is None else line[mask[at] != 0]).tolist() for at, line in enumerate(ids)]
    return list(zip(batch.rows, lines[: len(batch.rows)], lines[len(batch.rows) :], strict=True))
