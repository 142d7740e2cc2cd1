"""A model under repair, in the form in which it was stored: whole or as an adapter, made elsewhere or by a run.

Each kind says which weights a cure may change, how to start again from the base model, and how it is saved and loaded.
"""

import warnings
from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from labelprobe.encoding.pretrained import Pretrained, describe_model, loading, open_pretrained
from labelprobe.models.backbone import Backbone, find_layers
from labelprobe.models.classifier import HEAD, Classifier
from labelprobe.models.foreign import is_classifier, load_foreign, placing, unwrapped
from labelprobe.models.methods import METHODS
from labelprobe.models.methods.adapters import Lora
from labelprobe.models.methods.method import CONFIG, Method
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import listing, option


class Checkpoint(ABC):
    """`trainable` goes on from `classifier`, which may share its frozen weights with the user's model."""

    def __init__(self, classifier: Classifier, trust_remote_code: bool) -> None:
        self.classifier, self.trust_remote_code = classifier, trust_remote_code

    @abstractmethod
    def trainable(self) -> Classifier:
        """The model, with gradients for what a cure may change. Its spec has the usual rate for those weights."""

    def check_base(self) -> None:  # noqa: B027
        """Refuse now, and not after a cure, a base model that `from_base` could not use."""

    @abstractmethod
    def from_base(self) -> Classifier:
        """The same for a new model that has never been fine-tuned."""

    @abstractmethod
    def save(self, trained: Classifier, folder: Path) -> None: ...

    @abstractmethod
    def load(self, folder: Path) -> Classifier:
        """What Transformers and PEFT make of a saved folder."""

    @staticmethod
    def release(classifier: Classifier) -> None:
        """Let go of the layers of a model that has served, so that the next one finds room."""
        backbone = classifier.backbone
        for layers in filter(None, (backbone.encoder_layers, find_layers(backbone.model))):
            for parameter in layers.parameters():
                parameter.data = parameter.data.new_empty(0)

    def _around(self, model: Any, tokenizer: Any) -> Classifier:
        original, base = self.classifier, unwrapped(model)[1]
        known = original.backbone.pretrained
        pretrained = describe_model(known.location, known.revision, base.config, tokenizer, **known.options)
        parts = Backbone(pretrained, original.backbone.device, base.dtype, base), original.spec, original.prompt
        new = Classifier(*parts, 0, original.readout, Method(*parts, model.eval()))
        new.marking = original.marking
        return new


class Foreign(Checkpoint):
    """An adapter trains on. A whole model gets a new adapter, which is merged in when it is saved, unless the
    model is quantized.

    `dtypes` are those that its weights came in, and `base` is the model that it was fine-tuned from.
    """

    def __init__(
        self, classifier: Classifier, dtypes: dict[str, torch.dtype], base: str | Path | None, trust_remote_code: bool
    ) -> None:
        super().__init__(classifier, trust_remote_code)
        self.quantization = getattr(classifier.backbone.model.config, "quantization_config", None)
        self.dtypes, self.is_adapter = dtypes, bool(_adapters(classifier.model) or self.quantization)
        self.beneath = classifier.backbone.model.name_or_path if self.is_adapter else None
        self.base = str(base) if base else self.beneath if _adapters(classifier.model) else None
        if len(adapters := _adapters(classifier.model)) > 1:
            raise InputError(f"The adapters {listing(adapters)} are all active. Merge them, or leave one active.")
        if self.is_adapter and not self.beneath:
            raise InputError("The model beneath the adapter has no files. Save it, and give both by name.")

    def trainable(self) -> Classifier:
        model = self.classifier.model
        return self._training(model if _adapters(model) else _with_lora(self.classifier.backbone, ()))

    def check_base(self) -> None:
        if not self.base:
            raise InputError(
                f"A retraining starts from the model that this one was fine-tuned from. Name it with {option('base')}."
            )
        trained, pretrained = self.classifier.backbone.model, open_pretrained(self.base, self.trust_remote_code)
        known = self.classifier.tokenizer.get_vocab().items() >= pretrained.vocabulary.tokenizer.get_vocab().items()
        if pretrained.config.model_type != trained.config.model_type or not known:
            raise InputError(
                f"{self.base} is not built like the trained model. Give its base model as {option('base')}."
            )

    def from_base(self) -> Classifier:
        trained, pretrained = self.classifier.backbone.model, open_pretrained(str(self.base), self.trust_remote_code)
        kept = ("id2label", "label2id", "problem_type", "pad_token_id", "eos_token_id")
        settings = {
            name: getattr(trained.config, name) for name in kept if getattr(trained.config, name, None) is not None
        }
        with loading(pretrained.location), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.classifier.spec.seed)
            options = placing(pretrained, str(trained.device), trained.dtype, self.quantization) | settings
            model, report = type(trained).from_pretrained(pretrained.location, output_loading_info=True, **options)
            _add_tokens(model, trained)
        if trained.can_generate():
            model.generation_config = deepcopy(trained.generation_config)
        backbone = self._around(model, self.classifier.tokenizer).backbone
        return self._training(_with_lora(backbone, tuple(report["missing_keys"])))

    def save(self, trained: Classifier, folder: Path) -> None:
        model = trained.model if self.is_adapter else _merged(trained.model)
        usual = next(iter(self.dtypes.values()))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and (name in self.dtypes or not self.is_adapter):
                tensor.data = tensor.data.to(self.dtypes.get(name, usual))
        with loading("the repaired model"), warnings.catch_warnings(action="ignore"):
            if self.is_adapter:
                (name,), self.beneath = _adapters(model), trained.backbone.model.name_or_path
                model.peft_config[name].base_model_name_or_path = self.beneath
                model.save_pretrained(folder, **({"selected_adapters": [name]} if _is_wrapped(model) else {}))
                if (folder / name / CONFIG).is_file():  # PEFT gives any but the default adapter a folder of its own.
                    for path in list((folder / name).iterdir()):
                        path.replace(folder / path.name)
                    (folder / name).rmdir()
            else:
                model.save_pretrained(folder)
            trained.tokenizer("")  # Or it would be saved with the padding and the cut of its last call.
            trained.tokenizer.save_pretrained(folder)

    def load(self, folder: Path) -> Classifier:
        name, adapter = (self.beneath, folder) if self.beneath else (str(folder), None)
        device = str(self.classifier.backbone.device)
        dtype = self.classifier.backbone.dtype if self.quantization else "auto"
        return self._around(
            *load_foreign(name, adapter, device, self.trust_remote_code, None, dtype, self.quantization)
        )

    def _training(self, model: Any) -> Classifier:
        new, (adapter,) = self._around(model, self.classifier.tokenizer), _adapters(model)
        for name, parameter in model.named_parameters():
            if adapter in name.split("."):
                parameter.requires_grad_().data = parameter.data.clone()
        method = METHODS.get(model.peft_config[adapter].peft_type.lower(), METHODS["lora"])
        new.spec = new.spec.model_copy(update={"lr": method.lr})
        return new


