"""How a model that was trained elsewhere is given a row, and which of its outputs or words is each class."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from os import PathLike
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from labelprobe.auditing.subject import places_of
from labelprobe.data.loading import DataKeywords, read_held_out, using_columns, without_made_splits
from labelprobe.data.metrics import Targets
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import WHOLE_REPLY, Split, Task
from labelprobe.encoding.marking import Marking, with_borrowed_fields
from labelprobe.encoding.pretrained import Pretrained, describe_model
from labelprobe.encoding.prompt import Encoded
from labelprobe.encoding.replies import with_own_replies
from labelprobe.encoding.served import in_served_turns
from labelprobe.encoding.vocabulary import IGNORED, Ids
from labelprobe.examining.compiling import ServedCompiler
from labelprobe.examining.witness import check_against_transformers
from labelprobe.experiments.plan import MarkerOptions, Planned, Planner
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier, score_all
from labelprobe.models.foreign import Loaded, is_classifier, model_hash, needs_float32, unwrapped, virtual_tokens
from labelprobe.models.generation import generate
from labelprobe.models.heads import HEADS
from labelprobe.models.heads.lab import OwnClassifier
from labelprobe.models.methods.method import Method
from labelprobe.notices import Notice, log, notices_so_far
from labelprobe.probing.measuring import reply_losses
from labelprobe.spec import RunSpec, digest
from perturbations import InputError, Layout, Role, baseline
from perturbations.errors import listing, option
from perturbations.wording import Language, read_wording

ROWS_A_CLASS = 100
DOUBT = 1e-3  # The most that a sign test may leave for the order with any two classes exchanged.

TEXTS_TRIED = 8
LEAST_MASS = 0.9  # A model that copies its label gives even a spelling it never saw about half of its probability.
CLOSING_TOKENS = 4  # After the label of a training row: an end token, a line break.
NO_LIMIT = 10**6
SPACED, JOINED = (Layout("as trained", "{text}" + space + "{label}") for space in (" ", ""))
TEXT_TO_TEXT = Layout("as trained", "{text} {slot}")
TrainerRows = Sequence[Mapping[str, Any]]


def is_unnamed(config: Any) -> bool:
    return config.num_labels == 1 or all(re.fullmatch(r"LABEL_\d+", str(name)) for name in config.id2label.values())


def named_order(config: Any, classes: Sequence[str], given: Sequence[str] | None) -> list[int] | None:
    """The output of each class by its name, in `given` or else in the config. None if neither names them."""
    outputs = max(2, config.num_labels)  # A lone output is the log-odds of the second of two classes.
    if config.problem_type == "regression":
        raise InputError("The model is a regression, which has no classes to predict.")
    if outputs != len(classes):
        raise InputError(
            f"The model tells {outputs} classes apart, and the data has {len(classes)}: {listing(classes)}. "
            "Give data with rows of each of the model's classes."
        )
    names = list(map(str, given or [config.id2label[output] for output in range(config.num_labels)]))
    if not given and is_unnamed(config):
        names = names if set(names) == set(classes) else []
    if not names:
        return None
    for spelt in (str, str.casefold):
        known, wanted = list(map(spelt, names)), list(map(spelt, classes))
        if sorted(known) == sorted(set(wanted)):
            return list(map(known.index, wanted))
    raise InputError(
        f"The model's classes are {listing(names)}, and the data's {listing(classes)}. Make them agree, or give the "
        f"data's names in the order of the model's outputs with {option('model_classes')}."
    )


def predicted_order(
    model: str, classes: Sequence[str], gold: Targets, predicted: Targets, by_trainer: bool = False
) -> tuple[list[int], Notice]:
    """The order in which the outputs agree best with the labels, if that is beyond doubt, and a notice that says so.

    Classes that the data numbers from 0 keep their numbers, unless the predictions say otherwise. `by_trainer` says
    that those are not the model's own, but made from the rows that it is about to be trained on.
    """
    from scipy.optimize import linear_sum_assignment

    has, gets = (
        targets if gold.shape[1] > 1 else np.eye(len(classes), dtype=int)[targets[:, 0]]
        for targets in (gold, predicted)
    )
    has, gets = has.astype(int), gets.astype(int)
    order = linear_sum_assignment(has.T @ gets, maximize=True)[1].tolist()
    doubted = _most_doubted(has, gets[:, order])
    numbers = [int(name) for name in classes] if set(classes) == set(map(str, range(len(classes)))) else None
    if numbers and (doubted or order == numbers):
        return numbers, Notice("outputs-numbered", model=model)
    by_output = [classes[order.index(output)] for output in range(len(classes))]
    if not doubted and not numbers:
        code = "outputs-taught" if by_trainer else "outputs-predicted"
        return order, Notice(code, model=model, rows=len(gold), classes=by_output)
    cause = "they do not fit the data's class numbers"
    if doubted:
        cause = f"they do not tell {' from '.join(listing([classes[k]]) for k in doubted)}"
    evidence = "the Trainer's rows" if by_trainer else "its predictions"
    raise InputError(
        f"The config of {model} names no classes, and {evidence} do not settle their order: {cause}. Give the "
        f"class of each output in turn, such as {option('model_classes', by_output)}."
    )


def _most_doubted(has: NDArray[np.integer], gets: NDArray[np.integer]) -> tuple[int, int] | None:
    """Two classes whose outputs might as well be exchanged. Both tables are `[row, class]`, of 0 and 1."""
    from scipy.stats import binom

    doubts = np.zeros((has.shape[1], has.shape[1]))
    for one in range(has.shape[1]):
        agrees = (has[:, [one]] - has) * (gets[:, [one]] - gets)
        right, wrong = (agrees > 0).sum(axis=0), (agrees < 0).sum(axis=0)
        doubts[one] = binom.sf(right - 1, right + wrong, 0.5)
    np.fill_diagonal(doubts, 0)
    first, second = np.unravel_index(doubts.argmax(), doubts.shape)
    return (int(first), int(second)) if doubts.max() > DOUBT else None


class InputKeywords(DataKeywords, total=False):
    """How to read the data, and the settings of RunSpec that shape a model's inputs."""

    head: str
    instruction: Literal["none", "list", "question", "few-shot"]
    read_at: Literal["last", "label"] | None
    pooling: Literal["first", "last", "mean"] | None
    chat_template: bool
    max_length: int | None
    language: Language | None
    wording: Mapping[str, Any] | str | Path
    seed: int
    label_in: Literal["source", "target"] | None
    score: Literal["rank", "generate"]
    max_new_tokens: int | None
    dtype: Literal["auto", "float32", "bfloat16", "float16"]


