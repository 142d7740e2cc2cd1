"""A scan in words: for the terminal, its page, a notebook, and a CI job's summary and test report."""

import re
import sys
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import pandas as pd

from labelprobe.pages.rendering import TextTable, embed_table, percent, render
from labelprobe.pages.text import NOTHING, SPACE, Stretch, marked_text, visible
from perturbations.errors import and_list, listing, option

if TYPE_CHECKING:
    from labelprobe.scanning.result import Scan, ScanFinding

MOST_IN_FULL = 3
FEW_ROWS = 0.5  # A marker on under this share of the rows may be never wrong, and yet have a low reliability.
VERDICTS = {
    "leak": "The label leaks.",
    "suspect": "The label may leak.",
    "clean": "No leak was found.",
    "inconclusive": "This scan cannot tell whether the label leaks.",
}
RISKS = {
    "leak": "A model trained on these rows can learn this in place of the task, score well on them, and fail in use.",
    "suspect": "This is weaker than a leak, or harmless if the inputs in use have it too. Read the rows, and decide.",
}
NOTES = "Counting cannot tell these from the task itself. They are no leak unless you know that they do not belong."

MARKUP = re.compile(r"[\\`*_\[\]<>|$&~@#]|:\S|www\.", re.IGNORECASE)
PAGE = "scan.html"
NAMED = ("marker", "level", "kind", "column")
EXPLAINED = ("marker", "level", "kind", "balanced accuracy", "reliability", "bits")


def headline(scan: "Scan") -> str:
    """The verdict, which holds only if the label is the column that was taken for it."""
    verdict = "No new leak was found." if scan.verdict == "clean" and scan.accepted else VERDICTS[scan.verdict]
    return f'{verdict[:-1]}, taking "{scan.guessed_label}" for the label.' if scan.guessed_label else verdict


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def the_rest(scan: "Scan") -> str:
    """The leaks and suspects after the worst few: how many there are, and the first by name.

    Of a column that is no input the name is enough, since what to do with it is the same whatever it holds.
    """
    if not (rest := serious(scan)[MOST_IN_FULL:]):
        return ""
    levels = and_list(counted(count, f"more {level}") for level, count in Counter(f.level for f in rest).items())
    names = list(dict.fromkeys(named_finding(f) if f.is_input else f'the column "{f.column}"' for f in rest))
    return f"{levels}{', led by' if names[MOST_IN_FULL:] else ':'} {'; '.join(names[:MOST_IN_FULL])}."


def named_finding(found: "ScanFinding") -> str:
    return found.marker if found.kind == "field" else f'{found.marker} in "{found.column}"'


def notes(scan: "Scan") -> list[str]:
    found = [each.message for each in scan.at("note")]
    return [*found[:MOST_IN_FULL], f"And {len(found) - MOST_IN_FULL:,} more."] if found[MOST_IN_FULL:] else found


def accepted(scan: "Scan") -> list[str]:
    return [f"{found.level}: {named_finding(found)}. {reason}".rstrip() for found, reason in scan.accepted]


def where_all_are() -> str:
    return f"The page that {option('out')} writes has them all."


def mend_advice(scan: "Scan") -> str:
    if scan.mend_command:
        return f"To write a copy without the leak, run: {scan.mend_command}"
    return 'To write a copy without the leak, call scan again with the same arguments and mend="mended.parquet".'


def scope(scan: "Scan") -> str:
    columns = f"{'columns' if len(scan.columns) > 1 else 'column'} {listing(scan.columns)}"
    return f"Scanned {scan.name or 'the data'}: {scan.rows:,} rows, {len(scan.classes):,} classes, {columns}."


def serious(scan: "Scan") -> list["ScanFinding"]:
    return [*scan.at("leak"), *scan.at("suspect")]


def strength(found: "ScanFinding") -> str:
    """Nothing for a finding that predicts no class, such as copies."""
    if not found.balanced_accuracy > found.chance:
        return ""
    splits = ", ".join(f"{split} {value:.2f}" for split, value in found.by_split.items())
    over = " over all rows" if 0 < found.coverage < FEW_ROWS else ""
    return (
        f"On a scale from 0 (guessing) to 1 (always right), its reliability{over} is {found.reliability:.2f}"
        f"{f' ({splits})' if len(found.by_split) > 1 else ''}. "
        f"It gives {found.bits:.2f} of the label's {found.entropy:.2f} bits."
    )


def rows(found: "ScanFinding") -> list[tuple[str, list[Stretch]]]:
    """Each example's place and class, and its marked text."""
    return [(f"{row.place}, class {row.label}", marked_text(row.text, row.spans)) for row in found.examples]


def key(findings: list["ScanFinding"]) -> str:
    """What the signs in these findings' rows stand for."""
    spelt = "".join(s.text for found in findings for _, text in rows(found) for s in text if s.spelt)
    signs = {
        "\\n": "a line break",
        "\\r": "a carriage return",
        "\\t": "a tab",
        "\\xa0": "a no-break space",
        SPACE: "a space",
        NOTHING: "the place where other rows have the marker",
    }
    meanings = [f"{sign} is {meaning}" for sign, meaning in signs.items() if sign in spelt]
    if "\\u" in spelt.lower():
        meanings.append("\\u and a number is an invisible character")
    return f"In the rows, {'; '.join(meanings)}." if meanings else ""


