"""A whole `perturb` study beside ten baseline runs: python benchmarks/study.py DATA.

The baseline is timed for a few steps of each layout, before and after the study, and scaled to whole runs.
"""

import logging
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter

import transformers
import typer
from contenders import count_tokens, examples, fastest_precision, trainer_evaluation_seconds, trainer_seconds

import labelprobe as lp
from labelprobe.experiments.plan import Planned, plan_runs
from labelprobe.models.devices import choose_device
from labelprobe.models.precision import native_dtype
from perturbations import CASES, baseline

EPOCHS, EVAL_ROWS = 3, 200


def main(
    data: str,
    model: str = "distilbert/distilgpt2",
    train_per_class: int | None = None,
    steps: int = 2,
    device: str = "auto",
    dtype: str = "auto",
) -> None:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    device, task = choose_device(device).type, lp.load_task(data)
    settings = {"model": model, "epochs": EPOCHS, "eval_rows": EVAL_ROWS, "train_per_class": train_per_class}
    settings["dtype"] = native_dtype(device, {model: False}) if dtype == "auto" else dtype
    planned = plan_runs(task, [lp.RunSpec(layout=layout, **settings) for layout in (baseline("voc"), *CASES)])

    precision = fastest_precision(planned[0], steps, device)
    print(f"labelprobe in {settings['dtype']}, the baseline in {precision}")
    before = _ten_baseline_runs(planned, steps, device, precision)
    with TemporaryDirectory() as folder:
        started = perf_counter()
        study = lp.perturb(task, **settings, out=folder, device=device, progress=False)
        seconds = perf_counter() - started
        training = study.results.drop_duplicates("fit").train_seconds.sum()
    after = _ten_baseline_runs(planned, steps, device, precision)
    print(f"{planned[0].plan.data.rows['train']:,} training rows, {len(study.runs)} runs, {len(study.failures)} failed")
    print(f"perturb: {seconds:.0f} s, of which {training:.0f} s are training steps")
    print(
        f"ten baseline runs: {before:.0f} s before, {after:.0f} s after; ratio {fmean([before, after]) / seconds:.1f}"
    )


def _ten_baseline_runs(planned: list[Planned], steps: int, device: str, precision: str) -> float:
    """Each trains, validates twice an epoch and is tested once. It has no probes and no report."""
    seconds, sample = 0.0, examples(planned[0], steps)
    scoring = min(trainer_evaluation_seconds(planned[0], sample, device, precision) for _ in range(2)) / len(sample)
    for item in planned:
        rows, whole = examples(item, steps), examples(item, item.plan.spec.steps(item.plan.data.rows["train"]))
        # The better of two, since the first also compiles kernels.
        taken = min(trainer_seconds(item, rows, device, precision) for _ in range(2))
        seconds += taken * count_tokens(whole) / count_tokens(rows)
        seconds += scoring * EVAL_ROWS * (2 * EPOCHS + 1)
    return seconds


if __name__ == "__main__":
    typer.run(main)
