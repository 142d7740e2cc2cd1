"""The commands. Each parses its options, calls its Python twin and prints."""

from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

import labelprobe as lp
from labelprobe.cli.messages import FAULT_FOUND, RUN_FAILED, print_json, reporting, say
from labelprobe.cli.options import (
    AUDIT,
    CASES,
    DATA,
    EXAMINE,
    PREDICT,
    PROBE,
    REPAIR,
    REPORT,
    STUDY,
    STUDY_FILE,
    Options,
    given,
    taking,
)
from perturbations import InputError, Layout

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

DATA_HELP = "A file, a folder of split files, a save_to_disk folder or a Hub id."
Data = Annotated[str | None, typer.Argument(help=DATA_HELP, metavar="DATA", show_default="the built-in set")]
Out = Annotated[str, typer.Argument(help="An output folder.", metavar="OUT")]
Model = Annotated[str, typer.Option(help="A Hub id or a folder.", metavar="NAME")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"labelprobe {lp.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the label that got into your training inputs, see what it costs, and cure the model."""


@app.command()
@taking(CASES | STUDY | DATA)
def perturb(data: Data = None, **options: Any) -> None:
    """Write the label into the input in nine ways, or your own, and see which ruin the model."""
    with reporting():
        values = given(options)
        layouts = _layouts(values.pop("template", []), values.pop("eval_template", []))
        _run_study("perturb", data, {**values, "layouts": layouts})


@app.command()
@taking(STUDY | DATA)
def matrix(data: Data = None, **options: Any) -> None:
    """Compare the paper's eight ways to fine-tune: head, instruction, label in the input."""
    with reporting():
        _run_study("matrix", data, given(options))


@app.command()
@taking(STUDY_FILE)
def run(study: Annotated[str, typer.Argument(help="A study file.", metavar="STUDY.toml")], **options: Any) -> None:
    """Carry out a study file of data sets, models, templates, seeds and a grid."""
    with reporting():
        values = given(options)
        as_json = values.pop("json", False)
        _show(lp.run(study, **values), values.get("out", "out"), as_json)


@app.command()
@taking(PROBE)
def probe(out: Out, **options: Any) -> None:
    """Find the layers and attention heads that carry the label in stored runs."""
    from labelprobe.cli.show_study import show_probes

    with reporting():
        study = lp.probe(out, **given(options))
        show_probes(study, out)
        _exit_if_failed(study)


@app.command()
@taking(DATA)
def data(
    source: Data = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    **options: Any,
) -> None:
    """Show what was read: splits, classes, lengths and duplicates."""
    from labelprobe.cli.show_task import show_task

    with reporting():
        task = lp.load_task(source, **given(options))
        if as_json:
            print_json({"classes": task.classes, "multi_label": task.multi_label, "splits": task.counts().to_dict()})
        else:
            show_task(task)


@app.command()
@taking(PREDICT)
def predict(
    run: Annotated[str, typer.Argument(help="A folder under OUT/runs.", metavar="RUN")],
    data: Annotated[str, typer.Argument(help=DATA_HELP, metavar="DATA")],
    **options: Any,
) -> None:
    """Classify new texts with a stored run. Prints CSV with a prediction column."""
    from labelprobe.store.folder import write_atomically

    with reporting():
        values = given(options)
        out = values.pop("out", None)
        if out and Path(out).exists() and Path(data).exists() and Path(out).samefile(data):
            raise InputError(f"--out would overwrite {data}. Choose another file.")
        table = lp.predict(run, data, **values)
        from labelprobe.experiments.predicting import predictions_file  # Bad options need not wait for PyTorch.

        content = predictions_file(table, Path(out).suffix if out else ".csv")
        if out:
            write_atomically(Path(out), content)
        else:
            typer.echo(content, nl=False)


@app.command()
@taking(REPORT)
def report(out: Out, **options: Any) -> None:
    """Redraw results.csv and report.html from stored runs. Loads no model."""
    from labelprobe.cli.show_study import show_study

    with reporting():
        study = lp.load_study(out)
        study.write_report(**given(options))
        show_study(study, out)


@app.command()
@taking(AUDIT)
def audit(
    file: Annotated[str, typer.Argument(help="JSON Lines with input_ids and labels.", metavar="FILE")],
    model: Model,
    **options: Any,
) -> None:
    """Check tokenized training rows for a leak or a wrong loss. Exits with 1 if it finds one."""
    from labelprobe.cli.show_audit import show_audit

    with reporting():
        values = given(options)
        as_json = values.pop("json", False)
        result = lp.audit(model, file, eval_batches=values.pop("eval", None), **values)
        print_json(result.to_dict()) if as_json else show_audit(result)
        if result.has_fault:
            raise typer.Exit(FAULT_FOUND)


@app.command()
@taking(EXAMINE | DATA)
def examine(model: Model, data: Data = None, **options: Any) -> None:
    """Does a trained model lean on a label or a marker, and where?"""
    from labelprobe.cli.show_marker import examination_dict
    from labelprobe.cli.show_study import show_examination

    with reporting():
        values = given(options)
        as_json, layout = values.pop("json", False), _layout(values)
        study = lp.examine(model, None, data, layout, **values)
        if not as_json:
            show_examination(study, values.get("out", "out"))
        elif study.runs[0].record.marking:
            print_json(examination_dict(study.runs[0], values.get("split")))
        else:
            _show(study, "", as_json)


@app.command()
@taking(REPAIR | DATA)
def repair(
    source: Annotated[str, typer.Argument(help="A folder under OUT/runs, or --model's data.", metavar="RUN|DATA")],
    out: Annotated[str, typer.Option(help="A new folder for the cured model and its page.", metavar="DIR")],
    **options: Any,
) -> None:
    """Free a model of a label or a marker that it leans on. Exits with 1 if it is not cured."""
    from labelprobe.cli.show_marker import show_repair

    with reporting():
        values = given(options)
        as_json, layout = values.pop("json", False), _layout(values)
        result = lp.repair(source, out=out, layout=layout, **values)
        print_json(result.to_dict()) if as_json else show_repair(result, out)
        if result.outcome == "not cured":
            raise typer.Exit(FAULT_FOUND)


def _layout(values: Options) -> Layout | None:
    if "eval_template" in values and "template" not in values:
        raise InputError("--eval-template goes with a --template.")
    return Layout("template", values.pop("template"), values.pop("eval_template", "")) if "template" in values else None


def _run_study(name: str, data: str | None, values: Options) -> None:
    as_json = values.pop("json", False)
    _show(getattr(lp, name)(data, **values), values.get("out", "out"), as_json)


def _show(result: "lp.Study | lp.Preview", out: str, as_json: bool) -> None:
    from labelprobe.cli.show_study import result_objects, show_preview, show_study

    if isinstance(result, lp.Preview):
        print_json(result.layouts()) if as_json else show_preview(result)
        return
    if as_json:
        print_json(result_objects(result))
    else:
        show_study(result, out)
    _exit_if_failed(result)


def _exit_if_failed(study: "lp.Study") -> None:
    for failure in study.failures:
        say("failed", "{model} {strategy} {layout} seed {seed}: {cause}".format(**failure))
    if study.failures:
        raise typer.Exit(RUN_FAILED)


def _layouts(templates: list[str], evaluations: list[str]) -> list[Layout]:
    if evaluations and len(evaluations) != len(templates):
        raise InputError("Give one --eval-template for each --template, or none.")
    return [
        Layout("template" if at == 1 else f"template-{at}", train, evaluation)
        for at, (train, evaluation) in enumerate(zip_longest(templates, evaluations, fillvalue=""), start=1)
    ]
