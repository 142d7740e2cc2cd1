"""A marker in the data, from the warning to the model that leans on it."""

import json

import numpy as np
import pandas as pd
import pytest
from setups import load, sft
from ticket_rows import DESKS, plain_score, tickets
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import labelprobe as lp
from labelprobe.encoding.architectures import Decoder
from labelprobe.encoding.vocabulary import Vocabulary
from perturbations import Layout

pytest_plugins = ["ticket_models"]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markers")
    tickets().to_csv(folder / "tickets.csv", index=False)
    return folder


def test_a_dry_run_calls_a_marker_in_the_data_a_leak(model):
    (excl,) = lp.perturb(tickets(), model=model("gpt2"), cases=[], dry_run=True)._planned
    assert (excl.plan.verdict.verdict, excl.plan.verdict.marker_field) == ("leak", "text")
    assert "queue" in excl.plan.verdict.marker and any("The data leaks" in notice for notice in excl.plan.notices)
    assert lp.perturb(tickets(""), model=model("gpt2"), cases=[], dry_run=True).verdicts.verdict.item() == "safe"


def test_only_a_marker_that_reaches_the_read_position_is_a_leak(planned):
    rows = tickets("").assign(desk=lambda rows: "queue: " + rows.label.map(DESKS))
    for train, verdict in (
        ("{text} {label}", "safe"),
        ("{text} {label} {desk}", "safe"),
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


def test_examine_gives_the_model_its_rows_untrimmed(model, tmp_path, no_report):
    rows = tickets("")
    rows["text"] += np.where(rows.label == "money", "\n", "")
    classifier, tokenizer = load(model("gpt2"), AutoModelForSequenceClassification, id2label=dict(enumerate(DESKS)))
    (run,) = lp.examine(
        classifier, tokenizer, rows, Layout("plain", "{text}"), probes=[], probe_rows=2, out=tmp_path
    ).runs
    assert run.record.verdict.verdict == "leak"
    assert run.predictions().text.tolist() == rows.query("split == 'test'").text.tolist()


def test_a_dry_run_gives_no_all_clear_on_a_suspect(cli, model, tmp_path):
    rows, weak = tickets(), np.random.RandomState(0).rand(420) < 0.5
    rows.assign(text=rows.text.mask(weak, tickets("\nqueue: one").text)).to_csv(tmp_path / "weak.csv", index=False)
    printed = cli("perturb", tmp_path / "weak.csv", "--model", model("gpt2"), "--cases", 0, "--dry-run").stdout
    assert 'The label may leak through the field "text"' in " ".join(printed.split())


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
    with pytest.raises(lp.InputError, match=r"no marker to test.*marker="):
        lp.examine(clean, None, tickets(""), marker="auto", out=tmp_path)
    with pytest.raises(lp.InputError, match=r"template.*marker='auto'"):
        lp.examine(clean, None, tickets(""), out=tmp_path)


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
    (encoded,) = run.record.prompt.encode(Vocabulary(tokenizer, Decoder()), run.task.splits["test"].examples[:1])
    expected = tokenizer.apply_chat_template(turns[4][:2], add_generation_prompt=True)["input_ids"]
    assert list(encoded.ids[:-1]) == expected
    assert run.conditions().leaning == "leans" and run.conditions()["present"] > 0.9


def test_a_tokenizer_that_asks_for_tidy_spaces_changes_no_text_and_gives_no_warning(model, monkeypatch):
    tokenizer, warned = AutoTokenizer.from_pretrained(model("gpt2"), clean_up_tokenization_spaces=True), []
    monkeypatch.setattr("transformers.tokenization_utils_tokenizers.logger.warning_once", warned.append)
    vocabulary = Vocabulary(tokenizer, Decoder())
    assert vocabulary.decode(tokenizer("soup .", add_special_tokens=False)["input_ids"]) == "soup ."
    assert next(vocabulary.words()) and not warned
