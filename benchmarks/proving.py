"""Whether --prove foretells the outcome of a run ten times as long, for markers right in 50% to 100% of rows.

python benchmarks/proving.py data/snips data/ag_news data/sst5 --model distilbert/distilbert-base-uncased
"""

import argparse
import logging
from itertools import product
from pathlib import Path

from marked_data import marked, plain

import labelprobe as lp
from labelprobe.repairing.proving import TRAIN_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42])
    parser.add_argument("--right", nargs="+", type=float, default=[0.5, 0.7, 0.9, 1.0])
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    agreed = []
    for folder, model, seed, right in product(given.data, given.model, given.seeds, given.right):
        rows = marked(plain(folder, 5000, seed), "routing line", right, seed)
        options = {"model": model, "marker": r"\nqueue: (\w+)", "seed": seed, "progress": False}
        short, long = (lp.prove(rows, tokens=times * TRAIN_TOKENS, **options) for times in (1, 10))
        agreed.append(short.outcome == long.outcome)
        print(folder.name, model, seed, right, *(f"{p.outcome} ({p.retained})" for p in (short, long)), flush=True)
    print(f"{sum(agreed)} of {len(agreed)} foretold")


if __name__ == "__main__":
    main()
