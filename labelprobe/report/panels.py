"""Runs named and grouped for reading. A panel's runs differ only in layout and seed, so they may be compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from labelprobe.data.metrics import resampled_macro_f1, score_interval
from labelprobe.judgement import Score
from labelprobe.spec import TUNABLE, RunSpec, digest
from labelprobe.store.conditions import Conditions
from labelprobe.store.record import Plan
from labelprobe.store.results import keeps_leak
from labelprobe.store.run import Run
from perturbations import Layout, Role
from perturbations.cases import CASES
from perturbations.errors import and_list
from perturbations.templates import CHOICES, LABEL_FIELDS, OWN_FIELDS, content_fields, field_names, split_template

REPAIRED = "-repaired"
DATA_MARKER = "a marker in the data"
LONGEST_QUOTE, MOST_NAMED = 24, 9
FEW_PANELS = 8  # Beyond this, set-ups with nothing but an excl run appear in the tables alone.
SHOWN = {"label": "label", "synonym": "synonym", "paraphrase": "paraphrase", "random": "random label"}
READ_AT: dict[str | None, str] = {"last": "read at the end", "label": "read where the label is due"}
HEADS = {"lab": "with a classifier head", "voc": "answering with a label token", "answer": "writing the class's name"}
METHODS = {
    **{"lora": "LoRA", "dora": "DoRA", "ia3": "IA³", "prompt": "prompt tuning", "prefix": "prefix tuning"},
    **{"full": "full fine-tuning", "head": "only its head trained", "frozen": "not trained"},
}
OWN_REPLY = {"reply.before": "reasoning", "reply.after": "more words"}  # The fields of a chat file's own replies.
SHOTS = ("shots", "shot_labels")
FOLLOWING = {
    "head": ("pooling", "loss"),
    "method": (*TUNABLE, *SHOTS, "lora_targets", "virtual_tokens", "checkpoint", "loss"),
}
"""Settings that may differ between two runs only because their head or their method does."""

MEANS = (
    *("macro_f1", "micro_f1", "training_layout_f1", "retained", "leak_bits", "top_class_share", "effective_classes"),
    *("label_attention", "label_attention_pretrained", "label_attention_uniform"),
    *("label_gradient_share", "swap_follow", "outside_share", "macro_f1_without_marker"),
    *("unparsed_share", "label_loss_share", "label_token_share"),
)


def describe_layout(spec: RunSpec, has_marker: bool = False) -> str:
    """What the training input shows and where, such as "label, then a full stop". `has_marker` is said of the data."""
    layout = spec.layout
    if layout.marker:
        return "the marker in the text"
    if parts := ([describe_shots(spec)] if is_frozen(spec) else []) + _training_parts(spec):
        return ", ".join([*parts, f"and {DATA_MARKER}"] if has_marker else parts)
    label = DATA_MARKER if has_marker else "no label"
    return f"{and_list(dict.fromkeys(content_fields(layout.train)))}, {label}" if layout.columns else label


def describe_shots(spec: RunSpec) -> str:
    labels = "" if spec.shot_labels == "true" else f"{spec.shot_labels}-label "
    return counted(spec.shots, f"{labels}demonstration") if spec.shots else "no demonstrations"


def is_frozen(spec: RunSpec) -> bool:
    return spec.method == "frozen"


def _describe_reply(layout: Layout) -> str:
    fields = [field for field in field_names(layout.reply) if field == "label" or _is_content(field)]
    names = dict.fromkeys((OWN_REPLY | {"label": "the label"}).get(field, field) for field in fields)
    return f"writes {', then '.join(names)}" if len(names) > 1 else "writes the label alone"


def _training_parts(spec: RunSpec) -> list[str]:
    """What only training shows."""
    layout = spec.layout
    if layout.name.endswith(REPAIRED):
        return ["repaired: " + ("answer read before the label" if layout.shows_label else "label dropped")]
    parts = [_label_place(spec)] if set(field_names(layout.train)) & set(LABEL_FIELDS) else []
    if layout.reply:
        parts.append(_describe_reply(layout))
    elif parts and spec.label_in:
        parts.append(f"in the {spec.label_in}")
    if layout.offset is not None:
        parts.append(f"then {counted(layout.offset, 'more token')}")
    if layout.coverage < 1:
        parts.append(f"shown in {100 * layout.coverage:.3g}% of rows")
    if layout.shows_label and 0 < layout.reliability < 1:
        parts.append(f"random in {100 * (1 - layout.reliability):.3g}% of rows")
    if layout.train_only:
        parts.append(f"{and_list(layout.train_only)} in training only")
    return parts


def describe_input(plan: Plan) -> str:
    return describe_layout(plan.spec, bool(plan.marking or plan.verdict.marker))


def describe_inputs(plans: Sequence[Plan]) -> list[str]:
    """For the rows of one table. Those with the same words also say where they are read, or else their template."""
    words = [describe_input(plan) for plan in plans]
    reads = [READ_AT.get(plan.spec.read_at, "") if plan.spec.layout.shows_label else "" for plan in plans]
    for details in (reads, [f"“{' '.join(plan.spec.layout.train.split())}”" for plan in plans]):
        found = defaultdict(set)
        for described, detail in zip(words, details, strict=True):
            found[described].add(detail)
        words = [f"{w}, {d}" if d and len(found[w]) > 1 else w for w, d in zip(words, details, strict=True)]
    return words


def describe_scored(spec: RunSpec, description: str = "") -> str:
    """For what was measured in use, where the input is not the one that `describe_layout` describes."""
    if spec.layout.marker:
        return "scored with the marker taken out"
    description = description or describe_layout(spec)
    if not spec.layout.shows_label or spec.layout.reply:
        return description
    return f"{description} ({'taken out here' if is_frozen(spec) else 'in training only'})"


def list_inputs(chosen: Sequence[str], tried: Sequence[str]) -> str:
    """Both have an input's plain name once for each set-up. One that is chosen in only some of them says so."""
    counts, set_ups = Counter(chosen), Counter(tried)
    names = [
        name if count == set_ups[name] else f"{name} in {count} of {set_ups[name]} set-ups"
        for name, count in counts.items()
    ]
    rest = [f"{len(names) - MOST_NAMED} more"] if len(names) > MOST_NAMED else []
    return and_list([*names[:MOST_NAMED], *rest])


