"""PEFT's virtual tokens: `prompt` (Lester and others 2021) and `prefix` (Li and Liang 2021)."""

from typing import Any
from unittest.mock import patch

import torch
from jaxtyping import Float
from torch import Tensor, nn

from labelprobe.encoding.prompt import Prompt
from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.backbone import Backbone
from labelprobe.models.devices import is_out_of_memory
from labelprobe.models.methods.method import LORA_SETTINGS, Adapter
from labelprobe.models.virtual import self_attention_cache
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import option


class PromptTuning(Adapter):
    """Embeddings before each input. They begin as those of ordinary tokens, which the seed draws."""

    name, lr, unused = "prompt", 1e-2, LORA_SETTINGS

    def __init__(self, backbone: Backbone, spec: RunSpec, prompt: Prompt) -> None:
        try:
            self._set_up(backbone, spec, prompt)
        except Exception as error:  # A model that cannot take virtual tokens fails in a way of its own.
            backbone.virtual = None
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"PEFT's {self.name} tuning does not work on {spec.model}. Use {option('method', 'lora')}."
            ) from error

    @torch.no_grad()
    def _set_up(self, backbone: Backbone, spec: RunSpec, prompt: Prompt) -> None:
        first = self.first_values(backbone, backbone.sample_ids(self.added_tokens(spec), spec.seed))
        inputs = backbone.pad([row := backbone.sample_row(backbone.sample_ids(4), (3,))])
        super().__init__(backbone, spec, prompt)
        self.parameters()["prompt_embeddings"].copy_(first)
        # The saved adapter must give the run's scores under PEFT's own forward pass.
        if not backbone.agree(
            lambda: backbone.logits(backbone.pad([row])), lambda: self.model(**inputs.arguments).logits[:, -1].float()
        ):
            raise NotImplementedError

    @staticmethod
    def first_values(backbone: Backbone, ids: Ids) -> Float[Tensor, "token value"]:
        return backbone.embeddings[0](torch.tensor(ids, device=backbone.device))

    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        from peft import PromptTuningConfig

        width = backbone.embeddings[0].weight.shape[1]
        return PromptTuningConfig(token_dim=width, num_transformer_submodules=1, **_common(backbone, spec))

    def parameters(self) -> dict[str, nn.Parameter]:
        return {"prompt_embeddings": self.model.prompt_encoder["default"].embedding.weight}

    def close(self) -> None:
        self.backbone.virtual = None
        self.model.eval()


class PrefixTuning(PromptTuning):
    """Keys and values in every layer. They begin as those that the model gives ordinary tokens."""

    name = "prefix"

    @staticmethod
    def first_values(backbone: Backbone, ids: Ids) -> Float[Tensor, "token value"]:
        return _keys_and_values(backbone, ids).movedim(2, 0).flatten(1)

    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        from peft import PrefixTuningConfig

        if spec.gradient_checkpointing:  # A layer that is computed again is given no cache, and so no prefix.
            raise InputError(f"{option('method', 'prefix')} does not go with {option('gradient_checkpointing', True)}.")
        matrices, heads, _, width = _keys_and_values(backbone, backbone.sample_ids(1)).shape
        sizes = {"num_layers": matrices // 2, "num_attention_heads": heads, "token_dim": heads * width}
        return PrefixTuningConfig(**sizes, **_common(backbone, spec))


def _common(backbone: Backbone, spec: RunSpec) -> dict[str, Any]:
    return {
        "task_type": backbone.architecture.peft_task or "FEATURE_EXTRACTION",
        "num_virtual_tokens": spec.virtual_tokens,
        "revision": backbone.pretrained.options.get("revision"),
    }


def _keys_and_values(backbone: Backbone, ids: Ids) -> Float[Tensor, "matrix head token dim"]:
    """Each layer's keys and then its values, which is PEFT's order."""
    inputs, cache = backbone.pad([backbone.sample_row(ids, (0,))]), backbone.new_cache()
    kept, keeper = list[Tensor](), self_attention_cache(cache)

    def keep(keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        kept.extend(part.to(backbone.device) for part in (keys, values))
        return keys, values

    with patch.object(keeper, "update", keep):  # The cache itself would drop what is beyond a local window.
        backbone.trunk(inputs._replace(arguments=inputs.arguments | {"past_key_values": cache, "use_cache": True}))
    return torch.cat(kept)
