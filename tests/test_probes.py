"""The probes, on models whose mechanism is known because it was put there."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from setups import load

import labelprobe as lp
from labelprobe.models import backbone
from labelprobe.probing import PROBES, ablation
from labelprobe.probing.bench import Bench
from labelprobe.probing.bridge import Bridge
from labelprobe.probing.contrast import Contrast
from labelprobe.probing.probe import ProbeOptions, Unavailable
from labelprobe.report.narrator import mechanism
from perturbations import CASES, Layout

LAYER, HEAD, HEAD_SIZE = 1, 2, 8
CODES = {"head": "voc", "wording": {"codes": ["0", "1", "2"]}}
QUICK = {"texts": 6, "progress": False}


@torch.no_grad()
def planted(folder, copying_head):
    """Label k is direction 8 + k. Every part is all but silent, except one head that copies from the label's place."""
    model, tokenizer = load(folder)
    trunk = model.transformer
    trunk.wte.weight[:, :16] = trunk.wpe.weight[:, :16] = 0
    for code in range(3):
        (token,) = tokenizer(f" {code}")["input_ids"]
        trunk.wte.weight[token] = 4 * torch.eye(32)[8 + code]
    for block in trunk.h:
        block.attn.c_proj.weight *= 0.01
        block.mlp.c_proj.weight *= 0.01
    if copying_head:
        trunk.wpe.weight[len(tokenizer("It is")["input_ids"]), 0] = 4
        attention, own = trunk.h[LAYER].attn, HEAD * HEAD_SIZE
        weight = attention.c_attn.weight
        for start in (own, 32 + own, 64 + own):
            weight[:, start : start + HEAD_SIZE] = 0
        attention.c_attn.bias[own], weight[0, 32 + own] = 5, 5
        weight[8:16, 64 + own : 64 + own + HEAD_SIZE] = torch.eye(8)
        attention.c_proj.weight[own : own + HEAD_SIZE, 8:16] = torch.eye(8)
    return model, tokenizer


def shares(run):
    table = PROBES["patching"].view(run)
    return table.assign(value=table.value / table.value[table.part == "label"].item())


@pytest.mark.parametrize("patched", [ablation.PATCHED, 2], ids=["all patched", "screened by gradient"])
def test_patching_and_ablation_find_a_planted_head(model, task, tmp_path, no_report, monkeypatch, patched):
    monkeypatch.setattr(ablation, "PATCHED", patched)
    layout = Layout("first", "It is {label} {text} {cue} {slot}", CASES[0].eval)
    (run,) = lp.examine(*planted(model("gpt2"), True), task, layout, out=tmp_path, **CODES, **QUICK).runs
    table = shares(run)
    heads = table[table.part == "head"].set_index(["layer", "head"]).value
    assert heads[LAYER, HEAD] == pytest.approx(1, abs=0.02)
    assert heads.drop((LAYER, HEAD)).abs().max() < 0.02
    assert table.value[table.part == "everything"].item() == pytest.approx(1, abs=1e-5)
    assert table.value[table.part == "direct path"].item() == 0

    effects = PROBES["ablation"].view(run).query("measure == 'label effect'").set_index(["chosen", "count"])
    assert effects.heads["top", 1] == f"{LAYER}.{HEAD}"
    assert abs(effects.value["top", 1]) < 0.02 * effects.value["none", 0]
    follows = PROBES["knockout"].view(run).query("measure == 'swap_follow'")
    assert follows.value.tolist() == [0, 0, 1]
    said = " ".join(mechanism(run))
    assert f"Ablating head {LAYER}.{HEAD} " in said and "after 2 of 2 layers" in said


def test_no_head_is_blamed_where_the_residual_stream_carries_the_label(model, task, tmp_path, no_report):
    (run,) = lp.examine(*planted(model("gpt2"), False), task, CASES[8], out=tmp_path, **CODES, **QUICK).runs
    table = shares(run)
    assert table.value[table.part == "direct path"].item() == pytest.approx(1, abs=0.02)
    assert table.value[table.part == "head"].abs().max() < 0.02
    said = " ".join(mechanism(run))
    assert "No few heads carry it" in said and "does not need attention" in said and "Ablating head" not in said


def test_a_label_out_of_sight_gets_exactly_zero(model, task, tmp_path, no_report):
    run = lp.perturb(task, model=model("llama"), cases=[0], lr=1e-2, out=tmp_path, progress=False).get(case=0)
    for table, column in ((lp.probes.attention(run), "attention"), (lp.probes.attribution(run, texts=3), "value")):
        assert (table.per_text.query("role == 'label'")[column] == 0).all()
        assert (table.per_text.query("role == 'text'")[column] != 0).any()
    assert (lp.probes.patching(run, texts=4).per_text.value == 0).all()
    assert run.record.measures["test"].swap_follow == 0


