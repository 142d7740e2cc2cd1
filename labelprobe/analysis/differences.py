"""Weighted sums of scores, paired by seed. The word, the mark and the interval all come from one decision."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labelprobe.analysis.panels import Variant
from labelprobe.analysis.statistics import ROUNDING, Estimate, holm, holm_levels, t_test
from labelprobe.data.intervals import percentile_interval, resampled_macro_f1
from labelprobe.store.run import Run

Terms = Sequence[tuple[Variant, float]]


@dataclass(frozen=True, eq=False)
class PairedTests:
    """`margin` is the largest difference that does not matter."""

    alpha: float
    margin: float
    _resamples: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)

    def family(self, sums: Sequence[Terms], hypotheses: Sequence[object], split: str, metric: str) -> list[dict]:
        """A row for each sum. Together they have at most a chance of `alpha` to find a difference that is none."""
        estimates = [self._estimate(terms, split, metric, self.alpha) for terms in sums]
        p_values = [estimate.p for estimate in estimates]
        levels, corrected = holm_levels(p_values, hypotheses, self.alpha), holm(p_values, hypotheses)
        return [
            self._read(first if first.p is None else self._estimate(terms, split, metric, level), p_holm)
            | _signs(_by_seed(terms, split, metric))
            for terms, first, level, p_holm in zip(sums, estimates, levels, corrected, strict=True)
        ]

    def _read(self, estimate: Estimate, p_holm: float | None) -> dict[str, Any]:
        tested, inside = estimate.p is not None, not (estimate.low <= -self.margin or estimate.high >= self.margin)
        differs, equivalent = tested and not estimate.low <= 0 <= estimate.high, tested and inside
        if tested:
            words = [word for word, holds in (("differs", differs), ("equivalent", equivalent)) if holds]
            reading = ", ".join(words) or "undecided"
        else:
            ties = {"same fit": "identical", "same scores": "tied"}
            reading = ties.get(estimate.basis, "not tested") if inside else "not tested"
        return {
            **estimate._asdict(),
            "p_holm": p_holm,
            "differs": differs,
            "equivalent": equivalent,
            "reading": reading,
        }

    def _estimate(self, terms: Terms, split: str, metric: str, alpha: float) -> Estimate:
        """Taken within each seed that all the terms have, so that shared fits cancel."""
        by_seed = _by_seed(terms, split, metric)
        if not by_seed:
            difference = sum(weight * np.mean(list(seed_scores(v, split, metric).values())) for v, weight in terms)
            return Estimate(float(difference), np.nan, np.nan, None, None, "no common seed", np.nan)
        runs = [(run, weight) for variant, weight in terms for run in variant.runs if run.spec.seed in by_seed]
        by_weights: dict[object, float] = defaultdict(float)
        for run, weight in runs:
            by_weights[scored_weights(run)] += weight
        if not any(by_weights.values()):
            return Estimate(0.0, 0.0, 0.0, None, None, "same fit", np.nan)
        differences = list(by_seed.values())
        if estimate := t_test(differences, self.margin, alpha):
            # Scores lie between 0 and 1, so no difference of them lies beyond this.
            return estimate._replace(low=max(estimate.low, -1.0), high=min(estimate.high, 1.0))
        basis = "same scores" if len(differences) > 1 and abs(differences[0]) < ROUNDING else "texts"
        if metric != "macro_f1":
            return Estimate(differences[0], np.nan, np.nan, None, None, basis, np.nan)
        resampled = np.sum([weight * self._resampled(run, split) for run, weight in runs], axis=0)
        return Estimate(differences[0], *percentile_interval(resampled / len(differences)), None, None, basis)

    def _resampled(self, run: Run, split: str) -> np.ndarray:
        if (run.key, split) not in self._resamples:
            self._resamples[run.key, split] = resampled_macro_f1(*run.targets(split))
        return self._resamples[run.key, split]


def seed_scores(variant: Variant, split: str, metric: str) -> dict[int, float]:
    """The score of each seed that was measured on the split."""
    measured = [run for run in variant.runs if split in run.record.measures]
    return {run.spec.seed: getattr(run.record.measures[split], metric) for run in measured}


def scored_weights(run: Run) -> tuple[str, str]:
    """Runs that agree on this make the same predictions."""
    return run.record.fit, run.spec.checkpoint


def _by_seed(terms: Terms, split: str, metric: str) -> dict[int, float]:
    scores = [(seed_scores(variant, split, metric), weight) for variant, weight in terms]
    seeds = sorted(set.intersection(*(set(own) for own, _ in scores)))
    return {seed: sum(weight * own[seed] for own, weight in scores) for seed in seeds}


def _signs(by_seed: dict[int, float]) -> dict[str, int]:
    return {"paired_seeds": len(by_seed), "seeds_below": sum(value < -ROUNDING for value in by_seed.values())}
