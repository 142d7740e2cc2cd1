"""The audit on what a trainer and a model do with a batch: the loss, padding, precision and attention."""

import json
import re
from itertools import pairwise

import pytest
import tiny
import torch
from setups import PAIRS, completions, load, sft, supervised, trainer
from torch.nn.functional import cross_entropy, pad, scaled_dot_product_attention
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    GPT2LMHeadModel,
)

import labelprobe as lp

CLASSES = sorted({label for _, label in PAIRS})


def kinds(audit):
    return [finding.kind for finding in audit.findings]


def about(word, remarks):
    return [remark for remark in remarks if word in remark]


def ahead(labels, by=1):
    return pad(labels[:, by:], (0, by), value=-100)


@pytest.fixture
def gpt2(model):
    return load(model("gpt2"))


@pytest.fixture
def with_loss(gpt2, tmp_path):
    """A Trainer whose loss is a function of the logits and the labels."""

    def build(loss, rows=None):
        built = trainer(*gpt2, rows or supervised(gpt2[1], completions()), tmp_path, DataCollatorForSeq2Seq(gpt2[1]))
        built.compute_loss_func = lambda outputs, labels, **_: loss(outputs.logits.transpose(1, 2), labels)
        return built

    return build


def classified(tokenizer, label=CLASSES.index):
    return [{**tokenizer(text), "labels": label(name)} for text, name in PAIRS]


@pytest.mark.parametrize("on_every_token", [False, True])
def test_a_model_whose_own_loss_shifts_twice(model, on_every_token):
    class ShiftsTwice(GPT2LMHeadModel):
        def forward(self, input_ids=None, labels=None, **inputs):
            return super().forward(input_ids, labels=None if labels is None else ahead(labels), **inputs)

    twice, tokenizer = load(model("gpt2"), ShiftsTwice)
    rows = supervised(tokenizer, completions())
    rows = [row | {"labels": row["input_ids"]} for row in rows] if on_every_token else rows
    (finding,) = lp.audit(twice, rows, tokenizer=tokenizer, answer_after="Answer:").findings
    assert finding.kind == "misaligned" and "shifts twice" in finding.message


@pytest.mark.parametrize(("by", "cause"), [(0, "does not shift"), (2, "shifts twice")])
def test_a_trainers_loss_that_reads_the_wrong_positions(with_loss, by, cause):
    found = lp.audit(with_loss(lambda logits, labels: cross_entropy(logits, ahead(labels, by), label_smoothing=0.2)))
    assert kinds(found) == ["misaligned"] and cause in found.findings[0].message


def test_a_sound_loss_is_checked_and_an_unusual_one_is_said_not_to_be(with_loss):
    plain = lp.audit(with_loss(lambda logits, labels: cross_entropy(logits, ahead(labels))))
    assert (plain.verdict, about("loss", plain.unchecked)) == ("safe", [])
    smoothed = lp.audit(with_loss(lambda logits, labels: cross_entropy(logits, ahead(labels), label_smoothing=0.2)))
    assert smoothed.verdict == "safe" and about("what the loss rewards", smoothed.unchecked)


@pytest.mark.parametrize(
    ("loss", "code"),
    [
        (lambda logits, labels: logits.teacher, "loss-failed"),
        (lambda logits, labels: cross_entropy(logits, ahead(labels)).detach(), "loss-failed"),
        (lambda logits, labels: cross_entropy(logits, ahead(labels)) / 0, "loss-teaches-nothing"),
        (lambda logits, labels: cross_entropy(logits, ahead(labels)) * 0, "loss-teaches-nothing"),
    ],
)
def test_a_loss_that_cannot_train_gets_no_all_clear(with_loss, loss, code):
    found = lp.audit(with_loss(loss))
    assert (found.verdict, found.findings[0].message.code) == ("inconclusive", code)


def test_labels_shifted_for_a_loss_that_does_not_shift_are_sound(with_loss, gpt2):
    rows = [row | {"labels": [*row["labels"][1:], -100]} for row in supervised(gpt2[1], completions())]
    found = lp.audit(with_loss(cross_entropy, rows))
    assert (found.verdict, found.classes) == ("safe", len(CLASSES))


