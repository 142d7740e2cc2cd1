"""Peak memory of each command over the size of the weights: python benchmarks/memory.py --size 0.3B.

The models have random weights in bfloat16, and `examine` gets a LoRA adapter on every linear map. Each command runs on
the CPU in a process of its own, on as few rows as show its peak: training takes one batch, and the measurements a few
texts. The peak is the process's resident memory, in which the mapped file of the weights counts. Once weights are
quantized the system may drop that file's pages, so on Linux the peak without any file's pages is sampled too.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from time import sleep
from typing import Annotated

import pandas as pd
import psutil
import typer

from labelprobe.data.loading import BUILT_IN

GIB = 2**30
CLASSES = ["cooking", "money"]
TEMPLATES = "--template", "{text} It is {label}. Answer: {label}", "--eval-template", "{text} Answer: {slot}"


def main(
    size: Annotated[list[str], typer.Option()] = ["0.3B", "3B"],  # noqa: B006
    command: Annotated[list[str], typer.Option()] = ["perturb", "examine"],  # noqa: B006
    batch_size: int = 16,
    quantize: bool = False,
    probes: str = "none",
) -> None:
    print("| model | weights, GiB | command | peak, GiB | over 1.5 x weights + 1 GiB | without files | seconds |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in size:
        with TemporaryDirectory() as folder:
            model, data = Path(folder, "model"), Path(folder, "rows.csv")
            shape = [sys.executable, Path(__file__).with_name("qwen_shape.py"), model, "--size", name]
            subprocess.run([*shape, "--adapter", adapter := Path(folder, "adapter")], check=True)
            _rows(batch_size).to_csv(data, index=False)
            weights = sum(file.stat().st_size for file in model.glob("*.safetensors")) / GIB
            options = {
                "perturb": ["--epochs", 1, "--batch-size", batch_size, "--dtype", "bfloat16", "--cases", 1],
                "examine": [*TEMPLATES, "--adapter", adapter, "--head", "voc", "--probes", probes, "--texts", 2],
            }
            for job in command:
                given = [job, data, "--model", model, "--device", "cpu", "--probe-rows", 2, *options[job]]
                given += ["--quantize", "4bit"] if quantize else []
                peak, private, seconds = _peaks_and_seconds([*given, "--out", Path(folder, job)])
                figures = f"{peak:.2f} | {peak / (1.5 * weights + 1):.2f} | {private:.2f} | {seconds:.0f}"
                print(f"| {name} | {weights:.2f} | `{job}` | {figures} |", flush=True)


def _rows(batch_size: int) -> pd.DataFrame:
    rows = pd.read_csv(BUILT_IN).query("label in @CLASSES")
    counts = {"train": batch_size // len(CLASSES), "validation": 1, "test": 1}
    return pd.concat(rows[rows.split == split].groupby("label").head(count) for split, count in counts.items())


def _peaks_and_seconds(arguments: list[object]) -> tuple[float, float, float]:
    """In GiB, and in processor time."""
    command, private = [sys.executable, "-m", "labelprobe", *map(str, arguments)], 0
    with TemporaryFile("w+") as messages:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=messages)
        while process.status() != psutil.STATUS_ZOMBIE:
            held = process.memory_info()
            private = max(private, held.rss - getattr(held, "shared", 0))
            sleep(0.02)
        _, status, used = os.wait4(process.pid, 0)
        if status:
            messages.seek(0)
            sys.exit(messages.read())
    peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 2**10)
    return peak / GIB, private / GIB, used.ru_utime + used.ru_stime


if __name__ == "__main__":
    typer.run(main)
