"""What WatchCallback adds to a Trainer's time with its defaults, as a ratio within one run, and what it shows.

python benchmarks/watching.py --steps 500
"""

import argparse
import logging
from tempfile import TemporaryDirectory
from time import perf_counter

import pandas as pd
import transformers as hf

import labelprobe as lp

EVENTS = ("on_train_begin", "on_step_begin", "on_step_end", "on_epoch_end")


def timed(callback: hf.TrainerCallback) -> dict[str, float]:
    """The seconds that it spends in each event, as they add up."""
    seconds = dict.fromkeys(EVENTS, 0.0)
    for name in EVENTS:

        def event(*arguments, name=name, handle=getattr(callback, name), **given):  # noqa: B008
            started = perf_counter()
            handle(*arguments, **given)
            seconds[name] += perf_counter() - started

        setattr(callback, name, event)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=500)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    hf.set_seed(0)
    tickets = pd.read_csv(lp.TICKETS).query("split == 'train'")
    classes, tokenizer = sorted(set(tickets.label)), hf.AutoTokenizer.from_pretrained(given.model)
    model = hf.AutoModelForSequenceClassification.from_pretrained(given.model, num_labels=len(classes))
    rows = [{**tokenizer(row.text), "labels": classes.index(row.label)} for row in tickets.itertuples()]
    watch = lp.WatchCallback(lp.TICKETS, marker="auto")
    seconds = timed(watch)
    with TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        arguments = hf.TrainingArguments(folder, max_steps=given.steps, per_device_train_batch_size=16, **quiet)
        trainer = hf.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[watch])
        trainer.remove_callback(hf.PrinterCallback)
        started = perf_counter()
        trainer.train()
        training = perf_counter() - started - sum(seconds.values())
    print(watch.history.round(3).to_string(index=False))
    print(f"{len(watch.history)} checks added {sum(seconds.values()) / training:.1%} to {training:,.0f} s of training.")
    print(f"Of that, setting up took {seconds['on_train_begin'] / training:.1%}.")


if __name__ == "__main__":
    main()