SETTINGS = tuple(name for name in InputKeywords.__annotations__ if name not in DataKeywords.__annotations__)


def split_keywords(data: Any, options: Mapping[str, Any]) -> tuple[DataKeywords, dict[str, Any]]:
    """Those that say how to read `data`, where rows are read as they were written, and the settings."""
    settings = {name: options[name] for name in SETTINGS if name in options}
    reading = {name: value for name, value in options.items() if name not in SETTINGS}
    if unknown := [name for name in reading if isinstance(data, Task) or name not in DataKeywords.__annotations__]:
        raise InputError(f"There is no setting {listing(unknown)} here. A model's inputs take {listing(SETTINGS)}.")
    if isinstance(settings.get("wording"), str | PathLike):
        settings["wording"] = read_wording(settings["wording"])
    return cast(DataKeywords, {"raw": True, **reading}), settings


def named_columns(layout: Layout | None) -> Collection[str]:
    if not isinstance(layout, Layout | None):
        raise InputError('layout takes a Layout, such as Layout("mine", "{text} Answer: {label}").')
    return layout.columns if layout else ()


def held_out_task(data: Any, reading: DataKeywords, layout: Layout | None) -> Task:
    """A Task or a source, with only the splits that the data itself gives."""
    if isinstance(data, Task):
        return using_columns(without_made_splits(data), named_columns(layout))
    return read_held_out(data, reading, named_columns(layout))


