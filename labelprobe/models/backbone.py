"""A pretrained language model: its device, its padded inputs, its layers, and its outputs at read positions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from labelprobe.encoding.pretrained import Pretrained, loading
from labelprobe.encoding.vocabulary import Ids
from perturbations import InputError
from perturbations.errors import RunError, listing, option

# Only the GPU's caching allocator raises OutOfMemoryError. These come in a bare RuntimeError: from the CPU's allocator
# (the second on Windows and with mimalloc), from C++, and from CUDA, cuBLAS and cuDNN allocating for themselves.
OUT_OF_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "std::bad_alloc",
    "out of memory",
    "_STATUS_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
)


MOST_PREPACKED_BYTES = 2**31  # Two more copies of a larger model's weights are not worth the memory.
TYPICAL_TOKENS = 256  # In a batch, which oneDNN chooses the layout for.


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (number or "0").isdecimal()):
        raise InputError(f'Unknown device "{name}". Give auto, cpu, cuda, or a numbered one such as cuda:1.')
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs. Use {option('device', 'cpu')}."
        )
    return torch.device(name)


def choose_dtype(name: str) -> torch.dtype:
    """`auto` is float32 here. It becomes bfloat16 only before it gets here, once a model has been checked."""
    return torch.float32 if name == "auto" else getattr(torch, name)


def has_fast_bfloat16() -> bool:
    """Whether the CPU is of a kind on which bfloat16 was measured to be faster.

    Those are Intel's with AMX, if the operating system lets it be used, and AMD's with AVX-512 BF16.
    """
    has = torch.cpu.get_capabilities().get
    is_amd = has("sse4a")  # No other maker has these instructions, and a virtual machine may hide the name.
    return bool((has("amx_bf16") and torch.cpu._init_amx()) or (has("avx512_bf16") and is_amd))


def not_finite(what: str) -> RunError:
    return RunError(f"{what}. Lower {option('lr')}, or use {option('dtype', 'float32')}.")


def is_out_of_memory(error: BaseException) -> bool:
    in_message = isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY)
    return in_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Row(NamedTuple):
    """A sequence in chunks. A causal model may compute once the leading chunks that rows have in common.

    `types` are its segment ids, if it has any.
    """

    chunks: tuple[Ids, ...]
    reads: Sequence[int]
    types: Ids = ()

    @property
    def ids(self) -> Ids:
        return tuple(chain.from_iterable(self.chunks))


class Inputs(NamedTuple):
    """A model's keyword arguments, and the row and column of every read position."""

    arguments: dict[str, Tensor]
    reads: tuple[Tensor, Tensor]


def by_budget(lengths: Sequence[int], budget: int, padded: bool) -> Iterator[list[int]]:
    """Indices in groups of at most `budget` tokens, like lengths together. A longer example goes alone."""
    group: list[int] = []
    total = 0
    for at in sorted(range(len(lengths)), key=lengths.__getitem__):
        total = (len(group) + 1) * lengths[at] if padded else total + lengths[at]
        if group and total > budget:
            yield group
            group, total = [], lengths[at]
        group.append(at)
    if group:
        yield group


def find_layers(model: Any) -> nn.ModuleList | None:
    """None where layers share their weights, as ALBERT's do."""
    count = model.config.get_text_config().num_hidden_layers
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == count]
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=None)


def states_of(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple | list) else output


