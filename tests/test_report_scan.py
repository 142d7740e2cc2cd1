"""How a scan is shown."""

import subprocess
import sys
from dataclasses import replace

import pytest

from labelprobe.cli.scan import show_scan
from labelprobe.pages.text import marked_text
from labelprobe.scanning.result import Exhibit, Scan, ScanFinding

ROWS = (
    Exhibit(0, "a.csv line 2", "<i>spam</i>", "Win <b>now</b> \x1b[2J[red]\u200b\n", ((25, 26),)),
    Exhibit(1, "a.csv line 3", "ham", "See you", ((7, 7),)),
)
LEAK = ScanFinding(
    "form",
    "leak",
    "text",
    "a final \\n",
    0.9,
    1.0,
    0.98,
    0.5,
    60,
    "A line break ends <u>spam</u>.",
    "Trim it.",
    examples=ROWS,
)
NOTE = replace(LEAK, level="note", message="The word win is common in spam.", examples=())
SCAN = Scan("a.csv", 120, ("ham", "spam"), ("text",), (LEAK, NOTE), ("The column photo holds no text.",))


def written(text, *spans):
    return "".join(f"[{stretch.text}]" if stretch.marked else stretch.text for stretch in marked_text(text, spans))


def test_invisible_characters_are_spelt_out():
    assert written("a b ", (3, 4)) == "a b[␣]"
    assert written("a  b\r\n", (1, 3)) == "a[␣␣]b\\r\\n"
    assert written("a b", (1, 2)) == "a[␣]b"
    assert written("好\xa0\u200b\ufe0f\u202e\t") == "好\\xa0\\u200b\\ufe0f\\u202e\\t"
    assert written("ab", (2, 2)) == "ab[∅]"
    assert written("") == "(empty)"


def test_a_long_text_is_cut_round_its_marker():
    shown = written(f"{'a' * 5000}LEAK{'b' * 5000}", (5000, 5004))
    assert shown == f"…{'a' * 45}[LEAK]{'b' * 45}…"
    assert written(f"{'a' * 5000}z\n").endswith(f"…{'a' * 43}z\\n")


def test_the_answer_comes_first_then_the_rows_the_mend_and_what_was_not_checked(capsys, tmp_path):
    show_scan(SCAN)
    printed = capsys.readouterr().out
    assert printed.startswith("The label leaks. A line break ends <u>spam</u>.")
    places = [printed.index(part) for part in ("[red]\\u200b»\\n«", "See you»∅«", "Trim it.", "column photo")]
    assert places == sorted(places) and "\x1b" not in printed
    for page in (SCAN.write_report(tmp_path / "new").read_text(encoding="utf-8"), SCAN._repr_html_()):
        places = [page.index(part) for part in ("The label leaks.", "<mark", "column photo", "word win")]
        assert places == sorted(places) and "Trim it." in page
        assert not any(tag in page for tag in ("<u>", "<i>", "<b>now", "\u200b"))


@pytest.mark.parametrize(("enough", "start"), [(True, "No leak was found."), (False, "This scan cannot tell")])
def test_too_few_rows_are_no_all_clear(capsys, tmp_path, enough, start):
    scan = replace(SCAN, findings=(), enough_rows=enough)
    show_scan(scan)
    printed = capsys.readouterr().out
    assert printed.startswith(start) and "column photo" in printed
    assert start in scan.write_report(tmp_path).read_text(encoding="utf-8")


def test_the_views_load_nothing_heavy():
    code = "import sys, labelprobe.cli.scan, labelprobe.pages.scan; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "seaborn", "sklearn", "torch", "statsmodels"} & set(loaded)
