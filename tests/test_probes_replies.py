"""Measurements and probes of replies, encoder-decoders and virtual tokens, against plain Transformers."""

import numpy as np
import pandas as pd
import pytest
import torch
from peft import PeftModel
from setups import load

import labelprobe as lp
from labelprobe.experiments.probe import probe_runs
from labelprobe.probing import PROBES, contrast
from labelprobe.probing.measuring import attention_table, label_use_table
from labelprobe.probing.probe import ProbeOptions
from perturbations import Layout, Role

REASONS_FIRST = Layout("reasons", reply="Because {topic} {remark} Answer: {label}")
LABEL_FIRST = Layout("label-first", reply="{label} because {topic}")
TOPICS = {"cooking": "one", "health": "two", "money": "three"}
LEARNS = {"epochs": 12, "lr": 0.005, "batch_size": 12, "method": "full", "head": "voc", "progress": False}


def explained():
    """The topic gives the class away. The text does not, nor does the remark, which differs in length."""
    random, splits = np.random.RandomState(0), ["train"] * 120 + ["validation"] * 3 + ["test"] * 18
    labels, remarks = (
        np.resize(list(TOPICS), len(splits)),
        [" ".join(["the"] * n) for n in random.randint(1, 3, len(splits))],
    )
    texts = [" ".join(random.permutation(["a", "in", "of", "to", "my", "is"])) for _ in splits]
    rows = pd.DataFrame({"text": texts, "label": labels, "remark": remarks, "split": splits})
    return rows.assign(topic=rows.label.map(TOPICS))


@pytest.fixture(scope="module")
def run(model, tmp_path_factory, without_report):
    with without_report():
        options = {"model": model("gpt2"), "text_column": "text", "out": tmp_path_factory.mktemp("replies")}
        return lp.perturb(explained(), layouts=[REASONS_FIRST], **options, **LEARNS).get(layout="reasons")


@torch.no_grad()
def test_a_reply_is_scored_by_what_the_model_writes_and_not_with_the_gold_reasoning(run):
    (plain, tokenizer), measures, replies = load(run.weights), run.record.measures["test"], run.replies()
    for encoded, generated in zip(lp.load_classifier(run).encode(replies.text), replies.generated, strict=True):
        ids = torch.tensor([encoded.ids[: encoded.reply]])
        assert "Because" not in tokenizer.decode(ids[0])
        written = plain.generate(ids, do_sample=False, max_new_tokens=run.record.prompt.max_new_tokens)
        assert tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True).strip() == generated
    assert measures.accuracy == (replies.label == replies.prediction).mean()
    assert measures.unparsed_share == replies.prediction.isna().mean()
    assert measures.training_layout_f1 > measures.macro_f1 + 0.2
    assert measures.swap_follow > 0.7


