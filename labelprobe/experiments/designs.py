"""The specs of a study: the Cases, the eight strategies, or a study file, which docs/studies.md describes."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from labelprobe.models.heads import HEADS
from labelprobe.spec import DEFAULT_MODEL, TUNABLE, RunSpec
from labelprobe.store.record import About, Published
from perturbations import CASES, InputError, Layout
from perturbations.cases import BASELINE_NAME
from perturbations.errors import listing, option, read_toml
from perturbations.sweeps import sweep_layouts
from perturbations.wording import read_wording

STRATEGIES = tuple(map("-".join, product(("lab", "voc"), ("dir", "inst"), ("excl", "incl"))))

Alternatives = Annotated[list[Any], Field(min_length=1)]
Names = Annotated[list[str], Field(min_length=1)]
ELSEWHERE = {
    "model": "Use models = [...].",
    "seed": "Use seeds = [...].",
    "head": "Use strategies = [...].",
    "layout": "Use cases = [...] or [[layouts]].",
    "trust_remote_code": "A study file cannot allow code to run. Allow it in the command, or in the call.",
}


def perturb_specs(
    models: str | Sequence[str],
    head: str | None,
    strategies: Sequence[str] | None,
    cases: Iterable[int] | None,
    layouts: Sequence[Layout],
    seeds: Iterable[int],
    settings: Mapping[str, Any],
    sweep: Mapping[str, Iterable[float]] | None = None,
) -> list[RunSpec]:
    """The Cases and a user's layouts, or their sweeps, each beside its `excl` baseline.

    The Cases differ in what is trained on, so a frozen model gets only those that are asked for.
    """
    has_default = layouts or sweep or settings.get("method") == "frozen"
    numbers = _several(cases) if cases is not None else [] if has_default else range(len(CASES))
    if unknown := [number for number in numbers if number not in range(len(CASES))]:
        raise InputError(f"There is no Case {unknown[0]}. The Cases are 0 to {len(CASES) - 1}.")
    layouts = _several(layouts)
    if not all(isinstance(layout, Layout) for layout in layouts):
        raise InputError('layouts takes Layout objects, such as Layout("mine", "{text} Answer: {label}").')
    names = [layout.name.casefold() for layout in layouts if layout not in CASES]
    built_in = {BASELINE_NAME, *(case.name for case in CASES)}
    if taken := [name for name in names if name in built_in or names.count(name) > 1]:
        raise InputError(f'The layout name "{taken[0]}" is taken. Give each layout a name of its own.')
    shown = sweep_layouts([*(CASES[number] for number in numbers), *layouts], sweep or {})
    has_replies = any(layout.reply for layout in shown)
    if strategies is None:
        paradigm = "dir" if settings.get("instruction", "none") == "none" else "inst"
        heads = _heads(head or ("answer" if has_replies else "voc"))
        strategies, head = [f"{name}-{paradigm}-incl" for name in heads], None
    variants = [
        (name, paradigm, layout)
        for name, paradigm, context in _parse(strategies, head)
        for layout in (HEADS[name].baseline, *(shown if context == "incl" else ()))
        if HEADS[name].fills_slot or not layout.reply
    ]
    if has_replies and not any(layout.reply for *_, layout in variants):
        raise InputError(f"A reply needs a head that writes. Use {option('head', 'answer')} or voc.")
    return _specs(models, variants, seeds, settings)


def matrix_specs(
    models: str | Sequence[str],
    head: str | None,
    strategies: Sequence[str] | None,
    seeds: Iterable[int],
    settings: Mapping[str, Any],
) -> list[RunSpec]:
    """The paper's Table 1, scored at the best checkpoint as the paper does."""
    chosen = product(_heads(head or "both"), ("dir", "inst"), ("excl", "incl"))
    variants = [
        (name, paradigm, CASES[0] if context == "incl" else HEADS[name].baseline)
        for name, paradigm, context in (chosen if strategies is None else _parse(strategies, head))
    ]
    return _specs(models, variants, seeds, {"checkpoint": "best", **settings})


