"""TEMPORARY"""

from labelprobe.probing.probe import ProbeOptions as ProbeOptions
