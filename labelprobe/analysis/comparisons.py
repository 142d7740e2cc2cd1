"""Strategies or layouts side by side: each against the best, and the effects of the three design choices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.analysis.naming import family, short_model, told_apart
from labelprobe.analysis.panels import Panel, Variant
from labelprobe.analysis.statistics import ROUNDING, Estimate, holm, t_test
from labelprobe.data.intervals import percentile_interval, resampled_macro_f1
from labelprobe.store.run import Run

CHOICES = {"head": ("lab", "voc"), "instruction": ("dir", "inst"), "label": ("excl", "incl")}
DESIGN = ("head", "instruction", "pooling", "loss")
EQUIVALENCE_ALPHA = 0.05


@dataclass(frozen=True, eq=False)
class Comparison:
    """Variants on one data set and model. `kind` is `strategies` or `layouts`."""

    kind: str
    title: str
    members: dict[str, Variant]
    alpha: float
    margin: float

    @property
    def first(self) -> Run:
        return next(iter(self.members.values())).runs[0]

    @cached_property
    def differences(self) -> pd.DataFrame:
        """For each split, metric and member: its score, and its paired difference from the best."""
        second = "micro_f1" if self.first.record.data.multi_label else "accuracy"
        rows = []
        for split, metric in product(self.first.record.measures, ("macro_f1", second)):
            scores = {name: list(_scores(v, split, metric).values()) for name, v in self.members.items()}
            best = max(scores, key=lambda name: np.mean(scores[name]))
            estimates = [self._contrast({name: 1}, split, metric, best) for name in scores]
            fits = [tuple(_fits(variant).items()) for variant in self.members.values()]
            for name, row in zip(scores, self._tested(estimates, fits), strict=True):
                values = scores[name]
                alike = row["basis"] in ("same fit", "same scores") or (row["p"] or 0) > self.alpha
                rows.append(
                    {
                        **self._place(split, metric),
                        "member": name,
                        "mean": np.mean(values),
                        "sd": np.std(values, ddof=1) if len(values) > 1 else None,
                        "seeds": len(values),
                        "best": best,
                        "as_good_as_best": alike,
                        **row,
                    }
                )
        return pd.DataFrame(rows)

    @cached_property
    def effects(self) -> pd.DataFrame:
        """Main effects and two-way interactions on macro-F1, where the strategies form a full factorial design.

        An effect is the mean at its upper level less that at its lower. An interaction is half the
        difference of two such differences.
        """
        cells = {name: name.split("-") for name in self.members}
        known = {"-".join(levels) for levels in product(*CHOICES.values())}
        if self.kind != "strategies" or not known.issuperset(cells):
            return pd.DataFrame()
        varied = [at for at in range(len(CHOICES)) if len({levels[at] for levels in cells.values()}) == 2]
        if len(cells) != 2 ** len(varied):
            return pd.DataFrame()
        names, uppers = list(CHOICES), [levels[1] for levels in CHOICES.values()]
        terms = [*combinations(varied, 1), *combinations(varied, 2)]
        split = self.first.split()
        estimates = [
            self._contrast(
                {
                    name: prod(1 if levels[at] == uppers[at] else -1 for at in term) * 2 / len(cells)
                    for name, levels in cells.items()
                },
                split,
                "macro_f1",
            )
            for term in terms
        ]
        labels = [
            " × ".join(names[at] for at in term)
            + (" ({1} − {0})".format(*CHOICES[names[term[0]]]) if len(term) == 1 else "")
            for term in terms
        ]
        tested = zip(labels, self._tested(estimates, terms), strict=True)
        return pd.DataFrame({**self._place(split, "macro_f1"), "effect": label, **row} for label, row in tested)

    def _place(self, split: str, metric: str) -> dict[str, Any]:
        return {"data": self.first.record.data.name, "comparison": self.title, "split": split, "metric": metric}

    def _tested(self, estimates: Sequence[Estimate], hypotheses: Sequence[object]) -> list[dict[str, Any]]:
        corrected = holm([estimate.p for estimate in estimates], hypotheses)
        return [
            {
                **estimate._asdict(),
                "p_holm": p,
                "differs": p is not None and p <= self.alpha,
                "equivalent": estimate.p_equivalence is not None and estimate.p_equivalence < EQUIVALENCE_ALPHA,
            }
            for estimate, p in zip(estimates, corrected, strict=True)
        ]

    def _contrast(self, weights: Mapping[str, float], split: str, metric: str, less: str | None = None) -> Estimate:
        """A weighted sum of scores, taken within each seed that all its members have. So shared fits cancel."""
        terms = [(self.members[name], w) for name, w in (*weights.items(), *([(less, -1.0)] if less else []))]
        scores = [(_scores(variant, split, metric), weight) for variant, weight in terms]
        seeds = sorted(set.intersection(*(set(by_seed) for by_seed, _ in scores)))
        if not seeds:
            difference = sum(weight * np.mean(list(by_seed.values())) for by_seed, weight in scores)
            return Estimate(float(difference), np.nan, np.nan, None, None, "no common seed")
        by_fit: dict[str, float] = defaultdict(float)
        for (variant, weight), seed in product(terms, seeds):
            by_fit[_fits(variant)[seed]] += weight
        if not any(by_fit.values()):
            return Estimate(0.0, 0.0, 0.0, None, None, "same fit")
        differences = [sum(weight * by_seed[seed] for by_seed, weight in scores) for seed in seeds]
        if estimate := t_test(differences, self.margin):
            return estimate
        low = high = np.nan
        if metric == "macro_f1":
            runs = [(run, weight) for variant, weight in terms for run in variant.runs if run.spec.seed in seeds]
            resampled = np.sum([weight * self._resampled(run, split) for run, weight in runs], axis=0)
            low, high = percentile_interval(resampled / len(seeds))
        same = len(seeds) > 1 and abs(differences[0]) < ROUNDING
        return Estimate(differences[0], low, high, None, None, "same scores" if same else "texts")

    @cached_property
    def _resamples(self) -> dict[tuple[str, str], np.ndarray]:
        return {}

    def _resampled(self, run: Run, split: str) -> np.ndarray:
        if (run.key, split) not in self._resamples:
            self._resamples[run.key, split] = resampled_macro_f1(*run.targets(split))
        return self._resamples[run.key, split]


def make_comparisons(panels: Sequence[Panel], alpha: float, margin: float) -> list[Comparison]:
    """The strategies of each model and data set that has several; then the layouts of each panel that has Cases."""
    groups: dict[str, list[Panel]] = defaultdict(list)
    for panel in panels:
        groups[panel.first.record.condition("layout", "read_at", "seed", *DESIGN)].append(panel)
    firsts = [group[0].first for group in groups.values()]
    titles = told_apart([short_model(run.spec.model) for run in firsts], firsts, (*DESIGN, "data"))
    comparisons, covered = [], set()
    for title, group in zip(titles, groups.values(), strict=True):
        variants = [variant for panel in group for variant in panel.variants if variant.name in ("excl", "case-0")]
        if len(group) > 1 and len(variants) > 1:
            runs = [variant.runs[0] for variant in variants]
            members = dict(zip(told_apart([run.spec.strategy for run in runs], runs), variants, strict=True))
            comparisons.append(Comparison("strategies", title, members, alpha, margin))
            covered |= set(variants)
    for title, group in zip(titles, groups.values(), strict=True):
        runs = [panel.first for panel in group]
        for name, panel in zip(told_apart([family(run) for run in runs], runs), group, strict=True):
            if len(panel.variants) > 1 and not covered.issuperset(panel.variants):
                members = {variant.name: variant for variant in panel.variants}
                comparisons.append(Comparison("layouts", f"{title} {name}", members, alpha, margin))
    return comparisons


def _scores(variant: Variant, split: str, metric: str) -> dict[int, float]:
    return {run.spec.seed: getattr(run.record.measures[split], metric) for run in variant.runs}


def _fits(variant: Variant) -> dict[int, str]:
    return {run.spec.seed: run.record.fit for run in variant.runs}
