"""What a study and its dry run print."""

import json
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from labelprobe.cli.messages import printable
from labelprobe.cli.terminal import STYLES, console, marked_line, print_indented, print_tokens, table
from labelprobe.experiments.study import Study
from labelprobe.plots.style import ROLE_COLOURS
from labelprobe.report.charts import probed_run
from labelprobe.report.curves import reliability_table
from labelprobe.report.inputs import input_key, marked_inputs
from labelprobe.report.narrator import COMMAND, Conclusion, conclude, mechanism, remarks, repair_table, tally
from labelprobe.report.page import FEW_PANELS
from labelprobe.report.rendering import fixed_text, percent
from labelprobe.report.tables import marker_table, overview_table, summary_table

if TYPE_CHECKING:
    from labelprobe.experiments.preview import Preview

WORDS = ("layout", "input", "verdict", "outcome", "route", "change")
PLACE = ("data", "model", "head", "set-up")
DISPENSABLE = ("retained", "label attention", "outside labels", "top class", "micro-F1", "swap follow")
LONGEST_CELL = 24


def show_study(study: Study, folder: str) -> None:
    out = console()
    _print_results(out, study)
    _print_report_path(out, folder)


def result_objects(study: Study) -> list[dict[str, Any]]:
    """The rows of results.csv for `--json`, each with its run's notices."""
    notices = {run.key: run.record.notices for run in study.runs}
    rows = json.loads(study.results.to_json(orient="records", double_precision=15))
    return [row | {"notices": notices[row["run"]]} for row in rows]


def show_examination(study: Study, folder: str) -> None:
    out = console()
    _print_results(out, study)
    _print_probes(out, study)
    _print_report_path(out, folder)


def _print_results(out: Console, study: Study) -> None:
    _print_conclusion(out, conclude(study.panels))
    many, shown = len(study.panels) > FEW_PANELS, list[str]()
    for panel in study.panels:
        if many and not panel.perturbed:
            continue
        if marker := marker_table(panel):
            header = [name.replace(" the ", " the\n") for name in marker.header]
            out.print(table(f"{marker.title} (% on {panel.split})", header, marker.frame.to_numpy(), header[:2]))
            shown += marker.header
        if panel.only_markers:
            continue
        summary = _fitted(summary_table(panel).frame, out.width)
        header = [name.replace(" ", "\n") for name in summary.columns]
        out.print(table(f"{panel.plain_title} (% on {panel.split})", header, summary.to_numpy().tolist(), WORDS))
        for remark in remarks(panel):
            out.print(printable(remark), style="dim")
        shown += list(summary.columns)
    if plain := [panel for panel in study.panels if many and not panel.perturbed]:
        overview = overview_table(plain).frame
        overview = overview[[name for name in overview if name in PLACE or name.startswith("macro-F1")]]
        out.print(table("With no label in the input (%)", list(overview.columns), overview.to_numpy(), PLACE))
        shown += list(overview.columns)
    if not all(panel.only_markers for panel in study.panels):
        out.print("\n" + printable(tally(study.panels)))
    out.print()
    _explain(out, shown)


def _explain(out: Console, columns: list[str]) -> None:
    for name in dict.fromkeys(columns):
        if meaning := fixed_text("terms").get(name):
            out.print(f"{name}: {meaning}.", style="dim")


def _print_conclusion(out: Console, conclusion: Conclusion) -> None:
    out.print(printable(conclusion.happened), style=f"bold {STYLES.get(conclusion.tone, '')}")
    for name, text in conclusion.points:
        out.print(Text.assemble((f"{name}: ", "bold"), printable(text)), soft_wrap=name == COMMAND)
    if conclusion.shown and (key := input_key(variant := conclusion.shown.variant)):
        out.print(printable(f"\nOne input of {variant.plain_name}. {key}"))
        for name, stretches in marked_inputs(variant):
            print_indented(out, Text.assemble((f"{name + ':':<12}", "bold"), marked_line(stretches)))


def _fitted(summary: pd.DataFrame, room: int) -> pd.DataFrame:
    """The columns that matter least give way, so that no number is folded."""

    def width(name: str) -> int:
        return 2 + min(LONGEST_CELL, max(map(cell_len, [*summary[name], *name.split()])))

    for name in DISPENSABLE:
        if sum(map(width, summary.columns)) > room:
            summary = summary.drop(columns=name, errors="ignore")
    return summary


def show_probes(study: Study, folder: str) -> None:
    """Everything that the folder's probes and follow-up runs show."""
    out = console()
    _print_conclusion(out, conclude(study.panels))
    _print_probes(out, study)
    _print_report_path(out, folder)


def _print_probes(out: Console, study: Study) -> None:
    for panel in study.panels:
        for variant in panel.variants:
            if (run := probed_run(variant)) and (sentences := mechanism(run)):
                out.print(printable(f"\n{panel.plain_title}, {variant.plain_name}"), style="bold")
                out.print(printable("\n".join(sentences)))
        if len(levels := reliability_table(panel)):
            rows = [
                [r.layout, f"{r.reliability:g}", f"{r.leak_bits:.2f}", percent(r.value)] for r in levels.itertuples()
            ]
            out.print(
                table(f"{panel.title}: reliability", ["layout", "reliability", "leak bits", "macro-F1"], rows, WORDS)
            )
        if len(repairs := repair_table(panel)):
            before, after = (repairs[repairs.stage == stage].itertuples() for stage in ("before", "after"))
            rows = [
                [a.layout, a.change, percent(b.value), percent(a.value), a.outcome]
                for b, a in zip(before, after, strict=True)
            ]
            out.print(
                table(
                    f"{panel.title}: repair (macro-F1)", ["layout", "change", "before", "after", "outcome"], rows, WORDS
                )
            )


def _print_report_path(out: Console, folder: str) -> None:
    out.print(printable(f"\nReport: {Path(folder) / 'report.html'}"), soft_wrap=True)


def show_preview(preview: "Preview") -> None:
    out = console()
    groups: dict[str, list[dict[str, Any]]] = defaultdict(list)
    everything = preview.layouts()
    out.print(printable(preview.finding), style="bold")
    for layout in everything:
        stem = layout["strategy"].rpartition("-")[0]
        style = "" if layout["instruction"] in ("none", "list") else f" ({layout['instruction']})"
        groups[f"{layout['data']}: {layout['model']}, {stem}{style}"].append(layout)
    for title, layouts in groups.items():
        words = [name for name in ("layout", "input", "verdict") if name in layouts[0]]
        rows = [[*(o[name] for name in words), f"{o['leak_bits']:.2f}", o["route"] or ""] for o in layouts]
        out.print(table(title, [*words, "leak bits", "route"], rows, WORDS))
        out.print()
        for layout in layouts:
            print_tokens(out, layout["layout"], layout["tokens"], layout["roles"], layout["reads"])
        alike = [list(same) for _, same in groupby(layouts, lambda o: (o["eval_tokens"], o["eval_reads"]))]
        for first, *rest in alike:
            name = (
                "eval"
                if len(alike) == 1
                else f"eval of {first['layout']}" + (f" to {rest[-1]['layout']}" if rest else "")
            )
            print_tokens(out, name, first["eval_tokens"], first["eval_roles"], first["eval_reads"])
    out.print()
    if out.color_system:
        out.print(Text(" ").join(Text(role, f"black on {colour}") for role, colour in ROLE_COLOURS.items()))
    out.print("»token« is a read position: the token at which the model answers.")
    _explain(out, ["verdict", "leak bits", "route"])
    out.print(f"{preview.runs:,} runs in {preview.fits:,} fits would train on {preview.train_tokens:,} tokens.")
