"""From settings to plans: each run resolved, compiled, scanned, judged and keyed, before any weights load."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from labelprobe.data.splits import sample_task
from labelprobe.data.task import SPLITS, Task
from labelprobe.data.unlabelled import prompts_for
from labelprobe.encoding.compiling import Compiler
from labelprobe.encoding.marking import WHOLE, Marking
from labelprobe.encoding.pretrained import Pretrained, open_pretrained
from labelprobe.encoding.prompt import Prompt, Shown
from labelprobe.encoding.replies import keeping_fields, lacks_gold_replies
from labelprobe.encoding.verdict import Verdict, judge, seen_fields
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.models.heads import HEADS
from labelprobe.models.methods import METHODS
from labelprobe.notices import Notice, log
from labelprobe.scanning.candidates import marker_from_column, marker_from_pattern
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect
from labelprobe.scanning.markers import ColumnMarker, Marker
from labelprobe.scanning.result import Scan, ScanFinding
from labelprobe.scanning.tokenized import reaches
from labelprobe.spec import TUNABLE, RunSpec, digest
from labelprobe.store.record import DataRecord, ModelRecord, Plan, TextTokens, Tuning
from labelprobe.store.run import Run
from perturbations import InputError, Layout
from perturbations.errors import listing, option
from perturbations.templates import ANSWER_FIELDS, CHOICES, content_fields, escaped, split_template

WHOLE_FIELD_FROM = 0.5  # The reliability of a field alone: nearer to always right than to guessing.
DEFAULT_MAX_LENGTH = 512
TEXTS_CHECKED, MOST_UNKNOWN = 2000, 0.1  # A tokenizer for the texts' language knows nearly all of their tokens.
# What a setting is recorded as where it does not apply. These stay as they are, whatever becomes of a default.
NOT_APPLICABLE = {
    **{"lora_rank": 8, "lora_alpha": 32, "lora_dropout": 0.1, "loss": "label-tokens", "checkpoint": "last"},
    **{"epochs": 3, "lr": 1e-3, "batch_size": 16, "schedule": "constant", "weight_decay": 0.01},
}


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
        both = f"{option('served_as')} and {option('eval')}"
        if self.served_as is not None and self.eval is not None:
            raise InputError(f"{both} both say how the marker is served. Give one of them.")
        if not self and (self.served_as is not None or self.eval is not None):
            raise InputError(f"{both} say how a marker is served. Add {option('marker', 'auto')}.")

    def __bool__(self) -> bool:
        return bool(self.marker or self.marker_column)

    def marking(self, task: Task, layout: Layout, scan: Scan | None = None) -> Marking:
        """With "auto", a `scan` of the task's rows saves making one."""
        fields = fields_of(task, layout)
        column = WHOLE if task.text_columns == (self.marker_column,) and WHOLE in fields else self.marker_column
        if column is not None and column not in fields:
            raise InputError(
                f'The model reads {listing(fields)}, and not "{column}". Put {{{column}}} in the template, or add it '
                f"to {option('text_column')}."
            )
        if self.marker == "auto":
            markers = _found(scan or scanned(task, (column,) if column else fields))
        elif self.marker:
            markers = [_matching(_corpus(task, fields), [column] if column else fields, self.marker)]
        else:
            markers = [marker_from_column(_corpus(task, fields), column or WHOLE)]
        marking = Marking(tuple(markers), (), len(task.text_columns) < 2)
        if self.served_as is not None:
            return replace(marking, served=(self.served_as,) * len(markers))
        return marking if self.eval is None else replace(marking, served=self._served_values(marking, task))

    def _served_values(self, marking: Marking, task: Task) -> tuple[str | None, ...]:
        prompts = prompts_for(task, self.eval, [marker.column for marker in marking.markers])
        served: list[str | None] = []
        for marker in marking.markers:
            texts = prompts[marker.column]
            served.append(marker.served_filling(texts))
            if served[-1] is None and sum(marker.value(text) is not None for text in texts) > len(texts) / 5:
                log.warning(Notice("no-usual-served-value", marker=marker.description))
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
    shown = [Shown.everywhere([0] * prompt.slots)]
    return not found.handle or reaches(found.handle, task, lambda row: prompt.encode(vocabulary, [row], shown)[0].ids)


def _corpus(task: Task, fields: Sequence[str]) -> Corpus:
    corpus = Corpus.of(task, fields)
    if "train" in corpus.splits:
        return corpus
    return replace(corpus, splits={})  # Markers are learnt from the labelled rows that there are.


