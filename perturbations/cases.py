"""The layouts of Lyu et al.: the label-free baseline and Cases 0-8 (their Fig. 10)."""

from perturbations.layouts import Layout

BASELINE_NAME = "excl"
EVALUATION = "{text} {cue} {slot}"


def _appended(label: str) -> str:
    return "{text} {cue} " + label


def _prepended(label: str) -> str:
    # A line break, unlike a space, leaves the text's first token as it is in every other layout.
    return "{lead} " + label + "\n" + EVALUATION


CASES: tuple[Layout, ...] = (
    Layout("case-0", _appended("{label}"), EVALUATION),
    Layout("case-1", _prepended("{label}"), EVALUATION),
    Layout("case-2", _appended("{label}"), EVALUATION, reliability=0.0),
    Layout("case-3", _prepended("{label}"), EVALUATION, reliability=0.0),
    Layout("case-4", _appended("{synonym}"), EVALUATION),
    Layout("case-5", _prepended("{synonym}"), EVALUATION),
    Layout("case-6", _appended("{paraphrase}"), EVALUATION),
    Layout("case-7", _prepended("{paraphrase}"), EVALUATION),
    Layout("case-8", _appended("{label}{trailer}"), EVALUATION),
)


def baseline(head: str) -> Layout:
    """The `excl` layout. A `lab` head fills no slot, so it gets the bare text."""
    return Layout(BASELINE_NAME, "{text}" if head == "lab" else EVALUATION)


def case_number(layout: Layout) -> int | None:
    return CASES.index(layout) if layout in CASES else None


def is_from_case(layout: Layout) -> bool:
    """Whether it is a Case, or one that a sweep has varied."""
    return any(
        layout == case or (layout.train == case.train and layout.name.startswith(f"{case.name}-")) for case in CASES
    )
