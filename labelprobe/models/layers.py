"""A model's stack of layers, found by its shape and not by its name."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn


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
