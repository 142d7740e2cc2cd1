"""The time that is not training: python benchmarks/waiting.py. Run it on a quiet machine.

Each command is timed from start to exit. The floor is a program that only opens the model's tokenizer.
"""

import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import typer

import labelprobe as lp
from labelprobe.spec import DEFAULT_MODEL

FLOOR = "-c", f"import transformers; transformers.AutoTokenizer.from_pretrained('{DEFAULT_MODEL}')"


def main(repeats: int = 5) -> None:
    with TemporaryDirectory() as out:
        demo = "-m", "labelprobe", "perturb", "--out", out
        whole = _seconds(demo)
        steps = lp.load_study(out).results.drop_duplicates("fit").train_seconds.sum()
        print(f"the demo: {whole:.0f} s, {whole / steps:.2f} times its training steps' {steps:.0f} s", flush=True)
        commands = {"the floor": FLOOR, "a dry run": (*demo, "--dry-run"), "nothing left to train": demo}
        times = [{name: _seconds(arguments) for name, arguments in commands.items()} for _ in range(repeats)]
    for name in commands:
        seconds, ratio = median(each[name] for each in times), median(each[name] / each["the floor"] for each in times)
        print(f"{name}: {seconds:.1f} s, {ratio:.2f} times the floor")


def _seconds(arguments: tuple[str, ...]) -> float:
    started = perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return perf_counter() - started


if __name__ == "__main__":
    typer.run(main)
