"""The three measurements of a stored run. Each result has `.table` and `.plot()`."""

from labelprobe.probes.results import ProbeResult, alignment, attention, confusion

__all__ = ["ProbeResult", "alignment", "attention", "confusion"]
