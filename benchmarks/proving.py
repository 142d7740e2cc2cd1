"""Whether --prove foretells the outcome of a run ten times as long, for markers right in 50% to 100% of rows.

python benchmarks/proving.py data/snips data/ag_news data/sst5 --model distilbert/distilbert-base-uncased
"""

import argparse
import json
import logging
from itertools import product
from pathlib import Path

import pandas as pd
from marked_data import DISGUISES, PATTERNS, marked, plain

import labelprobe as lp
from labelprobe.repairing.proving import TRAIN_TOKENS, prove
from labelprobe.running.markers import MarkerOptions
from perturbations import baseline


def compare(folder: Path, model: str, seed: int, disguise: str, rights: list[float]):
    """The mended rows are the same however often the marker was right, so each length trains on them once."""
    mended = {}
    for right in rights:
        task = lp.load_task(marked(plain(folder, 5000, seed), disguise, right, seed), raw=True)
        marking = MarkerOptions(PATTERNS[disguise]).marking(task, baseline("lab"))
        row = {"data": folder.name, "model": model, "seed": seed, "disguise": disguise, "right": right}
        for name, times in (("short", 1), ("long", 10)):
            spec, tokens = lp.RunSpec(model=model, seed=seed), times * TRAIN_TOKENS
            proof = prove(task, marking, spec, tokens=tokens, mended=mended.get(name), head_start=name == "short")
            mended[name] = proof.mended
            scores = {"absent": proof.as_is["absent"], "mended": proof.mended["absent"], "retained": proof.retained}
            row |= {name: proof.outcome} | {f"{name} {key}": value for key, value in scores.items()}
            row |= {f"{name} follows": proof.as_is.swap_follow.value, f"{name} leaning": proof.as_is.leaning}
        print(json.dumps(row), flush=True)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42])
    parser.add_argument("--disguise", nargs="+", choices=DISGUISES, default=["routing line"])
    parser.add_argument("--right", nargs="+", type=float, default=[0.5, 0.7, 0.9, 1.0])
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    studies = product(given.data, given.model, given.seeds, given.disguise)
    table = pd.DataFrame([row for study in studies for row in compare(*study, given.right)])
    print(table.round(2).to_string(index=False))
    print(f"{(table.short == table.long).sum()} of {len(table)} foretold")


if __name__ == "__main__":
    main()
