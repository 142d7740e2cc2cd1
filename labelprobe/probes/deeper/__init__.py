"""TEMPORARY"""

from labelprobe.probing import PROBES as PROBES
from labelprobe.probing import probe_names as probe_names
