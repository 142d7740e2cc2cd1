"""How a model that was trained elsewhere is given a row, and which of its outputs or words is each class."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from os import PathLike
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from labelprobe.data.loading import DataKeywords
from labelprobe.data.metrics import Targets
from labelprobe.data.reader import answer_spans
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Split, Task
from labelprobe.encoding.compiling import ServedCompiler
from labelprobe.encoding.marking import Marking, with_borrowed_fields
from labelprobe.encoding.pretrained import Pretrained, describe_model
from labelprobe.encoding.prompt import Encoded
from labelprobe.encoding.served import in_served_turns
from labelprobe.examining.witness import check_against_transformers, replies
from labelprobe.experiments.plan import MarkerOptions, Planned, Planner
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier, score_all
from labelprobe.models.foreign import Loaded, is_classifier, model_hash, unwrapped
from labelprobe.models.heads import HEADS
from labelprobe.models.heads.lab import OwnClassifier
from labelprobe.models.methods.method import Method
from labelprobe.notices import Notice, log, notices_so_far
from labelprobe.spec import RunSpec, digest
from perturbations import InputError, Layout, Role, baseline
from perturbations.errors import listing, option
from perturbations.wording import Language, read_wording

ROWS_A_CLASS = 100
DOUBT = 1e-3  # The most that a sign test may leave for the order with any two classes exchanged.

SETTINGS = ("head", "instruction", "read_at", "pooling", "chat_template", "max_length", "language", "wording", "seed")
TEXTS_TRIED = 8
LEAST_MASS = 0.9  # A model that copies its label gives even a spelling it never saw about half of its probability.
REPLY_TOKENS = 64  # A fixed sentence round a label is shorter.
USUAL_SHARE = 0.75  # Of the replies tried, for their words round the label to count as fixed.
NO_LIMIT = 10**6
SPACED, JOINED = (Layout("as trained", "{text}" + space + "{label}") for space in (" ", ""))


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


def predicted_order(model: str, classes: Sequence[str], gold: Targets, predicted: Targets) -> tuple[list[int], Notice]:
    """The order in which the outputs agree best with the labels, if that is beyond doubt, and a notice that says so.

    Classes that the data numbers from 0 keep their numbers, unless the predictions say otherwise.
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
        return order, Notice("outputs-predicted", model=model, rows=len(gold), classes=by_output)
    cause = "they do not fit the data's class numbers"
    if doubted:
        cause = f"they do not tell {' from '.join(listing([classes[k]]) for k in doubted)}"
    raise InputError(
        f"The config of {model} names no classes, and its predictions do not settle their order: {cause}. Give the "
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


def split_keywords(data: Any, options: Mapping[str, Any]) -> tuple[DataKeywords, dict[str, Any]]:
    """Those that say how to read `data`, where rows are read as they were written, and the settings."""
    settings = {name: options[name] for name in SETTINGS if name in options}
    reading = {name: value for name, value in options.items() if name not in SETTINGS}
    if unknown := [name for name in reading if isinstance(data, Task) or name not in DataKeywords.__annotations__]:
        raise InputError(f"There is no setting {listing(unknown)} here. A model's inputs take {listing(SETTINGS)}.")
    if isinstance(settings.get("wording"), str | PathLike):
        settings["wording"] = read_wording(settings["wording"])
    return cast(DataKeywords, {"raw": True, **reading}), settings


class Examined(NamedTuple):
    planned: Planned
    classifier: Classifier


class _Reading(NamedTuple):
    """One way to have written the labels, and how well it suits the model."""

    fit: float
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
) -> Examined:
    """The model in float32 as a classifier of the task's rows, checked against Transformers. Says what it assumed.

    A template does not say how its labels were written, so the reading that suits the model best is taken.
    `arguments` name the data on a command line, for advice.
    """
    if layout is None and not wanted:
        raise InputError(
            f"Give the template that the model was trained on, or {option('marker', 'auto')} to test a marker."
        )
    if not isinstance(layout, Layout | None):
        raise InputError('layout takes a Layout, such as Layout("mine", "{text} Answer: {label}").')
    model, base = unwrapped(loaded.model.float().eval().requires_grad_(False))
    tokenizer = loaded.tokenizer
    name, classifies = base.name_or_path or type(base).__name__, is_classifier(base)
    pretrained = describe_model(name, digest(model_hash(model, tokenizer), model_classes), base.config, tokenizer)
    heads = ["lab"] if classifies else ["answer", "voc"] if pretrained.architecture.generates else ["voc"]
    if settings.get("head") not in (None, *heads):
        raise InputError(f"A {type(base).__name__} can be examined with the head {listing(heads)} only.")
    if model_classes and not classifies:
        raise InputError(
            f"{option('model_classes')} names a sequence classifier's outputs. A language model's labels are words, "
            f"which {option('wording')} gives."
        )
    order = named_order(base.config, task.classes, model_classes) if classifies else None

    speakers: tuple[str, ...] = ()
    if settings.get("chat_template") or (
        layout is None and pretrained.architecture.generates and tokenizer.chat_template
    ):
        task, speakers = in_served_turns(task, with_reply=classifies)
    marking = wanted if isinstance(wanted, Marking) else None
    if isinstance(wanted, MarkerOptions) and wanted:
        marking = with_borrowed_fields(wanted.marking(task, layout or baseline("lab")), task)
    config, backbone = base.config.get_text_config(), Backbone(pretrained, base.device, torch.float32, base)
    compiler = partial(ServedCompiler, speakers=speakers, skipped=getattr(config, "pad_token_id", None))
    planner = Planner(task, marking=marking, compiler=compiler, arguments=arguments)
    planner.opened[name] = pretrained
    given = {"max_length": _limit(pretrained, classifies), **{k: v for k, v in settings.items() if v is not None}}
    if getattr(config, "classifier_pooling", None) == "mean":
        given.setdefault("pooling", "mean")

    def reading(spec: RunSpec) -> _Reading:
        planned = planner.plan(_with_marker(spec, marking))
        parts, notices = (backbone, planned.plan.spec, planned.plan.prompt), []
        head = OwnClassifier(order or range(len(task.classes))) if classifies else None
        classifier = Classifier(*parts, 0, head, Method(*parts, model))
        classifier.marking = marking
        if head and not order:
            rows = _some_rows(task, ROWS_A_CLASS * len(task.classes))
            predicted = score_all(classifier, classifier.as_trained(rows.examples)).predicted
            head.order, notice = predicted_order(name, task.classes, rows.targets, predicted)
            notices.append(notice)
        return _Reading(_suits(classifier, _some_rows(task, TEXTS_TRIED)), planned, classifier, notices)

    frames = [{"layout": layout}] if layout else _usual_frames(classifies, pretrained, bool(speakers), settings)
    specs = [
        RunSpec.checked({**given, **frame, "model": name, "head": head})
        for head, frame in product([settings["head"]] if settings.get("head") else heads, frames)
    ]
    readings, refusals = [], []
    for spec in (spelt for framed in specs for spelt in _spellings(framed, task)):
        try:
            readings.append(reading(spec))
        except InputError as refusal:
            refusals.append(refusal)
    if not readings:
        raise refusals[0]
    best = max(readings, key=lambda tried: tried.fit)
    if task.reading and task.reading.answer_pattern and layout is None and not classifies and best.fit < LEAST_MASS:
        best = reading(_in_own_words([tried.classifier for tried in readings], task, task.reading.answer_pattern))

    check_against_transformers(best.classifier, _to_check(best.classifier, best.planned.task))
    for notice in (*best.planned.plan.notices, *best.notices, *_assumptions(best, has_template=layout is not None)):
        if notice not in notices_so_far(*task.notices):
            log.warning(notice)
    plan = best.planned.plan.model_copy(update={"notices": notices_so_far(*best.planned.plan.notices)})
    return Examined(best.planned._replace(plan=plan), best.classifier)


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
        chances = classifier.logits([encoded], full_vocab=True)[0].softmax(dim=-1)
        if classifier.readout.fills_slot:
            shares.append(chances[:, classifier.label_tokens.unique()].sum(dim=-1).mean())
        else:
            shares.append(chances[range(len(gold)), gold.tolist()].mean())
    return float(torch.stack(shares).mean())


