"""A model's forward and backward pass as CUDA graphs: recorded once a shape, then launched in one call each."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from labelprobe.models.backbone import Backbone
from labelprobe.models.errors import is_out_of_memory

log = logging.getLogger("labelprobe")

Pass = Callable[..., Tensor]


class Recordings:
    """Of one pass, whose backward pass must come before the next `run`: all shapes work in the same memory.

    A model that cannot be recorded is run kernel by kernel, with the same results. PyTorch's `make_graphed_callables`
    does not serve, since it hands out gradients that the next micro-batch overwrites.
    """

    def __init__(self, backbone: Backbone, parameters: Sequence[Tensor]) -> None:
        self.backbone, self.parameters = backbone, parameters
        self.by_shape: dict[tuple[torch.Size, ...], _Recording] = {}
        self.stopped, self.runs = False, 0
        self.pool = torch.cuda.graph_pool_handle()

    def run(self, compute: Pass, *given: Tensor) -> Tensor:
        """`compute(*given)`, with gradients for the parameters."""
        shape = tuple(tensor.shape for tensor in given)
        if shape not in self.by_shape and not self.stopped:
            try:
                self.by_shape[shape] = self._record(compute, given)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                log.debug(f"{self.backbone.pretrained.location} trains without CUDA graphs: {error}")
                self.stop()
        if self.stopped:
            return compute(*given)
        self.runs += 1
        return _Replay.apply(self, self.by_shape[shape], given, *self.parameters)

    def stop(self) -> None:
        """Give the memory back, and record no more."""
        self.by_shape.clear()
        self.stopped = True

    def _record(self, compute: Pass, given: Sequence[Tensor]) -> "_Recording":
        """Trusted once it has matched a plain pass with the same dropout. The random state is left as it was."""
        device = given[0].device
        torch.cuda.synchronize(device)
        try:
            with torch.cuda.stream(_stream(device)):
                with torch.random.fork_rng(devices=[device]):
                    expected = _plain_pass(compute, given, self.parameters)
                with torch.random.fork_rng(devices=[device]):
                    recording = _Recording(compute, given, self.parameters, self.pool)
                    found = recording.forward(given)
                    pairs = zip((found, recording.backward(_some_slope(found))), expected, strict=True)
                if any(not torch.equal(*pair) and self.backbone.error(*pair) > 1 for pair in pairs):
                    raise RuntimeError("its results change when it is recorded")
        finally:
            torch.cuda.synchronize(device)
        return recording


class _Recording:
    def __init__(self, compute: Pass, given: Sequence[Tensor], parameters: Sequence[Tensor], pool: Any) -> None:
        # Only this thread's calls are held to the rules of recording: a Dask worker has other threads.
        record = partial(
            torch.cuda.graph, pool=pool, stream=_stream(given[0].device), capture_error_mode="thread_local"
        )
        self.given = [tensor.clone() for tensor in given]
        self.onward, self.back = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with record(self.onward):
            output = compute(*self.given)
        self.output, self.slope = output.detach(), torch.zeros_like(output)
        with record(self.back):
            self.gradient = _gradient(output, parameters, self.slope)

    def forward(self, given: Sequence[Tensor]) -> Tensor:
        for own, tensor in zip(self.given, given, strict=True):
            own.copy_(tensor)
        self.onward.replay()
        return self.output.clone()

    def backward(self, slope: Tensor) -> Tensor:
        self.slope.copy_(slope)
        self.back.replay()
        return self.gradient.clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, every: Recordings, own: _Recording, given: Sequence[Tensor], *_: Tensor) -> Tensor:
        context.every, context.own, context.run = every, own, every.runs
        return own.forward(given)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        if context.run != context.every.runs:
            raise RuntimeError("A later pass has overwritten the activations of this one.")
        parameters = context.every.parameters
        parts = context.own.backward(slopes[0]).split([parameter.numel() for parameter in parameters])
        return None, None, None, *map(Tensor.view_as, parts, parameters)


def _plain_pass(compute: Pass, given: Sequence[Tensor], parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Raises where the model decides something on the CPU, which a recording would fix for good."""
    drawn = torch.get_rng_state()
    with _never_waiting():
        output = compute(*given)
        gradient = _gradient(output, parameters, _some_slope(output))
    if not torch.equal(drawn, torch.get_rng_state()):
        raise RuntimeError("it draws random numbers on the CPU")
    return output.detach(), gradient


def _gradient(output: Tensor, parameters: Sequence[Tensor], slope: Tensor) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(output, parameters, slope)])


def _some_slope(output: Tensor) -> Tensor:
    return torch.arange(output.numel(), device=output.device).sin().view_as(output)


@contextmanager
def _never_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
