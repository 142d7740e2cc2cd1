"""A pretrained language model: its padded inputs, its layers, and its outputs at read positions."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from labelprobe.encoding.pretrained import Pretrained, loading
from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.devices import choose_device, choose_dtype, loading_options
from labelprobe.models.kernels import Forward, at_places, faster_linear, float32_product, multiplies, patched
from labelprobe.models.rounding import (
    Difference,
    beyond_rounding,
    computes_in_float32,
    computing_in_float32,
    rounds_coarsely,
)
from labelprobe.models.rows import Inputs, Row
from labelprobe.models.virtual import VirtualTokens
from perturbations import InputError
from perturbations.errors import RunError, listing, option

LEAST_PADDING = 0.15  # With a smaller share of it, picking out the tokens costs what it saves.
ACTIVATION_SHARE, LEAST_ACTIVATION_BYTES = 1 / 4, 2**30  # What activations may take on a CPU, beside the weights.


def not_finite(what: str) -> RunError:
    return RunError(f"{what}. Lower {option('lr')}, or use {option('dtype', 'float32')}.")


def find_layers(model: Any) -> nn.ModuleList | None:
    """Those of the stack that is read. None where layers share their weights, as ALBERT's do."""
    if getattr(model.config, "is_encoder_decoder", False):
        return _largest_list(model.get_decoder())
    return _largest_list(model, model.config.get_text_config().num_hidden_layers)


