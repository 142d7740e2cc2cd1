"""Measurements of a stored run. Each result has `.table` and `.plot()`.

The modules here turn a classifier and examples into tables. The public functions, which also load a run and keep
its tables, load from `labelprobe.experiments.measurements` on first use: one for each deeper probe, and these.
"""

from importlib import import_module
from typing import Any

_OTHERS = ("ProbeResult", "alignment", "attention", "confusion", "reliability", "repair")


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name == "deeper" or name not in __dir__():
        raise AttributeError(f"module 'labelprobe.probes' has no attribute {name!r}")
    measurements = import_module("labelprobe.experiments.measurements")
    return getattr(measurements, name) if name in _OTHERS else measurements.deeper(name)


def __dir__() -> list[str]:
    return sorted([*_OTHERS, *import_module("labelprobe.probes.deeper").PROBES])
