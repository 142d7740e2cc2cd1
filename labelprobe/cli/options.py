"""Options that commands share. A run's settings come from RunSpec, so that they are declared once."""

import re

from labelprobe.cli.data_options import TEXTS, by_name, data_arguments
from labelprobe.cli.declaring import Options, flag, option
from labelprobe.spec import DEFAULT_MODEL, RunSpec
from perturbations import InputError
from perturbations.forms import is_number

MOST_NUMBERS = 1000


def settings(panel: str, *names: str) -> Options:
    options = {}
    for name in names:
        field = RunSpec.model_fields[name]
        if field.annotation is bool:
            options[name] = flag(name, field.description or "", panel)
        else:
            shown = field.default is not None and name != "checkpoint" and str(field.default)
            options[name] = option(field.annotation, field.description or "", panel, show_default=shown)
    return options


MACHINE: Options = {
    "device": option(str, "auto, cpu, cuda or cuda:N.", "Machine", metavar="NAME", show_default="auto"),
    **settings("Machine", "trust_remote_code"),
}
CASES: Options = {
    "cases": option(str, "Such as 0,4,6-8. All by default; none if --template is given.", "Study", metavar="LIST"),
    "template": option(list[str], "A layout of your own, such as '{text} Answer: {label}'. Repeatable.", "Study"),
    "eval_template": option(list[str], "The evaluation template of each --template.", "Study"),
}
STUDY: Options = {
    "model": option(
        list[str], "A Hub id or a folder. Repeatable.", "Study", metavar="NAME", show_default=DEFAULT_MODEL
    ),
    "head": option(str, "lab, voc, answer, or both for lab and voc.", "Study", metavar="NAME"),
    "strategies": option(str, "Such as lab-dir-excl,voc-inst-incl.", "Study", metavar="LIST"),
    "seeds": option(str, "Such as 42-46.", "Study", metavar="LIST", show_default="42"),
    **settings("Study", "train_per_class", "eval_rows", "probe_rows", "checkpoint"),
    "no_share": flag("no_share", "Train each layout, even those that come to the same fit.", "Study"),
    "out": option(
        str, "The folder for runs, results.csv and report.html.", "Output", metavar="DIR", show_default="out"
    ),
    "dry_run": flag("dry_run", "Show verdicts and tokens, and load no weights.", "Output"),
    "export": option(str, "Write each layout's inputs as JSON Lines instead of training.", "Output", metavar="DIR"),
    "json": flag("json", "Print JSON instead of tables.", "Output"),
    **settings("Input", "instruction", "read_at", "pooling", "chat_template", "max_length", "language"),
    "wording": option(str, "A TOML file of phrases and label forms.", "Input", metavar="FILE"),
    **settings("Training", "method", "epochs", "lr", "batch_size", "schedule", "loss", "weight_decay"),
    **settings("Training", "lora_rank", "lora_alpha", "lora_dropout"),
    "lora_targets": option(str, "Modules to adapt, such as q_proj,v_proj.", "Training", metavar="LIST"),
    **MACHINE,
    **settings("Machine", "dtype", "micro_batch_tokens", "gradient_checkpointing"),
    "workers": option(int, "Train in this many processes, on a local Dask cluster.", "Machine"),
    "scheduler": option(str, "Train on the Dask cluster at this address.", "Machine", metavar="ADDRESS"),
}
STUDY_FILE: Options = {
    "model": option(list[str], "Use this model in place of the file's. Repeatable.", "Study", metavar="NAME"),
    "data": option(list[str], "Where a data set of the file is. Repeatable.", "Study", metavar="NAME=PATH"),
    "only": option(str, "Run only these data sets of the file.", "Study", metavar="LIST"),
    **{name: STUDY[name] for name in ("out", "dry_run", "json", *MACHINE, "workers", "scheduler")},
}
STORED_MODEL: Options = {
    "model": option(str, "Where the run's model is now, if its folder moved.", "Machine", metavar="NAME"),
    **MACHINE,
}
PREDICT: Options = {
    "out": option(
        str, "Write here instead of printing: .jsonl, .json, .parquet, or else CSV.", "Output", metavar="FILE"
    ),
    **TEXTS,
    **STORED_MODEL,
}
DEEPER: Options = {
    "probes": option(str, "all, none, or some such as patching,logit-lens.", "Probes", metavar="LIST"),
    "texts": option(int, "Held-out texts for each probe, in place of its own default.", "Probes"),
    "split": option(
        str, "validation, test, or a name given to --also-eval.", "Probes", metavar="NAME", show_default="test"
    ),
}
PROBE: Options = {
    "cases": option(str, "Probe these Cases, such as 1,8.", "Runs", metavar="LIST"),
    "where": option(list[str], "Only runs with this in results.csv. Repeatable.", "Runs", metavar="COLUMN=VALUE"),
    **DEEPER,
    "onset_steps": option(int, "Training steps that the onset probe takes again.", "Probes", show_default="32"),
    "reliability": option(str, "Train with labels this reliable, such as 0,0.5,0.9,1.", "New runs", metavar="LIST"),
    "repair": flag("repair", "Train the smallest change that the verdict clears.", "New runs"),
    **STORED_MODEL,
}
AUDIT: Options = {
    "eval": option(str, "JSON Lines of the prompts at inference, with input_ids.", "Rows", metavar="FILE"),
    "answer_after": option(str, "The text before the answer, if the loss is on every token.", "Rows", metavar="TEXT"),
    "max_rows": option(int, "Audit a sample of this many rows.", "Rows", show_default="5000"),
    "json": STUDY["json"],
    **MACHINE,
}
MARKER: Options = {
    "marker": option(str, "auto for what the scan finds, or a regular expression.", "Marker", metavar="REGEX"),
    "marker_column": option(str, "A whole field that is the marker, or that holds --marker.", "Marker", metavar="NAME"),
    "served_as": option(str, "What a live system puts in the marker's frame.", "Marker", metavar="VALUE"),
    "eval": option(str, "Unlabelled rows as they will be served, to learn that from.", "Marker", metavar="FILE"),
}
FOREIGN: Options = {
    **MARKER,
    "template": option(str, "The training input, such as '{text} Answer: {label}'. Not needed with a marker.", "Input"),
    "eval_template": option(str, "The input at inference, such as '{text} Answer: {slot}'.", "Input"),
    "adapter": option(str, "The folder of a PEFT adapter for the model.", "Input", metavar="DIR"),
    "model_classes": option(
        str, "The class of each of a classifier's outputs, such as neg,pos.", "Input", metavar="LIST"
    ),
    "head": option(
        str, "answer if labels are class names, voc if codes; by default measured.", "Input", metavar="NAME"
    ),
    **settings("Input", "instruction", "read_at", "pooling", "chat_template", "max_length", "language"),
    "wording": STUDY["wording"],
}
REPAIR: Options = {
    "model": option(str, "The model to cure; for a run, where its base model is now.", "Input", metavar="NAME"),
    **FOREIGN,
    "retrained": option(str, "A model that never saw the marker, to hold the cure against.", "Cure", metavar="NAME"),
    "retrain": flag("retrain", "Also train again from the base model, and keep that if the cure falls short.", "Cure"),
    "base": option(str, "The model that a full fine-tune started from, for --retrain.", "Cure", metavar="NAME"),
    "train_rows": option(int, "Train on at most this many rows.", "Cure", show_default="all"),
    "eval_rows": option(int, "Unseen rows to judge it on.", "Cure", show_default="1000"),
    **{name: STUDY[name] for name in ("json", *MACHINE)},
}
EXAMINE: Options = {
    **FOREIGN,
    **settings("Probes", "eval_rows", "probe_rows"),
    **DEEPER,
    **{name: STUDY[name] for name in ("out", "json", *MACHINE)},
}
REPORT: Options = {
    "alpha": option(float, "The level of the statistical tests.", "Statistics", show_default="0.005"),
    "margin": option(float, "Macro-F1 that counts as equivalent, as a fraction.", "Statistics", show_default="0.02"),
}


def given(options: Options) -> Options:
    """The options that the user gave, as the Python functions take them."""
    values = data_arguments({name: value for name, value in options.items() if value is not None})
    for name in values.keys() & {"cases", "seeds"}:
        values[name] = _numbers(values[name], name)
    for name in values.keys() & {"strategies", "lora_targets", "only", "probes", "reliability", "model_classes"}:
        values[name] = [item.strip() for item in values[name].split(",")]
    for name in values.keys() & {"data", "where"}:
        if not all("=" in item for item in values[name]):
            raise InputError(f"--{name} takes a name, an equals sign and a value.")
        values[name] = by_name(values[name], name)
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
