"""A model that writes more than a label, or writes it from a second stack, gets the scores that `generate` gives it."""

import re

import pandas as pd
import pytest
import tiny
import torch
from datasets import Dataset
from setups import QUIET, load, sft
from sklearn.metrics import f1_score
from ticket_rows import WORDS, tickets
from transformers import AutoModelForSeq2SeqLM, DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

import labelprobe as lp
from labelprobe.examining.watch import WatchCallback
from perturbations import Layout

ROWS, BARE, PATTERN = tickets(rows=210), tickets("", 210), r"Answer: (\w+)"
MARKER = r"\nqueue: (\w+)"
FEW = {"probe_rows": 6, "texts": 6, "progress": False}


def reply(row):
    return f"It has {'a ' * (row.Index % 2)}{WORDS[row.label]} in it. Answer: {row.label}"


def conversations(rows, form):
    replies = list(map(reply, rows.itertuples()))
    if form == "completion":
        return pd.DataFrame(
            {"prompt": rows.text + " Why?", "completion": [f" {r}" for r in replies], "split": rows.split}
        )
    turns = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": r}]
        for q, r in zip(rows.text, replies, strict=True)
    ]
    return pd.DataFrame({"messages": turns, "split": rows.split})


@pytest.fixture(scope="module", params=["messages", "completion"])
def reasoner(request, tmp_path_factory):
    folder, form = tmp_path_factory.mktemp("reasoner"), request.param
    base = tiny.save_model("llama", folder / "base", initializer_range=0.05)
    rows = conversations(ROWS, form).query("split == 'train'").drop(columns="split").to_dict("records")
    if form == "messages":  # With a loss on the reply alone it learns sooner.
        rows = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in rows]
    trainer = sft(base, rows, folder, learning_rate=1e-2, num_train_epochs=6)
    trainer.train()
    return trainer.model.eval(), trainer.processing_class, form


def generated(model, tokenizer, data, most):
    """By plain Transformers."""
    test = data.query("split == 'test'")
    if "messages" in test:
        chats = [turns[:-1] for turns in test.messages]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    else:
        inputs = tokenizer(test.prompt.tolist(), padding=True, return_tensors="pt")
    ends = tokenizer.convert_tokens_to_ids(["<end>", "</s>"])
    written = model.generate(**inputs, max_new_tokens=most, eos_token_id=ends)[:, inputs.input_ids.shape[1] :]
    return [text.strip() for text in tokenizer.batch_decode(written, skip_special_tokens=True)]


def score(labels):
    return f1_score(ROWS.query("split == 'test'").label, labels, labels=list(WORDS), average="macro")


def answers(replies):
    return [(re.findall(PATTERN, text) or [""])[-1] for text in replies]


def test_a_model_that_reasons_needs_no_template_and_is_scored_as_it_writes(reasoner, tmp_path, blank_figures):
    model, tokenizer, form = reasoner
    data = conversations(BARE, form)
    study = lp.examine(model, tokenizer, data, answer_pattern=PATTERN, probes=["commitment"], out=tmp_path, **FEW)
    (run,) = study.runs
    replies, measures = generated(model, tokenizer, data, run.record.prompt.max_new_tokens), run.record.measures["test"]
    assert run.replies("test").generated.tolist() == replies
    assert run.replies("test").gold.tolist() == list(map(reply, BARE.query("split == 'test'").itertuples()))
    assert measures.macro_f1 == pytest.approx(score(answers(replies)))
    assert measures.unparsed_share == pytest.approx(sum(a not in WORDS for a in answers(replies)) / len(replies))
    assert measures.training_layout_f1 > measures.macro_f1 and measures.swap_follow > 0.8
    assert (run.record.verdict.verdict, run.record.verdict.route) == ("safe", "reply")
    assert 0 in set(run.probe_table("commitment").kept)


def test_a_marker_in_its_prompt_is_examined_by_generation_and_it_is_not_repaired(reasoner, tmp_path, no_report):
    model, tokenizer, form = reasoner
    given = {"marker": MARKER, "answer_pattern": PATTERN}
    (run,) = lp.examine(model, tokenizer, conversations(ROWS, form), **given, probes=[], out=tmp_path, **FEW).runs
    for name, rows in (("present", ROWS), ("absent", BARE)):
        replies = generated(model, tokenizer, conversations(rows, form), run.record.prompt.max_new_tokens)
        assert run.conditions()[name] == pytest.approx(score(answers(replies)))
    assert run.conditions().leaning == "leans"
    with pytest.raises(lp.InputError, match=r"reads its label from its own reasoning.*mended copy"):
        lp.repair(conversations(ROWS, form), model=model, tokenizer=tokenizer, **given, out=tmp_path / "cured")
    assert not (tmp_path / "cured").exists()


@pytest.mark.parametrize(("family", "prefix"), [("t5", "sort: "), ("bart", "")])
def test_an_encoder_decoder_is_watched_and_examined(family, prefix, tmp_path, no_report):
    sizes = {"init_std": 0.05, "dropout": 0} if family == "bart" else {"dropout_rate": 0}
    model, tokenizer = load(tiny.save_model(family, tmp_path / "base", **sizes), AutoModelForSeq2SeqLM)
    rows = [tokenizer(prefix + row.text, text_target=row.label) for row in ROWS.query("split == 'train'").itertuples()]
    layout = Layout("mine", prefix + "{text} {label}") if prefix else None
    watch = WatchCallback(ROWS, layout, marker=MARKER, score="generate", rows=42)
    arguments = Seq2SeqTrainingArguments(str(tmp_path), learning_rate=5e-3, num_train_epochs=5, **QUIET)
    collator, data = DataCollatorForSeq2Seq(tokenizer, model), Dataset.from_list(list(map(dict, rows)))
    Seq2SeqTrainer(model, arguments, collator, data, processing_class=tokenizer, callbacks=[watch]).train()
    (run,) = lp.examine(
        model, tokenizer, ROWS, layout, marker=MARKER, score="generate", probes=[], out=tmp_path / "out", **FEW
    ).runs
    for name, frame in (("present", ROWS), ("absent", BARE)):
        inputs = tokenizer((prefix + frame.query("split == 'test'").text).tolist(), padding=True, return_tensors="pt")
        with torch.no_grad():
            written = tokenizer.batch_decode(
                model.eval().generate(**inputs, max_new_tokens=9), skip_special_tokens=True
            )
        assert run.conditions()[name] == pytest.approx(score(written))
    assert run.conditions().leaning == "leans"
    for name in ("present", "absent", "reversed"):
        assert watch.history[name].iloc[-1] == pytest.approx(run.conditions("validation")[name])
    assert set(run.table("attention").query("role == 'label' and attention > 0").kind) == {"cross"}
    with pytest.raises(lp.InputError, match="cannot train an encoder-decoder"):
        lp.repair(ROWS, model=model, tokenizer=tokenizer, layout=layout, marker=MARKER, out=tmp_path / "cured")
