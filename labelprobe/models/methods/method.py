"""Method: which weights train, at what default rate, and how they are stored. And its form for PEFT's adapters."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from safetensors.torch import load, save
from torch import Tensor, nn

from labelprobe.encoding.prompt import Prompt
from labelprobe.models.backbone import Backbone
from labelprobe.models.virtual import VirtualTokens
from labelprobe.spec import RunSpec

Weights = dict[str, Tensor]
ADAPTER, CONFIG = "adapter_model.safetensors", "adapter_config.json"
LORA_SETTINGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets")
ADAPTER_SETTINGS = (*LORA_SETTINGS, "virtual_tokens")


@contextmanager
def holding(parameters: Mapping[str, nn.Parameter], weights: Weights) -> Iterator[None]:
    """A block in which the parameters have these values."""
    held = {name: parameter.data for name, parameter in parameters.items()}
    try:
        for name, parameter in parameters.items():
            parameter.data = weights[name].to(parameter.device)
        yield
    finally:
        for name, parameter in parameters.items():
            parameter.data = held[name]


class Method:
    """Made on a backbone, which it may alter until `close`. This base trains nothing, as for a model from elsewhere.

    `folder` names the weights' place in a run, and `unused` the settings that mean nothing to this method.
    With `changes_backbone`, the pretrained weights themselves are written to.
    """

    name, lr, folder = "", RunSpec().lr, "adapter"
    trains, needs_float32, changes_backbone = True, False, False
    unused: tuple[str, ...] = ("virtual_tokens",)

    def __init__(self, backbone: Backbone, spec: RunSpec, prompt: Prompt, model: Any = None) -> None:
        self.backbone, self.model = backbone, backbone.model if model is None else model
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            backbone.virtual = VirtualTokens(backbone, self.model)

    @classmethod
    def added_tokens(cls, spec: RunSpec) -> int:
        """How many virtual tokens go before each input."""
        return 0 if "virtual_tokens" in cls.unused else spec.virtual_tokens or 0

    def parameters(self) -> dict[str, nn.Parameter]:
        """What training changes, under the names that it has in the files."""
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def untrained(self) -> AbstractContextManager[Any] | None:
        """A block in which the model is as it was before training, if that is still at hand."""
        if self.backbone.virtual:
            return patch.object(self.backbone, "virtual", None)
        return self.model.disable_adapter() if hasattr(self.model, "disable_adapter") else None

    def merged(self) -> Any:
        """A copy that is a plain Transformers model, without any virtual tokens. It shares the unchanged weights."""
        original = self.backbone.model if self.backbone.virtual else self.model
        adapted = [module for module in original.modules() if "base_layer" in module._modules]
        changed = {p for module in adapted for p in module.parameters()} | set(self.parameters().values())
        # Each gets a parameter of its own, so that what is done to the copy's does not reach the original's.
        shared = {
            id(p): nn.Parameter(p.data, requires_grad=False)
            for p in original.parameters()
            if p not in changed and type(p) is nn.Parameter
        }
        model = deepcopy(original, shared)
        if not hasattr(model, "merge_and_unload"):
            return model
        if projection := getattr(model.get_output_embeddings(), "base_layer", None):
            projection.weight = nn.Parameter(projection.weight.clone())  # Or the input embeddings would change with it.
        with warnings.catch_warnings(action="ignore"):
            return model.merge_and_unload()

    def to_files(self, weights: Weights) -> dict[str, bytes]:
        return {}

    def from_files(self, files: Mapping[str, bytes]) -> Weights:
        return {}

    def close(self) -> None:
        """Leave the backbone as it was."""


class Adapter(Method):
    """One of PEFT's adapters, in the files that PEFT reads. A subclass gives its `config`."""

    def __init__(self, backbone: Backbone, spec: RunSpec, prompt: Prompt) -> None:
        from peft import get_peft_model

        super().__init__(backbone, spec, prompt, get_peft_model(backbone.model, self.config(backbone, spec)).eval())

    @classmethod
    def config(cls, backbone: Backbone, spec: RunSpec) -> Any:
        raise NotImplementedError

    def parameters(self) -> dict[str, nn.Parameter]:
        # PEFT's files leave out the adapter's name, and the last part of a DoRA magnitude's.
        return {
            re.sub(r"(?<=vector)\.default\.weight|\.default", "", name): p for name, p in super().parameters().items()
        }

    def to_files(self, weights: Weights) -> dict[str, bytes]:
        with TemporaryDirectory() as folder:
            self.model.peft_config["default"].save_pretrained(folder)
            return {CONFIG: Path(folder, CONFIG).read_bytes(), ADAPTER: save(weights, metadata={"format": "pt"})}

    def from_files(self, files: Mapping[str, bytes]) -> Weights:
        return load(files[ADAPTER])

    def close(self) -> None:
        self.model.unload().eval().requires_grad_(False)