def test_labels_that_are_shifted_in_some_rows_only(gpt2):
    rows = supervised(gpt2[1], completions())
    for row in rows[::6]:
        row["labels"] = [*row["labels"][1:], -100]
    (finding,) = lp.audit(gpt2[0], rows, tokenizer=gpt2[1]).findings
    assert (finding.kind, finding.rows) == ("misaligned", tuple(range(0, len(rows), 6)))


def test_a_masked_models_loss_may_not_shift(model, tmp_path):
    bert, tokenizer = load(model("bert"), AutoModelForMaskedLM)
    rows = [dict(tokenizer(f"{text} is [MASK]")) for text, _ in PAIRS]
    for row, (_, label) in zip(rows, PAIRS, strict=True):
        row["labels"] = [-100] * (len(row["input_ids"]) - 2) + [tokenizer.convert_tokens_to_ids(label), -100]
    built = trainer(bert, tokenizer, rows, tmp_path, DataCollatorForSeq2Seq(tokenizer))
    assert lp.audit(built).verdict == "safe"
    built.compute_loss_func = lambda outputs, labels, **_: cross_entropy(outputs.logits.transpose(1, 2), ahead(labels))
    assert kinds(lp.audit(built)) == ["misaligned"]


def test_a_classifiers_loss_that_rewards_another_class(model, tmp_path):
    loaded = load(model("bert"), AutoModelForSequenceClassification, num_labels=len(CLASSES))
    built = trainer(*loaded, classified(loaded[1]), tmp_path)
    assert not about("loss", lp.audit(built).unchecked) and loaded[0].config.problem_type is None
    built.compute_loss_func = lambda outputs, labels, **_: cross_entropy(outputs.logits, (labels + 1) % len(CLASSES))
    assert kinds(lp.audit(built)) == ["misaligned"]


def test_sfts_fused_loss_is_checked_and_its_metrics_stay_empty(model, tmp_path):
    built = sft(model("llama"), completions(), tmp_path, bf16=True)
    found = lp.audit(built)
    assert (found.verdict, about("loss", found.unchecked)) == ("safe", [])
    assert not any(built._metrics.values())


def test_the_model_runs_under_the_trainers_autocast(gpt2, tmp_path):
    seen = set()
    gpt2[0].lm_head.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
    rows = supervised(gpt2[1], completions())
    assert lp.audit(trainer(*gpt2, rows, tmp_path, DataCollatorForSeq2Seq(gpt2[1]), bf16=True)).verdict == "safe"
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("family", "expected"), [("gpt2", ["misaligned"]), ("llama", [])])
def test_left_padding_moves_absolute_positions_only(model, tmp_path, family, expected, bf16):
    classifier = load(model(family), AutoModelForSequenceClassification, num_labels=len(CLASSES), pad_token_id=2)
    writer = load(model(family))
    classifier[1].padding_side = writer[1].padding_side = "left"
    assert kinds(lp.audit(trainer(*classifier, classified(classifier[1]), tmp_path, bf16=bf16))) == expected
    rows, collator = supervised(writer[1], completions()), DataCollatorForSeq2Seq(writer[1])
    assert kinds(lp.audit(trainer(*writer, rows, tmp_path, collator, bf16=bf16))) == expected


def test_padding_that_no_mask_hides(model):
    bert, tokenizer = load(model("bert"), AutoModelForSequenceClassification, num_labels=len(CLASSES))
    ids = tokenizer([text for text, _ in PAIRS], padding=True)["input_ids"]
    batch = {"input_ids": ids, "labels": [CLASSES.index(name) for _, name in PAIRS]}
    (finding,) = lp.audit(bert, batch, tokenizer=tokenizer).findings
    assert finding.kind == "misaligned" and "attention_mask" in finding.mend