@pytest.mark.parametrize(
    ("family", "head", "multi"),
    [("gpt2", "lab", False), ("llama", "answer", False), ("bert", "voc", True), ("bert", "lab", False)],
)
def test_every_probe_works_draws_itself_and_leaves_the_run_alone(
    model, task, multi_task, tmp_path, blank_figures, family, head, multi
):
    data = multi_task if multi else task
    study = lp.perturb(data, model=model(family), head=head, cases=[1], epochs=1, out=tmp_path, progress=False)
    run, texts = study.get(case=1), data.splits["test"].texts
    before = lp.predict(run, texts)
    lp.probe(tmp_path, **QUICK, onset_steps=1)
    skipped = [notice.values["probe"] for notice in run.skipped_probes()]
    assert skipped == (["induction"] if family == "bert" else [])
    applying = [name for name, probe in PROBES.items() if probe.applies(run) and name not in skipped]
    for name in applying:
        result = getattr(lp.probes, name)(run, texts=6, onset_steps=1)
        assert (result.table.low <= result.table.value + 1e-9).all() and np.isfinite(result.table.value).all()
        assert list(tmp_path.glob(f"figures/*-{name}.pdf"))
        figure = result.plot()
        figure.draw_without_rendering()
        assert figure.get_suptitle().endswith("?")
    assert study.get(layout="excl").probe_table("linear_probe") is not None
    assert shares(run).query("part == 'everything'").value.item() == pytest.approx(1, abs=1e-3)
    assert lp.predict(run, texts).equals(before)


@torch.no_grad()
def test_attributions_add_up_to_the_models_own_change_in_log_odds(model, task, tmp_path, no_report):
    run = lp.perturb(task, model=model("gpt2"), cases=[1], epochs=1, out=tmp_path, progress=False).get(case=1)
    classifier, split = lp.load_classifier(run), task.splits["test"]
    table = classifier.model.get_input_embeddings().weight[: len(classifier.tokenizer)]
    for row, text in lp.probes.attribution(run, texts=3).per_text.groupby("row"):
        (encoded,), gold = classifier.encode([split.texts[row]], split.targets[[row]]), split.targets[row, 0]
        actual = table[list(encoded.ids)]
        logits = classifier.model(inputs_embeds=torch.stack([actual, table.mean(0).expand_as(actual)])).logits
        ours, blank = logits[:, encoded.last_read, classifier.label_tokens].softmax(-1)[:, gold].logit().tolist()
        assert text.value.sum() == pytest.approx(ours - blank, rel=0.05, abs=0.05)


def test_the_replay_takes_the_steps_that_training_took(model, task, tmp_path, no_report):
    settings = {"batch_size": 4, "lr": 1e-2, "epochs": 1, "progress": False}
    run = lp.perturb(task, model=model("gpt2"), cases=[1], out=tmp_path, **settings).get(case=1)
    replayed, stored = (lp.probes.onset(run, texts=9, onset_steps=steps).table for steps in (5, 1))
    attention = [t.query("measure == 'label attention'").set_index("step").value for t in (replayed, stored)]
    assert attention[0].index.tolist() == [0, 1, 2, 3, 4, 5]
    assert attention[0][5] == pytest.approx(attention[1][5]) != pytest.approx(attention[0][0])


def test_a_model_without_a_bridge_gets_the_other_probes(cli, model, task, tmp_path, no_report):
    lp.perturb(task, model=model("distilbert"), cases=[1], epochs=1, out=tmp_path, progress=False)
    result = cli("probe", tmp_path, "--probes", "patching,ablation,logit-lens", "--texts", 3)
    assert "TransformerLens has no working adapter" in result.stderr
    run = lp.load_study(tmp_path).get(case=1)
    assert run.probe_table("logit_lens") is not None and run.probe_table("ablation") is not None
    assert json.loads((run.folder / "probes/patching.skipped").read_text())["code"] == "no-bridge"
    assert "no working adapter for this distilbert model" in run.skipped_probes()[0]
    assert 'no probe "lens"' in cli("probe", tmp_path, "--probes", "lens", status=2).stderr


def test_reliability_runs_from_case_3_to_case_1_and_repairs_are_safe(cli, model, task, tmp_path, blank_figures):
    lp.perturb(task, model=model("gpt2"), cases=[1, 8], epochs=1, probe_rows=3, out=tmp_path, progress=False)
    printed = cli("probe", tmp_path, "--reliability", "0,0.5,1", "--repair").stdout
    assert "read at the label" in printed and "drop the label" in printed
    study = lp.load_study(tmp_path)
    levels = lp.probes.reliability(study.get(case=1), [0, 0.5, 1], progress=False).table
    assert levels.layout.tolist() == ["case-3", "case-1-r0.5", "case-1"]
    assert levels.leak_bits.tolist() == pytest.approx([0, 1 / 3, np.log2(3)])
    repaired = study.results[study.results.layout.str.endswith("-repaired")]
    assert (set(repaired.verdict), set(repaired.fit)) == ({"safe"}, {study.get(layout="excl").record.fit})
    assert lp.probes.repair(study.get(case=8), progress=False).table.verdict.tolist() == ["leak", "safe"]