def _specs(
    models: str | Sequence[str],
    variants: list[tuple[str, str, Layout]],
    seeds: Iterable[int],
    settings: Mapping[str, Any],
) -> list[RunSpec]:
    settings = dict(settings)
    for single, several in (("seed", "seeds"), ("layout", "layouts")):
        if single in settings:
            raise InputError(f"A study takes {several}=[...], not {single}=.")
    if isinstance(settings.get("wording"), str | PathLike):
        settings["wording"] = read_wording(settings["wording"])
    style = settings.pop("instruction", "none")
    styles = {"dir": "none", "inst": "list" if style == "none" else style}
    specs = [
        RunSpec.checked(
            {
                **settings,
                "model": str(model),
                "seed": seed,
                "head": head,
                "instruction": styles[paradigm],
                "layout": layout,
            }
        )
        for model, seed, (head, paradigm, layout) in product(_several(models), _several(seeds), variants)
    ]
    if not specs:
        raise InputError("There is nothing to run: give at least one model, strategy and seed.")
    heads = {spec.head for spec in specs}
    if specs[0].pooling and "lab" not in heads:
        raise InputError(f"{option('pooling')} is for the lab head. Add {option('head', 'lab')}.")
    if specs[0].loss == "full-vocab" and heads == {"lab"}:
        raise InputError(f"{option('loss', 'full-vocab')} is for the voc head. Add {option('head', 'voc')}.")
    if specs[0].dtype == "float16":
        raise InputError(f"Gradients underflow in float16. Use {option('dtype', 'bfloat16')} or float32.")
    if specs[0].shot_labels != "true" and not specs[0].shots and "shots" not in settings:
        raise InputError(f"{option('shot_labels')} is for demonstrations. Add {option('shots')} with their number.")
    if specs[0].score == "generate" and "lab" in heads:
        if heads == {"lab"}:
            raise InputError(f"{option('score', 'generate')} needs a head that writes: voc or answer.")
        specs = [spec.model_copy(update={"score": "rank"}) if spec.head == "lab" else spec for spec in specs]
    return specs


def _heads(name: str) -> tuple[str, ...]:
    return ("lab", "voc") if name == "both" else (HEADS[name].name,)


def _parse(strategies: Sequence[str], head: str | None) -> list[tuple[str, str, str]]:
    if head is not None:
        raise InputError(f"{option('strategies')} names the heads itself. Leave out {option('head')}.")
    known = {"-".join(parts): parts for parts in product(HEADS, ("dir", "inst"), ("excl", "incl"))}
    names = [str(name).strip().lower() for name in _several(strategies)]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no strategy {listing(unknown)}. Choose from {listing(known)}.")
    return [known[name] for name in names]


def _several(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class DataEntry(_Table):
    """`models`, `wording` and `settings` replace the study's own for this data set."""

    source: str | None = None
    name: str | None = None
    config: str | None = None
    text_column: str | Names | None = None
    label_column: str | Names | None = None
    label_from: str | None = None
    no_header: bool = False
    class_names: list[str] | dict[str, str] | None = None
    label_separator: str | None = None
    encoding: str | None = None
    choices_column: str | Names | None = None
    gold_form: str | None = None
    answer_pattern: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    also_eval: dict[str, str] = {}
    models: Names | None = None
    wording: str | dict[str, Any] | None = None
    settings: dict[str, Any] = {}

    @property
    def reading(self) -> dict[str, Any]:
        """The arguments of `load_task`."""
        return self.model_dump(exclude={"source", "name", "models", "wording", "settings"})


class LayoutEntry(_Table):
    name: str
    train: str = "{text}"
    eval: str = ""
    reliability: float = 1.0
    reply: str = ""
    coverage: float = 1.0
    offset: int | None = None
    position: float | None = None

    def layout(self) -> Layout:
        return Layout(**self.model_dump())


class Statistics(_Table):
    alpha: float = Field(default=About().alpha, gt=0, lt=1)
    margin: float = Field(default=About().margin, gt=0, lt=1)


class StudyFile(_Table):
    title: str = ""
    data: Annotated[list[DataEntry], Field(min_length=1)] = [DataEntry()]
    models: Names = [DEFAULT_MODEL]
    strategies: Names = list(STRATEGIES)
    cases: list[int] | None = None
    layouts: list[LayoutEntry] = []
    own_replies: bool = False
    sweep: dict[str, Alternatives] = {}
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1)] = [42]
    settings: dict[str, Any] = {}
    vary: dict[str, Alternatives] = {}
    grid: dict[str, Alternatives] = {}
    tuning: Literal["all-seeds", "first-seed"] = "all-seeds"
    statistics: Statistics = Statistics()
    published: str | None = None

    def specs(
        self,
        entry: DataEntry,
        folder: Path,
        models: Sequence[str],
        trust_remote_code: bool,
        replies: Layout | None = None,
    ) -> list[RunSpec]:
        """One data set's runs, before any grid. Paths count from `folder`. `replies` is the layout of its own."""
        layouts = [written.layout() for written in self.layouts] + ([replies] if replies else [])
        # A chat's replies name their class, as only the answer head does.
        strategies = ["answer-dir-incl"] if replies and "strategies" not in self.model_fields_set else self.strategies
        cases = [0] if self.cases is None and not layouts and not self.sweep else self.cases or []
        names = list(models) or [beside(folder, name) for name in entry.models or self.models]
        wording = {} if entry.wording is None else {"wording": entry.wording}
        specs = []
        for values in product(*self.vary.values()):
            settings = {"checkpoint": "best", **self.settings, **entry.settings, **wording}
            settings |= {name: _setting(name, value) for name, value in zip(self.vary, values, strict=True)}
            if isinstance(settings.get("wording"), str):
                settings["wording"] = folder / settings["wording"]
            settings["trust_remote_code"] = trust_remote_code
            seeds = dict.fromkeys(self.seeds)
            specs += perturb_specs(names, None, strategies, cases, layouts, seeds, settings, self.sweep)
        return specs

    def checked_grid(self) -> dict[str, tuple[Any, ...]]:
        """The grid's values as RunSpec holds them, each once."""
        return {
            name: tuple(dict.fromkeys(getattr(RunSpec(**{name: value}), name) for value in values))
            for name, values in self.grid.items()
        }

    def published_figures(self, folder: Path) -> list[Published]:
        if self.published is None:
            return []
        try:
            rows = pd.read_csv(folder / self.published, dtype=str, keep_default_na=False, encoding="utf-8-sig")
            return [Published(**{k: v.strip() for k, v in row.items() if v}) for row in rows.to_dict("records")]
        except ValidationError as error:
            raise InputError(f"published: {self.published}: {_faults(error)}") from error
        except (OSError, ValueError) as error:
            raise InputError(f"published: cannot read {self.published}: {error}") from error


