"""`audit`: somebody else's training set-up, before it trains."""

import warnings
from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from labelprobe.auditing.answers import (
    RowAnswer,
    are_class_sets,
    find_answers,
    is_closed_set,
    sort_out,
    supervises_everything,
)
from labelprobe.auditing.examples import (
    Sample,
    Supervised,
    by_line,
    gather,
    read_rows,
    split_examples,
    supervised_tool_results,
    thoughts_closed_twice,
)
from labelprobe.auditing.leak_checks import find_leaks
from labelprobe.auditing.model_checks import (
    broken_causal_mask,
    check_loss,
    cross_talk,
    line_of,
    moves_with_padding,
    padding_before_targets,
    pooled_positions,
    wrong_pooling,
)
from labelprobe.auditing.result import Audit, Finding, rows_of
from labelprobe.auditing.subject import Subject, TrainingLoop, loop_of, same_random_state
from labelprobe.auditing.token_checks import UNCHECKED as PAIRS_UNCHECKED
from labelprobe.auditing.token_checks import (
    impossible_classes,
    mismatches,
    never_stops,
    pair_findings,
    shifted_already,
    shifted_twice,
)
from labelprobe.encoding.prompt import common_stem
from labelprobe.encoding.vocabulary import IGNORED
from labelprobe.models.foreign import is_saved_classifier, load_foreign, tokenizer_of
from perturbations import InputError

MAX_ROWS, FEWEST_EXAMPLES = 5000, 16
IMBALANCED = 10
ANSWER_AFTER = 'as in answer_after="Answer:" or --answer-after "Answer:"'


@dataclass
class _Remarks:
    findings: list[Finding | None] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str | None] = field(default_factory=list)


def audit_batches(subject: Subject, batches: Any, eval_batches: Any, answer_after: str | None, max_rows: int) -> Audit:
    if answer_after is not None and not answer_after.strip():
        raise InputError('answer_after takes the words before the answer, such as "Answer:".')
    if max_rows < FEWEST_EXAMPLES:
        raise InputError(f"max_rows must be at least {FEWEST_EXAMPLES}.")
    said, shared = _Remarks(), (subject.model, subject.base, subject.tokenizer)
    with same_random_state(), subject.without_dropout():
        sample = gather(batches, max_rows, shared)
        if not sample.batches and subject.loop.loss is not None:
            return nothing_left(subject.loop)
        if any(batch.has_pairs for batch in sample.batches):
            return _audit_pairs(subject.loop, sample, max_rows)
        examples = split_examples(subject, sample.batches)
        _check_sample(subject, sample, examples, max_rows, said)
        answers = _whole_answers(subject, examples, answer_after, said)
        _check_model(subject, examples, answers, said)

        obstacle = _obstacle(subject, answers, answer_after)
        stem = () if obstacle or subject.classifies else common_stem([answer.value for answer in answers])
        if obstacle:
            said.findings.append(obstacle if answers else None)
            said.unchecked.append("markers of the class")
        else:
            search = find_leaks(subject, answers, stem)
            said.findings += search.findings
            said.notes += [*search.notes, *_class_notes(subject, answers)]
            said.unchecked += search.unchecked
        said.notes += never_stops(subject, answers)
        said.notes += [*supervised_tool_results(subject, examples), *thoughts_closed_twice(subject, examples)]

        located = answers and not (answer_after is None and supervises_everything(subject, answers))
        if eval_batches is not None and located:
            given = gather(eval_batches, max_rows, shared)
            said.findings += mismatches(
                subject, answers, stem, split_examples(subject, given.batches, need_labels=False)
            )
            said.unchecked.append(None if given.is_whole else f"inference prompts beyond a sample of {max_rows:,}")
        else:
            said.unchecked.append("the prompts at inference" + " (none were given)" * (eval_batches is None))
    classes = 0 if obstacle else len({answer.value for answer in answers})
    if classes and are_class_sets(subject, answers):
        classes = len(answers[0].value)
    example = answers[0].draw(subject, len(stem)) if answers else None
    findings, unchecked = filter(None, said.findings), filter(None, said.unchecked)
    return Audit(findings, said.notes, unchecked, len(rows_of(examples)), classes, example)


def _audit_pairs(loop: TrainingLoop, sample: Sample, most: int) -> Audit:
    unchecked = [*PAIRS_UNCHECKED, "rows dropped before batching"]
    unchecked += ["how many were dropped (unknown)"] * (loop.dropped is None)
    unchecked += [f"rows beyond a sample of {most:,}"] * (not sample.is_whole)
    rows = sum(len(batch.rows) for batch in sample.batches)
    return Audit(pair_findings(sample.batches, loop.max_length), _dropped_notes(loop), unchecked, rows, 0, None)