@pytest.mark.parametrize(
    ("family", "head", "case"), [("gpt2", "voc", 1), ("llama", "lab", 8), ("bert", "voc", 1), ("bert", "lab", 8)]
)
@torch.no_grad()
def test_a_spared_pass_gives_the_tables_of_a_whole_one(model, task, tmp_path, no_report, family, head, case):
    with torch.enable_grad():
        study = lp.perturb(task, model=model(family), head=head, cases=[case], lr=1e-2, out=tmp_path, progress=False)
    bench, tables, rows = Bench(study.get(case=case), ProbeOptions(texts=6)), [], []
    sparing = bench.bridge.sparing
    for module, forward in sparing.forwards.items():
        sparing.forwards[module] = lambda states, own=forward: rows.append(states[..., 0].numel()) or own(states)
    for bench.bridge.sparing in (sparing, None):
        tables.append(PROBES["patching"].measure(bench, 6))
    assert tables[1].value.abs().max() > 0
    pd.testing.assert_frame_equal(*tables, atol=2e-5)
    assert min(rows) <= 6 < max(rows)


@pytest.mark.parametrize(("family", "is_shared"), [("llama", True), ("bert", True), ("gpt2", False)])
def test_patching_shares_the_weights_and_equals_that_of_the_merged_model(
    model, task, tmp_path, no_report, monkeypatch, family, is_shared
):
    run = lp.perturb(task, model=model(family), cases=[8], epochs=1, lr=1e-2, out=tmp_path, progress=False).get(case=8)
    with torch.no_grad():
        table = PROBES["patching"].measure(bench := Bench(run, ProbeOptions()), 3)
        ours, bridged = (
            {p.data_ptr() for p in c.model.parameters()} for c in (bench.classifier, bench.bridge.classifier)
        )
        assert (bridged <= ours) == is_shared
        monkeypatch.setattr(
            "labelprobe.probing.bridge.sharing_weights", mock.Mock(side_effect=Unavailable("quantized"))
        )
        pd.testing.assert_frame_equal(table, PROBES["patching"].measure(Bench(run, ProbeOptions()), 3), atol=2e-5)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_probes_and_predict_load_no_second_copy_and_leave_the_first_as_it_was(model, task, tmp_path, no_report, method):
    def trained(out):
        study = lp.perturb(task, model=model("llama"), method=method, cases=[1, 8], epochs=1, out=out, progress=False)
        return [run.table("predictions").scores.map(list).tolist() for run in study.runs], study

    first, study = trained(tmp_path / "a")
    with mock.patch.object(backbone, "_load", wraps=backbone._load) as load:
        lp.probe(study, probes=["logit_lens", "onset"], texts=2, onset_steps=1, progress=False)
        lp.predict(study.get(case=1), ["Boil the rice."])
    assert load.called == (method == "full")
    for parameter in lp.load_classifier(study.get(case=1)).model.parameters():
        parameter.data.zero_()
    assert trained(tmp_path / "b")[0] == first


def test_sparing_is_given_up_where_it_would_change_the_scores(model, task, tmp_path, no_report, monkeypatch):
    run = lp.perturb(task, model=model("llama"), cases=[1], epochs=1, out=tmp_path, progress=False).get(case=1)
    blind = Bridge._mattering
    monkeypatch.setattr(Bridge, "_mattering", lambda *given: [mask & False for mask in blind(*given)])
    with torch.no_grad():
        assert Bench(run, ProbeOptions()).bridge.sparing is None


@torch.no_grad()
def test_the_bridge_gives_the_runs_scores_and_copies_only_the_adapted_weights(model, task, tmp_path, no_report):
    with torch.enable_grad():
        run = lp.perturb(task, model=model("llama"), cases=[1], lr=1e-2, out=tmp_path, progress=False).get(case=1)
    classifier = lp.load_classifier(run)
    (encoded,) = classifier.encode(["Fry the onions"])
    before, bridge = classifier.logits([encoded]), classifier.bridge()
    logits, cache = bridge.run_with_cache(torch.tensor([encoded.ids]))
    torch.testing.assert_close(logits[0, encoded.last_read, classifier.label_tokens], before[0, 0])
    pattern = cache["blocks.1.attn.hook_pattern"][0, :, encoded.last_read]
    torch.testing.assert_close(pattern, classifier.attention([encoded])[0, 1])
    shared = {weight.data_ptr() for weight in bridge.parameters()}
    copied = [name for name, weight in classifier.model.named_parameters() if weight.data_ptr() not in shared]
    assert copied and all("q_proj" in name or "v_proj" in name for name in copied)
    assert classifier.logits([encoded]).equal(before)


def test_a_seed_always_draws_the_same_wrong_labels(classifier, task):
    built, split = classifier("gpt2", 1), task.splits["test"]
    draws, gold = np.random.RandomState(built.spec.seed).randint(2, size=len(split)), split.targets[:, 0]
    assert Contrast.of(built, split, len(split)).wrong.tolist() == (draws + (draws >= gold)).tolist()
    assert Contrast.of(built, split, len(split), whole=True).wrong.tolist() == ((gold + 1 + draws) % 3).tolist()
