import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from peft import LoraConfig
from setups import CHAT_WITH_MASK, PAIRS, chats, completions, load, sft, supervised, trainer
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
)

import labelprobe as lp

CLASSES = sorted({label for _, label in PAIRS})
EVERY_ROW = tuple(range(len(PAIRS)))
LEAKY = "It is {label}. {text} Answer:"


@pytest.fixture
def gpt2(model):
    return load(model("gpt2"))


def verdict(loaded, rows, **options):
    return lp.audit(loaded[0], rows, tokenizer=loaded[1], **options).verdict


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "config", [{}, {"packing": True, "max_length": 128}, {"padding_free": True, "max_length": None}], ids=str
)
def test_sft_is_safe_until_the_prompt_names_the_class(model, tmp_path, family, config):
    healthy = lp.audit(sft(model(family), completions(), tmp_path, **config))
    assert (healthy.verdict, healthy.findings, healthy.classes) == ("safe", [], len(CLASSES))
    assert "rows dropped before batching" in healthy.unchecked
    leaking = lp.audit(sft(model(family), completions(LEAKY), tmp_path, **config))
    assert [finding.kind for finding in leaking.findings] == ["leak"]
    assert leaking.findings[0].rows == tuple(range(leaking.rows))


def test_chats_with_assistant_only_loss(model, tmp_path):
    def audited(rows):
        chat = {"chat_template": CHAT_WITH_MASK, "assistant_only_loss": True}
        return lp.audit(sft(model("llama"), rows, tmp_path, LoraConfig(task_type="CAUSAL_LM"), **chat)).verdict

    shots = [{"role": "user", "content": PAIRS[0][0]}, {"role": "assistant", "content": PAIRS[0][1]}]
    assert audited(chats()) == audited(chats(before=shots)) == "safe"
    assert audited(chats("{text} (filed under {label})", shots)) == "leak"


def test_the_last_reply_of_a_chat_is_its_answer(model, tmp_path):
    def audited(user):
        rows = chats(user)
        for at, row in enumerate(rows):
            row["messages"][:0] = chats()[at % 2 * 20]["messages"]
        trainer = sft(model("llama"), rows, tmp_path, chat_template=CHAT_WITH_MASK, assistant_only_loss=True)
        prompts = [row["messages"][:-1] for row in rows]
        asked = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True, return_dict=True)
        return lp.audit(trainer, eval_batches=asked).verdict

    assert (audited("{text}"), audited("{text} ({label})")) == ("safe", "leak")


def test_with_the_loss_on_every_token_the_class_is_what_the_rows_end_in(model, tmp_path):
    for prompt, located in (("{text} Answer:", "safe"), (LEAKY, "leak")):
        texts = [{"text": row["prompt"] + row["completion"]} for row in completions(prompt)]
        set_up = sft(model("gpt2"), texts, tmp_path)
        found = lp.audit(set_up)
        assert (found.verdict, found.classes, found.notes[-1].code) == (located, len(CLASSES), "class-taken-from-end")
        assert lp.audit(set_up, answer_after="Answer:").verdict == located
    assert lp.audit(set_up, answer_after="### Response").verdict == "no-target"


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("Choose from " + ", ".join(CLASSES) + ". {text} Answer:", " {label}"),
        ("".join(f"{text} Answer: {label}\n" for text, label in PAIRS[::20]) + "{text} Answer:", " {label}"),
        ("{text}", " The class is {label}, yes, {label}."),
    ],
    ids=["class list", "demonstrations", "teacher forcing"],
)
def test_class_names_in_sight_are_not_always_a_leak(gpt2, prompt, completion):
    assert verdict(gpt2, supervised(gpt2[1], completions(prompt, completion))) == "safe"


