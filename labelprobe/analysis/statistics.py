"""Tests on one number for each seed, such as a paired difference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from labelprobe.data.intervals import LEVEL

ROUNDING = 1e-9


class Estimate(NamedTuple):
    """`basis` says where the interval comes from, or why there is no test.

    `p` is two-sided against zero. `p_equivalence` is against lying outside the margin (TOST).
    """

    difference: float
    low: float
    high: float
    p: float | None
    p_equivalence: float | None
    basis: str


def t_test(differences: Sequence[float], margin: float) -> Estimate | None:
    """None with one seed, or where all seeds give the same difference: t would be infinite, and prove nothing."""
    from statsmodels.stats.weightstats import DescrStatsW

    if np.ptp(differences) < ROUNDING:
        return None
    sample = DescrStatsW(np.asarray(differences))
    low, high = sample.tconfint_mean(alpha=1 - LEVEL)
    p, p_equivalence = sample.ttest_mean(0)[1], sample.ttost_mean(-margin, margin)[0]
    return Estimate(float(sample.mean), float(low), float(high), float(p), float(p_equivalence), "seeds")


def holm(p_values: Sequence[float | None], fits: Sequence[object]) -> list[float | None]:
    """Holm's correction. Entries with equal `fits` are one hypothesis, and count once."""
    from statsmodels.stats.multitest import multipletests

    distinct = {fit: p for fit, p in zip(fits, p_values, strict=True) if p is not None}
    corrected = multipletests(list(distinct.values()), method="holm")[1].tolist() if distinct else []
    by_fit = dict(zip(distinct, corrected, strict=True))
    return [None if p is None else by_fit[fit] for fit, p in zip(fits, p_values, strict=True)]
