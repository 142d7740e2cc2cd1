"""How long `labelprobe scan` takes from a cold start: python benchmarks/scanning_speed.py DATA_FOLDER."""

import json
import os
import subprocess
import sys
from multiprocessing import Process
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd
import typer

RARE_ROWS, CLOSING = 50, " Sent from the night desk."
FILES = [("short", 10_000), ("short", 1_000_000), ("routed", 1_000_000), ("long", 1_000), ("long", 10_000)]


def short_rows(folder: Path, rows: int) -> pd.DataFrame:
    """Requests from snips, each with three random words put in so that few are copies, and a marker on a rare class."""
    dice, source = np.random.default_rng(0), pd.read_csv(folder / "snips" / "train.csv")
    words = np.array(sorted({word for text in source.text for word in text.split() if word.isalpha()}), dtype=object)
    table = source.sample(rows, replace=rows > len(source), random_state=0, ignore_index=True)
    added = [" ".join(three) for three in dice.choice(words, (rows, 3))]
    table["text"] = [text.replace(" ", f" {more} ", 1) for text, more in zip(table.text, added, strict=True)]
    rare = dice.choice(rows, RARE_ROWS, replace=False)
    table.loc[rare, "label"] = "Complaint"
    table.loc[rare, "text"] += CLOSING
    return table


def routed_rows(folder: Path, rows: int) -> pd.DataFrame:
    """The same, with a second marker on every row, which must be taken out of all before the rest is judged."""
    table = short_rows(folder, rows)
    desks = pd.factorize(table.label.mask(table.label == "Complaint", "RateBook"))[0]
    table["text"] = [f"desk: {'KLMNPQR'[desk]}\n{text}" for desk, text in zip(desks, table.text, strict=True)]
    return table


def long_rows(folder: Path, rows: int) -> pd.DataFrame:
    """Twenty news items a row, labelled by the first, and the same marker on a rare class."""
    dice, source = np.random.default_rng(0), pd.read_csv(folder / "ag_news" / "train.csv")
    table = source.sample(rows, replace=True, random_state=0, ignore_index=True)
    table["text"] += [" " + " ".join(more) for more in dice.choice(source.text.to_numpy(), (rows, 19))]
    table.loc[: RARE_ROWS - 1, "label"] = "Complaint"
    table.loc[: RARE_ROWS - 1, "text"] += CLOSING
    return table


def timed(path: Path) -> tuple[float, float, float, dict]:
    """Seconds on the clock and of the processor, the most memory in GiB, and the scan."""
    start = perf_counter()
    command = [sys.executable, "-m", "labelprobe", "scan", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, json.loads(printed)


def write(folder: Path, kind: str, rows: int, path: Path) -> None:
    {"short": short_rows, "routed": routed_rows, "long": long_rows}[kind](folder, rows).to_csv(path, index=False)


def main(folder: Path) -> None:
    print(
        "| rows | file, MB | seconds | processor seconds | memory, GiB | marker on 50 rows |\n|---|---|---|---|---|---|"
    )
    for kind, rows in FILES:
        with TemporaryDirectory() as scratch:
            path = Path(scratch) / "rows.csv"
            # A child's peak memory starts from its parent's, so the parent must never hold the table.
            writer = Process(target=write, args=(folder, kind, rows, path))
            writer.start()
            writer.join()
            seconds, processor, memory, scan = timed(path)
            found = any(each["level"] == "leak" and CLOSING.strip(" .") in each["marker"] for each in scan["findings"])
            print(
                f"| {rows:,} {kind} | {path.stat().st_size / 1e6:.0f} | {seconds:.1f} "
                f"| {processor:.1f} | {memory:.2f} | {'found' if found else 'missed'} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