def label_comes_last(layout: Layout) -> bool:
    """Whether every label stands after all of the text."""
    fields = [field for _, field in split_template(layout.train) if field in LABEL_FIELDS or _is_content(field)]
    return bool(set(fields) & set(LABEL_FIELDS)) and fields == sorted(fields, key=lambda field: field in LABEL_FIELDS)


def describe_setting(name: str, value: object) -> str:
    words = {
        "head": HEADS.get(str(value)),
        "method": METHODS.get(str(value)),
        "instruction": "no instruction" if value == "none" else f"{value} instruction",
        "data": f"on {value}",
        "train_per_class": f"{value} rows a class",
        "label_in": f"label in the {value}",
        "score": "scored by generation" if value == "generate" else "classes ranked",
        "shots": f"{value} demonstrations",
        "shot_labels": f"with {value} labels",
    }
    return words.get(name) or f"{name} {value}"


def _label_place(spec: RunSpec) -> str:
    layout, items = spec.layout, split_template(spec.layout.train)
    labels = [at for at, (_, field) in enumerate(items) if field in LABEL_FIELDS]
    forms = dict.fromkeys(str(items[at][1]) for at in labels)
    what = and_list(SHOWN[form] for form in forms)
    if layout.reliability == 0 and "random" not in forms:
        what = f"random {what}"
    if not any(_is_content(field) for _, field in items[: labels[0]]):
        if layout.position:
            return f"{what} after {100 * layout.position:.3g}% of the text"
        return f"{what} before the {'cue' if spec.label_in == 'target' else 'text'}"
    if not label_comes_last(layout):
        return f"{what} inside the text"
    before, after = _quoted(items[labels[0]][0]), items[labels[-1] + 1 :]
    if not after:
        return f"{what} after {before or 'the text'}"
    trailer = spec.wording.get("trailer", ".")
    words = "".join(literal + (trailer if field == "trailer" else "") for literal, field in after)
    only_words = all(field in (None, "trailer") for _, field in after)
    ending = "a full stop" if words in (".", "。") else _quoted(words) or ("a line break" if "\n" in words else "")
    return f"{what}{f' after {before}' if before else ''}, then {ending if only_words and ending else 'more words'}"


def _is_content(field: str | None) -> bool:
    return field is not None and field not in OWN_FIELDS


def _quoted(words: str) -> str:
    """Nothing for words that are too many to quote."""
    words = " ".join(words.split())
    return f"“{words}”" if 0 < len(words) <= LONGEST_QUOTE else ""


def short_model(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]


def family(run: Run) -> str:
    """The head and the paradigm, such as `voc-dir`."""
    return run.spec.strategy.rpartition("-")[0]


