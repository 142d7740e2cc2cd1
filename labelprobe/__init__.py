"""Find, measure and cure the label in a training input. Names load on first use, so importing is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labelprobe import probes
    from labelprobe.analysis.proof import Proof
    from labelprobe.analysis.repair import Repair
    from labelprobe.api.auditing import audit
    from labelprobe.api.probing import probe
    from labelprobe.api.repairing import prove
    from labelprobe.api.scanning import load_mend, scan
    from labelprobe.api.stored import load_classifier, load_run, load_study, predict
    from labelprobe.api.training import matrix, perturb, run
    from labelprobe.auditing.callback import AuditCallback
    from labelprobe.auditing.result import Audit
    from labelprobe.data.held_out import load_held_out
    from labelprobe.data.loading import load_task
    from labelprobe.data.task import Example, Task
    from labelprobe.examining.examine import examine
    from labelprobe.examining.repair import repair
    from labelprobe.scanning.mending import Mend
    from labelprobe.scanning.reading import TICKETS
    from labelprobe.scanning.result import Scan
    from labelprobe.spec import RunSpec
    from labelprobe.store.conditions import Conditions
    from labelprobe.store.run import Run
    from labelprobe.studies.preview import Preview
    from labelprobe.studies.study import Study
    from perturbations import InputError

_HOMES = {
    "Audit": "labelprobe.auditing.result",
    "AuditCallback": "labelprobe.auditing.callback",
    "Conditions": "labelprobe.store.conditions",
    "Example": "labelprobe.data.task",
    "InputError": "perturbations",
    "Mend": "labelprobe.scanning.mending",
    "Preview": "labelprobe.studies.preview",
    "Proof": "labelprobe.analysis.proof",
    "Repair": "labelprobe.analysis.repair",
    "Run": "labelprobe.store.run",
    "RunSpec": "labelprobe.spec",
    "Scan": "labelprobe.scanning.result",
    "Study": "labelprobe.studies.study",
    "TICKETS": "labelprobe.scanning.reading",
    "Task": "labelprobe.data.task",
    "audit": "labelprobe.api.auditing",
    "examine": "labelprobe.examining.examine",
    "load_classifier": "labelprobe.api.stored",
    "load_held_out": "labelprobe.data.held_out",
    "load_mend": "labelprobe.api.scanning",
    "load_run": "labelprobe.api.stored",
    "load_study": "labelprobe.api.stored",
    "load_task": "labelprobe.data.loading",
    "matrix": "labelprobe.api.training",
    "perturb": "labelprobe.api.training",
    "predict": "labelprobe.api.stored",
    "probe": "labelprobe.api.probing",
    "prove": "labelprobe.api.repairing",
    "repair": "labelprobe.examining.repair",
    "run": "labelprobe.api.training",
    "scan": "labelprobe.api.scanning",
}
__all__ = sorted([*_HOMES, "probes"])


def __getattr__(name: str) -> Any:
    if name == "probes":
        return import_module("labelprobe.probes")
    if name == "__version__":
        return import_module("importlib.metadata").version("labelprobe")
    if name in __all__:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'labelprobe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
