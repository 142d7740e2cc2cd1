"""What only rounding moves in 16 bits is no fault, however far it moves, and a fault is still found beside it."""

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from setups import completions, load, supervised, trainer
from test_examine_memory import FEW, FOUR_BITS, ROWS, examined_decoder, label_logits, state
from test_served import NAMES, PLAIN, Unmasked
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig, DataCollatorForSeq2Seq

import labelprobe as lp
from labelprobe.models.rounding import beyond_rounding, computing_in_float32

pytestmark = pytest.mark.usefixtures("no_report")
IDS = torch.arange(5, 25)[None]


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr("labelprobe.models.foreign.SMALL_BYTES", 0)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its layers magnify rounding, as those of a model of billions of parameters do."""
    shape = {"num_hidden_layers": 10, "hidden_size": 64, "initializer_range": 0.5}
    folder = tiny.save_model("qwen2", tmp_path_factory.mktemp("deep"), **shape)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@torch.no_grad()
def test_transformers_differs_from_itself_on_the_deep_model(deep):
    eager, fused = (load(deep, attn_implementation=name)[0](IDS).logits.float() for name in ("eager", "sdpa"))
    assert (eager - fused).norm() > 0.05 * fused.norm()


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "bart"])
@torch.no_grad()
def test_a_bfloat16_model_computes_as_its_float32_copy(model, family):
    two_stacks = family in tiny.TWO_STACKS
    narrow, _ = load(model(family), AutoModelForSeq2SeqLM if two_stacks else AutoModelForCausalLM, dtype=torch.bfloat16)
    inputs, before = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if two_stacks else {}), state(narrow)
    rounded = narrow(**inputs).logits
    with computing_in_float32(narrow), torch.autocast("cpu"):
        found = narrow(**inputs).logits
    assert state(narrow) == before and torch.equal(narrow(**inputs).logits, rounded)
    torch.testing.assert_close(found, narrow.float()(**inputs).logits, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_so_does_a_four_bit_one(deep):
    def quantized(dtype):
        four_bits = BitsAndBytesConfig(**FOUR_BITS, bnb_4bit_compute_dtype=dtype)
        return load(deep, dtype=dtype, quantization_config=four_bits, device_map="cpu")[0].train()

    with computing_in_float32(narrow := quantized(torch.bfloat16)):
        found = narrow(IDS).logits
    torch.testing.assert_close(found, quantized(torch.float32)(IDS).logits, atol=1e-2, rtol=1e-3)
    assert narrow.model.layers[0].mlp.up_proj.compute_dtype == torch.bfloat16


@pytest.mark.parametrize("error", [RuntimeError, lp.InputError])
def test_a_difference_stands_if_float32_cannot_be_tried(model, error):
    def differs():
        if next(tries):
            raise error("FlashAttention only supports fp16 and bf16")
        return "a difference"

    tries = iter([0, 1])
    assert beyond_rounding(differs, computing_in_float32(load(model("gpt2"))[0])) == "a difference"


def test_a_deep_model_with_an_adapter_is_examined_with_every_probe(deep, tmp_path):
    base, tokenizer = load(deep)
    torch.manual_seed(0)
    adapted = get_peft_model(base, LoraConfig(init_lora_weights=False))
    run = examined_decoder(adapted, tokenizer, tmp_path, probes=["knockout", "logit_lens", "patching"], eval_rows=90)
    assert run.spec.dtype == "bfloat16" and run.skipped_probes() == []
    ours, plain = np.stack(run.table("predictions", "test").scores), label_logits(adapted, tokenizer, run).numpy()
    exact = label_logits(adapted.float(), tokenizer, run).numpy()
    assert np.abs(ours - exact).mean() < 1.5 * np.abs(plain - exact).mean()


@pytest.mark.parametrize("method", ["lora", "prompt", "prefix"])
def test_a_deep_model_trains_on_the_fast_path(deep, task, tmp_path, monkeypatch, method):
    if method == "lora":  # The packed pass and the padded one then sum in different orders, as on a GPU.
        monkeypatch.setattr("labelprobe.models.backbone.multiplies", lambda _: True)
    settings = {"dtype": "bfloat16", "epochs": 1, "probe_rows": 2, "device": "cpu", "progress": False}
    (run,) = lp.perturb(task, model=deep, method=method, cases=[], out=tmp_path, **settings).runs
    assert run.record.fitting.plain_reason == ""


def test_a_deep_model_does_not_seem_to_move_with_its_padding(deep, tmp_path):
    own, tokenizer = load(deep, attn_implementation="sdpa")
    tokenizer.padding_side = "left"
    rows = supervised(tokenizer, completions())
    audit = lp.audit(trainer(own, tokenizer, rows, tmp_path, DataCollatorForSeq2Seq(tokenizer)))
    assert audit.verdict == "safe", audit


def test_a_model_that_ignores_its_mask_is_refused_in_bfloat16_too(model, tmp_path):
    own, tokenizer = load(model("bert"), Unmasked, id2label=NAMES, dtype=torch.bfloat16)
    rows = ROWS.assign(text=["a " * (at % 7) + text for at, text in enumerate(ROWS.text)])
    with pytest.raises(lp.InputError, match="changes with padding"):
        lp.examine(own, tokenizer, rows, PLAIN, out=tmp_path, **FEW)
