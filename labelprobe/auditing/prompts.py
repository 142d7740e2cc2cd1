"""Do the prompts at inference begin and end as those in training do?"""

from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile, takewhile

from labelprobe.auditing.answers import RowAnswer
from labelprobe.auditing.diagram import diagram
from labelprobe.auditing.examples import Supervised
from labelprobe.auditing.replies import last_reply
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.prompt import common_stem
from labelprobe.encoding.vocabulary import IGNORED, Ids

LONGEST_ENDING, ENOUGH_PROMPTS, QUOTED = 16, 4, 8
NEARLY_ALL = 0.99
SENTENCE_ENDS = set(".?!。？！")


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
        diagram(subject, f"inference row {odd[0].row}", ids, {len(ids) - 1: "answer"} if subject.causal else {}),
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
        diagram(subject, f"inference row {odd[0].row}", ids, {len(ids) - 1: "answer"} if subject.causal else {}),
    )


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
