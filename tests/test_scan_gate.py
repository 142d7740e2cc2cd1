"""The scan as a gate: accepted findings, JUnit, Markdown, and a short answer where there are many findings."""

import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scanned import CLASSES, TEAMS, sentences
from typer.testing import CliRunner

import labelprobe as lp
from labelprobe.cli import app
from labelprobe.cli.scan import show_scan
from labelprobe.scanning.result import Accepted, Exhibit, Scan, ScanFinding


def rows(count=180, right=1.0, teams=TEAMS, seed=0):
    dice, targets = random.Random(seed), [at % len(teams) for at in range(count)]
    shown = [target if dice.random() < right else dice.randrange(len(teams)) for target in targets]
    texts = [f"queue: {teams[at]}\n{text}" for at, text in zip(shown, sentences(count, seed), strict=True)]
    return pd.DataFrame({"text": texts, "label": [(*CLASSES, "other")[target] for target in targets]})


@pytest.fixture
def judged(tmp_path):
    lp.scan(rows(), save_accept=tmp_path / "accepted.toml")
    return tmp_path / "accepted.toml"


def test_an_accepted_finding_stays_so_with_added_rows_and_other_words(judged):
    text = judged.read_text().replace('reason = ""', 'reason = "Known in use."')
    judged.write_text(re.sub("(?m)^what = .*", 'what = "worded otherwise"', text))
    found = lp.scan(pd.concat([rows(), rows(300, right=0.9, seed=1)]), accept=judged, save_accept=judged)
    assert (found.verdict, found.failed, bool(found.mend)) == ("clean", False, False)
    assert [(each.level, reason) for each, reason in found.accepted] == [("leak", "Known in use.")]
    assert judged.read_text().count("[[finding]]") == 1 and found.to_dict()["accepted"][0]["reason"] == "Known in use."


def test_another_marker_in_the_same_column_is_new_and_is_mended_alone(judged, tmp_path):
    data = rows()
    data["text"] += data.label.map({"refund": " [auto-closed]"}).fillna("")
    found = lp.scan(data, accept=judged, mend=tmp_path / "copy.csv")
    assert found.failed and ["auto-closed" in each.marker for each in found.at("leak")] == [True]
    assert pd.read_csv(tmp_path / "copy.csv").equals(rows())
    assert "copy-clean" not in [notice.code for notice in found.notices]
    other = rows().assign(text=lambda frame: frame.text.str.replace(r"queue: (.*)\n(.*)", r"\2 <\1>", regex=True))
    found = lp.scan(other, accept=judged)
    assert found.failed and [notice.code for notice in found.notices] == ["accepted-gone"]


def test_a_finding_that_has_grown_is_new(tmp_path):
    weak = lp.scan(rows(300, right=0.5), save_accept=(path := tmp_path / "a.toml"), fail_on="suspect")
    assert (weak.verdict, weak.failed) == ("suspect", True)
    assert not lp.scan(rows(300, right=0.5), accept=path, fail_on="suspect").failed
    grown = lp.scan(rows(300), accept=path)
    assert grown.failed and [notice.code for notice in grown.notices] == ["accepted-grew"]


def test_a_column_and_copies_are_accepted_each_for_itself(tmp_path):
    plain = rows().assign(text=sentences(180), split="train")
    data = pd.concat([plain, plain[:60].assign(split="test")]).assign(desk=lambda frame: frame.label)
    assert {each.kind for each in lp.scan(data, save_accept=tmp_path / "a.toml").at("suspect")} == {
        "field",
        "duplicate",
    }
    found = lp.scan(data.assign(team=data.label), accept=tmp_path / "a.toml")
    assert ([each.column for each in found.at("suspect")], len(found.accepted)) == (["team"], 2)


def test_the_command_writes_its_reports_and_harms_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.csv", "b.csv"):
        rows().to_csv(name, index=False)
    (tmp_path / "mine.toml").write_text("[project]\n")
    (tmp_path / "bad.toml").write_text('[[finding]]\nlevel = "leak"\ncolumn = "text"\nkind = "form"\nmarker = "{"\n')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def run(*arguments):
        return CliRunner().invoke(app, ["scan", "a.csv", *arguments])

    for arguments, message in (
        (["--junit", "a.csv"], "would overwrite"),
        (["--markdown", "b.csv"], "exists"),
        (["--save-accept", "mine.toml"], "no list of accepted findings"),
        (["--accept", "bad.toml"], 'finding 1, "marker"'),
        (["--accept", "none.toml"], "Cannot read"),
        (["--accept", "bad.toml", "--junit", "bad.toml"], "name one file"),
    ):
        assert ((result := run(*arguments)).exit_code, message in result.stderr) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    for option, status, counts in (("--save-accept", 1, ("2", "0")), ("--accept", 0, ("0", "1"))):
        assert run(option, "ok.toml", "--junit", "ci/scan.xml", "--markdown", "summary").exit_code == status
        suite = ElementTree.parse("ci/scan.xml").find("testsuite")
        assert (suite.get("failures"), suite.get("skipped")) == counts
    assert "No new leak" in (tmp_path / "summary").read_text()


ODD = "<img src=x> [a](http://b.c) `d`` **e** @team #1 www.f.g &amp; ]]> \x1b\x00\uffff\n# h"
FINDING = ScanFinding("form", "leak", ODD, ODD, 0.9, 1.0, 0.98, 0.5, 60, ODD, ODD)
FINDING = replace(FINDING, examples=(Exhibit(0, ODD, ODD, ODD, ((0, 4),)),))


def test_users_text_stays_text_in_markdown_and_junit():
    scan = Scan(
        ODD, 9, ("a", "b"), (ODD,), (FINDING,) * 5, (ODD,), guessed_label=ODD, accepted=(Accepted(FINDING, ODD),)
    )
    page = MarkdownIt().render(scan.to_markdown())
    assert set(re.findall(r"<(\w+)", page)) == {"h2", "p", "strong", "code", "pre", "ul", "li"}
    outside_code = re.sub(r"(?s)<code>.*?</code>", "", page)
    assert not re.search("@|#|www|http|<strong>e", outside_code) and "&amp;amp;" in page
    failures = ElementTree.fromstring(scan.to_junit()).findall(".//failure")
    assert len(failures) == 6 and "<img src=x> [a](http://b.c)" in failures[1].get("message")


def test_among_the_rest_a_column_that_is_no_input_is_named_once_and_not_quoted():
    findings = [replace(FINDING, column="mentions", is_input=False, marker=f"slot {at}") for at in range(6)]
    rest = repr(Scan("a", 9, ("a", "b"), ("text",), tuple(findings))).splitlines()[-1]
    assert rest.endswith(': the column "mentions".)')


def test_the_worst_three_lead_and_the_rest_are_counted(capsys, tmp_path):
    levels = ["leak"] * 5 + ["suspect"] * 20 + ["note"] * 9
    findings = [
        replace(FINDING, level=level, column="text", marker=f"mark {at}", message=f"Story {at}.", mend="", examples=())
        for at, level in enumerate(levels)
    ]
    scan = Scan("a", 9, ("a", "b"), ("text",), tuple(findings))
    show_scan(scan)
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) < 35
    for text in (printed, repr(scan), scan._repr_html_(), scan.to_markdown()):
        assert "2 more leaks and 20 more suspects" in text and "Story 2." in text and "Story 3." not in text
    page = scan.write_report(tmp_path).read_text(encoding="utf-8")
    assert all(f"Story {at}." in page for at in range(34))
    assert page.index("Story 2.") < page.index("<details><summary>And 2 more") < page.index("Story 3.")