class OfRun(Checkpoint):
    """A stored run trains on by its own method, and is saved as the run's own weights are."""

    def trainable(self) -> Classifier:
        return self.classifier

    def from_base(self) -> Classifier:
        original = self.classifier
        new = Classifier(self._backbone(original.backbone.pretrained), original.spec, original.prompt)
        new.marking = original.marking
        return new

    def save(self, trained: Classifier, folder: Path) -> None:
        for name, data in trained.to_files(trained.copy_weights()).items():
            (folder / name).write_bytes(data)
        trained.tokenizer.save_pretrained(folder)

    def load(self, folder: Path) -> Classifier:
        from peft import PeftModel

        original = self.classifier
        pretrained = original.backbone.pretrained
        if (folder / "config.json").is_file():
            options = {"trust_remote_code": self.trust_remote_code}
            pretrained = replace(pretrained, location=str(folder), options=options)
        model = self._backbone(pretrained).model
        if (folder / CONFIG).is_file():
            with loading("the repaired adapter"), warnings.catch_warnings(action="ignore"):
                model = PeftModel.from_pretrained(model, folder)
        new = self._around(model, original.tokenizer)
        if new.head is not None:
            new.head.load_state_dict(load_file(folder / HEAD))
        return new

    def _backbone(self, pretrained: Pretrained) -> Backbone:
        like = self.classifier.backbone
        return Backbone(pretrained, like.device, like.dtype, quantize=self.classifier.spec.quantize)


def _is_wrapped(model: Any) -> bool:
    """By PEFT. Transformers' `add_adapter` puts an adapter into the model itself."""
    return hasattr(model, "get_base_model")


def _adapters(model: Any) -> list[str]:
    """The names of those that are active."""
    if _is_wrapped(model):
        return list(model.active_adapters)
    return model.active_adapters() if getattr(model, "_hf_peft_config_loaded", False) else []


def _merged(model: Any) -> Any:
    """PEFT merges in place, so each matrix is first made the model's own. One at a time, they need no more room."""
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.base_layer.weight.data = module.base_layer.weight.data.clone()
    with warnings.catch_warnings(action="ignore"):
        return model.merge_and_unload()


def _with_lora(backbone: Backbone, new_weights: tuple[str, ...]) -> Any:
    """LoRA on every linear map of the layers. A classifier's head trains whole, as do weights that a base lacks."""
    from peft import get_peft_model

    model, spec = backbone.model, RunSpec(lora_targets=tuple(backbone.layer_maps), lora_dropout=0)
    whole = {name.rpartition(".")[0] for name in new_weights}
    if is_classifier(model):
        heads = [name for name, part in model.named_children() if part is not model.base_model and [*part.parameters()]]
        whole = {*heads, *(name for name in whole if name.partition(".")[0] not in heads)}
    task = "SEQ_CLS" if is_classifier(model) else backbone.architecture.peft_task
    config = replace(Lora.config(backbone, spec), task_type=task, modules_to_save=sorted(whole) or None)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(spec.seed)
        return get_peft_model(model, config)


@torch.no_grad()
def _add_tokens(model: Any, trained: Any) -> None:
    """Tokens that were added for the fine-tuning have no embeddings but the trained ones."""
    known = len(model.get_input_embeddings().weight)
    if (rows := len(trained.get_input_embeddings().weight)) > known:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for get in ("get_input_embeddings", "get_output_embeddings"):
            if (layer := getattr(model, get)()) is not None:
                layer.weight[known:] = getattr(trained, get)().weight[known:].to(layer.weight)
