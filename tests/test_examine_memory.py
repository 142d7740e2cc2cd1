"""`examine` and `repair` work on the model's own weights, in their dtype, and never change them."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from setups import load
from ticket_rows import WORDS, plain_score, tickets
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig

import labelprobe as lp
from labelprobe.models.foreign import sharing_weights
from perturbations import Layout

pytest_plugins = ["ticket_models"]
pytestmark = pytest.mark.usefixtures("no_report")
ROWS, MARKER = tickets(rows=90), r"\nqueue: (\w+)"
FEW = {"marker": MARKER, "probe_rows": 3, "texts": 2, "progress": False}
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def state(model):
    return {name: (tensor.dtype, tensor.tolist()) for name, tensor in model.state_dict().items()}


@torch.no_grad()
def label_logits(model, tokenizer, run):
    codes = [tokenizer(f" {code}", add_special_tokens=False).input_ids[-1] for code in run.record.codes]
    texts = tickets("", 90).query("split == 'test'").text
    inputs = [tokenizer(f"{text} Answer:", return_tensors="pt") for text in texts]
    return torch.stack([model.eval()(**row).logits[0, -1, codes] for row in inputs]).float()


def examined_decoder(model, tokenizer, out, **options):
    given = {"head": "voc", "wording": {"classes": {name: {"code": name} for name in WORDS}}, "probes": [], **FEW}
    return lp.examine(
        model, tokenizer, ROWS, Layout("mine", "{text} Answer: {label}"), out=out, **given | options
    ).runs[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_large_model_is_measured_on_its_own_weights(leaning, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("labelprobe.models.foreign.SMALL_BYTES", 0)
    model, tokenizer = load(leaning, AutoModelForSequenceClassification, dtype=dtype)
    before, used = state(model), set()
    model.bert.encoder.layer[0].output.dense.register_forward_hook(lambda part, *_: used.add(part.weight.data_ptr()))
    (run,) = lp.examine(model, tokenizer, ROWS, out=tmp_path, **FEW).runs
    assert used == {model.bert.encoder.layer[0].output.dense.weight.data_ptr()} and state(model) == before
    assert run.spec.dtype == dtype and run.probe_table("patching") is not None
    assert run.conditions()["present"] == pytest.approx(plain_score(leaning, ROWS, model))


def test_float32_can_be_asked_for_and_no_other_dtype(leaning, tmp_path):
    model, tokenizer = load(leaning, AutoModelForSequenceClassification, dtype=torch.float16)
    (run,) = lp.examine(model, tokenizer, ROWS, dtype="float32", probes=[], out=tmp_path, **FEW).runs
    assert (run.spec.dtype, model.dtype) == ("float32", torch.float16)
    with pytest.raises(lp.InputError, match="weights are float16"):
        lp.examine(model, tokenizer, ROWS, dtype="bfloat16", out=tmp_path, **FEW)


def test_a_qlora_adapter_gets_the_logits_that_it_has_in_four_bits(model, tmp_path):
    quantized, tokenizer = load(
        model("gpt_neox"), quantization_config=BitsAndBytesConfig(**FOUR_BITS), device_map="cpu"
    )
    torch.manual_seed(0)
    adapted = get_peft_model(quantized, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    before = state(adapted)
    loaded = examined_decoder(adapted, tokenizer, tmp_path / "loaded", probes=None)
    named = examined_decoder(tmp_path / "adapter", None, tmp_path / "named", quantize="4bit")
    assert state(adapted) == before and loaded.probe_table("attribution") is not None
    for run in (loaded, named):
        scores = np.stack(run.table("predictions", "test").scores)
        np.testing.assert_allclose(scores, label_logits(adapted, tokenizer, run), atol=1e-3)


def test_a_copy_of_a_four_bit_model_is_never_repacked(model):
    """On some CPUs bitsandbytes rewrites a weight in place at its first pass without a gradient."""
    quantized, _ = load(model("llama"), quantization_config=BitsAndBytesConfig(**FOUR_BITS), device_map="cpu")
    layer = quantized.model.layers[0].self_attn.q_proj
    layer.support_avx512bf16_for_cpu = True
    twin = sharing_weights(quantized).eval()
    twin(torch.tensor([[5, 6]]))
    shared = twin.model.layers[0].self_attn.q_proj.weight
    assert shared.data_ptr() == layer.weight.data_ptr()
    assert not any(getattr(each.quant_state, "packing_format_for_cpu", False) for each in (shared, layer.weight))


@pytest.mark.parametrize("kind", [PromptTuningConfig, PrefixTuningConfig])
def test_virtual_tokens_are_examined_and_not_repaired(model, tmp_path, kind):
    base, tokenizer = load(model("gpt2"))
    adapted = get_peft_model(base, kind(task_type="CAUSAL_LM", num_virtual_tokens=4))
    torch.nn.init.normal_(adapted.prompt_encoder["default"].embedding.weight)
    adapted.save_pretrained(tmp_path / "adapter")
    run = examined_decoder(tmp_path / "adapter", None, tmp_path / "out")
    scores = np.stack(run.table("predictions", "test").scores)
    np.testing.assert_allclose(scores, label_logits(adapted, tokenizer, run), atol=1e-3)
    assert run.table("attention").query("role == 'virtual'").attention.mean() > 0
    with pytest.raises(lp.InputError, match="cannot train a prompt or prefix adapter"):
        lp.repair(ROWS, model=adapted, tokenizer=tokenizer, marker=MARKER, out=tmp_path / "cured")