@pytest.mark.parametrize(("training", "inference"), [(1, 1), (2, 2), (2, 1), (1, 2), (0, 1), (1, 0)])
@pytest.mark.parametrize("start", ["<s>", "</s>"], ids=["its own start token", "one that also pads"])
def test_prompts_must_have_as_many_start_tokens(gpt2, start, training, inference):
    gpt2[1].bos_token = start
    rows = supervised(gpt2[1], completions(start * training + "{text} Answer:"))
    prompts = gpt2[1]([f"{start * inference}{text} Answer:" for text, _ in PAIRS[:3]])["input_ids"]
    found = lp.audit(gpt2[0], rows, tokenizer=gpt2[1], eval_batches=[{"input_ids": ids} for ids in prompts])
    assert kinds(found) == ([] if training == inference else ["mismatch"])


def test_an_end_token_that_is_never_a_target_is_noted(gpt2):
    def notes(change):
        rows = [change(row) for row in supervised(gpt2[1], completions())]
        return about("will not learn to stop", lp.audit(gpt2[0], rows, tokenizer=gpt2[1]).notes)

    assert not notes(dict)
    assert "Give it a label" in notes(lambda row: row | {"labels": [*row["labels"][:-1], -100]})[0]
    assert "Add one" in notes(lambda row: {key: values[:-1] for key, values in row.items()})[0]


def test_rows_that_the_trainer_dropped_are_counted(model, gpt2, tmp_path):
    prompts = [len(gpt2[1](row["prompt"])["input_ids"]) for row in completions()]
    limit = sorted(prompts)[len(prompts) // 2]
    lost = sum(length >= limit for length in prompts)
    found = lp.audit(sft(model("gpt2"), completions(), tmp_path, max_length=limit, shuffle_dataset=True))
    assert about(f"dropped {lost} rows", found.notes) and not about("unknown", found.unchecked)
    assert not about("dropped", lp.audit(sft(model("gpt2"), completions(), tmp_path)).notes)
    assert about("unknown", lp.audit(gpt2[0], supervised(gpt2[1], completions()), tokenizer=gpt2[1]).unchecked)
    nothing = lp.audit(sft(model("gpt2"), completions(), tmp_path, max_length=2))
    assert nothing.verdict == "no-target" and f"dropped {len(PAIRS)} rows" in str(nothing)


@pytest.mark.parametrize("wrong", [-1, len(CLASSES), 99999, 0.5, float("nan")])
def test_a_label_that_is_no_class(model, wrong):
    bert, tokenizer = load(model("bert"), AutoModelForSequenceClassification, num_labels=len(CLASSES))
    rows = classified(tokenizer)
    rows[7]["labels"] = rows[30]["labels"] = wrong
    # A name brings no head, so the number of classes is unknown.
    for given in (bert,) if wrong == len(CLASSES) else (bert, model("bert")):
        found = lp.audit(given, rows, tokenizer=tokenizer)
        assert [(f.kind, f.rows) for f in found.findings] == [("no-target", (7, 30))]
        assert found.classes == len(CLASSES)


def test_scores_and_sets_of_classes_are_possible_labels(model):
    def audited(count, label):
        bert, tokenizer = load(model("bert"), AutoModelForSequenceClassification, num_labels=count)
        found = lp.audit(bert, classified(tokenizer, label), tokenizer=tokenizer)
        return found.verdict, about("what the loss", found.unchecked)

    assert audited(1, lambda name: CLASSES.index(name) - 1.5) == ("safe", [])
    assert audited(len(CLASSES), lambda name: [float(name == other) for other in CLASSES]) == ("safe", [])
    assert audited(len(CLASSES), lambda name: [2.0 * (name == other) for other in CLASSES])[0] == "no-target"


@pytest.mark.parametrize("wrong", [-1, 99999, 0.5])
def test_a_label_that_is_no_token(gpt2, wrong):
    rows = supervised(gpt2[1], completions())
    rows[7]["labels"][-1] = wrong
    with pytest.raises(lp.InputError, match=f"Row 7 has the label {wrong}"):
        lp.audit(gpt2[0], rows, tokenizer=gpt2[1])


@pytest.fixture
def flash(monkeypatch):
    """Switch a model to Transformers' flash attention, with plain PyTorch in place of the GPU's two kernels."""

    def dense(q, k, v, **_):
        heads_first = (own.transpose(1, 2) for own in (q, k, v))
        return scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2).contiguous()

    def ragged(q, k, v, cu_seqlens_q, **_):
        pieces = [slice(*ends) for ends in pairwise(cu_seqlens_q.tolist()) if ends[0] < ends[1]]
        return torch.cat([dense(q[None, piece], k[None, piece], v[None, piece])[0] for piece in pieces])

    kernels = (dense, ragged, None, None, None), (lambda **_: {}, None)
    monkeypatch.setattr("transformers.modeling_flash_attention_utils.lazy_import_flash_attention", lambda *_: kernels)
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
    return lambda model: setattr(model.config, "_attn_implementation_internal", "flash_attention_2")


