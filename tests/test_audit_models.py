"""The audit of encoder-decoders, of adapters with virtual tokens, and of quantized models."""

import json

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from setups import PAIRS, QUIET, completions, load, sft, supervised, trainer
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import labelprobe as lp

CLASSES = sorted({label for _, label in PAIRS})
LEAKY = "It is {label}. {text} Answer:"


def codes(audit):
    return [finding.message.code for finding in audit.findings]


def is_loss_checked(audit):
    return not any(notice.code.startswith("unchecked-loss") for notice in audit.unchecked)


@pytest.fixture(params=["t5", "bart"])
def seq2seq(request, model, tmp_path):
    """A Seq2SeqTrainer on texts, whose batches `change` may edit."""
    writer, tokenizer = load(model(request.param), AutoModelForSeq2SeqLM)

    def build(source="{text}", target="{label}", with_model=False, change=dict, adapter=None, **config):
        rows = [
            dict(tokenizer(source.format(text=text, label=label), text_target=target.format(text=text, label=label)))
            for text, label in PAIRS
        ]
        collator = DataCollatorForSeq2Seq(tokenizer, writer if with_model else None)
        adapted = get_peft_model(writer, adapter) if adapter else writer
        arguments = Seq2SeqTrainingArguments(str(tmp_path), **QUIET | config)
        data = Dataset.from_list(rows)
        return Seq2SeqTrainer(adapted, arguments, lambda rows: change(collator(rows)), data, processing_class=tokenizer)

    build.model, build.tokenizer = writer, tokenizer
    return build


@pytest.mark.parametrize("with_model", [False, True])
def test_a_label_in_the_source_is_a_leak_wherever_it_stands(seq2seq, with_model):
    found = lp.audit(seq2seq(with_model=with_model))
    assert (found.verdict, found.classes, is_loss_checked(found)) == ("safe", len(CLASSES), True)
    assert "end-token-never-a-target" not in [note.code for note in found.notes]
    for source in ("{label}: {text}", "{text} ({label})"):
        assert codes(lp.audit(seq2seq(source, with_model=with_model))) == ["marker-in-sight"]


def test_a_label_in_the_target_leaks_only_if_the_decoder_is_given_it_without_a_loss(seq2seq):
    def last_word_only(batch):
        keep = (batch["labels"] != -100).flip(1).cumsum(1).flip(1) <= 2
        return {**batch, "labels": batch["labels"].where(keep, -100)}

    assert lp.audit(seq2seq(target="It is {label}. Answer: {label}")).verdict == "safe"
    found = lp.audit(seq2seq(target="It is {label}. Answer: {label}", with_model=True, change=last_word_only))
    assert codes(found) == ["marker-in-sight"]
    assert list(found.alignment["stack"].unique()) == ["source", "target"]


@pytest.mark.parametrize("target", ["{label}", "{text}"], ids=["classes", "free-form"])
def test_a_decoder_that_is_fed_its_unshifted_targets(seq2seq, target):
    def unshifted(batch):
        labels = batch["labels"]
        return {**batch, "decoder_input_ids": labels.where(labels != -100, seq2seq.tokenizer.pad_token_id)}

    found = lp.audit(seq2seq(target=target, change=unshifted))
    assert (found.verdict, codes(found)) == ("leak", ["decoder-fed-targets"])
    in_the_loss = seq2seq(target=target)
    assert lp.audit(in_the_loss).verdict == "safe"
    in_the_loss.compute_loss = lambda model, inputs, **_: model(**unshifted(inputs)).loss
    assert codes(lp.audit(in_the_loss)) == ["decoder-fed-targets"]


def test_other_faults_of_an_encoder_decoder(seq2seq):
    def twice(batch):
        return {
            **batch,
            "decoder_input_ids": seq2seq.model.prepare_decoder_input_ids_from_labels(batch["decoder_input_ids"]),
        }

    def padded(batch):
        return {**batch, "labels": batch["labels"].where(batch["labels"] != -100, seq2seq.tokenizer.pad_token_id)}

    assert codes(lp.audit(seq2seq(target="{text}", with_model=True, change=twice))) == ["decoder-inputs-shifted-twice"]
    assert codes(lp.audit(seq2seq(target="{text}", change=padded))) == ["loss-on-padding"]
    unmasked = seq2seq(change=lambda batch: {key: batch[key] for key in ("input_ids", "labels")})
    assert codes(lp.audit(unmasked)) == ["moves-with-padding"]
    shifting = seq2seq(with_model=True)
    shifting.compute_loss_func = lambda out, labels, **_: cross_entropy(out.logits[:, :-1].mT, labels[:, 1:])
    assert codes(lp.audit(shifting)) == ["loss-shifts-twice"]
    shifting.compute_loss_func = lambda out, labels, **_: cross_entropy(out.logits[:, :1].mT, labels[:, :1])
    assert lp.audit(shifting).verdict == "safe"


def test_with_label_smoothing_the_decoder_gets_its_target_only_if_the_collator_has_the_model(seq2seq):
    assert lp.audit(seq2seq(with_model=True, label_smoothing_factor=0.1)).verdict == "safe"
    expected = {"bart": "decoder-fed-other", "t5": "decoder-fed-nothing"}[seq2seq.model.config.model_type]
    assert codes(lp.audit(seq2seq(label_smoothing_factor=0.1))) == [expected]


@pytest.mark.parametrize(("prefix", "expected"), [("Sort this text: ", []), ("", ["prompts-begin-differently"])])
def test_sources_at_inference_must_have_the_prefix(seq2seq, prefix, expected):
    served = seq2seq.tokenizer([prefix + text for text, _ in PAIRS], padding=True)
    assert codes(lp.audit(seq2seq("Sort this text: {text}"), eval_batches=served)) == expected


