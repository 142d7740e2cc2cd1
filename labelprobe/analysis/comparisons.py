"""Strategies or layouts side by side: each against the best, and the effects of the three design choices."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.analysis.differences import PairedTests, scored_weights, seed_scores
from labelprobe.analysis.naming import family, short_model, told_apart
from labelprobe.analysis.panels import Panel, Variant
from labelprobe.store.run import Run

CHOICES = {"head": ("lab", "voc"), "instruction": ("dir", "inst"), "label": ("excl", "incl")}
DESIGN = ("head", "instruction", "pooling", "loss")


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
