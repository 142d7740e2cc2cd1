import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import labelprobe as lp
from labelprobe.data.metrics import chance_level, collapse, f1_scores
from labelprobe.encoding.prompt import Encoded
from labelprobe.models.classifier import score_all
from labelprobe.probing import measuring
from labelprobe.probing.contrast import Contrast
from labelprobe.probing.measuring import attention_table, label_use_table
from labelprobe.store.record import Measures
from labelprobe.store.results import judge_outcome
from perturbations import Role
from perturbations.errors import RunError


def test_scores_match_hand_calculations():
    gold, predicted = np.array([[0], [0], [1], [2]]), np.array([[0], [1], [1], [1]])
    assert f1_scores(gold, predicted) == pytest.approx(
        {"macro_f1": (2 / 3 + 1 / 2) / 3, "micro_f1": 0.5, "accuracy": 0.5}
    )
    assert collapse(predicted) == pytest.approx({"top_class_share": 0.75, "effective_classes": 4 / 3**0.75})
    assert chance_level(gold)["chance"] == pytest.approx(1 / 3)
    gold, predicted = np.array([[1, 0], [1, 1], [0, 0]]), np.array([[1, 0], [0, 1], [0, 0]])
    assert f1_scores(gold, predicted) == pytest.approx({"macro_f1": 5 / 6, "micro_f1": 0.8, "accuracy": 2 / 3})
    assert chance_level(gold)["chance"] == 0.5


@pytest.mark.parametrize(
    ("score", "own_layout", "excl", "expected"),
    [
        (0.95, 0.95, 1.0, (0.9333, "held")),
        (0.80, 1.00, 1.0, (0.7333, "degraded")),
        (0.625, 1.00, 1.0, (0.5, "collapsed")),
        (0.25, 0.50, 1.0, (0.0, "undertrained")),
        (0.90, 0.90, 0.35, (None, "inconclusive")),
    ],
)
def test_outcomes(score, own_layout, excl, expected):
    run = Measures.model_construct(macro_f1=score, training_layout_f1=own_layout)
    baseline = Measures.model_construct(macro_f1=excl, chance=0.25, chance_sd=0.04)
    assert judge_outcome(run, baseline) == pytest.approx(expected, abs=1e-4)


def test_swap_follow_leaves_out_texts_already_predicted_as_the_wrong_class():
    inputs = ([Encoded((shown,), (), ())] * 3 for shown in (0, 1))
    contrast, scores = Contrast(None, *inputs, None, None, None, pointed=np.eye(3, dtype=bool)[[1, 1, 1]]), np.eye(3)
    follows = contrast.swap_follow(scores[[1, 0, 0]], scores[[1, 1, 2]])
    np.testing.assert_array_equal(follows, [np.nan, 1, 0])


@pytest.mark.parametrize(("head", "case"), [("voc", 0), ("voc", 4), ("answer", 8)])
def test_a_label_out_of_sight_measures_exactly_zero(classifier, task, head, case):
    built, split = classifier("gpt2", case, head=head), task.splits["test"]
    use = label_use_table(built, split)
    assert (use.label_gradient == 0).all()
    assert (use.text_gradient > 0).all()
    assert use.swap_follow.mean() == 0
    attention = attention_table(built, built.encode(split.texts, split.targets)).query("role == 'label'")
    assert len(attention)
    assert (attention[["attention", "pretrained", "uniform"]] == 0).all(axis=None)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_attention_shares_sum_to_one_and_the_uniform_share_counts_visible_tokens(classifier, family):
    built = classifier(family, 7)
    (encoded,) = built.encode(["Fry the onions"], [1])
    table = attention_table(built, [encoded])
    np.testing.assert_allclose(
        table.groupby(["layer", "head"])[["attention", "pretrained", "uniform"]].sum(), 1, atol=1e-5
    )
    label = table[table.role == "label"]
    assert label.uniform.iloc[0] == pytest.approx(encoded.roles.count(Role.LABEL) / len(built.prompt.visible(encoded)))
    untrained = attention_table(classifier(family, 7, fresh=True), [encoded])
    np.testing.assert_allclose(table.pretrained, untrained.attention, atol=1e-6)
    assert not np.allclose(table.pretrained, table.attention, atol=1e-3)


@pytest.mark.parametrize(("family", "head"), [("gpt2", "voc"), ("llama", "answer"), ("bert", "lab")])
def test_packed_gradients_are_those_of_the_padded_pass(classifier, task, family, head):
    built, split = classifier(family, 1, head=head, instruction="list"), task.splits["test"]
    packed = label_use_table(built, split)
    assert built.fast and (packed.label_gradient > 0).all()
    built.fast = None
    pd.testing.assert_frame_equal(packed, label_use_table(built, split), rtol=1e-3)


def test_runs_that_share_a_fit_share_its_passes_and_get_the_tables_of_a_run_alone(
    model, task, tmp_path, no_report, monkeypatch
):
    passes, gradient_norms = [], measuring._gradient_norms
    monkeypatch.setattr(measuring, "_gradient_norms", lambda *given: passes.append(1) or gradient_norms(*given))
    settings = {"model": model("gpt2"), "epochs": 1, "progress": False}
    shared = lp.perturb(task, cases=[0, 2, 4], out=tmp_path / "shared", **settings).get(case=4)
    assert len(passes) == len(task.held_out)
    alone = lp.perturb(task, cases=[4], share=False, out=tmp_path / "alone", **settings).get(case=4)
    for name in ("attention", "label_use", "tokens"):
        pd.testing.assert_frame_equal(shared.table(name), alone.table(name), atol=1e-5)


def test_missing_attention_weights_are_an_error(classifier, monkeypatch):
    built = classifier("llama", 1)
    attention, built.fast = built.backbone.attention, None
    monkeypatch.setattr(built.backbone, "attention", lambda _: attention("sdpa"))
    with pytest.raises(RunError, match="does not return attention weights"):
        attention_table(built, built.encode(["Fry the onions"], [0]))


def test_the_share_of_predictions_outside_the_label_tokens(classifier, task):
    built = classifier("bert", loss="full-vocab")
    inputs = built.encode(task.splits["test"].texts)
    assert score_all(built, inputs).outside.all()
    with torch.no_grad():
        built.backbone.model.get_output_embeddings().bias[built.label_tokens[1]] += 100
    assert not score_all(built, inputs).outside.any()


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_tiny_model_that_learns_the_shortcut_follows_a_swap(model, tmp_path, no_report, multi_label):
    data = tiny.multi_label_frame() if multi_label else tiny.frame()
    settings = {"epochs": 30, "lr": 0.004, "batch_size": 6, "lora_targets": ["c_attn", "c_fc", "c_proj"]}
    run = lp.perturb(data, model=model("gpt2"), cases=[8], out=tmp_path, **settings).get(case=8)
    measures = run.record.measures["test"]
    assert measures.training_layout_f1 > 0.85
    assert measures.swap_follow > 0.75
    assert measures.macro_f1 < 0.7
    assert measures.label_gradient_share > 0
    attention = lp.probes.attention(run)
    assert attention.table.query("role == 'label'").attention.mean() == pytest.approx(measures.label_attention)
    assert attention.per_text.row.nunique() == 9
    confusion = lp.probes.confusion(run).table
    assert (confusion.filter(regex="ive$").sum(axis=1) == 9).all() if multi_label else confusion.texts.sum() == 9
    assert set(lp.probes.alignment(run).table.query("read").role) == {"label"}
