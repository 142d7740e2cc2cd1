"""PEFT's adapters: `lora`, `dora` and `ia3`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from labelprobe.models.backbone import Backbone
from labelprobe.models.methods.method import Adapter
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import listing, option

# Attention's matrices, by the names that model families give them. Some fuse all three into one.
FUSED = (("c_attn",), ("query_key_value",), ("qkv_proj",), ("Wqkv",))
APART = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("query_proj", "key_proj", "value_proj"),
    ("q", "k", "v"),
)
QUERY_AND_VALUE = (*((query, value) for query, _, value in APART), *FUSED)
KEY_AND_VALUE = (*((key, value) for _, key, value in APART), *FUSED)


class Lora(Adapter):
    """Low-rank updates to the query and value projections."""

    name = "lora"

    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        from peft import LoraConfig

        targets = _module_names(backbone, spec, QUERY_AND_VALUE, "query and value projections")
        return LoraConfig(
            r=spec.lora_rank,
            lora_alpha=spec.lora_alpha,
            lora_dropout=spec.lora_dropout,
            target_modules=list(targets),
            fan_in_fan_out=not isinstance(_matching(backbone, targets[0])[0], nn.Linear),
            revision=backbone.pretrained.options.get("revision"),
        )


def _module_names(backbone: Backbone, spec: RunSpec, usual: Sequence[tuple[str, ...]], kind: str) -> tuple[str, ...]:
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


class Dora(Lora):
    """LoRA on a weight's direction, with a magnitude that trains apart from it."""

    name = "dora"

    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        return replace(super().config(backbone, spec), use_dora=True)


class Ia3(Adapter):
    """A learnt scale on each key, each value and each hidden unit of the feed-forward layers."""

    name, lr, unused = "ia3", 1e-2, ("lora_rank", "lora_alpha", "lora_dropout", "virtual_tokens")

    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        from peft import IA3Config

        attention = _module_names(backbone, spec, KEY_AND_VALUE, "key and value projections")
        inputs = {
            name: module.in_features if isinstance(module, nn.Linear) else module.nx
            for name, module in backbone.layer_maps.items()
        }
        # The map back from a feed-forward layer's hidden units has the most inputs.
        widest = [] if spec.lora_targets else [name for name in inputs if inputs[name] == max(inputs.values())]
        return IA3Config(
            target_modules=[*attention, *widest],
            feedforward_modules=widest,
            fan_in_fan_out=not isinstance(backbone.linear[next(iter(inputs))], nn.Linear),
            revision=backbone.pretrained.options.get("revision"),
        )