def _largest_list(model: nn.Module, length: int | None = None) -> nn.ModuleList | None:
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and length in (None, len(m))]
    return max(lists, key=lambda modules: sum(p.numel() for p in modules.parameters()), default=None)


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
    """Loaded as the language-model class, so that one adapter format serves every head.

    A `model` that is given stays where it is, in its dtype. `prepacks` allows copies of its frozen weights, and
    `virtual` is set by a method that adds tokens.
    """

    prepacks = True
    virtual: VirtualTokens | None = None

    def __init__(
        self,
        pretrained: Pretrained,
        device: torch.device,
        dtype: torch.dtype,
        model: Any = None,
        quantize: str | None = None,
    ) -> None:
        self.pretrained, self.dtype, self.architecture = pretrained, dtype, pretrained.architecture
        model, self.missing = _load(pretrained, device, dtype, quantize) if model is None else (model, [])
        self.model: Any = model.eval().requires_grad_(False)
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.quantized: bool = getattr(model, "is_quantized", False)
        self.pad_id: int = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
        self.rounds_coarsely = rounds_coarsely(model)
        self._widens = self.device.type == "cpu" and not multiplies(dtype)
        self.linear = _linear_modules(self.model)
        for module in map(_beneath_adapter, self.linear.values()):
            # On such a CPU bitsandbytes would repack a weight at its first use, in a form that has no backward pass.
            if getattr(module, "support_avx512bf16_for_cpu", False):
                vars(module)["support_avx512bf16_for_cpu"] = False
        self._check()

    def faster_linear(self) -> dict[nn.Module, Forward]:
        """Not for weights that train: these would pass them no gradient."""
        if computes_in_float32(self.model):
            return {}
        return {module: forward for module, forward in self._faster_linear.items() if not module.weight.requires_grad}

    @cached_property
    def _faster_linear(self) -> dict[Any, Forward]:
        frozen = [_beneath_adapter(module) for module in self.linear.values() if not module.weight.requires_grad]
        return faster_linear(frozen, self.prepacks and not self._widens)

    @property
    def virtual_tokens(self) -> int:
        return self.virtual.count if self.virtual else 0

    @cached_property
    def width(self) -> int:
        """Of the last hidden state. Measured, since some models project it below the config's size."""
        return self.hidden(self.pad([self.sample_row(self.sample_ids(4), (0,))])).shape[-1]

    @property
    def stacks(self) -> list[Any]:
        """The model without its head: one trunk, or an encoder and a decoder."""
        model = self.model
        return [model.get_encoder(), model.get_decoder()] if self.architecture.has_target else [model.base_model]

    @property
    def encoder_layers(self) -> nn.ModuleList | None:
        """Those of the first of two stacks."""
        return _largest_list(self.stacks[0]) if self.architecture.has_target else None

    @property
    def embeddings(self) -> list[Any]:
        """The module that embeds each stack's tokens. Two stacks may have the same one."""
        owners = self.stacks if self.architecture.has_target else [self.model]
        return [owner.get_input_embeddings() for owner in owners]

    @cached_property
    def attending_layers(self) -> list[int]:
        """The layer of each attention matrix, in order. Some models mix attention with convolutions or recurrence."""
        layers, found = find_layers(self.model), list[int]()
        if layers is None:
            return list(range(self.model.config.get_text_config().num_hidden_layers))
        inputs = self.pad([self.sample_row(self.sample_ids(5), (0,))])
        square = inputs.masks[-1].shape[1:] * 2

        def note(layer: int, _: object, __: object, output: Any) -> None:
            parts = output[1:] if type(output) is tuple else ()
            found.extend(layer for part in parts if isinstance(part, Tensor) and part.shape[2:] == square)

        with torch.no_grad(), self.attention("eager"), ExitStack() as hooks:
            for at, layer in enumerate(layers):
                for module in layer.modules():
                    hooks.enter_context(module.register_forward_hook(partial(note, at)))
            self.trunk(inputs, output_attentions=True)
        return sorted(set(found)) or list(range(len(layers)))

    @property
    def layer_maps(self) -> dict[str, Any]:
        """The linear modules inside the layers, without those of an embedding or a head."""
        stacks = [self.encoder_layers or nn.Module(), find_layers(self.model) or self.model.base_model]
        inside = {module for stack in stacks for module in stack.modules()}
        return {name: module for name, module in self.linear.items() if module in inside}

    @cached_property
    def gradient_tokens(self) -> int:
        """The most tokens that a pass with gradients takes where running out of memory gives no error, as on a CPU."""
        matrices: list[Any] = [_beneath_adapter(module) for module in self.layer_maps.values()]
        sizes = [m.in_features + m.out_features if isinstance(m, nn.Linear) else m.nx + m.nf for m in matrices]
        room = max(LEAST_ACTIVATION_BYTES, ACTIVATION_SHARE * sum(p.nbytes for p in self.model.parameters()))
        return int(room / (max(1, sum(sizes)) * self.dtype.itemsize))  # It keeps about each map's input and output.

    def require_lm_head(self) -> None:
        if self.missing:
            raise InputError(
                f"{self.pretrained.location} has no language-model head: it lacks {listing(self.missing, 2)}. "
                f"Use {option('head', 'lab')}, or the checkpoint that it was fine-tuned from."
            )

    def with_virtual_tokens(self, rows: Sequence[Row]) -> Sequence[Row]:
        return [self.virtual.inserted(row) for row in rows] if self.virtual else rows

    def pad(self, rows: Sequence[Row], pad_id: int | None = None) -> Inputs:
        """An ordinary batch. Padding goes on the right whatever the tokenizer prefers, so positions never move."""
        rows, pad_id = self.with_virtual_tokens(rows), self.pad_id if pad_id is None else pad_id
        assert all(bool(row.target) == self.architecture.has_target for row in rows)
        stacks = {"": [row.ids[: row.target or None] for row in rows]}
        if self.architecture.has_target:
            stacks["decoder_"] = [row.ids[row.target :] for row in rows]
        arguments = {}
        for stack, sequences in stacks.items():
            arguments[f"{stack}input_ids"] = padded(sequences, pad_id, self.device)
            arguments[f"{stack}attention_mask"] = padded([[1] * len(ids) for ids in sequences], 0, self.device)
        if any(row.types for row in rows):
            arguments["token_type_ids"] = padded([row.types for row in rows], 0, self.device, max(map(len, stacks[""])))
        places = [(at, read - row.target) for at, row in enumerate(rows) for read in row.reads]
        reads = torch.tensor(places, dtype=torch.long, device=self.device).view(-1, 2)
        inputs = Inputs(arguments, (reads[:, 0], reads[:, 1]))
        if not self.virtual:
            return inputs
        shape = inputs.masks[self.virtual.stack].shape
        return inputs._replace(virtual=self.virtual.numbers(torch.arange(shape[1], device=self.device).expand(shape)))

    def flat(self, inputs: Inputs, stacks: Sequence[Float[Tensor, "row position ..."]]) -> list[Tensor]:
        """Each padded row's values in the order of its ids, from each stack's. Virtual tokens are left out."""
        masks = inputs.masks
        if self.virtual and inputs.virtual is not None:
            masks[self.virtual.stack] &= inputs.virtual < 0
        values, held = torch.cat([stack.to(stacks[0].device) for stack in stacks], dim=1), torch.cat(masks, dim=1)
        return list(values[held.to(values.device)].split(held.sum(dim=1).tolist()))

    def encoding_sources(self, inputs: Inputs) -> Inputs:
        """With the encoder's outputs, computed once for each distinct source. One stack's inputs stay as they are."""
        from transformers.modeling_outputs import BaseModelOutput

        if not self.architecture.has_target:
            return inputs
        ids, mask = inputs.arguments["input_ids"], inputs.arguments["attention_mask"]
        keys = list(map(tuple, ids.masked_fill(mask == 0, -1).tolist()))
        distinct = {key: at for at, key in enumerate(keys)}
        kept, numbers = list(distinct.values()), {key: number for number, key in enumerate(distinct)}
        virtual = None if inputs.virtual is None or (self.virtual and self.virtual.stack) else inputs.virtual[kept]
        sources = inputs._replace(arguments={"input_ids": ids[kept], "attention_mask": mask[kept]}, virtual=virtual)
        with self._running(sources):
            states = self.stacks[0](**sources.arguments).last_hidden_state[[numbers[key] for key in keys]]
        arguments = inputs.arguments | {"input_ids": None, "encoder_outputs": BaseModelOutput(states)}
        return inputs._replace(arguments=arguments, virtual=inputs.virtual if virtual is None else None)

    def new_cache(self) -> Any:
        """An empty cache of keys and values, of the kind that the model makes for itself."""
        from transformers import DynamicCache, EncoderDecoderCache

        if not self.architecture.has_target:
            return DynamicCache(config=self.model.config)
        return EncoderDecoderCache(DynamicCache(), DynamicCache())

    def sample_ids(self, length: int, seed: int = 0) -> Ids:
        """Arbitrary ordinary tokens, for checks on the model."""
        vocabulary = self.pretrained.vocabulary
        usable = [index for index in range(min(vocabulary.rows, 5000)) if index not in vocabulary.special]
        picks = torch.randint(len(usable), (length,), generator=torch.Generator().manual_seed(seed))
        return tuple(usable[pick] for pick in picks.tolist())

    def sample_row(self, ids: Ids, reads: Sequence[int]) -> Row:
        """A row whose read stack holds these ids. A first stack gets arbitrary tokens."""
        source = self.sample_ids(3) if self.architecture.has_target else ()
        return Row((source + ids,), [len(source) + read for read in reads], target=len(source))

    def forward(self, inputs: Inputs) -> Tensor:
        """The model's own logits."""
        with self._running(inputs) as arguments:
            return self.model(**arguments).logits.to(self.device)

    def trunk(self, inputs: Inputs, **options: Any) -> Any:
        """The output of the stack that is read."""
        with self._running(inputs) as arguments:
            if not self.architecture.has_target:
                return self.model.base_model(**arguments, **options)
            encoder, decoder = self.stacks
            source = {name: arguments.pop(name) for name in ("input_ids", "attention_mask")}
            encoded = arguments.pop("encoder_outputs", None) or encoder(**source)
            return decoder(
                **{name.removeprefix("decoder_"): value for name, value in arguments.items()},
                encoder_hidden_states=encoded.last_hidden_state,
                encoder_attention_mask=source["attention_mask"],
                **options,
            )

    def hidden(self, inputs: Inputs) -> Float[Tensor, "read hidden"]:
        return self.trunk(inputs).last_hidden_state.to(self.device)[inputs.reads].float()

    def logits(self, inputs: Inputs, tokens: Tensor | None = None) -> Float[Tensor, "read token"]:
        """The language-model head's logits at the read positions, for `tokens` or the whole vocabulary."""
        return self._projection(self, inputs, tokens)

    @contextmanager
    def attention(self, implementation: str) -> Iterator[None]:
        # Each of T5's stacks has a config of its own. A wrapper's sets those of the models inside it too.
        configs = {id(owner.config): owner.config for owner in (self.model, *self.stacks)}.values()
        previous = [config._attn_implementation for config in configs]
        try:
            for config in configs:
                config._attn_implementation = implementation
            yield
        finally:
            for config, name in zip(configs, previous, strict=True):
                config._attn_implementation = name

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
        tolerance = 5e-2 if self.rounds_coarsely else 1e-4
        return float(((found - expected).norm() / expected.norm() / tolerance).nan_to_num(torch.inf))

    def beyond_rounding(self, differs: Callable[[], Difference]) -> Difference:
        """What `differs` finds between two ways to compute one thing. In 16 bits, float32 must find it too."""
        return beyond_rounding(differs, self.in_float32()) if self.rounds_coarsely else differs()

    def agree(self, found: Callable[[], Tensor], expected: Callable[[], Tensor]) -> bool:
        return not self.beyond_rounding(lambda: self.error(found(), expected()) > 1)

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        is_flash = "flash" in str(self.model.config.get_text_config()._attn_implementation)  # It takes only 16 bits.
        with computing_in_float32(self.model), self.attention("sdpa") if is_flash else nullcontext():
            yield

    @contextmanager
    def _running(self, inputs: Inputs) -> Iterator[dict[str, Any]]:
        """A block for one forward pass, with all its arguments."""
        arguments = {**self.architecture.forward_options, **inputs.arguments}
        with ExitStack() as stack:
            if self.virtual and inputs.virtual is not None:
                arguments |= stack.enter_context(self.virtual.applied(inputs.virtual, arguments.get("past_key_values")))
            # A layer that is computed again in the backward pass would be outside this block.
            if (self._widens or inputs.skips_padding) and not self.model.is_activation_checkpointing:
                widened = self.faster_linear() if self._widens else {}
                stack.enter_context(patched({m: forward for m, forward in widened.items() if "forward" not in vars(m)}))
                stack.enter_context(patched(self._without_padding(inputs.masks) if inputs.skips_padding else {}))
            yield arguments

    def _without_padding(self, masks: list[Tensor]) -> dict[nn.Module, Forward]:
        """A map's stack is told by the shape of its input, so stacks of one shape keep each other's tokens."""
        if any(len(mask) == mask.shape[1] for mask in masks):  # Some models put positions before rows.
            return {}
        merged = {mask.shape: mask | masks[0] if mask.shape == masks[0].shape else mask for mask in masks}
        places = {
            shape: mask.flatten().nonzero()[:, 0]
            for shape, mask in merged.items()
            if 1 - mask.float().mean() >= LEAST_PADDING
        }

        def sparing(forward: Forward, states: Tensor) -> Tensor:
            kept = places.get(states.shape[:-1])
            return forward(states) if kept is None else at_places(forward, states, kept)

        modules = map(self.model.get_submodule, self.linear) if places else ()
        return {module: partial(sparing, module.forward) for module in modules}

    def _own_logits(self, inputs: Inputs, tokens: Tensor | None) -> Tensor:
        logits = self.forward(inputs)[inputs.reads].float()
        return logits if tokens is None else logits[:, tokens]

    def _narrow_logits(self, inputs: Inputs, tokens: Tensor | None) -> Tensor:
        # Only the last matrix is stood in for, so whatever the model does before and after it still runs.
        projection = self.model.get_output_embeddings()
        with patched({projection: partial(_project, projection, inputs.reads, tokens)}):
            return self.forward(inputs)[0].float()

    def _spread_logits(self, inputs: Inputs, tokens: Tensor | None) -> Tensor:
        """For a model that goes on with the whole vocabulary after its last matrix, as BART adds a bias to it."""
        if tokens is None:
            return self._narrow_logits(inputs, None)
        projection, distinct = self.model.get_output_embeddings(), tokens.unique()

        def project(hidden: Tensor) -> Tensor:
            some = _project(projection, inputs.reads, distinct, hidden)
            return some.new_zeros(*some.shape[:2], len(projection.weight)).index_copy(2, distinct.to(some.device), some)

        with patched({projection: project}):
            return self.forward(inputs)[0][:, tokens].float()

    def _check(self) -> None:
        name = self.pretrained.location
        trunk = tuple(f"{path}." for path, module in self.model.named_modules() if module in self.stacks)
        if absent := [key for key in self.missing if key.startswith(trunk)]:
            raise InputError(f"{name} lacks weights that its config calls for: {listing(absent, 3)}.")
        rows = [self.sample_row(self.sample_ids(4) + self.sample_ids(4, seed), range(4)) for seed in (1, 2)]
        with torch.no_grad():
            one, other = (self.hidden(self.pad([row])) for row in rows)
            if not one.isfinite().all():
                raise InputError(f"{name} gives outputs that are not finite before any training.")
            if self.architecture.generates and self.error(one, other) > 0.5:
                raise InputError(
                    f"{name} is configured as a decoder, but later tokens change its earlier outputs. "
                    "Verdicts on it would be wrong, so it is refused."
                )
            self._projection = self._cheapest_projection()  # Measured now, while dropout is off.

    def _cheapest_projection(self) -> Callable[["Backbone", Inputs, Tensor | None], Tensor]:
        """The first way to the logits at the read positions that gives the model's own."""
        inputs = self.pad([self.sample_row(self.sample_ids(6), (2, 5))])
        tokens = torch.tensor(self.sample_ids(3), device=self.device)
        for way in (Backbone._narrow_logits, Backbone._spread_logits):
            with suppress(Exception):  # A head built another way fails in a way of its own.
                if self.agree(partial(way, self, inputs, tokens), partial(self._own_logits, inputs, tokens)):
                    return way
        return Backbone._own_logits


