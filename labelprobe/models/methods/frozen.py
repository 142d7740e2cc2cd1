"""`frozen`: nothing trains, so a run shows what the pretrained model does with its context."""

from contextlib import AbstractContextManager, nullcontext

from labelprobe.encoding.prompt import Prompt
from labelprobe.models.backbone import Backbone
from labelprobe.models.methods.method import ADAPTER_SETTINGS, Method
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import option


class Frozen(Method):
    name, trains = "frozen", False
    unused = (*ADAPTER_SETTINGS, "epochs", "lr", "batch_size", "schedule", "weight_decay", "checkpoint")

    def __init__(self, backbone: Backbone, spec: RunSpec, prompt: Prompt) -> None:
        if prompt.pools:
            raise InputError(
                f"{option('head', 'lab')} is a new layer, which {option('method', 'frozen')} would leave random. "
                f"Use {option('head', 'voc')}, or {option('method', 'head')} to train that layer alone."
            )
        super().__init__(backbone, spec, prompt)

    def untrained(self) -> AbstractContextManager[None]:
        return nullcontext()
