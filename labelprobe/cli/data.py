"""The `data` and `audit` commands: what a file holds, as rows and as tokens."""

from math import ceil
from typing import Annotated, Any

import typer
from rich.table import Table

import labelprobe as lp
from labelprobe.cli.options import DATA, MACHINE, STUDY, Data, Model, Options, option, taking
from labelprobe.cli.terminal import FAULT_FOUND, console, print_json, print_tokens, printable, table

BAR_WIDTH, LENGTH_BINS, MOST_CLASSES, MOST_TOKENS = 28, 8, 100, 80
AUDIT: Options = {
    "eval": option(str, "JSON Lines of the prompts at inference, with input_ids.", "Rows", metavar="FILE"),
    "answer_after": option(str, "The text before the answer, if the loss is on every token.", "Rows", metavar="TEXT"),
    "max_rows": option(int, "Audit a sample of this many rows.", "Rows", show_default="5000"),
    "json": STUDY["json"],
    **MACHINE,
}


@taking(DATA)
def data(
    source: Data = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    **options: Any,
) -> None:
    """Show what was read: splits, classes, lengths and duplicates."""
    task = lp.load_task(source, **options)
    if as_json:
        print_json({"classes": task.classes, "multi_label": task.multi_label, "splits": task.counts().to_dict()})
    else:
        show_task(task)


def show_task(task: "lp.Task") -> None:
    out = console()
    if task.has_choices:
        kind = f"multiple choice, up to {len(task.classes):,} options"
    else:
        kind = f"{len(task.classes):,} classes, {'multi-label' if task.multi_label else 'single-label'}"
    out.print(printable(f"{task.name}: {kind}, wording {task.language}"))
    if uses := _column_uses(task):
        out.print(table("Columns", ["use", "columns"], uses, ["use", "columns"]))
    out.print(_splits_table(task))
    out.print(_classes_table(task))
    if len(task.classes) > MOST_CLASSES:
        out.print(f"and {len(task.classes) - MOST_CLASSES:,} more classes, which --json lists")
    out.print(_lengths_table(task))


def _column_uses(task: "lp.Task") -> list[tuple[str, str]]:
    if not (reading := task.reading):
        return []
    fields = next(iter(task.splits.values())).fields
    uses = {
        "text": task.text_columns,
        "options": reading.choices_columns,
        "label": [str(reading.label_column)],
        "other": [name for name in fields if name not in (*task.text_columns, *reading.choices_columns)],
    }
    return [(use, ", ".join(names)) for use, names in uses.items() if names]


def _splits_table(task: "lp.Task") -> Table:
    import numpy as np

    from labelprobe.data.splits import repeats, whole_texts

    rows = []
    for name, split in task.splits.items():
        repeated = len(split) - len(np.unique(repeats(whole_texts(split))))
        lengths = np.percentile([len(text) for text in split.texts], [0, 50, 95, 100])
        rows.append([name, *(f"{number:,.0f}" for number in (len(split), repeated, *lengths))])
    header = ["split", "rows", "repeated", "shortest", "median", "95%", "longest"]
    return table("Splits, with text lengths in characters", header, rows, ["split"])


def _classes_table(task: "lp.Task") -> Table:
    counts = task.counts()
    totals = counts.sum(axis=1)
    rows = [
        [str(name), *(f"{count:,}" for count in counts.loc[name]), _bar(totals[name], totals.max())]
        for name in counts.index[:MOST_CLASSES]
    ]
    return table("Rows by class", ["class", *counts.columns, ""], rows, ["class", ""])


def _lengths_table(task: "lp.Task") -> Table:
    import numpy as np

    lengths = [len(text) for split in task.splits.values() for text in split.texts]
    edges = np.unique(np.geomspace(min(lengths), max(lengths) + 1, LENGTH_BINS + 1).round().astype(int))
    bins = np.histogram(lengths, edges)[0]
    rows = [
        [f"{low:,}-{high - 1:,}", f"{count:,}", _bar(count, bins.max())]
        for low, high, count in zip(edges, edges[1:], bins, strict=False)
    ]
    return table("Rows by text length", ["characters", "rows", ""], rows, [""])


def _bar(count: int, most: int) -> str:
    return "#" * ceil(BAR_WIDTH * count / most)


@taking(AUDIT)
def audit(
    file: Annotated[str, typer.Argument(help="JSON Lines with input_ids and labels.", metavar="FILE")],
    model: Model,
    **options: Any,
) -> None:
    """Check tokenized training rows for a leak or a wrong loss. Exits with 1 if it finds one."""
    as_json = options.pop("json", False)
    result = lp.audit(model, file, eval_batches=options.pop("eval", None), **options)
    print_json(result.to_dict()) if as_json else show_audit(result)
    if result.has_fault:
        raise typer.Exit(FAULT_FOUND)


def show_audit(result: "lp.Audit") -> None:
    out = console()
    out.print(result.headline, style="bold red" if result.has_fault else "bold")
    out.print(printable(result.details), soft_wrap=True)
    if (tokens := result.alignment) is not None:
        half = MOST_TOKENS // 2
        if len(tokens) > MOST_TOKENS:
            tokens = tokens.assign(token=tokens.token.mask(tokens.position == half, "…"))
            tokens = tokens.drop(tokens.index[half + 1 : -half])
        out.print()
        reads = [at for at, read in enumerate(tokens.read) if read]
        print_tokens(out, tokens.layout.iloc[0], tokens.token.tolist(), tokens.role.tolist(), reads)
        targets = " ".join(tokens.target[tokens.read].head(half))
        out.print(printable(f"»token« is a read position, trained to give: {targets}" if reads else "Nothing is read."))
