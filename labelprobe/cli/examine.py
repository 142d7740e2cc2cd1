"""The commands for somebody's model, `examine` and `repair`; and what a proof prints."""

from pathlib import Path
from typing import Annotated, Any

import typer

import labelprobe as lp
from labelprobe.cli.options import (
    DATA,
    DEEPER,
    MACHINE,
    STUDY,
    Data,
    Model,
    Options,
    flag,
    option,
    settings,
    taking,
)
from labelprobe.cli.study import show_result, show_study
from labelprobe.cli.terminal import FAULT_FOUND, console, print_conditions, print_json, printable
from perturbations import InputError, Layout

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
    "reply": option(str, "What the model writes, such as 'Because {why} Answer: {label}'.", "Input"),
    "adapter": option(str, "The folder of a PEFT adapter for the model.", "Input", metavar="DIR"),
    "model_classes": option(
        str, "The class of each of a classifier's outputs, such as neg,pos.", "Input", metavar="LIST"
    ),
    "head": option(
        str, "answer if labels are class names, voc if codes; by default measured.", "Input", metavar="NAME"
    ),
    **settings("Input", "instruction", "read_at", "pooling", "chat_template", "max_length", "language"),
    **settings("Input", "label_in", "score", "max_new_tokens"),
    "dtype": option(str, "float32 for a copy in that dtype.", "Machine", metavar="NAME", show_default="the model's"),
    "quantize": option(str, "4bit loads the model in 4 bits, as for QLoRA.", "Machine", metavar="4bit"),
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


@taking(EXAMINE | DATA)
def examine(model: Model, data: Data = None, **options: Any) -> None:
    """Does a trained model lean on a label or a marker, and where?"""
    as_json, layout = options.pop("json", False), _layout(options)
    study = lp.examine(model, None, data, layout, **options)
    if not as_json:
        show_study(study, options.get("out", "out"), probes=True)
    elif study.runs[0].record.marking:
        print_json(_examination_object(study.runs[0], options.get("split")))
    else:
        show_result(study, "", as_json)


@taking(REPAIR | DATA)
def repair(
    source: Annotated[str, typer.Argument(help="A folder under OUT/runs, or --model's data.", metavar="RUN|DATA")],
    out: Annotated[str, typer.Option(help="A new folder for the cured model and its page.", metavar="DIR")],
    **options: Any,
) -> None:
    """Free a model of a label or a marker that it leans on. Exits with 1 if it is not cured."""
    as_json, layout = options.pop("json", False), _layout(options)
    result = lp.repair(source, out=out, layout=layout, **options)
    print_json(result.to_dict()) if as_json else _show_repair(result, out)
    if result.outcome == "not cured":
        raise typer.Exit(FAULT_FOUND)


def _layout(values: Options) -> Layout | None:
    if "eval_template" in values and "template" not in values:
        raise InputError("--eval-template goes with a --template.")
    if not values.keys() & {"template", "reply"}:
        return None
    templates = values.pop("template", "{text}"), values.pop("eval_template", "")
    return Layout("template", *templates, reply=values.pop("reply", ""))


def show_proof(result: "lp.Proof | lp.Repair") -> None:
    """The answer, the advice and the scores. A repair has them in the same form."""
    out, report = console(), result.report
    out.print(printable(f"\n{report.summary}"), style="bold")
    out.print(printable(f"What to do: {report.advice}"), soft_wrap=True)  # A line break could cut its command.
    print_conditions(out, report.table, f"macro-F1 on {report.split} rows, with 95% intervals")


def _show_repair(result: "lp.Repair", folder: str) -> None:
    show_proof(result)
    page = Path(folder) / result.report.file
    console().print(printable(f"\nScored by {result.scored_by}. Page: {page}"), soft_wrap=True)


def _examination_object(run: "lp.Run", split: str | None) -> dict[str, Any]:
    from labelprobe.store.conditions import evidence, opening

    conditions, measures, marker = run.conditions(split), run.record.measures[run.split(split)], run.spec.layout.marker
    return {
        **conditions.to_dict(),
        "summary": f"{opening(conditions, run.spec.model, marker)} {evidence(conditions)}",
        **{"marker": marker, "model": run.spec.model, "split": run.split(split), "run": run.key},
        **measures.model_dump(include={"label_attention", "label_attention_uniform", "top_layer", "top_head"}),
        "notices": run.record.notices,
    }