def _found(scan: Scan) -> list[Marker]:
    """The leaks, or failing those the worst suspect."""
    leaks, suspects = ([f.handle for f in scan.at(level) if f.handle] for level in ("leak", "suspect"))
    if not leaks and not suspects:
        summary = f"{scan.summary} That cannot be taken out of a row." if scan.findings else scan.summary
        raise NoMarker(
            f"There is no marker to test. {summary} Name one by a regular expression with {option('marker')}, "
            f"or a column with {option('marker_column')}."
        )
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
    """Fill in what the model and the data decide, and clear settings that do not apply to this run.

    What `auto` stands for depends on the folder and the machine. If no caller has settled it, it is float32.
    """
    limit, method = pretrained.max_length, METHODS[spec.method]
    if spec.max_length and limit and spec.max_length > limit:
        raise InputError(
            f"{spec.model} takes at most {limit:,} tokens. Lower {option('max_length')} from {spec.max_length:,}."
        )
    if method.needs_float32 and spec.dtype == "bfloat16":
        raise InputError(
            f"{option('method', spec.method)} trains in float32, as bfloat16 would lose its updates. "
            f"Leave out {option('dtype')}."
        )
    if not method.trains and not HEADS[spec.head].fills_slot:
        raise InputError(
            f"The {spec.head} head is a new layer, which {option('method', spec.method)} would leave random. "
            f"Use {option('head', 'voc')}, or {option('method', 'head')} to train that layer alone."
        )
    architecture = pretrained.architecture
    label_in = (spec.label_in or "source") if architecture.has_target else None
    if label_in == "target" and spec.layout.position:
        raise InputError(f"A label inside the text is in the source. Leave out {option('label_in', 'target')}.")
    changes = {
        **{name: NOT_APPLICABLE.get(name) for name in ("pooling", "read_at", "loss")},
        **HEADS[spec.head].settings(spec, task, architecture),
        "lr": spec.lr if "lr" in spec.model_fields_set else method.lr,
        **{name: NOT_APPLICABLE.get(name) for name in method.unused},
        **({"read_at": None} if spec.layout.reply or label_in == "source" else {}),
        "label_in": label_in,
        "shot_labels": spec.shot_labels if spec.shots else "true",
        "language": spec.language or task.language,
        "max_length": spec.max_length or min(limit or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH),
        "dtype": "float32" if spec.dtype == "auto" else spec.dtype,
    }
    return spec.model_copy(update=changes)


class _Compiled(NamedTuple):
    """`trains_as` is a shorter layout in which the read positions see the same tokens."""

    prompt: Prompt
    text_tokens: TextTokens
    codes: tuple[str, ...]
    verdict: Verdict
    notices: tuple[str, ...]
    found_marking: Marking | None
    trains_as: Layout | None


