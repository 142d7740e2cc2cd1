"""What later releases must keep: names, arguments, flags, columns, keys, and folders that were stored."""

import json
from dataclasses import replace
from inspect import isclass, signature
from pathlib import Path
from shutil import copytree

import pytest
from typer.main import get_command

import labelprobe as lp
import perturbations
from labelprobe.cli import app
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.experiments.designs import DataEntry, StudyFile
from labelprobe.experiments.plan import Planner
from labelprobe.store.results import COLUMNS

HERE = Path(__file__).parent


def surface():
    found = {"columns": list(COLUMNS), "study file": [*StudyFile.model_fields, *DataEntry.model_fields]}
    for module in (lp, lp.probes, perturbations):
        found[module.__name__] = list(module.__all__)
        for name in module.__all__:
            if callable(value := getattr(module, name)) and (not isclass(value) or name in ("AuditCallback", "Layout")):
                found[f"{module.__name__}.{name}()"] = list(signature(value).parameters)
    for name, command in get_command(app).commands.items():
        found[f"labelprobe {name}"] = [flag for option in command.params for flag in option.opts if flag[0] == "-"]
    found["defaults"] = [f"{name}={value}" for name, value in lp.RunSpec().model_dump(exclude={"layout"}).items()]
    return found


def test_the_public_surface_is_the_pinned_one():
    assert surface() == json.loads((HERE / "surface.json").read_text())


def test_a_run_keeps_its_key(model, task):
    planner = Planner(task)
    planner.opened["tiny"] = replace(open_pretrained(model("bert")), revision="pinned")
    plan = planner.plan(lp.RunSpec(model="tiny", layout=perturbations.CASES[8], lr=5e-4)).plan
    assert (plan.key, plan.fit, plan.baseline) == ("d8a92d8d525b0564", "0641b695ce01c324", "965bd50a834acd8e")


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
    assert "Routed to" in study.write_report().read_text()


def test_a_folder_of_format_1_opens_whole(tmp_path):
    """Two runs of distilgpt2 on the built-in set, less their weights."""
    study = lp.load_study(copytree(HERE / "stored/format-1", tmp_path / "out"))
    results = study.results.query("split == 'test'")
    assert results.outcome.tolist() == ["held", "collapsed"]
    assert results.macro_f1.tolist() == pytest.approx([0.9875, 0.0667], abs=1e-4)
    assert len(study.get(case=8).predictions()) == 80
    assert "The read position is the label" in study.write_report().read_text()
