"""Moved."""

from labelprobe.scanning.markers import FINAL_PUNCTUATION as FINAL_PUNCTUATION
from labelprobe.scanning.markers import FINAL_SPACE as FINAL_SPACE
from labelprobe.scanning.markers import FIRST_SPACE as FIRST_SPACE
from labelprobe.scanning.markers import PatternMarker as PatternMarker
