"""Tests on one number for each seed, such as a paired difference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from labelprobe.data.intervals import LEVEL

ROUNDING = 1e-9


class Estimate(NamedTuple):
    """`level` is the interval's, and `basis` says where it comes from, or why there is no test.

    `p` is two-sided against zero. `p_equivalence` is against lying outside the margin (TOST).
    """

    difference: float
    low: float
    high: float
    p: float | None
    p_equivalence: float | None
    basis: str
    level: float = LEVEL


def t_test(differences: Sequence[float], margin: float, alpha: float = 1 - LEVEL) -> Estimate | None:
    """The interval leaves out zero exactly when p is below `alpha`.

    None with one seed, or where all seeds give the same difference: t would be infinite, and prove nothing.
    """
    from statsmodels.stats.weightstats import DescrStatsW

    if np.ptp(differences) < ROUNDING:
        return None
    sample = DescrStatsW(np.asarray(differences))
    low, high = map(float, sample.tconfint_mean(alpha=alpha))
    p, p_equivalence = sample.ttest_mean(0)[1], sample.ttost_mean(-margin, margin)[0]
    return Estimate(float(sample.mean), low, high, float(p), float(p_equivalence), "seeds", 1 - alpha)


def holm(p_values: Sequence[float | None], fits: Sequence[object]) -> list[float | None]:
    """Holm's correction. Entries with equal `fits` are one hypothesis, and count once."""
    from statsmodels.stats.multitest import multipletests

    distinct = _distinct(p_values, fits)
    corrected = multipletests(list(distinct.values()), method="holm")[1].tolist() if distinct else []
    by_fit = dict(zip(distinct, corrected, strict=True))
    return [None if p is None else by_fit[fit] for fit, p in zip(fits, p_values, strict=True)]


def holm_levels(p_values: Sequence[float | None], fits: Sequence[object], alpha: float) -> list[float]:
    """The level that Holm's procedure holds each p to. An interval at that level agrees with its decision.

    The smallest of m is held to alpha / m, the next to alpha / (m - 1), and so on. Once one fails, the level stays.
    """
    distinct = _distinct(p_values, fits)
    levels, left = {}, len(distinct)
    for fit, p in sorted(distinct.items(), key=lambda item: item[1]):
        levels[fit] = alpha / left
        left -= p <= levels[fit]
    return [levels.get(fit, alpha) for fit in fits]


def _distinct(p_values: Sequence[float | None], fits: Sequence[object]) -> dict[object, float]:
    return {fit: p for fit, p in zip(fits, p_values, strict=True) if p is not None}
