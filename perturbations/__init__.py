"""Where a label is written into an input, and in what form. Plain Python, usable alone."""

from perturbations.cases import CASES, baseline
from perturbations.errors import InputError
from perturbations.forms import LabelForms, choose_forms
from perturbations.layouts import Layout, draw_shown
from perturbations.templates import Role, Segment
from perturbations.wording import Wording

__all__ = [
    "CASES",
    "InputError",
    "LabelForms",
    "Layout",
    "Role",
    "Segment",
    "Wording",
    "baseline",
    "choose_forms",
    "draw_shown",
]
