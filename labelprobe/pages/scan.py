"""A scan in words, for the terminal and for its page; and that page, whole or in a notebook."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from labelprobe.pages.rendering import TextTable, embed_table, percent, render
from labelprobe.pages.text import NOTHING, SPACE, Stretch, marked_text

if TYPE_CHECKING:
    from labelprobe.scanning.result import Scan, ScanFinding

MOST_IN_FULL = 5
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

PAGE = "scan.html"
NAMED = ("marker", "level", "kind", "column")
EXPLAINED = ("marker", "level", "kind", "balanced accuracy", "reliability", "bits")


def mend_advice(scan: "Scan") -> str:
    if scan.mend_command:
        return f"To write a copy without the leak, run: {scan.mend_command}"
    return 'To write a copy without the leak, call scan again with the same arguments and mend="mended.parquet".'


def scope(scan: "Scan") -> str:
    columns = f"{'columns' if len(scan.columns) > 1 else 'column'} {', '.join(scan.columns)}"
    return f"Scanned {scan.name or 'the data'}: {scan.rows:,} rows, {len(scan.classes):,} classes, {columns}."


def serious(scan: "Scan") -> list["ScanFinding"]:
    return [*scan.at("leak"), *scan.at("suspect")]


def strength(found: "ScanFinding") -> str:
    """Nothing for a finding that predicts no class, such as copies."""
    if not found.balanced_accuracy > found.chance:
        return ""
    splits = ", ".join(f"{split} {value:.2f}" for split, value in found.by_split.items())
    return (
        f"On a scale from 0 (guessing) to 1 (always right), its reliability is {found.reliability:.2f}"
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