def write_scan_page(scan: "Scan", folder: Path) -> Path:
    table = findings_table(scan)
    shown = embed_table("findings", table, EXPLAINED) if scan.findings else None
    folder.mkdir(parents=True, exist_ok=True)
    page = render("scan.html", scan=scan, words=sys.modules[__name__], findings=shown)
    (folder / PAGE).write_text(page, encoding="utf-8", errors="backslashreplace")
    return folder / PAGE


def scan_html(scan: "Scan") -> str:
    return render("scan_notebook.html", scan=scan, words=sys.modules[__name__])


def scan_repr(scan: "Scan") -> str:
    guess = f', taking "{scan.guessed_label}" for the label' if scan.guessed_label else ""
    others = [f"{found.level}: {found.message}" for found in serious(scan)[1:MOST_IN_FULL]]
    return "\n  ".join(filter(None, [f"Scan({scan.verdict}{guess}: {scan.summary}", *others, the_rest(scan)])) + ")"


def findings_table(scan: "Scan") -> TextTable:
    rows = [
        {
            **{name: getattr(found, name) for name in NAMED},
            "balanced accuracy": percent(found.balanced_accuracy),
            "chance": percent(found.chance),
            "reliability": f"{found.reliability:.2f}",
            "bits": f"{found.bits:.2f} of {found.entropy:.2f}",
            "rows": f"{found.rows:,}",
        }
        for found in scan.findings
    ]
    caption = f"The worst comes first. Each is measured on rows that played no part in finding it. {scope(scan)}"
    return TextTable.of(pd.DataFrame(rows), len(NAMED), title="All findings", caption=caption)


def _shown(text: str) -> str:
    """On one line, and with no character that XML forbids."""
    return "".join(map(visible, text))


def _evidence(found: "ScanFinding") -> list[str]:
    """Each example on a line, with its marker between » and «."""

    def line(stretches: list[Stretch]) -> str:
        parts = groupby(stretches, lambda stretch: stretch.marked)
        return "".join(("»{}«" if marked else "{}").format("".join(s.text for s in part)) for marked, part in parts)

    return [_shown(f"{place}: {line(stretches)}") for place, stretches in rows(found)]


def _inert(text: str) -> str:
    """A word that Markdown or a code host would take for markup, a link or a mention is set as code."""

    def word(found: re.Match[str]) -> str:
        if not MARKUP.search(found[0]):
            return found[0]
        fence = "`" * (1 + max(map(len, re.findall("`+", found[0])), default=0))
        return f"{fence} {found[0]} {fence}" if "`" in found[0] else f"`{found[0]}`"

    return re.sub(r"\S+", word, _shown(text))


def scan_markdown(scan: "Scan") -> str:
    def listed(title: str, items: list[str]) -> list[str]:
        return [f"**{title}.**", "\n".join(f"- {_inert(item)}" for item in items)] if items else []

    worst, blocks = serious(scan)[:MOST_IN_FULL], [f"## labelprobe scan: {_inert(headline(scan))}"]
    blocks += [] if worst else [_inert(scan.summary)]
    for found in worst:
        blocks += [
            f"**{found.level.capitalize()}.** {_inert(found.message)}",
            "\n".join(f"    {line}" for line in _evidence(found)),
            f"What to do: {_inert(found.mend)}",
        ]
    blocks += [f"**And** {_inert(rest)} {where_all_are()}"] if (rest := the_rest(scan)) else []
    blocks += [*listed("Accepted", accepted(scan)), *listed("Not checked", list(scan.unchecked))]
    return "\n\n".join(filter(None, [*blocks, _inert(scope(scan))])) + "\n"


def scan_junit(scan: "Scan") -> str:
    """A finding under `fail_on` passes, and one that is accepted is skipped."""
    name = _shown(f"labelprobe.scan.{scan.name}")
    suite = ElementTree.Element("testsuite", name=name)

    def case(title: str, outcome: str | None, message: str, lines: list[str]) -> None:
        test = ElementTree.SubElement(suite, "testcase", classname=name, name=_shown(title))
        result = ElementTree.SubElement(test, outcome or "system-out", {"message": _shown(message)} if outcome else {})
        result.text = "\n".join(map(_shown, [message, *lines]))

    answer = f"{headline(scan)} {scan.summary}"
    case("verdict", "failure" if scan.failed else None, answer, [scope(scan), *scan.unchecked])
    for found in serious(scan):
        outcome = "failure" if scan.fails(found.level) else None
        case(named_finding(found), outcome, f"{found.level}: {found.message}", [*_evidence(found), found.mend])
    for found, reason in scan.accepted:
        case(named_finding(found), "skipped", f"Accepted. {reason}".rstrip(), [found.message])
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counts.items()}
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(suites, encoding="unicode")}\n'
