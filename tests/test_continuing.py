"""A folder that an earlier release finished trains nothing again."""

import json
from dataclasses import replace

import pandas as pd
import pytest
import tiny

import labelprobe as lp
from labelprobe.encoding.compiling import Spelling
from labelprobe.models.training import Fit

SHORT = {"epochs": 1, "probe_rows": 2, "progress": False}


def test_runs_with_the_tokens_of_format_1_are_kept_with_a_notice(model, task, tmp_path, no_report, monkeypatch, caplog):
    def train(out):
        return [run.key for run in lp.perturb(task, model=model("llama"), cases=[5], out=tmp_path / out, **SHORT).runs]

    with monkeypatch.context() as earlier:
        earlier.setattr(Spelling, "all_apart", lambda *_: True)
        earlier.setattr(Spelling, "ids", lambda self, form, _: self.vocabulary.phrase(form))
        keys = train("old")
    for path in tmp_path.glob("old/runs/*/run.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 1}))
    assert train("new") != keys
    monkeypatch.setattr(Fit, "run", None)
    assert train("old") == keys
    assert 'runs of "case-5" whose inputs' in caplog.text


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_keeps_the_split_that_it_was_begun_with(model, tmp_path, no_report, monkeypatch, version):
    rows = tiny.frame((12, 0, 0)).drop(columns="split")
    task = lp.load_task(pd.concat([rows, rows.assign(text=rows.text.str.upper()), rows.assign(text=rows.text + "!")]))
    assert len({own.fingerprint for own in task.versions}) == 3
    (begun,) = lp.perturb(
        replace(task.versions[-version], earlier=None), model=model("gpt2"), cases=[], out=tmp_path, **SHORT
    ).runs
    monkeypatch.setattr(Fit, "run", lambda *_: pytest.fail("It trained again."))
    assert lp.perturb(task, model=model("gpt2"), cases=[], out=tmp_path, **SHORT).get().key == begun.key
