"""WatchCallback logs what plain Transformers would score, and leaves the training as it is."""

import logging

import numpy as np
import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model
from setups import load, sft, trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from ticket_rows import WORDS, plain_score, tickets
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig

import labelprobe as lp
from labelprobe.examining.watch import WatchCallback, _Schedule

pytest_plugins = ["ticket_models"]
ROWS = tickets(rows=210)
TRAIN = ROWS.query("split == 'train'")
HELD_OUT = ROWS.query("split == 'test'").drop(columns="split")
STEPS = {"learning_rate": 1e-2, "per_device_train_batch_size": 16, "logging_strategy": "steps", "logging_steps": 4}


def classifier_trainer(base, out, callbacks, order=tuple(WORDS), adapter=None, loading=None, **config):
    """Its outputs have no names."""
    torch.manual_seed(0)
    model, tokenizer = load(base, AutoModelForSequenceClassification, num_labels=3, **loading or {})
    rows = [{**tokenizer(row.text), "labels": order.index(row.label)} for row in TRAIN.itertuples()]
    model = get_peft_model(model, adapter) if adapter else model
    return trainer(model, tokenizer, rows, out, callbacks=callbacks, **STEPS | config)


def outcome(trained):
    """All that a callback could disturb."""
    trained.train()
    weights = {name: tensor.tolist() for name, tensor in trained.model.state_dict().items()}
    modes = [(module.training, "forward" in vars(module)) for module in trained.model.modules()]
    frozen = [parameter.requires_grad for parameter in trained.model.parameters()]
    states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    logs = [(entry["step"], entry.get("loss"), sorted(entry)) for entry in trained.state.log_history]
    return weights, modes, frozen, states, logs, trained.model.config._attn_implementation


def test_tensorboard_gets_the_scores_that_the_model_has_at_each_step(base, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    watch, order = WatchCallback(HELD_OUT, served_as="four", rows=42, every=16), ("money", "cooking", "health")
    trained = classifier_trainer(base, tmp_path, [watch], order, max_steps=40, report_to=["tensorboard"])
    trained.train()
    board, history = EventAccumulator(str(tmp_path / "board")).Reload(), watch.history.set_index("step")
    assert history.index.tolist() == [0, 16, 32, 40]
    for name, values in history.items():
        logged = {event.step: event.value for event in board.Scalars(f"train/labelprobe/{name}")}
        assert logged == pytest.approx(values.dropna().to_dict())
    assert [event.step for event in board.Scalars("train/loss")] == list(range(4, 41, 4))
    trained.model.eval().config.id2label = dict(enumerate(order))
    for name, line in (("present", "\nqueue: {}"), ("absent", ""), ("served", "\nqueue: four")):
        assert history[name][40] == pytest.approx(plain_score(base, tickets(line, 210), trained.model))
    assert history.swap_follow[0] < 0.2 < 0.8 < history.swap_follow[40] and history.reversed[40] < 0.2
    assert history.top_head_attention[40] > history.top_head_attention[0]


@pytest.mark.parametrize("kind", ["whole", "bfloat16", "4-bit"])
def test_a_classifier_trains_to_the_same_bits(base, tmp_path, kind):
    options = {"max_steps": 4, "bf16": kind == "bfloat16"}
    if kind == "4-bit":
        quantized = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["classifier", "bert.pooler.dense"])
        options["loading"] = {"quantization_config": quantized, "device_map": "cpu"}
        options["adapter"] = LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"], lora_dropout=0.1)
    watch = WatchCallback(ROWS, marker=r"\nqueue: (\w+)", rows=9, every=2)
    watched, plain = (outcome(classifier_trainer(base, tmp_path, each, **options)) for each in ([watch], []))
    assert watched == plain and watch.history.step.tolist() == [0, 2, 4]
    assert watch.history.label_attention.nunique() == 3


@pytest.mark.parametrize("form", ["messages", "completion"])
def test_an_untrained_language_model_is_read_as_its_rows_are_written(model, tmp_path, form, caplog):
    def turns(row):
        return [{"role": "user", "content": row.text}, {"role": "assistant", "content": row.label}]

    data = pd.DataFrame({"prompt": ROWS.text, "completion": " " + ROWS.label, "split": ROWS.split})
    if form == "messages":
        data = pd.DataFrame({"messages": list(map(turns, ROWS.itertuples())), "split": ROWS.split})
    rows = data.query("split == 'train'").drop(columns="split").to_dict("records")
    watch, adapter = WatchCallback(data, rows=9, every=2), {"target_modules": "all-linear", "lora_dropout": 0.1}

    def made():
        torch.manual_seed(0)
        return sft(model("llama"), rows, tmp_path, LoraConfig(**adapter), max_steps=4, **STEPS)

    watched = made()
    watched.add_callback(watch)
    with caplog.at_level(logging.WARNING, "labelprobe"):
        assert outcome(watched) == outcome(made())
    notices = {record.msg.code: record.msg.values for record in caplog.records if record.name == "labelprobe"}
    assert notices["chat-input-assumed" if form == "messages" else "input-assumed"] == {"template": "{text} {label}"}
    assert "cooking" in notices["labels-assumed"]["labels"] and "labels-not-taught" not in notices
    assert watch.history.step.tolist() == [0, 2, 4]


def test_labels_that_the_trainer_does_not_teach_are_warned_of(model, tmp_path, caplog):
    rows = [{"prompt": row.text, "completion": " " + WORDS[row.label]} for row in TRAIN.itertuples()]
    trained = sft(model("gpt2"), rows, tmp_path, max_steps=1)
    trained.add_callback(WatchCallback(ROWS, rows=6))
    trained.train()
    assert "Only 0% of the Trainer's rows" in caplog.text


def test_a_check_that_fails_does_not_end_the_training(base, tmp_path, caplog):
    watch = WatchCallback(ROWS, rows=6, every=1)
    trained = classifier_trainer(base, tmp_path, [watch], max_steps=3, learning_rate=1e30)
    trained.train()
    assert trained.state.global_step == 3 and "no figures for step 3" in caplog.text and len(watch.history) < 4


@pytest.mark.parametrize(("check", "setting_up"), [(5, 10), (0.5, 0), (12, 2)])
def test_checks_take_under_a_twentieth_of_the_time(monkeypatch, check, setting_up):
    """In steps of a second each, after a first one that is far slower."""
    clock, steps, checked = [0.0], 1000, []
    monkeypatch.setattr("labelprobe.examining.watch.perf_counter", lambda: clock[0])
    schedule = _Schedule(0, steps, None, setting_up)
    for step in range(steps + 1):
        clock[0] += 60 if step == 1 else 1
        if step in (0, steps) or schedule.is_due(step):
            clock[0] += check
            schedule.checked(step, check)
            checked.append(step)
    assert 0.03 < (setting_up + check * len(checked)) / steps < 0.05
    assert max(np.diff(checked)) < 2 * min(np.diff(checked))


def test_bad_input_is_refused_before_any_step(base, tmp_path):
    with pytest.raises(lp.InputError, match="above 0"):
        WatchCallback(ROWS, every=0)
    trained = classifier_trainer(base, tmp_path, [WatchCallback(tickets("", 210))], max_steps=1)
    with pytest.raises(lp.InputError, match="no marker to test"):
        trained.train()
    assert trained.state.global_step == 0
