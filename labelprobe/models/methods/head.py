"""`head`: only the last layer trains. That is lab's own layer, or the label tokens' rows of the vocabulary's."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from labelprobe.encoding.prompt import Prompt
from labelprobe.models.backbone import Backbone
from labelprobe.models.methods.method import ADAPTER_SETTINGS, Adapter, Method, Weights
from labelprobe.spec import RunSpec


class HeadOnly(Adapter):
    """The rows' changes are a LoRA adapter whose second matrix only picks those rows.

    So PEFT loads it, and the input embeddings stay as they are where they share the projection's weights.
    """

    name, unused = "head", ADAPTER_SETTINGS

    def __init__(self, backbone: Backbone, spec: RunSpec, prompt: Prompt) -> None:
        Method.__init__(self, backbone, spec, prompt)
        self.adapts = not prompt.pools
        if self.adapts:
            self.model = adapted_rows(backbone.model, sorted({token for ids in prompt.targets for token in ids}))
            self.model.peft_config["default"].revision = backbone.pretrained.options.get("revision")

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        return {name: parameter for name, parameter in super().parameters().items() if "lora_A" in name}

    def untrained(self) -> AbstractContextManager[Any] | None:
        return super().untrained() or nullcontext()

    def to_files(self, weights: Weights) -> dict[str, bytes]:
        if not self.adapts:
            return {}
        picks = self.backbone.model.get_output_embeddings().lora_B["default"].weight.detach().cpu()
        return super().to_files(weights | {name.replace("lora_A", "lora_B"): picks for name in weights})

    def from_files(self, files: Mapping[str, bytes]) -> Weights:
        return {name: w for name, w in super().from_files(files).items() if "lora_A" in name} if self.adapts else {}

    def close(self) -> None:
        if self.adapts:
            super().close()


@torch.no_grad()
def adapted_rows(model: Any, tokens: list[int]) -> Any:
    from peft import LoraConfig, get_peft_model

    name = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    with warnings.catch_warnings(action="ignore"):  # That the tied input embeddings get no adapter is the point.
        adapted = get_peft_model(model, LoraConfig(r=len(tokens), lora_alpha=len(tokens), target_modules=[name]))
    projection = model.get_output_embeddings()
    projection.lora_A["default"].weight.zero_()
    projection.lora_B["default"].weight.requires_grad_(False)[tokens, range(len(tokens))] = 1
    return adapted.eval()
