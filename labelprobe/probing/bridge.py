"""A copy of a classifier with TransformerLens's hooks in it, whose patched passes compute only what a patch reaches."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy, deepcopy
from functools import partial
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from labelprobe.encoding.pretrained import Pretrained
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.backbone import editing_output, find_layers, is_adapted, is_linear, states_of
from labelprobe.models.classifier import Classifier
from labelprobe.models.devices import is_out_of_memory
from labelprobe.models.foreign import is_classifier, sharing_weights
from labelprobe.models.kernels import faster_linear, faster_modules, patched
from labelprobe.models.rounding import computes_in_float32
from labelprobe.probing.contrast import Contrast, agree
from labelprobe.probing.probe import Unavailable

Site = tuple[str, int]
Positions = Bool[Tensor, "text position"]
Edit = Callable[[Tensor], Tensor]

HOOKS = {"residual": "hook_in", "heads": "attn.hook_z", "mlp": "hook_mlp_out"}
PROCESSOR_LOADER = "transformer_lens.model_bridge.sources.transformers.source.load_modality_processor"


class Pass(NamedTuple):
    """An unedited forward pass: its scores, the activation at each site, and each layer's whole output.

    `feeding` has the outputs of the maps that come before a layer's attention, which later positions look at.
    """

    scores: Tensor
    activations: dict[Site, Tensor]
    outputs: list[Any]
    feeding: dict[nn.Module, Tensor]


def read_mask(contrast: Contrast, like: Tensor) -> Positions:
    mask = torch.zeros(like.shape[:2], dtype=torch.bool, device=like.device)
    for row, encoded, slot in zip(mask, contrast.true, contrast.slot, strict=True):
        row[list(encoded.reads[slot])] = True
    return mask


def putting(source: Tensor, mask: Tensor) -> Edit:
    """`mask` covers the activation's leading axes."""
    mask = mask.reshape(*mask.shape, *[1] * (source.ndim - mask.ndim))
    return lambda activation: torch.where(mask.to(activation.device), source, activation)


class Sparing:
    """Steers the maps that work on one token at a time, so that they compute only the positions that a patch reached.

    The others keep what the unpatched pass gave them. In a decoder patched at its read position, one token is left.
    `points` are TransformerLens's hooks by site.
    """

    def __init__(self, layers: nn.ModuleList, points: Mapping[Site, Any]) -> None:
        from transformers.activations import NewGELUActivation

        self.layers, self.points = list(layers), points
        linear = [m for m in layers.modules() if is_linear(m)]
        activations = [m for m in layers.modules() if type(m).__module__ == NewGELUActivation.__module__]
        device = next(layers.parameters()).device
        self._faster = faster_linear(linear, copies=False) | faster_modules(activations, device)
        inner = {part for m in filter(is_adapted, linear) for part in m.modules() if part is not m}
        steered = [m for m in (*linear, *activations) if m not in inner]
        self.forwards: dict[nn.Module, Edit] = {m: self._faster.get(m, m.forward) for m in steered}
        self._attended, self._live = False, torch.zeros(0, 0, dtype=torch.bool)

    @contextmanager
    def recording(self) -> Iterator[dict[nn.Module, Tensor]]:
        feeding: dict[nn.Module, Tensor] = {}

        def forward(module: nn.Module, states: Tensor) -> Tensor:
            output = self.forwards[module](states)
            if not self._attended:
                feeding[module] = output.clone()
            return output

        def note(site: Site, _: Tensor) -> None:
            self._attended = site[0] == "heads"

        with self._steering(forward, note):
            yield feeding

    @contextmanager
    def beside(self, known: Pass, seen: Positions, read: Positions, edited: Sequence[Site]) -> Iterator[None]:
        """Enter this after the edits' hooks are on. A layer matters at `seen`, and the last one only at `read`."""

        def forward(module: nn.Module, states: Tensor) -> Tensor:
            live = self._live.to(states.device)
            if states.shape[:-1] != live.shape or (not self._attended and module not in known.feeding):
                return self.forwards[module](states)
            if not self._attended and not live.any():
                return known.feeding[module].clone()
            some = self.forwards[module](states[live] if live.any() else states[0, :1])
            whole = some.new_zeros(*live.shape, some.shape[-1]) if self._attended else known.feeding[module].clone()
            whole[live] = some
            return whole

        def note(site: Site, activation: Tensor) -> None:
            kind, layer = site
            self._attended = kind == "heads"
            moved = (activation.flatten(2) != known.activations[site].flatten(2)).any(2).to(seen.device)
            if self._attended:
                moved |= self._live | (("mlp", layer) in edited)
            self._live = moved & (read if self._attended and layer == len(self.layers) - 1 else seen)

        def fill(layer: int, states: Tensor) -> Tensor:
            return torch.where(self._live[..., None].to(states.device), states, states_of(known.outputs[layer]))

        if ("residual", len(self.layers)) in edited:  # That edit is made inside the layer, where `fill` would undo it.
            yield
            return
        with self._steering(forward, note), ExitStack() as hooks:
            for at, layer in enumerate(self.layers):
                hooks.enter_context(editing_output(layer, partial(fill, at)))
            yield

    @contextmanager
    def _steering(self, forward: Callable[..., Tensor], note: Callable[[Site, Tensor], None]) -> Iterator[None]:
        steered = {module: partial(forward, module) for module in self.forwards}
        with patched(self._faster | steered), ExitStack() as stack:
            for site in ((kind, at) for at in range(len(self.layers)) for kind in ("residual", "heads")):
                hook = self.points[site].register_forward_hook(lambda _, __, output, site=site: note(site, output))
                stack.enter_context(hook)
            yield


