"""`audit`: somebody else's training set-up, before it trains."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback

from labelprobe.auditing.answers import (
    RowAnswer,
    are_class_sets,
    are_free_form,
    are_plain_texts,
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
)
from labelprobe.auditing.generation_checks import generation_flaws, generation_notes, whole_replies
from labelprobe.auditing.leak_checks import allow_for_reasoning, find_leaks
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
from labelprobe.auditing.token_checks import (
    fed_their_targets,
    impossible_classes,
    mismatches,
    pair_findings,
    prompt_ending,
    shifted_already,
    shifted_twice,
    start_token_twice,
    supervised_tool_results,
    thoughts_closed_twice,
)
from labelprobe.encoding.prompt import common_stem
from labelprobe.encoding.vocabulary import IGNORED, Ids
from labelprobe.models.foreign import is_saved_classifier, load_foreign, tokenizer_of
from labelprobe.notices import Notice
from perturbations import InputError
from perturbations.errors import option

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin, Trainer

Batches = Iterable[Any] | Mapping[str, Any] | str | Path

MAX_ROWS, FEWEST_EXAMPLES = 5000, 16
IMBALANCED_RATIO, IMBALANCED_SHARE = 10, 0.85  # Of the largest class: to the smallest, and of all examples.


@dataclass
class _Remarks:
    """What the checks have given so far. One that has nothing to say gives None."""

    findings: list[Finding | None] = field(default_factory=list)
    notes: list[Notice] = field(default_factory=list)
    unchecked: list[Notice | None] = field(default_factory=list)

    def not_checked(self, code: str, applies: object = True, **values: Any) -> None:
        if applies:
            self.unchecked.append(Notice(code, **values))

    def audit(self, **fields: Any) -> Audit:
        return Audit(list(filter(None, self.findings)), self.notes, list(filter(None, self.unchecked)), **fields)


def _audit_batches(subject: Subject, batches: Any, eval_batches: Any, answer_after: str | None, max_rows: int) -> Audit:
    if answer_after is not None and not answer_after.strip():
        raise InputError(f'{option("answer_after")} takes the words before the answer, such as "Answer:".')
    if max_rows < FEWEST_EXAMPLES:
        raise InputError(f"{option('max_rows')} must be at least {FEWEST_EXAMPLES}.")
    remarks, shared = _Remarks(), (subject.model, subject.base, subject.tokenizer)
    with same_random_state(subject.device), subject.without_dropout():
        sample = gather(batches, max_rows, shared)
        if not sample.batches and subject.loop.loss is not None:
            return _nothing_left(subject.loop)
        if any(batch.has_pairs for batch in sample.batches):
            return _audit_pairs(subject.loop, sample, max_rows)
        examples = split_examples(subject, sample.batches)
        _check_coverage(subject.loop, sample, max_rows, remarks)
        _check_sample(subject, sample, examples, remarks)
        given = None if eval_batches is None else gather(eval_batches, max_rows, shared)
        prompts = split_examples(subject, given.batches, need_labels=False) if given else []
        ending = prompt_ending(subject, prompts)
        answers, free_form = _whole_answers(subject, examples, answer_after, ending, remarks)
        _check_model(subject, examples, answers, remarks)
        for check in (supervised_tool_results, thoughts_closed_twice, start_token_twice):
            remarks.notes += check(subject, examples)

        if free_form:
            stem, classes = common_stem([answer.value for answer in answers]), 0
            remarks.not_checked("unchecked-markers-free-form")
        else:
            stem, classes = _check_classes(subject, answers, answer_after, bool(prompts), remarks)

        located = answers and not (answer_after is None and supervises_everything(subject, answers))
        remarks.not_checked("unchecked-answer-start", free_form and answers and not located)
        if given and located:
            remarks.findings += mismatches(subject, answers, stem, prompts)
            remarks.not_checked("unchecked-prompts-beyond-sample", not given.is_whole, rows=max_rows)
        else:
            remarks.not_checked("unchecked-prompts-not-given" if eval_batches is None else "unchecked-prompts")
    example = answers[0].draw(subject, len(stem)) if answers else None
    return remarks.audit(rows=len(rows_of(examples)), classes=classes, example=example, free_form=free_form)


def _check_classes(
    subject: Subject, answers: Sequence[RowAnswer], after: str | None, has_prompts: bool, remarks: _Remarks
) -> tuple[Ids, int]:
    """Search for markers. Gives the start that all answers share, and the number of classes."""
    if obstacle := _obstacle(subject, answers, after):
        remarks.findings.append(obstacle if answers else None)
        remarks.not_checked("unchecked-markers")
        return (), 0
    stem = () if subject.classifies else common_stem([answer.value for answer in answers])
    search = find_leaks(subject, answers, stem)
    are_plain = are_plain_texts(subject, answers)
    may_reason = are_plain and not has_prompts and not any(answer.reasoning for answer in answers)
    remarks.findings += allow_for_reasoning(subject, answers, stem, search.findings) if may_reason else search.findings
    if are_plain and after is None:
        remarks.notes.append(Notice("class-taken-from-end", answer=answers[0].name(subject), row=answers[0].row))
    remarks.notes[:0] = [*search.notes, *_class_notes(subject, answers)]
    remarks.unchecked += search.unchecked
    if reasoned := [answer for answer in answers if answer.reasoning]:
        remarks.notes.append(Notice("class-read-from-reply", count=len(reasoned), total=len(answers)))
        remarks.not_checked("unchecked-reasoning")
    return stem, len(answers[0].value if are_class_sets(subject, answers) else {answer.value for answer in answers})


def _audit_pairs(loop: TrainingLoop, sample: Sample, most: int) -> Audit:
    remarks = _Remarks([*pair_findings(sample.batches, loop.max_length)])
    for code in ("unchecked-pair-markers", "unchecked-pair-model", "unchecked-prompts"):
        remarks.not_checked(code)
    _check_coverage(loop, sample, most, remarks)
    return remarks.audit(rows=sum(len(batch.rows) for batch in sample.batches))


def _nothing_left(loop: TrainingLoop) -> Audit:
    message = Notice("no-rows-to-train-on")
    if loop.dropped:
        message = Notice("all-rows-dropped", dropped=loop.dropped, limit=loop.max_length)
    return Audit([Finding("no-target", message, Notice("make-rows-fit"))], [], [Notice("unchecked-everything")])


def _check_coverage(loop: TrainingLoop, sample: Sample, most: int, remarks: _Remarks) -> None:
    """The rows that the audit never saw."""
    if loop.dropped:
        total = loop.dropped + loop.kept
        counts = {"dropped": loop.dropped, "total": total, "share": loop.dropped / total}
        remarks.notes.append(Notice("trainer-dropped-rows", limit=loop.max_length, **counts))
    remarks.not_checked("unchecked-dropped-rows")
    remarks.not_checked("unchecked-dropped-count", loop.dropped is None)
    remarks.not_checked("unchecked-beyond-sample", not sample.is_whole, rows=most)


def _check_sample(subject: Subject, sample: Sample, examples: Sequence[Supervised], remarks: _Remarks) -> None:
    one_by_one = all(len(batch.rows) == 1 for batch in sample.batches) and len(by_line(examples)) == len(examples)
    remarks.not_checked("unchecked-other-loss", subject.loop.loss is None)
    remarks.not_checked("unchecked-padding", one_by_one and subject.loop.loss is None)
    remarks.not_checked("unchecked-media", any(batch.has_media for batch in sample.batches))
    remarks.not_checked("unchecked-class-count", subject.has_stand_in_head)


def _whole_answers(
    subject: Subject, examples: Sequence[Supervised], after: str | None, ending: Ids, remarks: _Remarks
) -> tuple[list[RowAnswer], bool]:
    """Those that are left to judge, and whether they are free-form."""
    examples, impossible = impossible_classes(subject, examples)
    if fed := fed_their_targets(subject, examples):  # Every other finding would follow from this one.
        remarks.findings.append(fed)
        remarks.not_checked("unchecked-loss")
        return [], False
    loss = check_loss(subject, examples)
    shifted = examples if loss.reads_in_place else shifted_already(subject, examples)
    answers = find_answers(subject, examples, after, set(shifted), ending)
    free_form = len({answer.example.ids for answer in answers}) >= FEWEST_EXAMPLES and are_free_form(subject, answers)
    if free_form:
        answers = whole_replies(subject, answers)
    whole, no_target = sort_out(subject, answers, after) if answers else ([], [])
    twice = shifted_twice(subject, shifted) if shifted and not loss.reads_in_place else None
    remarks.findings += [impossible, twice, loss.finding, *no_target]
    if not twice and whole and (free_form or any(answer.whole for answer in whole)):
        findings, notes = generation_flaws(subject, whole_replies(subject, [a for a in answers if a.value]), examples)
        remarks.findings += findings
        remarks.notes += notes
    else:
        remarks.notes += generation_notes(subject, whole)
    remarks.unchecked.append(loss.unchecked)
    remarks.not_checked("unchecked-earlier-answers", any(_has_earlier_answer(subject, answer) for answer in whole))
    return whole, free_form


def _has_earlier_answer(subject: Subject, answer: RowAnswer) -> bool:
    if not subject.shift:
        return False
    ids, labels = answer.example.ids, answer.example.labels[1 : (answer.reasoning or answer.places)[0] - 1]
    if IGNORED not in labels:
        return subject.chat is not None and subject.count(ids, subject.chat.replying) > 1
    return any(label != IGNORED == following for label, following in pairwise(labels))


def _check_model(
    subject: Subject, examples: Sequence[Supervised], answers: Sequence[RowAnswer], remarks: _Remarks
) -> None:
    if subject.classifies:
        pooled = pooled_positions(subject, examples)
        remarks.findings.append(
            wrong_pooling(subject, examples, pooled) or moves_with_padding(subject, answers, pooled)
        )
        remarks.not_checked("unchecked-pooling", not pooled)
        return
    remarks.findings.append(padding_before_targets(subject, examples))
    broken = broken_causal_mask(subject, examples, answers) if subject.shift else None
    crossed = cross_talk(subject, examples)
    packed = [line[0] for line in by_line(examples) if len(line) > 1 and "use_cache" not in line[0].batch.values]
    if packed and not crossed:
        caches = subject.caches(line_of(packed[0], end=int(packed[0].positions[-1]) + 1))
        if caches is not False and (with_cache := cross_talk(subject, examples, use_cache=True)):
            crossed = with_cache if caches else None
            remarks.not_checked("unchecked-cache", not caches)
    alone = {line[0] for line in by_line(examples) if len(line) == 1}
    remarks.findings += [broken or moves_with_padding(subject, [a for a in answers if a.example in alone], {}), crossed]


def _obstacle(subject: Subject, answers: Sequence[RowAnswer], answer_after: str | None) -> Finding | None:
    """Why the answers cannot be taken for classes, if they cannot."""
    distinct = list({(answer.example.ids, answer.value): answer for answer in answers}.values())
    counts = Counter(answer.value for answer in distinct)
    if answer_after is None and supervises_everything(subject, answers):
        return Finding.of("inconclusive", Notice("loss-on-every-token"))
    if len(distinct) >= FEWEST_EXAMPLES:
        if len(counts) == 1:
            message = Notice("same-target", target=answers[0].name(subject))
            return Finding.of("no-target", message, rows_of(answers), answers[0].draw(subject))
        if are_class_sets(subject, answers):
            return None
        if not is_closed_set(distinct):
            return Finding.of("inconclusive", Notice("open-answers", examples=len(distinct), answers=len(counts)))
        if sum(count > 1 for count in counts.values()) >= 2:
            return None
    return Finding.of("inconclusive", Notice("too-few-examples", examples=len(distinct), least=FEWEST_EXAMPLES))


def _class_notes(subject: Subject, answers: Sequence[RowAnswer]) -> list[Notice]:
    if are_class_sets(subject, answers):
        return []
    notes = []
    by_value = {answer.value: answer for answer in answers}
    (most, largest), *_, (_, smallest) = Counter(answer.value for answer in answers).most_common()
    if largest >= IMBALANCED_RATIO * smallest or largest >= IMBALANCED_SHARE * len(answers):
        name, share = by_value[most].name(subject), largest / len(answers)
        notes.append(Notice("imbalanced-answers", answer=name, share=share, ratio=largest / smallest))
    ((first, sharing),) = Counter(value[0] for value in by_value).most_common(1)
    if sharing > 1 and subject.shift:
        notes.append(Notice("answers-share-first-token", count=sharing, token=subject.quote([first])))
    return notes


class AuditCallback(TrainerCallback):
    """Warns of a fault or a note before the first step, or with `stop` raises InputError on a fault.

    `tokenizer`, `eval_batches`, `answer_after` and `max_rows` are as for `audit`. `result` keeps the audit.
    """

    def __init__(
        self,
        *,
        stop: bool = False,
        tokenizer: "PreTrainedTokenizerBase | ProcessorMixin | None" = None,
        eval_batches: Batches | None = None,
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
        self.result = _audit_batches(Subject(model, tokenizer, loop), loader, *self._options)
        if self.stop and self.result.has_fault:
            # Trainer looks at its stop flag only after a step.
            raise InputError(f"The audit stopped training. {self.result}")
        if self.result.verdict != "safe" or self.result.notes:
            warnings.warn(f"labelprobe audit. {self.result}", stacklevel=2)


def audit(
    model: "Trainer | torch.nn.Module | str | Path",
    batches: Batches | None = None,
    *,
    tokenizer: "PreTrainedTokenizerBase | ProcessorMixin | None" = None,
    eval_batches: Batches | None = None,
    answer_after: str | None = None,
    max_rows: int = MAX_ROWS,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Audit:
    """Judge a Trainer, or a model and its batches. Nothing is trained, and nothing is changed.

    Args:
        model: A Transformers or TRL trainer, a model, or a model's name or folder.
        batches: A DataLoader, batches or single rows with `input_ids` and `labels`, or a JSON Lines file of rows.
            With a trainer, its own training batches by default.
        tokenizer: By default the trainer's, or the one saved with the model.
        eval_batches: The tokenized prompts at inference, in any form that `batches` takes. They need no labels.
        answer_after: The text before the class, or before the whole reply, in plain text with a loss on every token.
        max_rows: How many rows to audit, drawn from all over the data.
        device: Where a model that is given by name is loaded, in its own dtype: "auto", or any of PyTorch's.
        trust_remote_code: Whether code that comes with such a model may run.

    Returns:
        The `verdict`, with its `findings`, `notes`, and what is left `unchecked`.
    """
    loop, has_stand_in_head = TrainingLoop(), False
    with same_random_state(torch.device("cpu")):
        if hasattr(model, "get_train_dataloader"):
            trainer: Any = model
            model = trainer.model
            if batches is None and trainer.train_dataset is None:
                raise InputError("The trainer has no train_dataset to audit.")
            dataset = trainer.train_dataset if batches is None else None
            loop = loop_of(trainer.args, dataset, trainer)
            if isinstance(dataset, Sized) and not len(dataset):
                return _nothing_left(loop)
            batches = trainer.get_train_dataloader() if batches is None else batches
            candidates = trainer.processing_class, getattr(trainer.data_collator, "tokenizer", None)
            tokenizer = tokenizer_of(model, tokenizer, *candidates)
        elif batches is None:
            raise InputError("Give a Trainer, or a model and its batches: lp.audit(model, batches, tokenizer=...).")
        elif isinstance(model, str | Path):
            batches = read_rows(batches) if isinstance(batches, str | Path) else batches
            batches = batches if hasattr(batches, "__len__") else list(batches)
            outputs = _outputs(batches)
            model, saved = load_foreign(str(model), None, device, trust_remote_code, outputs, dtype="auto")
            tokenizer = tokenizer_of(model, tokenizer, saved)
            has_stand_in_head = outputs is not None and not is_saved_classifier(model.config)
        subject = Subject(model, tokenizer_of(model, tokenizer), loop, has_stand_in_head)
        return _audit_batches(subject, batches, eval_batches, answer_after, max_rows)


def _outputs(batches: Any) -> int | None:
    """Rows with one label, or a row of values, call for a sequence classifier. Its head's size does not matter."""
    labelled = [batch.values for batch in gather(batches, 100).batches if "labels" in batch.values]
    pairs = [(values["input_ids"], values["labels"]) for values in labelled]
    per_token = [labels.shape == ids.shape or _are_tokens(labels) for ids, labels in pairs]
    return 2 if 2 * sum(per_token) < len(per_token) or any(labels.ndim == 1 for _, labels in pairs) else None


def _are_tokens(labels: torch.Tensor) -> bool:
    """As an encoder-decoder's are, which differ in length from its inputs. A set of classes has only 0 and 1."""
    return bool((labels == IGNORED).any() or (not labels.is_floating_point() and labels.max() > 1))
