"""`lora`: low-rank updates to the query and value projections."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from labelprobe.models.backbone import Backbone
from labelprobe.models.methods.method import Adapter
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import listing, option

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

        targets = module_names(backbone, spec, ATTENTION_NAMES, "query and value projections")
        return LoraConfig(
            r=spec.lora_rank,
            lora_alpha=spec.lora_alpha,
            lora_dropout=spec.lora_dropout,
            target_modules=list(targets),
            fan_in_fan_out=not isinstance(_matching(backbone, targets[0])[0], nn.Linear),
            revision=backbone.pretrained.options.get("revision"),
        )


def module_names(backbone: Backbone, spec: RunSpec, usual: Sequence[tuple[str, ...]], kind: str) -> tuple[str, ...]:
    """The user's `lora_targets`, or the first of the usual names that the model has."""
    found = (names for names in usual if all(_matching(backbone, name) for name in names))
    targets = spec.lora_targets or next(found, ())
    absent = [name for name in targets if not _matching(backbone, name)]
    if absent or not targets:
        names = listing(dict.fromkeys(name.rpartition(".")[2] for name in backbone.linear))
        raise InputError(
            f"Found no {listing(absent) or kind} in {spec.model}. Its linear modules are {names}. "
            f"Choose with {option('lora_targets')}."
        )
    return targets


def _matching(backbone: Backbone, target: str) -> list[nn.Module]:
    return [module for name, module in backbone.linear.items() if f".{name}".endswith(f".{target}")]
