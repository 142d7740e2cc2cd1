"""Moved."""

from labelprobe.scanning.evidence import measure as measure
