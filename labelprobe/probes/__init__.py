"""TEMPORARY: experiments/measurements.py takes this package's place once nothing imports from it."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    return getattr(import_module("labelprobe.experiments.measurements"), name)
