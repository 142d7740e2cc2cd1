"""`prove` and `repair`: what a marker costs, and curing a model that leans on it."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from labelprobe.analysis.proof import Proof
from labelprobe.analysis.repair import Repair
from labelprobe.api.examining import SETTINGS, foreign_model, marked_examination, split_settings
from labelprobe.data.loading import load_task
from labelprobe.data.task import Task
from labelprobe.models.examined import suits
from labelprobe.models.foreign import with_layers_of
from labelprobe.models.restoring import restore
from labelprobe.repairing import choosing, proving
from labelprobe.repairing.patient import Patient
from labelprobe.running.examining import LEAST_MASS, TEXTS_TRIED, plan_examination
from labelprobe.running.markers import MarkerOptions
from labelprobe.running.progress import bars
from labelprobe.scanning.reading import TICKETS
from labelprobe.spec import RunSpec
from labelprobe.store.folder import write_atomically
from labelprobe.store.run import Run
from perturbations import InputError, Layout, baseline

log = logging.getLogger("labelprobe")

PROVING_MODEL = "distilbert/distilbert-base-uncased"
ACCOUNT, ATTEMPT = "repair.json", "best-attempt"


def prove(
    data: Any = None,
    *,
    model: str = PROVING_MODEL,
    marker: str | None = None,
    marker_column: str | None = None,
    served_as: str | None = None,
    eval: Any = None,
    tokens: int = proving.TRAIN_TOKENS,
    out: str | Path | None = None,
    device: str = "auto",
    progress: bool = True,
    **options: Any,
) -> Proof:
    """Train `model` briefly on the data as it is and mended, on `tokens` tokens each, and say what the marker costs.

    The marker is the scan's, unless one is named. `options` are those of `load_task`, and `seed`, `max_length`,
    `dtype` and `trust_remote_code`.
    """
    reading, settings = split_settings("prove", data, options, ("seed", "max_length", "dtype", "trust_remote_code"))
    if tokens < 1:
        raise InputError("--prove-tokens is a number of tokens above 0.")
    wanted = MarkerOptions(marker or (None if marker_column else "auto"), marker_column, served_as, eval)
    task, spec = _raw(TICKETS if data is None else data, reading), RunSpec.checked({**settings, "model": str(model)})
    marking = wanted.marking(task, baseline("lab"))
    with bars(progress) as shown:
        bar = shown.add_task("two short runs", total=1)
        proof = proving.prove(task, marking, spec, device, tokens, lambda share: shown.update(bar, completed=share))
    if out is not None:
        log.info(f"The proof's page is {proof.write_report(Path(out).expanduser())}.")
    return proof


def repair(
    source: Any,
    *,
    out: str | Path,
    model: Any = None,
    tokenizer: Any = None,
    adapter: str | Path | None = None,
    layout: Layout | None = None,
    marker: str | None = None,
    marker_column: str | None = None,
    served_as: str | None = None,
    eval: Any = None,
    retrained: Any = None,
    base: str | Path | None = None,
    train_rows: int = choosing.TRAIN_ROWS,
    eval_rows: int = choosing.TEST_ROWS,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: bool = True,
    **options: Any,
) -> Repair:
    """Cure a model that leans on a label or a marker, and write it to `out`. The original is never changed.

    `source` is a stored run, or the data that `model` was trained on; the other arguments are then those of `examine`.
    `retrained` is a model that never saw the marker, to hold the cure against; a run has its `excl` for that.
    `base` names the model that a full fine-tune started from, so that its layers can be reset. An adapter needs none.
    """
    folder, is_run = Path(out).expanduser(), isinstance(source, Run) or _is_run_folder(source)
    if folder.is_file() or {path.name for path in folder.glob("*")} - {ACCOUNT, "repair.html"}:
        raise InputError(f"{out} is not empty, and the repaired model would overwrite it. Choose another --out.")
    if min(train_rows, eval_rows) < 1:
        raise InputError("--train-rows and --eval-rows are numbers of rows above 0.")
    allowed = () if is_run else [name for name in SETTINGS if not name.endswith("_rows")]
    reading, settings = split_settings("repair", None if is_run else source, options, allowed)
    seconds = None
    if is_run:
        if reading or any(value is not None for value in (tokenizer, adapter, layout, retrained, base)):
            raise InputError("A stored run has its own data, template, adapter and baseline. Leave those options out.")
        run = source if isinstance(source, Run) else Run(source)
        auto = "auto" if run.record.verdict.marker and not marker_column else None
        wanted = MarkerOptions(marker or auto, marker_column, served_as, eval)
        patient, reference, seconds = _of_run(run, wanted, model, device, trust_remote_code)
    else:
        if model is None:
            raise InputError(f"{source} is no run's folder, so it is read as data. Give the model with --model.")
        auto = None if marker_column or (layout and layout.shows_class and not served_as and eval is None) else "auto"
        wanted = MarkerOptions(marker or auto, marker_column, served_as, eval)
        loaded = foreign_model(model, tokenizer, adapter, device, trust_remote_code)
        item, classifier = marked_examination(*loaded, _raw(source, reading), layout, wanted, settings)
        pretrained = None if base is None else with_layers_of(classifier.method.merged(), str(base), trust_remote_code)
        patient, reference = Patient.of(classifier, item.task, pretrained and partial(deepcopy, pretrained)), None
        if item.task.made:
            log.warning(
                "The cure is judged on rows cut out of this file. If the model saw them, its scores are too high."
            )
        if retrained is not None:
            loaded = foreign_model(retrained, None, None, device, trust_remote_code)
            same = item.plan.spec.model_dump(include={*allowed}) | {"layout": item.plan.spec.layout}
            reference = Patient(plan_examination(*loaded, item.task, same, classifier.marking)[1], item.task)

    with _spinner(progress) as tell:
        result, best = choosing.cure(patient, reference, train_rows, eval_rows, tell)
        place = None if best is None else folder if result.outcome == "cured" else folder / ATTEMPT
        if best and place:
            tell("saving")
            best.save(place)
    notices = (*patient.task.notices, *(_lost_lead(patient, best) if best else ()))
    result = replace(result, retraining_seconds=seconds, folder=place, notices=notices)
    write_atomically(folder / ACCOUNT, json.dumps({"format": 1, **result.to_dict()}, indent=1).encode())
    result.write_report(folder)
    return result


def _lost_lead(patient: Patient, cured: Patient) -> list[str]:
    """A cure is judged by how it ranks the labels, which does not show that it would still write one."""
    if not patient.classifier.readout.fills_slot:
        return []
    before, after = (suits(one.classifier, patient.rows("validation", TEXTS_TRIED)) for one in (patient, cured))
    if before < LEAST_MASS or after >= LEAST_MASS:
        return []
    notice = (
        f"The repaired model gives the labels {after:.0%} of its probability, where the original gave {before:.0%}. "
        "Its scores hold if you compare the labels' logits. Left to generate, it may write another word."
    )
    log.warning(notice)
    return [notice]


def _raw(data: Any, reading: dict[str, Any]) -> Task:
    return data if isinstance(data, Task) else load_task(data, **{"raw": True, **reading})


def _is_run_folder(source: Any) -> bool:
    return isinstance(source, str | Path) and (Path(source).expanduser() / "run.json").is_file()


def _of_run(
    run: Run, wanted: MarkerOptions, model: str | None, device: str, trust_remote_code: bool
) -> tuple[Patient, Patient | None, float | None]:
    """The run, and its baseline with what that took to train. A baseline has seen a marker in the data too."""
    if not wanted and not run.spec.layout.shows_class:
        raise InputError(f"Run {run.key} was shown no label, and its data has no known marker. Name one with --marker.")
    marking = wanted.marking(run.task, run.spec.layout) if wanted else None

    def patient(stored: Run) -> Patient:
        classifier = restore(stored, model, device, trust_remote_code, dtype="float32")
        # A baseline is shown the run's label too, but without it keeps its own input.
        classifier.prompt = replace(run.record.prompt, eval=stored.record.prompt.eval)
        classifier.spec, classifier.marking = run.spec, marking
        return Patient.of(classifier, run.task)

    excl = run.folder.with_name(run.record.baseline)
    if marking or not excl.is_dir() or (baseline_run := Run(excl)).record.prompt.targets != run.record.prompt.targets:
        return patient(run), None, None
    fitting = baseline_run.record.fitting
    return patient(run), patient(baseline_run), fitting.seconds + fitting.validation_seconds if fitting else None


@contextmanager
def _spinner(progress: bool) -> Iterator[Callable[[str], None]]:
    with bars(progress) as shown:
        bar = shown.add_task("", total=None)
        yield lambda what: shown.update(bar, description=what)
