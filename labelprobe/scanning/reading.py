"""Moved."""

from labelprobe.data.loading import TICKETS as TICKETS
