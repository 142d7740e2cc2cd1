"""Every note that a command prints is in its JSON and on its page."""

import json
import logging
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from html import unescape
from pathlib import Path

import pytest
from forged import Forge
from ticket_rows import tickets
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import labelprobe as lp
from labelprobe.notices import Notice, keeping_notices, notices_so_far
from labelprobe.report.panels import FEW_PANELS

log = logging.getLogger("labelprobe")


@pytest.fixture(scope="module")
def classifier_folder(model, tmp_path_factory):
    folder, classes = tmp_path_factory.mktemp("classifier"), sorted(set(tickets().label))
    built = AutoModelForSequenceClassification.from_pretrained(model("bert"), id2label=dict(enumerate(classes)))
    built.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model("bert")).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("command", "pages"),
    [
        ("data d.csv", []),
        ("perturb d.csv --model {base} --cases 6 --dry-run", []),
        ("perturb d.csv --model {base} --cases 6 --epochs 1 --train-per-class 4 --eval-rows 6 --out o", ["report"]),
        ("scan d.csv --mend m.csv --out o --fail-on never", ["scan"]),
        ("scan d.csv --prove --model {base} --prove-tokens 100 --out o --fail-on never", ["scan", "proof"]),
        ("examine d.csv --model {trained} --marker auto --eval live.csv --probes none --out o", ["report"]),
        ("repair split.csv --model {trained} --base {base} --train-rows 8 --eval-rows 12 --out o", ["repair"]),
    ],
)
def test_printed_notes_are_kept(cli, model, classifier_folder, tmp_path, monkeypatch, blank_figures, command, pages):
    monkeypatch.chdir(tmp_path)
    tickets()[["text", "label"]].rename(columns={"text": "message"}).to_csv("d.csv", index=False)
    tickets().rename(columns={"text": "message"}).to_csv("split.csv", index=False)
    tickets().text.rename("message").to_csv("live.csv", index=False)
    words = command.format(base=model("bert"), trained=classifier_folder).split()
    result = cli(*words, "--json", status=1 if words[0] == "repair" else 0)  # An untrained model is not cured.
    printed = [" ".join(note.split()) for note in re.findall(r"^note: (.*(?:\n {6}.*)*)", result.stderr, re.MULTILINE)]
    answer = json.loads(result.stdout)
    kept = {" ".join(n.split()) for one in (answer if isinstance(answer, list) else [answer]) for n in one["notices"]}
    assert printed and [note for note in printed if note not in kept] == []
    if pages:
        text = " ".join(unescape("".join((tmp_path / f"o/{name}.html").read_text() for name in pages)).split())
        # A page is written before its place is printed.
        assert [note for note in printed if note not in text and not note.endswith(".html.")] == []


def test_a_page_has_the_notices_of_set_ups_that_get_no_section(tmp_path, blank_figures):
    forge = Forge(tmp_path)
    for at in range(FEW_PANELS + 1):
        path = forge.add(model=f"model-{at}") / "run.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"notices": [f"Texts are cut for model {at}."]}))
    study = forge.study()
    for page in (study.write_report().read_text(encoding="utf-8"), study._repr_html_()):
        assert [page.count(f"Texts are cut for model {at}.") for at in range(FEW_PANELS + 1)] == [1] * (FEW_PANELS + 1)


def test_a_call_keeps_its_own_notices_and_hands_them_to_its_caller():
    with keeping_notices(), ThreadPoolExecutor(1) as pool:
        log.warning("first")
        with keeping_notices():
            log.warning("second")
            pool.submit(log.warning, "another thread's").result()
            assert notices_so_far("known", "second") == ("known", "second")
        assert notices_so_far() == ("first", "second")
    assert notices_so_far() == ()


def test_keeping_notices_does_not_stop_python_from_printing_them():
    program = "from labelprobe.notices import *\nwith keeping_notices(): log.warning('Few rows.')"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == "Few rows.\n"


def test_each_code_has_one_sentence_and_a_stored_code_without_one_still_opens():
    files = Path(lp.__file__).with_name("sentences").glob("*.toml")
    codes = [code for path in files for code in tomllib.loads(path.read_text("utf-8"))]
    assert len(codes) == len(set(codes)) > 0
    assert Notice.of({"code": "from-another-release", "values": {"rows": 3}}) == "from-another-release: {'rows': 3}"
