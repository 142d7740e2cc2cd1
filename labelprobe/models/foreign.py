"""Models that were trained elsewhere: loaded, unwrapped and told apart by their weights."""

import hashlib
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from labelprobe.encoding.pretrained import language_model_class, loading, open_pretrained
from labelprobe.models.backbone import choose_device
from labelprobe.models.layers import find_layers
from labelprobe.models.methods.method import ADAPTER, CONFIG
from perturbations import InputError
from perturbations.errors import listing

CLASSIFIER = "ForSequenceClassification"


def load_foreign(
    name: str, adapter: str | Path | None, device: str, trust_remote_code: bool, outputs: int | None = None
) -> tuple[Any, Any]:
    """A model as the class that it was saved from, and its tokenizer. With `outputs`, a classifier in any case."""
    import transformers

    pretrained = open_pretrained(name, trust_remote_code)
    tokenizer, options = pretrained.vocabulary.tokenizer, dict(pretrained.options)
    shapes = _adapter_shapes(Path(adapter)) if adapter is not None else {}
    heads = [shape[0] for key, shape in shapes.items() if key.endswith((".score.weight", ".classifier.weight"))]
    auto = language_model_class(pretrained.config)
    if is_saved_classifier(pretrained.config):
        auto = transformers.AutoModelForSequenceClassification
    elif heads or outputs:
        auto, options["num_labels"] = transformers.AutoModelForSequenceClassification, heads[0] if heads else outputs
    with loading(name), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, report = auto.from_pretrained(
            pretrained.location, dtype=torch.float32, output_loading_info=True, **options
        )
    # An audit looks at where outputs come from, so a head with random weights serves it.
    saved = {key.removeprefix("base_model.model.") for key in shapes}
    if outputs is None and (missing := sorted(set(report["missing_keys"]) - saved)):
        raise InputError(f"{name} lacks {listing(missing, 3)}. Give the checkpoint as it was saved after training.")
    if adapter is not None:
        model = _with_adapter(model, Path(adapter), set(shapes))
        if Path(adapter, "tokenizer_config.json").is_file():
            with loading(str(adapter)):
                tokenizer = transformers.AutoTokenizer.from_pretrained(adapter, trust_remote_code=trust_remote_code)
    return model.to(choose_device(device)), tokenizer


def with_layers_of(model: Any, name: str, trust_remote_code: bool) -> Any:
    """Put the pretrained model's trunk into `model`. What that lacks stays, such as a pooler or added tokens."""
    pretrained, trunk = open_pretrained(name, trust_remote_code), model.base_model
    found = {}
    if pretrained.config.model_type == model.config.model_type:
        with loading(name), torch.random.fork_rng(devices=[]):
            loaded, report = type(trunk).from_pretrained(
                pretrained.location, dtype=torch.float32, output_loading_info=True, **pretrained.options
            )
        found = {key: weight for key, weight in loaded.named_parameters() if key not in report["missing_keys"]}
    layers, own = set((find_layers(model) or trunk).parameters()), dict(trunk.named_parameters())
    fitting = {key for key, weight in own.items() if key in found and found[key].shape[1:] == weight.shape[1:]}
    same_ids = pretrained.vocabulary.rows <= model.get_input_embeddings().num_embeddings
    if not same_ids or any(
        weight in layers and (key not in fitting or len(found[key]) != len(weight)) for key, weight in own.items()
    ):
        raise InputError(f"{name} is not built like the trained model. Give the one it was fine-tuned from as --base.")
    with torch.no_grad():
        for key in fitting:
            rows = min(len(own[key]), len(found[key]))
            own[key][:rows] = found[key][:rows]
    return model


def unwrapped(model: Any) -> tuple[Any, Any]:
    """The model without what compiles or distributes it, and the Transformers model beneath any adapter."""
    from accelerate.utils import extract_model_from_parallel

    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Give a Transformers model or its name, not a {type(model).__name__}.")
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise InputError("Adapters that add virtual tokens are not supported, since they move every position.")
    if not hasattr(base, "get_output_embeddings") or not (is_classifier(base) or base.get_output_embeddings()):
        raise InputError(f"{type(base).__name__} is no causal or masked language model, and no sequence classifier.")
    return model, base


def is_classifier(base: Any) -> bool:
    return any(kind.__name__.endswith(CLASSIFIER) for kind in type(base).__mro__)


def is_saved_classifier(config: Any) -> bool:
    return any(saved.endswith(CLASSIFIER) for saved in config.architectures or ())


def tokenizer_of(model: Any, *candidates: Any) -> Any:
    """The first that is given, or else the one saved with the model."""
    if given := [tokenizer for tokenizer in candidates if tokenizer is not None]:
        return given[0]
    if not (name := unwrapped(model)[1].name_or_path):
        raise InputError("The model has no tokenizer saved with it. Give one as tokenizer=.")
    return open_pretrained(name).vocabulary.tokenizer


def weights_hash(model: Any) -> str:
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    scales = [(getattr(m, "scaling", None), getattr(m, "active_adapter", None)) for m in model.modules() if _is_lora(m)]
    digest.update(repr(scales).encode())
    return digest.hexdigest()[:16]


def _is_lora(module: torch.nn.Module) -> bool:
    return hasattr(module, "lora_A")


def _adapter_shapes(folder: Path) -> dict[str, list[int]]:
    if not all((folder / name).is_file() for name in (ADAPTER, CONFIG)):
        raise InputError(f"{folder} is no PEFT adapter. Give a folder with {CONFIG} and {ADAPTER}.")
    with loading(str(folder)), safe_open(folder / ADAPTER, "pt") as file:
        return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118


def _with_adapter(model: Any, folder: Path, saved: set[str]) -> Any:
    from peft import PeftModel, get_peft_model_state_dict

    with loading(str(folder)), warnings.catch_warnings(action="ignore"):
        adapted = PeftModel.from_pretrained(model, folder)
        wanted = set(get_peft_model_state_dict(adapted, save_embedding_layers=False))
    # PEFT only warns when names do not match, and the adapter then does nothing.
    if absent := sorted(wanted - saved):
        raise InputError(
            f"The adapter in {folder} does not fit {type(model).__name__}: it lacks {listing(absent, 1)}. "
            "It may have been saved from another model, or from the bare trunk."
        )
    return adapted