class StoredClassifier(Classifier):
    """A run's trained model as users get it: a Classifier that also gives its `bridge`."""

    def __init__(self, classifier: Classifier) -> None:
        vars(self).update(vars(classifier))

    def bridge(self) -> Any:
        """The model as a TransformerLens `TransformerBridge`, which is what the `patching` probe runs.

        It has the adapter merged in, and shares all other weights with `model`, so change none of them in place.
        """
        return _booted(self, _merged(self))


def _merged(classifier: Classifier) -> Any:
    if classifier.backbone.virtual_tokens:
        raise Unavailable("virtual-tokens")
    if classifier.backbone.quantized:
        raise Unavailable("quantized")
    return classifier.method.merged()


def _booted(classifier: Classifier, model: Any) -> Any:
    """The bridge on a copy of the classifier's Transformers `model`, which TransformerLens alters."""
    pretrained, kind = classifier.backbone.pretrained, classifier.backbone.device.type
    if places := getattr(model, "hf_device_map", None):  # TransformerLens takes a bare number for an NVIDIA GPU.
        model.hf_device_map = {name: f"{kind}:{at}" if isinstance(at, int) else at for name, at in places.items()}
    # TransformerLens would fetch a multimodal model's image processor, and pip-install torchvision for it.
    # If that function moves, this fails, and so the probe is left out rather than anything installed.
    with _failing_as_unavailable(classifier), _quiet(), patch(PROCESSOR_LOADER, lambda *_: None):
        from transformer_lens.model_bridge import TransformerBridge

        bridge = TransformerBridge.boot_transformers(
            pretrained.location,
            hf_model=_as_language_model(model, pretrained) if is_classifier(model) else model,
            tokenizer=deepcopy(classifier.tokenizer),
        )
    model.eval()
    return bridge.eval()


@contextmanager
def _failing_as_unavailable(classifier: Classifier) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each architecture that TransformerLens lacks fails in a way of its own.
        if is_out_of_memory(error):
            raise
        raise Unavailable("no-bridge", family=classifier.backbone.model.config.model_type) from error


