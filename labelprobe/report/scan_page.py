"""A scan as one page, and in a notebook."""

from pathlib import Path

import pandas as pd

from labelprobe.report import scan_words
from labelprobe.report.downloads import embed_table
from labelprobe.report.rendering import TextTable, percent, render
from labelprobe.scanning.result import Scan

PAGE = "scan.html"
WORDS = ("marker", "level", "kind", "column")
EXPLAINED = ("marker", "level", "kind", "balanced accuracy", "reliability", "bits")


def write_scan_page(scan: Scan, folder: Path) -> Path:
    table = findings_table(scan)
    shown = embed_table("findings", table, EXPLAINED) if scan.findings else None
    folder.mkdir(parents=True, exist_ok=True)
    page = render("scan.html", scan=scan, words=scan_words, findings=shown)
    (folder / PAGE).write_text(page, encoding="utf-8", errors="backslashreplace")
    return folder / PAGE


def scan_html(scan: Scan) -> str:
    return render("scan_notebook.html", scan=scan, words=scan_words)


def findings_table(scan: Scan) -> TextTable:
    rows = [
        {
            **{name: getattr(found, name) for name in WORDS},
            "balanced accuracy": percent(found.balanced_accuracy),
            "chance": percent(found.chance),
            "reliability": f"{found.reliability:.2f}",
            "bits": f"{found.bits:.2f} of {found.entropy:.2f}",
            "rows": f"{found.rows:,}",
        }
        for found in scan.findings
    ]
    caption = (
        f"The worst comes first. Each is measured on rows that played no part in finding it. {scan_words.scope(scan)}"
    )
    return TextTable.of(pd.DataFrame(rows), len(WORDS), title="All findings", caption=caption)