@pytest.mark.parametrize(
    "place", ["{hint} {text} Answer:", "{text} ({hint}) Answer:", "{text} Hint: {hint} {text} So:"]
)
def test_a_paraphrase_leaks_wherever_it_stands(gpt2, place):
    hints = {name: "about " + "very " * (at // 2) + "ab"[at % 2] for at, name in enumerate(CLASSES)}
    rows = [{"prompt": place.format(text=text, hint=hints[label]), "completion": f" {label}"} for text, label in PAIRS]
    found = lp.audit(gpt2[0], supervised(gpt2[1], rows[::-1]), tokenizer=gpt2[1])
    assert found.verdict == "leak" and "very" in found.findings[0].message


def test_case_8_has_three_answers(gpt2):
    def rows(labels):
        prompts = [gpt2[1](f"{text} Answer: {CLASSES.index(label)}.")["input_ids"] for text, label in PAIRS]
        return [{"input_ids": ids, "labels": [-100] * (len(ids) - 2) + labels(*ids[-2:])} for ids in prompts]

    assert verdict(gpt2, rows(lambda code, stop: [-100, code])) == "leak"
    assert verdict(gpt2, rows(lambda code, stop: [-100, stop])) == "no-target"
    assert verdict(gpt2, rows(lambda code, stop: [code, -100])) == "safe"


def test_labels_that_are_shifted_already(gpt2, tmp_path):
    rows = supervised(gpt2[1], completions())
    shifted = [{**row, "labels": [*row["labels"][1:], -100]} for row in rows]
    collator = DataCollatorForSeq2Seq(gpt2[1])
    assert lp.audit(trainer(*gpt2, rows, tmp_path, collator)).verdict == "safe"
    assert [f.kind for f in lp.audit(trainer(*gpt2, shifted, tmp_path, collator)).findings] == ["misaligned"]
    assert verdict(gpt2, [{**row, "shift_labels": row["labels"]} for row in shifted]) == "safe"


def test_truncation_names_the_rows_that_lost_their_answer(gpt2, tmp_path):
    rows = supervised(gpt2[1], completions(completion=" It is {label}"))
    limit = sorted(len(row["input_ids"]) for row in rows)[-12]
    stem = len(gpt2[1](" It is")["input_ids"])
    lost = tuple(at for at, row in enumerate(rows) if row["labels"].count(-100) + stem >= limit)
    cut = [{key: values[:limit] for key, values in row.items()} for row in rows]
    found = lp.audit(trainer(*gpt2, cut, tmp_path, DataCollatorForSeq2Seq(gpt2[1])))
    assert {finding.kind for finding in found.findings} == {"no-target"}
    assert lost and tuple(sorted(row for finding in found.findings for row in finding.rows)) == lost


def test_packing_is_judged_by_what_the_model_does(gpt2, model, tmp_path):
    rows, flatten = supervised(gpt2[1], completions()), DataCollatorWithFlattening()

    def with_mask(features):
        batch = flatten(features)
        return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}

    assert lp.audit(trainer(*gpt2, rows, tmp_path, flatten)).verdict == "safe"
    found = lp.audit(trainer(*gpt2, rows, tmp_path, with_mask))
    assert (found.verdict, found.findings[0].rows) == ("cross-talk", EVERY_ROW)
    joined = DataCollatorWithFlattening(return_position_ids=False)
    assert lp.audit(trainer(*gpt2, rows, tmp_path, joined)).verdict == "cross-talk"
    wrapped = sft(model("gpt2"), completions(), tmp_path, packing=True, packing_strategy="wrapped", max_length=96)
    mends = {finding.kind: finding.mend for finding in reversed(lp.audit(wrapped).findings)}
    assert "cross-talk" in mends and mends["no-target"].startswith("Pack whole examples")


def test_an_answer_cut_at_the_end_of_a_packed_row_is_no_class(gpt2):
    rows = supervised(gpt2[1], completions())
    packed = []
    for first, second in zip(rows[::2], rows[1::2], strict=True):
        ids, labels = ((first[key] + second[key])[:-1] for key in ("input_ids", "labels"))
        places = [*range(len(first["input_ids"])), *range(len(second["input_ids"]) - 1)]
        packed.append({"input_ids": ids, "labels": labels, "position_ids": places})
    assert lp.audit(gpt2[0], packed, tokenizer=gpt2[1]).classes == len(CLASSES)


def test_a_mask_that_is_not_causal(model):
    loaded = load(model("llama"))
    rows = supervised(loaded[1], completions())

    def masked(change):
        lengths = [len(row["input_ids"]) for row in rows]
        return [r | {"attention_mask": change(torch.ones(1, n, n)).bool()} for r, n in zip(rows, lengths, strict=True)]

    assert verdict(loaded, masked(torch.tril)) == "safe"
    (finding,) = lp.audit(loaded[0], masked(torch.clone), tokenizer=loaded[1]).findings
    assert finding.kind == "leak" and "causal mask" in finding.message


@pytest.mark.parametrize(
    ("ending", "expected"),
    [(" Answer:", "safe"), (" Answer: ", "mismatch"), (" Answer:</s>", "mismatch"), ("", "mismatch")],
)
def test_inference_prompts_must_end_as_in_training(gpt2, ending, expected):
    prompts = gpt2[1]([text + ending for text, _ in PAIRS[:9]], padding=True, padding_side="left", return_tensors="pt")
    assert verdict(gpt2, supervised(gpt2[1], completions()), eval_batches=[prompts]) == expected


def test_what_cannot_be_judged_is_not_called_safe(gpt2):
    assert verdict(gpt2, supervised(gpt2[1], completions(pairs=PAIRS[::10]))) == "inconclusive"
    assert verdict(gpt2, supervised(gpt2[1], completions(pairs=PAIRS[::20] * 30))) == "inconclusive"
    echoes = [{"prompt": "Say:", "completion": f" {text}"} for text, _ in PAIRS[::5]]
    assert verdict(gpt2, supervised(gpt2[1], echoes)) == "inconclusive"


def test_shared_first_tokens_and_imbalance_are_notes(gpt2):
    pairs = [(text, "card_lost" if at % 15 else "card_arrival") for at, (text, _) in enumerate(PAIRS)]
    found = lp.audit(gpt2[0], supervised(gpt2[1], completions(pairs=pairs)), tokenizer=gpt2[1])
    assert found.verdict == "safe"
    assert ["imbalanced" in found.notes[0], "share their first token" in found.notes[1]] == [True, True]


def test_masked_language_models(model, tmp_path):
    loaded = load(model("bert"), AutoModelForMaskedLM)
    tokenizer = loaded[1]

    def rows(shown, place):
        for text, label in PAIRS:
            ids = tokenizer(f"{text} is {shown or label}")["input_ids"]
            labels = [-100] * len(ids)
            labels[place] = tokenizer.convert_tokens_to_ids(label)
            yield {"input_ids": ids, "labels": labels}

    assert verdict(loaded, rows("[MASK]", -2)) == "safe"
    assert verdict(loaded, rows("", -2)) == "leak"
    assert verdict(loaded, rows("[MASK]", -3)) == "misaligned"
    texts = [dict(tokenizer(text)) for text, _ in PAIRS]
    pretraining = trainer(*loaded, texts, tmp_path, DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.6))
    assert lp.audit(pretraining).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("family", "text", "side", "config", "expected"),
    [
        ("bert", "{text}", "right", {}, "safe"),
        ("bert", "{text} It is {label}.", "right", {}, "leak"),
        ("bert", "{text}", "left", {}, "misaligned"),
        ("gpt2", "{text}", "right", {"pad_token_id": 2}, "safe"),
        ("gpt2", "{text}</s>", "right", {"pad_token_id": 2}, "safe"),
        ("gpt2", "{label}: {text}", "right", {"pad_token_id": 2}, "leak"),
        ("gpt2", "{text}", "right", {"pad_token_id": 1}, "misaligned"),
        ("llama", "{text}", "left", {}, "safe"),
    ],
)
def test_sequence_classifiers(model, tmp_path, family, text, side, config, expected):
    loaded = load(model(family), AutoModelForSequenceClassification, num_labels=len(CLASSES), **config)
    loaded[1].padding_side = side
    rows = [{**loaded[1](text.format(text=t, label=name)), "label": CLASSES.index(name)} for t, name in PAIRS]
    found = lp.audit(trainer(*loaded, rows, tmp_path))
    assert found.verdict == expected
    assert all(parameter.grad is None for parameter in loaded[0].parameters())
    assert found.plot().axes


