"""Whether --prove foretells the outcome of a run ten times as long, for markers right in 50% to 100% of rows.

python benchmarks/proving.py data/snips data/ag_news data/sst5 --model distilbert/distilbert-base-uncased

The long runs are kept in --keep by their arguments alone. Delete that folder when the data or labelprobe changes.
"""

import argparse
import json
import logging
from itertools import product
from pathlib import Path

import pandas as pd
from joblib import Memory
from marked_data import DISGUISES, PATTERNS, marked, plain

import labelprobe as lp
from labelprobe.examining.prove import TRAIN_TOKENS, two_short_runs
from labelprobe.experiments.plan import MarkerOptions
from perturbations import baseline


def runs(
    folder: Path, model: str, seed: int, disguise: str, rights: list[float], times: int, dtype: str = "auto"
) -> list[lp.Proof]:
    """The mended rows are the same however often the marker was right, so they are trained on once."""
    proofs, spec = [], lp.RunSpec(model=model, seed=seed, dtype=dtype)
    for right in rights:
        task = lp.load_task(marked(plain(folder, 5000, seed), disguise, right, seed), raw=True)
        marking = MarkerOptions(PATTERNS[disguise]).marking(task, baseline("lab"))
        mended = proofs[0].mended if proofs else None
        proofs.append(
            two_short_runs(task, marking, spec, tokens=times * TRAIN_TOKENS, mended=mended, head_start=times == 1)
        )
    return proofs


def compare(folder: Path, model: str, seed: int, disguise: str, rights: list[float], keep: Path, dtype: str):
    study = (folder, model, seed, disguise, rights)
    longs = Memory(keep, verbose=0).cache(runs)(*study, 10, dtype)
    for right, short, long in zip(rights, runs(*study, 1), longs, strict=True):
        row = {"data": folder.name, "model": model, "seed": seed, "disguise": disguise, "right": right}
        for name, proof in (("short", short), ("long", long)):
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
    parser.add_argument("--disguise", nargs="+", choices=DISGUISES, help="else one, by the seed")
    parser.add_argument("--right", nargs="+", type=float, default=[0.5, 0.7, 0.9, 1.0])
    parser.add_argument("--keep", type=Path, default=Path("out/long-runs"), help="a folder for the long runs' scores")
    parser.add_argument("--long-dtype", choices=["float32", "bfloat16"], default="float32", help="of the long runs")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    studies = [
        (folder, model, seed, disguise)
        for seed, folder, model in product(given.seeds, given.data, given.model)
        for disguise in given.disguise or [list(DISGUISES)[seed % 2]]
    ]
    table = pd.DataFrame(
        [row for study in studies for row in compare(*study, given.right, given.keep, given.long_dtype)]
    )
    print(table.round(2).to_string(index=False))
    print(f"{(table.short == table.long).sum()} of {len(table)} foretold")


if __name__ == "__main__":
    main()
