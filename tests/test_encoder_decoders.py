"""Encoder-decoders against their own forward pass, one row at a time."""

import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from test_forward import close, gradients, training_batch
from test_generation import REPLY, reasoned  # noqa: F401
from torch.nn.functional import cross_entropy
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import labelprobe as lp
from labelprobe.experiments.plan import plan_runs
from labelprobe.models.backbone import Backbone, find_layers
from labelprobe.models.classifier import Classifier, score_all
from labelprobe.models.generation import generate
from labelprobe.models.training import Fit

FAMILIES = list(tiny.TWO_STACKS)


def own_pass(model, encoded, **options):
    ids = torch.tensor([encoded.ids])
    return model(input_ids=ids[:, : encoded.target], decoder_input_ids=ids[:, encoded.target :], **options)


def own_scores(built, encoded):
    output, reads = (
        own_pass(built.model, encoded, output_hidden_states=True),
        np.subtract(encoded.reads, encoded.target),
    )
    if built.head is not None:
        return built.head(output.decoder_hidden_states[-1][0, reads[0]].mean(dim=0))[None]
    return output.logits[0, reads[:, 0]][:, built.label_tokens]


def own_loss(built, encoded, target):
    """Transformers shifts the labels itself. BART's begin with its start token, which is forced and not scored."""
    opening = built.vocabulary.target_opening[1:]
    source, labels = torch.tensor([encoded.ids[: encoded.target]]), torch.tensor([[*opening, *target]])
    logits = built.model(input_ids=source, labels=labels).logits[0, len(opening) :]
    return cross_entropy(logits, torch.tensor(target), reduction="sum")


@pytest.mark.parametrize("settings", [{"case": None}, {"case": 1}, {"case": 8, "label_in": "target"}])
@pytest.mark.parametrize("instruction", ["none", "list"])
@pytest.mark.parametrize("head", ["lab", "voc"])
@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_gradients_are_the_models_own(classifier, task, family, head, instruction, settings):
    built = classifier(family, head=head, instruction=instruction, **settings)
    if family == "bart":
        built.backbone.model.final_logits_bias.normal_()
    batch, gold = training_batch(built, task)
    expected = torch.stack([own_scores(built, encoded) for encoded in batch])
    with built.packed():
        close(built.scores(batch), expected)
        found = gradients(built, built.loss(batch, gold))
    close(found, gradients(built, cross_entropy(expected[:, 0], gold[:, 0], reduction="sum")))
    adapted = {name for name, gradient in zip(built.parameters(), found, strict=True) if gradient.any()}
    assert all(any(stack in name for name in adapted) for stack in ("encoder.", "decoder."))


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_are_scored_as_labels_and_each_source_is_encoded_once(classifier, task, family):
    built = classifier(family, head="answer")
    batch, gold = training_batch(built, task)
    expected = torch.stack([torch.stack([-own_loss(built, e, ids) for ids in built.prompt.targets]) for e in batch])
    with built.packed():
        found = gradients(built, built.loss(batch, gold))
    close(found, gradients(built, -expected.gather(1, gold).sum()))
    rows = []
    built.backbone.encoder_layers[0].register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    close(torch.from_numpy(score_all(built, batch).scores[:, 0]), expected)
    assert sum(rows) == len(batch)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_is_the_target(classifier, reasoned, family):  # noqa: F811
    built = classifier(family, data=reasoned, layout=REPLY, head="answer")
    split = reasoned.keeping(["note"]).splits["train"].take(range(7))
    batch = built.as_trained(split.examples)
    expected = sum(own_loss(built, encoded, encoded.ids[encoded.reply :]) for encoded in batch)
    with built.packed():
        found = built.loss(batch, torch.tensor(split.targets))
    close((found, gradients(built, found)), (expected, gradients(built, expected)))


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_is_cross_attention_and_then_self_attention(classifier, task, family):
    built = classifier(family, 8, label_in="target")
    batch, _ = training_batch(built, task)
    for weights, encoded in zip(built.attention(batch), batch, strict=True):
        with built.backbone.attention("eager"):
            output = own_pass(built.model, encoded, output_attentions=True)
        expected = torch.cat([torch.cat(output.cross_attentions), torch.cat(output.decoder_attentions)], dim=-1)
        close(weights[..., : len(encoded.ids)], expected[:, :, encoded.last_read - encoded.target])
    assert len(find_layers(built.backbone.model)) == len(built.backbone.attending_layers) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_gradient_checkpointing_changes_no_gradient(classifier, task, family):
    found = []
    for recomputes in (False, True):
        built = classifier(family, 1, gradient_checkpointing=recomputes)
        with (fit := Fit(built, task)).training():
            built.model.eval()  # Without dropout, but with the layers in the mode in which they are recomputed.
            for layer in (*built.backbone.encoder_layers, *find_layers(built.backbone.model)):
                layer.training, layer.dropout, layer.activation_dropout = True, 0.0, 0.0
            fit.step()
        found.append([parameter.grad for parameter in fit.parameters.values()])
    close(*found)