def nothing_left(loop: TrainingLoop) -> Audit:
    finding = Finding(
        "no-target",
        _dropping(loop, "every one") if loop.dropped else "The trainer has no row left to train on.",
        "Raise max_length, or shorten the texts: TRL's trainers drop a row whose answer does not fit.",
    )
    return Audit([finding], [], ["everything else, since there are no rows"], 0, 0, None)


def _dropping(loop: TrainingLoop, share: str) -> str:
    return f"The trainer dropped {loop.dropped:,} rows, {share}, whose answer did not fit max_length={loop.max_length}."


def _dropped_notes(loop: TrainingLoop) -> list[str]:
    if not loop.dropped:
        return []
    total = loop.dropped + loop.kept
    share = f"{loop.dropped / total:.0%} of {total:,}"
    return [f"{_dropping(loop, share)} The model will never see them. Raise max_length, or shorten the texts."]


def _check_sample(subject: Subject, sample: Sample, examples: Sequence[Supervised], most: int, said: _Remarks) -> None:
    loop = subject.loop
    said.notes += _dropped_notes(loop)
    one_by_one = all(len(batch.rows) == 1 for batch in sample.batches) and len(by_line(examples)) == len(examples)
    unseen = {
        "rows dropped before batching": True,
        "how many were dropped (unknown)": loop.dropped is None,
        f"rows beyond a sample of {most:,}": not sample.is_whole,
        "a loss other than the model's own": loop.loss is None,
        "padding and packing (the rows came one by one)": one_by_one and loop.loss is None,
        "pictures and sound, and the padding of their rows": any(batch.has_media for batch in sample.batches),
        "whether the model has as many classes as the labels": subject.has_stand_in_head,
    }
    said.unchecked += [what for what, applies in unseen.items() if applies]


def _whole_answers(
    subject: Subject, examples: Sequence[Supervised], after: str | None, said: _Remarks
) -> list[RowAnswer]:
    examples, impossible = impossible_classes(subject, examples)
    loss = check_loss(subject, examples)
    shifted = examples if loss.reads_in_place else shifted_already(subject, examples)
    answers = find_answers(subject, examples, after, set(shifted))
    whole, no_target = sort_out(subject, answers, after) if answers else ([], [])
    twice = shifted_twice(subject, shifted) if shifted and not loss.reads_in_place else None
    said.findings += [impossible, twice, loss.finding, *no_target]
    said.unchecked.append(loss.unchecked)
    if any(answer.reasoning for answer in whole):
        said.unchecked.append("the reasoning before the answer, which the model is trained to write itself")
    if any(_has_earlier_answer(subject, answer) for answer in whole):
        said.unchecked.append("answers before a row's last, and whether they are turns of one chat or other examples")
    return whole


def _has_earlier_answer(subject: Subject, answer: RowAnswer) -> bool:
    if not subject.shift:
        return False
    ids, labels = answer.example.ids, answer.example.labels[1 : (answer.reasoning or answer.places)[0] - 1]
    if IGNORED not in labels:
        return subject.chat is not None and subject.count(ids, subject.chat.replying) > 1
    return any(label != IGNORED == following for label, following in pairwise(labels))


def _check_model(
    subject: Subject, examples: Sequence[Supervised], answers: Sequence[RowAnswer], said: _Remarks
) -> None:
    if subject.classifies:
        pooled = pooled_positions(subject, examples)
        said.findings.append(wrong_pooling(subject, examples, pooled) or moves_with_padding(subject, answers, pooled))
        said.unchecked.append(None if pooled else "where the classifier pools")
        return
    said.findings.append(padding_before_targets(subject, examples))
    broken = None if subject.architecture.looks_ahead else broken_causal_mask(subject, examples, answers)
    crossed = cross_talk(subject, examples)
    packed = [line[0] for line in by_line(examples) if len(line) > 1 and "use_cache" not in line[0].batch.values]
    if packed and not crossed:
        caches = subject.caches(line_of(packed[0], end=int(packed[0].positions[-1]) + 1))
        if caches is not False and (with_cache := cross_talk(subject, examples, use_cache=True)):
            crossed = with_cache if caches else None
            said.unchecked.append(
                None
                if caches
                else "whether training passes use_cache=False, without which packed examples see each other"
            )
    alone = {line[0] for line in by_line(examples) if len(line) == 1}
    said.findings += [broken or moves_with_padding(subject, [a for a in answers if a.example in alone], {}), crossed]


