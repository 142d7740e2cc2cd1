"""`full`: every weight trains, and is stored as a model that Transformers loads by itself."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from labelprobe.encoding.pretrained import loading
from labelprobe.encoding.prompt import Prompt
from labelprobe.models.backbone import Backbone
from labelprobe.models.methods.method import ADAPTER_SETTINGS, Method, Weights, holding
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import option


class Full(Method):
    """The pretrained weights are set aside on the CPU, since the backbone goes on to serve other runs."""

    name, lr, folder, unused = "full", 5e-5, "model", ADAPTER_SETTINGS
    needs_float32 = True  # bfloat16 would round most updates away.
    changes_backbone = True

    def __init__(self, backbone: Backbone, spec: RunSpec, prompt: Prompt) -> None:
        if backbone.quantized:
            raise InputError(
                f"{option('method', 'full')} cannot train quantized weights. Use {option('method', 'lora')}, or a "
                "model that is not quantized."
            )
        super().__init__(backbone, spec, prompt)
        self._pretrained = {name: p.detach().to("cpu", copy=True) for name, p in self.model.named_parameters()}
        self.model.requires_grad_(True)

    def untrained(self) -> AbstractContextManager[None]:
        return holding(self.parameters(), self._pretrained)

    def to_files(self, weights: Weights) -> dict[str, bytes]:
        with TemporaryDirectory() as folder, holding(self.parameters(), weights), loading("the trained model"):
            self.model.save_pretrained(folder)
            self.backbone.pretrained.vocabulary.tokenizer.save_pretrained(folder)
            return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}

    def from_files(self, files: Mapping[str, bytes]) -> Weights:
        # Transformers renames and splits some families' weights as it saves, so only it can read them back.
        pretrained = self.backbone.pretrained
        with TemporaryDirectory() as folder, loading("the run's weights"), torch.random.fork_rng(devices=[]):
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            model, report = pretrained.language_model_class.from_pretrained(
                folder, output_loading_info=True, trust_remote_code=pretrained.options.get("trust_remote_code")
            )
            if report["missing_keys"]:
                raise InputError("The run's weights are incomplete. Delete the run and train it again.")
            return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    def close(self) -> None:
        for name, parameter in self.model.eval().requires_grad_(False).named_parameters():
            parameter.grad = None
            parameter.copy_(self._pretrained[name])
