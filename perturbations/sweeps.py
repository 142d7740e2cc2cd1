"""Sweeps: one layout at several values of its offset, position, reliability or coverage."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real

from perturbations.cases import CASES
from perturbations.errors import InputError, listing
from perturbations.layouts import NEEDS, Layout

# Each with the layout that it varies unless others are given. Case 1 is seen by every kind of model.
SWEEPS = {"offset": CASES[0], "position": CASES[1], "reliability": CASES[1], "coverage": CASES[1]}


def swept(layout: Layout, name: str, value: float) -> Layout:
    """The layout with this value, under a name that says so. Where that is one of the Cases, it is that Case."""
    varied = replace(layout, **{name: value})  # type: ignore[arg-type]
    if same := [known for known in (layout, *CASES) if replace(known, name=layout.name) == varied]:
        return same[0]
    return replace(varied, name=f"{layout.name}-{'r' if name == 'reliability' else f'{name}-'}{value:g}")


def curve_of(layout: Layout, name: str) -> Layout | None:
    """What the points of one curve have in common, or None if the layout has no such value."""
    if getattr(layout, name) is None or not layout.can_vary(name):
        return None
    return replace(layout, name=name, **{name: getattr(Layout, name)})


def sweep_layouts(layouts: Sequence[Layout], sweep: Mapping[str, Iterable[float]]) -> list[Layout]:
    """Each sweep's points, one sweep at a time, in place of the layouts that it applies to."""
    points, varied = [], set[Layout]()
    for name, given in sweep.items():
        if name not in SWEEPS:
            raise InputError(f'There is no sweep "{name}". Choose from {listing(SWEEPS)}.')
        values = list(given) if isinstance(given, Iterable) else [given]
        if not values or not all(isinstance(value, Real) and not isinstance(value, bool) for value in values):
            raise InputError(f"A sweep of {name} takes a list of numbers, not {given!r}.")
        if not (fitting := [layout for layout in layouts or [SWEEPS[name]] if layout.can_vary(name)]):
            names = listing(layout.name for layout in layouts)
            raise InputError(f"A sweep of {name} needs {NEEDS[name]}, and there is none in {names}.")
        points += [swept(layout, name, value) for layout in fitting for value in values]
        varied.update(fitting)
    return list(dict.fromkeys([*(layout for layout in layouts if layout not in varied), *points]))
