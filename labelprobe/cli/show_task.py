"""What `labelprobe data` prints."""

from math import ceil

import numpy as np

from labelprobe.cli.messages import printable
from labelprobe.cli.terminal import console, table
from labelprobe.data.splits import repeats, whole_texts
from labelprobe.data.task import Task

BAR_WIDTH, LENGTH_BINS, MOST_CLASSES = 28, 8, 100


def show_task(task: Task) -> None:
    out = console()
    kind = "multi-label" if task.multi_label else "single-label"
    what = (
        f"multiple choice, up to {len(task.classes):,} options"
        if task.has_choices
        else f"{len(task.classes):,} classes, {kind}"
    )
    out.print(printable(f"{task.name}: {what}, wording {task.language}"))
    if reading := task.reading:
        others = [
            name
            for name in next(iter(task.splits.values())).fields
            if name not in (*task.text_columns, *reading.choices_columns)
        ]
        uses = {
            "text": task.text_columns,
            "options": reading.choices_columns,
            "label": [str(reading.label_column)],
            "other": others,
        }
        out.print(
            table(
                "Columns",
                ["use", "columns"],
                [(use, ", ".join(names)) for use, names in uses.items() if names],
                ["use", "columns"],
            )
        )
    lengths = {name: np.fromiter(map(len, split.texts), dtype=int) for name, split in task.splits.items()}
    header = ["split", "rows", "repeated", "shortest", "median", "95%", "longest"]
    rows = [
        [
            name,
            f"{len(split):,}",
            f"{len(split) - len(np.unique(repeats(whole_texts(split)))):,}",
            *(f"{length:,.0f}" for length in np.percentile(lengths[name], [0, 50, 95, 100])),
        ]
        for name, split in task.splits.items()
    ]
    out.print(table("Splits, with text lengths in characters", header, rows, ["split"]))

    counts = task.counts()
    totals = counts.sum(axis=1)
    rows = [
        [str(name), *(f"{count:,}" for count in counts.loc[name]), _bar(totals[name], totals.max())]
        for name in counts.index[:MOST_CLASSES]
    ]
    out.print(table("Rows by class", ["class", *counts.columns, ""], rows, ["class", ""]))
    if len(counts) > MOST_CLASSES:
        out.print(f"and {len(counts) - MOST_CLASSES:,} more classes, which --json lists")

    every = np.concatenate(list(lengths.values()))
    edges = np.unique(np.geomspace(every.min(), every.max() + 1, LENGTH_BINS + 1).round().astype(int))
    bins = np.histogram(every, edges)[0]
    rows = [
        [f"{low:,}-{high - 1:,}", f"{count:,}", _bar(count, bins.max())]
        for low, high, count in zip(edges, edges[1:], bins, strict=False)
    ]
    out.print(table("Rows by text length", ["characters", "rows", ""], rows, [""]))


def _bar(count: int, most: int) -> str:
    return "#" * ceil(BAR_WIDTH * count / most)
