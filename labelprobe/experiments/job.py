"""The unit of work: the runs that share a fit, in a checked dtype, giving files. It never touches the store."""

import platform
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import torch

from labelprobe.data.task import Task
from labelprobe.encoding.marking import run_marking
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.experiments.tracking import tensorboard_log
from labelprobe.models.backbone import (
    Backbone,
    shared_backbone,
)
from labelprobe.models.classifier import Classifier, longest_in
from labelprobe.models.heads import HEADS
from labelprobe.models.together import Member, train_together
from labelprobe.models.training import Fit, State
from labelprobe.spec import TUNABLE
from labelprobe.store.record import Fitting, Plan
from labelprobe.store.run import Files, Run
from perturbations import InputError
from perturbations.errors import option

if TYPE_CHECKING:  # The probes load the plotting libraries, which a dry run does without.
    from labelprobe.probing.measuring import Scoring, Trained


@dataclass(frozen=True)
class Job:
    """`trained` is the fit if a stored run has it already, and `resume` a state to continue from.

    `measured` has the splits that each run has stored already. `logs` is a folder for TensorBoard.
    """

    plans: tuple[Plan, ...]
    task: Task
    device: str
    measured: Mapping[str, Collection[str]] = field(default_factory=dict)
    trained: "Trained | None" = None
    resume: bytes | None = None
    logs: Path | None = None


def check_model(plans: list[Plan], device: str) -> None:
    """Load the plans' model and raise whatever would stop one of them."""
    for plan in {plan.condition("layout", "read_at", "seed", *TUNABLE): plan for plan in plans}.values():
        backbone = _backbone(plan, device)
        Classifier(backbone, plan.spec, plan.prompt).close()
        if HEADS[plan.spec.head].fills_slot:
            backbone.require_lm_head()
        if plan.spec.gradient_checkpointing and not backbone.model.supports_gradient_checkpointing:
            raise InputError(f"{plan.spec.model} does not support {option('gradient_checkpointing', True)}.")


def run_job(
    job: Job,
    on_step: Callable[[int], None] | None = None,
    on_checkpoint: Callable[[bytes], None] | None = None,
) -> Generator[tuple[str, Files]]:
    """Train once, then yield each run's key and files."""
    from labelprobe.probing.measuring import measured_files, score_layouts

    first, task = job.plans[0], job.task
    backbone = _backbone(first, job.device)
    longest = longest_in(task, first.prompt, backbone.pretrained)
    if any(plan.marking for plan in job.plans):  # A swap may put the longest marker in the longest row.
        longest = max(longest, min(2 * longest, first.spec.max_length or 0))
    with Classifier(backbone, first.spec, first.prompt, longest) as classifier:
        trained = job.trained or _train(classifier, job, on_step, on_checkpoint)
        shared: dict[tuple[object, ...], dict[str, Scoring]] = defaultdict(dict)
        for plan in job.plans:
            # Plans of one fit differ only in tokens that no read position sees, and in how they are measured.
            classifier.spec, classifier.prompt = plan.spec, plan.prompt
            checkpoint = plan.spec.checkpoint
            classifier.load_files(trained.checkpoints[checkpoint])
            # A further test set may have rows that are cut.
            scorings = shared[checkpoint, plan.prompt.room, plan.prompt.generation]
            splits = [name for name in splits_of(plan, task) if name not in job.measured.get(plan.key, ())]
            # The scores are those of the inputs as the templates make them. Only the probes take a marker out.
            classifier.marking = None
            for name in splits:
                if name not in scorings:
                    scorings[name] = score_layouts(classifier, task.splits[name])
            classifier.marking = run_marking(plan.marking, task)
            yield plan.key, measured_files(classifier, plan, task, splits, scorings, trained)


def train_in_one_batch(
    jobs: Sequence[Job], on_step: Callable[[Plan, int], None], on_checkpoint: Callable[[Plan, bytes], None]
) -> None:
    """Train fits of one kind together, and leave each one's last state as its checkpoint for `run_job`."""

    def save(plan: Plan, state: State) -> None:
        on_checkpoint(plan, state.to_bytes())

    plans, members = [job.plans[0] for job in jobs], []
    for job, plan in zip(jobs, plans, strict=True):
        state = State.from_bytes(job.resume) if job.resume else None
        members.append(Member(plan.spec, plan.prompt, job.task, state, partial(on_step, plan), partial(save, plan)))
    for plan, state in zip(plans, train_together(_backbone(plans[0], jobs[0].device), members) or (), strict=False):
        save(plan, state)


def splits_of(plan: Plan, task: Task) -> list[str]:
    return ["validation"] if plan.is_trial else task.held_out


def unmeasured(run: Run, plan: Plan, task: Task) -> list[str]:
    """The further test sets that a stored run lacks."""
    for name in run.further.keys() & task.splits.keys():
        if run.further[name].fingerprint != task.splits[name].fingerprint:
            raise InputError(
                f'{run.folder.parents[1]} has scores for a test set "{name}" of other rows. Give this one another name.'
            )
    return [name for name in splits_of(plan, task) if name not in run.record.measures]


def _backbone(plan: Plan, device: str) -> Backbone:
    pretrained = open_pretrained(plan.model.location, plan.spec.trust_remote_code, plan.model.revision)
    return shared_backbone(pretrained, device, plan.spec.dtype, plan.spec.quantize)


def _train(
    classifier: Classifier,
    job: Job,
    on_step: Callable[[int], None] | None,
    on_checkpoint: Callable[[bytes], None] | None,
) -> "Trained":
    from labelprobe.probing.measuring import Trained

    fit = Fit(classifier, job.task, State.from_bytes(job.resume) if job.resume else None)
    watched = copy(classifier)  # With a marking, the classifier's own validation would be without the marker.
    plan = next((plan for plan in job.plans if plan.spec.layout.shows_label), job.plans[0])
    watched.spec, watched.prompt, watched.marking = plan.spec, plan.prompt, run_marking(plan.marking, job.task)
    logging = tensorboard_log(job.logs, watched, job.task, fit.state.tally.step) if job.logs else nullcontext()
    with logging as log:
        state = fit.run(on_step, (lambda state: on_checkpoint(state.to_bytes())) if on_checkpoint else None, log)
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
