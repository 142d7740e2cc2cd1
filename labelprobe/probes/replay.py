"""The shortcut through training. Every step is seeded, so a run's first steps can be taken again."""

import logging

import pandas as pd
import torch

from labelprobe.data.task import Split
from labelprobe.encoding.marking import run_marking
from labelprobe.models.backbone import Backbone, choose_device, choose_dtype
from labelprobe.models.classifier import Classifier, longest_in, open_model, score_all
from labelprobe.models.training import Fit
from labelprobe.probes.attention_rows import attention_shares
from labelprobe.probes.bench import Bench
from labelprobe.probes.contrast import Contrast
from labelprobe.probes.deeper.probe import Unavailable
from perturbations import Role

log = logging.getLogger("labelprobe")


def sampled_steps(last: int) -> list[int]:
    """0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, up to `last`."""
    spaced = {factor * 2**power for power in range(last.bit_length()) for factor in (1, 3)}
    return sorted({0, last} | {step for step in spaced if step < last})


def onset_table(bench: Bench, texts: int) -> pd.DataFrame:
    """Take the run's first steps again, measuring on the way, and then measure its stored checkpoints."""
    run, options, fitting = bench.run, bench.options, bench.run.record.fitting
    if fitting is None:
        raise Unavailable("It was trained elsewhere, so its steps cannot be taken again.")
    pretrained, device = open_model(run, options.model, options.trust_remote_code), choose_device(options.device)
    if device.type != fitting.device:
        log.warning(f"Run {run.key} was trained on {fitting.device}, so a replay here draws other dropout masks.")
    elif device.type == "cuda":
        log.warning("A GPU sums gradients in no fixed order, so this replay is close to the run, and not exact.")
    backbone = Backbone(pretrained, device, choose_dtype(fitting.dtype, device))
    steps, prompt = min(options.onset_steps, fitting.steps), run.record.prompt
    with Classifier(backbone, run.spec, prompt, longest_in(run.task, prompt, pretrained)) as classifier:
        classifier.marking = run_marking(run.record.marking, run.task)
        fit, contrast, tables = Fit(classifier, run.task), Contrast.of(classifier, bench.split, texts), []
        with fit.training():
            for step in sampled_steps(steps):
                while fit.state.tally.step < step:
                    fit.step()
                tables.append(_measure(classifier, bench.split, contrast, step))
        for step, name in {fitting.best_step: "best", fitting.steps: "last"}.items():
            if step > steps:
                classifier.load_files(run.checkpoint_files(name))
                tables.append(_measure(classifier, bench.split, contrast, step))
    return pd.concat(tables)


@torch.no_grad()
def _measure(classifier: Classifier, split: Split, contrast: Contrast, step: int) -> pd.DataFrame:
    part = split.take(contrast.rows)
    right = (score_all(classifier, classifier.encode(part.examples)).predicted == part.targets).all(axis=1)
    tables = [contrast.table(right, measure="accuracy", step=step)]
    if classifier.marking or classifier.spec.layout.shows_label:
        labels = [torch.tensor([[float(role is Role.LABEL)] for role in e.roles]) for e in contrast.true]
        attention = attention_shares(classifier, contrast.true, labels).mean(dim=(1, 2, 3))
        tables.append(contrast.table(attention, measure="label attention", step=step))
        with classifier.evaluating(), classifier.packed():
            for batch in contrast.batches():
                follows = batch.swap_follow(
                    *(batch.scores(classifier, inputs) for inputs in (batch.true, batch.swapped))
                )
                tables.append(batch.table(follows, measure="swap_follow", step=step))
    return pd.concat(tables)
