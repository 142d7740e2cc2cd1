"""What a study and its dry run print."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.text import Text

from labelprobe.analysis.findings import remarks
from labelprobe.cli.messages import printable
from labelprobe.cli.terminal import console, table
from labelprobe.plots.colours import ROLE_COLOURS
from labelprobe.report.tables import summary_table
from labelprobe.studies.preview import Preview
from labelprobe.studies.study import Study

WORDS = ("layout", "input", "verdict", "outcome", "route")
WIDE = 118


def show_study(study: Study, folder: str) -> None:
    out = console()
    for panel in study.panels:
        summary = summary_table(panel)
        if out.width < WIDE:
            summary = summary.drop(columns=["input", "retained"], errors="ignore")
        header = [str(name).replace(" ", "\n") for name in summary.columns]
        out.print(table(f"{panel.title} (% on {panel.split})", header, summary.to_numpy().tolist(), WORDS))
        for remark in remarks(panel):
            out.print(printable(remark), style="dim")
    out.print("\n" + printable(study.finding))
    out.print(printable(f"Report: {Path(folder) / 'report.html'}"), soft_wrap=True)


def show_preview(preview: Preview) -> None:
    out = console()
    for (model, stem), group in groupby(preview.layouts(), lambda o: (o["model"], o["strategy"].rpartition("-")[0])):
        layouts = list(group)
        rows = [[o["layout"], o["verdict"], f"{o['leak_bits']:.2f}", o["route"] or ""] for o in layouts]
        out.print(table(f"{model}, {stem}", ["layout", "verdict", "leak bits", "route"], rows, WORDS))
        out.print()
        for layout in layouts:
            _print_tokens(out, layout["layout"], layout["tokens"], layout["roles"], layout["reads"])
        alike = [list(same) for _, same in groupby(layouts, lambda o: (o["eval_tokens"], o["eval_reads"]))]
        for first, *rest in alike:
            name = (
                "eval"
                if len(alike) == 1
                else f"eval of {first['layout']}" + (f" to {rest[-1]['layout']}" if rest else "")
            )
            _print_tokens(out, name, first["eval_tokens"], first["eval_roles"], first["eval_reads"])
    out.print()
    if out.color_system:
        out.print(Text(" ").join(Text(role, f"black on {colour}") for role, colour in ROLE_COLOURS.items()))
    out.print("»token« is a read position.")
    out.print(f"{preview.runs} runs in {preview.fits} fits would train on {preview.train_tokens:,} tokens.")


def _print_tokens(out: Console, name: str, tokens: Sequence[str], roles: Sequence[str], reads: Sequence[int]) -> None:
    """Without colour, each stretch of tokens is named by its role instead."""
    line = Text().append(printable(f"{name:<8}"), "bold")
    for at, (token, role) in enumerate(zip(tokens, roles, strict=True)):
        if not out.color_system and (at == 0 or role != roles[at - 1]):
            line.append(f" {role}:")
        word = printable(token.replace("\n", "↵")).strip(" ") or "␣"
        style = f"black on {ROLE_COLOURS[role]}"
        line.append(" ").append(*((f"»{word}«", f"bold underline {style}") if at in reads else (word, style)))
    out.print(line, soft_wrap=True)
