"""Several LoRA fits in one packed line. Each has its own batches, adapter and optimizer.

A fit gets the gradients that it would get alone, but for dropout, whose masks are drawn for the whole line.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from labelprobe.data.task import Task
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier, longest_in
from labelprobe.models.kernels import Forward, patched
from labelprobe.models.methods.method import LORA_SETTINGS, Weights, holding
from labelprobe.models.training import Fit, State
from labelprobe.spec import RunSpec, digest

SHARED_SETTINGS = ("model", "head", "loss", "dtype", "quantize", "gradient_checkpointing", *LORA_SETTINGS)


class Member(NamedTuple):
    """One fit, with the state that it goes on from, if any, and what `Fit.run` would be given."""

    spec: RunSpec
    prompt: Prompt
    task: Task
    state: State | None = None
    on_step: Callable[[int], None] | None = None
    on_checkpoint: Callable[[State], None] | None = None
    on_log: Callable[[int, dict[str, float]], None] | None = None


def kind_of_fit(spec: RunSpec, prompt: Prompt) -> Hashable | None:
    """Fits of one kind can share a line. None is for one that cannot."""
    if spec.method != "lora":
        return None
    return *(getattr(spec, name) for name in SHARED_SETTINGS), prompt.targets, prompt.slots, prompt.has_reply


def train_together(backbone: Backbone, members: Sequence[Member]) -> list[State] | None:
    """Each member's last state. None, with nothing trained, if the model has no fast path."""
    first_weights = []
    for member in members:
        with Classifier(backbone, member.spec, member.prompt) as alone:
            first_weights.append(alone.copy_weights())
    longest = max(longest_in(member.task, member.prompt, backbone.pretrained) for member in members)
    with Classifier(backbone, members[0].spec, members[0].prompt, longest) as host:
        if host.fast is None:
            return None
        fits = [
            Fit(_Guest(host, member, weights), member.task, member.state)
            for member, weights in zip(members, first_weights, strict=True)
        ]
        with fits[0].training():
            while going := {fit: member for fit, member in zip(fits, members, strict=True) if not fit.is_finished}:
                _Step(host, list(going)).take()
                for fit, member in going.items():
                    fit.after_step(member.on_step, member.on_checkpoint, member.on_log)
        return [fit.snapshot() for fit in fits]


class _Guest(Classifier):
    """The host's model with weights of its own, which take the place of the host's while it is evaluated."""

    def __init__(self, host: Classifier, member: Member, weights: Weights) -> None:
        vars(self).update(vars(host), spec=member.spec, prompt=member.prompt)
        self._hosts = host.parameters()
        self._weights = {name: nn.Parameter(weights[name].to(p.device)) for name, p in self._hosts.items()}

    def parameters(self) -> dict[str, nn.Parameter]:
        return self._weights

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating(), holding(self._hosts, {name: p.data for name, p in self._weights.items()}):
            yield


class _Step:
    """One step of each fit. All adapters are multiplied as one of their summed rank, and a token keeps its own part."""

    def __init__(self, host: Classifier, fits: list[Fit]) -> None:
        self.host, self.fits = host, fits
        self.batches = [fit.next_batch() for fit in fits]
        self.inputs: list[Encoded] = [encoded for inputs, _ in self.batches for encoded in inputs]
        self.gold = torch.cat([gold for _, gold in self.batches])
        self.owners = [at for at, (inputs, _) in enumerate(self.batches) for _ in inputs]
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in host.parameters().items()}
        self._marked: tuple[object, Tensor] = None, torch.empty(0)

    def take(self) -> None:
        started = perf_counter()
        losses = self.fits[0].within_memory(self.inputs, self._backward)
        for fit, loss, batch in zip(self.fits, losses, self.batches, strict=True):
            fit.update(loss, *batch)
        for fit, (inputs, _) in zip(self.fits, self.batches, strict=True):
            fit.state.tally.seconds += (perf_counter() - started) * len(inputs) / len(self.inputs)

    def _backward(self, groups: list[list[int]]) -> list[float]:
        host, fast = self.host, self.host.fast
        assert fast is not None
        for fit in self.fits:
            fit.optimizer.zero_grad()
        torch.manual_seed(int(digest([(fit.spec.seed, fit.state.tally.step) for fit in self.fits]), 16))
        owners, totals = torch.tensor(self.owners), torch.zeros(len(self.fits))
        units = torch.tensor([host.loss_units(gold, inputs) for inputs, gold in self.batches])[owners]
        adapted = [module for module in host.backbone.model.modules() if hasattr(module, "lora_A")]
        forwards: dict[nn.Module, Forward] = {module: partial(self._adapted, module) for module in adapted}
        forwards |= {host.head: self._head} if host.head else {}
        with host.packed(), patched(forwards):
            try:
                for group in groups:
                    fast.owners = owners[group].tolist()
                    losses = host.losses([self.inputs[at] for at in group], self.gold[group])
                    losses = losses / units[group].to(losses.device)
                    for fit in self.fits:
                        fit.note_memory()
                    losses.sum().backward()
                    totals.index_add_(0, owners[group], losses.detach().cpu())
            finally:
                fast.owners = ()
        return totals.tolist()

    def _each(self, parameter: Tensor) -> list[Tensor]:
        return [fit.parameters[self.names[parameter]] for fit in self.fits]

    def _adapted(self, module: Any, states: Tensor) -> Tensor:
        down, up = (self._each(matrix["default"].weight) for matrix in (module.lora_A, module.lora_B))
        low = nn.functional.linear(module.lora_dropout["default"](states.to(down[0].dtype)), torch.cat(down))
        kept = self._membership(states.shape[-2]).to(low.device)[..., None] * module.scaling["default"]
        low = (low.unflatten(-1, (len(down), -1)) * kept).flatten(-2)
        result = module.base_layer(states)
        return (result + nn.functional.linear(low, torch.cat(up, dim=1))).to(result.dtype)

    def _membership(self, tokens: int) -> Float[Tensor, "token fit"]:
        """Of the whole line, or of its read places where the last layer is given only those."""
        fast = self.host.fast
        assert fast is not None
        if self._marked[0] is not fast.line:
            marks = torch.zeros(fast.attending.length, len(self.fits))
            for places, owner in zip(fast.line.places, fast.owners, strict=True):
                marks[places, owner] = 1
            self._marked = fast.line, marks.to(self.host.backbone.device)
        marks = self._marked[1]
        return marks if tokens == len(marks) else marks[fast.attending.read_places]

    def _head(self, pooled: Float[Tensor, "example hidden"]) -> Float[Tensor, "example class"]:
        head, fast = self.host.head, self.host.fast
        assert head is not None and fast is not None
        weight, bias = (torch.stack(self._each(parameter))[list(fast.owners)] for parameter in (head.weight, head.bias))
        return (weight @ pooled[..., None]).squeeze(-1) + bias
