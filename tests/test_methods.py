"""Each way to train: its gradients, its files, and what it leaves of the backbone."""

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from test_forward import assert_parity, close, gradients, own_scores, training_batch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import labelprobe as lp
from labelprobe.models.training import Fit, State

SHORT = {"epochs": 1, "batch_size": 6, "probe_rows": 3, "progress": False}


@pytest.mark.parametrize("head", ["lab", "voc"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "distilbert"])
@pytest.mark.parametrize("method", ["dora", "ia3", "head"])
def test_adapters_get_the_gradients_of_the_plain_pass(classifier, task, method, family, head):
    built = classifier(family, 1, head=head, method=method)
    for parameter in built.parameters().values():
        parameter.data += 0.02 * torch.randn_like(parameter)
    assert built.fast
    assert_parity(built, task)


@pytest.mark.parametrize("family", ["gpt2", "llama", "distilbert"])
def test_full_gives_every_weight_the_gradient_of_the_plain_pass(classifier, task, family):
    built = classifier(family, 1, method="full", instruction="list")
    batch, gold = training_batch(built, task)
    expected = torch.nn.functional.cross_entropy(own_scores(built, batch)[:, 0], gold[:, 0], reduction="sum")
    with built.packed():
        found = gradients(built, built.loss(batch, gold))
    close(found, gradients(built, expected))
    assert built.fast and len(found) == len(list(built.model.parameters()))
    assert all(gradient.abs().max() > 0 for gradient in found if gradient.ndim > 1)


@pytest.mark.parametrize(("family", "head"), [("gpt2", "voc"), ("bert", "voc"), ("bert", "lab")])
@pytest.mark.parametrize("method", ["lora", "dora", "ia3", "full", "head"])
def test_stored_weights_give_the_scores_with_no_code_of_ours(model, task, tmp_path, no_report, method, family, head):
    run = lp.perturb(
        task, model=model(family), head=head, method=method, cases=[], lr=1e-2, out=tmp_path, **SHORT
    ).get()
    auto = AutoModelForCausalLM if family == "gpt2" else AutoModelForMaskedLM
    plain = auto.from_pretrained(run.weights if method == "full" else model(family)).eval()
    tokenizer = AutoTokenizer.from_pretrained(run.weights if method == "full" else model(family))
    if (run.weights / "adapter_config.json").exists():
        PeftModel.from_pretrained(plain, run.weights)
    text = task.splits["test"].texts[0]
    if head == "lab":
        layer, hidden = (
            load_file(run.weights / "head.safetensors"),
            plain.base_model(**tokenizer(text, return_tensors="pt")),
        )
        scores = layer["weight"] @ hidden.last_hidden_state[0, 0] + layer["bias"]
    else:
        inputs = tokenizer(f"{text} The predicted category is:{' [MASK]' * (family == 'bert')}", return_tensors="pt")
        scores = plain(**inputs).logits[0, -1 - (family == "bert"), [token for (token,) in run.record.prompt.targets]]
    stored = run.table("predictions", "test").scores[0]
    np.testing.assert_allclose(scores.detach(), stored, atol=1e-3)
    np.testing.assert_allclose(lp.predict(run, [text]).filter(like="score_").iloc[0], stored, atol=1e-3)
    assert run.curves.validation_loss.nunique() > 1


def test_no_method_leaves_a_trace_on_the_next_run(model, task, tmp_path, no_report):
    def scores(method, out):
        run = lp.perturb(task, model=model("gpt2"), method=method, cases=[1], out=tmp_path / out, **SHORT).get(case=1)
        return np.stack(run.table("predictions").scores).tolist(), run.record.measures[
            "test"
        ].label_attention_pretrained

    first = scores("lora", "first")
    others = [scores(method, method) for method in ("full", "head", "ia3", "dora", "frozen")]
    scores("prompt", "prompt"), scores("prefix", "prefix")
    assert scores("lora", "again") == first
    assert all(own != first[0] and before == pytest.approx(first[1]) for own, before in others)


def test_a_method_has_its_own_rate_unless_one_is_given(planned):
    assert [planned("gpt2", method=method).plan.spec.lr for method in ("lora", "full")] == [1e-3, 5e-5]
    given, own = planned("gpt2", method="full", lr=1e-3).plan, planned("gpt2", method="full", lora_rank=2).plan
    assert given.spec.lr == 1e-3 and given.key != own.key == planned("gpt2", method="full").plan.key
    with pytest.raises(lp.InputError, match=r'no method "qlora".*"ia3"'):
        planned("gpt2", method="qlora")
    with pytest.raises(lp.InputError, match="trains in float32"):
        planned("gpt2", method="full", dtype="bfloat16")


def test_full_resumes_to_the_same_weights(classifier, task):
    def fresh():
        return classifier("gpt2", method="full", head="lab", epochs=1, batch_size=4)

    saved = []
    expected = Fit(fresh(), task).run(on_checkpoint=lambda state: saved.append(state.to_bytes()))
    resumed = Fit(fresh(), task, State.from_bytes(saved[0])).run()
    assert all(torch.equal(resumed.last[name], weight) for name, weight in expected.last.items())


@pytest.mark.parametrize("method", ["full", "head", "ia3"])
def test_the_deeper_probes_take_any_method(model, task, tmp_path, no_report, method):
    lp.perturb(task, model=model("gpt2"), method=method, cases=[1], lr=1e-2, out=tmp_path, **SHORT)
    run = lp.probe(tmp_path, probes=["patching", "linear_probe", "onset"], texts=2, onset_steps=1).get(case=1)
    assert run.skipped_probes() == []
    assert set(run.probe_table("linear_probe").model) == {"trained", "pretrained"}


def test_frozen_takes_no_step_and_gives_the_pretrained_models_scores(model, task, tmp_path, no_report):
    run = lp.perturb(task, model=model("gpt2"), method="frozen", shots=3, cases=[], out=tmp_path, **SHORT).get()
    assert run.record.fitting.steps == 0 and run.curves.empty
    built, text = lp.load_classifier(run), task.splits["test"].texts[0]
    (encoded,) = built.encode([text])
    logits = AutoModelForCausalLM.from_pretrained(model("gpt2"))(torch.tensor([encoded.ids])).logits
    expected = logits[0, encoded.last_read, built.label_tokens].detach()
    np.testing.assert_allclose(run.table("predictions", "test").scores[0], expected, atol=1e-3)
    with pytest.raises(lp.InputError, match="would leave random"):
        lp.perturb(task, model=model("gpt2"), method="frozen", head="lab", cases=[], out=tmp_path, **SHORT)


def test_a_merged_copy_shares_only_the_weights_that_no_adapter_changes(classifier, task):
    built = classifier("llama", 1)
    batch, _ = training_batch(built, task)
    before, merged = built.scores(batch), built.method.merged()
    held = {parameter.data_ptr() for parameter in built.model.parameters()}
    copied = {name.split(".")[-2] for name, p in merged.named_parameters() if p.data_ptr() not in held}
    assert copied == {"q_proj", "v_proj"}
    assert torch.equal(built.scores(batch), before)
    close(merged(torch.tensor([batch[0].ids])).logits[0, batch[0].last_read, built.label_tokens], before[0, 0])
