"""The audit against the verdict, on rows without our roles: python benchmarks/auditing.py DATA [DATA ...]."""

import logging
from collections import Counter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Annotated

import typer

import labelprobe as lp
from labelprobe.auditing.examples import read_rows
from labelprobe.models.foreign import load_foreign

MODELS = ["distilbert/distilgpt2", "distilbert/distilbert-base-uncased"]
CHINESE_ENCODER = "google-bert/bert-base-chinese"


def main(data: list[str], model: Annotated[list[str], typer.Option()] = MODELS, per_class: int = 100) -> None:
    logging.disable(logging.WARNING)
    print("| data | model | rows | leaks found | others safe | median seconds | most |\n|---|---|---|---|---|---|---|")
    for source in data:
        task = lp.load_task(source)
        for name in model:
            name = CHINESE_ENCODER if task.language == "zh" and name == MODELS[1] else name
            results = [result for head in ("voc", "lab") for result in _audits(task, name, head, per_class)]
            tally = Counter((leaks, audit.verdict) for leaks, audit, _ in results)
            leaking, seconds = sum(leaks for leaks, *_ in results), [seconds for *_, seconds in results]
            print(
                f"| {task.name} | {name.rpartition('/')[2]} | {results[0][1].rows:,} "
                f"| {tally[True, 'leak']} of {leaking} | {tally[False, 'safe']} of {len(results) - leaking} "
                f"| {median(seconds):.1f} | {max(seconds):.1f} |",
                flush=True,
            )


def _audits(task: lp.Task, name: str, head: str, per_class: int) -> list[tuple[bool, lp.Audit, float]]:
    model, tokenizer = load_foreign(name, None, "auto", False, len(task.classes) if head == "lab" else None)
    results = []
    with TemporaryDirectory() as folder:
        preview = lp.perturb(task, model=name, head=head, train_per_class=per_class, eval_rows=20, export=folder)
        for layout, verdict in zip(preview.verdicts.layout, preview.verdicts.verdict, strict=True):
            (path,) = Path(folder).glob(f"*/*/{layout}/train.jsonl")
            rows = [{key: row[key] for key in ("input_ids", "labels")} for row in read_rows(path)]
            started = perf_counter()
            audit = lp.audit(model, rows, tokenizer=tokenizer)
            results.append((verdict == "leak", audit, perf_counter() - started))
    return results


if __name__ == "__main__":
    typer.run(main)