def marker_or_label(
    layout: Layout | None, marker: str | None, marker_column: str | None, served_as: str | None, eval: Any
) -> MarkerOptions:
    """Where nothing is named, the scan's marker, unless the template itself shows the class."""
    has_label = layout and layout.shows_class and not layout.reply and not served_as and eval is None
    return MarkerOptions(marker or (None if marker_column or has_label else "auto"), marker_column, served_as, eval)


class Examined(NamedTuple):
    planned: Planned
    classifier: Classifier


class _Reading(NamedTuple):
    """One way to have written the labels, how well its labels suit, and the `rank` by which the best is chosen."""

    fit: float
    rank: tuple[float, ...]
    planned: Planned
    classifier: Classifier
    notices: list[Notice]


def as_served(
    loaded: Loaded,
    task: Task,
    layout: Layout | None,
    wanted: MarkerOptions | Marking,
    settings: Mapping[str, Any],
    model_classes: Sequence[str] | None = None,
    arguments: Sequence[str] = (),
    taught: TrainerRows | None = None,
) -> Examined:
    """The model as a classifier of the task's rows, checked against Transformers. Says what it assumed.

    A template does not say how its labels were written, so the reading that suits the model best is taken. A model
    that is still in training cannot show that, so then it is the one that suits the rows that it is `taught`.
    `arguments` name the data on a command line, for advice.
    """
    reader = _Reader(loaded, settings, model_classes, taught)
    architecture, replies = reader.pretrained.architecture, None
    if reader.writes and not (layout and layout.reply) and _has_replies(task):
        task, replies = with_own_replies(task)
    if layout is None and not wanted and not replies:
        raise InputError(
            f"Give the template that the model was trained on, or {option('marker', 'auto')} to test a marker."
        )
    if layout and architecture.has_target and not settings.get("label_in"):
        layout = _label_as_target(layout)

    speakers: tuple[str, ...] = ()
    if settings.get("chat_template") or (layout is None and reader.chats):
        task, speakers = in_served_turns(task, with_reply=reader.classifies)
    marking = wanted if isinstance(wanted, Marking) else None
    if isinstance(wanted, MarkerOptions) and wanted:
        marking = with_borrowed_fields(wanted.marking(task, layout or baseline("lab")), task)
    frames = [{"layout": layout}] if layout else reader.usual_frames(bool(speakers))
    best = reader.best(reader.planner(task, marking, speakers, arguments), frames, replies)

    classifier, splits = best.classifier, best.planned.task.splits
    held_out = [each for name in best.planned.task.held_out for each in classifier.as_trained(splits[name].examples)]
    _try_fast_path(classifier, held_out)
    check_against_transformers(classifier, _to_check(classifier, best.planned.task))
    assumed = _assumptions(best, held_out, has_template=layout is not None, is_taught=taught is not None)
    for notice in (*best.planned.plan.notices, *best.notices, *assumed):
        if notice not in notices_so_far(*task.notices):
            log.warning(notice)
    plan = best.planned.plan.model_copy(update={"notices": notices_so_far(*best.planned.plan.notices)})
    return Examined(best.planned._replace(plan=plan), classifier)


