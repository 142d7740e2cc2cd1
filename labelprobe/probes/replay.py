"""The shortcut through training. Every step is seeded, so a run's first steps can be taken again."""

import pandas as pd
import torch

from labelprobe.data.task import Split, Task
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import score_all
from labelprobe.probes.attention_rows import attention_by_role
from labelprobe.probes.pairs import Pairs, make_pairs
from labelprobe.training.loop import Fit
from perturbations import Role


def sampled_steps(last: int) -> list[int]:
    """0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, up to `last`."""
    spaced = {factor * 2**power for power in range(last.bit_length()) for factor in (1, 3)}
    return sorted({0, last} | {step for step in spaced if step < last})


def onset_table(untrained: Classifier, task: Task, split: Split, texts: int, steps: int) -> pd.DataFrame:
    """Train `untrained` for `steps` steps, and measure it on the way."""
    fit, pairs, tables = Fit(untrained, task), make_pairs(untrained, split, texts), []
    with fit.training():
        for step in sampled_steps(steps):
            while fit.state.tally.step < step:
                fit.step()
            tables.append(_measure(untrained, split, pairs, step))
    return pd.concat(tables)


def measure_at(classifier: Classifier, split: Split, texts: int, step: int) -> pd.DataFrame:
    return _measure(classifier, split, make_pairs(classifier, split, texts), step)


@torch.no_grad()
def _measure(classifier: Classifier, split: Split, pairs: Pairs, step: int) -> pd.DataFrame:
    part = split.take(pairs.rows)
    right = (score_all(classifier, classifier.encode(part.texts)).predicted == part.targets).all(axis=1)
    tables = [pairs.table(right, measure="accuracy", step=step)]
    if classifier.spec.layout.shows_label:
        attention = attention_by_role(classifier, pairs.true, [Role.LABEL]).mean(dim=(1, 2, 3))
        tables.append(pairs.table(attention, measure="label attention", step=step))
        with classifier.evaluating(), classifier.packed():
            for batch in pairs.batches():
                follows = batch.follows(*(batch.scores(classifier, inputs) for inputs in (batch.true, batch.swapped)))
                tables.append(batch.table(follows, measure="swap_follow", step=step))
    return pd.concat(tables)