def _usual_frames(
    classifies: bool, pretrained: Pretrained, is_chat: bool, settings: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """How Trainer and SFTTrainer put a row before a model."""
    if classifies:
        return [{"layout": Layout("as trained", "{text}"), **({"chat_template": True} if is_chat else {})}]
    if not pretrained.architecture.generates:
        raise InputError("A masked language model has no usual input. Give the template that it was trained on.")
    chat = {"layout": SPACED, "chat_template": True}
    if is_chat or settings.get("chat_template"):
        return [chat]
    plain: list[dict[str, Any]] = [{"layout": SPACED}, {"layout": JOINED}]
    return [*plain, chat] if pretrained.vocabulary.tokenizer.chat_template else plain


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


def _in_own_words(classifiers: Sequence[Classifier], task: Task, pattern: str) -> RunSpec:
    """For a model that answers in a fixed sentence, the settings in which each class's label is that sentence."""
    examples, written = _some_rows(task, TEXTS_TRIED).examples, list[str]()
    # With a space before the answer or without, the model is asked the same.
    asking = {each.spec.chat_template: each for each in classifiers[::-1] if each.readout.whole_answer}
    for classifier in asking.values():
        written = replies(classifier, classifier.as_trained(examples), REPLY_TOKENS)
        spans = zip(written, answer_spans(pattern, written), strict=True)
        frames = Counter((reply[: span[0]], reply[span[1] :]) for reply, span in spans if span)
        for (before, after), count in frames.most_common(1):
            if count >= USUAL_SHARE * len(examples):
                forms = {name: {"code": f"{before}{name}{after}".strip()} for name in task.classes}
                layout = SPACED if before.startswith(" ") or classifier.spec.chat_template else JOINED
                wording = classifier.spec.wording | {"classes": forms}
                return classifier.spec.model_copy(update={"layout": layout, "wording": wording})
    raise InputError(
        f"The model's replies, such as {listing(written, 2)}, are no fixed sentence round a label. A score read at a "
        "fixed place would be false for a model that writes its own reasoning, so none is given."
    )


def _assumptions(reading: _Reading, has_template: bool) -> Iterator[Notice]:
    classifier, task = reading.classifier, reading.planned.task
    spec, prompt = classifier.spec, classifier.prompt
    if not has_template and not prompt.pools:
        yield Notice("chat-input-assumed" if spec.chat_template else "input-assumed", template=spec.layout.train)
    if len(task.text_columns) > 2 and not spec.chat_template and "{text}" in spec.layout.train:
        yield Notice("columns-joined")
    if labels := [piece for piece in prompt.train if piece.role is Role.LABEL]:
        stem = prompt.stem if labels[0].is_answer else ()
        written = [classifier.vocabulary.decode(stem + ids).strip() for ids in labels[0].options]
        yield Notice("labels-assumed", labels=listing(written, 3))
    if reading.fit < LEAST_MASS and not prompt.pools:
        yield Notice("labels-improbable", share=reading.fit)
    inputs = [encoded for name in task.held_out for encoded in classifier.as_trained(task.splits[name].examples)]
    if cut := sum(bool(encoded.source and encoded.source.is_cut) for encoded in inputs):
        code = "inputs-cut-by-tokenizer" if prompt.pools else "inputs-cut-before-cue"
        yield Notice(code, model=spec.model, cut=cut, inputs=len(inputs), limit=spec.max_length)
