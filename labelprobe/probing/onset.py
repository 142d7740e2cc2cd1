"""When in training the shortcut sets in. Every step is seeded, so a run's first steps can be taken again."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from labelprobe.data.task import Split
from labelprobe.encoding.marking import run_marking
from labelprobe.notices import Notice, log
from labelprobe.plots.mechanism import plot_onset
from labelprobe.probing.probe import MOST, Probe, Unavailable, means
from labelprobe.store.run import Run

if TYPE_CHECKING:
    from labelprobe.models.classifier import Classifier
    from labelprobe.probing.bench import Bench
    from labelprobe.probing.contrast import Contrast


def _sampled_steps(last: int) -> list[int]:
    """0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, up to `last`."""
    spaced = {factor * 2**power for power in range(last.bit_length()) for factor in (1, 3)}
    return sorted({0, last} | {step for step in spaced if step < last})


def _measure(bench: Bench, texts: int) -> pd.DataFrame:
    """Take the run's first steps again, measuring on the way, and then measure its stored checkpoints."""
    from labelprobe.models.classifier import Classifier, backbone_for, longest_in, open_model
    from labelprobe.models.devices import choose_device
    from labelprobe.models.training import Fit
    from labelprobe.probing.contrast import Contrast

    run, options, fitting = bench.run, bench.options, bench.run.record.fitting
    if fitting is None:
        raise Unavailable("no-steps-to-replay")
    if not fitting.steps:
        raise Unavailable("not-trained")
    pretrained, device = open_model(run, options.model, options.trust_remote_code), choose_device(options.device)
    if device.type != fitting.device:
        log.warning(Notice("replay-on-other-device", run=run.key, device=fitting.device))
    elif device.type == "cuda":
        log.warning(Notice("replay-on-gpu"))
    backbone = backbone_for(run, pretrained, options.device, fitting.dtype, borrows=True)
    steps, prompt = min(options.onset_steps, fitting.steps), run.record.prompt
    with Classifier(backbone, run.spec, prompt, longest_in(run.task, prompt, pretrained)) as classifier:
        classifier.marking = run_marking(run.record.marking, run.task)
        fit, contrast, tables = Fit(classifier, run.task), Contrast.of(classifier, bench.split, texts), []
        with fit.training():
            for step in _sampled_steps(steps):
                while fit.state.tally.step < step:
                    fit.step()
                tables.append(_measure_step(classifier, bench.split, contrast, step))
        for step, name in {fitting.best_step: "best", fitting.steps: "last"}.items():
            if step > steps:
                classifier.load_files(run.checkpoint_files(name))
                tables.append(_measure_step(classifier, bench.split, contrast, step))
    return pd.concat(tables)


def _measure_step(classifier: Classifier, split: Split, contrast: Contrast, step: int) -> pd.DataFrame:
    import torch

    from labelprobe.probing.contrast import as_scored, shown_role
    from labelprobe.probing.measuring import attention_shares

    part = split.take(contrast.rows)
    right = (as_scored(classifier, classifier.encode(part.examples)) == part.targets).all(axis=1)
    tables = [contrast.table(right, measure="accuracy", step=step)]
    if classifier.marking or classifier.spec.layout.shows_label:
        role, shares = shown_role(classifier), attention_shares(classifier, contrast.true)
        attention = [sum(heads.mean() for part, heads in text.items() if part[0] == role) for text in shares]
        tables.append(contrast.table(attention, measure="label attention", step=step))
        with torch.no_grad(), classifier.evaluating(), classifier.packed():
            for batch in contrast.batches():
                true, swapped = (batch.scores(classifier, inputs) for inputs in (batch.true, batch.swapped))
                tables.append(batch.table(batch.swap_follow(true, swapped), measure="swap_follow", step=step))
    return pd.concat(tables)


def _describe(run: Run, table: pd.DataFrame) -> str:
    follows = table[table.measure == "swap_follow"].set_index("step").value.sort_index()
    if follows.empty or follows.iloc[-1] < MOST:
        return ""
    held = (follows >= MOST)[::-1].cummin()[::-1]
    step = held.idxmax()
    if step == 0:
        return f"The pretrained model follows a swap on {follows.iloc[0]:.0%} of texts before any step."
    return (
        f"Most texts follow a swap from step {step} on; at step {follows.index[follows.index < step][-1]} they did not."
    )


PROBE = Probe(
    "onset",
    "Onset",
    "The run's first steps, taken again, and its stored checkpoints. Where swap follow rises and accuracy without the "
    "label does not, the model is learning to follow the label and not the text. Bands are 95% intervals over texts.",
    measure=_measure,
    summarize=means("measure", "step"),
    draw=plot_onset,
    describe=_describe,
    needs_training=True,
    settings=lambda options: {"steps": options.onset_steps},
)
