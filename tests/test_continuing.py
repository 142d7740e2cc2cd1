"""A finished run is recognised by what it recorded, in whichever format, and anything else is trained."""

import json
from dataclasses import replace
from shutil import rmtree
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny

import labelprobe as lp
from labelprobe.encoding.compiling import Compiler
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.models.training import Fit
from labelprobe.store.migrate import earlier_split

SHORT = {"epochs": 1, "probe_rows": 2, "progress": False}


@pytest.fixture
def train(model, task, tmp_path, no_report, monkeypatch):
    """Gives a study, and the number of fits that it trained."""
    fits, run = [], Fit.run
    monkeypatch.setattr(Fit, "run", lambda *arguments: (fits.append(1), run(*arguments))[1])

    def train(data=task, **changes):
        fits.clear()
        study = lp.perturb(data, **{"model": model("llama"), "cases": [0, 8], "out": tmp_path, **SHORT, **changes})
        assert not study.failures
        return study, len(fits)

    return train


@pytest.fixture
def as_format_2(train, tmp_path, monkeypatch):
    """Train with less room, and leave the records as format 2 had them, under keys that no plan has."""

    def begin(*data, **changes):
        with monkeypatch.context() as earlier:
            room = Compiler._room
            earlier.setattr(Compiler, "_room", lambda *arguments: room(*arguments) - 1)
            study, _ = train(*data, **changes)
        for run in study.runs:
            record = json.loads((run.folder / "run.json").read_text())
            record |= {name: record[name][::-1] for name in ("key", "fit", "baseline")} | {"format": 2}
            record["spec"]["dtype"] = "auto"
            record["prompt"]["causal"] = record["prompt"].pop("architecture") == "decoder"
            del record["text_tokens"]
            (run.folder / "run.json").write_text(json.dumps(record))
            run.folder.rename(run.folder.with_name(record["key"]))
        return lp.load_study(tmp_path)

    return begin


def keys(study):
    return [(run.key, run.record.fit, run.record.baseline) for run in study.runs]


def with_copies():
    rows = tiny.frame((12, 0, 0)).drop(columns="split")
    return pd.concat([rows, rows.assign(text=rows.text.str.upper()), rows.assign(text=rows.text + "!")])


def test_an_earlier_study_trains_nothing_again(as_format_2, train):
    earlier = as_format_2()
    study, fits = train()
    assert (keys(study), study.other_runs, fits) == (keys(earlier), 0, 0)


def test_new_runs_share_the_earlier_fits_baselines_and_variants(as_format_2, train):
    excl = as_format_2().get(layout="excl")
    study, fits = train(cases=None, strategies=["voc-dir-excl"], seeds=[42, 43])
    assert fits == 1 and [len(variant.runs) for panel in study.panels for variant in panel.variants] == [2]
    study, fits = train(cases=[2])
    assert (study.get(case=2).record.fit, study.get(case=2).record.baseline, fits) == (excl.record.fit, excl.key, 0)


def test_a_baseline_that_was_deleted_comes_back_under_its_key(as_format_2, train):
    earlier = as_format_2()
    rmtree(earlier.get(layout="excl").folder)
    study, fits = train()
    assert (keys(study), fits) == (keys(earlier), 0) and study.results.outcome.notna().all()


def test_a_failure_of_an_earlier_release_ends_when_its_run_succeeds(as_format_2, train, model, tmp_path):
    as_format_2(cases=[])
    failure = {"run": "0" * 16, "model": model("llama"), "strategy": "voc-dir-incl", "seed": 42, "cause": "No memory."}
    (tmp_path / "failures").mkdir()
    for layout in ("case-0", "case-1"):
        (tmp_path / f"failures/{layout}.json").write_text(json.dumps(failure | {"layout": layout}))
    train(cases=[0])
    assert [failure["layout"] for failure in lp.load_study(tmp_path).failures] == ["case-1"]


def test_another_text_split_setting_or_wording_is_trained(as_format_2, train):
    as_format_2(cases=[])
    rows = tiny.frame().reset_index(drop=True)
    for changes in [
        {"data": rows.assign(text=rows.text.mask(rows.index == 0, "Boil it."))},
        {"data": rows.assign(split=rows.split.mask(rows.index == 0, "test"))},
        {"weight_decay": 0.02},
        {"wording": {"cue": "Topic:"}},
    ]:
        assert train(cases=[], **changes)[1] == 1, changes


def test_other_room_is_another_run_where_a_row_is_cut(as_format_2, train, caplog):
    earlier = as_format_2(cases=[], max_length=28)
    study, fits = train(cases=[], max_length=28)
    assert (fits, study.other_runs) == (1, 1) and study.get().key != earlier.get().key
    assert "tokens-changed" in [getattr(record.msg, "code", "") for record in caplog.records]


def test_other_tokens_for_the_same_texts_are_trained(train, monkeypatch):
    train(cases=[])
    texts = Vocabulary.texts
    monkeypatch.setattr(Vocabulary, "texts", lambda *arguments: [ids[::-1] for ids in texts(*arguments)])
    assert train(cases=[])[1] == 1


def test_a_default_can_change(train, monkeypatch):
    first, _ = train(cases=[])
    with monkeypatch.context() as later:
        later.setattr(lp.RunSpec.model_fields["batch_size"], "default", 4)
        lp.RunSpec.model_rebuild(force=True)
        try:
            (same, again), (other, fits) = train(cases=[], batch_size=16), train(cases=[])
        finally:
            later.undo()
            lp.RunSpec.model_rebuild(force=True)
    assert (keys(same), again) == (keys(first), 0)
    assert (other.get().spec.batch_size, fits) == (4, 1)


@pytest.mark.parametrize("fingerprint", ["a17949a5a0cbae89", "57586c89bdfeaa13"])
def test_the_split_of_each_release_is_made_again(fingerprint):
    """The fingerprints are those that the releases of formats 1 and 2 stored for these rows."""
    task, rows = lp.load_task(with_copies()), with_copies()
    records = [SimpleNamespace(data=SimpleNamespace(fingerprint=fingerprint, classes=task.classes))]
    assert task.fingerprint != earlier_split(task, records).fingerprint == fingerprint
    assert earlier_split(lp.load_task(rows.replace(rows.text.iloc[0], "Boil it.")), records) is None


def test_a_folder_of_samples_keeps_the_split_that_it_was_begun_with(as_format_2, train):
    task, sizes = lp.load_task(with_copies()), {"cases": [], "train_per_class": 3, "eval_rows": 4}
    stored = SimpleNamespace(data=SimpleNamespace(fingerprint="57586c89bdfeaa13", classes=task.classes))
    earlier = as_format_2(replace(earlier_split(task, [stored]), made=()), **sizes)
    study, fits = train(task, **sizes)
    assert (keys(study), fits) == (keys(earlier), 0)
    added = train(task, **sizes, seeds=[1])[0].get().record
    assert added.data.fingerprint == "57586c89bdfeaa13"
    assert "earlier-split-kept" in [notice.code for notice in added.notices]
