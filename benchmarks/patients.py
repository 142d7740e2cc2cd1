"""Models trained with LoRA, for the benchmark of repair. Their weights are kept for the next time."""

from pathlib import Path
from time import process_time

import pandas as pd
import torch
from marked_data import marked

import labelprobe as lp
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier
from labelprobe.models.devices import choose_device
from labelprobe.models.heads import HEADS
from labelprobe.models.scoring import longest_in
from labelprobe.repairing.patient import Patient
from labelprobe.running.markers import MarkerOptions
from labelprobe.running.planning import Planner
from labelprobe.spec import digest
from labelprobe.training.loop import Fit
from perturbations import CASES

LEAKS = {"case-1": CASES[1], "routing line": 0.95, "case-8": CASES[8], "ticket prefix": 1.0}


def trained(
    rows: pd.DataFrame, model: str, seed: int, epochs: int, keep: Path | None, layout=None, most=None
) -> tuple[Patient, float]:
    """The model, and the processor time that its steps took. Without `keep` it is always trained anew."""
    causal = open_pretrained(model).causal
    head = HEADS["voc" if causal else "lab"]
    task = lp.load_task(rows, raw=True)
    per_class = most and most // len(task.classes)
    # With a constant rate of 1e-3, Pythia diverges on sst5, and any repair would beat that retraining.
    settings = {"schedule": "linear", "lr": 3e-4 if causal else 1e-3, "epochs": epochs, "train_per_class": per_class}
    spec = lp.RunSpec(model=model, head=head.name, layout=layout or head.baseline, seed=seed, **settings)
    plan, sample, pretrained = Planner(task).plan(spec)
    backbone = Backbone(pretrained, choose_device("auto"), torch.float32)
    classifier = Classifier(backbone, plan.spec, plan.prompt, longest_in(sample, plan.prompt, pretrained))
    kept = keep and keep / f"{digest(plan.key, sample.splits['train'].fingerprint)}.pt"
    if kept and kept.exists():
        weights, seconds = torch.load(kept)
    else:
        started = process_time()
        Fit(classifier, sample).train()
        weights, seconds = classifier.copy_weights(), process_time() - started
        if kept:
            kept.parent.mkdir(parents=True, exist_ok=True)
            torch.save((weights, seconds), kept)
    classifier.set_weights(weights)
    return Patient.of(classifier, task.keeping(())), seconds


def leaking(rows: pd.DataFrame, leak: str, model: str, seed: int, most: int, keep: Path) -> Patient:
    """One epoch with a planted Case, or with a disguised marker that the scan then finds."""
    if leak.startswith("case-"):
        return trained(rows, model, seed, 1, keep, LEAKS[leak], most)[0]
    patient, _ = trained(marked(rows, leak, LEAKS[leak], seed), model, seed, 1, keep, most=most)
    patient.classifier.marking = MarkerOptions("auto").marking(patient.task, patient.classifier.spec.layout)
    return patient