@torch.no_grad()
def test_each_reply_token_has_the_models_own_loss(run):
    (plain, tokenizer), tokens = load(run.weights), run.table("alignment").query("stage == 'training'")
    name, row = run.table("tokens")[["split", "row"]].iloc[0]
    split = run.task.splits[name]
    inputs = lp.load_classifier(run).encode(split.examples, split.targets)

    def losses(encoded):
        ids = torch.tensor(encoded.ids)
        each = torch.nn.functional.cross_entropy(plain(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        return each[encoded.reply - 1 :].numpy()

    shown = inputs[row]
    assert shown.ids[-1] == tokenizer.eos_token_id and tokens.loss.notna().equals(tokens.supervised.astype(bool))
    np.testing.assert_allclose(tokens.loss.dropna(), losses(shown), atol=1e-4)
    at_label = sum(losses(encoded)[encoded.last_read + 1 - encoded.reply] for encoded in inputs)
    share = at_label / sum(losses(encoded).sum() for encoded in inputs)
    assert run.record.measures[name].label_loss_share == pytest.approx(share, rel=1e-3)


def test_commitment_ends_at_the_runs_own_figures(run):
    result, measures = lp.probes.commitment(run), run.record.measures["test"]
    shares, predictions = result.table.set_index(["reasoning", "kept"]).value, run.table("predictions", "test")
    assert shares["gold", 1] == np.mean(
        np.stack(predictions.gold) == np.stack(predictions.predicted_in_training_layout)
    )
    assert shares["swapped", 1] == pytest.approx(measures.swap_follow)
    assert shares["generated", 1] == 1
    assert shares["gold", 0] < shares["gold", 1]
    assert "with no reasoning" in result.finding


def test_patching_and_attention_find_the_field_that_gives_the_class_away(run):
    table = (patched := lp.probes.patching(run)).table
    assert {"{topic}", "{remark}"} <= {label.get_text() for label in patched.plot().axes[0].get_xticklabels()}
    whole, embedded = table.value[table.part == "label"].item(), table[(table.part == "field") & (table.layer == 0)]
    assert dict(zip(embedded.field, embedded.value, strict=True)) == pytest.approx(
        {"topic": whole, "remark": 0}, abs=1e-3
    )
    attention = lp.probes.attention(run, by_field=True).table.query("role == 'reply'")
    assert set(attention.field) == {"topic", "remark"}
    assert attention.groupby(["layer", "head"]).attention.sum().mean() == pytest.approx(
        run.record.measures["test"].label_attention, abs=1e-5
    )
    follows = lp.probes.knockout(run).table.query("measure == 'swap_follow'").value
    assert follows.iloc[0] < follows.iloc[-1]
    assert "The reasoning gets" in lp.probes.attribution(run, texts=2).finding


def test_one_probed_row_borrows_from_its_split_and_a_split_of_one_class_has_no_swap(run):
    classifier, split = lp.load_classifier(run), run.task.splits["test"]
    one = split.take([0])
    assert label_use_table(classifier, one, lenders=split).swap_follow.notna().all()
    assert label_use_table(classifier, one).swap_follow.isna().all()


def test_a_label_that_comes_first_follows_no_swap_and_has_nothing_to_cut(model, tmp_path, no_report, monkeypatch):
    calls, generate = [], contrast.generate
    monkeypatch.setattr(contrast, "generate", lambda *given, **limits: calls.append(1) or generate(*given, **limits))
    options = {"model": model("gpt2"), "text_column": "text", "epochs": 1, "progress": False}
    lp.perturb(explained(), layouts=[LABEL_FIRST], out=tmp_path, **options)
    run = lp.probe(tmp_path, probes=["commitment", "ablation"], progress=False).get(layout="label-first")
    measures = run.record.measures["test"]
    assert (measures.swap_follow, measures.label_attention) == (0, 0)
    assert (measures.unparsed_share, measures.macro_f1) == (1, 0)  # An untrained model writes no label.
    assert len(calls) == len(run.record.measures)
    assert "nothing to cut" in run.skipped_probes()[0]


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("label_in", ["source", "target"])
def test_an_encoder_decoders_attention_and_gradients_are_its_own(classifier, task, family, label_in):
    built, split = classifier(family, 1, label_in=label_in), task.splits["test"]
    inputs, model = built.encode(split.examples, split.targets), built.backbone.model
    attention, use = attention_table(built, inputs), label_use_table(built, split)
    sums = attention.groupby(["example", "layer", "head", "kind"])[["attention", "pretrained", "uniform"]].sum()
    np.testing.assert_allclose(sums, 1, atol=1e-5)

    encoded = inputs[0]
    stacks, at = torch.tensor([encoded.ids]).tensor_split([encoded.target], dim=1), encoded.roles.index(Role.LABEL)
    source, target = (model.get_input_embeddings()(ids).detach().requires_grad_() for ids in stacks)
    with built.backbone.attention("eager"):
        output = model(inputs_embeds=source, decoder_inputs_embeds=target, output_attentions=True)
    read, kind = encoded.last_read - encoded.target, "cross" if label_in == "source" else "self"
    weights = torch.cat([torch.cat(output.cross_attentions), torch.cat(output.decoder_attentions)], dim=-1)
    found = attention.query(f"example == 0 and role == 'label' and kind == '{kind}'").attention
    np.testing.assert_allclose(found, weights[:, :, read, at].detach().flatten(), atol=1e-5)
    output.logits[0, read, built.label_tokens].softmax(-1)[split.targets[0, 0]].logit().backward()
    gradient = torch.cat([source.grad, target.grad], dim=1)[0, at].norm()
    assert use.label_gradient[0] == pytest.approx(float(gradient), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "settings", "skipped"),
    [
        ("t5", {}, {"patching", "ablation", "induction", "knockout"}),
        ("gpt2", {"method": "prompt"}, {"patching", "knockout"}),
        ("llama", {"method": "prefix"}, {"patching", "knockout"}),
        ("gpt2", {"method": "frozen"}, {"onset"}),
        ("llama", {"dtype": "bfloat16"}, set()),
        ("llama", {"quantize": "4bit"}, set()),
        ("gpt2", {"quantize": "4bit"}, {"patching"}),
    ],
)
def test_each_probe_runs_or_says_why_not(model, task, tmp_path, no_report, family, settings, skipped):
    lp.perturb(task, model=model(family), cases=[1], epochs=1, out=tmp_path, progress=False, **settings)
    run = lp.load_study(tmp_path).get(case=1)
    probe_runs([run], list(PROBES), ProbeOptions(texts=4, onset_steps=1), progress=False)
    assert {notice.values["probe"] for notice in run.skipped_probes()} == skipped
    assert all(len(PROBES[name].view(run)) for name in PROBES.keys() - skipped - {"commitment"})


@pytest.mark.parametrize("method", ["prompt", "prefix"])
@torch.no_grad()
def test_virtual_tokens_get_the_attention_that_peft_gives_them(model, task, tmp_path, no_report, method):
    with torch.enable_grad():
        settings = {"method": method, "virtual_tokens": 3, "epochs": 1, "progress": False}
        run = lp.perturb(task, model=model("gpt2"), cases=[1], out=tmp_path, **settings).get(case=1)
    plain = PeftModel.from_pretrained(load(model("gpt2"), attn_implementation="eager")[0], run.weights)
    split = run.task.splits["test"]
    (encoded,) = lp.load_classifier(run).encode(split.examples[:1], split.targets[:1])
    ids = torch.tensor([encoded.ids[: encoded.last_read + 1]])
    weights = torch.cat(plain(ids, attention_mask=torch.ones_like(ids), output_attentions=True).attentions)
    virtual = run.table("attention", "test").query("row == 0 and role == 'virtual'")
    np.testing.assert_allclose(virtual.attention, weights[:, :, -1, :3].sum(-1).flatten(), atol=1e-5)
    np.testing.assert_allclose(virtual.uniform, 3 / (3 + ids.shape[1]), atol=1e-6)
    assert (virtual.pretrained == 0).all()
