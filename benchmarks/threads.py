"""Training on threads that sleep while they wait, beside ones that spin and a lone one: python benchmarks/threads.py.

Each is timed on a quiet machine, and then with a busy program for each core. Repeats are interleaved.
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from statistics import median
from tempfile import TemporaryDirectory

import typer

import labelprobe as lp

# The commands let threads sleep unless the environment says otherwise. This count is GNU OpenMP's own default.
WAYS = {"sleeping": {}, "spinning": {"GOMP_SPINCOUNT": "300000"}, "one thread": {"OMP_NUM_THREADS": "1"}}
SHORT = "--strategies", "voc-dir-excl", "--epochs", "1", "--train-per-class", "24", "--eval-rows", "5"


def main(repeats: int = 3) -> None:
    print("| busy programs | threads | time over that of sleeping ones | range |\n|---|---|---|---|", flush=True)
    for busy in (0, os.cpu_count() or 1):
        with ExitStack() as programs:
            for _ in range(busy):
                programs.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            times = [{way: _training_seconds(settings) for way, settings in WAYS.items()} for _ in range(repeats)]
        for way in list(WAYS)[1:]:
            ratios = [each[way] / each["sleeping"] for each in times]
            print(f"| {busy} | {way} | {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |", flush=True)


def _training_seconds(settings: dict[str, str]) -> float:
    with TemporaryDirectory() as out:
        command = [sys.executable, "-m", "labelprobe", "perturb", *SHORT, "--out", out]
        subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)
        return lp.load_study(out).results.train_seconds.iloc[0]


if __name__ == "__main__":
    typer.run(main)
