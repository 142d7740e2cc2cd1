"""The commands that make and read an output folder: perturb, matrix, run, probe, report and predict."""

import json
from collections import defaultdict
from itertools import groupby, repeat, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

import labelprobe as lp
from labelprobe.cli.options import (
    DATA,
    DATA_HELP,
    DEEPER,
    MACHINE,
    STUDY,
    TEXTS,
    Data,
    Options,
    flag,
    option,
    taking,
)
from labelprobe.cli.terminal import (
    RUN_FAILED,
    STYLES,
    console,
    marked_line,
    print_conditions,
    print_indented,
    print_json,
    print_message,
    print_tokens,
    printable,
    table,
)
from labelprobe.pages.text import ROLE_COLOURS
from perturbations import InputError, Layout

if TYPE_CHECKING:
    import pandas as pd

    from labelprobe.pages.rendering import TextTable
    from labelprobe.report.panels import Panel

CASES: Options = {
    "cases": option(
        str, "Such as 0,4,6-8. All by default; none with --template, --reply or --sweep.", "Study", metavar="LIST"
    ),
    "template": option(list[str], "A layout of your own, such as '{text} Answer: {label}'. Repeatable.", "Study"),
    "eval_template": option(list[str], "The evaluation template of each --template.", "Study"),
    "reply": option(
        list[str],
        "A reply that the model learns to write, such as '{explanation} Answer: {label}'. Repeatable.",
        "Study",
    ),
    "sweep": option(
        list[str],
        "Train at each value of offset, position, reliability or coverage, as in offset=0,1,2. Repeatable.",
        "Study",
        metavar="NAME=LIST",
    ),
}
STUDY_FILE: Options = {
    "model": option(list[str], "Use this model in place of the file's. Repeatable.", "Study", metavar="NAME"),
    "data": option(list[str], "Where a data set of the file is. Repeatable.", "Study", metavar="NAME=PATH"),
    "only": option(str, "Run only these data sets of the file.", "Study", metavar="LIST"),
    **{
        name: STUDY[name]
        for name in ("out", "dry_run", "json", *MACHINE, "together", "workers", "scheduler", "report_to")
    },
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
PROBE: Options = {
    "cases": option(str, "Probe these Cases, such as 1,8.", "Runs", metavar="LIST"),
    "where": option(list[str], "Only runs with this in results.csv. Repeatable.", "Runs", metavar="COLUMN=VALUE"),
    **DEEPER,
    "onset_steps": option(int, "Training steps that the onset probe takes again.", "Probes", show_default="32"),
    "shots": option(int, "Demonstrations for the induction probe.", "Probes", show_default="two a class, up to 16"),
    "heads": option(int, "How many heads the induction probe ablates together.", "Probes"),
    "every_seed": flag("every_seed", "Probe each seed's run, and not only the first.", "Runs"),
    "dtype": option(Literal["float32", "bfloat16"], "The number type to probe in.", "Machine"),
    "reliability": option(str, "Train with labels this reliable, such as 0,0.5,0.9,1.", "New runs", metavar="LIST"),
    "repair": flag("repair", "Train the smallest change that the verdict clears.", "New runs"),
    **STORED_MODEL,
}
REPORT: Options = {
    "alpha": option(float, "The level of the statistical tests.", "Statistics", show_default="0.005"),
    "margin": option(float, "Macro-F1 that counts as equivalent, as a fraction.", "Statistics", show_default="0.02"),
}
Out = Annotated[str, typer.Argument(help="An output folder.", metavar="OUT")]

WORDS = ("layout", "input", "verdict", "outcome", "route", "change", "sweep")
PLACE = ("data", "model", "head", "set-up")
DISPENSABLE = ("retained", "label attention", "outside labels", "top class", "micro-F1", "swap follow")
LONGEST_CELL = 24


@taking(CASES | STUDY | DATA)
def perturb(data: Data = None, **options: Any) -> None:
    """Write the label into the input in nine ways, or your own, and see which ruin the model."""
    layouts = _layouts(options.pop("template", []), options.pop("eval_template", []), options.pop("reply", []))
    as_json = options.pop("json", False)
    show_result(lp.perturb(data, layouts=layouts, **options), options.get("out", "out"), as_json)


@taking(STUDY | DATA)
def matrix(data: Data = None, **options: Any) -> None:
    """Compare the paper's eight ways to fine-tune: head, instruction, label in the input."""
    as_json = options.pop("json", False)
    show_result(lp.matrix(data, **options), options.get("out", "out"), as_json)


@taking(STUDY_FILE)
def run(study: Annotated[str, typer.Argument(help="A study file.", metavar="STUDY.toml")], **options: Any) -> None:
    """Carry out a study file of data sets, models, templates, seeds and a grid."""
    as_json = options.pop("json", False)
    show_result(lp.run(study, **options), options.get("out", "out"), as_json)


@taking(PROBE)
def probe(out: Out, **options: Any) -> None:
    """Find the layers and attention heads that carry the label in stored runs."""
    study = lp.probe(out, **options)
    _print_conclusion(console(), study)
    _print_probes(console(), study)
    _print_report_path(console(), out)
    _exit_if_failed(study)


@taking(PREDICT)
def predict(
    run: Annotated[str, typer.Argument(help="A folder under OUT/runs.", metavar="RUN")],
    data: Annotated[str, typer.Argument(help=DATA_HELP, metavar="DATA")],
    **options: Any,
) -> None:
    """Classify new texts with a stored run. Prints CSV with a prediction column."""
    from labelprobe.store.folder import write_atomically

    out = options.pop("out", None)
    if out and Path(out).exists() and Path(data).exists() and Path(out).samefile(data):
        raise InputError(f"--out would overwrite {data}. Choose another file.")
    table = lp.predict(run, data, **options)
    from labelprobe.experiments.predicting import predictions_file  # Bad options need not wait for PyTorch.

    content = predictions_file(table, Path(out).suffix if out else ".csv")
    if out:
        write_atomically(Path(out), content)
    else:
        typer.echo(content, nl=False)


@taking(REPORT)
def report(out: Out, **options: Any) -> None:
    """Redraw results.csv and report.html from stored runs. Loads no model."""
    study = lp.load_study(out)
    study.write_report(**options, progress=True)
    show_study(study, out)


def _layouts(templates: list[str], evaluations: list[str], replies: list[str]) -> list[Layout]:
    """With replies, a template is what the model is asked: one for all of them, or one for each."""
    if evaluations and len(evaluations) != len(templates):
        raise InputError("Give one --eval-template for each --template, or none.")
    prompts, name = list(zip_longest(templates, evaluations, fillvalue="")), "reply" if replies else "template"
    if replies and len(prompts) < 2:
        prompts = (prompts or [("{text}", "")]) * len(replies)
    if replies and len(prompts) != len(replies):
        raise InputError("Give one --template for all the replies, or one for each --reply.")
    if "" in replies:
        raise InputError("--reply is empty. Give one such as 'Because {explanation} Answer: {label}'.")
    return [
        Layout(name if at == 1 else f"{name}-{at}", train, evaluation, reply=reply)
        for at, ((train, evaluation), reply) in enumerate(zip(prompts, replies or repeat(""), strict=False), start=1)
    ]


def show_result(result: "lp.Study | lp.Preview", folder: str, as_json: bool) -> None:
    if isinstance(result, lp.Preview):
        print_json(result.layouts()) if as_json else _show_preview(result)
    else:
        print_json(_result_objects(result)) if as_json else show_study(result, folder)
        _exit_if_failed(result)


def show_study(study: "lp.Study", folder: str, probes: bool = False) -> None:
    out = console()
    _print_conclusion(out, study)
    _print_scores(out, study)
    if probes:
        _print_probes(out, study)
    _print_report_path(out, folder)


def _exit_if_failed(study: "lp.Study") -> None:
    for failure in study.failures:
        print_message("failed", "{model} {strategy} {layout} seed {seed}: {cause}".format(**failure))
    if study.failures:
        raise typer.Exit(RUN_FAILED)


def _result_objects(study: "lp.Study") -> list[dict[str, Any]]:
    """The rows of results.csv for `--json`, each with its run's notices."""
    notices = {run.key: run.record.notices for run in study.runs}
    rows = json.loads(study.results.to_json(orient="records", double_precision=15))
    return [row | {"notices": notices[row["run"]]} for row in rows]


def _print_conclusion(out: Console, study: "lp.Study") -> None:
    from labelprobe.report.inputs import input_key, marked_inputs
    from labelprobe.report.narrator import conclude

    conclusion = conclude(study.panels)
    out.print(printable(conclusion.happened), style=f"bold {STYLES.get(conclusion.tone, '')}")
    for name, text in conclusion.points:
        out.print(Text.assemble((f"{name}: ", "bold"), printable(text)))
    if conclusion.command:  # A line break would cut it.
        out.print(Text.assemble(("Command: ", "bold"), printable(conclusion.command)), soft_wrap=True)
    if conclusion.shown and (key := input_key(variant := conclusion.shown.variant)):
        out.print(printable(f"\nOne input of {variant.plain_name}. {key}"))
        inputs = marked_inputs(variant)
        width = max(len(name) for name, _ in inputs) + 2
        for name, stretches in inputs:
            print_indented(out, Text.assemble((f"{name}:".ljust(width), "bold"), marked_line(stretches)))


def _print_scores(out: Console, study: "lp.Study") -> None:
    """In a large study, the set-ups with nothing but an excl run share one table."""
    from labelprobe.report.panels import in_full
    from labelprobe.report.tables import overview_table

    panels = in_full(study.panels)
    columns = [name for panel in panels for name in _print_panel(out, panel)]
    if rest := [panel for panel in study.panels if panel not in panels]:
        overview = overview_table(rest).frame
        overview = overview[[name for name in overview if name in PLACE or name.startswith("macro-F1")]]
        out.print(table("With no label in the input (%)", list(overview.columns), overview.to_numpy(), PLACE))
        columns += list(overview.columns)
    out.print()
    _explain(out, columns)


def _print_panel(out: Console, panel: "Panel") -> list[str]:
    """Returns the names of the columns that it printed."""
    from labelprobe.report.narrator import remarks
    from labelprobe.report.tables import further_tables, marker_table, summary_table

    columns = list[str]()
    if marker := marker_table(panel):
        print_conditions(out, marker, f"% on {panel.split}")
        columns += marker.header
    if not panel.only_markers:
        summary = _fitted(summary_table(panel).frame, out.width)
        header = [name.replace(" ", "\n") for name in summary.columns]
        out.print(table(f"{panel.plain_title} (% on {panel.split})", header, summary.to_numpy().tolist(), WORDS))
        for remark in remarks(panel):
            out.print(printable(remark), style="dim")
        columns += list(summary.columns)
        for further in further_tables(panel):
            _print_table(out, further)
            columns += further.header
    return columns


def _print_table(out: Console, shown: "TextTable") -> None:
    header = [name.replace(" ", "\n") for name in shown.header]
    out.print(table(f"{shown.title} (%)", header, shown.frame.to_numpy().tolist(), WORDS))


def _explain(out: Console, columns: list[str]) -> None:
    from labelprobe.pages.rendering import fixed_text

    for name in dict.fromkeys(columns):
        if meaning := fixed_text("terms").get(name):
            out.print(f"{name}: {meaning}.", style="dim")


def _fitted(summary: "pd.DataFrame", room: int) -> "pd.DataFrame":
    """The columns that matter least give way, so that no number is folded."""

    def width(name: str) -> int:
        return 2 + min(LONGEST_CELL, max(map(cell_len, [*summary[name], *name.split()])))

    for name in DISPENSABLE:
        if sum(map(width, summary.columns)) > room:
            summary = summary.drop(columns=name, errors="ignore")
    return summary


def _print_probes(out: Console, study: "lp.Study") -> None:
    """Everything that the folder's probes and follow-up runs show."""
    from labelprobe.report.charts import probed_run
    from labelprobe.report.narrator import mechanism

    for panel in study.panels:
        for variant in panel.variants:
            if (run := probed_run(variant)) and (sentences := mechanism(run)):
                out.print(printable(f"\n{panel.plain_title}, {variant.plain_name}"), style="bold")
                out.print(printable("\n".join(sentences)))
        _print_follow_ups(out, panel)


def _print_follow_ups(out: Console, panel: "Panel") -> None:
    from labelprobe.pages.rendering import percent
    from labelprobe.report.curves import repair_table
    from labelprobe.report.tables import sweeps_table

    if sweeps := sweeps_table([panel]):
        _print_table(out, sweeps)
    if len(repairs := repair_table(panel)):
        header = ["layout", "change", "before", "after", "outcome"]
        pairs = zip(*(repairs[repairs.stage == stage].itertuples() for stage in ("before", "after")), strict=True)
        rows = [[new.layout, new.change, percent(old.value), percent(new.value), new.outcome] for old, new in pairs]
        out.print(table(f"{panel.title}: repair (macro-F1)", header, rows, WORDS))


def _print_report_path(out: Console, folder: str) -> None:
    out.print(printable(f"\nReport: {Path(folder) / 'report.html'}"), soft_wrap=True)


def _show_preview(preview: "lp.Preview") -> None:
    out = console()
    groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for layout in preview.layouts():
        family = layout["strategy"].rpartition("-")[0]
        style = "" if layout["instruction"] in ("none", "list") else f" ({layout['instruction']})"
        style += "".join(f", {name} {value}" for name, value in layout["settings"].items() if value is not None)
        groups[f"{layout['data']}: {layout['model']}, {family}{style}"].append(layout)
    out.print(printable(preview.finding), style="bold")
    for title, layouts in groups.items():
        _print_layouts(out, title, layouts)
    out.print()
    if out.color_system:
        out.print(Text(" ").join(Text(role, f"black on {colour}") for role, colour in ROLE_COLOURS.items()))
    out.print("»token« is a read position: the token at which the model answers.")
    _explain(out, ["verdict", "leak bits", "route"])
    out.print(preview.cost, soft_wrap=True)


def _print_layouts(out: Console, title: str, layouts: list[dict[str, Any]]) -> None:
    """Their verdicts and training tokens, then their tokens at evaluation, once for neighbours that share them."""
    rows = [[o["layout"], o["input"], o["verdict"], f"{o['leak_bits']:.2f}", o["route"] or ""] for o in layouts]
    out.print(table(title, ["layout", "input", "verdict", "leak bits", "route"], rows, WORDS))
    out.print()
    for layout in layouts:
        starts = {layout["reply_at"]: "reply", layout["target_at"]: "target"}
        print_tokens(out, layout["layout"], layout["tokens"], layout["roles"], layout["reads"], starts)
    alike = [list(same) for _, same in groupby(layouts, lambda o: (o["eval_tokens"], o["eval_reads"]))]
    for first, *rest in alike:
        span = f"{first['layout']} to {rest[-1]['layout']}" if rest else first["layout"]
        starts = {first["eval_target_at"]: "target"}
        name = "eval" if len(alike) == 1 else f"eval of {span}"
        print_tokens(out, name, first["eval_tokens"], first["eval_roles"], first["eval_reads"], starts)
