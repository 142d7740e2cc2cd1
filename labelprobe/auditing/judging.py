"""An audit from start to end."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from labelprobe.auditing.answers import (
    Answer,
    find_answers,
    is_closed_set,
    shifted_twice,
    sort_out,
    supervises_everything,
)
from labelprobe.auditing.batches import gather
from labelprobe.auditing.endings import mismatch
from labelprobe.auditing.examples import split_examples
from labelprobe.auditing.markers import best_marker
from labelprobe.auditing.model_checks import broken_causal_mask, cross_talk, pooled_positions, wrong_pooling
from labelprobe.auditing.result import Audit, Finding, rows_of
from labelprobe.auditing.subject import Subject, same_random_state
from labelprobe.encoding.prompt import common_stem
from labelprobe.encoding.vocabulary import Ids
from perturbations import InputError

MAX_ROWS, FEWEST_EXAMPLES = 5000, 16
WORTH_A_NOTE, IMBALANCED = 0.75, 10
NEVER_CHECKED = ("rows dropped before batching", "a loss other than the model's own", "markers without a fixed place")


def audit_batches(
    model: Any, batches: Any, tokenizer: Any, eval_batches: Any, answer_after: str | None, max_rows: int
) -> Audit:
    if answer_after is not None and not answer_after.strip():
        raise InputError('answer_after takes the words before the answer, such as "Answer:".')
    if max_rows < FEWEST_EXAMPLES:
        raise InputError(f"max_rows must be at least {FEWEST_EXAMPLES}.")
    subject = Subject(model, tokenizer)
    with same_random_state(), subject.without_dropout():
        sample = gather(batches, max_rows, (model, subject.base, tokenizer))
        examples = split_examples(subject, sample.batches)
        unchecked = [*NEVER_CHECKED, *([] if sample.is_whole else [f"rows beyond a sample of {max_rows:,}"])]

        shifted = shifted_twice(subject, examples)
        answers = find_answers(subject, examples, answer_after, shifted is not None)
        whole, no_target = sort_out(subject, answers, answer_after)
        findings = [shifted, *no_target]
        if subject.classifies:
            pooled = pooled_positions(subject, examples)
            findings.append(wrong_pooling(subject, examples, pooled))
            unchecked += [] if pooled else ["where the classifier pools"]
        else:
            findings.append(broken_causal_mask(subject, examples, whole) if subject.causal else None)
            findings.append(cross_talk(subject, examples))

        obstacle = _obstacle(subject, whole, answer_after)
        stem = () if obstacle or subject.classifies else common_stem([answer.value for answer in whole])
        leak, notes = (None, []) if obstacle else _leak(subject, whole, stem)
        findings += [leak, obstacle if whole else None]
        located = whole and not (answer_after is None and supervises_everything(subject, whole))
        if eval_batches is not None and located:
            prompts = gather(eval_batches, max_rows, (model, subject.base, tokenizer)).batches
            findings.append(mismatch(subject, whole, stem, split_examples(subject, prompts, need_labels=False)))
        else:
            unchecked.append("the prompts at inference" + " (none were given)" * (eval_batches is None))
    classes = 0 if obstacle else len({answer.value for answer in whole})
    notes += [] if obstacle else _class_notes(subject, whole)
    example = whole[0].draw(subject, len(stem)) if whole else None
    return Audit(filter(None, findings), notes, unchecked, len(rows_of(examples)), classes, example)


def _obstacle(subject: Subject, answers: Sequence[Answer], answer_after: str | None) -> Finding | None:
    """Why the answers cannot be taken for classes, if they cannot."""
    distinct = list({(answer.example.ids, answer.value): answer for answer in answers}.values())
    counts = Counter(answer.value for answer in distinct)
    if answer_after is None and supervises_everything(subject, answers):
        return Finding(
            "inconclusive",
            "The loss is on every token, so the answer cannot be located.",
            'Give the words before it, as in answer_after="Answer:" or --answer-after.',
        )
    if len(distinct) >= FEWEST_EXAMPLES and len(counts) == 1:
        return Finding(
            "no-target",
            f"Every example has the same target, {answers[0].name(subject)}, so nothing depends on the class.",
            "Supervise the label's own tokens. If the data is sorted by class, audit rows from all of it.",
            rows_of(answers),
            answers[0].draw(subject),
        )
    if len(distinct) >= FEWEST_EXAMPLES and not is_closed_set(distinct):
        return Finding(
            "inconclusive",
            f"The answers are no closed set: {len(distinct):,} examples have {len(counts):,} different ones.",
            "Audit more rows. If a label follows free text, give the words before it as answer_after.",
        )
    if len(distinct) < FEWEST_EXAMPLES or sum(count > 1 for count in counts.values()) < 2:
        return Finding(
            "inconclusive",
            f"{len(distinct):,} different examples are too few to tell a marker from chance.",
            f"Give at least {FEWEST_EXAMPLES}, with several of each class.",
        )
    return None


def _leak(subject: Subject, answers: Sequence[Answer], stem: Ids) -> tuple[Finding | None, list[str]]:
    def context(answer: Answer) -> Ids:
        if not subject.shift:
            return answer.example.ids
        return answer.example.ids[: answer.places[min(len(stem), len(answer.places) - 1)]]

    # A repeated row would confirm its own text as a marker, and a class of one row has none to hold out.
    distinct = {(context(answer), answer.value): answer for answer in reversed(answers)}
    counts = Counter(value for _, value in distinct)
    tested = sorted((answer for answer in distinct.values() if counts[answer.value] > 1), key=lambda a: a.row)
    numbers = {value: at for at, value in enumerate(counts)}
    marker = best_marker(list(map(context, tested)), [numbers[a.value] for a in tested]) if tested else None
    if marker is None or min(marker.accuracy, marker.recall) < WORTH_A_NOTE:
        return None, []
    at = min(at for at, places in marker.places.items() if places)
    answer, places = tested[at], sorted(marker.places[at])
    seen = (
        f"row {answer.row} has {subject.quote(answer.example.ids[place] for place in places)} at token {places[0]}, "
        f"and its target is {answer.name(subject)}"
    )
    if not marker.is_certain:
        return None, [f"Tokens at a fixed place give the class of {marker.accuracy:.0%} of rows, short of 99%: {seen}."]
    wrong = {(context(answer), answer.value) for at, answer in enumerate(tested) if at not in marker.places}
    reader = "pooled token" if subject.classifies else "position that predicts the class"
    return Finding(
        "leak",
        f"The {reader} can see a marker of it, right on {marker.accuracy:.1%} of held-out rows: {seen}.",
        "Take the marker out of the input"
        + (", or put the loss on the marker's own first token." if subject.shift else ", or mask it."),
        rows_of(answer for answer in answers if (context(answer), answer.value) not in wrong),
        answer.draw(subject, len(stem), places),
    ), []


def _class_notes(subject: Subject, answers: Sequence[Answer]) -> list[str]:
    notes = []
    by_value = {answer.value: answer for answer in answers}
    (most, largest), *_, (_, smallest) = Counter(answer.value for answer in answers).most_common()
    if largest >= IMBALANCED * smallest or largest >= 0.85 * len(answers):
        notes.append(
            f"The classes are imbalanced: {by_value[most].name(subject)} has {largest / len(answers):.0%} of the "
            f"examples, {largest / smallest:.0f} times as many as the rarest. Judge by macro-F1, not accuracy."
        )
    ((first, sharing),) = Counter(value[0] for value in by_value).most_common(1)
    if sharing > 1 and subject.shift:
        notes.append(
            f"{sharing} answers share their first token, {subject.quote([first])}. "
            "Score whole answers, since that token's logit cannot tell them apart."
        )
    return notes
