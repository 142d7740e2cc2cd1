"""From settings to plans: each run resolved, compiled, scanned, judged and keyed, before any weights load."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from labelprobe.data.splits import sample_task
from labelprobe.data.task import SPLITS, Example, Task
from labelprobe.data.unlabelled import read_examples
from labelprobe.encoding.compiling import Compiler
from labelprobe.encoding.marking import WHOLE, Marking
from labelprobe.encoding.pretrained import Pretrained, open_pretrained
from labelprobe.encoding.prompt import Prompt, Shown
from labelprobe.encoding.verdict import Verdict, judge, seen_fields, visible_signature
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.models.heads import HEADS
from labelprobe.models.methods import METHODS
from labelprobe.notices import Notice
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect
from labelprobe.scanning.given import marker_from_column, marker_from_pattern
from labelprobe.scanning.kinds import ColumnMarker
from labelprobe.scanning.markers import Marker
from labelprobe.scanning.result import Scan, ScanFinding
from labelprobe.spec import TUNABLE, RunSpec, digest
from labelprobe.store.record import DataRecord, ModelRecord, Plan, Tuning
from labelprobe.store.run import Run
from perturbations import InputError, Layout
from perturbations.errors import listing
from perturbations.templates import ANSWER_FIELDS, CHOICES, content_fields, split_template

log = logging.getLogger("labelprobe")
ROWS_TRIED = 200
WHOLE_FIELD_FROM = 0.5  # The reliability of a field alone: nearer to always right than to guessing.

DEFAULT_MAX_LENGTH = 512


class NoMarker(InputError):
    """The scan found nothing that can be taken out of a row."""


@dataclass(frozen=True)
class MarkerOptions:
    """`marker` is "auto" or a regular expression, and `eval` has unlabelled rows as they will be served."""

    marker: str | None = None
    marker_column: str | None = None
    served_as: str | None = None
    eval: Any = None

    def __post_init__(self) -> None:
        if self.served_as is not None and self.eval is not None:
            raise InputError("--served-as and --eval both say how the marker is served. Give one of them.")
        if not self and (self.served_as is not None or self.eval is not None):
            raise InputError("--served-as and --eval say how a marker is served. Add --marker auto.")

    def __bool__(self) -> bool:
        return bool(self.marker or self.marker_column)

    def marking(self, task: Task, layout: Layout) -> Marking:
        fields = fields_of(task, layout)
        column = WHOLE if task.text_columns == (self.marker_column,) and WHOLE in fields else self.marker_column
        if column is not None and column not in fields:
            raise InputError(
                f'The model reads {listing(fields)}, and not "{column}". Put {{{column}}} in a --template, or give it '
                "as another --text-column."
            )
        if self.marker == "auto":
            markers = _found(scanned(task, (column,) if column else fields))
        elif self.marker:
            markers = [_matching(_corpus(task, fields), [column] if column else fields, self.marker)]
        else:
            markers = [marker_from_column(_corpus(task, fields), column or WHOLE)]
        marking = Marking(tuple(markers), (), len(task.text_columns) < 2)
        if self.served_as is not None:
            return replace(marking, served=(self.served_as,) * len(markers))
        return marking if self.eval is None else replace(marking, served=self._learnt(marking, task, fields))

    def _learnt(self, marking: Marking, task: Task, fields: Sequence[str]) -> tuple[str | None, ...]:
        named = {marker.column for marker in marking.markers} & set(fields) - {WHOLE, *task.text_columns}
        served: list[str | None] = []
        examples = [own for own in read_examples(self.eval, task.reading, fields=named)[1] if own.text]
        for marker in marking.markers:
            texts = [example.fields.get(marker.column, example.text) for example in examples]
            served.append(marker.served_filling(texts))
            if served[-1] is None and sum(marker.value(text) is not None for text in texts) > len(texts) / 5:
                log.warning(
                    f"In the rows of --eval, {marker.description} has no one usual value, so the rows are not scored "
                    "as served. Give a value with --served-as."
                )
                return ()
        return tuple(served)


def fields_of(task: Task, layout: Layout) -> tuple[str, ...]:
    """The columns of a training input. The options of multiple choice are scanned in any case."""
    text = task.text_columns if len(task.text_columns) > 1 else (WHOLE,)
    names = [name for name in content_fields(layout.train) if name != CHOICES or not task.has_choices]
    return tuple(dict.fromkeys(column for name in names for column in (text if name == WHOLE else (name,))))


@lru_cache(maxsize=4)
def scanned(task: Task, fields: tuple[str, ...]) -> Scan:
    return detect(_corpus(task, fields), notes=False)


def with_markers(
    verdict: Verdict, task: Task, layout: Layout, prompt: Prompt, vocabulary: Vocabulary
) -> tuple[Verdict, list[Notice]]:
    """A leak or a suspect in the data that the read position can see is the run's too, whatever its layout.

    A suspect of form in the task's own text, such as its length, gets a notice alone. Most real sets have one.
    """
    notices, findings = [], []
    for found in _in_sight(task, layout, prompt):
        if not _reaches(found, task, prompt, vocabulary):
            notices.append(Notice("marker-lost", marker=found.marker, model=vocabulary.name))
            continue
        notices.append(Notice("data-leaks" if found.level == "leak" else "data-may-leak", finding=found.message))
        is_usual = found.level == "suspect" and found.kind == "form" and found.column not in layout.columns
        if found.kind != "duplicate" and not is_usual:
            findings.append(found)
    if scanned(task, fields_of(task, layout)).verdict == "inconclusive":
        notices.append(Notice("too-few-rows-to-scan"))
    if not findings:
        return verdict, notices
    worst = max(findings, key=_strength)
    bits = max(verdict.leak_bits, round(worst.bits, 4))
    if worst.level == "leak":
        verdict = replace(verdict, verdict="leak", leak_bits=bits, marker=worst.marker, marker_field=worst.column)
    elif verdict.verdict != "leak":
        verdict = replace(verdict, leak_bits=bits, suspect=worst.marker, suspect_field=worst.column)
    return replace(verdict, verdict="suspect") if verdict.verdict == "safe" else verdict, notices


def found_marking(task: Task, layout: Layout, prompt: Prompt, vocabulary: Vocabulary) -> Marking | None:
    """The markers that a trained run is measured on: every leak, and the suspect of a field that the template adds.

    A suspect in the task's own text is left, since it may be the task, and the baseline reads it too.
    """
    findings = [
        found
        for found in _in_sight(task, layout, prompt)
        if found.kind != "duplicate" and _reaches(found, task, prompt, vocabulary)
    ]
    markers = [found.handle for found in findings if found.level == "leak" and found.handle]
    for column in fields_of(task, layout):
        of_column = [found for found in findings if found.column == column]
        if column in (WHOLE, *task.text_columns) or not of_column:
            continue
        worst = max(of_column, key=_strength)
        if worst.handle:
            markers.append(worst.handle)
        elif worst.reliability >= WHOLE_FIELD_FROM:
            slot = task.classes.index(worst.classes[0]) if task.multi_label and worst.classes else 0
            markers = [marker for marker in markers if marker.column != column]
            markers.append(ColumnMarker(column=column, description=f'the field "{column}"', slot=slot))
    return Marking(tuple(dict.fromkeys(markers)), (), len(task.text_columns) < 2) if markers else None


def _in_sight(task: Task, layout: Layout, prompt: Prompt) -> list[ScanFinding]:
    """The leaks and suspects in what the read position sees in training."""
    seen, fields = seen_fields(prompt, training=True), fields_of(task, layout)
    return [
        found
        for found in scanned(task, fields).findings
        if found.level != "note"
        and (found.column in seen if found.column in fields else CHOICES in seen or found.kind == "duplicate")
    ]


def _strength(found: ScanFinding) -> tuple[bool, float]:
    return found.level == "leak", found.bits


def _reaches(found: ScanFinding, task: Task, prompt: Prompt, vocabulary: Vocabulary) -> bool:
    """Whether the tokens change when the marker is taken out, in any of a few rows that have it."""
    if found.handle is None:
        return True
    marking, split = Marking((found.handle,), (), len(task.text_columns) < 2), next(iter(task.splits.values()))
    rows = split.take(range(0, len(split), max(1, len(split) // (10 * ROWS_TRIED)))).examples
    pairs = [(row, absent) for row in rows if _cells(absent := marking.absent(row)) != _cells(row)][:ROWS_TRIED]
    shown = [Shown.everywhere([0] * prompt.slots)] * 2
    inputs = (prompt.encode(vocabulary, pair, shown) for pair in pairs)
    return not pairs or any(one.ids != other.ids for one, other in inputs)


def _cells(example: Example) -> tuple[object, ...]:
    return example.text, dict(example.fields), example.choices


def _corpus(task: Task, fields: Sequence[str]) -> Corpus:
    if len(task.text_columns) > 1 and WHOLE in task.text_columns:  # Here it names one column, and not all of them.
        task = replace(task, splits={name: replace(s, texts=list(s.fields[WHOLE])) for name, s in task.splits.items()})
    corpus = Corpus.of(task, fields)
    if "train" in corpus.splits:
        return corpus
    return replace(corpus, splits={})  # Markers are learnt from the labelled rows that there are.


def _found(scan: Scan) -> list[Marker]:
    """The leaks, or failing those the worst suspect."""
    leaks, suspects = ([f.handle for f in scan.at(level) if f.handle] for level in ("leak", "suspect"))
    if not leaks and not suspects:
        said = f"{scan.summary} That cannot be taken out of a row." if scan.findings else scan.summary
        raise NoMarker(f"There is no marker to test. {said} Name one with --marker REGEX or --marker-column NAME.")
    return list(dict.fromkeys(leaks or suspects[:1]))


def _matching(corpus: Corpus, columns: Sequence[str], pattern: str) -> Marker:
    refusals = []
    for column in columns:
        try:
            return marker_from_pattern(corpus, column, pattern)
        except InputError as refusal:
            refusals.append(refusal)
    raise refusals[0]


class Planned(NamedTuple):
    """A plan, with the rows and the tokenizer that it uses."""

    plan: Plan
    task: Task
    pretrained: Pretrained


def plan_runs(
    task: Task, specs: Iterable[RunSpec], tuning: Tuning | None = None, arguments: Sequence[str] = ()
) -> list[Planned]:
    """Specs that come to the same run are planned once. `arguments` name the data on a command line."""
    planner = Planner(task, tuning, finds_markers=not (tuning and tuning.trial), arguments=arguments)
    planned: dict[str, Planned] = {}
    for spec in specs:
        item = planner.plan(spec)
        planned.setdefault(item.plan.key, item)
    return list(planned.values())


def plan_beside(run: Run, pretrained: Pretrained, spec: RunSpec) -> Planned:
    """Another layout on a stored run's rows, with that run's baseline and the key that the whole task would give."""
    record = run.record
    planner = Planner(run.task, record.tuning, finds_markers=True, arguments=record.data.arguments)
    planner.fingerprint = record.data.fingerprint
    planner.samples[spec.train_per_class, spec.eval_rows] = run.task
    planner.opened[spec.model] = pretrained
    item = planner.plan(spec)
    return item._replace(plan=item.plan.model_copy(update={"baseline": record.baseline}))


def resolve(spec: RunSpec, task: Task, pretrained: Pretrained) -> RunSpec:
    """Fill in what the model and the data decide, and clear settings that do not apply to this run."""
    limit = pretrained.max_length
    if spec.max_length and limit and spec.max_length > limit:
        raise InputError(f"{spec.model} takes at most {limit:,} tokens. Lower --max-length from {spec.max_length:,}.")
    method = METHODS[spec.method]
    if method.needs_float32 and spec.dtype == "bfloat16":
        raise InputError(
            f"--method {spec.method} trains in float32, as bfloat16 would lose its updates. Leave out --dtype."
        )
    changes = {
        "lr": spec.lr if "lr" in spec.model_fields_set else method.lr,
        **{name: RunSpec.model_fields[name].default for name in method.unused},
        "language": spec.language or task.language,
        "max_length": spec.max_length or min(limit or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH),
        **{"pooling": None, "read_at": None, "loss": RunSpec().loss},
        **HEADS[spec.head].settings(spec, task, pretrained.causal),
    }
    return spec.model_copy(update=changes)


class _Compiled(NamedTuple):
    prompt: Prompt
    tokens: dict[str, Any]
    signature: str
    codes: tuple[str, ...]
    verdict: Verdict
    notices: tuple[str, ...]
    found_marking: Marking | None
    trains_as: Layout | None


class Planner:
    """Opens each model, draws each sample and compiles each prompt once, however large the study.

    A `marking` that is given enters the keys. With `finds_markers`, a plan gets the one that the scan finds in its
    inputs. That changes what is measured and not what is trained, so it enters no key.
    """

    def __init__(
        self,
        task: Task,
        tuning: Tuning | None = None,
        marking: Marking | None = None,
        compiler: Callable[..., Compiler] = Compiler,
        finds_markers: bool = False,
        arguments: Sequence[str] = (),
    ) -> None:
        self.marking, self.compiler = marking, compiler
        self.finds_markers, self.arguments = finds_markers, tuple(arguments)
        self.task, self.tuning, self.fingerprint = task, tuning, task.fingerprint
        self.samples: dict[tuple[int | None, int | None], Task] = {}
        self.kept: dict[tuple[object, ...], Task] = {}
        self.opened: dict[str, Pretrained] = {}
        self.compiled: dict[str, _Compiled] = {}

    def plan(self, wanted: RunSpec) -> Planned:
        if wanted.model not in self.opened:
            self.opened[wanted.model] = open_pretrained(wanted.model, wanted.trust_remote_code)
        pretrained = self.opened[wanted.model]
        sample, fields = self._sample(wanted)

        spec = resolve(wanted, self.task, pretrained)
        excl = resolve(wanted.model_copy(update={"layout": HEADS[spec.head].baseline}), self.task, pretrained)
        compiled = self._compile(spec, sample, pretrained)
        source = self.fingerprint, pretrained.revision
        tuned = [self.tuning.model_dump(mode="json")] if self.tuning else []
        marked = [self.marking.to_dict()] if self.marking else []
        unseen_by_training = ["checkpoint", "probe_rows", *(["layout", "read_at"] if spec.share else [])]
        fit = digest(source, spec.keyed(*unseen_by_training), compiled.signature, *fields, *marked)
        if compiled.trains_as and spec.share:
            fit = self.plan(wanted.model_copy(update={"layout": compiled.trains_as})).plan.fit
        marking = self.marking or compiled.found_marking
        plan = Plan(
            key=digest(source, spec.keyed(), compiled.tokens, *tuned, *fields, *marked),
            fit=fit,
            baseline=digest(source, excl.keyed(), self._compile(excl, sample, pretrained).tokens, *tuned),
            spec=spec,
            data=DataRecord(
                name=self.task.name,
                fingerprint=self.fingerprint,
                sample=digest(sample.fingerprint, *fields) if fields else sample.fingerprint,
                classes=sample.classes,
                multi_label=sample.multi_label,
                rows={"train": 0} | {name: len(split) for name, split in sample.splits.items() if name in SPLITS},
                text_columns=sample.text_columns,
                reading=sample.reading,
                arguments=self.arguments,
            ),
            model=ModelRecord(location=pretrained.location, revision=pretrained.revision),
            prompt=compiled.prompt,
            codes=compiled.codes,
            verdict=compiled.verdict,
            notices=(*self.task.notices, *compiled.notices),
            tuning=self.tuning,
            marking=marking.to_dict() if marking else None,
        )
        return Planned(plan, sample, pretrained)

    def _sample(self, spec: RunSpec) -> tuple[Task, list[str]]:
        """The rows and fields that a run uses, and a hash of each split's if the task's own leaves fields out."""
        size = spec.train_per_class, spec.eval_rows
        if size not in self.samples:
            self.samples[size] = sample_task(replace(self.task, earlier=None), *size)
        columns = [name for name in spec.layout.columns if name != CHOICES or not self.task.has_choices]
        if (*size, *columns) not in self.kept:
            self.kept[*size, *columns] = self.samples[size].keeping(columns)
        sample = self.kept[*size, *columns]
        return sample, [sample.splits[name].fingerprint for name in SPLITS if columns and name in sample.splits]

    def _compile(self, spec: RunSpec, sample: Task, pretrained: Pretrained) -> _Compiled:
        name = digest(spec.model, spec.keyed("seed", *TUNABLE))
        if name not in self.compiled:
            self.compiled[name] = self._compiled(spec, sample, pretrained)
        return self.compiled[name]

    def _compiled(self, spec: RunSpec, sample: Task, pretrained: Pretrained) -> _Compiled:
        head, vocabulary = HEADS[spec.head], pretrained.vocabulary
        compiler = self.compiler(spec, head, sample, vocabulary)
        prompt, trains_as = compiler.prompt, None
        verdict, notices = judge(prompt), [*compiler.notices, *_notices(spec, sample, pretrained, prompt)]

        if prompt.read == "before-answer" and (shorter := _without_trailing_fields(spec.layout)) != spec.layout:
            plain = self.compiler(spec.model_copy(update={"layout": shorter}), head, sample, vocabulary).prompt
            if _show_alike(prompt, plain, sample, vocabulary):
                trains_as = shorter
            elif not _show_alike(prompt, replace(plain, room=prompt.room), sample, vocabulary):
                verdict = replace(verdict, verdict="mismatch") if verdict.verdict == "safe" else verdict
                notices.append(
                    f"In {spec.layout.name}, a field after the answer takes room from those before it, so where they "
                    "are cut tells of its length. Raise --max-length, or take the field out of the template."
                )

        # The whole task is scanned, since a sample may be too small to show its marker.
        inputs = self.task, spec.layout, prompt, vocabulary
        verdict, warnings = with_markers(verdict, *inputs)
        return _Compiled(
            prompt,
            prompt.keyed(),
            visible_signature(prompt),
            compiler.forms.codes,
            verdict,
            tuple(notices if self.marking else notices + warnings),
            found_marking(*inputs) if self.finds_markers else None,
            trains_as,
        )


def _without_trailing_fields(layout: Layout) -> Layout:
    """A template that has a field after its answer ends at that answer: the slot, or else the last label."""

    def shortened(template: str) -> str:
        written, up_to_answer = "", template
        for literal, field in split_template(template):
            written += literal.replace("{", "{{").replace("}", "}}") + (f"{{{field}}}" if field else "")
            if field in ANSWER_FIELDS:
                up_to_answer = written
            if field == "slot":
                break
        return template if content_fields(up_to_answer) == content_fields(template) else up_to_answer

    return replace(layout, train=shortened(layout.train), eval=shortened(layout.eval))


def _show_alike(one: Prompt, other: Prompt, task: Task, vocabulary: Vocabulary) -> bool:
    """Whether the read positions see the same tokens in every row, in training and at evaluation."""
    examples = [example for name in SPLITS if name in task.splits for example in task.splits[name].examples]
    gold = [Shown.everywhere(example.target) for example in examples]
    ours, theirs = (
        [prompt.visible(encoded) for shown in (gold, None) for encoded in prompt.encode(vocabulary, examples, shown)]
        for prompt in (one, other)
    )
    return ours == theirs


def _notices(spec: RunSpec, task: Task, pretrained: Pretrained, prompt: Prompt) -> list[str]:
    notices = []
    vocabulary = pretrained.vocabulary
    texts = [own.ids for split in task.splits.values() for own in prompt.tokenize(vocabulary, split.examples, True)]
    fixed = [ids for piece in (*prompt.train, *prompt.eval) for ids in piece.options]
    vocabulary.require_rows(max(ids) for ids in (*texts, *fixed, *prompt.targets) if ids)
    cut = sum(len(ids) > prompt.room for ids in texts)
    if cut and not prompt.serving:
        kept = (
            f"their first {prompt.room:,} tokens"
            if len(prompt.filled(True)) == 1
            else f"{prompt.room:,} tokens, from the end of the longest field"
        )
        notices.append(
            f"{spec.model}: {cut:,} of {len(texts):,} texts ({cut / len(texts):.1%}) are cut to {kept}, "
            f"so that inputs stay within --max-length {spec.max_length:,}."
        )
    some = texts[:2000]
    unknown = sum(ids.count(vocabulary.unknown) for ids in some) / max(1, sum(map(len, some)))
    if unknown > 0.1:
        notices.append(f"{spec.model} does not know {unknown:.0%} of the texts' tokens. Is it made for their language?")
    trained, used = (seen_fields(prompt, training) for training in (True, False))
    if trained - used:
        notices.append(
            f"{spec.layout.name} trains with {listing(sorted(trained - used))} and is scored without. "
            "Whatever the model learns to take from there will be missing."
        )
    if spec.pooling == "first" and pretrained.causal:
        notices.append("A decoder's first token sees nothing after itself, so --pooling first cannot learn the task.")
    return notices
