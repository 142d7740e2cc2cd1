"""Models that were trained elsewhere: loaded, unwrapped and told apart by their weights."""

import hashlib
import json
import warnings
from copy import copy, deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from labelprobe.encoding.pretrained import Pretrained, loading, open_pretrained
from labelprobe.models.backbone import make_room
from labelprobe.models.devices import choose_device, has_fast_bfloat16, loading_options
from labelprobe.models.methods.method import ADAPTER, CONFIG
from perturbations import InputError
from perturbations.errors import listing, option

CLASSIFIER = "ForSequenceClassification"
UNSTABLE_KEYS = ("_name_or_path", "transformers_version")
SMALL_BYTES = 2**29  # Of weights, whose float32 copy then takes at most 1 GiB.


class Loaded(NamedTuple):
    model: Any
    tokenizer: Any


def working_copy(
    model: Any,
    tokenizer: Any,
    adapter: str | Path | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    quantize: str | None = None,
) -> Loaded:
    """A model or its name, in its own dtype, as one that may be altered. Of a loaded model it shares the weights."""
    if isinstance(model, str | Path):
        make_room()
        model, saved = load_foreign(str(model), adapter, device, trust_remote_code, dtype="auto", quantize=quantize)
    elif adapter is not None or quantize:
        name = option("quantize" if quantize else "adapter")
        raise InputError(f"{name} goes with a model's name. A loaded model is taken as it is.")
    else:
        saved = None
    model, base = unwrapped(model)
    if getattr(base, "is_quantized", False) and not getattr(base, "is_loaded_in_4bit", False):
        raise InputError(
            "Of quantized models, only the 4-bit ones of bitsandbytes can be measured. Load it in that form, or whole."
        )
    if any(weights.is_meta for weights in model.parameters()):
        raise InputError("Some of the model's weights are offloaded. Load all of them, in 4 bits if they do not fit.")
    return Loaded(sharing_weights(model), deepcopy(tokenizer_of(model, tokenizer, saved)))


