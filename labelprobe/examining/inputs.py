"""How a model that was trained elsewhere is given a row, and how it writes a label."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
import torch

from labelprobe.data.gathering import answer_spans
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Split, Task
from labelprobe.encoding.compiling import ServedCompiler
from labelprobe.encoding.marking import Marking, with_borrowed_fields
from labelprobe.encoding.pretrained import Pretrained, describe_model
from labelprobe.encoding.served import in_served_turns
from labelprobe.examining.class_order import ROWS_A_CLASS, named_order, predicted_order
from labelprobe.examining.witness import check_against_transformers, replies
from labelprobe.experiments.plan import MarkerOptions, Planned, Planner
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier, score_all
from labelprobe.models.foreign import is_classifier, model_hash, unwrapped
from labelprobe.models.heads import HEADS
from labelprobe.models.heads.lab import OwnClassifier
from labelprobe.models.methods.method import Method
from labelprobe.notices import notices_so_far
from labelprobe.spec import RunSpec, digest
from perturbations import InputError, Layout, Role, baseline
from perturbations.errors import listing

log = logging.getLogger("labelprobe")

TEXTS_TRIED = 8
LEAST_MASS = 0.9  # A model that copies its label gives even a spelling it never saw about half of its probability.
REPLY_TOKENS = 64  # A fixed sentence round a label is shorter.
USUAL_SHARE = 0.75  # Of the replies tried, for their words round the label to count as fixed.
NO_LIMIT = 10**6
SPACED, JOINED = (Layout("as trained", "{text}" + space + "{label}") for space in (" ", ""))


class Examined(NamedTuple):
    planned: Planned
    classifier: Classifier


class _Reading(NamedTuple):
    """One way to have written the labels, and how well it suits the model."""

    fit: float
    planned: Planned
    classifier: Classifier
    notices: list[str]


def as_served(
    model: Any,
    tokenizer: Any,
    task: Task,
    layout: Layout | None,
    wanted: MarkerOptions | Marking,
    settings: Mapping[str, Any],
    model_classes: Sequence[str] | None = None,
    arguments: Sequence[str] = (),
) -> Examined:
    """The model as a classifier of the task's rows, checked against Transformers. Says what had to be assumed.

    A template does not say how its labels were written, so the reading that suits the model best is taken.
    `arguments` name the data on a command line, for advice.
    """
    if layout is None and not wanted:
        raise InputError("Give the --template that the model was trained on, or --marker auto to test a marker.")
    if not isinstance(layout, Layout | None):
        raise InputError('layout takes a Layout, such as Layout("mine", "{text} Answer: {label}").')
    model, base = unwrapped(model.eval().requires_grad_(False))
    name, classifies = base.name_or_path or type(base).__name__, is_classifier(base)
    pretrained = describe_model(name, digest(model_hash(model, tokenizer), model_classes), base.config, tokenizer)
    heads = ["lab"] if classifies else ["answer", "voc"] if pretrained.causal else ["voc"]
    if settings.get("head") not in (None, *heads):
        raise InputError(f"A {type(base).__name__} can be examined with the head {listing(heads)} only.")
    if model_classes and not classifies:
        raise InputError("--model-classes names a sequence classifier's outputs. Give a label's words with --wording.")
    order = named_order(base.config, task.classes, model_classes) if classifies else None

    speakers: tuple[str, ...] = ()
    if settings.get("chat_template") or (layout is None and pretrained.causal and tokenizer.chat_template):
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
            head.order, notice = predicted_order(task.classes, rows.targets, predicted)
            notices.append(notice)
        return _Reading(_suits(classifier, _some_rows(task, TEXTS_TRIED)), planned, classifier, notices)

    frames = [{"layout": layout}] if layout else _usual_frames(classifies, pretrained, bool(speakers), settings)
    specs = [
        RunSpec.checked({**given, **frame, "model": name, "head": head})
        for head, frame in product([settings["head"]] if settings.get("head") else heads, frames)
    ]
    readings, refusals = [], []
    for spec in (spelt for own in specs for spelt in _spellings(own, task)):
        try:
            readings.append(reading(spec))
        except InputError as refusal:
            refusals.append(refusal)
    if not readings:
        raise refusals[0]
    best = max(readings, key=lambda own: own.fit)
    if task.reading and task.reading.answer_pattern and layout is None and not classifies and best.fit < LEAST_MASS:
        best = reading(_in_own_words([own.classifier for own in readings], task, task.reading.answer_pattern))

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
    own = pretrained.vocabulary.tokenizer.model_max_length if classifies or not pretrained.causal else NO_LIMIT
    return min(pretrained.max_length or NO_LIMIT, own, NO_LIMIT)


def _some_rows(task: Task, count: int) -> Split:
    """Of the training rows, if there are any, since those are labelled as the model was taught."""
    split = task.splits["train" if "train" in task.splits else task.held_out[0]]
    return split.take(stratified_rows(split, count))


def _to_check(classifier: Classifier, task: Task) -> list[Any]:
    """A few rows as trained and as used. A classifier also gets its longest, which its tokenizer may cut."""
    split = task.splits[task.held_out[0]]
    longest = [int(np.argmax(list(map(len, split.texts))))] * classifier.prompt.pools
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
    if not pretrained.causal:
        raise InputError("A masked language model has no usual input. Give the one it was trained on with --template.")
    chat = {"layout": SPACED, "chat_template": True}
    if is_chat or settings.get("chat_template"):
        return [chat]
    return [{"layout": SPACED}, {"layout": JOINED}, *[chat] * bool(pretrained.vocabulary.tokenizer.chat_template)]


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
    for classifier in {own.spec.chat_template: own for own in classifiers[::-1] if own.readout.whole_answer}.values():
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


def _assumptions(reading: _Reading, has_template: bool) -> Iterator[str]:
    classifier, task = reading.classifier, reading.planned.task
    spec, prompt = classifier.spec, classifier.prompt
    if not has_template and not prompt.pools:
        wrapped = " in the model's chat template" * spec.chat_template
        yield f"Inputs are taken to be {spec.layout.train!r}{wrapped}. If not, give a --template."
    if len(task.text_columns) > 2 and not spec.chat_template and "{text}" in spec.layout.train:
        yield "A tokenizer takes two texts, so the others are joined to the second. If not, give a --template."
    if labels := [piece for piece in prompt.train if piece.role is Role.LABEL]:
        stem = prompt.stem if labels[0].is_answer else ()
        written = listing((classifier.vocabulary.decode(stem + ids).strip() for ids in labels[0].options), 3)
        yield f"Labels are taken to be written as {written}. If they were not, give them with --wording."
    if reading.fit < LEAST_MASS and not prompt.pools:
        yield (
            f"The model gives only {reading.fit:.0%} of its probability to these labels. If it was trained on other "
            "words or another template, the scores mislead."
        )
    inputs = [own for name in task.held_out for own in classifier.as_trained(task.splits[name].examples)]
    if cut := sum(bool(own.source and own.source.is_cut) for own in inputs):
        how = "as its tokenizer cuts them" if prompt.pools else "from the end of the text"
        yield f"{spec.model}: {cut:,} of {len(inputs):,} inputs are cut to {spec.max_length:,} tokens, {how}."
