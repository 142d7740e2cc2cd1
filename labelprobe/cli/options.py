"""Options that commands share. A run's settings come from RunSpec, so that they are declared once."""

import re
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperCommand, TyperOption

from labelprobe.cli.terminal import reporting
from labelprobe.spec import DEFAULT_MODEL, RunSpec, SettingKeywords
from perturbations import InputError
from perturbations.forms import is_number

Options = dict[str, Any]

MOST_NUMBERS = 1000
DATA_HELP = "A file, a folder of splits or of classes, a cloned Hub set or a Hub id."
Data = Annotated[str | None, typer.Argument(help=DATA_HELP, metavar="DATA", show_default="the built-in set")]
Model = Annotated[str, typer.Option(help="A Hub id or a folder.", metavar="NAME")]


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
    """Show Typer these options in place of a command's `**options`, which gets those `given`, within `reporting`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        declared = [p for p in signature(command).parameters.values() if p.kind is not Parameter.VAR_KEYWORD]
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in options.items()
        ]

        @wraps(command)
        def call(**values: Any) -> None:
            arguments = {parameter.name: values.pop(parameter.name) for parameter in declared}
            with reporting():
                command(**arguments, **given(values))

        call.__signature__ = Signature([*declared, *added])  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in (*declared, *added)}
        return call

    return decorate


TEXTS: Options = {
    "text_column": option(
        list[str], "The column of texts, where it has no usual name. Repeat it for a pair.", "Data", metavar="NAME"
    ),
    "choices_column": option(
        list[str], "The column that lists a row's options, or repeated, one for each option.", "Data", metavar="NAME"
    ),
    "no_header": flag("no_header", "The file has no header row. Give columns by number, from 1.", "Data"),
    "label_from": option(str, "Take the class from the name of each folder or file.", "Data", metavar="folder|file"),
    "config": option(str, "The configuration of a Hub data set.", "Data", metavar="NAME"),
    "encoding": option(str, "The encoding of a text file.", "Data", metavar="NAME", show_default="UTF-8"),
}
DATA: Options = {
    **TEXTS,
    "label_column": option(
        list[str],
        "The column of labels, where it has no usual name. Or repeat it for a 0/1 column a class.",
        "Data",
        metavar="NAME",
    ),
    "class_names": option(str, "Names in label order (bad,good), or pairs (0=bad,1=good).", "Data", metavar="NAMES"),
    "label_separator": option(str, "What joins the labels of a multi-label row.", "Data", metavar="TEXT"),
    "answer_pattern": option(
        str, "The part of a reply that is the label, such as 'Answer: (\\w+)'.", "Data", metavar="REGEX"
    ),
    "gold_form": option(
        str, "How the right option is given: key, letter, text, from-0 or from-1.", "Data", metavar="FORM"
    ),
    "also_eval": option(list[str], "A further test set. Repeatable.", "Data", metavar="NAME=FILE"),
    "group_column": option(
        str, "Keep rows with one value here, such as a customer, in one split.", "Data", metavar="NAME"
    ),
    "time_column": option(str, "Hold out the rows that are latest by this column.", "Data", metavar="NAME"),
}


def by_name(items: list[str], flag: str) -> dict[str, str]:
    """Items of the form NAME=VALUE, of which no two may have one name."""
    names = [item.partition("=")[0] for item in items]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f'--{flag} has "{twice[0]}" twice, and takes one value for it. Give it once.')
    return dict(item.split("=", 1) for item in items)


def data_arguments(values: Options) -> Options:
    """`values`, with the data options as `load_task` takes them. Others, and those already converted, are kept."""
    values = dict(values)
    for name in values.keys() & {"text_column", "choices_column", "label_column"}:
        if isinstance(values[name], list) and len(values[name]) == 1:
            values[name] = values[name][0]
    if isinstance(values.get("class_names"), str):
        names = [item.strip() for item in values["class_names"].split(",")]
        values["class_names"] = by_name(names, "class-names") if all("=" in n for n in names) else names
    if isinstance(values.get("also_eval"), list):
        if not all(all(item.partition("=")) for item in values["also_eval"]):
            raise InputError("--also-eval takes a name, an equals sign and a file, as in revised=revised.csv.")
        values["also_eval"] = by_name(values["also_eval"], "also-eval")
    return values


def settings(panel: str, *names: str) -> Options:
    options, kinds = {}, get_type_hints(SettingKeywords)
    for name in names:
        field = RunSpec.model_fields[name]
        if field.annotation is bool:
            options[name] = flag(name, field.description or "", panel)
        else:
            shown = field.default is not None and name != "checkpoint" and str(field.default)
            options[name] = option(kinds[name], field.description or "", panel, show_default=shown)
    return options


MACHINE: Options = {
    "device": option(
        str, "auto, cpu, or an accelerator such as cuda, cuda:1 or mps.", "Machine", metavar="NAME", show_default="auto"
    ),
    **settings("Machine", "trust_remote_code"),
}
STUDY: Options = {
    "model": option(
        list[str], "A Hub id or a folder. Repeatable.", "Study", metavar="NAME", show_default=DEFAULT_MODEL
    ),
    "head": option(str, "lab, voc, answer, or both for lab and voc.", "Study", metavar="NAME"),
    "strategies": option(str, "Such as lab-dir-excl,voc-inst-incl.", "Study", metavar="LIST"),
    "seeds": option(str, "Such as 42-46.", "Study", metavar="LIST", show_default="42"),
    **settings("Study", "train_per_class", "eval_rows", "probe_rows", "checkpoint", "score", "max_new_tokens"),
    "no_share": flag("no_share", "Train each layout, even those that come to the same fit.", "Study"),
    "out": option(
        str, "The folder for runs, results.csv and report.html.", "Output", metavar="DIR", show_default="out"
    ),
    "dry_run": flag("dry_run", "Show verdicts and tokens, and load no weights.", "Output"),
    "export": option(str, "Write each layout's inputs as JSON Lines instead of training.", "Output", metavar="DIR"),
    "json": flag("json", "Print JSON instead of tables.", "Output"),
    "report_to": option(str, "tensorboard logs each fit to OUT/tensorboard as it trains.", "Output", metavar="NAME"),
    **settings("Input", "instruction", "shots", "shot_labels", "read_at", "pooling", "label_in", "chat_template"),
    **settings("Input", "max_length", "language"),
    "wording": option(str, "A TOML file of phrases and label forms.", "Input", metavar="FILE"),
    **settings("Training", "method", "epochs", "lr", "batch_size", "schedule", "loss", "weight_decay"),
    **settings("Training", "lora_rank", "lora_alpha", "lora_dropout", "virtual_tokens"),
    "lora_targets": option(str, "Modules to adapt, such as q_proj,v_proj.", "Training", metavar="LIST"),
    **MACHINE,
    **settings("Machine", "dtype", "quantize", "micro_batch_tokens", "gradient_checkpointing"),
    "together": option(int, "Train this many LoRA fits in one batch. It has not been timed on a GPU.", "Machine"),
    "workers": option(int, "Train in this many processes, on a local Dask cluster.", "Machine"),
    "scheduler": option(str, "Train on the Dask cluster at this address.", "Machine", metavar="ADDRESS"),
}
DEEPER: Options = {
    "probes": option(str, "all, none, or some such as patching,logit-lens.", "Probes", metavar="LIST"),
    "texts": option(int, "Held-out texts for each probe, in place of its own default.", "Probes"),
    "split": option(
        str, "validation, test, or a name given to --also-eval.", "Probes", metavar="NAME", show_default="test"
    ),
}


def given(options: Options) -> Options:
    """The options that the user gave, as the Python functions take them."""
    values = data_arguments({name: value for name, value in options.items() if value is not None})
    for name in values.keys() & {"cases", "seeds"}:
        values[name] = _numbers(values[name], name)
    for name in values.keys() & {"strategies", "lora_targets", "only", "probes", "reliability", "model_classes"}:
        values[name] = [item.strip() for item in values[name].split(",")]
    for name in values.keys() & {"data", "where", "sweep"}:
        if not all("=" in item for item in values[name]):
            raise InputError(f"--{name} takes a name, an equals sign and a value.")
        values[name] = by_name(values[name], name)
    for name, listed in values.get("sweep", {}).items():
        items = [item.strip() for item in listed.split(",")]
        if not all(map(is_number, items)):
            raise InputError(f'--sweep takes numbers, such as offset=0,1,2 or position=0,0.5,1, not "{listed}".')
        values["sweep"][name] = list(map(float, items))
    if "reliability" in values:
        if not all(map(is_number, values["reliability"])):
            raise InputError("--reliability takes numbers from 0 to 1, such as 0,0.5,0.9,1.")
        values["reliability"] = list(map(float, values["reliability"]))
    if values.pop("no_share", False):
        values["share"] = False
    return values


def _numbers(text: str, name: str) -> list[int]:
    numbers: list[int] = []
    for item in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,10})\s*(?:-\s*(\d{1,10})\s*)?", item)
        if not span or not 0 <= int(span[2] or span[1]) - int(span[1]) < MOST_NUMBERS:
            raise InputError(
                f'--{name} takes numbers and rising ranges of up to {MOST_NUMBERS:,}, such as 0,4,6-8, not "{text}".'
            )
        numbers += range(int(span[1]), int(span[2] or span[1]) + 1)
    return numbers
