"""Mechanistic analysis of label-appended supervision. Names load on first use, so importing is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labelprobe import probes
    from labelprobe.api import load_classifier, load_run, load_study, matrix, perturb, predict
    from labelprobe.data.loading import load_task
    from labelprobe.data.task import Task
    from labelprobe.spec import RunSpec
    from labelprobe.store.run import Run
    from labelprobe.studies.preview import Preview
    from labelprobe.studies.study import Study
    from perturbations import InputError

__all__ = [
    "InputError",
    "Preview",
    "Run",
    "RunSpec",
    "Study",
    "Task",
    "load_classifier",
    "load_run",
    "load_study",
    "load_task",
    "matrix",
    "perturb",
    "predict",
    "probes",
]

_HOMES = {
    "InputError": "perturbations",
    "Preview": "labelprobe.studies.preview",
    "Run": "labelprobe.store.run",
    "RunSpec": "labelprobe.spec",
    "Study": "labelprobe.studies.study",
    "Task": "labelprobe.data.task",
    "load_task": "labelprobe.data.loading",
}


def __getattr__(name: str) -> Any:
    if name == "probes":
        return import_module("labelprobe.probes")
    if name == "__version__":
        return import_module("importlib.metadata").version("labelprobe")
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "labelprobe.api")), name)
    raise AttributeError(f"module 'labelprobe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