def padded(rows: Sequence[Sequence[int]], filling: int, device: torch.device, width: int | None = None) -> Tensor:
    width = max(map(len, rows)) if width is None else width
    return torch.tensor([[*row, *[filling] * (width - len(row))] for row in rows], dtype=torch.long, device=device)


def _load(
    pretrained: Pretrained, device: torch.device, dtype: torch.dtype, quantize: str | None
) -> tuple[Any, list[str]]:
    """The model, and the weights that its files lack."""
    with loading(pretrained.location), torch.random.fork_rng(devices=[]):
        options = loading_options(pretrained, device, dtype, quantize) | pretrained.options
        model, report = pretrained.language_model_class.from_pretrained(
            pretrained.location, output_loading_info=True, **options
        )
    if any(parameter.is_meta for parameter in model.parameters()):  # Accelerate left these on the disk.
        raise InputError(
            f"{pretrained.location} does not fit in the memory of all the devices together. Use "
            f"{option('quantize', '4bit')}, or {option('dtype', 'bfloat16')}."
        )
    return model, sorted(report["missing_keys"])


def _linear_modules(model: Any) -> dict[str, Any]:
    """All but the projection onto the vocabulary. One that has an adapter on it counts as one."""
    adapted = filter(is_adapted, model.modules())
    left_out = {model.get_output_embeddings(), *(part for m in adapted for part in list(m.modules())[1:])}
    return {name: module for name, module in model.named_modules() if module not in left_out and is_linear(module)}


