"""Every command with `--device auto` on an accelerator. test_devices.py runs this file in a process of its own."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import second_device
import tiny
import torch
from accelerate import dispatch_model
from setups import completions, load, supervised
from test_forward import close, gradients, training_batch
from test_generation import REPLY, questions, reasoned  # noqa: F401
from ticket_rows import tickets
from transformers import AutoModelForSequenceClassification

import labelprobe as lp
from labelprobe.experiments.probe import probe_runs
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier
from labelprobe.models.devices import choose_device, has_fused_optimizer, loading_options
from labelprobe.models.generation import generate
from labelprobe.models.rounding import computing_in_float32
from labelprobe.models.training import Fit
from labelprobe.probing import PROBES
from labelprobe.probing.probe import ProbeOptions

SHORT = {"epochs": 1, "batch_size": 9, "probe_rows": 2, "progress": False}
MARKER = r"\nqueue: (\w+)"
pytestmark = pytest.mark.usefixtures("no_report", "blank_figures")


def test_auto_takes_the_accelerator_which_refuses_what_a_gpu_does():
    device = choose_device("auto")
    ones = torch.ones(2, device=device)
    assert device.type == "sim" and not has_fused_optimizer(device)
    for other in ("cpu", "sim:1"):
        with pytest.raises(RuntimeError, match="same device"):
            ones + torch.ones(2, device=other)
    with pytest.raises(lp.InputError, match="no device sim:2: PyTorch sees 2"):
        choose_device("sim:2")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"method": "full"}),
        ("bert", {"head": "lab", "method": "dora"}),
        ("llama", {"head": "answer", "method": "prefix", "score": "generate"}),
        ("t5", {"method": "prompt", "score": "generate"}),
        ("bart", {"method": "head", "label_in": "target"}),
    ],
)
def test_a_run_is_saved_and_predicts_the_same_on_the_cpu(model, task, tmp_path, family, settings):
    study = lp.perturb(task, model=model(family), cases=[1], out=tmp_path, **SHORT, **settings)
    assert not study.failures
    run, texts = study.get(case=1), task.splits["test"].texts[:3]
    there, here = (lp.predict(run, texts, device=device).select_dtypes("number") for device in ("auto", "cpu"))
    assert run.record.fitting.device == "sim"
    np.testing.assert_allclose(there, here, atol=1e-3)


def test_a_reply_is_trained_and_probed(model, reasoned, tmp_path):  # noqa: F811
    study = lp.perturb(reasoned, model=model("llama"), layouts=[REPLY], out=tmp_path, **SHORT)
    assert not study.failures and all(run.record.fitting.device == "sim" for run in study.runs)
    probed = lp.probe(tmp_path, probes=["commitment"], texts=2, progress=False)
    assert any(run.probe_table("commitment") is not None for run in probed.runs)


def test_every_probe(cli, model, task, tmp_path):
    lp.perturb(task, model=model("gpt2"), cases=[1], out=tmp_path, **SHORT)
    cli("probe", tmp_path, "--texts", 2, "--onset-steps", 1)
    run = lp.load_study(tmp_path).get(case=1)
    assert run.skipped_probes() == [] and run.probe_table("patching") is not None


def test_matrix_and_a_study_file(cli, model, tmp_path):
    tiny.frame().to_csv(data := tmp_path / "rows.csv", index=False)
    study = tmp_path / "study.toml"
    settings = "cases = [8]\n[settings]\nepochs = 1\nprobe_rows = 1"
    study.write_text(f'data = [{{ source = "{data}" }}]\nmodels = ["{model("gpt2")}"]\n{settings}')
    cli("run", study, "--out", tmp_path / "run")
    short = "--seeds", 1, "--strategies", "lab-dir-excl,lab-dir-incl", "--epochs", 1, "--probe-rows", 1
    cli("matrix", data, "--model", model("bert"), *short, "--out", tmp_path / "m")
    for out in ("run", "m"):
        found = lp.load_study(tmp_path / out)
        assert not found.failures and {run.record.fitting.device for run in found.runs} == {"sim"}


def test_audit(cli, model, tmp_path):
    rows = supervised(load(model("gpt2"))[1], completions("It is {label}. {text} Answer:"))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "leak" in cli("audit", tmp_path / "rows.jsonl", "--model", model("gpt2"), status=1).output


def test_prove(model):
    assert lp.prove(tickets(rows=120), model=model("bert"), marker=MARKER, tokens=200, progress=False).as_is.rows


def test_examine_and_repair(model, tmp_path):
    names = dict(enumerate(sorted(set(tickets().label))))
    for part in load(model("bert"), AutoModelForSequenceClassification, id2label=names):
        part.save_pretrained(tmp_path / "tuned")
    tuned, rows, options = tmp_path / "tuned", tickets(rows=120), {"marker": MARKER, "progress": False}
    assert not lp.examine(tuned, None, rows, **options, probe_rows=2, texts=2, out=tmp_path / "examined").failures
    assert lp.repair(rows, model=tuned, **options, out=tmp_path / "cured").outcome


def test_a_model_is_spread_only_if_it_is_too_large_for_one_device(planned, monkeypatch):
    pretrained, device = planned("llama").pretrained, choose_device("auto")
    assert loading_options(pretrained, device, torch.float32)["device_map"] == {"": device}
    monkeypatch.setattr(second_device.backend, "free_bytes", 2**18)
    spread = {"device_map": "balanced", "max_memory": {0: 2**18, 1: 2**18}, "dtype": torch.float32}
    assert loading_options(pretrained, device, torch.float32) == spread
    assert "max_memory" not in loading_options(pretrained, choose_device("sim:1"), torch.float32)


def test_a_model_too_large_for_one_device_trains_on_two_and_for_both_is_refused(task, tmp_path, monkeypatch):
    folder, options = tiny.save_model("llama", tmp_path / "deep", num_hidden_layers=8), {"cases": [1], **SHORT}
    weights = (tmp_path / "deep/model.safetensors").stat().st_size
    monkeypatch.setattr(second_device.backend, "free_bytes", weights // 3)
    with pytest.raises(lp.InputError, match="does not fit in the memory of all the devices"):
        lp.perturb(task, model=folder, out=tmp_path / "refused", **options)
    monkeypatch.setattr(second_device.backend, "free_bytes", weights)
    run = lp.perturb(task, model=folder, out=tmp_path / "out", **options).get(case=1)
    assert {parameter.device.index for parameter in lp.load_classifier(run).model.parameters()} == {0, 1}
    there, here = (lp.predict(run, ["Fry it"], device=device).select_dtypes("number") for device in ("auto", "cpu"))
    np.testing.assert_allclose(there, here, atol=1e-3)


@pytest.mark.parametrize("settings", [{"head": "lab"}, {"head": "answer"}, {"method": "prefix"}])
def test_a_spread_model_computes_what_it_does_on_one_device(classifier, task, settings):
    whole = classifier("llama", 1, fresh=True, instruction="list", **settings)
    second = ("model.layers.1", "model.norm", "lm_head")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), "sim:0")
    pretrained = whole.backbone.pretrained
    model = dispatch_model(load(pretrained.location)[0], places | dict.fromkeys(second, "sim:1"))
    spread = Classifier(
        Backbone(pretrained, choose_device("auto"), torch.float32, model), whole.spec, whole.prompt, 150
    )
    assert spread.fast and {p.device.index for p in model.parameters()} == {0, 1}
    spread.set_weights(whole.copy_weights())
    batch, gold = training_batch(whole, task)

    def results(built):
        with built.packed():
            found = [gradient.cpu() for gradient in gradients(built, built.loss(batch, gold))]
        return found, built.attention(batch)

    close(results(spread), results(whole))
    if whole.readout.fills_slot:
        assert generate(spread, questions(whole, task), 3, ()) == generate(whole, questions(whole, task), 3, ())
    assert Fit(spread, task).run().tally.step


def test_a_spread_bfloat16_model_computes_in_float32_and_is_examined(model, tmp_path):
    own, tokenizer = load(model("llama"), dtype=torch.bfloat16)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), "sim:0")
    spread = dispatch_model(own, places | dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), "sim:1"))
    ids = torch.arange(5, 25)[None]
    with torch.no_grad(), computing_in_float32(spread):
        found = spread(ids.to("sim:0")).logits.cpu()
    close(found, load(model("llama"), dtype=torch.bfloat16)[0].float()(ids).logits.detach())
    options = {"marker": MARKER, "probes": [], "probe_rows": 2, "texts": 2, "eval_rows": 6, "progress": False}
    (run,) = lp.examine(spread, tokenizer, tickets(rows=60), out=tmp_path, **options).runs
    assert run.spec.dtype == "bfloat16" and run.record.measures["test"].rows == 6


@pytest.fixture
def spread_model(tmp_path, monkeypatch):
    """The folder of a model that takes two devices."""
    folder = tiny.save_model("llama", tmp_path / "deep", num_hidden_layers=4, hidden_size=64, intermediate_size=256)
    monkeypatch.setattr(second_device.backend, "free_bytes", (tmp_path / "deep/model.safetensors").stat().st_size)
    return folder


def test_a_spread_run_gets_the_probes_of_the_cpu(spread_model, task, tmp_path):
    lp.perturb(task, model=spread_model, cases=[1], together=2, out=tmp_path / "there", **SHORT)
    shutil.copytree(tmp_path / "there", tmp_path / "here")
    names, runs = [name for name in PROBES if name not in ("commitment", "onset")], []
    for out, device in (("there", "auto"), ("here", "cpu")):
        runs.append(run := lp.load_study(tmp_path / out).get(case=1))
        probe_runs([run], names, ProbeOptions(texts=2, device=device), progress=False)
    assert {parameter.device.index for parameter in lp.load_classifier(runs[0]).model.parameters()} == {0, 1}
    assert runs[0].skipped_probes() == []
    for name in names:
        np.testing.assert_allclose(*(run.probe_table(name).value for run in runs), atol=1e-2, err_msg=name)


def test_a_spread_model_is_audited_and_repaired(cli, spread_model, tmp_path):
    rows = supervised(load(spread_model)[1], completions("It is {label}. {text} Answer:"))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "leak" in cli("audit", tmp_path / "rows.jsonl", "--model", spread_model, status=1).output
    options = {"marker": MARKER, "retrain": True, "base": spread_model, "train_rows": 16, "progress": False}
    with mock.patch("labelprobe.examining.cure.MOST_EPOCHS", 1):
        assert lp.repair(tickets(rows=60), model=spread_model, out=tmp_path / "cured", **options).method
