"""Edits of attention heads, and the induction probe, against plain Transformers."""

from math import comb

import numpy as np
import pandas as pd
import pytest
import torch
from peft import PeftModel
from setups import load

import labelprobe as lp
from labelprobe.probing import PROBES
from labelprobe.probing.contrast import Contrast
from labelprobe.probing.heads import Heads
from labelprobe.probing.induction import PERIOD, SEQUENCES

PROJECTIONS = {"gpt2": "attn.c_proj", "llama": "o_proj", "bloom": "self_attention.dense", "distilbert": "out_lin"}


@pytest.fixture(scope="module")
def run(model, task, tmp_path_factory, without_report):
    with without_report():
        out = tmp_path_factory.mktemp("induction")
        return lp.perturb(task, model=model("gpt2"), cases=[1], lr=1e-2, out=out, progress=False).get(case=1)


@pytest.fixture(scope="module")
def result(run):
    return lp.probes.induction(run, shots=3, heads=2)


@pytest.mark.parametrize("family", PROJECTIONS)
@torch.no_grad()
def test_edits_that_share_a_pass_give_the_scores_of_a_hook_in_a_pass_each(classifier, task, family):
    built, sets = classifier(family, 1, instruction="list"), [[], [(0, 1)], [(0, 3), (1, 2)]]
    contrast = Contrast.of(built, task.splits["test"], 3)
    heads = Heads(built, contrast)
    outputs = heads.outputs(contrast, contrast.true)
    found = heads.replaced(contrast, contrast.swapped, sets, outputs)
    projections = [module for name, module in built.model.named_modules() if name.endswith(PROJECTIONS[family])]

    def logits(encoded, hook):
        handles = [m.register_forward_pre_hook(lambda _, x, at=at: hook(at, x[0])) for at, m in enumerate(projections)]
        scores = built.model(input_ids=torch.tensor([encoded.ids])).logits[0, encoded.last_read, built.label_tokens]
        for handle in handles:
            handle.remove()
        return scores

    for text, (true, swapped) in enumerate(zip(contrast.true, contrast.swapped, strict=True)):
        kept = {}
        logits(true, lambda layer, states, kept=kept, at=true.last_read: kept.update({layer: states[0, at]}))
        for scores, places in zip(found, sets, strict=True):

            def put(layer, states, places=places, kept=kept, at=swapped.last_read):
                for head in (head for where, head in places if where == layer):
                    states[0, at, 8 * head : 8 * head + 8] = kept[layer][8 * head : 8 * head + 8]

            torch.testing.assert_close(scores[text], logits(swapped, put), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found[0], found[2], atol=1e-3)


@torch.no_grad()
def test_the_score_is_attention_to_what_followed_the_same_token(model, run, result):
    backbone, (plain, tokenizer) = lp.load_classifier(run).backbone, load(model("gpt2"), attn_implementation="eager")
    ids = torch.tensor([[tokenizer.eos_token_id, *backbone.sample_ids(PERIOD, seed) * 2] for seed in range(SEQUENCES)])
    scores = result.table[result.table.measure == "induction score"].set_index("model").value
    for name in ("pretrained", "trained"):
        plain = PeftModel.from_pretrained(plain, run.weights) if name == "trained" else plain
        weights, queries = torch.stack(plain(ids, output_attentions=True).attentions), range(PERIOD + 2, 2 * PERIOD + 1)
        assert all(ids[:, at].equal(ids[:, at - PERIOD]) for at in queries)
        expected = torch.stack([weights[..., at, at - PERIOD + 1] for at in queries]).mean(dim=(0, 2))
        np.testing.assert_allclose(scores[name], expected.flatten(), atol=1e-5)
    assert not np.allclose(scores["trained"], scores["pretrained"], atol=1e-4)


def test_the_copying_heads_are_ablations_and_are_tried_on_the_same_texts(run, result):
    ablation = run.probe_table("ablation").query("chosen == 'top' and count == 2")
    copying = result.per_text[(result.per_text.task == "copying") & (result.per_text.chosen == "copying")]
    assert copying.heads.tolist() == ablation.heads.tolist() and copying.row.tolist() == ablation.row.tolist()
    np.testing.assert_allclose(copying.value, ablation.value, atol=1e-5)


def test_the_in_context_task_is_the_frozen_run_with_true_and_flipped_labels(model, task, result, tmp_path, no_report):
    settings = {"model": model("gpt2"), "method": "frozen", "shots": 3, "cases": [0], "progress": False}
    runs = (lp.perturb(task, shot_labels=k, out=tmp_path / k, **settings).get(case=0) for k in ("true", "flipped"))
    true, flipped = (np.stack(run.table("predictions", "test").scores) for run in runs)
    found = result.per_text.query("task == 'in-context' and chosen == 'none' and measure == 'label effect'")
    gold, moved = task.splits["test"].targets[found.row, 0], true - flipped
    np.testing.assert_allclose(found.value, moved[found.row, gold] - moved[found.row, (gold + 1) % 3], atol=1e-4)


def made_up(copying, in_context):
    """Twenty heads, of which the last have the highest scores. The arguments give the effect that each set leaves."""
    keys = {"measure": "induction score", "model": "pretrained", "row": 0, "layer": 0}
    tables = [pd.DataFrame({**keys, "head": range(20), "value": np.arange(20) / 20})]
    names, noise = (
        {"none": "", "copying": "0.19 0.18 0.2", "induction": "0.19 0.18 0.17", "random": ""},
        [-0.1, 0.1] * 5,
    )
    for task, effects in (("copying", copying), ("in-context", in_context)):
        for (chosen, heads), effect in zip(names.items(), effects, strict=True):
            keys = {"row": range(10), "task": task, "shots": 4, "chosen": chosen, "count": 3, "heads": heads}
            tables.append(pd.DataFrame({**keys, "measure": "label effect", "value": np.add(effect, noise)}))
            tables.append(pd.DataFrame({**keys, "measure": "accuracy", "value": 1.0}))
    table = pd.concat(tables)
    table.attrs["split"] = "test"
    return table


def test_the_overlap_has_the_odds_of_drawing_heads_at_random():
    overlap = PROBES["induction"].summarize(made_up([8, 1, 2, 8], [2, 1, 1, 2])).query("measure == 'overlap'").iloc[0]
    assert (overlap.value, overlap.heads) == (2, "0.19 0.18")
    assert (overlap.chance, overlap.p) == pytest.approx((9 / 20, (3 * 17 + 1) / comb(20, 3)))


@pytest.mark.parametrize(
    ("in_context", "expected"),
    [
        ([2, 1, 1, 2], "copying heads leaves 50%, which is less than"),
        ([2, 1, 1, 1], "copying heads leaves 50%, which is not shown to be less"),
        ([0, -1, -1, 0], "cannot be told"),
    ],
)
def test_a_loss_is_claimed_only_beyond_random_heads_and_where_the_model_learns(run, in_context, expected):
    assert expected in PROBES["induction"].finding(run, made_up([8, 1, 2, 8], in_context))