def sharing_weights(model: Any) -> Any:
    """A frozen copy with modules, a config and parameters of its own, whose tensors are in the original's memory.

    It takes next to no room, and nothing that is done to it reaches the original, but for a change in place.
    """
    from accelerate.hooks import add_hook_to_module

    hooks = [module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")]
    shared = {id(kept): kept for kept in (*model.buffers(), *hooks)}
    for parameter in model.parameters():
        if (scales := getattr(parameter, "quant_state", None)) is None:
            shared[id(parameter)] = torch.nn.Parameter(parameter.data, requires_grad=False)
        else:
            shared[id(parameter)] = copy(parameter)
            shared[id(parameter)].quant_state = shared[id(scales)] = copy(scales)
    twin = deepcopy(model, shared)
    for module in twin.modules():
        for name in ("forward", "_old_forward"):  # Trainers put their own in, for mixed precision or a cheaper loss.
            vars(module).pop(name, None)
        if hook := vars(module).pop("_hf_hook", None):  # It carries inputs to the module's device.
            add_hook_to_module(module, hook)
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack it in a form with no gradient.
            module.support_avx512bf16_for_cpu = False
    return twin


def needs_float32(base: Any, asked: str | None) -> bool:
    """Whether to work on a float32 copy: if that is `asked` for, or if it is small and a CPU is far faster in it."""
    stored = str(base.dtype).removeprefix("torch.")
    if asked not in (None, "auto", "float32", stored):
        raise InputError(
            f'The model\'s weights are {stored}, so {option("dtype")} takes that or float32, not "{asked}".'
        )
    if getattr(base, "is_quantized", False):
        if asked == "float32" != stored:
            raise InputError(f"A quantized model computes as it was loaded. Leave out {option('dtype')}.")
        return False
    if asked not in (None, "auto"):
        return asked == "float32"
    is_slow = base.device.type == "cpu" and not (base.dtype == torch.bfloat16 and has_fast_bfloat16())
    return is_slow and sum(weights.nbytes for weights in base.parameters()) <= SMALL_BYTES


def load_foreign(
    name: str,
    adapter: str | Path | None,
    device: str,
    trust_remote_code: bool,
    outputs: int | None = None,
    dtype: torch.dtype | str = torch.float32,
    quantize: Any = None,
) -> Loaded:
    """A model as the class that it was saved from, and its tokenizer. With `outputs`, a classifier in any case.

    An adapter's folder stands for the adapter on the model that it names. `quantize` is "4bit", or the
    quantization config of a model that is loaded.
    """
    import transformers

    folder = Path(name).expanduser()
    if adapter is None and (folder / CONFIG).is_file() and not (folder / "config.json").is_file():
        name, adapter = json.loads((folder / CONFIG).read_bytes()).get("base_model_name_or_path"), folder
        if not name:
            raise InputError(
                f"The adapter in {folder} names no model. Give that as {option('model')}, and this as "
                f"{option('adapter')}."
            )
    pretrained = open_pretrained(name, trust_remote_code)
    tokenizer, options = pretrained.vocabulary.tokenizer, placing(pretrained, device, dtype, quantize)
    shapes = _adapter_shapes(Path(adapter)) if adapter is not None else {}
    heads = [shape[0] for key, shape in shapes.items() if key.endswith((".score.weight", ".classifier.weight"))]
    auto = pretrained.language_model_class
    if is_saved_classifier(pretrained.config):
        auto = transformers.AutoModelForSequenceClassification
    elif heads or outputs:
        auto, options["num_labels"] = transformers.AutoModelForSequenceClassification, heads[0] if heads else outputs
    with loading(name), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, report = auto.from_pretrained(pretrained.location, output_loading_info=True, **options)
    # An audit looks at where outputs come from, so a head with random weights serves it.
    saved = {key.removeprefix("base_model.model.") for key in shapes}
    if outputs is None and (missing := sorted(set(report["missing_keys"]) - saved)):
        raise InputError(f"{name} lacks {listing(missing, 3)}. Give the checkpoint as it was saved after training.")
    if adapter is not None:
        if Path(adapter, "tokenizer_config.json").is_file():
            with loading(str(adapter)):
                tokenizer = transformers.AutoTokenizer.from_pretrained(adapter, trust_remote_code=trust_remote_code)
        model = _with_adapter(model, Path(adapter), shapes)
        # An adapter has no config for the padding token that its classifier was trained with.
        if is_classifier(model.get_base_model()) and getattr(model.config.get_text_config(), "pad_token_id", 0) is None:
            model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return Loaded(model, tokenizer)


def placing(pretrained: Pretrained, device: str, dtype: torch.dtype | str, quantize: Any) -> dict[str, Any]:
    """All the keywords for `from_pretrained`."""
    if isinstance(quantize, str) and quantize != "4bit":
        raise InputError(f'{option("quantize")} takes 4bit, not "{quantize}".')
    options = loading_options(pretrained, choose_device(device), dtype, "4bit" if quantize else None)
    return (
        options | pretrained.options | ({} if isinstance(quantize, str | None) else {"quantization_config": quantize})
    )


def unwrapped(model: Any) -> tuple[Any, Any]:
    """The model without what compiles or distributes it, and the Transformers model beneath any adapter."""
    from accelerate.utils import extract_model_from_parallel

    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Give a Transformers model or its name, not a {type(model).__name__}.")
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(base, "get_output_embeddings") or not (is_classifier(base) or base.get_output_embeddings()):
        raise InputError(f"{type(base).__name__} is no language model, and no sequence classifier.")
    return model, base


def virtual_tokens(model: Any) -> int:
    """How many a prompt or prefix adapter adds to each input."""
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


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


def model_hash(model: Any, tokenizer: Any) -> str:
    """Of all that decides its outputs: the weights, the config and the tokenizer."""
    core = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    core |= {"truncation": tokenizer.truncation_side, "padding": None}  # Its last call leaves its mark on these two.
    config = {name: value for name, value in model.config.to_dict().items() if name not in UNSTABLE_KEYS}
    digest = hashlib.sha256(json.dumps([core, tokenizer.chat_template, config], default=str).encode())
    for name, tensor in model.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    loras = [module for module in model.modules() if hasattr(module, "lora_A")]
    scales = [(getattr(module, "scaling", None), getattr(module, "active_adapter", None)) for module in loras]
    digest.update(repr(scales).encode())
    return digest.hexdigest()[:16]


def _adapter_shapes(folder: Path) -> dict[str, list[int]]:
    if not all((folder / name).is_file() for name in (ADAPTER, CONFIG)):
        raise InputError(f"{folder} is no PEFT adapter. Give a folder with {CONFIG} and {ADAPTER}.")
    with loading(str(folder)), safe_open(folder / ADAPTER, "pt") as file:
        return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118


def _with_adapter(model: Any, folder: Path, saved: dict[str, list[int]]) -> Any:
    from peft import PeftModel, get_peft_model_state_dict

    embeddings = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embeddings)
    rows = [shape[0] for key, shape in saved.items() if key.endswith((f".{name}.weight", f".{name}.base_layer.weight"))]
    with loading(str(folder)), warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        if rows and rows[0] != len(embeddings.weight):  # Tokens were added for training.
            model.resize_token_embeddings(rows[0], mean_resizing=False)
        adapted = PeftModel.from_pretrained(model, folder)
        wanted = set(get_peft_model_state_dict(adapted, save_embedding_layers=False))
    # PEFT only warns when names do not match, and the adapter then does nothing.
    if absent := sorted(wanted - saved.keys()):
        raise InputError(
            f"The adapter in {folder} does not fit {type(model).__name__}: it lacks {listing(absent, 1)}. "
            "It may have been saved from another model, or from the bare trunk."
        )
    return adapted
