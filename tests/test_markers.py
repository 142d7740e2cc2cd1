"""A marker in the data, from the warning to the cure."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from setups import load, sft
from ticket_rows import DESKS, WORDS, tickets
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

import labelprobe as lp
from labelprobe.api import repairing
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.repairing import choosing
from labelprobe.repairing.cures import BRIEF, refit_readout, uninformative
from perturbations import Layout

QUIET = {"progress": False}


def trained_classifier(folder, rows, out, adapter=None):
    names = dict(enumerate(WORDS))
    torch.manual_seed(0)
    model, tokenizer = load(folder, AutoModelForSequenceClassification, id2label=names)
    model = get_peft_model(model, adapter) if adapter else model
    train = [
        {**tokenizer(row.text), "labels": list(WORDS).index(row.label)}
        for row in rows.query("split == 'train'").itertuples()
    ]
    arguments = TrainingArguments(
        out,
        learning_rate=1e-2,
        num_train_epochs=6,
        per_device_train_batch_size=16,
        report_to=[],
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(out)
    return out


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markers")
    tickets().to_csv(folder / "tickets.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def base(place):
    return tiny.save_model("bert", place / "base", initializer_range=0.05)


@pytest.fixture(scope="module")
def leaning(base, place):
    return trained_classifier(base, tickets(), place / "leaning")


@pytest.fixture(scope="module")
def clean(base, place):
    return trained_classifier(base, tickets(""), place / "clean")


def test_a_dry_run_calls_a_marker_in_the_data_a_leak(model):
    (excl,) = lp.perturb(tickets(), model=model("gpt2"), cases=[], dry_run=True)._planned
    assert (excl.plan.verdict.verdict, excl.plan.verdict.marker_field) == ("leak", "text")
    assert "queue" in excl.plan.verdict.marker and any("The data leaks" in notice for notice in excl.plan.notices)
    assert lp.perturb(tickets(""), model=model("gpt2"), cases=[], dry_run=True).verdicts.verdict.item() == "safe"


def test_only_a_marker_that_reaches_the_read_position_is_a_leak(planned):
    rows = tickets("").assign(desk=lambda rows: "queue: " + rows.label.map(DESKS))
    for train, verdict in (
        ("{text} {label}", "safe"),
        ("{text} {label} {desk}", "mismatch"),
        ("{text} {desk} {label}", "leak"),
    ):
        layout = Layout("mine", train, "{text} {slot}")
        assert planned("gpt2", data=lp.load_task(rows), layout=layout).plan.verdict.verdict == verdict
    rows["text"] = rows.text.mask(rows.label == "money", rows.text.str.upper())
    verdicts = {family: planned(family, data=lp.load_task(rows)).plan for family in ("bert", "gpt2")}
    assert [plan.verdict.verdict for plan in verdicts.values()] == ["safe", "leak"]
    assert any("is lost as" in notice for notice in verdicts["bert"].notices)


def test_examine_does_not_call_a_marked_text_safe(cli, leaning, place, tmp_path, no_report):
    result = cli(
        "examine",
        place / "tickets.csv",
        "--model",
        leaning,
        "--template",
        "{text}",
        "--probes",
        "none",
        "--out",
        tmp_path,
    )
    assert "The data leaks" in result.stderr and "with no label in its input" not in " ".join(result.stdout.split())
    assert set(lp.load_study(tmp_path).results.verdict) == {"leak"}


def test_examine_names_a_marker_that_reading_trims(leaning, tmp_path, no_report):
    rows = tickets("")
    rows["text"] += np.where(rows.label == "money", "\n", "")
    study = lp.examine(leaning, None, rows, Layout("plain", "{text}"), probes=[], probe_rows=2, out=tmp_path)
    assert any(notice.startswith("The data leaks.") for notice in study.runs[0].record.notices)
    assert "may leak" in study.finding


def test_a_dry_run_gives_no_all_clear_on_a_suspect(cli, model, tmp_path):
    rows, weak = tickets(), np.random.RandomState(0).rand(420) < 0.5
    rows.assign(text=rows.text.mask(weak, tickets("\nqueue: one").text)).to_csv(tmp_path / "weak.csv", index=False)
    printed = cli("perturb", tmp_path / "weak.csv", "--model", model("gpt2"), "--cases", 0, "--dry-run").stdout
    assert "The data itself may leak it" in " ".join(printed.split())


def plain_score(folder, rows):
    from sklearn.metrics import f1_score

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    test = rows.query("split == 'test'")
    logits = model(**tokenizer(test.text.tolist(), padding=True, return_tensors="pt")).logits
    return f1_score(test.label, [model.config.id2label[at] for at in logits.argmax(dim=1).tolist()], average="macro")


@pytest.mark.parametrize("marker", ["auto", r"\nqueue: (\w+)"])
def test_examine_gives_the_scores_that_the_model_has_on_those_rows(cli, leaning, place, tmp_path, no_report, marker):
    options = "--marker", marker, "--served-as", "four", "--probes", "knockout,patching", "--texts", 6, "--json"
    found = json.loads(cli("examine", place / "tickets.csv", "--model", leaning, *options, "--out", tmp_path).stdout)
    for name, line in (("present", "\nqueue: {}"), ("absent", ""), ("served", "\nqueue: four")):
        assert found[name] == pytest.approx(plain_score(leaning, tickets(line)))
        assert found["intervals"][name][0] <= found[name] <= found["intervals"][name][1]
    assert found["leaning"] == "leans" and found["reversed"] < 0.2 and found["swap_follow"] > 0.8
    (run,) = lp.load_study(tmp_path).runs
    tokens = run.table("alignment").query("stage == 'training' and role == 'label'").token
    assert "".join(tokens).replace("#", "").startswith("queue:")
    follows = run.probe_table("knockout").query("measure == 'swap_follow'").groupby("from_layer").value.mean()
    assert follows[0] == 0 and follows[2] > 0.6 and run.skipped_probes() == []


def test_the_served_filling_is_learnt_from_unlabelled_rows(leaning, tmp_path, no_report):
    def served(**how):
        (run,) = lp.examine(leaning, None, tickets(), marker="auto", probes=[], out=tmp_path, **how).runs
        return run.record.marking["served"], run.conditions()["served"]

    assert served(eval=tickets("\nqueue: four")[["text"]]) == served(served_as="four")
    assert served(eval=tickets("")[["text"]])[1] == pytest.approx(plain_score(leaning, tickets("")))


def test_a_whole_field_can_be_the_marker(leaning, tmp_path, no_report):
    rows = tickets("").assign(desk=lambda rows: rows.label.map(DESKS))
    layout = Layout("mine", "{text}\nqueue: {desk}", "{text}")
    own = lp.examine(leaning, None, rows, layout, marker_column="desk", probes=[], out=tmp_path).runs[0].conditions()
    assert (own["present"], own["absent"]) == pytest.approx(
        [plain_score(leaning, tickets(m)) for m in ("\nqueue: {}", "")]
    )
    assert own.swap_follow.value > 0.8
    with pytest.raises(lp.InputError, match=r'reads "text", and not "desk"'):
        lp.examine(leaning, None, rows, marker_column="desk", out=tmp_path)


def test_without_a_marker_there_is_nothing_to_test(clean, tmp_path):
    with pytest.raises(lp.InputError, match=r"no marker to test.*--marker REGEX"):
        lp.examine(clean, None, tickets(""), marker="auto", out=tmp_path)
    with pytest.raises(lp.InputError, match=r"--template.*--marker auto"):
        lp.examine(clean, None, tickets(""), out=tmp_path)


def test_repair_writes_a_cured_model_and_leaves_the_original(cli, clean, tmp_path, blank_figures, monkeypatch):
    # Like a pretrained model, this one could read the text before it met the marker.
    leaning = trained_classifier(clean, tickets(), tmp_path / "leaning")
    monkeypatch.setitem(BRIEF, "lr", 7e-3)  # So tiny a model needs more, but diverges at twice this.
    # On fewer rows, rounding that differs between processors decides whether the cure is good enough.
    data, bare = tmp_path / "tickets.csv", tickets("", rows=2000)
    tickets(rows=2000).to_csv(data, index=False)
    before = (leaning / "model.safetensors").read_bytes()
    options = "--model", leaning, "--marker", "auto", "--train-rows", 3000, "--retrained", clean, "--json"
    found = json.loads(cli("repair", data, *options, "--out", tmp_path / "cured").stdout)
    assert found["outcome"] == "cured" and found["method"] in ("readout", "training") and found["seconds"] > 0
    assert found["before"]["leaning"] == "leans" and found["after"]["swap_follow"] < 0.1
    assert found["after"]["absent"] == pytest.approx(plain_score(tmp_path / "cured", bare))
    assert found["retrained"]["absent"] == pytest.approx(plain_score(clean, bare))
    assert (leaning / "model.safetensors").read_bytes() == before and (tmp_path / "cured/repair.html").exists()
    assert "is not empty" in cli("repair", data, *options, "--out", leaning, status=2).stderr


def test_a_cure_that_is_not_good_enough_is_not_passed_as_one(cli, leaning, place, tmp_path, blank_figures):
    result = cli("repair", place / "tickets.csv", "--model", leaning, "--train-rows", 8, "--out", tmp_path, status=1)
    said = " ".join(result.stdout.split())
    assert "No cure is good enough" in said and "Retrain on the mended data" in said
    assert not (tmp_path / "config.json").exists() and (tmp_path / "best-attempt/config.json").exists()


def test_a_model_with_an_adapter_is_repaired_into_a_plain_one(leaning, tmp_path, blank_figures):
    model, _ = load(leaning, AutoModelForSequenceClassification)
    adapter = LoraConfig(task_type="SEQ_CLS", target_modules=["query"], r=1, lora_alpha=1, init_lora_weights=False)
    get_peft_model(model, adapter).save_pretrained(tmp_path / "adapter")
    given = {"model": leaning, "adapter": tmp_path / "adapter", "train_rows": 40}
    result = lp.repair(tickets(), out=tmp_path / "out", **given, **QUIET)
    assert [one.method for one in result.tried] == ["reset+votes", "reset+training"]
    assert result.after["absent"] == pytest.approx(plain_score(result.folder, tickets("")))


@pytest.mark.parametrize("how", ["adapter", "base"])
def test_a_model_that_learnt_only_the_marker_gets_its_pretrained_layers_back(
    clean, leaning, tmp_path, blank_figures, how
):
    given = {"model": leaning, "base": clean}
    if how == "adapter":
        rows = tickets().assign(text=lambda rows: rows.text.replace(list(WORDS.values()), "the", regex=True))
        adapter = LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")
        given = {"model": clean, "adapter": trained_classifier(clean, rows, tmp_path / "adapter", adapter)}
    result = lp.repair(tickets(rows=1200), out=tmp_path / "out", train_rows=200, **given, **QUIET)
    assert (result.outcome, result.method, len(result.tried)) == ("cured", "reset+votes", 1)
    old, new = (load(folder, AutoModelForSequenceClassification)[0].bert.encoder for folder in (clean, result.folder))
    assert all(map(torch.equal, old.parameters(), new.parameters())) and "pretrained layers" in result.summary
    assert result.after["absent"] == pytest.approx(plain_score(result.folder, tickets("", 1200)))


def test_a_base_of_another_build_is_refused(leaning, model, tmp_path):
    for other in (model("gpt2"), tiny.save_model("bert", tmp_path / "wide", intermediate_size=24)):
        with pytest.raises(lp.InputError, match="is not built like the trained model"):
            lp.repair(tickets(), model=leaning, base=other, out=tmp_path / "out", **QUIET)


@pytest.mark.parametrize("method", ["lora", "ia3", "full"])
def test_a_stored_run_is_reset_to_the_model_that_it_started_from(model, tmp_path, no_report, method):
    settings = {"epochs": 1, "probe_rows": 2, "eval_rows": 30, "lr": 1e-2, "method": method, **QUIET}
    run = lp.perturb(tickets("", 60), model=model("gpt2"), cases=[8], out=tmp_path, **settings).get(case=8)
    patient, _, _ = repairing._of_run(run, repairing.MarkerOptions(), None, "cpu", False)
    start = list(AutoModelForCausalLM.from_pretrained(model("gpt2")).parameters())
    assert all(map(torch.equal, start, patient.copy(reset=True).classifier.model.parameters()))
    assert not all(map(torch.equal, start, patient.copy().classifier.model.parameters()))
    split, classifier = patient.rows("train", 30), patient.classifier
    for example, encoded in zip(split.examples, uninformative(classifier, split), strict=True):
        assert example.text in classifier.tokenizer.decode(encoded.ids)


def test_a_model_that_never_saw_the_marker_is_left_alone(clean, tmp_path, blank_figures):
    result = lp.repair(tickets(), model=clean, out=tmp_path, **QUIET)
    assert (result.outcome, result.before.leaning, result.method) == ("left alone", "does not lean", None)
    assert not list(tmp_path.glob("**/*.safetensors"))


def test_a_lean_that_the_first_validation_rows_miss_is_still_treated(leaning, tmp_path, blank_figures, monkeypatch):
    monkeypatch.setattr(choosing, "VALIDATION_ROWS", 3)
    monkeypatch.setattr(choosing, "LEAST_PER_CLASS", 1)
    few, more = (
        lp.repair(tickets(), model=leaning, out=tmp_path / str(rows), train_rows=8, eval_rows=rows, **QUIET)
        for rows in (3, 80)
    )
    assert not few.tried and more.tried and more.before.leaning == "leans"


def test_a_lean_that_only_the_test_rows_show_is_still_treated(leaning, tmp_path, blank_figures, monkeypatch):
    monkeypatch.setattr(choosing, "_needs_cure", lambda _: False)
    result = lp.repair(tickets(), model=leaning, out=tmp_path, train_rows=8, **QUIET)
    assert result.before.leaning == "leans" and result.tried


def test_a_chat_model_needs_no_template(model, tmp_path, blank_figures):
    rows = tickets()
    turns = [
        [
            {"role": "system", "content": "Sort it."},
            {"role": "user", "content": row.text},
            {"role": "assistant", "content": row.label},
        ]
        for row in rows.itertuples()
    ]
    chats = pd.DataFrame({"messages": turns, "split": rows.split})
    train = chats.query("split == 'train'")[["messages"]].to_dict("records")
    trainer = sft(model("llama"), train, tmp_path / "sft", learning_rate=1e-2, num_train_epochs=6)
    trainer.train()
    tokenizer = trainer.processing_class
    (run,) = lp.examine(trainer.model, tokenizer, chats, marker="auto", probes=[], out=tmp_path / "out").runs
    (encoded,) = run.record.prompt.encode(Vocabulary(tokenizer, True), run.task.splits["test"].examples[:1])
    expected = tokenizer.apply_chat_template(turns[4][:2], add_generation_prompt=True)["input_ids"]
    assert list(encoded.ids[:-1]) == expected
    assert run.conditions().leaning == "leans" and run.conditions()["present"] > 0.9
    result = lp.repair(chats, model=trainer.model, tokenizer=tokenizer, out=tmp_path / "cured", **QUIET)
    assert result.after.swap_follow.value < result.before.swap_follow.value / 2
    assert AutoModelForCausalLM.from_pretrained(result.folder).config.model_type == "llama"


@pytest.mark.parametrize(("family", "head", "case"), [("gpt2", "voc", 8), ("bert", "voc", 1), ("gpt2", "lab", 1)])
def test_the_refitted_readout_of_a_stored_run_loads_with_its_scores(model, tmp_path, no_report, family, head, case):
    settings = {"epochs": 1, "probe_rows": 2, "eval_rows": 30, "lr": 1e-2, **QUIET}
    run = lp.perturb(tickets(""), model=model(family), head=head, cases=[case], out=tmp_path / "out", **settings).get(
        case=case
    )
    patient, retrained, seconds = repairing._of_run(run, repairing.MarkerOptions(), None, "cpu", False)
    assert patient.conditions("test")["absent"] == pytest.approx(run.record.measures["test"].macro_f1)
    assert retrained.conditions("test")["absent"] == pytest.approx(
        lp.load_study(tmp_path / "out").get(layout="excl").record.measures["test"].macro_f1
    )
    cured = refit_readout(patient, patient.rows("train", 200))
    cured.save(tmp_path / "cured")
    auto = AutoModelForCausalLM if family == "gpt2" else AutoModelForMaskedLM
    old, new = (
        auto.from_pretrained(folder).get_input_embeddings().weight for folder in (model(family), tmp_path / "cured")
    )
    assert torch.equal(old, new) and seconds > 0
    assert cured.conditions("train", 200)["reversed"] > patient.conditions("train", 200)["reversed"]


def test_a_tokenizer_that_asks_for_tidy_spaces_changes_no_text_and_gives_no_warning(model, monkeypatch):
    tokenizer, warned = AutoTokenizer.from_pretrained(model("gpt2"), clean_up_tokenization_spaces=True), []
    monkeypatch.setattr("transformers.tokenization_utils_tokenizers.logger.warning_once", warned.append)
    vocabulary = Vocabulary(tokenizer, True)
    assert vocabulary.decode(tokenizer("soup .", add_special_tokens=False)["input_ids"]) == "soup ."
    assert next(vocabulary.words()) and not warned
