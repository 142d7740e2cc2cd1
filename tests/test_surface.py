"""What later releases must keep: what the user docs show, and folders that were stored."""

import json
import re
from inspect import Parameter, isclass, signature
from pathlib import Path
from shutil import copytree
from typing import get_args

import pytest
from typer.main import get_command

import labelprobe as lp
import perturbations
from labelprobe.cli import app
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.experiments.designs import DataEntry, StudyFile
from labelprobe.spec import SettingKeywords
from labelprobe.store.migrate import upgraded_record
from labelprobe.store.record import TextTokens
from labelprobe.store.results import COLUMNS

HERE = Path(__file__).parent
PINNED = json.loads((HERE / "surface.json").read_text())


def arguments(function):
    """Its parameters, with the keys of a TypedDict in place of `**options`."""
    for name, parameter in signature(function).parameters.items():
        if parameter.kind is not Parameter.VAR_KEYWORD:
            yield name
        else:
            yield from (key for keywords in get_args(parameter.annotation) for key in keywords.__annotations__)


def surface():
    found = {"columns": list(COLUMNS), "study file": [*StudyFile.model_fields, *DataEntry.model_fields]}
    for module in (lp, lp.probes, perturbations):
        found[module.__name__] = list(module.__all__)
        for name in module.__all__:
            if callable(value := getattr(module, name)) and (not isclass(value) or name in ("AuditCallback", "Layout")):
                found[f"{module.__name__}.{name}()"] = list(arguments(value))
    for name, command in get_command(app).commands.items():
        found[f"labelprobe {name}"] = [flag for option in command.params for flag in option.opts if flag[0] == "-"]
    return found


def test_what_is_pinned_is_still_there():
    found = surface()
    assert [(place, name) for place, names in PINNED.items() for name in names if name not in found[place]] == []


def test_only_what_the_docs_show_is_pinned():
    pages = [HERE.parent / "README.md", *HERE.parent.glob("docs/*.md")]
    manual = " ".join(page.read_text(encoding="utf-8") for page in pages if page.name != "architecture.md")
    words = set(re.findall(r"\w+", manual)) | set(re.findall(r"--[\w-]+", manual))
    # The docs give most things once, as an option or as a keyword.
    shown = {word.lstrip("-").replace("-", "_") for word in words}
    assert {
        name for names in PINNED.values() for name in names if name.lstrip("-").replace("-", "_") not in shown
    } == set()


def test_a_study_takes_every_setting_as_a_typed_keyword():
    assert {*SettingKeywords.__annotations__, "model", "head", "layout", "seed"} == set(lp.RunSpec.model_fields)


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("stored/format-*/runs/*/run.json")), ids=lambda path: path.parent.name
)
def test_no_setting_of_a_stored_run_is_left_to_a_default(path):
    """A default can change, so a new setting needs its earlier value in `store/migrate.py`."""
    assert upgraded_record(json.loads(path.read_text()))["spec"].keys() == lp.RunSpec.model_fields.keys()


def test_a_folder_of_format_3_opens_whole(tmp_path, blank_figures):
    """A tiny decoder on texts with a marker, and with a further test set; less the weights."""
    study = lp.load_study(copytree(HERE / "stored/format-3", tmp_path / "out"))
    excl, run = study.get(layout="excl"), study.get(case=0)
    assert (run.record.fit, run.record.baseline) == (excl.record.fit, excl.key)
    assert list(run.record.measures) == ["validation", "test", "again"]
    assert len(run.predictions("again")) == 6 and run.record.text_tokens.longest < run.record.prompt.room
    assert "data-leaks" in [notice.code for notice in run.record.notices]
    assert {"present", "absent", "reversed"} <= set(excl.conditions().scores)
    assert "queue" in study.write_report().read_text()


def test_a_stored_runs_rows_get_the_tokens_that_it_recorded(model):
    """Otherwise it would be trained again."""
    run = lp.load_study(HERE / "stored/format-3").get(case=0)
    vocabulary = open_pretrained(model("gpt2")).vocabulary
    assert TextTokens.of(run.record.prompt, vocabulary, run.task) == run.record.text_tokens


def test_a_folder_of_format_2_opens_whole(tmp_path, blank_figures):
    """distilgpt2 on multiple choice with a further test set, and examined with a marker; less the weights."""
    study = lp.load_study(copytree(HERE / "stored/format-2", tmp_path / "out"))
    run, examined = study.get(layout="why"), study.get(layout="as trained")
    assert list(run.record.measures) == ["validation", "test", "again"]
    assert run.predictions("again").equals(run.predictions("test"))
    example = run.task.splits["again"].examples[0]
    assert example.fields["why"].startswith(example.choices[example.target[0]])
    assert run.probe_splits("logit_lens") == ["test", "again"]
    assert set(examined.conditions().scores) == {"present", "absent", "reversed", "served"}
    assert [notice.code for notice in run.record.notices][-2:] == ["data-leaks", "data-may-leak"]
    assert "Routed to" in study.write_report().read_text()


def test_a_folder_of_format_1_opens_whole(tmp_path):
    """Two runs of distilgpt2 on the built-in set, less their weights."""
    study = lp.load_study(copytree(HERE / "stored/format-1", tmp_path / "out"))
    results = study.results.query("split == 'test'")
    assert results.outcome.tolist() == ["held", "collapsed"]
    assert results.macro_f1.tolist() == pytest.approx([0.9875, 0.0667], abs=1e-4)
    assert len(study.get(case=8).predictions()) == 80
    assert "The read position is the label" in study.write_report().read_text()