def test_padding_is_left_out_of_the_linear_maps(classifier):
    built = classifier("t5")
    batch, seen = built.encode(["Fry", "Fry the onions in butter until they are soft and golden", "Boil it"]), []
    widening = built.backbone.encoder_layers[0].layer[-1].DenseReluDense.wi
    widening.register_forward_hook(lambda _, __, output: seen.append(int(output.any(dim=-1).sum())))
    score_all(built, batch)
    assert seen == [sum(encoded.target for encoded in batch)]


@pytest.mark.parametrize("method", ["lora", "dora", "ia3", "head", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_stored_weights_give_the_scores_with_no_code_of_ours(model, task, tmp_path, no_report, family, method):
    settings = {"epochs": 1, "batch_size": 9, "probe_rows": 2, "lr": 1e-2, "progress": False}
    run = lp.perturb(task, model=model(family), method=method, cases=[], out=tmp_path, **settings).get()
    plain = AutoModelForSeq2SeqLM.from_pretrained(run.weights if method == "full" else model(family))
    plain = plain if method == "full" else PeftModel.from_pretrained(plain, run.weights)
    text, tokens = task.splits["test"].texts[0], [token for (token,) in run.record.prompt.targets]
    inputs = AutoTokenizer.from_pretrained(model(family))(f"{text} The predicted category is:", return_tensors="pt")
    labels = torch.tensor([[0, tokens[0]] if family == "bart" else tokens[:1]])
    scores = plain(**inputs, labels=labels).logits[0, -1, tokens].detach()
    np.testing.assert_allclose(scores, run.table("predictions", "test").scores[0], atol=1e-3)
    assert run.curves.validation_loss.nunique() > 1


def test_a_head_like_flan_t5s_stays_untied_and_unscaled_when_it_is_stored(task, tmp_path):
    folder = tiny.save_model("t5", tmp_path, tie_word_embeddings=False, feed_forward_proj="gated-gelu")
    untied = AutoModelForSeq2SeqLM.from_pretrained(folder)
    untied.lm_head.weight = torch.nn.Parameter(torch.randn_like(untied.lm_head.weight))
    untied.save_pretrained(folder)
    plan, _, pretrained = plan_runs(task, [lp.RunSpec(model=folder, method="full")])[0]
    built = Classifier(Backbone(pretrained, torch.device("cpu"), torch.float32), plan.spec, plan.prompt)
    built.load_files(built.to_files(built.copy_weights()))
    (encoded,) = built.encode(["Fry the onions"])
    hidden = own_pass(untied, encoded, output_hidden_states=True).decoder_hidden_states[-1][0, 0]
    close(built.scores([encoded])[0, 0], untied.lm_head.weight[built.label_tokens] @ hidden)


@pytest.mark.pretrained
def test_flan_t5_keeps_its_untied_and_unscaled_head():
    name, text = "google/flan-t5-small", "Is this review positive or negative? I loved every minute."
    rows = tiny.frame(per_class=(1, 1, 1), classes=("cooking", "health"))
    plan, _, pretrained = plan_runs(lp.load_task(rows), [lp.RunSpec(model=name, dtype="float32")])[0]
    built = Classifier(Backbone(pretrained, torch.device("cpu"), torch.float32), plan.spec, plan.prompt, 64)
    source = built.tokenizer(text).input_ids
    asked = built.encode([text])[0]._replace(ids=(*source, 0), target=len(source), reads=((len(source),),))
    (written,) = generate(built, [asked], 4, [1])
    assert built.tokenizer.decode(written) == "positive</s>"
    close(built.scores([asked])[0], own_scores(built, asked))
