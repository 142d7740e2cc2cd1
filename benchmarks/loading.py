"""Time and memory of load_task as files grow, on Linux: python benchmarks/loading.py."""

import logging
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import pandas as pd

from labelprobe.data.loading import BUILT_IN, load_task

SIZES = (125_000, 250_000, 500_000, 1_000_000)
WRITERS = {
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "parquet": lambda rows, path: rows.to_parquet(path),
}


def load(path: Path) -> tuple[float, float]:
    """Seconds, and the MiB by which the process's peak grew."""
    logging.disable()
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, perf_counter()
    load_task(path)
    return perf_counter() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10


def main() -> None:
    texts = pd.read_csv(BUILT_IN).text.tolist()
    print("| format | rows | seconds | MiB | time a row | memory a row |\n|---|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for suffix, write in WRITERS.items():
            first = None
            for size in SIZES:
                rows = [(f"{texts[at % len(texts)]} Note {at}.", f"class {at % 1000}") for at in range(size)]
                write(pd.DataFrame(rows, columns=["text", "label"]), path := Path(folder, f"data.{suffix}"))
                with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
                    seconds, memory = pool.submit(load, path).result()
                first = first or (seconds / size, memory / size)
                ratios = f"{seconds / size / first[0]:.2f} | {memory / size / first[1]:.2f}"
                print(f"| {suffix} | {size:,} | {seconds:.1f} | {memory:.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
