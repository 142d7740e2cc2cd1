"""Find, measure and cure the label in a training input. Names load on first use, so importing is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labelprobe import probes
    from labelprobe.auditing.audit import AuditCallback, audit
    from labelprobe.auditing.result import Audit
    from labelprobe.data.loading import TICKETS, load_held_out, load_task
    from labelprobe.data.task import Example, Task
    from labelprobe.examining.examine import examine
    from labelprobe.examining.prove import prove
    from labelprobe.examining.repair import repair
    from labelprobe.examining.results import Proof, Repair
    from labelprobe.examining.watch import WatchCallback
    from labelprobe.experiments.perturb import matrix, perturb, run
    from labelprobe.experiments.predicting import load_classifier, predict
    from labelprobe.experiments.preview import Preview
    from labelprobe.experiments.probe import probe
    from labelprobe.experiments.study import Study, load_run, load_study
    from labelprobe.scanning.mending import Mend
    from labelprobe.scanning.result import Scan
    from labelprobe.scanning.scan import load_mend, scan
    from labelprobe.spec import RunSpec
    from labelprobe.store.conditions import Conditions
    from labelprobe.store.run import Run
    from perturbations import InputError

_HOMES = {
    "Audit": "labelprobe.auditing.result",
    "AuditCallback": "labelprobe.auditing.audit",
    "Conditions": "labelprobe.store.conditions",
    "Example": "labelprobe.data.task",
    "InputError": "perturbations",
    "Mend": "labelprobe.scanning.mending",
    "Preview": "labelprobe.experiments.preview",
    "Proof": "labelprobe.examining.results",
    "Repair": "labelprobe.examining.results",
    "Run": "labelprobe.store.run",
    "RunSpec": "labelprobe.spec",
    "Scan": "labelprobe.scanning.result",
    "Study": "labelprobe.experiments.study",
    "TICKETS": "labelprobe.data.loading",
    "Task": "labelprobe.data.task",
    "WatchCallback": "labelprobe.examining.watch",
    "audit": "labelprobe.auditing.audit",
    "examine": "labelprobe.examining.examine",
    "load_classifier": "labelprobe.experiments.predicting",
    "load_held_out": "labelprobe.data.loading",
    "load_mend": "labelprobe.scanning.scan",
    "load_run": "labelprobe.experiments.study",
    "load_study": "labelprobe.experiments.study",
    "load_task": "labelprobe.data.loading",
    "matrix": "labelprobe.experiments.perturb",
    "perturb": "labelprobe.experiments.perturb",
    "predict": "labelprobe.experiments.predicting",
    "probe": "labelprobe.experiments.probe",
    "prove": "labelprobe.examining.prove",
    "repair": "labelprobe.examining.repair",
    "run": "labelprobe.experiments.perturb",
    "scan": "labelprobe.scanning.scan",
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