def is_linear(module: nn.Module) -> bool:
    """With an adapter on it or without."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(_beneath_adapter(module), nn.Linear | Conv1D)


def is_adapted(module: nn.Module) -> bool:
    return _beneath_adapter(module) is not module


def _beneath_adapter(module: nn.Module) -> nn.Module:
    return module._modules.get("base_layer") or module


def _project(
    projection: Any, reads: tuple[Tensor, Tensor], tokens: Tensor | None, hidden: Float[Tensor, "row position hidden"]
) -> Float[Tensor, "1 read token"]:
    """In float32 whatever the backbone's dtype: bfloat16 rounds a logit near 100 to a half."""
    device = projection.weight.device
    hidden = hidden.to(reads[0].device)[reads][None].to(device, torch.float32)
    rows = slice(None) if tokens is None else tokens.to(device)
    logits = float32_product(hidden, projection.weight[rows])
    if projection.bias is not None:
        logits = logits + projection.bias[rows].float()
    if hasattr(projection, "lora_A") and not projection.disable_adapters:
        for name in projection.active_adapters:
            low = float32_product(projection.lora_dropout[name](hidden), projection.lora_A[name].weight)
            logits = logits + projection.scaling[name] * float32_product(low, projection.lora_B[name].weight[rows])
    return logits


def shared_backbone(pretrained: Pretrained, device_name: str, dtype_name: str, quantize: str | None = None) -> Backbone:
    """The process's one backbone, loaded anew only when another is asked for."""
    device, dtype = choose_device(device_name), choose_dtype(dtype_name)
    slot = _slot(pretrained, device, dtype, quantize)
    if not slot:
        gc.collect()  # A model's modules refer to one another, so the previous one is freed only by this.
        slot.append(Backbone(pretrained, device, dtype, quantize=quantize))
    return slot[0]


def make_room() -> None:
    """Free the process's backbone, and any other model that has served, before one is loaded beside them."""
    _slot.cache_clear()
    gc.collect()


@lru_cache(maxsize=1)
def _slot(pretrained: Pretrained, device: torch.device, dtype: torch.dtype, quantize: str | None) -> list[Backbone]:
    """Caching an empty slot frees the previous model before the next one loads."""
    return []