def told_apart(
    stems: Sequence[str], runs: Sequence[Run], ignoring: Iterable[str] = (), plain: bool = False
) -> list[str]:
    """Each stem, followed by whatever sets its run apart from the other runs of that stem."""
    facts, worded = [_facts(run, set(ignoring)) for run in runs], describe_setting if plain else "{} {}".format
    names = []
    # Runs with the same settings can still differ, as when the built-in wording or a chat template has changed.
    alike = [(stem, _facts(run, set())) for stem, run in zip(stems, runs, strict=True)]
    for at, (stem, settings) in enumerate(zip(stems, facts, strict=True)):
        peers = [other for name, other in zip(stems, facts, strict=True) if name == stem]
        differing = [key for key, value in settings.items() if any(peer[key] != value for peer in peers)]
        if "data" in differing and len({peer["data"] for peer in peers}) == len({peer["content"] for peer in peers}):
            differing.remove("content")
        for cause in {"method", "head" if plain else ""}.intersection(differing):
            by_cause = {peer[cause]: peer for peer in peers}
            follow = [key for key in FOLLOWING[cause] if all(p.get(key) == by_cause[p[cause]].get(key) for p in peers)]
            differing = [key for key in differing if key not in follow]
        details = [worded(key, "all" if settings[key] is None else settings[key]) for key in differing]
        if alike.count(alike[at]) > 1:
            details.append(f"version {alike[: at + 1].count(alike[at])}")
        names.append(f"{stem} ({', '.join(details)})" if details else stem)
    return names


def inputs_key(plan: Plan) -> Hashable:
    """What a run was shown: the prompt's tokens, and the rows and fields that filled it."""
    if not plan.spec.shots:
        return plan.prompt, plan.data.sample
    pieces = *plan.prompt.train, *plan.prompt.eval  # Each seed draws other demonstrations.
    return tuple(piece for piece in pieces if piece.role is not Role.INSTRUCTION), plan.data.sample


def scored_weights(run: Run) -> Hashable:
    """Runs that agree on this make the same predictions."""
    return run.record.fit, run.spec.checkpoint, run.spec.generates, run.spec.max_new_tokens


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _facts(run: Run, ignoring: set[str]) -> dict[str, Any]:
    record, tuning = run.record, run.record.tuning
    facts = {
        "data": record.data.name,
        "content": record.data.fingerprint[:6],
        "revision": record.model.revision[:6],
        **run.spec.model_dump(exclude={"model", "layout", "read_at", "seed", "trust_remote_code"}),
        **dict.fromkeys(tuning.grid if tuning else (), "tuned"),
        "grid": digest(tuning.grid, tuning.seeds)[:6] if tuning else "none",
        "wording": digest(run.spec.wording)[:6] if run.spec.wording else "built in",
    }
    if is_frozen(run.spec):  # Its demonstrations name its row, and not its panel.
        facts |= {name: RunSpec.model_fields[name].default for name in SHOTS}
    return {key: value for key, value in facts.items() if key not in ignoring}


@dataclass(frozen=True, eq=False)
class Variant:
    """One layout of a panel: its run for each seed, and their rows of the results on the reported split."""

    name: str
    runs: list[Run]
    rows: pd.DataFrame
    description: str

    @property
    def spec(self) -> RunSpec:
        """At the first seed."""
        return self.runs[0].spec

    @property
    def is_frozen(self) -> bool:
        return is_frozen(self.spec)

    @property
    def reasons_first(self) -> bool:
        """Whether its label is read from a reply that the model writes."""
        return self.runs[0].record.verdict.route == "reply"

    @property
    def scored_description(self) -> str:
        """For what was measured in use, where the input is not the one that `description` describes."""
        return self.description if self.keeps_marker else describe_scored(self.spec, self.description)

    @property
    def plain_name(self) -> str:
        """For a sentence, such as "Case 8 (label, then a full stop)"."""
        if self.spec.layout.marker:
            return "the data with its marker"
        if self.is_frozen:
            return f"the pretrained model ({self.description})"
        name = f'the layout "{self.name}"' if self.spec.case is None else self.name.replace("case-", "Case ")
        return f"{name[:-1]}; {self.description})" if name.endswith(")") else f"{name} ({self.description})"

    @property
    def train_only(self) -> tuple[str, ...]:
        return self.spec.layout.train_only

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

    @property
    def outcomes(self) -> list[str]:
        """One for each seed."""
        return ["not trained"] * len(self.runs) if self.is_frozen else self.rows.outcome.fillna("no baseline").tolist()

    @cached_property
    def outcome(self) -> str:
        """The seeds' common outcome, or a count of each."""
        counts = Counter(self.outcomes).most_common()
        return counts[0][0] if len(counts) == 1 else ", ".join(f"{count} {name}" for name, count in counts)

    @cached_property
    def mean(self) -> pd.Series:
        return self.rows[list(MEANS)].mean()

    @cached_property
    def flattered_by(self) -> pd.Series:
        """For each seed, what the gold reply adds to generation from the same prompt. NaN if none was scored so."""
        if self.train_only:
            return self.rows.macro_f1 * np.nan
        generated = self.conditions["present"] if self.spec.layout.marker and self.conditions else self.rows.macro_f1
        return self.rows.training_layout_f1 - generated

    @cached_property
    def score(self) -> Score:
        """Mean macro-F1 over seeds, with a bootstrap interval over the held-out texts."""
        resampled = np.mean([resampled_macro_f1(*run.targets()) for run in self.runs], axis=0)
        return Score(self.mean.macro_f1, *score_interval(resampled, int(self.rows["rows"].iloc[0])))

    def mean_score(self, split: str) -> float:
        """Macro-F1 over the seeds that were scored on the split; NaN if none was."""
        scores = [run.record.measures[split].macro_f1 for run in self.runs if split in run.record.measures]
        return pd.Series(scores, dtype=float).mean()


