"""Runs grouped for reading. A panel's runs differ only in layout and seed, so they may be compared."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from labelprobe.analysis.naming import family, inputs_key, short_model, told_apart
from labelprobe.analysis.outcomes import keeps_leak
from labelprobe.analysis.plain_names import describe_layout
from labelprobe.spec import digest
from labelprobe.store.conditions import Conditions
from labelprobe.store.record import Plan
from labelprobe.store.run import Run
from perturbations.cases import CASES
from perturbations.errors import and_list
from perturbations.templates import CHOICES

MEANS = (
    *("macro_f1", "micro_f1", "training_layout_f1", "retained", "leak_bits", "top_class_share", "effective_classes"),
    *("label_attention", "label_attention_pretrained", "label_attention_uniform"),
    *("label_gradient_share", "swap_follow", "outside_share", "macro_f1_without_marker"),
)


def describe_input(plan: Plan) -> str:
    """The layout in words, which must not say "no label" of an input whose data holds one."""
    words = describe_layout(plan.spec)
    if plan.spec.layout.marker or not (plan.marking or plan.verdict.marker):
        return words
    marker = "a marker in the data"
    return words.replace("no label", marker) if words.endswith("no label") else f"{words}, and {marker}"


@dataclass(frozen=True, eq=False)
class Variant:
    """One layout of a panel: its run for each seed, and their rows of the results on the reported split."""

    name: str
    runs: list[Run]
    rows: pd.DataFrame

    @property
    def description(self) -> str:
        return describe_input(self.runs[0].record)

    @property
    def plain_name(self) -> str:
        """For a sentence, such as "Case 8 (label, then a full stop)"."""
        if self.runs[0].spec.layout.marker:
            return "the data with its marker"
        name = f'the layout "{self.name}"' if self.runs[0].spec.case is None else self.name.replace("case-", "Case ")
        return f"{name[:-1]}; {self.description})" if name.endswith(")") else f"{name} ({self.description})"

    @property
    def train_only(self) -> tuple[str, ...]:
        return self.runs[0].spec.layout.train_only

    @property
    def marker(self) -> str:
        """What gives the label away in the data itself, if anything."""
        return self.runs[0].record.verdict.marker

    @property
    def measured_marker(self) -> str:
        """What its conditions and its swap are about, if they are about a marker."""
        marking = self.runs[0].record.marking
        return and_list(dict.fromkeys(marker["description"] for marker in marking["markers"])) if marking else ""

    @property
    def keeps_marker(self) -> bool:
        """Whether a marker of the data is still there when the run is scored."""
        return keeps_leak(self.runs[0].record) or pd.notna(self.mean.macro_f1_without_marker)

    @property
    def examined_on_marker(self) -> bool:
        """Whether it was trained elsewhere, and examined with a marker."""
        record = self.runs[0].record
        return record.fitting is None and record.marking is not None

    @cached_property
    def example(self) -> pd.DataFrame:
        """One input's tokens, in training and in evaluation."""
        return self.runs[0].table("alignment")

    @cached_property
    def conditions(self) -> Conditions | None:
        """For the first seed of a run that was measured on a marker, which then stands in the label's place."""
        return self.runs[0].conditions() if self.runs[0].record.marking else None

    @property
    def verdict(self) -> str:
        return self.runs[0].record.verdict.verdict

    @cached_property
    def outcome(self) -> str:
        """The seeds' common outcome, or a count of each."""
        counts = Counter(self.rows.outcome.fillna("no baseline")).most_common()
        return counts[0][0] if len(counts) == 1 else ", ".join(f"{count} {name}" for name, count in counts)

    @cached_property
    def mean(self) -> pd.Series:
        return self.rows[list(MEANS)].mean()

    def mean_score(self, split: str) -> float:
        """Macro-F1 over the seeds that were scored on the split; NaN if none was."""
        scores = [run.record.measures[split].macro_f1 for run in self.runs if split in run.record.measures]
        return pd.Series(scores, dtype=float).mean()


@dataclass(frozen=True, eq=False)
class Panel:
    """`title` names it in tables and files, and `plain_title` in sentences."""

    title: str
    variants: list[Variant]
    plain_title: str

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

    @property
    def further_splits(self) -> list[str]:
        """The further test sets that any of its runs was scored on."""
        splits = (split for variant in self.variants for run in variant.runs for split in run.record.measures)
        return [split for split in dict.fromkeys(splits) if split not in ("validation", "test")]

    @property
    def conditions(self) -> dict[str, Conditions]:
        """For each marker that its model was examined with, by a name for a row or a legend."""
        found = {variant.name: variant.conditions for variant in self.variants if variant.conditions}
        return {self.plain_title + f", {name}" * (len(found) > 1): own for name, own in found.items()}

    @property
    def only_markers(self) -> bool:
        return all(variant.examined_on_marker for variant in self.variants)

    def left_out(self, variant: Variant) -> list[str]:
        """The fields that the baseline reads and a safe layout does not, as when it has one half of a pair."""
        if self.excl is None or variant.verdict not in ("safe", "suspect") or not variant.runs[0].spec.layout.columns:
            return []
        whole, own = (one.example.get("field", pd.Series()).unique() for one in (self.excl, variant))
        if set(own) <= {"", CHOICES}:
            return ["the text" if field == "text" else field for field in whole if field not in ("", *own)]
        return [field for field in whole if field not in ("", "text", *own)]  # A column may be what `text` stands for.

    def narrowed_to(self, variant: Variant) -> "Panel":
        return replace(self, variants=[own for own in self.variants if own in (variant, self.excl)])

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
        layout = -1 if spec.is_baseline else len(CASES) if spec.case is None else spec.case
        within = layout, spec.layout.name, spec.layout.train, spec.read_at == "label", spec.seed, run.key
        return (
            run.record.data.name,
            spec.model,
            spec.head,
            spec.instruction != "none",
            run.record.data.rows.get("train", 0),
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
    plain_titles = told_apart([short_model(run.spec.model) for run in firsts], firsts, plain=True)
    return [
        Panel(
            title,
            [
                Variant(name, seeds, by_run.loc[[(run.key, run.split()) for run in seeds]])
                for name, seeds in zip(_numbered([_name(s[0]) for s in group.values()]), group.values(), strict=True)
            ],
            plain_title,
        )
        for title, plain_title, group in zip(titles, plain_titles, groups.values(), strict=True)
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
    moved = run.spec.read_at not in (None, usual) and run.spec.layout.shows_label
    return run.spec.layout.name + f" (read at {run.spec.read_at})" * moved


def _numbered(names: list[str]) -> list[str]:
    return [
        name if names.count(name) == 1 else f"{name} #{names[: at + 1].count(name)}" for at, name in enumerate(names)
    ]