def test_sft_packing_under_flash_attention(model, tmp_path, flash):
    built = sft(model("llama"), completions(), tmp_path, packing=True, max_length=96)
    flash(built.model)
    assert lp.audit(built).verdict == "safe"


def test_flash_attention_ignores_position_ids_in_a_batch_of_several_lines(model, flash):
    llama, tokenizer = load(model("llama"))
    rows, flatten = supervised(tokenizer, completions()), DataCollatorWithFlattening()
    lines = [flatten(rows[at : at + 2]) for at in range(0, len(rows), 2)]
    batches = [{key: torch.cat([value, value]) for key, value in line.items()} for line in lines]
    assert lp.audit(llama, batches, tokenizer=tokenizer).verdict == "safe"
    flash(llama)
    assert lp.audit(llama, lines, tokenizer=tokenizer).verdict == "safe"
    assert kinds(lp.audit(llama, batches, tokenizer=tokenizer)) == ["cross-talk"]


def test_a_cache_lets_packed_examples_see_each_other(model, tmp_path):
    llama, tokenizer = load(model("llama"))
    rows, flatten = supervised(tokenizer, completions()), DataCollatorWithFlattening()
    assert about("use_cache=False", lp.audit(llama, [flatten(rows[:6])], tokenizer=tokenizer).unchecked)
    assert kinds(lp.audit(trainer(llama, tokenizer, rows, tmp_path, flatten, use_cache=True))) == ["cross-talk"]
    assert lp.audit(sft(model("llama"), completions(), tmp_path, packing=True, use_cache=True)).verdict == "safe"


SEES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
ROTATES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
WRAPPERS = {
    "mistral3": ({"model_type": "mistral", "head_dim": 8}, SEES | {"model_type": "pixtral", "head_dim": 32}),
    "gemma3": ({"head_dim": 8}, SEES | {"image_size": 32, "patch_size": 2}),
    "qwen2_5_vl": (ROTATES, {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}),
}


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_text_model_inside_a_wrapper(family, tmp_path):
    text, vision = WRAPPERS[family]
    tokenizer = tiny.tokenizer("llama")
    text = tiny.GROUPED | {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 2} | text
    torch.manual_seed(0)
    wrapper = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(family, text_config=text, vision_config=vision)
    )
    wrapper.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rows = supervised(tokenizer, completions())
    found = lp.audit(trainer(wrapper, tokenizer, rows, tmp_path, DataCollatorForSeq2Seq(tokenizer)))
    assert (found.verdict, about("loss", found.unchecked)) == ("safe", [])
    assert lp.audit(str(tmp_path), supervised(tokenizer, completions("{label}: {text}"))).verdict == "leak"