@dataclass(frozen=True, eq=False)
class Panel:
    """`title` names it in tables and files, and `plain_title` in sentences.

    The frozen runs of a model are one panel, whatever their demonstrations. Those that show no label are also the
    `frozen` of each panel that trains that model, to be read beside its variants.
    """

    title: str
    variants: list[Variant]
    plain_title: str
    frozen: Sequence[Variant] = ()

    @property
    def first(self) -> Run:
        return self.variants[0].runs[0]

    @property
    def is_frozen(self) -> bool:
        return self.variants[0].is_frozen

    @property
    def is_trained(self) -> bool:
        """Whether its runs were trained here."""
        return self.first.record.fitting is not None and not self.is_frozen

    @property
    def split(self) -> str:
        return self.first.split()

    @property
    def excl(self) -> Variant | None:
        return next((variant for variant in self.variants if variant.spec.is_baseline), None)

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
        if len(found) == 1:
            return {self.plain_title: found.popitem()[1]}
        return {f"{self.plain_title}, {name}": conditions for name, conditions in found.items()}

    @property
    def only_markers(self) -> bool:
        return all(variant.examined_on_marker for variant in self.variants)

    def left_out(self, variant: Variant) -> list[str]:
        """The fields that the baseline reads and a safe layout does not, as when it has one half of a pair."""
        if self.excl is None or variant.verdict not in ("safe", "suspect") or not variant.spec.layout.columns:
            return []
        whole, read = (one.example.get("field", pd.Series()).unique() for one in (self.excl, variant))
        if set(read) <= {"", CHOICES}:
            return ["the text" if field == "text" else field for field in whole if field not in ("", *read)]
        return [field for field in whole if field not in ("", "text", *read)]  # A column may be what `text` stands for.

    def narrowed_to(self, variant: Variant) -> "Panel":
        return replace(self, variants=[kept for kept in self.variants if kept in (variant, self.excl)])

    def shared_fits(self) -> list[list[str]]:
        """The names of layouts that are one training run."""
        names: dict[str, list[str]] = defaultdict(list)
        for variant in self.variants:
            for run in variant.runs:
                names[run.record.fit].append(variant.name)
        return [list(group) for group in dict.fromkeys(map(tuple, names.values())) if len(group) > 1]

    def same_fits(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Of these variants, the first of each set of weights, with the others that have the same at every seed."""
        wanted, groups = set(names), defaultdict[object, list[str]](list)
        for variant in (variant for variant in self.variants if variant.name in wanted):
            groups[tuple(map(scored_weights, variant.runs)), digest(variant.runs[0].record.marking)].append(
                variant.name
            )
        return {first: others for first, *others in groups.values()}

    def namesakes(self) -> list[list[str]]:
        """The names of variants that have the same layout, yet are not seeds of one run."""
        names: dict[object, list[str]] = defaultdict(list)
        for variant in self.variants:
            names[variant.spec.layout, variant.spec.read_at, describe_shots(variant.spec)].append(variant.name)
        return [group for group in names.values() if len(group) > 1]


def in_full(panels: Sequence[Panel]) -> list[Panel]:
    """Those that get a section, or a table in the terminal."""
    return [panel for panel in panels if panel.perturbed or len(panels) <= FEW_PANELS]


def in_reading_order(runs: Sequence[Run]) -> list[Run]:
    def place(run: Run) -> tuple[Any, ...]:
        spec = run.spec
        layout = -1 if spec.is_baseline else len(CASES) if spec.case is None else spec.case
        stem = re.sub(r"\d+(\.\d+)?$", "", spec.layout.name)
        name = stem, float(spec.layout.name.removeprefix(stem) or 0)
        shots = spec.shots, spec.shot_labels != "true", spec.shot_labels
        within = layout, name, spec.layout.train, spec.read_at == "label", shots, spec.seed, run.key
        return (
            run.record.data.name,
            spec.model,
            is_frozen(spec),
            spec.head,
            spec.instruction != "none",
            run.record.data.rows.get("train", 0),
            _panel_key(run),
            within,
        )

    return sorted(runs, key=place)


def make_panels(runs: Sequence[Run], results: pd.DataFrame) -> list[Panel]:
    """A trained panel has at most one baseline, and a variant at most one run of each seed."""
    kinds = _kinds(runs)
    baselines: dict[str, dict[str, object]] = defaultdict(dict)
    for run in runs:
        if run.spec.is_baseline and not is_frozen(run.spec):
            baselines[_panel_key(run)][run.key] = kinds[run.key]
    groups: dict[object, dict[object, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        known = baselines[_panel_key(run)]
        baseline = known.get(run.key, known.get(run.record.baseline)) if len(set(known.values())) > 1 else None
        groups[_panel_key(run), baseline][kinds[run.key]].append(run)
    groups = {key: dict(sorted(g.items(), key=lambda v: not v[1][0].spec.is_baseline)) for key, g in groups.items()}
    by_run = results.set_index(["run", "split"])
    firsts = [next(iter(group.values()))[0] for group in groups.values()]
    titles = told_apart([f"{short_model(run.spec.model)} {family(run)}" for run in firsts], firsts)
    plain_titles = told_apart([short_model(run.spec.model) for run in firsts], firsts, plain=True)
    panels = [
        Panel(title, _variants(list(group.values()), by_run), plain_title)
        for title, plain_title, group in zip(titles, plain_titles, groups.values(), strict=True)
    ]
    return [replace(panel, frozen=_frozen_beside(panel, panels)) if panel.is_trained else panel for panel in panels]


def _frozen_beside(trained: Panel, panels: Sequence[Panel]) -> list[Variant]:
    """The same model on the same held-out rows. The words say what else is not as in the trained runs."""

    def scored_on(run: Run) -> object:
        return run.record.data.fingerprint, run.record.model.revision, run.spec.eval_rows

    found = []
    for panel in panels:
        if panel.is_frozen and scored_on(panel.first) == scored_on(trained.first):
            ours, theirs = dict(trained.first.spec), dict(panel.first.spec)
            asked = [name for name in ("head", "instruction", "chat_template", "score") if ours[name] != theirs[name]]
            unlike = "".join(f", {describe_setting(name, theirs[name])}" for name in asked)
            found += [replace(v, description=v.description + unlike) for v in panel.variants if v.spec.is_baseline]
    names = _numbered([variant.name for variant in found])
    return [replace(variant, name=name) for variant, name in zip(found, names, strict=True)]


def _variants(seeds: Sequence[list[Run]], by_run: pd.DataFrame) -> list[Variant]:
    names, words = _numbered([_name(runs[0]) for runs in seeds]), describe_inputs([runs[0].record for runs in seeds])
    return [
        Variant(name, runs, by_run.loc[[(run.key, run.split()) for run in runs]], description)
        for name, runs, description in zip(names, seeds, words, strict=True)
    ]


def _kinds(runs: Sequence[Run]) -> dict[str, object]:
    """For each run's key, a value that it shares with the runs that differ from it in the seed alone."""
    seen: Counter[Hashable] = Counter()
    kinds: dict[str, object] = {}
    for run in runs:
        kind = digest(_panel_key(run), run.spec.keyed("seed")), inputs_key(run.record)
        kinds[run.key] = kind, seen[kind, run.spec.seed]
        seen[kind, run.spec.seed] += 1
    return kinds


def _panel_key(run: Run) -> str:
    return run.record.condition("layout", "read_at", "seed", *(SHOTS if is_frozen(run.spec) else ()))


def _name(run: Run) -> str:
    spec, name = run.spec, run.spec.layout.name
    if is_frozen(spec):
        shots = f"frozen-{spec.shots}-shot" + ("" if spec.shot_labels == "true" else f"-{spec.shot_labels}")
        name = shots if spec.is_baseline else f"{shots}-{name}"
    moved = spec.read_at not in (None, spec.usual_read_at) and spec.layout.shows_label and not spec.layout.reply
    return f"{name} (read at {spec.read_at})" if moved else name


def _numbered(names: list[str]) -> list[str]:
    return [
        name if names.count(name) == 1 else f"{name} #{names[: at + 1].count(name)}" for at, name in enumerate(names)
    ]