def read_study(source: str | Path | Mapping[str, Any]) -> StudyFile:
    """A checked study, from a TOML file or a mapping of the same keys."""
    place = "The study" if isinstance(source, Mapping) else str(source)
    keys = source if isinstance(source, Mapping) else read_toml(source, "study")
    try:
        if not keys:
            raise InputError("It is empty. docs/studies.md has an example.")
        study = StudyFile.model_validate(dict(keys))
        _check(study)
    except ValidationError as error:
        raise InputError(f"{place}: {_faults(error)}") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return study


def beside(folder: Path, name: str) -> str:
    """A path from the study file's folder, if there is such a path; otherwise a Hub id, left as it is."""
    path = folder / Path(name).expanduser()
    return str(path) if path.exists() or name.startswith(".") else name


def _setting(name: str, value: Any) -> Any:
    return None if value == "all" and name in ("train_per_class", "eval_rows") else value


def _check(study: StudyFile) -> None:
    fixed = {"settings": study.settings} | {f"data[{at}].settings": e.settings for at, e in enumerate(study.data, 1)}
    tables = {place: {name: [value] for name, value in table.items()} for place, table in fixed.items()}
    seen: dict[str, str] = {}
    for place, table in (tables | {"vary": study.vary, "grid": study.grid}).items():
        for name, values in table.items():
            if name in ELSEWHERE:
                raise InputError(f"{place}.{name} does not belong there. {ELSEWHERE[name]}")
            if name in StudyFile.model_fields:
                raise InputError(f"{place}.{name} belongs at the top of the file, above the first [table].")
            if place == "grid" and name not in TUNABLE:
                raise InputError(f"grid.{name} cannot be tuned, only {listing(TUNABLE)}. Compare it under [vary].")
            if place in ("vary", "grid") and name in seen:
                raise InputError(f"{place}.{name} is also set in {seen[name]}. Keep one of them.")
            seen[name] = place
            for value in values:
                if name != "wording" or not isinstance(value, str):
                    _within(place, RunSpec.checked, {name: _setting(name, value) if place == "vary" else value})
    for at, layout in enumerate(study.layouts, 1):
        _within(f"layouts[{at}]", layout.layout)
    _within("strategies", perturb_specs, "model", None, study.strategies, [], [], [0], {})
    _within("cases", perturb_specs, "model", None, None, study.cases, [], [0], {})
    layouts = [*(CASES[number] for number in study.cases or ()), *(entry.layout() for entry in study.layouts)]
    _within("sweep", sweep_layouts, layouts, study.sweep)
    has_incl = any(name.strip().lower().endswith("incl") for name in study.strategies)
    if (layouts or study.sweep or study.own_replies) and not has_incl:
        raise InputError("cases and layouts take the place of incl, and strategies names none that ends in incl.")


def _within(place: str, check: Any, *arguments: Any) -> None:
    try:
        check(*arguments)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _faults(error: ValidationError) -> str:
    lines = []
    for fault in error.errors():
        parts = [part for part in fault["loc"] if "[" not in str(part) and part != "str"]
        key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
        hint = " A setting goes under [settings]." if parts[-1] in RunSpec.model_fields.keys() - ELSEWHERE else ""
        hint += f" {ELSEWHERE.get(str(parts[-1]), '')}".rstrip()
        lines.append(
            f"there is no key {key}.{hint}" if fault["type"] == "extra_forbidden" else f"{key}: {fault['msg']}."
        )
    return "\n".join(lines)