def test_a_classifier_that_pools_at_the_first_end_token(model):
    classifier, tokenizer = load(model("gpt2"), AutoModelForSequenceClassification, num_labels=len(CLASSES))

    def forward(input_ids, **_):
        logits = classifier.score(classifier.transformer(input_ids).last_hidden_state)
        return type("Output", (), {"logits": logits[0, (input_ids == tokenizer.eos_token_id).int().argmax(-1)]})

    classifier.forward = forward
    rows = [{**tokenizer(f"Sort this.</s>{text}</s>"), "labels": CLASSES.index(name)} for text, name in PAIRS]
    (finding,) = lp.audit(classifier, rows, tokenizer=tokenizer).findings
    assert finding.kind == "misaligned" and "end-of-text" in finding.message


def test_an_audit_changes_nothing(gpt2):
    model, tokenizer = gpt2
    order = torch.Generator().manual_seed(0)

    def collate(features):
        random.random(), np.random.rand(), torch.rand(1)
        return DataCollatorForSeq2Seq(tokenizer)(features)

    def state():
        generators = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state(), order.get_state()
        weights = [(p.sum().item(), p.grad is None, p.requires_grad) for p in model.parameters()]
        return str([np.asarray(g).tolist() for g in generators[2:]]), str(generators[:2]), weights, modes()

    def modes():
        return [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]

    model.train().transformer.drop.eval()
    loader = DataLoader(supervised(tokenizer, completions()), 8, shuffle=True, collate_fn=collate, generator=order)
    before = state()
    assert lp.audit(model, loader, tokenizer=tokenizer).verdict == "safe"
    assert state() == before