class _Reader:
    """Tries the ways in which a model may have been given its rows and its labels."""

    def __init__(
        self,
        loaded: Loaded,
        settings: Mapping[str, Any],
        model_classes: Sequence[str] | None,
        taught: TrainerRows | None,
    ) -> None:
        self.model, self.base = model, base = unwrapped(loaded.model.eval())
        self.model_classes, self.taught = model_classes, taught
        self.name, self.classifies = base.name_or_path or type(base).__name__, is_classifier(base)
        if taught is None and needs_float32(base, settings.get("dtype")):
            model.float()
        # Weights that are in training are stored under no key, and reading them all takes time.
        revision = digest(model_hash(model, loaded.tokenizer), model_classes) if taught is None else ""
        self.pretrained = describe_model(self.name, revision, base.config, loaded.tokenizer)
        architecture = self.pretrained.architecture
        self.writes = architecture.generates and not self.classifies
        self.chats = bool(architecture.generates and not architecture.has_target and loaded.tokenizer.chat_template)
        heads = ["lab"] if self.classifies else ["answer", "voc"] if self.writes else ["voc"]
        self.heads = [settings["head"]] if settings.get("head") else heads
        self._check(heads)
        self.backbone = Backbone(self.pretrained, base.device, base.dtype, base)
        self.backbone.prepacks = taught is None
        self.settings = {
            "max_length": _limit(self.pretrained, self.classifies) - virtual_tokens(model),
            **({"pooling": "mean"} if getattr(self._config, "classifier_pooling", None) == "mean" else {}),
            **{name: value for name, value in settings.items() if value is not None},
            "model": self.name,
            "dtype": str(base.dtype).removeprefix("torch."),
            "quantize": "4bit" if self.backbone.quantized else None,
        }
        if count := virtual_tokens(model):
            is_prefix = model.active_peft_config.peft_type == "PREFIX_TUNING"
            self.settings |= {"method": "prefix" if is_prefix else "prompt", "virtual_tokens": count}

    @property
    def _config(self) -> Any:
        return self.base.config.get_text_config()

    def _check(self, heads: Sequence[str]) -> None:
        architecture, kind = self.pretrained.architecture, type(self.base).__name__
        if not set(self.heads) <= set(heads):
            raise InputError(f"A {kind} can be examined with the head {listing(heads)} only.")
        if self.model_classes and not self.classifies:
            raise InputError(
                f"{option('model_classes')} names a sequence classifier's outputs. A language model's labels are "
                f"words, which {option('wording')} gives."
            )
        if self.classifies and architecture.has_target:
            raise InputError(
                f"A {kind} cannot be examined. Of encoder-decoders, only those that write their label can."
            )
        if self.classifies and architecture.pooling == "first" and virtual_tokens(self.model):
            raise InputError(
                f"A {kind} with virtual tokens cannot be examined, since they take the place that it is read at."
            )

    def planner(
        self, task: Task, marking: Marking | None, speakers: tuple[str, ...], arguments: Sequence[str]
    ) -> Planner:
        compiler = partial(ServedCompiler, speakers=speakers, skipped=getattr(self._config, "pad_token_id", None))
        planner = Planner(task, marking=marking, compiler=compiler, arguments=arguments, scans=self.taught is None)
        planner.opened[self.name] = self.pretrained
        return planner

    def usual_frames(self, is_chat: bool) -> list[dict[str, Any]]:
        """How Trainer, SFTTrainer and Seq2SeqTrainer put a row before a model."""
        if self.classifies:
            return [{"layout": Layout("as trained", "{text}"), **({"chat_template": True} if is_chat else {})}]
        if not self.writes:
            raise InputError("A masked language model has no usual input. Give the template that it was trained on.")
        if self.pretrained.architecture.has_target:
            return [{"layout": TEXT_TO_TEXT}]
        chat = {"layout": SPACED, "chat_template": True}
        if is_chat or self.settings.get("chat_template"):
            return [chat]
        plain: list[dict[str, Any]] = [{"layout": SPACED}, {"layout": JOINED}]
        return [*plain, chat] if self.chats else plain

    def best(self, planner: Planner, frames: Sequence[Mapping[str, Any]], replies: Layout | None) -> _Reading:
        """`replies` is the layout of the data's own. The model is taken to write such, unless it gives bare labels."""
        if not replies:
            return self._best_of(planner, self._spelt(planner.task, frames))
        if self.taught is None:
            with suppress(InputError):  # Where a label cannot stand alone, it may still be in a reply.
                bare = self._best_of(planner, self._spelt(planner.task, frames))
                if _gives_labels_alone(bare.classifier, _some_rows(planner.task, TEXTS_TRIED)):
                    return bare
        if replies.columns:
            frames = [{**frame, "layout": _answered_by(frame["layout"], replies)} for frame in frames]
        else:  # A fixed sentence is one long label.
            forms = {name: {"code": replies.reply.format(label=name).strip()} for name in planner.task.classes}
            frames = [{**frame, "wording": {**self.settings.get("wording", {}), "classes": forms}} for frame in frames]
        return self._best_of(planner, [RunSpec.checked({**self.settings, **each, "head": "answer"}) for each in frames])

    def _spelt(self, task: Task, frames: Sequence[Mapping[str, Any]]) -> list[RunSpec]:
        specs = (
            RunSpec.checked({**self.settings, **frame, "head": head}) for head, frame in product(self.heads, frames)
        )
        return [spelt for spec in specs for spelt in _spellings(spec, task)]

    def _best_of(self, planner: Planner, specs: Sequence[RunSpec]) -> _Reading:
        readings, refusals = [], []
        for spec in specs:
            try:
                readings.append(self._reading(planner, spec))
            except InputError as refusal:
                refusals.append(refusal)
        if not readings:
            raise refusals[0]
        return max(readings, key=lambda tried: tried.rank)

    def _reading(self, planner: Planner, spec: RunSpec) -> _Reading:
        task, planned = planner.task, planner.plan(_with_marker(spec, planner.marking))
        order = named_order(self.base.config, task.classes, self.model_classes) if self.classifies else None
        parts, notices = (self.backbone, planned.plan.spec, planned.plan.prompt), []
        head = OwnClassifier(order or range(len(task.classes))) if self.classifies else None
        classifier = Classifier(*parts, 0, head, Method(*parts, self.model))
        classifier.marking = planner.marking
        if head and not order:
            rows = _some_rows(task, ROWS_A_CLASS * len(task.classes))
            inputs, taught = classifier.as_trained(rows.examples), () if task.multi_label else self.taught
            predicted = _taught_outputs(taught, inputs) if taught else score_all(classifier, inputs).predicted
            head.order, notice = predicted_order(self.name, task.classes, rows.targets, predicted, bool(taught))
            notices.append(notice)
        rows = _some_rows(task, TEXTS_TRIED)
        if self.taught and self.writes:
            rank = _suits_rows(classifier, rows, self.taught)
            return _Reading(rank[0], rank, planned, classifier, notices)
        fit = _suits(classifier, rows)
        # A label follows from its reasoning whatever the prompt, so only the whole reply tells two prompts apart.
        likelihood = (
            -np.concatenate(reply_losses(classifier, classifier.as_trained(rows.examples))).mean()
            if spec.layout.reply
            else fit
        )
        return _Reading(fit, (likelihood,), planned, classifier, notices)