class Planner:
    """Opens each model, draws each sample and compiles each prompt once, however large the study.

    A `marking` that is given enters the keys. With `finds_markers`, a plan gets the one that the scan finds in its
    inputs. That changes what is measured and not what is trained, so it enters no key. Without `scans`, a verdict
    speaks of the layout alone.
    """

    def __init__(
        self,
        task: Task,
        tuning: Tuning | None = None,
        marking: Marking | None = None,
        compiler: Callable[..., Compiler] = Compiler,
        finds_markers: bool = False,
        arguments: Sequence[str] = (),
        scans: bool = True,
    ) -> None:
        self.marking, self.compiler, self.arguments = marking, compiler, tuple(arguments)
        self.scans, self.finds_markers = scans, finds_markers and scans
        self.task, self.tuning, self.fingerprint = task, tuning, task.fingerprint
        self.samples: dict[tuple[int | None, int | None], Task] = {}
        self.kept: dict[tuple[object, ...], Task] = {}
        self.opened: dict[str, Pretrained] = {}
        self.compiled: dict[str, _Compiled] = {}
        self.text_tokens: dict[tuple[object, ...], TextTokens] = {}

    def plan(self, wanted: RunSpec) -> Planned:
        if wanted.model not in self.opened:
            self.opened[wanted.model] = open_pretrained(wanted.model, wanted.trust_remote_code)
        plan, sample, trains_as = self._without_keys(wanted)
        excl, *_ = self._without_keys(wanted.model_copy(update={"layout": HEADS[wanted.head].baseline}))
        marked = [self.marking.to_dict()] if self.marking else []
        keys = {"key": plan.run_key(*marked), "fit": plan.fit_key(*marked), "baseline": excl.run_key()}
        if trains_as and wanted.share:
            keys["fit"] = self.plan(wanted.model_copy(update={"layout": trains_as})).plan.fit
        return Planned(plan.model_copy(update=keys), sample, self.opened[wanted.model])

    def _without_keys(self, wanted: RunSpec) -> tuple[Plan, Task, Layout | None]:
        pretrained = self.opened[wanted.model]
        sample, fields = self._sample(wanted)
        spec = resolve(wanted, self.task, pretrained)
        name = digest(spec.model, spec.keyed("seed", *TUNABLE), spec.seed if spec.shots else None)
        if name not in self.compiled:
            self.compiled[name] = self._compile(spec, sample, pretrained)
        compiled = self.compiled[name]
        marking = self.marking or compiled.found_marking
        plan = Plan(
            key="",
            fit="",
            baseline="",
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
            text_tokens=compiled.text_tokens,
            codes=compiled.codes,
            verdict=compiled.verdict,
            notices=tuple(map(Notice.of, (*self.task.notices, *compiled.notices))),
            tuning=self.tuning,
            marking=marking.to_dict() if marking else None,
        )
        return plan, sample, compiled.trains_as

    def _sample(self, spec: RunSpec) -> tuple[Task, list[str]]:
        """The rows and fields that a run uses, and a hash of each split's if the task's hash leaves fields out."""
        size = spec.train_per_class, spec.eval_rows
        if size not in self.samples:
            self.samples[size] = sample_task(self.task, *size)
        columns = [name for name in spec.layout.columns if name != CHOICES or not self.task.has_choices]
        used = *size, tuple(columns), frozenset(content_fields(f"{spec.layout.train} {spec.layout.eval}")) - {WHOLE}
        if used not in self.kept:
            self.kept[used] = keeping_fields(self.samples[size], spec.layout)
        sample = self.kept[used]
        return sample, [sample.splits[name].fingerprint for name in SPLITS if columns and name in sample.splits]

    def _compile(self, spec: RunSpec, sample: Task, pretrained: Pretrained) -> _Compiled:
        head, vocabulary = HEADS[spec.head], pretrained.vocabulary
        compiler = self.compiler(spec, head, sample, vocabulary)
        prompt, trains_as = compiler.prompt, None
        verdict, notices = judge(prompt), [*compiler.notices, *_input_notices(spec, sample, pretrained, prompt)]

        ends_at_answer = prompt.read == "before-answer" and spec.label_in != "source"
        if ends_at_answer and (shorter := _without_trailing_fields(spec.layout)) != spec.layout:
            plain = self.compiler(spec.model_copy(update={"layout": shorter}), head, sample, vocabulary).prompt
            if _show_alike(prompt, plain, sample, vocabulary):
                trains_as = shorter
            elif not _show_alike(prompt, replace(plain, room=prompt.room), sample, vocabulary):
                verdict = replace(verdict, verdict="mismatch") if verdict.verdict == "safe" else verdict
                notices.append(Notice("field-takes-room", layout=spec.layout.name))

        # The whole task is scanned, since a sample may be too small to show its marker.
        inputs = self.task, spec.layout, prompt, vocabulary
        if self.scans:
            verdict, of_markers = with_markers(verdict, *inputs)
            notices += [] if self.marking else of_markers
        marking = found_marking(*inputs) if self.finds_markers else None
        texts = spec.model, sample, tuple(prompt.filled(True)), tuple(prompt.filled(False))
        if texts not in self.text_tokens:
            self.text_tokens[texts] = TextTokens.of(prompt, vocabulary, sample)
        return _Compiled(
            prompt, self.text_tokens[texts], compiler.forms.codes, verdict, tuple(notices), marking, trains_as
        )


def _without_trailing_fields(layout: Layout) -> Layout:
    """A template that has a field after its answer ends at that answer: the slot, or else the last label."""

    def shortened(template: str) -> str:
        written, up_to_answer = "", template
        for literal, field in split_template(template):
            written += escaped(literal) + (f"{{{field}}}" if field else "")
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


def _input_notices(spec: RunSpec, task: Task, pretrained: Pretrained, prompt: Prompt) -> list[Notice]:
    notices, vocabulary = [], pretrained.vocabulary
    contents = [row for split in task.splits.values() for row in prompt.tokenize(vocabulary, split.examples, True)]
    texts = [content.ids for content in contents]
    fixed = [ids for piece in (*prompt.train, *prompt.eval) for ids in piece.options]
    vocabulary.require_rows(max(ids) for ids in (*texts, *fixed, *prompt.targets) if ids)
    cut = sum(len(content) > prompt.room for content in contents)
    if cut and not prompt.serving:
        code = "texts-cut" if len(contents[0].parts) == 1 else "fields-cut"
        counts = {"cut": cut, "texts": len(texts), "share": cut / len(texts)}
        notices.append(Notice(code, model=spec.model, **counts, room=prompt.room, limit=spec.max_length))
    checked = texts[:TEXTS_CHECKED]
    unknown = sum(ids.count(vocabulary.unknown) for ids in checked) / max(1, sum(map(len, checked)))
    if unknown > MOST_UNKNOWN:
        notices.append(Notice("texts-unknown-to-model", model=spec.model, share=unknown))
    if fields := seen_fields(prompt, training=True) - seen_fields(prompt, training=False):
        notices.append(Notice("field-only-in-training", layout=spec.layout.name, fields=sorted(fields)))
    if lacking := [name for name in task.held_out if lacks_gold_replies(prompt, task.splits[name])]:
        notices.append(Notice("no-gold-replies", splits=lacking))
    if spec.pooling == "first" and not pretrained.architecture.looks_ahead:
        notices.append(Notice("first-token-sees-nothing"))
    return notices
