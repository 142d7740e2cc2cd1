"""Moved."""

from labelprobe.scanning.writing import Account as Account
