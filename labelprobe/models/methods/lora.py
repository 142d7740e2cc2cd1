"""`lora`: low-rank updates to the query and value projections."""

from typing import Any

from torch import nn

from labelprobe.models.backbone import Backbone
from labelprobe.models.methods.method import Adapter
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import listing

# Query and value projections, then fused matrices, by the names that model families give them.
ATTENTION_NAMES = (
    ("q_proj", "v_proj"),
    ("query", "value"),
    ("q_lin", "v_lin"),
    ("query_proj", "value_proj"),
    ("c_attn",),
    ("query_key_value",),
    ("qkv_proj",),
    ("Wqkv",),
)


class Lora(Adapter):
    name = "lora"

    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        from peft import LoraConfig

        linear = backbone.linear

        def matching(target: str) -> list[nn.Module]:
            return [module for name, module in linear.items() if f".{name}".endswith(f".{target}")]

        targets = spec.lora_targets or next((names for names in ATTENTION_NAMES if all(map(matching, names))), ())
        if not targets or not all(map(matching, targets)):
            sought = listing(name for name in targets if not matching(name)) or "query and value projections"
            names = listing(dict.fromkeys(name.rpartition(".")[2] for name in linear))
            raise InputError(
                f"Found no {sought} in {spec.model}. Its linear modules are {names}. Choose with --lora-targets."
            )
        return LoraConfig(
            r=spec.lora_rank,
            lora_alpha=spec.lora_alpha,
            lora_dropout=spec.lora_dropout,
            target_modules=list(targets),
            fan_in_fan_out=not isinstance(matching(targets[0])[0], nn.Linear),
            revision=backbone.pretrained.options.get("revision"),
        )