class Bridge:
    """A site is a kind in HOOKS and a layer. The residual stream has one more, after the last layer."""

    def __init__(self, classifier: Classifier, check: Contrast) -> None:
        self.classifier = twin = copy(classifier)
        twin.backbone, twin.fast = copy(classifier.backbone), None
        try:  # With an adapter beside the original's own weights, it takes no room and nothing is rounded.
            self._boot(classifier, sharing_weights(classifier.backbone.model), check)
        except Unavailable:
            self._boot(classifier, _merged(classifier), check)
        self.sparing: Sparing | None = Sparing(self._stack, self._points)
        if twin.backbone.beyond_rounding(lambda: not self._spares_soundly(check)):
            self.sparing = None

    def _boot(self, original: Classifier, model: Any, check: Contrast) -> None:
        """TransformerLens passes an adapter by where it splits a matrix that gives queries, keys and values at once."""
        twin, uncalled = self.classifier, set(filter(is_adapted, (find_layers(model) or model).modules()))
        twin.model = twin.backbone.model = model
        bridge = _booted(original, model)
        with _failing_as_unavailable(original), ExitStack() as hooks:
            self.layers = len(bridge.blocks)
            names = {(kind, at): f"blocks.{at}.{hook}" for kind, hook in HOOKS.items() for at in range(self.layers)}
            names["residual", self.layers] = f"blocks.{self.layers - 1}.hook_out"
            self._points = {site: bridge.hook_dict[name] for site, name in names.items()}
            self._stack = cast(nn.ModuleList, find_layers(model))
            for module in uncalled:
                hooks.enter_context(module.register_forward_hook(lambda called, *_: uncalled.discard(called)))
            difference = twin.backbone.beyond_rounding(partial(self._difference, original, check))
        if difference or uncalled:
            raise Unavailable("bridge-differs", difference=difference)

    def _difference(self, original: Classifier, check: Contrast) -> float:
        """Between the two models' logits, or 0 if they agree."""
        with original.backbone.in_float32() if computes_in_float32(self.classifier.model) else nullcontext():
            found, expected = self.classifier.logits(check.true), original.logits(check.true)
        return 0 if agree(original, found, expected) else float((found - expected).abs().max())

    def record(self, contrast: Contrast, inputs: Sequence[Encoded]) -> Pass:
        activations: dict[Site, Tensor] = {}
        outputs: list[Any] = []

        def keeper(site: Site) -> Edit:
            return lambda activation: activations.setdefault(site, activation.clone())

        with ExitStack() as hooks:
            for layer in self._stack:
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output: outputs.append(output)))
            feeding = hooks.enter_context(self.sparing.recording()) if self.sparing else {}
            scores = self.scores(contrast, inputs, {site: keeper(site) for site in self._points})
        if activations.keys() != self._points.keys():
            raise Unavailable("bridge-hooks-silent")
        return Pass(scores, activations, outputs, feeding)

    def scores(
        self, contrast: Contrast, inputs: Sequence[Encoded], edits: Mapping[Site, Edit], known: Pass | None = None
    ) -> Tensor:
        """With `known`, the pass on the same inputs, what the edits cannot reach is not computed again."""
        first = min(min(layer for _, layer in edits), self.layers - 1) if known else 0
        originals = list(self._stack)[:first]
        try:
            for at, layer in enumerate(originals):
                self._stack[at] = _Known(layer, known.outputs[at] if known else None)
            for site, edit in edits.items():
                self._points[site].add_hook(lambda activation, hook, edit=edit: edit(activation))
            if not (known and self.sparing):
                return contrast.scores(self.classifier, inputs)
            with self.sparing.beside(known, *self._mattering(contrast, inputs), list(edits)):
                return contrast.scores(self.classifier, inputs)
        finally:
            for at, layer in enumerate(originals):
                self._stack[at] = layer
            for site in edits:
                self._points[site].remove_hooks()

    def _mattering(self, contrast: Contrast, inputs: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
        """The positions that can reach the scores from any layer, and from the last."""
        seen = torch.zeros(len(inputs), max(len(encoded.ids) for encoded in inputs), dtype=torch.bool)
        read, pools_itself = torch.zeros_like(seen), is_classifier(self.classifier.backbone.model)
        for at, (encoded, slot) in enumerate(zip(inputs, contrast.slot, strict=True)):
            seen[at, : len(encoded.ids if pools_itself else self.classifier.prompt.visible(encoded))] = True
            read[at, list(encoded.reads[slot])] = True
        device = self.classifier.backbone.device
        return seen.to(device), (seen if pools_itself else read).to(device)

    def _spares_soundly(self, check: Contrast) -> bool:
        """Not where tokens meet outside attention, as in a layer that has a recurrence beside it."""

        def shaken(activation: Tensor) -> Tensor:
            chosen = torch.arange(activation.shape[1], device=activation.device) % 3 == 2
            return torch.where(chosen[:, None, None], -4 * activation, activation)

        edits, known = {("heads", 0): shaken}, self.record(check, check.true)
        found, expected = (self.scores(check, check.true, edits, given) for given in (known, None))
        return agree(self.classifier, found, expected, strictness=10)


def _as_language_model(classifier: Any, pretrained: Pretrained) -> Any:
    """TransformerLens knows no sequence classifiers. Hooks put into this model's trunk are in the classifier's too."""
    config = deepcopy(classifier.config)
    with torch.device("meta"):  # Its trunk is about to be replaced, and its head is never run.
        model = pretrained.language_model_class.from_config(config, dtype=classifier.dtype)
    setattr(model, model.base_model_prefix, None)
    model.to_empty(device=classifier.device)
    model.config.architectures = [type(model).__name__]
    setattr(model, model.base_model_prefix, classifier.base_model)
    return model.eval()


class _Known(nn.Module):
    """Stands in for a layer whose output is known."""

    def __init__(self, layer: nn.Module, output: Any) -> None:
        super().__init__()
        self.layer, self.output = layer, output

    def __getattr__(self, name: str) -> Any:
        layer = self._modules["layer"]
        return layer if name == "layer" else getattr(layer, name)

    def forward(self, *_: Any, **__: Any) -> Any:
        return self.output


@contextmanager
def _quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.disable(disabled)
