"""Whether --prove foretells the outcome of a run ten times as long, for markers right in 50% to 100% of rows.

python benchmarks/proving.py data/snips data/ag_news data/sst5 --model distilbert/distilbert-base-uncased
"""

import argparse
import json
import logging
from itertools import product
from pathlib import Path

import pandas as pd
from marked_data import marked, plain

import labelprobe as lp
from labelprobe.repairing.proving import TRAIN_TOKENS, prove
from labelprobe.running.markers import MarkerOptions
from perturbations import baseline


def compare(folder: Path, model: str, seed: int, rights: list[float]):
    """The mended rows are the same however often the marker was right, so each length trains on them once."""
    mended = {}
    for right in rights:
        task = lp.load_task(marked(plain(folder, 5000, seed), "routing line", right, seed), raw=True)
        marking = MarkerOptions(r"\nqueue: (\w+)").marking(task, baseline("lab"))
        row = {"data": folder.name, "model": model, "seed": seed, "right": right}
        for name, times in (("short", 1), ("long", 10)):
            spec = lp.RunSpec(model=model, seed=seed)
            proof = prove(task, marking, spec, tokens=times * TRAIN_TOKENS, mended=mended.get(name))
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
    parser.add_argument("--right", nargs="+", type=float, default=[0.5, 0.7, 0.9, 1.0])
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    studies = product(given.data, given.model, given.seeds)
    table = pd.DataFrame([row for study in studies for row in compare(*study, given.right)])
    print(table.round(2).to_string(index=False))
    print(f"{(table.short == table.long).sum()} of {len(table)} foretold")


if __name__ == "__main__":
    main()
