"""TEMPORARY"""

from labelprobe.experiments.probe import probe_runs as probe_runs