def test_rows_with_pictures_are_run_whole_and_the_pictures_said_to_be_unchecked():
    text, vision = WRAPPERS["gemma3"]
    tokenizer = tiny.tokenizer("llama")
    text, picture = tiny.GROUPED | {"vocab_size": len(tokenizer)} | text, tokenizer.convert_tokens_to_ids("<mask>")
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, image_token_index=picture, mm_tokens_per_image=4
    )
    batch = DataCollatorForSeq2Seq(tokenizer)(supervised(tokenizer, completions("<mask>" * 4 + "{text} Answer:")))
    batch = {**batch, "pixel_values": torch.zeros(len(PAIRS), 3, 32, 32)}
    found = lp.audit(AutoModelForImageTextToText.from_config(config), batch, tokenizer=tokenizer)
    assert found.verdict == "safe" and about("pictures", found.unchecked) and "the loss" in found.unchecked


def test_the_callback_warns_of_dropped_rows_and_says_that_it_cannot_see_the_trainers_loss(model, tmp_path):
    rows = [*completions(), *completions("{text}" * 9)[:5]]
    built = sft(model("llama"), rows, tmp_path, max_length=64, max_steps=1, bf16=True)
    built.add_callback(callback := lp.AuditCallback())
    with pytest.warns(UserWarning, match="dropped 5 rows"):
        built.train()
    assert callback.result.verdict == "safe" and "a loss other than the model's own" in callback.result.unchecked


def padded_inside(tokenizer, prompt, cue="", masked=True, counted=False):
    """Each prompt is padded to one length, and then its cue and its answer are joined to it."""
    rows = supervised(tokenizer, completions(prompt))
    width, cue = max(row["labels"].count(-100) for row in rows) + 1, tokenizer(cue, add_special_tokens=False).input_ids
    for row in rows:
        end = row["labels"].count(-100)
        gap, rest = width - end, row["input_ids"][end:]
        row["input_ids"] = row["input_ids"][:end] + [tokenizer.pad_token_id] * gap + cue + rest
        row["labels"] = [-100] * (width + len(cue)) + rest
        if masked:
            row["attention_mask"] = [1] * end + [0] * gap + [1] * (len(cue) + len(rest))
        if counted:
            row["position_ids"] = (torch.tensor(row["attention_mask"]).cumsum(0) - 1).tolist()
    return rows


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prompt": "{text} Answer:"}, ["misaligned"]),
        ({"prompt": "{text} Answer:", "masked": False}, ["misaligned"]),
        ({"prompt": "{text} Answer:", "counted": True}, ["misaligned"]),
        ({"prompt": "{text}", "cue": " Answer:"}, ["misaligned"]),
        ({"prompt": "{text}", "cue": " Answer:", "masked": False}, ["misaligned"]),
        ({"prompt": "{text}", "cue": " Answer:", "counted": True}, []),
    ],
    ids=str,
)
def test_padding_between_the_prompt_and_the_label(model, family, options, expected):
    writer, tokenizer = load(model(family))
    assert kinds(lp.audit(writer, padded_inside(tokenizer, **options), tokenizer=tokenizer)) == expected


def test_an_end_token_that_parts_the_prompt_from_the_label_is_no_padding(gpt2):
    rows = supervised(gpt2[1], completions("{text}</s>"))
    assert lp.audit(gpt2[0], rows, tokenizer=gpt2[1]).verdict == "safe"


def test_the_option_that_the_command_advises_works_when_pasted(cli, model, gpt2, tmp_path):
    rows = completions()
    rows = [
        row | {"completion": f"{row['completion']} Sure: {'yes' if at % 2 else 'no'}"} for at, row in enumerate(rows)
    ]
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in supervised(gpt2[1], rows)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ("audit", tmp_path / "rows.jsonl", "--model", model("gpt2"))
    printed, data = cli(*command), json.loads(cli(*command, "--json").stdout)
    assert (
        all(line in printed.stdout for line in (*data["notes"], *data["unchecked"])) and "note:" not in printed.stderr
    )
    (advised,) = re.findall(r'(--[a-z-]+), such as "(.*)"', data["findings"][0]["mend"])
    assert "Verdict: safe" in cli(*command, *advised).stdout
    assert "answer_after=" in lp.audit(gpt2[0], rows, tokenizer=gpt2[1]).findings[0].mend
