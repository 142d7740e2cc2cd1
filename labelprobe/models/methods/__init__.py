"""The ways to train. A new one is a file here, and its place in METHODS."""

from labelprobe.models.methods import lora
from perturbations.errors import Named

METHODS = Named("method", [lora.Lora])
