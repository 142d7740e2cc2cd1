"""The ways to train. A new one is a class here, and its place in METHODS."""

from labelprobe.models.methods import adapters, frozen, full, head, prompts
from labelprobe.models.methods.method import Method
from perturbations.errors import Named

METHODS = Named[type[Method]](
    "method",
    [
        *(adapters.Lora, adapters.Dora, adapters.Ia3),
        *(prompts.PromptTuning, prompts.PrefixTuning),
        *(full.Full, head.HeadOnly, frozen.Frozen),
    ],
)
