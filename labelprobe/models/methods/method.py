"""Method: which weights train, at what default rate, and how they are stored. And its form for PEFT's adapters."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load, save
from torch import Tensor, nn

from labelprobe.encoding.prompt import Prompt
from labelprobe.models.backbone import Backbone
from labelprobe.spec import RunSpec

Weights = dict[str, Tensor]
ADAPTER, CONFIG = "adapter_model.safetensors", "adapter_config.json"


class Method:
    """Made on a backbone, which it may alter until `close`. This base trains nothing, as for a model from elsewhere."""

    name, lr = "", RunSpec().lr

    def __init__(self, backbone: Backbone, spec: RunSpec, prompt: Prompt, model: Any = None) -> None:
        self.backbone, self.model = backbone, backbone.model if model is None else model

    def parameters(self) -> dict[str, nn.Parameter]:
        """What training changes, under the names that it has in the files."""
        return {name.replace(".default", ""): p for name, p in self.model.named_parameters() if p.requires_grad}

    def untrained(self) -> AbstractContextManager[Any] | None:
        """A block in which the model is as it was before training, if that is still at hand."""
        return self.model.disable_adapter() if hasattr(self.model, "disable_adapter") else None

    def merged(self) -> Any:
        """A copy that is a plain Transformers model."""
        model = deepcopy(self.model)
        return model.merge_and_unload() if hasattr(model, "merge_and_unload") else model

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

    def to_files(self, weights: Weights) -> dict[str, bytes]:
        with TemporaryDirectory() as folder:
            self.model.peft_config["default"].save_pretrained(folder)
            return {CONFIG: Path(folder, CONFIG).read_bytes(), ADAPTER: save(weights, metadata={"format": "pt"})}

    def from_files(self, files: Mapping[str, bytes]) -> Weights:
        return load(files[ADAPTER])

    def close(self) -> None:
        self.model.unload().eval().requires_grad_(False)
