"""Moved."""

from labelprobe.scanning.characters import is_prose_mark as is_prose_mark
from labelprobe.scanning.markers import CapitalsMarker as CapitalsMarker
from labelprobe.scanning.markers import CaseMarker as CaseMarker
from labelprobe.scanning.markers import ColumnMarker as ColumnMarker
from labelprobe.scanning.markers import EchoMarker as EchoMarker
from labelprobe.scanning.markers import JointMarker as JointMarker
from labelprobe.scanning.markers import SpellingMarker as SpellingMarker