@contextmanager
def editing_output(layer: nn.Module, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
    def hook(module: object, arguments: object, output: Any) -> Any:
        states = edit(states_of(output))
        return (states, *output[1:]) if isinstance(output, tuple | list) else states

    with layer.register_forward_hook(hook):
        yield


@contextmanager
def recording(layers: nn.ModuleList, keep: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
    """What `keep` takes from the first layer's input and from each layer's output, in one forward pass."""
    kept: list[Tensor] = []

    def before(module: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        kept.append(keep(arguments[0] if arguments else options["hidden_states"]))

    with ExitStack() as hooks:
        hooks.enter_context(layers[0].register_forward_pre_hook(before, with_kwargs=True))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, output: kept.append(keep(states_of(output)))))
        yield kept


class Backbone:
    """Loaded as the language-model class, so that one adapter format serves every head, unless `model` is given."""

    def __init__(self, pretrained: Pretrained, device: torch.device, dtype: torch.dtype, model: Any = None) -> None:
        self.pretrained, self.device, self.dtype = pretrained, device, dtype
        self.architecture = pretrained.architecture
        model, self.missing = _load(pretrained, dtype) if model is None else (model, [])
        self.model: Any = model.to(device).eval().requires_grad_(False)
        self.pad_id: int = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
        self.linear = _linear_modules(self.model)
        self._check()

    def prepacked(self) -> dict[nn.Module, nn.Module]:
        """Not of weights that train: a packed copy would neither follow them nor pass them a gradient."""
        return {module: packed for module, packed in self._prepacked.items() if not module.weight.requires_grad}

    @cached_property
    def _prepacked(self) -> dict[Any, nn.Module]:
        frozen = [_beneath_adapter(module) for module in self.linear.values() if not module.weight.requires_grad]
        # A subclass may compute something else.
        return prepacked([m for m in frozen if type(m).__name__ in ("Linear", "Conv1D")])

    @cached_property
    def width(self) -> int:
        """Of the last hidden state. Measured, since some models project it below the config's size."""
        return self.hidden(self.pad([Row((self.sample_ids(4),), (0,))])).shape[-1]

    @cached_property
    def attending_layers(self) -> list[int]:
        """The layer of each attention matrix, in order. Some models mix attention with convolutions or recurrence."""
        layers, found, length = find_layers(self.model), list[int](), 5
        if layers is None:
            return list(range(self.model.config.get_text_config().num_hidden_layers))

        def note(layer: int, _: object, __: object, output: Any) -> None:
            parts = output[1:] if type(output) is tuple else ()
            found.extend(layer for part in parts if isinstance(part, Tensor) and part.shape[2:] == (length, length))

        with torch.no_grad(), self.attention("eager"), ExitStack() as hooks:
            for at, layer in enumerate(layers):
                for module in layer.modules():
                    hooks.enter_context(module.register_forward_hook(partial(note, at)))
            self.trunk(self.pad([Row((self.sample_ids(length),), (0,))]), output_attentions=True)
        return sorted(set(found)) or list(range(len(layers)))

    @property
    def layer_maps(self) -> dict[str, Any]:
        """The linear modules inside the layers, without those of an embedding or a head."""
        inside = set((find_layers(self.model) or self.model.base_model).modules())
        return {name: module for name, module in self.linear.items() if module in inside}

    def require_lm_head(self) -> None:
        if self.missing:
            raise InputError(
                f"{self.pretrained.location} has no language-model head: it lacks {listing(self.missing, 2)}. "
                f"Use {option('head', 'lab')}, or the checkpoint that it was fine-tuned from."
            )

    def pad(self, rows: Sequence[Row], pad_id: int | None = None) -> Inputs:
        """An ordinary batch. Padding goes on the right whatever the tokenizer prefers, so positions never move."""
        pad_id = self.pad_id if pad_id is None else pad_id
        sequences = [row.ids for row in rows]
        width = max(map(len, sequences))
        arguments = {
            "input_ids": [[*ids, *[pad_id] * (width - len(ids))] for ids in sequences],
            "attention_mask": [[1] * len(ids) + [0] * (width - len(ids)) for ids in sequences],
        }
        if any(row.types for row in rows):
            arguments["token_type_ids"] = [[*row.types, *[0] * (width - len(row.types))] for row in rows]
        reads = torch.tensor(
            [(at, position) for at, row in enumerate(rows) for position in row.reads], device=self.device
        )
        return Inputs(
            {name: torch.tensor(values, device=self.device) for name, values in arguments.items()},
            (reads[:, 0], reads[:, 1]),
        )

    def sample_ids(self, length: int, seed: int = 0) -> Ids:
        """Arbitrary ordinary tokens, for checks on the model."""
        vocabulary = self.pretrained.vocabulary
        usable = [index for index in range(min(vocabulary.rows, 5000)) if index not in vocabulary.special]
        picks = torch.randint(len(usable), (length,), generator=torch.Generator().manual_seed(seed))
        return tuple(usable[pick] for pick in picks.tolist())

    def forward(self, inputs: Inputs) -> Tensor:
        """The model's own logits."""
        return self.model(**inputs.arguments, **self.architecture.forward_options).logits

    def trunk(self, inputs: Inputs, **options: Any) -> Any:
        return self.model.base_model(**inputs.arguments, **self.architecture.forward_options, **options)

    def hidden(self, inputs: Inputs) -> Float[Tensor, "read hidden"]:
        return self.trunk(inputs).last_hidden_state[inputs.reads].float()

    def logits(self, inputs: Inputs, tokens: Tensor | None = None) -> Float[Tensor, "read token"]:
        """The language-model head's logits at the read positions, for `tokens` or the whole vocabulary."""
        return (self._narrow_logits if self._narrows else self._own_logits)(inputs, tokens)

    @contextmanager
    def attention(self, implementation: str) -> Iterator[None]:
        config = self.model.config  # Setting it here sets it for the models inside a wrapper too.
        previous, config._attn_implementation = config._attn_implementation, implementation
        try:
            yield
        finally:
            config._attn_implementation = previous

    @contextmanager
    def custom_attention(self, name: str, attend: Callable[..., tuple[Tensor, None]]) -> Iterator[None]:
        """A block in which the model attends with this function, through Transformers' attention interface."""
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        ALL_ATTENTION_FUNCTIONS[name] = attend
        try:
            with self.attention(name):
                yield
        finally:
            del ALL_ATTENTION_FUNCTIONS[name]

    def error(self, found: Tensor, expected: Tensor) -> float:
        """How far apart two outputs are, where up to 1 is rounding for this dtype."""
        tolerance = 1e-4 if self.dtype == torch.float32 else 5e-2
        return float(((found - expected).norm() / expected.norm() / tolerance).nan_to_num(torch.inf))

    def _own_logits(self, inputs: Inputs, tokens: Tensor | None) -> Tensor:
        logits = self.forward(inputs)[inputs.reads].float()
        return logits if tokens is None else logits[:, tokens]

    def _narrow_logits(self, inputs: Inputs, tokens: Tensor | None) -> Tensor:
        # Only the last matrix is stood in for, so whatever the model does before and after it still runs.
        projection = self.model.get_output_embeddings()
        name = next(name for name, module in self.model.named_modules() if module is projection)
        weight = self._whole_projection if tokens is None and self.dtype != torch.float32 else None
        with replaced(self.model, {name: _NarrowProjection(projection, inputs.reads, tokens, weight)}):
            return self.forward(inputs)[0].float()

    @cached_property
    def _whole_projection(self) -> Tensor:
        """A float32 copy of a frozen matrix, made once."""
        return self.model.get_output_embeddings().weight.detach().float()

    def _check(self) -> None:
        name = self.pretrained.location
        if absent := [key for key in self.missing if key.startswith(f"{self.model.base_model_prefix}.")]:
            raise InputError(f"{name} lacks weights that its config calls for: {listing(absent, 3)}.")
        start = self.sample_ids(4)
        with torch.no_grad():
            one, other = (self.hidden(self.pad([Row((start, self.sample_ids(4, k)), range(4))])) for k in (1, 2))
            if not one.isfinite().all():
                raise InputError(f"{name} gives outputs that are not finite before any training.")
            if not self.architecture.looks_ahead and self.error(one, other) > 0.5:
                raise InputError(
                    f"{name} is configured as a decoder, but later tokens change its earlier outputs. "
                    "Verdicts on it would be wrong, so it is refused."
                )
            _ = self._narrows  # Measured now, while dropout is off.

    @cached_property
    def _narrows(self) -> bool:
        """Whether projecting only the read positions gives the model's own logits."""
        inputs = self.pad([Row((self.sample_ids(6),), (2, 5))])
        tokens = torch.tensor(self.sample_ids(3), device=self.device)
        try:
            return self.error(self._narrow_logits(inputs, tokens), self._own_logits(inputs, tokens)) <= 1
        except Exception:  # A head built another way fails in a way of its own.
            return False


def _load(pretrained: Pretrained, dtype: torch.dtype) -> tuple[Any, list[str]]:
    """The model, and the weights that its files lack."""
    with loading(pretrained.location), torch.random.fork_rng(devices=[]):
        model, report = pretrained.language_model_class.from_pretrained(
            pretrained.location, dtype=dtype, output_loading_info=True, **pretrained.options
        )
    return model, sorted(report["missing_keys"])


def _linear_modules(model: Any) -> dict[str, Any]:
    """All but the projection onto the vocabulary. One that has an adapter on it counts as one."""
    from transformers.pytorch_utils import Conv1D

    adapted = [module for module in model.modules() if _beneath_adapter(module) is not module]
    left_out = {model.get_output_embeddings(), *(part for m in adapted for part in list(m.modules())[1:])}
    modules = {name: module for name, module in model.named_modules() if module not in left_out}
    return {name: m for name, m in modules.items() if isinstance(_beneath_adapter(m), nn.Linear | Conv1D)}


def _beneath_adapter(module: nn.Module) -> nn.Module:
    return module._modules.get("base_layer") or module


class _NarrowProjection(nn.Module):
    """In float32 whatever the backbone's dtype: bfloat16 rounds a logit near 100 to a half."""

    def __init__(
        self, projection: Any, reads: tuple[Tensor, Tensor], tokens: Tensor | None, whole: Tensor | None
    ) -> None:
        super().__init__()
        self.projection, self.reads, self.whole = projection, reads, whole
        self.tokens = slice(None) if tokens is None else tokens

    @property
    def weight(self) -> Tensor:
        return self.projection.weight

    def forward(self, hidden: Float[Tensor, "row position hidden"]) -> Float[Tensor, "1 read token"]:
        hidden, projection = hidden[self.reads][None].float(), self.projection
        weight = self.weight[self.tokens].float() if self.whole is None else self.whole
        logits = nn.functional.linear(
            hidden, weight, None if projection.bias is None else projection.bias[self.tokens].float()
        )
        if hasattr(projection, "lora_A") and not projection.disable_adapters:
            for name in projection.active_adapters:
                low = projection.lora_A[name](projection.lora_dropout[name](hidden))
                logits = logits + projection.scaling[name] * low @ projection.lora_B[name].weight[self.tokens].T
        return logits


def prepacked(linear: list[nn.Module]) -> dict[nn.Module, nn.Module]:
    """A stand-in for each frozen linear module, or none where oneDNN's x86 kernels do not apply.

    It keeps the weights in the layout that oneDNN multiplies fastest, once for each direction.
    """
    weights: list[Any] = [module.weight for module in linear]
    usable = (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and all(weight.is_cpu and (weight.dtype == torch.float32 or _has_bfloat16()) for weight in weights)
        and sum(weight.nbytes for weight in weights) <= MOST_PREPACKED_BYTES
    )
    return {module: _Prepacked(module) for module in linear} if usable else {}


def _has_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _Prepacked(nn.Module):
    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        # A model's own code may ask a layer for its sizes.
        vars(self).update({name: value for name, value in vars(linear).items() if type(value) is int})
        weight = linear.weight.detach() if isinstance(linear, nn.Linear) else linear.weight.detach().T
        self.onward, self.back = (
            torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), TYPICAL_TOKENS)
            for matrix in (weight, weight.T)
        )

    def forward(self, states: Tensor) -> Tensor:
        return _Product.apply(states, self)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, layer: _Prepacked) -> Tensor:
        context.layer = layer
        return torch.ops.mkldnn._linear_pointwise(states, layer.onward, layer.bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return torch.ops.mkldnn._linear_pointwise(gradients[0], context.layer.back, None, "none", [], ""), None


@contextmanager
def replaced(model: nn.Module, modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Stand other modules in for the named ones, for a while."""
    originals = {name: model.get_submodule(name) for name in modules}
    try:
        for name, module in modules.items():
            model.set_submodule(name, module)
        yield
    finally:
        for name, module in originals.items():
            model.set_submodule(name, module)


def shared_backbone(pretrained: Pretrained, device_name: str, dtype_name: str) -> Backbone:
    """The process's one backbone, loaded anew only when another is asked for."""
    device = choose_device(device_name)
    dtype = choose_dtype(dtype_name)
    slot = _slot(pretrained, device, dtype)
    if not slot:
        slot.append(Backbone(pretrained, device, dtype))
    return slot[0]


@lru_cache(maxsize=1)
def _slot(pretrained: Pretrained, device: torch.device, dtype: torch.dtype) -> list[Backbone]:
    """Caching an empty slot frees the previous model before the next one loads."""
    return []
