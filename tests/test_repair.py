"""A repair is checked by what plain Transformers makes of the folder that it wrote."""

import json

import pandas as pd
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from setups import load, sft
from sklearn.metrics import f1_score
from ticket_rows import WORDS, plain_score, tickets, trained_classifier
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)

import labelprobe as lp
from labelprobe.examining import checkpoints
from perturbations import Layout

QUIET = {"progress": False}
ROWS, BARE = tickets(rows=900), tickets("", 900)
pytest_plugins = ["ticket_models"]
pytestmark = pytest.mark.usefixtures("blank_figures")


def often_right(rows=ROWS, bare=BARE):
    """Every fourth row lacks the marker, so a model learns the task beside it."""
    return rows.assign(text=rows.text.where(rows.index % 4 > 0, bare.text))


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repair")
    ROWS.to_csv(folder / "tickets.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def leaning(clean, place):
    return trained_classifier(clean, often_right(tickets(), tickets("")), place / "leaning")


@pytest.fixture(scope="module")
def copier(base, place):
    """It never saw a word that tells the class."""
    rows = tickets().assign(text=lambda rows: rows.text.replace(list(WORDS.values()), "the", regex=True))
    return trained_classifier(base, rows, place / "copier")


def test_a_model_is_cured_against_a_retraining_and_the_original_stays(cli, leaning, clean, place, tmp_path):
    before = (leaning / "model.safetensors").read_bytes()
    arguments = "repair", place / "tickets.csv", "--model", leaning, "--retrained", clean, "--json"
    found = json.loads(cli(*arguments, "--out", tmp_path / "cured").stdout)
    assert (found["outcome"], found["before"]["leaning"]) == ("cured", "leans") and found["after"]["swap_follow"] < 0.1
    assert found["after"]["absent"] == pytest.approx(plain_score(tmp_path / "cured", BARE))
    assert found["after"]["present"] == pytest.approx(plain_score(tmp_path / "cured", ROWS))
    assert found["retrained"]["absent"] == pytest.approx(plain_score(clean, BARE))
    stored = json.loads((tmp_path / "cured/repair.json").read_text())
    assert (stored["classes"], stored["template"]["train"]) == (list(WORDS), "{text}")
    assert stored["notices"] == found["notices"]
    assert (leaning / "model.safetensors").read_bytes() == before and (tmp_path / "cured/repair.html").exists()
    assert "is not empty" in cli(*arguments, "--out", leaning, status=2).stderr


def test_without_a_retraining_it_is_marker_free_in_its_own_dtype_and_class_order(leaning, tmp_path, monkeypatch):
    monkeypatch.setattr("labelprobe.models.foreign.SMALL_BYTES", 0)
    model, tokenizer = load(leaning, AutoModelForSequenceClassification, dtype=torch.bfloat16)
    for weights in model.classifier.parameters():
        weights.data = weights.data[[1, 2, 0]]
    model.config.id2label = {output: f"LABEL_{output}" for output in range(3)}
    before = {name: weights.clone() for name, weights in model.state_dict().items()}
    result = lp.repair(ROWS, model=model, tokenizer=tokenizer, out=tmp_path, **QUIET)
    assert all(torch.equal(weights, before[name]) for name, weights in model.state_dict().items())
    assert result.outcome == "marker-free" and "may score more" in result.summary
    assert result.classes == ("health", "money", "cooking")
    saved, test = AutoModelForSequenceClassification.from_pretrained(tmp_path), BARE.query("split == 'test'")
    outputs = saved(**tokenizer(test.text.tolist(), padding=True, return_tensors="pt")).logits.argmax(dim=1)
    score = f1_score(test.label, [result.classes[at] for at in outputs], average="macro")
    assert score == pytest.approx(result.after["absent"], abs=0.02) and score > 0.7
    assert {own.dtype for own in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    assert saved.config.id2label == model.config.id2label


def test_a_model_that_never_learnt_the_task_is_only_retrained_when_asked(cli, copier, clean, place, tmp_path):
    arguments = "repair", place / "tickets.csv", "--model", copier, "--out", tmp_path
    said = " ".join(cli(*arguments, "--base", clean, status=1).stdout.split())
    assert "never learnt the task" in said and "--retrain" in said
    assert {path.name for path in tmp_path.iterdir()} == {"repair.json", "repair.html"}
    assert "Name it with --base" in cli(*arguments, "--retrain", status=2).stderr
    found = json.loads(cli(*arguments, "--retrain", "--base", clean, "--json").stdout)
    assert (found["outcome"], found["method"]) == ("cured", "retraining")
    assert found["after"]["absent"] == pytest.approx(plain_score(tmp_path, BARE)) and found["after"]["absent"] > 0.8


def test_a_retraining_does_not_replace_a_cure_that_is_as_good(leaning, clean, tmp_path):
    result = lp.repair(ROWS, model=leaning, base=clean, retrain=True, out=tmp_path, **QUIET)
    assert result.outcome == "cured" and result.method != "retraining" and result.retraining_seconds > 0
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_a_base_of_another_build_is_refused(leaning, model, tmp_path):
    with pytest.raises(lp.InputError, match="is not built like the trained model"):
        lp.repair(ROWS, model=leaning, base=model("gpt2"), retrain=True, out=tmp_path, **QUIET)


def test_a_sound_model_is_left_alone_and_one_at_chance_is_not(clean, base, tmp_path):
    result = lp.repair(ROWS, model=clean, out=tmp_path, **QUIET)
    assert (result.outcome, result.method) == ("left alone", None) and not list(tmp_path.glob("**/*.safetensors"))
    model, tokenizer = load(base, AutoModelForSequenceClassification, id2label=dict(enumerate(WORDS)))
    assert lp.repair(ROWS, model=model, tokenizer=tokenizer, out=tmp_path, **QUIET).outcome == "not cured"


def test_it_is_judged_only_on_rows_that_the_model_has_not_seen(leaning, tmp_path):
    seen, unseen = (ROWS.query(f"split == '{name}'").drop(columns="split") for name in ("train", "test"))
    for data in (seen, lp.load_task(seen)):
        with pytest.raises(lp.InputError, match=r"has not seen to be judged by.*also_eval="):
            lp.repair(data, model=leaning, out=tmp_path, **QUIET)
    given = {"unseen": pd.concat([unseen, seen[:50]])}
    result = lp.repair(seen, model=leaning, also_eval=given, train_rows=30, out=tmp_path, **QUIET)
    assert (result.split, result.after.rows) == ("unseen", len(unseen))
    assert any("50 unseen rows are training rows too" in notice for notice in result.notices)


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_save_leaves_nothing_in_the_way(leaning, tmp_path, monkeypatch, exists):
    def interrupted(self, trained, folder):
        (folder / "config.json").write_text("{")
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Foreign, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lp.repair(ROWS, model=leaning, train_rows=30, out=tmp_path if exists else tmp_path / "out", **QUIET)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["lora", "pissa", "olora", "named", "add_adapter"])
def test_an_adapter_stays_an_adapter(leaning, tmp_path, kind):
    config, adapter = LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", lora_alpha=32), tmp_path / "adapter"
    config.init_lora_weights = kind if kind in ("pissa", "olora") else True
    torch.manual_seed(0)
    model, tokenizer = load(leaning, AutoModelForSequenceClassification)
    get_peft_model(model, config).save_pretrained(adapter)
    model, tokenizer = load(leaning, AutoModelForSequenceClassification)
    given = {"model": model, "tokenizer": tokenizer}
    if kind == "add_adapter":
        model.load_adapter(str(adapter))
    elif kind == "named":
        given["model"] = PeftModel.from_pretrained(model, adapter, adapter_name="mine")
    else:
        given = {"model": adapter}
    result = lp.repair(ROWS, **given, out=tmp_path / "out", **QUIET)
    assert result.outcome == "marker-free" and not (result.folder / "config.json").exists()
    loaded = PeftModel.from_pretrained(load(leaning, AutoModelForSequenceClassification)[0], result.folder)
    assert result.after["absent"] == pytest.approx(plain_score(result.folder, BARE, loaded))


def test_a_qlora_adapter_trains_on_in_four_bits_and_the_loaded_one_stays(leaning, tmp_path):
    def quantized():
        config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["classifier"])
        return load(leaning, AutoModelForSequenceClassification, quantization_config=config, device_map="cpu")

    base, tokenizer = quantized()
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"], lora_alpha=32))
    before = {name: weights.clone() for name, weights in model.state_dict().items()}
    result = lp.repair(ROWS, model=model, tokenizer=tokenizer, out=tmp_path, **QUIET)
    assert all(torch.equal(weights, before[name]) for name, weights in model.state_dict().items())
    loaded = PeftModel.from_pretrained(quantized()[0], result.folder)
    assert result.outcome == "marker-free"
    assert result.after["absent"] == pytest.approx(plain_score(result.folder, BARE, loaded))


