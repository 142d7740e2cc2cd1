"""Any two layouts, or any two runs over their seeds, held against each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.analysis.differences import PairedTests, seed_scores
from labelprobe.analysis.panels import Panel, Variant
from perturbations import InputError
from perturbations.errors import listing

METRICS = ("macro_f1", "micro_f1", "accuracy", "training_layout_f1")
Compared = Sequence[tuple[Panel, Variant]]


def named(panels: Sequence[Panel], name: str | int) -> Compared:
    """The variants that a layout's name, a Case's number or a strategy stands for."""
    wanted, everything = f"case-{name}" if isinstance(name, int) else name, [(p, v) for p in panels for v in p.variants]
    found = [(panel, variant) for panel, variant in everything if variant.name == wanted]
    found = found or [(p, v) for p, v in everything if wanted in (v.runs[0].spec.layout.name, v.runs[0].spec.strategy)]
    if not found:
        names = list(dict.fromkeys(variant.name for _, variant in everything))
        raise InputError(f'There is no layout or strategy "{wanted}". The layouts are {listing(names, len(names))}.')
    return found


def compare(a: Compared, b: Compared, tests: PairedTests, split: str | None, metric: str) -> pd.DataFrame:
    """A row for each set-up that has both sides. Sides from different set-ups must be one variant each."""
    if metric not in METRICS:
        raise InputError(f'There is no metric "{metric}". Choose from {listing(METRICS)}.')
    pairs = [(one, other) for one in a for other in b if one[0] is other[0] or len(a) == len(b) == 1]
    if not pairs or len(pairs) > len({one[0] for one, _ in pairs}):
        found = [listing(f"{variant.name} of {panel.title}" for panel, variant in side) or "none" for side in (a, b)]
        raise InputError(
            f"Which to compare is not clear: a is {found[0]}, and b is {found[1]}. "
            'Give each as columns of the results, such as {"case": 8, "head": "voc"}.'
        )
    return pd.DataFrame(_row(one, other, tests, split or one[0].split, metric) for one, other in pairs)


def _row(a: tuple[Panel, Variant], b: tuple[Panel, Variant], tests: PairedTests, split: str, metric: str) -> dict:
    data = [panel.first.record.data for panel, _ in (a, b)]
    sizes = [panel.first.spec.eval_rows for panel, _ in (a, b)]
    if sizes[0] != sizes[1] or not _same_rows(a[1], b[1], split):
        raise InputError(
            f'{a[1].name} of {a[0].title} and {b[1].name} of {b[0].title} were not both scored on the same "{split}" '
            "rows, so they cannot be compared there."
        )
    row: dict[str, Any] = {"data": data[0].name, "split": split, "metric": metric}
    for side, (panel, variant) in (("a", a), ("b", b)):
        scores = list(seed_scores(variant, split, metric).values())
        row |= {side: variant.name, f"{side}_set_up": panel.title, f"{side}_mean": np.mean(scores)}
    (tested,) = tests.family([[(a[1], 1.0), (b[1], -1.0)]], [0], split, metric)
    return row | {name: value for name, value in tested.items() if name != "p_holm"}


def _same_rows(a: Variant, b: Variant, split: str) -> bool:
    """Runs that read other columns of one file have other texts, so it is the gold classes that must agree."""
    measured = [[run for run in variant.runs if split in run.record.measures] for variant in (a, b)]
    return all(measured) and np.array_equal(measured[0][0].targets(split)[0], measured[1][0].targets(split)[0])
