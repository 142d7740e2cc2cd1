"""How an option is declared, and given to a command."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

Options = dict[str, Any]


def option(kind: Any, help: str, panel: str, *names: str, **details: Any) -> Any:
    """An option that is None unless given, so that the defaults stay with the Python functions."""
    return Annotated[kind | None, typer.Option(*names, help=help, rich_help_panel=panel, **details)]


def flag(name: str, help: str, panel: str) -> Any:
    return option(bool, help, panel, f"--{name.replace('_', '-')}")


def taking(options: Options) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show Typer these options in place of a command's `**options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = [p for p in signature(command).parameters.values() if p.kind is not Parameter.VAR_KEYWORD]
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in options.items()
        ]
        command.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return command

    return decorate
