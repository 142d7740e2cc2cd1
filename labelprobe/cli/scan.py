"""The `scan` command. It prints the answer, the rows that show it, the way to mend it, and what was not checked."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

import labelprobe as lp
from labelprobe.cli.examine import show_proof
from labelprobe.cli.options import DATA, DATA_HELP, MACHINE, Options, flag, option, taking
from labelprobe.cli.terminal import (
    FAULT_FOUND,
    STYLES,
    console,
    marked_line,
    print_indented,
    print_json,
    printable,
)
from labelprobe.notices import Notice, log
from perturbations import InputError

if TYPE_CHECKING:
    from labelprobe.data.loading import Source
    from labelprobe.scanning.result import ScanFinding

SCAN: Options = {
    "eval": option(str, "Prompts as they will be served, without labels.", "Data", metavar="FILE"),
    "mend": option(str, "Write a copy without the leaks, in the same format.", "Output", metavar="FILE"),
    "save_mend": option(
        str, "Save the mend, to apply to live inputs.", "Output", metavar="FILE", show_default="beside the copy"
    ),
    "overwrite": flag("overwrite", "Let --mend and --save-mend replace what is there. Never the data.", "Output"),
    "out": option(str, "Write the findings as a page in this folder.", "Output", metavar="DIR"),
    "json": flag("json", "Print JSON instead of text.", "Output"),
    "fail_on": option(
        str,
        "Exit with 1 from this verdict on: leak, suspect, inconclusive or never.",
        "As a gate",
        metavar="LEVEL",
        show_default="leak",
    ),
    "accept": option(str, "Findings that you have judged. Only new ones fail.", "As a gate", metavar="FILE"),
    "save_accept": option(str, "Add this scan's findings to such a file.", "As a gate", metavar="FILE"),
    "junit": option(str, "Write the findings as JUnit XML.", "As a gate", metavar="FILE"),
    "markdown": option(str, "Write a summary in Markdown.", "As a gate", metavar="FILE"),
    "model": option(
        str, "Add what its tokenizer sees, and train it with --prove. A Hub id or a folder.", "Model", metavar="NAME"
    ),
    "max_length": option(int, "Say what is lost when inputs are cut to this many tokens.", "Model"),
    "trust_remote_code": flag("trust_remote_code", "Run the code that comes with the model.", "Model"),
}
PROVE: Options = {
    "prove": flag("prove", "Train briefly with and without the marker, and say what it costs.", "Proof"),
    "prove_tokens": option(int, "Tokens to train on in each of the two runs.", "Proof"),
    "served_as": option(str, "What the live system puts in the marker's place.", "Proof", metavar="VALUE"),
    "seed": option(int, "The seed of both runs.", "Proof", show_default="42"),
    "device": MACHINE["device"],
}
Data = Annotated[str | None, typer.Argument(help=DATA_HELP, metavar="DATA", show_default="built-in support tickets")]


@taking(SCAN | PROVE | DATA)
def scan(data: Data = None, **options: Any) -> None:
    """Find the label hidden in a data set, in seconds, with no model. Exits with 1 if it leaks."""
    as_json = options.pop("json", False)
    proving = {name: options.pop(name) for name in PROVE if name in options}
    if proving and "prove" not in proving:
        raise InputError(f"--{next(iter(proving)).replace('_', '-')} is for the runs of --prove. Add that.")
    if proving:
        found = _scan_and_prove(data, options, proving, as_json)
    else:
        found = lp.scan(data, **options)
        print_json(found.to_dict()) if as_json else show_scan(found, mended="mend" in options)
    if found.failed:
        raise typer.Exit(FAULT_FOUND)


def _scan_and_prove(data: str | None, values: Options, proving: Options, as_json: bool) -> "lp.Scan":
    """One reading serves both. The scan is printed before the training starts."""
    from labelprobe.data.unlabelled import Prompts
    from labelprobe.scanning.corpus import scan_source

    if "eval" in values:
        values["eval"] = Prompts(values["eval"])
    keywords: Any = {name: values.pop(name) for name in DATA if name in values}
    source = scan_source(data, keywords)
    # Without --model, a length is for the model that the proof trains.
    found = lp.scan(source, **(values if "model" in values else values | {"max_length": None}))
    if not as_json:
        show_scan(found, mended="mend" in values)
    proof = _prove(source, found, values, proving)
    if as_json:
        print_json(found.to_dict() | {"proof": proof and proof.to_dict()})
    elif proof:
        show_proof(proof)
    return found


def _prove(source: "Source", found: "lp.Scan", values: Options, proving: Options) -> "lp.Proof | None":
    if source.pairs:
        log.warning(Notice("no-proof-of-pairs"))
        return None
    from labelprobe.experiments.plan import NoMarker

    shared = {"out", "model", "max_length", "trust_remote_code", *([] if "served_as" in proving else ["eval"])}
    unused = {"prove", *SCAN} - shared
    options = {name.removeprefix("prove_"): value for name, value in (values | proving).items() if name not in unused}
    try:
        return lp.prove(source, marker=found, **options)
    except NoMarker:
        log.warning(Notice("nothing-to-prove"))
        return None


def show_scan(scan: "lp.Scan", mended: bool = False) -> None:
    """With `mended`, a copy has been written, so it is not proposed."""
    from labelprobe.pages import scan as words

    out, in_full = console(), words.serious(scan)[: words.MOST_IN_FULL]
    verdict = Text(printable(words.headline(scan)), f"bold {STYLES.get(scan.verdict, '')}")
    out.print(Text.assemble(verdict, " ", printable(scan.summary)))
    for found in in_full:
        if found is not in_full[0]:
            out.print(Text.assemble("\n", (f"Also {found.level}: ", "bold"), printable(found.message)))
        _print_evidence(out, found, words.RISKS[found.level] if found is in_full[0] else "")
    if rest := words.the_rest(scan):
        out.print(Text.assemble("\n", ("And ", "bold"), printable(f"{rest} {words.where_all_are()}")))
    if scan.mend and not mended:  # A line break would cut the command.
        out.print(Text(printable(f"\n{words.mend_advice(scan)}")), soft_wrap=True)
    _print_list(out, "For you to judge", words.notes(scan), words.NOTES)
    _print_list(out, "Accepted", words.accepted(scan))
    _print_list(out, "Not checked", list(scan.unchecked))
    marks = "»« mark the marker." if any(row.spans for found in in_full for row in found.examples) else ""
    out.print(printable("\n" + " ".join(filter(None, (words.scope(scan), marks, words.key(in_full))))), style="dim")


def _print_evidence(out: Console, found: "ScanFinding", risk: str) -> None:
    from labelprobe.pages import scan as words

    out.print()
    for place, stretches in words.rows(found):
        print_indented(out, Text(printable(place), "dim"))
        print_indented(out, marked_line(stretches), 4)
    if found.examples:
        out.print()
    if sentences := " ".join(filter(None, (words.strength(found), risk))):
        print_indented(out, Text(printable(sentences)))
    print_indented(out, Text.assemble(("What to do: ", "bold"), printable(found.mend)))


def _print_list(out: Console, title: str, items: list[str], note: str = "") -> None:
    if items:
        out.print(Text.assemble("\n", (f"{title}.", "bold"), f" {note}".rstrip()))
    for item in items:
        print_indented(out, Text(printable(f"- {item}")))
