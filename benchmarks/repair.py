"""How near a repaired model comes to one retrained on clean data, and at what share of the cost.

python benchmarks/repair.py data/snips data/ag_news data/sst5 --model distilbert/distilgpt2 --seeds 42 43 44
"""

import argparse
import json
import logging
from dataclasses import replace
from importlib import import_module
from itertools import product
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
from marked_data import plain
from patients import LEAKS, leaking, trained

import labelprobe as lp
from labelprobe.models.methods.lora import Lora
from labelprobe.repairing.choosing import TRAIN_ROWS, cure
from labelprobe.repairing.patient import Patient
from labelprobe.training.batches import Ready
from labelprobe.training.loop import Fit


def continued(patient: Patient, examples: int) -> Patient:
    """The control: more training with the model's own settings, on rows that just lack the marker."""
    further, split = patient.copy(Lora), patient.rows("train", examples)
    classifier, split = further.classifier, split.take(np.random.RandomState(0).permutation(len(split)))
    batches = Ready(classifier.encode(split.examples), split.targets, classifier.spec.batch_size)
    Fit(classifier, patient.task, batches=batches).train()
    return further


def compare(patient: Patient, clean: lp.Conditions, retraining: float, given: argparse.Namespace) -> dict:
    """The repair is not shown the retrained model, which a user would not have."""
    marks = {}
    result, _ = cure(patient, None, given.train_rows, given.test_rows, lambda at: marks.setdefault(at, process_time()))
    cost = (marks["scoring"] - marks["checking the model"]) / retraining
    control = continued(patient, round(cost * given.rows * given.epochs)).conditions("test", given.test_rows)
    row = {"method": result.method, "tried": len(result.tried), "outcome": result.outcome, "cost": cost}
    lead = clean["absent"] - clean.chance
    for name, own in {"before": result.before, "after": result.after, "plain": control}.items():
        row |= {f"{name} {condition}": (own[condition] - clean.chance) / lead for condition in ("absent", "reversed")}
        row[f"{name} follows"] = own.swap_follow.value if own.swap_follow else None
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42])
    parser.add_argument("--leaks", nargs="+", choices=list(LEAKS), help="else a Case and a disguise, by the seed")
    parser.add_argument("--rows", type=int, default=5000, help="of the clean retraining")
    parser.add_argument("--epochs", type=int, default=3, help="of the clean retraining")
    parser.add_argument("--leaking-rows", type=int, default=2000, help="of the one epoch that teaches the shortcut")
    parser.add_argument("--train-rows", type=int, default=TRAIN_ROWS, help="of the cures")
    parser.add_argument("--test-rows", type=int, default=2000)
    parser.add_argument("--no-reset", action="store_true", help="as for a full fine-tune without --base")
    parser.add_argument("--keep", type=Path, default=Path("out/patients"), help="a folder for the leaking models")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in ("feature_extraction.text", "linear_model", "pipeline"):  # Or the first repair's cost would hold this.
        import_module(f"sklearn.{name}")
    found = []
    for seed, folder, model in product(given.seeds, given.data, given.model):
        rows = plain(folder, given.rows, seed, given.test_rows)
        retrained, seconds = trained(rows, model, seed, given.epochs, None)  # Timed right beside its repairs.
        clean = retrained.conditions("test", given.test_rows)
        for leak in given.leaks or list(LEAKS)[2 * (seed % 2) :][:2]:
            patient = leaking(rows, leak, model, seed, given.leaking_rows, given.keep)
            patient = replace(patient, pretrained=None) if given.no_reset else patient
            row = {"data": folder.name, "model": model, "seed": seed, "leak": leak, "clean": clean["absent"]}
            found.append(row | {"retraining": seconds} | compare(patient, clean, seconds, given))
            print(json.dumps(found[-1]), flush=True)
    table = pd.DataFrame(found)
    print(table.round(2).to_string(index=False))
    for name in ("after", "plain"):
        good = (table[[f"{name} absent", f"{name} reversed"]] >= 0.9).all(axis=1) & ~(table[f"{name} follows"] >= 0.1)
        print(f"{name}: {good.sum()} of {len(table)} retain 0.9 absent and reversed, and follow under 0.1")
        print(f"{name}: {(good & (table.cost <= 0.1)).sum()} of those cost a tenth of retraining or less")


if __name__ == "__main__":
    main()
