"""Measure a model that was trained elsewhere, and store that as a run without weights."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import product
from string import ascii_uppercase
from typing import Any

import pandas as pd
import torch

from labelprobe.data.sampling import stratified_rows
from labelprobe.data.task import Task
from labelprobe.encoding.marking import Marking
from labelprobe.encoding.pretrained import Pretrained, describe_model
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier
from labelprobe.models.examined import output_order, suits
from labelprobe.models.foreign import is_classifier, unwrapped, weights_hash
from labelprobe.models.heads import HEADS
from labelprobe.models.heads.lab import OwnClassifier
from labelprobe.models.methods.method import Method
from labelprobe.probes.measuring import Trained, measured_files
from labelprobe.running.job import unmeasured
from labelprobe.running.planning import Planned, Planner
from labelprobe.spec import RunSpec
from labelprobe.store.folder import Folder
from labelprobe.store.run import Run
from perturbations import InputError, Layout, Role
from perturbations.errors import listing

TEXTS_TRIED = 8
LEAST_MASS = 0.9  # A model that copies its label gives even a spelling it never saw about half of its probability.


def working_copy(model: Any) -> Any:
    """The user's own model is never touched."""
    model, base = unwrapped(model)
    if getattr(base, "is_quantized", False):
        raise InputError("examine needs gradients and float32. Load the model without quantization.")
    model = deepcopy(model)
    for module in model.modules():
        vars(module).pop("forward", None)  # Trainers put their own in, for mixed precision or a cheaper loss.
    return model.float()


def plan_examination(
    model: Any, tokenizer: Any, task: Task, settings: Mapping[str, Any], marking: Marking | None = None
) -> tuple[Planned, Classifier]:
    """A template does not say how its labels were written, so the reading that suits the model best is taken."""
    model, base = unwrapped(model.eval().requires_grad_(False))
    name, classifies = base.name_or_path or type(base).__name__, is_classifier(base)
    pretrained = describe_model(name, weights_hash(model), base.config, tokenizer)
    heads = ["lab"] if classifies else ["answer", "voc"] if pretrained.causal else ["voc"]
    if settings.get("head") not in (None, *heads):
        raise InputError(f"A {type(base).__name__} can be examined with the head {listing(heads)} only.")
    if classifies and base.config.get_text_config().pad_token_id is None:
        base.config.get_text_config().pad_token_id = tokenizer.eos_token_id
    backbone = Backbone(pretrained, base.device, torch.float32, base)
    order, notices = output_order(base.config, task.classes) if classifies else ([], [])

    options, refusals, planner = [], [], Planner(task, marking=marking)
    planner.opened[name] = pretrained
    frames: list[dict[str, Any]] = (
        [{}] if settings.get("layout") else _usual_frames(classifies, pretrained, task, settings)
    )
    for head, frame in product([settings["head"]] if settings.get("head") else heads, frames):
        given = {**settings, **frame, "model": name, "head": head}
        given["layout"] = replace(given["layout"], marker=marking.description if marking else "")
        for spec in _readings(RunSpec.checked(given), task):
            try:
                item = planner.plan(spec)
            except InputError as refusal:
                refusals.append(refusal)
                continue
            parts, train = (backbone, item.plan.spec, item.plan.prompt), next(iter(item.task.splits.values()))
            examined = Classifier(*parts, 0, OwnClassifier(order) if classifies else None, Method(*parts, model))
            examined.marking = marking
            options.append((suits(examined, train.take(stratified_rows(train, TEXTS_TRIED))), item, examined))
    if not options:
        raise refusals[0]
    mass, item, examined = max(options, key=lambda option: option[0])
    if not settings.get("layout") and not classifies:
        wrapped = " in the model's chat template" * item.plan.spec.chat_template
        notices.append(f"Inputs are taken to be {item.plan.spec.layout.train!r}{wrapped}. If not, give a --template.")
    if forms := [piece.options for piece in item.plan.prompt.train if piece.role is Role.LABEL]:
        written = listing((pretrained.vocabulary.decode(ids).strip() for ids in forms[0]), 3)
        notices.append(f"Labels are taken to be written as {written}. If they were not, give them with --wording.")
    if mass < LEAST_MASS and not classifies:
        notices.append(
            f"The model gives only {mass:.0%} of its probability to these labels. If it was trained on other "
            "words or another template, the scores mislead."
        )
    return item._replace(plan=item.plan.model_copy(update={"notices": (*item.plan.notices, *notices)})), examined


def _usual_frames(
    classifies: bool, pretrained: Pretrained, task: Task, settings: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """How Trainer and SFTTrainer put a row before a model."""
    if classifies:
        return [{"layout": Layout("as trained", "{text}")}]
    if not pretrained.causal:
        raise InputError("A masked language model has no usual input. Give the one it was trained on with --template.")
    spaced, joined = (Layout("as trained", "{text}" + space + "{label}") for space in (" ", ""))
    chat = {"layout": spaced, "chat_template": True}
    if settings.get("chat_template") or (task.reading and task.reading.chat == "messages"):
        return [chat]
    return [{"layout": spaced}, {"layout": joined}, *[chat] * bool(pretrained.vocabulary.tokenizer.chat_template)]


def _readings(spec: RunSpec, task: Task) -> Iterator[RunSpec]:
    """Labels as class names, numbers, then letters."""
    head = HEADS[spec.head]
    own_forms = task.multi_label or task.has_choices or spec.wording.keys() & {"classes", "codes"}
    if not head.fills_slot and not own_forms and "{paraphrase}" not in spec.layout.train:
        layout = replace(spec.layout, train=spec.layout.train.replace("{label}", "{paraphrase}"))
        yield spec.model_copy(update={"layout": layout, "wording": spec.wording | {"paraphrase": "{name}"}})
    elif head.fills_slot and not head.whole_answer and not own_forms:
        names = {"classes": {name: {"code": name} for name in task.classes}}
        yield spec.model_copy(update={"wording": spec.wording | names})
    yield spec
    if not head.whole_answer and not own_forms and "{synonym}" not in spec.layout.train:
        yield spec.model_copy(update={"wording": spec.wording | {"codes": list(ascii_uppercase)}})


def store_examination(item: Planned, examined: Classifier, folder: Folder) -> Run:
    plan, task, _ = item
    folder.add_task(plan.data.sample, task)
    with folder.lock(plan.fit):
        if splits := unmeasured(folder.run(plan.key), plan, task) if folder.has(plan.key) else task.held_out:
            folder.add_run(
                plan.key, measured_files(examined, plan, task, splits, {}, Trained(None, pd.DataFrame(), {}))
            )
    return folder.run(plan.key)