def _has_replies(task: Task) -> bool:
    """Whether an answer pattern picked the labels out of them."""
    return not task.multi_label and all(WHOLE_REPLY in split.fields for split in task.splits.values())


def _label_as_target(layout: Layout) -> Layout:
    """The label that ends an encoder-decoder's template is what it writes, and so no part of its source."""
    if "{slot}" in layout.train or not layout.train.endswith("{label}"):
        return layout
    return replace(layout, train=layout.train.removesuffix("{label}") + "{slot}")


def _answered_by(layout: Layout, replies: Layout) -> Layout:
    """With the data's replies in the place of the label that ends its template."""
    if layout in (SPACED, JOINED, TEXT_TO_TEXT):
        return replies
    train, evaluation = (re.sub(r" ?\{(label|slot)\}$", "", template) for template in (layout.train, layout.eval))
    space = " " if layout.train.removeprefix(train).startswith(" ") and not replies.reply[0].isspace() else ""
    return replace(replies, train=train, eval=evaluation, reply=space + replies.reply)


def _with_marker(spec: RunSpec, marking: Marking | None) -> RunSpec:
    return spec.model_copy(update={"layout": replace(spec.layout, marker=marking.description if marking else "")})


def _limit(pretrained: Pretrained, classifies: bool) -> int:
    """A tokenizer cuts a classifier's input to its own limit, if that is the lower. Generation cuts nothing."""
    limit = pretrained.max_length or NO_LIMIT
    if pretrained.architecture.generates and not classifies:
        return limit
    return min(limit, pretrained.vocabulary.tokenizer.model_max_length)


