"""A pretrained language model, and its outputs at read positions alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from labelprobe.encoding.pretrained import Pretrained, loading
from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.prepacking import prepacked
from labelprobe.models.rows import Inputs, Row, pad
from perturbations import InputError
from perturbations.errors import listing


class Backbone:
    """Loaded as the language-model class, so that one adapter format serves every head, unless `model` is given."""

    def __init__(self, pretrained: Pretrained, device: torch.device, dtype: torch.dtype, model: Any = None) -> None:
        self.pretrained, self.device, self.dtype = pretrained, device, dtype
        model, self.missing = _load(pretrained, dtype) if model is None else (model, [])
        self.model: Any = model.to(device).eval().requires_grad_(False)
        self.pad_id: int = getattr(model.config, "pad_token_id", None) or 0
        self.linear = _linear_modules(self.model)
        self._check()

    @cached_property
    def prepacked(self) -> dict[nn.Module, nn.Module]:
        # A subclass may compute something else.
        return prepacked([m for m in self.linear.values() if type(m).__name__ in ("Linear", "Conv1D")])

    @cached_property
    def width(self) -> int:
        """Of the last hidden state. Measured, since some models project it below the config's size."""
        return self.hidden(self.pad([Row((self.sample_ids(4),), (0,))])).shape[-1]

    def require_lm_head(self) -> None:
        if self.missing:
            raise InputError(
                f"{self.pretrained.location} has no language-model head: it lacks {listing(self.missing, 2)}. "
                "Use --head lab, or the checkpoint that it was fine-tuned from."
            )

    def pad(self, rows: list[Row]) -> Inputs:
        return pad(rows, self.pad_id, self.device)

    def sample_ids(self, length: int, seed: int = 0) -> Ids:
        """Arbitrary ordinary tokens, for checks on the model."""
        vocabulary = self.pretrained.vocabulary
        usable = [index for index in range(min(len(vocabulary.tokenizer), 5000)) if index not in vocabulary.special]
        picks = torch.randint(len(usable), (length,), generator=torch.Generator().manual_seed(seed))
        return tuple(usable[pick] for pick in picks.tolist())

    def forward(self, inputs: Inputs) -> Tensor:
        """The model's own logits."""
        return self.model(**inputs.arguments, **self._no_cache).logits

    def trunk(self, inputs: Inputs, **options: Any) -> Any:
        return self.model.base_model(**inputs.arguments, **self._no_cache, **options)

    def hidden(self, inputs: Inputs) -> Float[Tensor, "read hidden"]:
        return self.trunk(inputs).last_hidden_state[inputs.reads].float()

    def logits(self, inputs: Inputs, tokens: Tensor | None = None) -> Float[Tensor, "read token"]:
        """The language-model head's logits at the read positions, for `tokens` or the whole vocabulary."""
        return (self._narrow_logits if self._narrows else self._own_logits)(inputs, tokens)

    @contextmanager
    def attention(self, implementation: str) -> Iterator[None]:
        config = self.model.config
        previous, config._attn_implementation = config._attn_implementation, implementation
        try:
            yield
        finally:
            config._attn_implementation = previous

    def error(self, found: Tensor, expected: Tensor) -> float:
        """How far apart two outputs are, where up to 1 is rounding for this dtype."""
        tolerance = 1e-4 if self.dtype == torch.float32 else 5e-2
        return float(((found - expected).norm() / expected.norm() / tolerance).nan_to_num(torch.inf))

    @property
    def _no_cache(self) -> dict[str, bool]:
        return {"use_cache": False} if self.pretrained.causal else {}

    def _own_logits(self, inputs: Inputs, tokens: Tensor | None) -> Tensor:
        logits = self.forward(inputs)[inputs.reads].float()
        return logits if tokens is None else logits[:, tokens]

    def _narrow_logits(self, inputs: Inputs, tokens: Tensor | None) -> Tensor:
        # Only the last matrix is stood in for, so whatever the model does before and after it still runs.
        projection = self.model.get_output_embeddings()
        name = next(name for name, module in self.model.named_modules() if module is projection)
        with replaced(self.model, {name: _NarrowProjection(projection, inputs.reads, tokens)}):
            return self.forward(inputs)[0].float()

    def _check(self) -> None:
        name = self.pretrained.location
        if absent := [key for key in self.missing if key.startswith(f"{self.model.base_model_prefix}.")]:
            raise InputError(f"{name} lacks weights that its config calls for: {listing(absent, 3)}.")
        if len(self.pretrained.vocabulary.tokenizer) > self.model.get_input_embeddings().weight.shape[0]:
            raise InputError(f"The tokenizer of {name} has more tokens than the model has embeddings.")
        start = self.sample_ids(4)
        with torch.no_grad():
            one, other = (self.hidden(self.pad([Row((start, self.sample_ids(4, k)), range(4))])) for k in (1, 2))
            if not one.isfinite().all():
                raise InputError(f"{name} gives outputs that are not finite before any training.")
            if self.pretrained.causal and self.error(one, other) > 0.5:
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
    from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

    auto = AutoModelForCausalLM if pretrained.causal else AutoModelForMaskedLM
    with loading(pretrained.location), torch.random.fork_rng(devices=[]):
        model, report = auto.from_pretrained(
            pretrained.location, dtype=dtype, output_loading_info=True, **pretrained.options
        )
    return model, sorted(report["missing_keys"])


def _linear_modules(model: Any) -> dict[str, nn.Module]:
    """All but the projection onto the vocabulary."""
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}


class _NarrowProjection(nn.Module):
    def __init__(self, projection: nn.Linear, reads: tuple[Tensor, Tensor], tokens: Tensor | None) -> None:
        super().__init__()
        self.projection, self.reads, self.tokens = projection, reads, tokens

    @property
    def weight(self) -> Tensor:
        return self.projection.weight

    def forward(self, hidden: Float[Tensor, "row position hidden"]) -> Float[Tensor, "1 read token"]:
        hidden = hidden[self.reads][None]
        if self.tokens is None:
            return self.projection(hidden)
        # In float32 whatever the backbone's dtype: bfloat16 rounds a logit near 100 to a half.
        bias = None if self.projection.bias is None else self.projection.bias[self.tokens].float()
        return nn.functional.linear(hidden.float(), self.weight[self.tokens].float(), bias)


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


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (number or "0").isdecimal()):
        raise InputError(f'Unknown device "{name}". Give auto, cpu, cuda, or a numbered one such as cuda:1.')
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name}: PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu.")
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that has it. A CPU without it emulates it, several times slower than float32."""
    if name != "auto":
        return getattr(torch, name)
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def shared_backbone(pretrained: Pretrained, device_name: str, dtype_name: str) -> Backbone:
    """The process's one backbone, loaded anew only when another is asked for."""
    device = choose_device(device_name)
    slot = _slot(pretrained, device, choose_dtype(dtype_name, device))
    if not slot:
        slot.append(Backbone(pretrained, device, choose_dtype(dtype_name, device)))
    return slot[0]


@lru_cache(maxsize=1)
def _slot(pretrained: Pretrained, device: torch.device, dtype: torch.dtype) -> list[Backbone]:
    """Caching an empty slot frees the previous model before the next one loads."""
    return []
