"""How near a repaired model comes to one retrained on clean data, and at what share of the cost.

python benchmarks/repair.py data/snips data/ag_news data/sst5 --model distilbert/distilgpt2 --seeds 42 43 44
"""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path
from time import process_time

import pandas as pd
import torch
from marked_data import marked, plain

import labelprobe as lp
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier
from labelprobe.models.devices import choose_device
from labelprobe.models.heads import HEADS
from labelprobe.models.scoring import longest_in
from labelprobe.repairing.choosing import TRAIN_ROWS, cure
from labelprobe.repairing.cures import train_on
from labelprobe.repairing.patient import Patient
from labelprobe.running.markers import MarkerOptions
from labelprobe.running.planning import Planner
from labelprobe.training.loop import Fit
from perturbations import CASES

LEAKS = {"case-1": CASES[1], "case-8": CASES[8], "routing line": 0.95, "ticket prefix": 1.0}


def trained(rows: pd.DataFrame, model: str, seed: int, epochs: int, layout=None, most=None) -> tuple[Patient, float]:
    """A model trained with the default settings, and the processor time that its steps took."""
    head = HEADS["voc" if open_pretrained(model).causal else "lab"]
    task = lp.load_task(rows, raw=True)
    per_class = most and most // len(task.classes)
    spec = lp.RunSpec(
        model=model, head=head.name, layout=layout or head.baseline, seed=seed, epochs=epochs, train_per_class=per_class
    )
    plan, sample, pretrained = Planner(task).plan(spec)
    backbone = Backbone(pretrained, choose_device("auto"), torch.float32)
    classifier = Classifier(backbone, plan.spec, plan.prompt, longest_in(sample, plan.prompt, pretrained))
    started = process_time()
    Fit(classifier, sample).train()
    seconds = process_time() - started
    return replace(Patient(classifier, sample).copy(), task=task.keeping(())), seconds


def compare(rows: pd.DataFrame, leak: str, clean: lp.Conditions, model: str, seed: int, given) -> dict:
    planted = leak.startswith("case-")
    data = rows if planted else marked(rows, leak, LEAKS[leak], seed)
    patient, _ = trained(data, model, seed, 1, LEAKS[leak] if planted else None, given.leaking_rows)
    if not planted:
        patient.classifier.marking = MarkerOptions("auto").marking(patient.task, patient.classifier.spec.layout)
    marks = {}
    result, _ = cure(patient, eval_rows=given.test_rows, tell=lambda what: marks.setdefault(what, process_time()))
    # The control: as many steps more, on rows that just lack the marker.
    continued = train_on(patient, TRAIN_ROWS, lambda classifier, split: classifier.encode(split.examples))
    models = {"before": result.before, "after": result.after, "plain": continued.conditions("test", given.test_rows)}
    row = {
        "method": result.method,
        "outcome": result.outcome,
        "seconds": marks["scoring"] - marks["checking the model"],
    }
    for name, own in models.items():
        row |= {
            f"{name} {c}": (own[c] - clean.chance) / (clean["absent"] - clean.chance) for c in ("absent", "reversed")
        }
        row[f"{name} follows"] = own.swap_follow.value if own.swap_follow else None
    return row | {f"validation {one.method}": one.conditions.worst for one in result.tried}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42])
    parser.add_argument("--leaks", nargs="+", default=list(LEAKS), choices=list(LEAKS))
    parser.add_argument("--rows", type=int, default=5000, help="of the clean retraining")
    parser.add_argument("--epochs", type=int, default=3, help="of the clean retraining")
    parser.add_argument("--leaking-rows", type=int, default=5000, help="of the one epoch that teaches the shortcut")
    parser.add_argument("--test-rows", type=int, default=400)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    found = []
    for seed in given.seeds:
        for model in given.model:
            for folder in given.data:
                rows = plain(folder, given.rows, seed)
                retrained, seconds = trained(rows, model, seed, given.epochs)
                clean = retrained.conditions("test", given.test_rows)
                for leak in given.leaks:
                    row = {"data": folder.name, "model": model, "seed": seed, "leak": leak, "clean": clean["absent"]}
                    found.append(row | {"retraining": seconds} | compare(rows, leak, clean, model, seed, given))
                    print(json.dumps(found[-1]), flush=True)
    table = pd.DataFrame(found)
    print(table.round(2).to_string(index=False))
    for name in ("after", "plain"):
        good = (table[[f"{name} absent", f"{name} reversed"]] >= 0.9).all(axis=1) & ~(table[f"{name} follows"] >= 0.1)
        print(f"{name}: {good.sum()} of {len(table)} retain 0.9 absent and reversed, and follow under 0.1")


if __name__ == "__main__":
    main()