def _some_rows(task: Task, count: int) -> Split:
    """Of the training rows, if there are any, since those are labelled as the model was taught."""
    split = task.splits["train" if "train" in task.splits else task.held_out[0]]
    return split.take(stratified_rows(split, count))


def _try_fast_path(classifier: Classifier, inputs: Sequence[Encoded]) -> None:
    """A swap may put the longest marker or reply in the longest row. The masks of very long rows take too much room."""
    longest = 2 * max(len(encoded.ids) for encoded in inputs) + max(map(len, classifier.prompt.targets))
    if longest <= classifier.spec.micro_batch_tokens:
        classifier.try_fast_path(longest)
        classifier.plain_reason = ""  # Generation and probes try again, with the length that they need.
    skips_padding = classifier.fast and classifier.fast.first_position  # RoBERTa gives that token no position.
    if skips_padding and any(classifier.backbone.pad_id in encoded.ids for encoded in inputs):
        classifier.fast, classifier.plain_reason = None, "a text holds its padding token"


def _to_check(classifier: Classifier, task: Task) -> list[Encoded]:
    """A few rows as trained and as used. A classifier also gets its longest, which its tokenizer may cut."""
    split = task.splits[task.held_out[0]]
    longest = [int(np.argmax(list(map(len, split.texts))))] if classifier.prompt.pools else []
    examples = split.take([*stratified_rows(split, TEXTS_TRIED // 2), *longest]).examples
    return [*classifier.as_trained(examples), *classifier.encode(examples[:2])]


@torch.no_grad()
def _suits(classifier: Classifier, split: Split) -> float:
    """In the training layout, a language model's probability of any label, or a classifier's of the gold class."""
    shares = []
    for encoded, gold in zip(classifier.as_trained(split.examples), split.targets, strict=True):
        with classifier.packed():
            chances = classifier.logits([encoded], full_vocab=True)[0].softmax(dim=-1)
        if classifier.readout.fills_slot:
            shares.append(chances[:, classifier.label_tokens.unique()].sum(dim=-1).mean())
        else:
            shares.append(chances[range(len(gold)), gold.tolist()].mean())
    return float(torch.stack(shares).mean())


def _suits_rows(classifier: Classifier, split: Split, taught: TrainerRows) -> tuple[float, int]:
    """The share of a Trainer's rows that go on from their text as this reading does, and the length of that frame."""
    prompt = classifier.prompt
    asked = prompt.question(classifier.as_trained(split.examples[:1])[0])
    last = max((at for at, role in enumerate(asked.roles) if role in (Role.TEXT, Role.LABEL)), default=-1)
    frame = asked.ids[max(last, asked.target) + 1 :]  # A Trainer's target lacks the decoder's first token.
    answers = [ids[:-1] if classifier.readout.whole_answer else ids for ids in prompt.targets]
    endings = [frame] if prompt.has_reply else [frame + answer for answer in answers]

    rows = [np.ravel(row.get("labels", ()) if asked.target else row["input_ids"]) for row in taught[:ROWS_A_CLASS]]
    padding = [IGNORED, classifier.tokenizer.pad_token_id]

    def has(row: np.ndarray, ending: Ids) -> bool:
        ids = tuple(row[~np.isin(row, padding) | np.isin(row, ending)].tolist())
        return not ending or bool(places_of(ending, ids if prompt.has_reply else ids[-len(ending) - CLOSING_TOKENS :]))

    return fmean(any(has(row, ending) for ending in endings) for row in rows), len(frame)


def _taught_outputs(taught: TrainerRows, inputs: Sequence[Encoded]) -> Targets:
    """The output that each input would get from a bag of tokens that is fitted to a Trainer's rows."""
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    tokens = [np.ravel(row["input_ids"]).tolist() for row in taught]
    outputs = [int(row.get("labels", row.get("label", 0))) for row in taught]
    bag = make_pipeline(CountVectorizer(analyzer=list, binary=True), MultinomialNB()).fit(tokens, outputs)
    return bag.predict([encoded.ids for encoded in inputs])[:, None]


def _gives_labels_alone(classifier: Classifier, split: Split) -> bool:
    """Whether it mostly writes a label and stops. Its first token cannot tell, as reasoning may begin with "A" too."""
    prompt, vocabulary = classifier.prompt, classifier.vocabulary
    ends = {vocabulary.slot, vocabulary.wrapping(classifier.spec.chat_template).end}
    questions = list(map(prompt.question, classifier.as_trained(split.examples)))
    replies = generate(classifier, questions, max(map(len, prompt.targets)) + 1, ends)
    return fmean(ids in prompt.targets or (ids[:-1] in prompt.targets and ids[-1] in ends) for ids in replies) > 0.5


def _spellings(spec: RunSpec, task: Task) -> Iterator[RunSpec]:
    """Labels as class names, numbers, then letters."""
    head = HEADS[spec.head]
    own_forms = task.multi_label or task.has_choices or spec.wording.keys() & {"classes", "codes"}
    if not head.fills_slot and not spec.layout.shows_label:
        yield spec
        return
    if not head.fills_slot and not own_forms and "{paraphrase}" not in spec.layout.train:
        layout = replace(spec.layout, train=spec.layout.train.replace("{label}", "{paraphrase}"))
        yield spec.model_copy(update={"layout": layout, "wording": spec.wording | {"paraphrase": "{name}"}})
    elif head.fills_slot and not head.whole_answer and not own_forms:
        names = {"classes": {name: {"code": name} for name in task.classes}}
        yield spec.model_copy(update={"wording": spec.wording | names})
    yield spec
    if not head.whole_answer and not own_forms and "{synonym}" not in spec.layout.train:
        yield spec.model_copy(update={"wording": spec.wording | {"codes": list(ascii_uppercase)}})


def _assumptions(reading: _Reading, inputs: Sequence[Encoded], has_template: bool, is_taught: bool) -> Iterator[Notice]:
    classifier, task = reading.classifier, reading.planned.task
    spec, prompt = classifier.spec, classifier.prompt
    if not has_template and prompt.architecture.has_target:
        yield Notice("source-assumed")
    elif not has_template and not prompt.pools:
        template = spec.layout.train + spec.layout.reply
        yield Notice("chat-input-assumed" if spec.chat_template else "input-assumed", template=template)
    if len(task.text_columns) > 2 and not spec.chat_template and "{text}" in spec.layout.train:
        yield Notice("columns-joined")
    if labels := [piece for piece in prompt.train if piece.role is Role.LABEL]:
        stem = prompt.stem if labels[0].is_answer else ()
        written = [classifier.vocabulary.decode(stem + ids).strip() for ids in labels[0].options]
        yield Notice("labels-assumed", labels=listing(written, 3))
    if reading.fit < LEAST_MASS and not prompt.pools:
        yield Notice("labels-not-taught" if is_taught else "labels-improbable", share=reading.fit)
    if cut := sum(bool(encoded.source and encoded.source.is_cut) for encoded in inputs):
        code = "inputs-cut-by-tokenizer" if prompt.pools else "inputs-cut-before-cue"
        yield Notice(code, model=spec.model, cut=cut, inputs=len(inputs), limit=spec.max_length)
