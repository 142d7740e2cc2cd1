"""`--quantize 4bit`, against the same model under plain Transformers, bitsandbytes and PEFT."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from test_forward import assert_parity
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import labelprobe as lp
from labelprobe.models import devices, kernels
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import Classifier

SHORT = {"epochs": 1, "lora_dropout": 0, "probe_rows": 2, "dtype": "float32", "device": "cpu", "progress": False}


@pytest.mark.parametrize(("family", "method"), [("gpt2", "lora"), ("llama", "lora"), ("llama", "ia3")])
def test_gradients_pass_through_four_bit_weights(planned, task, monkeypatch, family, method):
    # On such a CPU, bitsandbytes would repack the weights for a kernel that has no backward pass.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    plan, _, pretrained = planned(family, 1, method=method)
    backbone = Backbone(pretrained, torch.device("cpu"), torch.float32, quantize="4bit")
    assert {module.weight.dtype for module in backbone.layer_maps.values()} == {torch.uint8}
    built = Classifier(backbone, plan.spec, plan.prompt, 64)
    for parameter in built.parameters().values():
        parameter.data += 0.02 * torch.randn_like(parameter)
    assert built.fast
    assert_parity(built, task)


def test_the_adapter_gives_its_scores_on_the_model_as_qlora_loads_it(model, task, tmp_path, no_report):
    run = lp.perturb(task, model=model("llama"), quantize="4bit", cases=[1], out=tmp_path, **SHORT).get(case=1)
    text, stored = task.splits["test"].texts[0], run.table("predictions", "test").scores[0]
    np.testing.assert_allclose(lp.predict(run, [text], device="cpu").filter(like="score_").iloc[0], stored, atol=1e-3)
    built = lp.load_classifier(run, device="cpu")
    (encoded,) = built.encode([text])

    def scores(**options):
        plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model("llama"), **options), run.weights)
        return plain.train()(torch.tensor([encoded.ids])).logits[0, encoded.last_read, built.label_tokens].detach()

    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    np.testing.assert_allclose(scores(quantization_config=four_bits, device_map="cpu"), stored, atol=1e-3)
    assert not np.allclose(scores(), stored, atol=1e-2)


@torch.no_grad()
def test_four_bits_in_bfloat16_on_a_cpu_with_no_such_product(planned, monkeypatch):
    monkeypatch.setattr(kernels, "multiplies", lambda dtype: dtype == torch.float32)
    backbone = Backbone(planned("qwen2").pretrained, torch.device("cpu"), torch.bfloat16, quantize="4bit")
    layer, states = backbone.model.model.layers[0].self_attn.q_proj, torch.randn(3, 32).bfloat16()
    layer.bias.normal_()
    torch.testing.assert_close(backbone.faster_linear()[layer](states), layer(states), atol=0.05, rtol=0.02)
    assert layer.compute_dtype == torch.bfloat16


def test_what_cannot_be_quantized(model, task, tmp_path, monkeypatch):
    settings = {"model": model("gpt2"), "quantize": "4bit", "cases": [], "out": tmp_path, **SHORT}
    with pytest.raises(lp.InputError, match="cannot train quantized"):
        lp.perturb(task, method="full", **settings)
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    with pytest.raises(lp.InputError, match=r"pip install 'labelprobe\[quantize\]'"):
        lp.perturb(task, **settings | {"model": model("qwen2")})
