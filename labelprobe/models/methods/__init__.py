"""The ways to train. A new one is a class here, and its place in METHODS."""

from labelprobe.models.methods import adapters, full, head
from labelprobe.models.methods.method import Method
from perturbations.errors import Named

METHODS = Named[type[Method]]("method", [adapters.Lora, adapters.Dora, adapters.Ia3, full.Full, head.HeadOnly])
