"""The audit on TRL's trainers for chosen and rejected replies."""

import re

import pytest
from datasets import Dataset
from setups import PAIRS, QUIET, load
from transformers import AutoModelForSequenceClassification
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

import labelprobe as lp

ROWS = [{"prompt": f"{text} It is", "chosen": f" about {label}", "rejected": " about no"} for text, label in PAIRS]


@pytest.fixture(params=["reward", "dpo"])
def kind(request):
    return request.param


@pytest.fixture
def build(model, tmp_path):
    def run(kind, rows=ROWS, **config):
        data = Dataset.from_list(rows)
        if kind == "reward":
            scorer, tokenizer = load(model("llama"), AutoModelForSequenceClassification, num_labels=1)
            arguments = RewardConfig(str(tmp_path), **QUIET | config)
            return RewardTrainer(scorer, arguments, train_dataset=data, processing_class=tokenizer)
        writer, tokenizer = load(model("llama"))
        arguments = DPOConfig(str(tmp_path), **QUIET | config)
        return DPOTrainer(writer, args=arguments, train_dataset=data, processing_class=tokenizer)

    return run


def test_sound_pairs_get_no_all_clear_and_advice_that_runs(build, kind):
    trainer = build(kind)
    found = lp.audit(trainer)
    assert (found.verdict, found.rows, found.has_fault) == ("inconclusive", len(ROWS), False)
    assert any("markers" in what for what in found.unchecked)
    (advised,) = re.findall(r"lp\.\w+\(.*\)", found.findings[0].mend)
    assert eval(advised, {"lp": lp, "trainer": trainer}).verdict == "leak"


def test_pairs_with_one_reply_twice_are_named(build, kind):
    rows = [row | {"rejected": row["chosen"]} if at % 20 == 3 else row for at, row in enumerate(ROWS)]
    found = lp.audit(build(kind, rows))
    assert (found.verdict, found.findings[0].rows) == ("no-target", (3, 23, 43))
    assert "max_length" not in found.findings[0].mend


def test_pairs_that_dpo_cuts_before_they_differ_are_counted(build):
    long = {key: " and so on" * 400 + ROWS[0][key] for key in ("chosen", "rejected")}
    found = lp.audit(build("dpo", [row | long if at % 10 == 0 else row for at, row in enumerate(ROWS)]))
    assert (found.verdict, found.findings[0].rows) == ("no-target", tuple(range(0, len(ROWS), 10)))
    assert "6 of 60 pairs" in found.findings[0].message and "6 are cut at 1024" in found.findings[0].mend


def test_pairs_that_the_trainer_dropped_are_counted(build, kind):
    rows = [*ROWS, *({**row, "prompt": row["prompt"] * 300} for row in ROWS[:5])]
    found = lp.audit(build(kind, rows))
    assert found.rows == len(ROWS) and "dropped 5 rows" in found.notes[0]
    assert lp.audit(build(kind, max_length=2)).verdict == "no-target"


def test_the_callback_audits_pairs_too(build, kind):
    trainer = build(kind, [row | {"rejected": row["chosen"]} for row in ROWS], max_steps=1)
    trainer.add_callback(lp.AuditCallback(stop=True))
    with pytest.raises(lp.InputError, match="60 of 60 pairs"):
        trainer.train()


def test_bare_pairs_are_sent_to_their_trainer(model):
    llama, tokenizer = load(model("llama"))
    with pytest.raises(lp.InputError, match=r"lp.audit\(trainer\)"):
        lp.audit(llama, [{"chosen_ids": [5, 6], "rejected_ids": [5, 7]}], tokenizer=tokenizer)