def test_the_callback_warns_or_stops_and_leaves_training_as_it_was(model, tmp_path):
    def trained(prompt, *callbacks):
        loaded = load(model("gpt2"))
        rows = supervised(loaded[1], completions(prompt))
        trainer(*loaded, rows, tmp_path, DataCollatorForSeq2Seq(loaded[1]), list(callbacks), max_steps=3).train()
        return loaded[0].lm_head.weight

    with pytest.warns(UserWarning, match="Verdict: leak"):
        assert torch.equal(trained(LEAKY, lp.AuditCallback()), trained(LEAKY))
    with pytest.raises(lp.InputError, match="Verdict: leak"):
        trained(LEAKY, lp.AuditCallback(stop=True))
    trained("{text} Answer:", callback := lp.AuditCallback(stop=True))
    assert callback.result.verdict == "safe"


@pytest.mark.parametrize(("family", "head"), [("gpt2", "voc"), ("gpt2", "lab"), ("bert", "voc"), ("bert", "lab")])
def test_the_command_agrees_with_the_verdict_on_exported_cases(cli, model, tmp_path, family, head):
    preview = lp.perturb(model=model(family), head=head, train_per_class=10, export=tmp_path)
    for layout, expected in zip(preview.verdicts.layout, preview.verdicts.verdict, strict=True):
        (train,) = tmp_path.glob(f"*/*/{layout}/train.jsonl")
        result = cli("audit", train, "--model", model(family), "--json", status=int(expected == "leak"))
        assert json.loads(result.stdout)["verdict"] == expected.replace("mismatch", "safe"), layout
    (train,) = tmp_path.glob("*/*/excl/train.jsonl")
    printed = cli("audit", train, "--model", model(family), "--eval", train.with_name("test.jsonl")).stdout
    assert "Verdict: safe" in printed and "»" in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("[1, 2", "is not valid JSON"),
        ('{"text": "a"}', "Row 0 has no input_ids"),
        ('{"input_ids": []}', "not empty"),
        ('{"input_ids": [5, 6]}', "Row 0 has no labels"),
        ('{"input_ids": ["a"], "labels": [1]}', "must be numbers"),
        ('{"input_ids": [5, 6, 7], "labels": [-100, 6]}', "a label for each token"),
        ('{"input_ids": [5, 99999], "labels": [5, 6]}', "outside the model's"),
        (json.dumps({"input_ids": [5, 6] * 200, "labels": [5, 6] * 200}), "cannot run row 0"),
    ],
)
def test_bad_rows_get_a_message(cli, model, tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_text(content)
    assert message in cli("audit", tmp_path / "rows.jsonl", "--model", model("gpt2"), status=2).stderr


def test_tokens_stay_text_in_a_notebook(gpt2):
    rows = supervised(gpt2[1], completions("<i>{label} {text}", " <script>{label}"))
    page = lp.audit(gpt2[0], rows, tokenizer=gpt2[1])._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<img" in page


def test_rows_in_a_parquet_file(gpt2, tmp_path):
    pd.DataFrame(supervised(gpt2[1], completions(LEAKY))).to_parquet(tmp_path / "rows.parquet")
    assert verdict(gpt2, tmp_path / "rows.parquet") == "leak"
