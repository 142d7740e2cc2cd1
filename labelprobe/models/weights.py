"""A classifier's trained weights, in memory and as files that PEFT reads."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from labelprobe.models.classifier import Classifier
from perturbations import InputError

Weights = dict[str, Tensor]
ADAPTER, CONFIG, HEAD = "adapter_model.safetensors", "adapter_config.json", "head.safetensors"


def copy_weights(classifier: Classifier) -> Weights:
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in classifier.parameters().items()}


@torch.no_grad()
def set_weights(classifier: Classifier, weights: Weights) -> None:
    parameters = classifier.parameters()
    # PEFT only warns when names do not match, and the adapter then does nothing.
    if parameters.keys() != weights.keys():
        raise InputError(f"The stored adapter does not fit the modules of {classifier.backbone.pretrained.location}.")
    for name, parameter in parameters.items():
        parameter.copy_(weights[name])


def to_files(classifier: Classifier, weights: Weights) -> dict[str, bytes]:
    with TemporaryDirectory() as folder:
        classifier.model.peft_config["default"].save_pretrained(folder)
        files = {CONFIG: (Path(folder) / CONFIG).read_bytes()}
    head = {name.removeprefix("head."): tensor for name, tensor in weights.items() if name.startswith("head.")}
    adapter = {name: tensor for name, tensor in weights.items() if not name.startswith("head.")}
    files[ADAPTER] = save(adapter, metadata={"format": "pt"})
    return files | {HEAD: save(head)} if head else files


def from_files(files: Mapping[str, bytes]) -> Weights:
    try:
        head = load(files[HEAD]) if HEAD in files else {}
        return load(files[ADAPTER]) | {f"head.{name}": tensor for name, tensor in head.items()}
    except (KeyError, SafetensorError) as error:
        raise InputError(
            f"The run's adapter is missing or damaged ({error}). Delete the run and train it again."
        ) from error
