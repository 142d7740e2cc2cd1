import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import labelprobe as lp
from labelprobe.cli.options import STUDY


@pytest.fixture
def data(tmp_path):
    tiny.frame().to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def modules_after(*arguments):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import labelprobe.cli as c; c.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return set(done.stdout.split())


def test_help_loads_nothing_heavy():
    assert not modules_after("perturb", "--help") & {"torch", "transformers", "pandas", "numpy", "matplotlib"}


def test_an_ascii_terminal_gets_escapes_instead_of_a_crash(tmp_path):
    tiny.frame().replace("cooking", "café").to_csv(tmp_path / "data.csv")
    command = [sys.executable, "-m", "labelprobe", "data", tmp_path / "data.csv"]
    assert rb"caf\xe9" in subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})


def test_every_setting_has_an_option():
    assert set(lp.RunSpec.model_fields) - set(STUDY) == {"layout", "seed", "share"}


def test_perturb_prints_its_table_and_report_redraws_without_a_model(cli, data, model, tmp_path, blank_figures):
    out = tmp_path / "out"
    template = "{text} Answer: {label}"
    result = cli("perturb", data, "--model", model("gpt2"), "--cases", "7-8", "--template", template, "--out", out)
    results = pd.read_csv(out / "results.csv")
    assert " ".join(results.columns[:23]) == (
        "run fit model head instruction strategy layout case seed split macro_f1 micro_f1 accuracy verdict leak_bits "
        "route retained outcome label_attention swap_follow top_class_share train_seconds train_tokens"
    )
    assert results.query("split == 'test'").layout.tolist() == ["excl", "case-7", "case-8", "template"]
    assert "case-8" in result.stdout
    assert "[4/4]" in result.stderr
    page = (out / "report.html").read_bytes()
    (out / "report.html").unlink()
    assert not modules_after("report", out) & {"torch", "transformers"}
    assert (out / "report.html").read_bytes() == page


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_matrix_trains_the_eight_strategies(cli, data, model, tmp_path, no_report, family):
    rows = json.loads(
        cli("matrix", data, "--model", model(family), "--epochs", 1, "--json", "--out", tmp_path / "o").stdout
    )
    assert [row["strategy"] for row in rows if row["split"] == "test"] == [
        f"{head}-{paradigm}-{label}"
        for head in ("lab", "voc")
        for paradigm in ("dir", "inst")
        for label in ("excl", "incl")
    ]
    assert {row["checkpoint"] for row in rows} == {"best"}


def test_a_failed_run_exits_with_1_and_is_listed(cli, data, model, tmp_path):
    result = cli(
        "perturb", data, "--model", model("gpt2"), "--cases", 8, "--lr", "1e30", "--out", tmp_path / "o", status=1
    )
    assert result.stderr.count("failed: ") == 2
    assert "not finite" in (tmp_path / "o/report.html").read_text()
    assert pd.read_csv(tmp_path / "o/results.csv").empty


def test_dry_run(cli, data, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (excl, case_8) = json.loads(
        cli("perturb", data, "--model", model("gpt2"), "--cases", 8, "--dry-run", "--json").stdout
    )
    assert (excl["layout"], excl["verdict"], excl["route"]) == ("excl", "safe", None)
    assert case_8["roles"][-2:] == ["label", "trailer"]
    assert case_8["reads"] == [len(case_8["tokens"]) - 2]
    assert case_8["eval_tokens"][case_8["eval_reads"][0]] == ":"
    assert (
        "cue: The predicted category is »:« slot:" in cli("perturb", data, "--model", model("gpt2"), "--dry-run").stdout
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("head", ["voc", "answer"])
def test_a_dry_run_counts_the_tokens_that_training_takes(model, task, tmp_path, no_report, head):
    settings = {"model": model("gpt2"), "head": head, "cases": [0, 7], "epochs": 2}
    trained = lp.perturb(task, out=tmp_path, **settings).results.drop_duplicates("fit").train_tokens.sum()
    assert lp.perturb(task, dry_run=True, **settings).train_tokens == trained


@pytest.mark.parametrize(("head", "case"), [("voc", 8), ("answer", 1)])
def test_exported_rows_give_our_loss_in_transformers(cli, data, model, task, classifier, tmp_path, head, case):
    cli("perturb", data, "--model", model("gpt2"), "--head", head, "--cases", case, "--export", tmp_path / "x")
    row = json.loads(next(tmp_path.glob(f"x/*/*/case-{case}/train.jsonl")).read_text().splitlines()[0])
    split = task.splits["train"].take([0])
    assert "".join(segment["text"] for segment in row["segments"]) == row["text"]
    assert {"role": "text", "text": split.texts[0]} in row["segments"]
    theirs = AutoModelForCausalLM.from_pretrained(model("gpt2"))(
        torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])
    )
    built, gold = classifier("gpt2", case, head=head, fresh=True, loss="full-vocab"), torch.tensor(split.targets)
    torch.testing.assert_close(
        built.loss(built.encode(split.texts, split.targets), gold) / built.loss_units(gold), theirs.loss
    )


def test_data(cli, data):
    printed = json.loads(cli("data", data, "--class-names", "cooking=a,health=b,money=c", "--json").stdout)
    sizes = {"train": 6, "validation": 2, "test": 3}
    splits = {split: dict.fromkeys("abc", rows) for split, rows in sizes.items()}
    assert printed == {"classes": ["a", "b", "c"], "multi_label": False, "splits": splits, "notices": []}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("perturb missing.csv", "no file or folder missing.csv"),
        ("perturb --cases 9", "no Case 9"),
        ("perturb --cases 8-2", "rising ranges"),
        ("perturb --lr nan", "lr = nan"),
        ("perturb --epochs 0", "epochs = 0"),
        ("perturb --head vocab", 'no head "vocab"'),
        ("perturb --pooling mean", "--head lab"),
        ("perturb --template {label}{text}", "--eval-template"),
        ("perturb --wording missing.toml", "Cannot read the wording file"),
        ("matrix --strategies voc-excl", "no strategy"),
        ("report .", "holds no study"),
        ("predict . new.csv", "is not a run"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments.split(), status=2)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert not result.stdout
