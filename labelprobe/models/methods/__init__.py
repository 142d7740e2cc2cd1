"""The ways to train. A new one is a file here, and its place in METHODS."""

from labelprobe.models.methods import dora, full, head, ia3, lora
from labelprobe.models.methods.method import Method
from perturbations.errors import Named

METHODS = Named[type[Method]]("method", [lora.Lora, dora.Dora, ia3.Ia3, full.Full, head.HeadOnly])
