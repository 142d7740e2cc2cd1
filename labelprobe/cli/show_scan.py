"""What a scan prints: the answer, the rows that show it, the way to mend it, and what was not checked."""

from rich.console import Console
from rich.text import Text

from labelprobe.cli.terminal import STYLES, console, marked_line, print_indented, printable
from labelprobe.pages import scan as words
from labelprobe.scanning.result import Scan, ScanFinding


def show_scan(scan: Scan, mended: bool = False) -> None:
    """With `mended`, a copy has been written, so it is not proposed."""
    out, serious = console(), words.serious(scan)
    in_full, rest = serious[: words.MOST_IN_FULL], serious[words.MOST_IN_FULL :]
    verdict = Text(words.VERDICTS[scan.verdict], f"bold {STYLES.get(scan.verdict, '')}")
    out.print(Text.assemble(verdict, " ", printable(scan.summary)))
    for found in in_full:
        if found is not in_full[0]:
            out.print(Text.assemble("\n", (f"Also {found.level}: ", "bold"), printable(found.message)))
        _print_evidence(out, found, words.RISKS[found.level] if found is in_full[0] else "")
    _print_list(out, "More findings", [f"{found.level}: {found.message}" for found in rest])
    if scan.mend and not mended:
        out.print(
            Text(printable(f"\n{words.mend_advice(scan)}")), soft_wrap=True
        )  # A line break would cut the command.
    _print_list(out, "For you to judge", [found.message for found in scan.at("note")], words.NOTES)
    _print_list(out, "Not checked", list(scan.unchecked))
    marks = "»« mark the marker." if any(row.spans for found in in_full for row in found.examples) else ""
    out.print(printable("\n" + " ".join(filter(None, (words.scope(scan), marks, words.key(in_full))))), style="dim")


def _print_evidence(out: Console, found: ScanFinding, risk: str) -> None:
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
