"""Comparisons of runs, paired by seed: two sides, each against the best, and the effects of the design choices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, count, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from labelprobe.data.metrics import LEVEL, percentile_interval, resampled_macro_f1
from labelprobe.notices import Notice
from labelprobe.report.panels import Panel, Variant, family, scored_weights, short_model, told_apart
from labelprobe.store.record import Plan
from labelprobe.store.run import Run
from perturbations import InputError
from perturbations.errors import listing

ROUNDING = 1e-9
WIDEST_INTERVAL = 5
"""In standard deviations between seeds, to each side. A collapse costs some 50 points, and varies by up to 10."""

Terms = Sequence[tuple[Variant, float]]

METRICS = ("macro_f1", "micro_f1", "accuracy", "training_layout_f1")
Compared = Sequence[tuple[Panel, Variant]]

CHOICES = {"head": ("lab", "voc"), "instruction": ("dir", "inst"), "label": ("excl", "incl")}
DESIGN = ("head", "instruction", "pooling", "loss")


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


def seeds_notice(plans: Sequence[Plan], alpha: float) -> Notice | None:
    """Whether these runs have too few seeds for the tests at the level `alpha`. With one seed, none is made."""
    fits: dict[object, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for plan in (plan for plan in plans if not plan.is_trial):
        fits[plan.condition("layout", "read_at", "seed")][plan.spec.seed].add(plan.fit)
        if plan.spec.is_baseline or plan.spec.case == 0:
            fits["strategies", plan.condition("layout", "read_at", "seed", *DESIGN)][plan.spec.seed].add(plan.fit)
    return too_few_seeds([(len(by_seed), max(map(len, by_seed.values())) - 1) for by_seed in fits.values()], alpha)


def too_few_seeds(families: Sequence[tuple[int, int]], alpha: float) -> Notice | None:
    """`families` has the number of seeds and of tests in each comparison. The notice is about the weakest."""
    tested = [(_half_width(seeds, alpha / tests), seeds, tests) for seeds, tests in families if seeds > 1 and tests > 0]
    if not tested or max(tested)[0] <= WIDEST_INTERVAL:
        return None
    width, seeds, tests = max(tested)
    enough = next(more for more in count(seeds) if _half_width(more, alpha / tests) <= WIDEST_INTERVAL)
    return Notice("too-few-seeds", seeds=seeds, alpha=alpha, width=round(width), enough=enough)


def _half_width(seeds: int, level: float) -> float:
    """Of the t interval of a mean, in standard deviations."""
    from scipy.special import stdtrit

    return float(-stdtrit(seeds - 1, level / 2) / np.sqrt(seeds))


def _distinct(p_values: Sequence[float | None], fits: Sequence[object]) -> dict[object, float]:
    return {fit: p for fit, p in zip(fits, p_values, strict=True) if p is not None}


@dataclass(frozen=True, eq=False)
class PairedTests:
    """`margin` is the largest difference that does not matter."""

    alpha: float
    margin: float
    _resamples: dict[object, np.ndarray] = field(default_factory=dict)

    def family(self, sums: Sequence[Terms], hypotheses: Sequence[object], split: str, metric: str) -> list[dict]:
        """A row for each sum. Together they have at most a chance of `alpha` to find a difference that is none.

        That test is over seeds: it speaks for another training, scored on these texts. `texts_low` and `texts_high`
        bound the 95% interval of a paired bootstrap over texts, which speaks for these trainings on other texts.
        """
        estimates = [self._estimate(terms, split, metric, self.alpha) for terms in sums]
        p_values = [estimate.p for estimate in estimates]
        levels, corrected = holm_levels(p_values, hypotheses, self.alpha), holm(p_values, hypotheses)
        return [
            self._read(first if first.p is None else self._estimate(terms, split, metric, level), p_holm)
            | _signs(_by_seed(terms, split, metric))
            | dict(zip(("texts_low", "texts_high"), self._over_texts(terms, split, metric), strict=True))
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
        return estimate._asdict() | {"p_holm": p_holm, "differs": differs, "equivalent": equivalent, "reading": reading}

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
        low, high = self._over_texts(terms, split, metric)
        return Estimate(differences[0], low, high, None, None, basis, np.nan if np.isnan(low) else LEVEL)

    def _over_texts(self, terms: Terms, split: str, metric: str) -> tuple[float, float]:
        """Every run is scored on the same resamples of the texts, and the seeds are averaged within each."""
        seeds = _by_seed(terms, split, metric)
        if metric != "macro_f1" or not seeds:
            return np.nan, np.nan
        runs = [(run, weight) for variant, weight in terms for run in variant.runs if run.spec.seed in seeds]
        resampled = np.sum([weight * self._resampled(run, split) for run, weight in runs], axis=0)
        return percentile_interval(resampled / len(seeds))

    def _resampled(self, run: Run, split: str) -> np.ndarray:
        if (key := (scored_weights(run), split)) not in self._resamples:
            self._resamples[key] = resampled_macro_f1(*run.targets(split))
        return self._resamples[key]


def seed_scores(variant: Variant, split: str, metric: str) -> dict[int, float]:
    """The score of each seed that was measured on the split."""
    measured = [run for run in variant.runs if split in run.record.measures]
    scores = {run.spec.seed: getattr(run.record.measures[split], metric) for run in measured}
    if None in scores.values():
        raise InputError(f"{variant.name} has no {metric} on {split}, whose rows lack their gold replies.")
    return scores


def _by_seed(terms: Terms, split: str, metric: str) -> dict[int, float]:
    scores = [(seed_scores(variant, split, metric), weight) for variant, weight in terms]
    seeds = sorted(set.intersection(*(set(by_seed) for by_seed, _ in scores)))
    return {seed: sum(weight * by_seed[seed] for by_seed, weight in scores) for seed in seeds}


def _signs(by_seed: dict[int, float]) -> dict[str, int]:
    return {"paired_seeds": len(by_seed), "seeds_below": sum(value < -ROUNDING for value in by_seed.values())}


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

    @property
    def seeds(self) -> list[int]:
        return sorted({run.spec.seed for variant in self.members.values() for run in variant.runs})

    @property
    def size(self) -> tuple[int, int]:
        """The most seeds that two members can share, and the number of tests against the best."""
        fits = {tuple(map(scored_weights, variant.runs)) for variant in self.members.values()}
        return sorted(len(variant.runs) for variant in self.members.values())[-2], len(fits) - 1

    @cached_property
    def differences(self) -> pd.DataFrame:
        """For each split, metric and member: its score, and its paired difference from the best."""
        second = "micro_f1" if self.first.record.data.multi_label else "accuracy"
        rows = []
        splits = dict.fromkeys(split for v in self.members.values() for run in v.runs for split in run.record.measures)
        for split, metric in product(splits, ("macro_f1", second)):
            every = {name: list(seed_scores(v, split, metric).values()) for name, v in self.members.items()}
            scores = {name: values for name, values in every.items() if values}
            best = max(scores, key=lambda name: np.mean(scores[name]))
            sums = [[(self.members[name], 1.0), (self.members[best], -1.0)] for name in scores]
            fits = [tuple(map(scored_weights, self.members[name].runs)) for name in scores]
            for (name, values), row in zip(scores.items(), self._tests.family(sums, fits, split, metric), strict=True):
                rows.append(
                    {
                        **self._place(split, metric),
                        "member": name,
                        "mean": np.mean(values),
                        "sd": np.std(values, ddof=1) if len(values) > 1 else None,
                        "seeds": len(values),
                        "best": best,
                        "as_good_as_best": row["equivalent"] or row["reading"] in ("identical", "tied"),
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
        sums = [
            [
                (self.members[name], prod(1 if levels[at] == uppers[at] else -1 for at in term) * 2 / len(cells))
                for name, levels in cells.items()
            ]
            for term in terms
        ]
        labels = [
            " × ".join(names[at] for at in term)
            + (" ({1} − {0})".format(*CHOICES[names[term[0]]]) if len(term) == 1 else "")
            for term in terms
        ]
        tested = zip(labels, self._tests.family(sums, terms, split, "macro_f1"), strict=True)
        return pd.DataFrame({**self._place(split, "macro_f1"), "effect": label, **row} for label, row in tested)

    def _place(self, split: str, metric: str) -> dict[str, Any]:
        return {"data": self.first.record.data.name, "comparison": self.title, "split": split, "metric": metric}

    @cached_property
    def _tests(self) -> PairedTests:
        return PairedTests(self.alpha, self.margin)


def make_comparisons(panels: Sequence[Panel], alpha: float, margin: float) -> list[Comparison]:
    """The strategies of each model and data set that has several; then each panel's layouts and frozen runs."""
    groups: dict[str, list[Panel]] = defaultdict(list)
    for panel in panels:
        groups[panel.first.record.condition("layout", "read_at", "seed", *DESIGN)].append(panel)
    firsts = [group[0].first for group in groups.values()]
    titles = told_apart([short_model(run.spec.model) for run in firsts], firsts, (*DESIGN, "data"))
    comparisons, covered = [], set()
    beside = {variant.runs[0] for panel in panels for variant in panel.frozen}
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
            variants = [*panel.variants, *panel.frozen]
            is_beside_others = beside.issuperset(variant.runs[0] for variant in variants)
            if len(variants) > 1 and not covered.issuperset(variants) and not is_beside_others:
                members = {variant.name: variant for variant in variants}
                comparisons.append(Comparison("layouts", f"{title} {name}", members, alpha, margin))
    return comparisons
