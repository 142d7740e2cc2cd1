"""Measurements of a stored run. Each result has `.table` and `.plot()`.

The modules here turn a classifier and examples into tables. The public functions, which also load a run and keep
its tables, load from `labelprobe.api.measurements` on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from labelprobe.api.measurements import (
        ProbeResult,
        ablation,
        alignment,
        attention,
        attribution,
        confusion,
        knockout,
        linear_probe,
        logit_lens,
        onset,
        patching,
        reliability,
        repair,
    )

__all__ = [
    "ProbeResult",
    "ablation",
    "alignment",
    "attention",
    "attribution",
    "confusion",
    "knockout",
    "linear_probe",
    "logit_lens",
    "onset",
    "patching",
    "reliability",
    "repair",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("labelprobe.api.measurements"), name)
    raise AttributeError(f"module 'labelprobe.probes' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
