"""How an option is declared, and given to a command."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from labelprobe.cli.messages import reporting
from perturbations import InputError

Options = dict[str, Any]


class Command(TyperCommand):
    """Refuses an option that takes one value and is given twice. Typer would keep the last without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        with reporting():
            for each in given:
                if isinstance(each, TyperOption) and not (each.multiple or each.is_flag) and given.count(each) > 1:
                    how = "with commas between its items" if each.metavar in ("LIST", "NAMES") else "with the one meant"
                    raise InputError(
                        f"{each.opts[0]} is given {given.count(each)} times, and takes one value. Give it once, {how}."
                    )
        return super().parse_args(ctx, args)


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