def _obstacle(subject: Subject, answers: Sequence[RowAnswer], answer_after: str | None) -> Finding | None:
    """Why the answers cannot be taken for classes, if they cannot."""
    distinct = list({(answer.example.ids, answer.value): answer for answer in answers}.values())
    counts = Counter(answer.value for answer in distinct)
    if answer_after is None and supervises_everything(subject, answers):
        return Finding(
            "inconclusive",
            "The loss is on every token, so the answer cannot be located.",
            f"Give the words before it, {ANSWER_AFTER}.",
        )
    if len(distinct) >= FEWEST_EXAMPLES and len(counts) == 1:
        return Finding(
            "no-target",
            f"Every example has the same target, {answers[0].name(subject)}, so nothing depends on the class.",
            "Supervise the label's own tokens. If the data is sorted by class, audit rows from all of it.",
            rows_of(answers),
            answers[0].draw(subject),
        )
    if len(distinct) >= FEWEST_EXAMPLES and are_class_sets(subject, answers):
        return None
    if len(distinct) >= FEWEST_EXAMPLES and not is_closed_set(distinct):
        return Finding(
            "inconclusive",
            f"The answers are no closed set: {len(distinct):,} examples have {len(counts):,} different ones.",
            f"Audit more rows. If a label follows free text, give the words before it, {ANSWER_AFTER}.",
        )
    if len(distinct) < FEWEST_EXAMPLES or sum(count > 1 for count in counts.values()) < 2:
        return Finding(
            "inconclusive",
            f"{len(distinct):,} different examples are too few to tell a marker from chance.",
            f"Give at least {FEWEST_EXAMPLES}, with several of each class.",
        )
    return None


def _class_notes(subject: Subject, answers: Sequence[RowAnswer]) -> list[str]:
    if are_class_sets(subject, answers):
        return []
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


class AuditCallback(TrainerCallback):
    """Warns of a fault or a note before the first step, or with `stop` raises InputError on a fault.

    `result` keeps the audit.
    """

    def __init__(
        self,
        *,
        stop: bool = False,
        tokenizer: Any = None,
        eval_batches: Any = None,
        answer_after: str | None = None,
        max_rows: int = MAX_ROWS,
    ) -> None:
        self.stop, self._tokenizer, self._options = stop, tokenizer, (eval_batches, answer_after, max_rows)
        self.result: Audit | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        model = given["model"]
        tokenizer = tokenizer_of(model, self._tokenizer, given.get("processing_class"))
        loader = given["train_dataloader"]
        loop = loop_of(args, getattr(loader, "dataset", None))
        self.result = audit_batches(Subject(model, tokenizer, loop), loader, *self._options)
        if self.stop and self.result.has_fault:
            # Trainer looks at its stop flag only after a step.
            raise InputError(f"The audit stopped training. {self.result}")
        if self.result.verdict != "safe" or self.result.notes:
            warnings.warn(f"labelprobe audit. {self.result}", stacklevel=2)


def audit(
    model: Any,
    batches: Any = None,
    *,
    tokenizer: Any = None,
    eval_batches: Any = None,
    answer_after: str | None = None,
    max_rows: int = MAX_ROWS,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Audit:
    """Judge a Trainer, or a model and its batches. Nothing is trained, and nothing is changed.

    `batches` and `eval_batches` are a DataLoader, batches or single rows with `input_ids` (and for training `labels`),
    or a JSON Lines file of rows. `answer_after` is the text before the answer, for a loss on every token.
    `model` may be a name too, and is then loaded on `device`.
    """
    loop, has_stand_in_head = TrainingLoop(), False
    with same_random_state():
        if hasattr(model, "get_train_dataloader"):
            trainer, model = model, model.model
            if batches is None and trainer.train_dataset is None:
                raise InputError("The trainer has no train_dataset to audit.")
            dataset = trainer.train_dataset if batches is None else None
            loop = loop_of(trainer.args, dataset, trainer)
            if isinstance(dataset, Sized) and not len(dataset):
                return nothing_left(loop)
            batches = trainer.get_train_dataloader() if batches is None else batches
            own = trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None)
            tokenizer = tokenizer_of(model, tokenizer, *own)
        elif batches is None:
            raise InputError("Give a Trainer, or a model and its batches: lp.audit(model, batches, tokenizer=...).")
        elif isinstance(model, str | Path):
            batches = read_rows(batches) if isinstance(batches, str | Path) else batches
            batches = batches if hasattr(batches, "__len__") else list(batches)
            outputs = _outputs(batches)
            model, own = load_foreign(str(model), None, device, trust_remote_code, outputs)
            tokenizer = tokenizer_of(model, tokenizer, own)
            has_stand_in_head = outputs is not None and not is_saved_classifier(model.config)
        subject = Subject(model, tokenizer_of(model, tokenizer), loop, has_stand_in_head)
        return audit_batches(subject, batches, eval_batches, answer_after, max_rows)


def _outputs(batches: Any) -> int | None:
    """Rows with one label, or a row of values, call for a sequence classifier. Its head's size does not matter."""
    values = [batch.values for batch in gather(batches, 100).batches if "labels" in batch.values]
    per_token = [own["labels"].shape == own["input_ids"].shape or (own["labels"] == IGNORED).any() for own in values]
    return 2 if 2 * sum(per_token) < len(per_token) or any(own["labels"].ndim == 1 for own in values) else None
