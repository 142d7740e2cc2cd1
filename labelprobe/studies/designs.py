"""The specs of the two built-in studies: the Cases, and the eight strategies."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from os import PathLike
from typing import Any

from labelprobe.models.heads import HEADS
from labelprobe.spec import RunSpec
from perturbations import CASES, InputError, Layout
from perturbations.cases import DESCRIPTIONS
from perturbations.errors import listing
from perturbations.wording import read_wording

STRATEGIES = tuple(map("-".join, product(("lab", "voc"), ("dir", "inst"), ("excl", "incl"))))


def perturb_specs(
    models: str | Sequence[str],
    head: str | None,
    strategies: Sequence[str] | None,
    cases: Iterable[int] | None,
    layouts: Sequence[Layout],
    seeds: Iterable[int],
    settings: Mapping[str, Any],
) -> list[RunSpec]:
    """The Cases and a user's layouts, each beside its `excl` baseline."""
    numbers = _several(cases) if cases is not None else [] if layouts else range(len(CASES))
    if unknown := [number for number in numbers if number not in range(len(CASES))]:
        raise InputError(f"There is no Case {unknown[0]}. The Cases are 0 to {len(CASES) - 1}.")
    own = _several(layouts)
    if not all(isinstance(layout, Layout) for layout in own):
        raise InputError('layouts takes Layout objects, such as Layout("mine", "{text} Answer: {label}").')
    names = [layout.name.casefold() for layout in own if layout not in CASES]
    if taken := [name for name in names if name in DESCRIPTIONS or names.count(name) > 1]:
        raise InputError(f'The layout name "{taken[0]}" is taken. Give each layout a name of its own.')
    shown = [*(CASES[number] for number in numbers), *own]
    if strategies is None:
        paradigm = "dir" if settings.get("instruction", "none") == "none" else "inst"
        strategies, head = [f"{name}-{paradigm}-incl" for name in _heads(head or "voc")], None
    variants = [
        (name, paradigm, layout)
        for name, paradigm, context in _parse(strategies, head)
        for layout in (HEADS[name].baseline, *(shown if context == "incl" else ()))
    ]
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
        raise InputError("--pooling is for the lab head. Add --head lab.")
    if specs[0].loss == "full-vocab" and heads == {"lab"}:
        raise InputError("--loss full-vocab is for the voc head. Add --head voc.")
    return specs


def _heads(name: str) -> tuple[str, ...]:
    return ("lab", "voc") if name == "both" else (HEADS[name].name,)


def _parse(strategies: Sequence[str], head: str | None) -> list[tuple[str, str, str]]:
    if head is not None:
        raise InputError("--strategies names the heads itself. Leave out --head.")
    known = {"-".join(parts): parts for parts in product(HEADS, ("dir", "inst"), ("excl", "incl"))}
    names = [str(name).strip().lower() for name in _several(strategies)]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no strategy {listing(unknown)}. Choose from {listing(known)}.")
    return [known[name] for name in names]


def _several(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