def test_a_retraining_starts_from_the_pretrained_layers_whatever_the_adapter_did_to_them(clean, tmp_path):
    model, tokenizer = load(clean, AutoModelForSequenceClassification)
    pretrained = model.bert.encoder.layer[0].attention.self.query.weight.clone()
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights="pissa"))
    model.classifier.modules_to_save["default"].weight.data.zero_()
    assert not torch.allclose(model.bert.encoder.layer[0].attention.self.query.weight, pretrained)
    result = lp.repair(ROWS, model=model, tokenizer=tokenizer, retrain=True, out=tmp_path, **QUIET)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (result.method, saved["init_lora_weights"]) == ("retraining", True) and result.after["absent"] > 0.8


def test_a_decoder_classifier_keeps_its_padding_token(tmp_path):
    base = tiny.save_model("llama", tmp_path / "base", initializer_range=0.05)
    folder = trained_classifier(base, often_right(), tmp_path / "leaning")
    AutoConfig.from_pretrained(folder, pad_token_id=None).save_pretrained(folder)
    result = lp.repair(ROWS, model=folder, out=tmp_path / "out", **QUIET)
    assert result.outcome == "marker-free" and AutoConfig.from_pretrained(result.folder).pad_token_id is None


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_masked_language_model_keeps_its_output_bias(tmp_path, family):
    base = tiny.save_model(family, tmp_path / "base", initializer_range=0.05)
    model, _ = load(base, AutoModelForMaskedLM)
    torch.nn.init.normal_(model.get_output_embeddings().bias, std=0.1)
    model.save_pretrained(base)
    given = {"layout": Layout("cloze", "{text} is {slot}"), "marker": "auto", "retrain": True, "base": base}
    result = lp.repair(tickets(), model=base, **given, train_rows=40, out=tmp_path / "out", **QUIET)
    saved, report = AutoModelForMaskedLM.from_pretrained(result.folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert torch.equal(saved.get_output_embeddings().bias, model.get_output_embeddings().bias)


def test_a_chat_model_still_writes_its_labels_and_keeps_a_second_skill(tmp_path):
    def chat(question, reply):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]

    def replies(model, chats):
        inputs = tokenizer.apply_chat_template(
            [own[:1] for own in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        written = model.generate(**inputs, max_new_tokens=8, eos_token_id=tokenizer.convert_tokens_to_ids("<end>"))
        return tokenizer.batch_decode(written[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    def as_chats(rows):
        return pd.DataFrame({"messages": list(map(chat, rows.text, rows.label)), "split": rows.split})

    skill = [chat(f"After {number}?", f"{number + 1}") for number in range(8)]
    taught = [*as_chats(often_right()).query("split == 'train'").messages, *skill * 15]
    train = [{"prompt": own[:1], "completion": own[1:]} for own in taught]
    base = tiny.save_model("llama", tmp_path / "base", initializer_range=0.05)
    trainer = sft(base, train, tmp_path / "sft", learning_rate=5e-3, num_train_epochs=5)
    trainer.train()
    tokenizer, answers = AutoTokenizer.from_pretrained(base), [own[1]["content"] for own in skill]
    assert replies(trainer.model.eval(), skill) == answers
    result = lp.repair(as_chats(ROWS), model=trainer.model, tokenizer=tokenizer, out=tmp_path / "out", **QUIET)
    assert (result.outcome, result.scored_by, result.answers) == ("marker-free", "generation", tuple(WORDS)), result
    saved, test = AutoModelForCausalLM.from_pretrained(result.folder), BARE.query("split == 'test'")
    score = f1_score(test.label, replies(saved, as_chats(test).messages), labels=list(WORDS), average="macro")
    assert score == pytest.approx(result.after["absent"]) and replies(saved, skill) == answers


@pytest.mark.parametrize(
    ("family", "head", "method", "case"),
    [("gpt2", "voc", "lora", 8), ("bert", "lab", "full", 1), ("gpt2", "answer", "ia3", 1)],
)
def test_a_stored_run_is_retrained_by_its_own_method(model, tmp_path, no_report, family, head, method, case):
    settings = {"epochs": 1, "probe_rows": 2, "eval_rows": 30, "lr": 1e-2, "head": head, "method": method, **QUIET}
    study = lp.perturb(tickets("", 100), model=model(family), cases=[case], out=tmp_path / "study", **settings)
    run = study.get(case=case)
    result = lp.repair(run, retrain=True, out=tmp_path / "out", **QUIET)
    assert result.before["absent"] == pytest.approx(run.record.measures["test"].macro_f1, abs=1e-6)
    assert result.retrained["absent"] >= study.get(layout="excl").record.measures["test"].macro_f1 - 1e-6
    assert {path.name for path in run.weights.iterdir()} <= {path.name for path in result.folder.iterdir()}
