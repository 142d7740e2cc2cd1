"""From settings to plans: each run resolved, compiled, judged and keyed, before any weights load."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from labelprobe.data.sampling import sample_task
from labelprobe.data.task import SPLITS, Task
from labelprobe.encoding.compiling import Compiler
from labelprobe.encoding.marking import Marking
from labelprobe.encoding.pretrained import Pretrained, open_pretrained
from labelprobe.encoding.prompt import Prompt, Shown
from labelprobe.encoding.verdict import Verdict, judge, seen_fields, visible_signature
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.models.heads import HEADS
from labelprobe.models.methods import METHODS
from labelprobe.running.markers import found_marking, with_markers
from labelprobe.spec import TUNABLE, RunSpec, digest
from labelprobe.store.record import DataRecord, ModelRecord, Plan, Tuning
from labelprobe.store.run import Run
from perturbations import InputError, Layout
from perturbations.errors import listing
from perturbations.templates import ANSWER_FIELDS, CHOICES, content_fields, split_template

DEFAULT_MAX_LENGTH = 512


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
