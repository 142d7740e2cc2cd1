"""The unit of work: the runs that share a fit, plus their task, giving files. It never touches the store."""

import platform
from collections.abc import Callable, Generator
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple

import pandas as pd
import torch

from labelprobe.data.task import Task
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.models.backbone import Backbone, shared_backbone
from labelprobe.models.classifier import Classifier
from labelprobe.models.heads import HEADS
from labelprobe.models.scoring import longest_in
from labelprobe.probes.measuring import Scoring, measure_task, score_layouts
from labelprobe.spec import TUNABLE
from labelprobe.store.record import Fitting, Plan, Record
from labelprobe.store.run import Files, run_files
from labelprobe.training.loop import Fit
from labelprobe.training.state import State
from perturbations import InputError


class Trained(NamedTuple):
    """A finished fit: its record, its curves, and the files of its best and last checkpoints."""

    fitting: Fitting | None
    curves: pd.DataFrame
    checkpoints: dict[str, Files]


@dataclass(frozen=True)
class Job:
    """`trained` is the fit if a stored run has it already, and `resume` a state to continue from."""

    plans: tuple[Plan, ...]
    task: Task
    device: str
    trained: Trained | None = None
    resume: bytes | None = None


def check_model(plans: list[Plan], device: str) -> None:
    """Load the plans' model and raise whatever would stop one of them."""
    for plan in {plan.condition("layout", "seed", *TUNABLE): plan for plan in plans}.values():
        backbone = _backbone(plan, device)
        Classifier(backbone, plan.spec, plan.prompt).close()
        if HEADS[plan.spec.head].fills_slot:
            backbone.require_lm_head()
        if plan.spec.gradient_checkpointing and not backbone.model.supports_gradient_checkpointing:
            raise InputError(f"{plan.spec.model} does not support --gradient-checkpointing.")


def run_job(
    job: Job,
    on_step: Callable[[int], None] | None = None,
    on_checkpoint: Callable[[bytes], None] | None = None,
) -> Generator[tuple[str, Files]]:
    """Train once, then yield each run's key and files."""
    first, task = job.plans[0], job.task
    backbone = _backbone(first, job.device)
    with Classifier(
        backbone, first.spec, first.prompt, longest_in(task, first.prompt, backbone.pretrained)
    ) as classifier:
        trained = job.trained or _train(classifier, job, on_step, on_checkpoint)
        scorings: dict[str, dict[str, Scoring]] = {}
        for plan in job.plans:
            # Plans of one fit differ only in tokens that no read position sees, and in how they are measured.
            classifier.spec, classifier.prompt = plan.spec, plan.prompt
            checkpoint = plan.spec.checkpoint
            classifier.load_files(trained.checkpoints[checkpoint])
            if checkpoint not in scorings:
                splits = ["validation"] if plan.is_trial else task.held_out
                scorings[checkpoint] = {name: score_layouts(classifier, task.splits[name]) for name in splits}
            measures, tables = measure_task(classifier, plan, task, scorings[checkpoint])
            record = Record(**dict(plan), fitting=trained.fitting, measures=measures)
            yield plan.key, run_files(record, tables | {"curves": trained.curves}, trained.checkpoints)


def _backbone(plan: Plan, device: str) -> Backbone:
    pretrained = open_pretrained(plan.model.location, plan.spec.trust_remote_code, plan.model.revision)
    return shared_backbone(pretrained, device, plan.spec.dtype)


def _train(
    classifier: Classifier,
    job: Job,
    on_step: Callable[[int], None] | None,
    on_checkpoint: Callable[[bytes], None] | None,
) -> Trained:
    fit = Fit(classifier, job.task, State.from_bytes(job.resume) if job.resume else None)
    state = fit.run(on_step, (lambda state: on_checkpoint(state.to_bytes())) if on_checkpoint else None)
    tally, backbone = state.tally, classifier.backbone
    packages = {name: version(name) for name in ("labelprobe", "torch", "transformers", "peft", "tokenizers")}
    fitting = Fitting(
        steps=tally.step,
        best_step=tally.best_step,
        seconds=tally.seconds,
        tokens=tally.tokens,
        validation_seconds=tally.validation_seconds,
        validation_tokens=tally.validation_tokens,
        peak_bytes=tally.peak_bytes,
        path="fast" if classifier.fast else "plain",
        plain_reason=classifier.plain_reason,
        device=backbone.device.type,
        dtype=str(backbone.dtype).removeprefix("torch."),
        threads=torch.get_num_threads(),
        micro_batch_tokens=tally.micro_batch_tokens,
        versions={"python": platform.python_version(), **packages},
    )
    checkpoints = {"best": classifier.to_files(state.best), "last": classifier.to_files(state.last)}
    return Trained(fitting, pd.DataFrame(tally.curve), checkpoints)
