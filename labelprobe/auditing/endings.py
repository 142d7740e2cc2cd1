"""Do the prompts at inference end as those in training do?"""

from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile, takewhile

from labelprobe.auditing.answers import Answer
from labelprobe.auditing.diagram import diagram
from labelprobe.auditing.examples import Supervised
from labelprobe.auditing.markers import RIGHT_ON
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import IGNORED, Ids

LONGEST_ENDING, ENOUGH_PROMPTS, QUOTED = 16, 4, 8
SENTENCE_ENDS = set(".?!。？！")


def mismatch(subject: Subject, answers: Sequence[Answer], stem: Ids, examples: Sequence[Supervised]) -> Finding | None:
    """A prompt may go on into `stem`, the start that all answers share."""
    training = [a.example.ids[: a.places[0]] if subject.shift else a.example.ids for a in answers]
    prompts = {example: _prompt(subject, example) for example in examples}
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
        odd = [] if any(_ends(prompt, extra) for prompt in training) else list(examples)
    if not odd:
        return None
    ids = prompts[odd[0]]
    return Finding(
        "mismatch",
        f"{len(odd):,} of {len(examples):,} inference prompts end differently from the training prompt: "
        f"{subject.quote(ids[-QUOTED:])} against {subject.quote(training[0][-QUOTED:])}.",
        "Build both with one function. Look for a trailing space, an added end token, a missing generation prompt "
        "and truncation.",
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
    starts = [at for at in range(2, len(labels)) if labels[at] != IGNORED == labels[at - 1]]
    return example.ids[: starts[-1]] if starts else example.ids


def _shared_ending(prompts: Sequence[Ids]) -> Ids:
    ending: Ids = ()
    for length in range(1, LONGEST_ENDING + 1):
        ((longer, count),) = Counter(prompt[-length:] for prompt in prompts).most_common(1)
        if count < RIGHT_ON * len(prompts) or len(longer) < length:
            break
        ending = longer
    return ending


def _ends(prompt: Ids, ending: Ids) -> bool:
    return not ending or prompt[-len(ending) :] == ending
