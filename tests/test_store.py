import errno
import json
import os
import shutil
import signal

import dask
import pandas as pd
import pytest
import tiny
from distributed import Client, LocalCluster
from killed_study import SETTINGS, exit_code, fork_server, start

import labelprobe as lp
from labelprobe.experiments import executing
from labelprobe.experiments.executing import Tracker
from labelprobe.models.training import Fit
from labelprobe.store import folder
from perturbations.errors import RunError


def assert_same(study, expected):
    costs = ["train_seconds", "validation_seconds", "peak_bytes"]
    pd.testing.assert_frame_equal(*(each.results.drop(columns=costs) for each in (study, expected)), check_exact=True)
    for run, other in zip(study.runs, expected.runs, strict=True):
        assert run.curves.equals(other.curves)
        for name in ("best", "last"):
            weights = [each.checkpoint_files(name)["adapter_model.safetensors"] for each in (run, other)]
            assert weights[0] == weights[1]


@pytest.fixture(scope="module")
def expected(model, task, tmp_path_factory, without_report):
    with without_report():
        return lp.perturb(task, model=model("gpt2"), out=tmp_path_factory.mktemp("expected"), **SETTINGS)


@pytest.fixture
def run_study(model, task, tmp_path, no_report):
    return lambda data=task, **changes: lp.perturb(
        data, **{"model": model("gpt2"), "out": tmp_path, **SETTINGS, **changes}
    )


@pytest.fixture
def steps(monkeypatch):
    """The step numbers trained in this process."""
    taken, step = [], Fit.step
    monkeypatch.setattr(Fit, "step", lambda fit: (taken.append(fit.state.tally.step), step(fit)))
    return taken


def test_a_study_killed_again_and_again_gives_the_uninterrupted_results(model, tmp_path, expected, run_study, steps):
    # Mid-epoch; between a checkpoint and its rename; inside a run's folder; between two runs of a fit; mid-epoch.
    for moment, count, finished in [
        ("step", 4, 0),
        ("write", 2, 0),
        ("write", 5, 0),
        ("measure", 2, 1),
        ("step", 16, 3),
    ]:
        assert exit_code(start(model("gpt2"), tmp_path, moment, count)) == -signal.SIGKILL
        assert len(lp.load_study(tmp_path).runs) == finished
    assert_same(run_study(), expected)
    assert steps == [5, 6, 7, 8, 9]


def test_two_processes_on_one_folder(model, tmp_path, expected):
    assert [exit_code(process) for process in [start(model("gpt2"), tmp_path) for _ in range(2)]] == [0, 0]
    assert_same(lp.load_study(tmp_path), expected)
    assert len(pd.read_csv(tmp_path / "results.csv")) == 8


def test_a_study_that_loses_a_worker_gives_the_single_process_results(run_study, expected, monkeypatch, tmp_path):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    forked = dask.config.set({"distributed.worker.multiprocessing-method": fork_server().get_start_method()})
    with forked, LocalCluster(**options) as cluster, Client(cluster) as client:
        pids, finish = client.run(os.getpid), Tracker.finish
        killed = []

        def kill_a_busy_worker(*arguments):
            if busy := not killed and [worker for worker, keys in client.processing().items() if keys]:
                os.kill(pids[busy[0]], signal.SIGKILL)
                killed.append(busy[0])
            finish(*arguments)

        monkeypatch.setattr(Tracker, "finish", kill_a_busy_worker)
        study = run_study(scheduler=cluster.scheduler_address, seeds=[42, 43, 44])
        assert killed
        assert not study.failures
        assert len(study.runs) == 12
        assert_same(run_study(), expected)
        assert_same(run_study(client=client, out=tmp_path / "again"), expected)


def test_local_workers_report_their_steps(run_study, expected, steps, monkeypatch):
    heard = set()
    monkeypatch.setattr(Tracker, "advance", lambda _, fit, step: heard.add((fit, step)))
    assert_same(run_study(workers=2), expected)
    assert not steps
    assert heard >= {(run.record.fit, 1) for run in expected.runs}


def test_a_stopped_study_keeps_what_its_local_workers_had_trained(run_study, expected, steps, monkeypatch, tmp_path):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(folder.Folder, "add_run", full_disk)
        run_study(workers=2)
    assert not lp.load_study(tmp_path).runs
    assert_same(run_study(), expected)
    assert steps.count(0) < len({run.record.fit for run in expected.runs})
    assert not list(tmp_path.glob("work/*.safetensors"))


