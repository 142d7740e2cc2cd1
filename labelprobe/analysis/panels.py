"""Runs grouped for reading. A panel's runs differ only in layout and seed, so they may be compared."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from labelprobe.analysis.naming import family, inputs_key, short_model, told_apart
from labelprobe.spec import digest
from labelprobe.store.run import Run
from perturbations.cases import DESCRIPTIONS

MEANS = (
    *("macro_f1", "micro_f1", "training_layout_f1", "retained", "leak_bits", "top_class_share", "effective_classes"),
    *("label_attention", "label_attention_pretrained", "label_attention_uniform"),
    *("label_gradient_share", "swap_follow", "outside_share"),
)


@dataclass(frozen=True, eq=False)
class Variant:
    """One layout of a panel: its run for each seed, and their rows of the results on the reported split."""

    name: str
    runs: list[Run]
    rows: pd.DataFrame

    @property
    def description(self) -> str:
        layout = self.runs[0].spec.layout
        return DESCRIPTIONS.get(layout.name, layout.train)

    @property
    def verdict(self) -> str:
        return self.runs[0].record.verdict.verdict

    @property
    def outcome(self) -> str:
        """The seeds' common outcome, or a count of each."""
        counts = Counter(self.rows.outcome.fillna("no baseline")).most_common()
        return counts[0][0] if len(counts) == 1 else ", ".join(f"{count} {name}" for name, count in counts)

    @property
    def mean(self) -> pd.Series:
        return self.rows[list(MEANS)].mean()


@dataclass(frozen=True, eq=False)
class Panel:
    title: str
    variants: list[Variant]

    @property
    def first(self) -> Run:
        return self.variants[0].runs[0]

    @property
    def split(self) -> str:
        return self.first.split()

    @property
    def excl(self) -> Variant | None:
        return next((variant for variant in self.variants if variant.runs[0].spec.is_baseline), None)

    @property
    def perturbed(self) -> list[Variant]:
        return [variant for variant in self.variants if variant is not self.excl]

    def shared_fits(self) -> list[list[str]]:
        """The names of layouts that are one training run."""
        names: dict[str, list[str]] = defaultdict(list)
        for variant in self.variants:
            for run in variant.runs:
                names[run.record.fit].append(variant.name)
        return [list(group) for group in dict.fromkeys(map(tuple, names.values())) if len(group) > 1]

    def namesakes(self) -> list[list[str]]:
        """The names of variants that have the same layout, yet are not seeds of one run."""
        names: dict[object, list[str]] = defaultdict(list)
        for variant in self.variants:
            names[variant.runs[0].spec.layout, variant.runs[0].spec.read_at].append(variant.name)
        return [group for group in names.values() if len(group) > 1]


def in_reading_order(runs: Sequence[Run]) -> list[Run]:
    def place(run: Run) -> tuple[Any, ...]:
        spec = run.spec
        layout = -1 if spec.is_baseline else len(DESCRIPTIONS) if spec.case is None else spec.case
        within = layout, spec.layout.name, spec.layout.train, spec.read_at == "label", spec.seed, run.key
        return (
            run.record.data.name,
            spec.model,
            spec.head,
            spec.instruction != "none",
            run.record.data.rows["train"],
            _panel_key(run),
            within,
        )

    return sorted(runs, key=place)


def make_panels(runs: Sequence[Run], results: pd.DataFrame) -> list[Panel]:
    """A panel has at most one baseline, and a variant at most one run of each seed."""
    kinds = _kinds(runs)
    baselines: dict[str, dict[str, object]] = defaultdict(dict)
    for run in runs:
        if run.spec.is_baseline:
            baselines[_panel_key(run)][run.key] = kinds[run.key]
    groups: dict[object, dict[object, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        known = baselines[_panel_key(run)]
        own = known.get(run.key, known.get(run.record.baseline)) if len(set(known.values())) > 1 else None
        groups[_panel_key(run), own][kinds[run.key]].append(run)
    groups = {key: dict(sorted(g.items(), key=lambda v: not v[1][0].spec.is_baseline)) for key, g in groups.items()}
    by_run = results.set_index(["run", "split"])
    firsts = [next(iter(group.values()))[0] for group in groups.values()]
    titles = told_apart([f"{short_model(run.spec.model)} {family(run)}" for run in firsts], firsts)
    return [
        Panel(
            title,
            [
                Variant(name, seeds, by_run.loc[[(run.key, run.split()) for run in seeds]])
                for name, seeds in zip(_numbered([_name(s[0]) for s in group.values()]), group.values(), strict=True)
            ],
        )
        for title, group in zip(titles, groups.values(), strict=True)
    ]


def _kinds(runs: Sequence[Run]) -> dict[str, object]:
    """For each run's key, a value that it shares with the runs that differ from it in the seed alone."""
    seen: Counter[tuple[str, int]] = Counter()
    kinds: dict[str, object] = {}
    for run in runs:
        kind = digest(_panel_key(run), run.spec.keyed("seed"), inputs_key(run.record))
        kinds[run.key] = kind, seen[kind, run.spec.seed]
        seen[kind, run.spec.seed] += 1
    return kinds


def _panel_key(run: Run) -> str:
    return run.record.condition("layout", "read_at", "seed")


def _name(run: Run) -> str:
    usual = "last" if run.spec.layout.name.startswith("case-") else "label"
    return run.spec.layout.name + ("" if run.spec.read_at in (None, usual) else f" (read at {run.spec.read_at})")


def _numbered(names: list[str]) -> list[str]:
    return [
        name if names.count(name) == 1 else f"{name} #{names[: at + 1].count(name)}" for at, name in enumerate(names)
    ]
