"""Moved."""

from labelprobe.scanning.candidates import marker_from_column as marker_from_column
from labelprobe.scanning.candidates import marker_from_pattern as marker_from_pattern