def test_the_time_left_counts_fits_under_way(expected, monkeypatch, capsys):
    plans, now = list({run.record.fit: run.record for run in expected.runs}.values())[:2], [0]
    monkeypatch.setattr(executing, "monotonic", lambda: now[0])
    monkeypatch.setattr(executing, "MEASURING_STEPS", 0)
    tracker = Tracker(executing.bars(True), {plan.fit: 100 for plan in plans}, plans)
    for fit, step in [(plans[1].fit, 50), (plans[1].fit, 10), ("another study's", 100)]:
        tracker.advance(fit, step)
    now[0] = 90
    tracker.finish(plans[0], "done")
    assert "(0:00:30 left)" in capsys.readouterr().err


def test_only_what_is_new_is_trained(run_study, steps):
    for changes, fits in [
        ({"cases": [8]}, 2),
        ({"cases": [8]}, 0),
        ({"cases": [0, 2, 8], "checkpoint": "best"}, 0),
        ({"cases": [1, 8]}, 1),
        ({"cases": [], "seeds": [42, 43]}, 1),
        ({"cases": [], "lr": 2e-3}, 1),
        ({"cases": [], "wording": {"cue": "Topic:"}}, 1),
        (
            {
                "cases": [],
                "data": tiny.frame().replace("onion", "leek", regex=True).replace(" the ", " a ", regex=True),
            },
            1,
        ),
    ]:
        steps.clear()
        run_study(**changes)
        assert steps.count(0) == fits, changes


def test_keys_follow_the_models_content_and_not_its_path(run_study, model, tmp_path, steps):
    copy = shutil.copytree(model("gpt2"), tmp_path / "copy")
    key = run_study(cases=[]).get().key
    assert run_study(cases=[], model=copy).get().key == key
    tiny.save_model("gpt2", copy, seed=1)
    assert run_study(cases=[], model=copy).get().key != key
    assert steps.count(0) == 2


def test_one_failed_run_does_not_stop_the_rest(run_study, expected, monkeypatch, tmp_path):
    step = Fit.step

    def fail_case_3(fit):
        if fit.spec.case == 3:
            raise RunError("The loss is not finite.")
        step(fit)

    with monkeypatch.context() as patch:
        patch.setattr(Fit, "step", fail_case_3)
        study = run_study()
    assert [run.spec.case for run in study.runs] == [None, 0, 8]
    assert [(failure["layout"], failure["cause"]) for failure in study.failures] == [
        ("case-3", "The loss is not finite.")
    ]
    assert_same(run_study(), expected)
    assert not lp.load_study(tmp_path).failures


@pytest.mark.parametrize("writes", [4, 9])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_ctrl_c_and_a_full_disk_leave_a_folder_that_resumes(run_study, expected, monkeypatch, fault, writes):
    write, calls = folder._write, iter(range(10**6))

    def failing(path, data):
        if next(calls) >= writes:
            write(path, data[: len(data) // 2])
            raise fault
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(type(fault)):
        patch.setattr(folder, "_write", failing)
        run_study()
    assert_same(run_study(), expected)


def test_a_folder_can_be_moved_and_holds_no_pickle(expected, tmp_path):
    moved = lp.load_study(shutil.copytree(expected.out, tmp_path / "moved"))
    assert_same(moved, expected)
    assert moved.get(case=8).predictions().equals(expected.get(case=8).predictions())
    assert {path.suffix for path in (moved.out / "runs").rglob("*.*")} == {".json", ".parquet", ".safetensors"}
    assert str(expected.out) not in (moved.runs[0].folder / "run.json").read_text()


def test_newer_damaged_and_foreign_folders_are_refused_untouched(expected, tmp_path, run_study):
    copy = shutil.copytree(expected.out, tmp_path / "copy")
    next(copy.glob("runs/*/run.json")).write_text("{")
    with pytest.raises(lp.InputError, match=r"run\.json is missing or damaged"):
        lp.load_study(copy)
    (copy / "labelprobe.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(lp.InputError, match=r"format 99.*Upgrade"):
        run_study(out=copy)
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(lp.InputError, match="did not write and would overwrite"):
        run_study()
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_get_needs_exactly_one_match(expected):
    assert expected.get(case=8).spec.layout.name == "case-8"
    assert expected.get(case=None).spec.is_baseline
    for query, message in [
        ({"case": 5}, "No run has"),
        ({"seed": 42}, '4 runs match.*"layout"'),
        ({"x": 1}, "no column"),
    ]:
        with pytest.raises(lp.InputError, match=message):
            expected.get(**query)
