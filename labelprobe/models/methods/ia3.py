"""`ia3`: a learnt scale on each key, each value and each hidden unit of the feed-forward layers."""

from typing import Any

from torch import nn

from labelprobe.models.backbone import Backbone
from labelprobe.models.methods.lora import module_names
from labelprobe.models.methods.method import Adapter
from labelprobe.spec import RunSpec

# Key and value projections, then fused matrices, by the names that model families give them.
ATTENTION_NAMES = (
    *(("k_proj", "v_proj"), ("key", "value"), ("k_lin", "v_lin"), ("key_proj", "value_proj")),
    *(("c_attn",), ("query_key_value",), ("qkv_proj",), ("Wqkv",)),
)


class Ia3(Adapter):
    name, lr, unused = "ia3", 1e-2, ("lora_rank", "lora_alpha", "lora_dropout")

    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        from peft import IA3Config

        attention = module_names(backbone, spec, ATTENTION_NAMES, "key and value projections")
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
