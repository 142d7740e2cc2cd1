"""The unit of work: the runs that share a fit, in a checked dtype, giving files. It never touches the store."""

import platform
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version

import pandas as pd
import torch

from labelprobe.data.task import Task
from labelprobe.encoding.marking import run_marking
from labelprobe.encoding.pretrained import Pretrained, open_pretrained
from labelprobe.models.backbone import (
    Backbone,
    Row,
    choose_device,
    has_fast_bfloat16,
    is_out_of_memory,
    shared_backbone,
)
from labelprobe.models.classifier import Classifier, longest_in
from labelprobe.models.heads import HEADS
from labelprobe.models.training import Fit, State
from labelprobe.probing.measuring import Scoring, Trained, measured_files, score_layouts
from labelprobe.spec import TUNABLE, RunSpec
from labelprobe.store.record import Fitting, Plan
from labelprobe.store.run import Files, Run
from perturbations import InputError
from perturbations.errors import option

LEAST_WIDTH = 384  # A narrower model is no faster in bfloat16 on a CPU.
MOST_ROUNDING = 0.1  # Most models stay under half of this, and Pythia has three times as much.


def native_dtype(device_name: str, models: Mapping[str, bool]) -> str:
    """One type for all of `models`, so that they compare. Each says whether its own code may run."""
    device = choose_device(device_name)
    on_cpu = device.type == "cpu"
    if not (has_fast_bfloat16() if on_cpu else torch.cuda.is_bf16_supported(including_emulation=False)):
        return "float32"
    opened = [open_pretrained(name, trusted) for name, trusted in models.items()]
    faster = not on_cpu or any(_width(model) >= LEAST_WIDTH for model in opened)
    # Last model first, so that the one left loaded is the one needed first.
    sound = faster and all(rounding(model, device_name) < MOST_ROUNDING for model in opened[::-1])
    return "bfloat16" if sound else "float32"


def dtype_of_short_run(spec: RunSpec, device_name: str) -> str:
    """On a CPU, a run of seconds would not win back the time of the check."""
    if spec.dtype != "auto":
        return spec.dtype
    if choose_device(device_name).type == "cpu":
        return "float32"
    return native_dtype(device_name, {spec.model: spec.trust_remote_code})


def _width(pretrained: Pretrained) -> int:
    return getattr(pretrained.config.get_text_config(), "hidden_size", 0)


@torch.no_grad()
def rounding(pretrained: Pretrained, device_name: str) -> float:
    """How far bfloat16 moves the model's last hidden states, as a share of how far they lie apart."""

    def states(dtype: str) -> torch.Tensor:
        backbone, length = shared_backbone(pretrained, device_name, dtype), min(32, pretrained.max_length or 32)
        return backbone.hidden(backbone.pad([Row((backbone.sample_ids(length, k),), range(length)) for k in (0, 1)]))

    try:
        exact = states("float32")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"{pretrained.location} does not fit in memory in float32, so it cannot be checked whether bfloat16 rounds "
            f"it too much. Give {option('dtype', 'bfloat16')} to train it unchecked."
        ) from error
    try:
        return float((states("bfloat16") - exact).norm() / (exact - exact.mean(dim=0)).norm())
    except Exception:  # A model that cannot run in bfloat16 fails in a way of its own.
        return torch.inf


@dataclass(frozen=True)
class Job:
    """`trained` is the fit if a stored run has it already, and `resume` a state to continue from.

    `measured` has the splits that each run has stored already.
    """

    plans: tuple[Plan, ...]
    task: Task
    device: str
    measured: Mapping[str, Collection[str]] = field(default_factory=dict)
    trained: Trained | None = None
    resume: bytes | None = None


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
    first, task = job.plans[0], job.task
    backbone = _backbone(first, job.device)
    longest = longest_in(task, first.prompt, backbone.pretrained)
    if any(plan.marking for plan in job.plans):  # A swap may put the longest marker in the longest row.
        longest = max(longest, min(2 * longest, first.spec.max_length or 0))
    with Classifier(backbone, first.spec, first.prompt, longest) as classifier:
        trained = job.trained or _train(classifier, job, on_step, on_checkpoint)
        shared: dict[tuple[str, int], dict[str, Scoring]] = defaultdict(dict)
        for plan in job.plans:
            # Plans of one fit differ only in tokens that no read position sees, and in how they are measured.
            classifier.spec, classifier.prompt = plan.spec, plan.prompt
            checkpoint = plan.spec.checkpoint
            classifier.load_files(trained.checkpoints[checkpoint])
            scorings = shared[checkpoint, plan.prompt.room]  # A further test set may have rows that are cut.
            splits = [name for name in splits_of(plan, task) if name not in job.measured.get(plan.key, ())]
            # The scores are those of the inputs as the templates make them. Only the probes take a marker out.
            classifier.marking = None
            for name in splits:
                if name not in scorings:
                    scorings[name] = score_layouts(classifier, task.splits[name])
            classifier.marking = run_marking(plan.marking, task)
            yield plan.key, measured_files(classifier, plan, task, splits, scorings, trained)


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
