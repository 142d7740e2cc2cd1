import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from setups import PAIRS, completions, load, sft
from tiny import EVERYDAY
from transformers import AutoModelForSequenceClassification

import labelprobe as lp
from perturbations import CASES, Layout

PREPENDED = Layout("prepended", "It is {label}. {text} Answer: {label}", "{text} Answer: {slot}")
FEW = {"eval_rows": 20, "probe_rows": 10, "progress": False}


def test_examine_gives_a_stored_run_its_own_scores(model, task, tmp_path, no_report):
    trained = lp.perturb(task, model=model("gpt2"), cases=[1], out=tmp_path / "a", progress=False).get(case=1)
    given = {"adapter": trained.weights, "head": "voc", "wording": {"codes": ["0", "1", "2"]}}
    (examined,) = lp.examine(model("gpt2"), None, task, CASES[1], **given, probes=[], out=tmp_path / "b").runs
    scores = [np.stack(run.table("predictions").scores) for run in (trained, examined)]
    np.testing.assert_allclose(*scores, atol=1e-4)
    ours, theirs = (run.record.measures["test"] for run in (trained, examined))
    assert (theirs.swap_follow, theirs.top_head) == (ours.swap_follow, ours.top_head)
    assert theirs.label_attention_pretrained == pytest.approx(ours.label_attention_pretrained)
    with pytest.raises(lp.InputError, match="trained elsewhere"):
        lp.predict(examined, ["A text."])


def test_examine_explains_a_model_that_sft_taught_to_copy(model, tmp_path, blank_figures):
    rows = completions("It is {label}. {text} Answer:", pairs=PAIRS * 2)
    trainer = sft(model("llama"), rows, tmp_path / "sft", learning_rate=1e-2, num_train_epochs=10)
    trainer.train()
    before = {name: p.clone() for name, p in trainer.model.named_parameters()}
    trainer.model.train()
    study = lp.examine(trainer.model, trainer.processing_class, None, PREPENDED, texts=4, out=tmp_path / "out", **FEW)
    assert "learnt to copy the label" in study.finding
    assert study.runs[0].record.codes == study.runs[0].classes
    assert "Blocking attention to the label" in (tmp_path / "out/report.html").read_text()
    assert trainer.model.training
    assert all(torch.equal(p, before[name]) and p.requires_grad for name, p in trainer.model.named_parameters())


def test_labels_written_as_letters_are_recognised(model, tmp_path, no_report):
    letters = {"cooking": "A", "health": "B"}
    rows = completions(pairs=[(text, letters[label]) for text, label in PAIRS if label in letters])
    trainer = sft(model("gpt2"), rows, tmp_path / "sft", learning_rate=1e-2, num_train_epochs=10)
    trainer.train()
    data, layout = EVERYDAY[EVERYDAY.label.isin(letters)], Layout("lettered", "{text} Answer: {label}")
    (run,) = lp.examine(trainer.model, trainer.processing_class, data, layout, probes=[], out=tmp_path, **FEW).runs
    assert list(run.record.codes) == ["A", "B"]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_sequence_classifier_keeps_its_head_and_its_class_order(cli, model, task, tmp_path, family, no_report):
    names = dict(enumerate(reversed(task.classes)))
    classifier, tokenizer = load(model(family), AutoModelForSequenceClassification, id2label=names)
    study = lp.examine(classifier, tokenizer, task, Layout("plain", "{text}"), texts=2, out=tmp_path, progress=False)
    found = study.runs[0].predictions()
    with torch.no_grad():
        own = [classifier(**tokenizer(text, return_tensors="pt")).logits.argmax().item() for text in found.text]
    assert found.prediction.tolist() == [names[index] for index in own]
    assert study.runs[0].probe_table("logit_lens") is not None
    shown = Layout("shown", "{label} {text}", "{text}")
    options = {"probes": ["patching"], "texts": 2, "probe_rows": 2, "progress": False}
    effects = lp.examine(classifier, tokenizer, task, shown, out=tmp_path, **options).runs[0].probe_table("patching")
    whole, restored = (effects[effects.part == part].value.tolist() for part in ("label", "everything"))
    assert restored == pytest.approx(whole, abs=1e-4) and any(whole)
    classifier.config.id2label = dict(enumerate("abc"))
    with pytest.raises(lp.InputError, match="Make them agree"):
        lp.examine(classifier, tokenizer, task, Layout("plain", "{text}"), out=tmp_path)


def test_the_command_warns_of_labels_that_the_model_never_gives(cli, model, tmp_path):
    arguments = "--template", "{text} Answer: {label}", "--eval-rows", 10, "--probes", "none", "--out", tmp_path
    result = cli("examine", "--model", model("gpt2"), *arguments, "--json")
    assert "of its probability to these labels" in result.stderr
    assert {row["verdict"] for row in json.loads(result.stdout)} == {"safe"}
    assert "the model cannot see the right one" in " ".join(cli("report", tmp_path).stdout.split())


def test_an_adapter_of_the_bare_trunk_is_refused(cli, model, tmp_path):
    trunk = load(model("llama"))[0].model
    get_peft_model(trunk, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    result = cli("examine", "--model", model("llama"), "--adapter", tmp_path, "--template", "{text} {label}", status=2)
    assert "bare trunk" in result.stderr


@pytest.mark.parametrize("form", ["undivided", "marked test", "loaded"])
def test_a_held_out_file_is_scored_whole(model, tmp_path, no_report, form):
    rows = EVERYDAY.query("split == 'test'")
    data = {"marked test": rows, "undivided": rows.drop(columns="split")}.get(form)
    data = lp.load_task(rows.drop(columns="split")) if data is None else data
    (run,) = lp.examine(model("gpt2"), None, data, CASES[0], probes=["linear_probe"], out=tmp_path, probe_rows=4).runs
    assert {name: measures.rows for name, measures in run.record.measures.items()} == {"test": len(rows)}
    assert run.predictions().text.tolist() == rows.text.tolist()
    assert any("trained on" in notice for notice in run.record.notices)
    assert run.probe_table("linear_probe").row.nunique() == len(rows) // 2


def test_a_column_that_the_template_names_is_not_called_unused(model, tmp_path, no_report, caplog):
    data = EVERYDAY.assign(source="web", spare="x").sample(20, random_state=0)
    layout = Layout("sourced", "{source}: {text} Answer: {label}")
    lp.examine(model("gpt2"), None, data, layout, probes=[], out=tmp_path, **FEW)
    (unused,) = [line for line in caplog.messages if "spare" in line]
    assert "source" not in unused
