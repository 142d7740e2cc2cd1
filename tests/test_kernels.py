"""The stand-ins against the modules that they stand in for, whichever of them this CPU would take."""

from unittest import mock

import numpy as np
import pytest
import torch
from test_forward import assert_parity, close, gradients, training_batch

import labelprobe as lp
from labelprobe.models import backbone, kernels
from labelprobe.models.training import Fit
from labelprobe.probing import PROBES
from labelprobe.probing.bench import Bench
from labelprobe.probing.bridge import Bridge
from labelprobe.probing.probe import ProbeOptions


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="oneDNN's x86 kernels")
@pytest.mark.parametrize("most", [0, 2**28])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_onednn_with_copies_and_without(classifier, task, monkeypatch, family, most):
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: True)
    monkeypatch.setattr(kernels, "MOST_PREPACKED_BYTES", most)
    built = classifier(family, 1)
    assert built.fast
    assert_parity(built, task)
    assert {bool(product._packed) for product in built.backbone.faster_linear().values()} == {bool(most)}


def test_a_product_in_blocks_is_the_float32_one(monkeypatch):
    monkeypatch.setattr(kernels, "CPU_BLOCK", 30)
    states, weight = torch.randn(2, 5, 8, requires_grad=True), torch.randn(11, 8).bfloat16()
    found, expected = kernels.float32_product(states, weight), states @ weight.float().T
    slopes = [torch.autograd.grad(product.square().sum(), states) for product in (found, expected)]
    torch.testing.assert_close((found, slopes[0]), (expected, slopes[1]))


@pytest.mark.parametrize("multiplies", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_bfloat16_gradients_are_near_those_of_float32(classifier, task, monkeypatch, family, multiplies):
    for module in (kernels, backbone):
        monkeypatch.setattr(module, "multiplies", lambda dtype: multiplies or dtype == torch.float32)
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: False)
    found = []
    for dtype in ("bfloat16", "float32"):
        built = classifier(family, 1, dtype=dtype)
        with built.packed():
            found.append(torch.cat([g.flatten() for g in gradients(built, built.loss(*training_batch(built, task)))]))
    assert found[0].dtype == torch.float32 and torch.cosine_similarity(*found, dim=0) > 0.98


def test_hooks_are_called_beneath_stand_ins_which_leave_no_trace(classifier, task):
    built, calls = classifier("gpt2", dtype="bfloat16"), []
    built.backbone.model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda *_: calls.append(1))
    with built.packed():
        built.scores(training_batch(built, task)[0])
    assert calls == [1] and not any("forward" in vars(module) for module in built.model.modules())


def test_a_cpu_splits_a_batch_whose_activations_would_outgrow_the_weights(classifier, task, monkeypatch):
    def held_and_gradients():
        built, held = classifier("llama", 1, lora_dropout=0, batch_size=18), [{}]
        weights = {parameter.untyped_storage().data_ptr() for parameter in built.model.parameters()}
        built.backbone.embeddings[0].register_forward_hook(lambda *_: held.append({}))

        def note(tensor):
            if (storage := tensor.untyped_storage()).data_ptr() not in weights:
                held[-1][storage.data_ptr()] = storage.nbytes()
            return tensor

        with (fit := Fit(built, task)).training(), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
            fit.step()
        return max(sum(sizes.values()) for sizes in held), [p.grad for p in fit.parameters.values()]

    whole, expected = held_and_gradients()
    monkeypatch.setattr(backbone, "LEAST_ACTIVATION_BYTES", whole / 4)
    most, found = held_and_gradients()
    assert most < whole / 3
    close(found, expected)


@pytest.mark.parametrize("probe", ["attribution", "patching"])
def test_a_probe_holds_the_activations_of_fewer_tokens_in_a_large_model(model, task, tmp_path, no_report, probe):
    def table_and_held(tokens):
        bench, held = Bench(run, ProbeOptions()), [0]
        bench.classifier.backbone.gradient_tokens = tokens
        with torch.no_grad(), mock.patch.object(Bridge, "record", autospec=True, side_effect=Bridge.record) as record:
            bench.classifier.backbone.embeddings[0].register_forward_hook(
                lambda _, ids, __: held.append(ids[0].numel() * torch.is_grad_enabled())
            )
            table = PROBES[probe].measure(bench, 4)
        held += [sum(len(encoded.ids) for encoded in call.args[2]) for call in record.call_args_list[1:]]
        return table.groupby([column for column in ("part", "role", "measure") if column in table]).value.sum(), max(
            held
        )

    run = lp.perturb(task, model=model("llama"), cases=[1], epochs=1, out=tmp_path, progress=False).get(case=1)
    (whole, most), (split, fewer) = table_and_held(10**6), table_and_held(90)
    assert fewer <= 90 < most
    np.testing.assert_allclose(split, whole, atol=1e-3)