@pytest.mark.parametrize("label_in", ["source", "target"])
@pytest.mark.parametrize("family", tiny.TWO_STACKS)
def test_the_command_agrees_with_the_verdict_on_exported_cases(cli, model, tmp_path, family, label_in):
    options = {"head": "voc", "label_in": label_in, "cases": [0, 1, 8], "train_per_class": 10}
    preview = lp.perturb(model=model(family), export=tmp_path, **options)
    for layout, expected in zip(preview.verdicts.layout, preview.verdicts.verdict, strict=True):
        (train,) = tmp_path.glob(f"*/*/{layout}/train.jsonl")
        served = ("--eval", train.with_name("test.jsonl")) if layout == "excl" else ()
        result = cli("audit", train, "--model", model(family), "--json", *served, status=int(expected == "leak"))
        assert json.loads(result.stdout)["verdict"] == expected.replace("mismatch", "safe"), layout


def virtual(kind, task="CAUSAL_LM"):
    return kind(task_type=task, num_virtual_tokens=5)


@pytest.mark.parametrize("kind", [PromptTuningConfig, PrefixTuningConfig])
def test_an_encoder_decoder_with_virtual_tokens(seq2seq, kind):
    found = lp.audit(seq2seq(adapter=virtual(kind, "SEQ_2_SEQ_LM")))
    assert (found.verdict, is_loss_checked(found)) == ("safe", True)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", [PromptTuningConfig, PrefixTuningConfig])
def test_a_decoder_with_virtual_tokens(model, tmp_path, kind):
    found = lp.audit(sft(model("llama"), completions(), tmp_path, virtual(kind)))
    assert (found.verdict, is_loss_checked(found)) == ("safe", True)
    gpt2, tokenizer = load(model("gpt2"))
    adapted = get_peft_model(gpt2, virtual(kind))

    def audited(prompt, collator):
        return lp.audit(trainer(adapted, tokenizer, supervised(tokenizer, completions(prompt)), tmp_path, collator))

    found = audited(LEAKY, DataCollatorForSeq2Seq(tokenizer))
    assert (codes(found), is_loss_checked(found)) == (["marker-in-sight"], True)
    assert codes(audited("{text} Answer:", DataCollatorWithFlattening())) == ["cross-talk"]


def test_a_loss_that_forgets_the_virtual_tokens(model, tmp_path):
    llama, tokenizer = load(model("llama"))
    adapted, rows = get_peft_model(llama, virtual(PromptTuningConfig)), supervised(tokenizer, completions())
    tokenizer.padding_side = "right"
    built = trainer(adapted, tokenizer, rows, tmp_path, DataCollatorForSeq2Seq(tokenizer))
    built.compute_loss_func = lambda out, labels, **_: cross_entropy(out.logits[:, 5:-1].mT, labels[:, 1:])
    assert is_loss_checked(found := lp.audit(built)) and found.verdict == "safe"
    built.compute_loss_func = lambda out, labels, **_: cross_entropy(out.logits[:, :-6].mT, labels[:, 1:])
    (finding,) = lp.audit(built).findings
    assert finding.kind == "misaligned" and "virtual tokens" in finding.mend


@pytest.mark.parametrize(
    ("family", "side", "expected"),
    [("bert", "right", []), ("llama", "left", ["moves-with-padding"]), ("llama", "right", ["pools-at-padding"])],
)
def test_a_classifier_with_virtual_tokens(model, tmp_path, family, side, expected):
    classifier, tokenizer = load(model(family), AutoModelForSequenceClassification, num_labels=len(CLASSES))
    tokenizer.padding_side = side
    rows = [{**tokenizer(text), "labels": CLASSES.index(name)} for text, name in PAIRS]
    adapted = get_peft_model(classifier, virtual(PromptTuningConfig, "SEQ_CLS"))
    assert codes(lp.audit(trainer(adapted, tokenizer, rows, tmp_path))) == expected


def test_a_4_bit_model_is_audited_and_left_as_it_was(model, tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = tiny.save_model("llama", tmp_path / "wide", hidden_size=64, intermediate_size=64)
    quantizing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    llama, tokenizer = load(folder, quantization_config=quantizing)
    llama.save_pretrained(saved := tmp_path / "saved")
    tokenizer.save_pretrained(saved)
    adapted = get_peft_model(llama, LoraConfig(task_type="CAUSAL_LM"))
    for module in adapted.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # As on a CPU where inference repacks the weights.
            module.support_avx512bf16_for_cpu = True
    before = [(weight.data_ptr(), weight.data.clone()) for weight in adapted.parameters()]
    rows = supervised(tokenizer, completions())
    found = lp.audit(trainer(adapted, tokenizer, rows, tmp_path, DataCollatorForSeq2Seq(tokenizer)))
    assert (found.verdict, is_loss_checked(found)) == ("safe", True)
    for (address, values), weight in zip(before, adapted.parameters(), strict=True):
        assert weight.data_ptr() == address and torch.equal(weight.data, values)
    assert lp.audit(str(saved), supervised(tokenizer, completions(LEAKY))).verdict == "leak"


def test_a_model_given_by_name_runs_in_its_own_dtype(model, tmp_path):
    llama, tokenizer = load(model("llama"), dtype=torch.bfloat16)
    llama.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    seen = set()

    def keep(module, *_):
        seen.update(weight.dtype for weight in module.parameters())

    with torch.nn.modules.module.register_module_forward_hook(keep):
        assert lp.audit(str(tmp_path), supervised(tokenizer, completions())).verdict == "safe"
    assert seen == {torch.bfloat16}
