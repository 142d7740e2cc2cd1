"""`dora`: LoRA on a weight's direction, with a magnitude that trains apart from it."""

from dataclasses import replace
from typing import Any

from labelprobe.models.backbone import Backbone
from labelprobe.models.methods.lora import Lora
from labelprobe.spec import RunSpec


class Dora(Lora):
    name = "dora"

    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        return replace(super().config(backbone, spec), use_dora=True)
