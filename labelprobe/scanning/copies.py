"""Copies, as splits and scans alike mean them."""

from labelprobe.data.copies import copy_groups

__all__ = ["copy_groups"]
