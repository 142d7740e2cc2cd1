"""Models and tokenizers that are built another way: hybrids, wrappers, spare tokens, chat templates that think."""

import subprocess
from datetime import datetime

import pytest
import tiny
import torch
from test_forward import assert_parity
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

import labelprobe as lp
from labelprobe.encoding.prompt import Shown
from labelprobe.experiments.plan import plan_runs
from perturbations import CASES, Layout, Role

SHORT = {"epochs": 1, "probe_rows": 3, "progress": False}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_a_model_whose_packed_rows_mix_takes_the_plain_path(task, tmp_path, no_report, family, dtype):
    # At this size of weights, the mixing is smaller than bfloat16's rounding.
    folder = tiny.save_model(family, tmp_path / "model", initializer_range=0.02)
    run = lp.perturb(task, model=folder, cases=[], dtype=dtype, out=tmp_path / "out", **SHORT).get()
    assert run.record.fitting.path == "plain"


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_a_hybrid_keeps_its_layer_numbers(model, classifier, task, tmp_path, no_report, family):
    assert_parity(classifier(family, 1), task)
    run = lp.perturb(task, model=model(family), cases=[1], out=tmp_path, **SHORT).get(case=1)
    assert set(run.table("attention").layer) == set(run.table("tokens").layer) == {1}
    assert run.record.measures["test"].top_layer == 1
    effect = lp.probes.knockout(run, texts=3).table.query("measure == 'label effect'").set_index("from_layer").value
    assert effect.index.tolist() == [1, 2] and effect[1] != pytest.approx(effect[2], abs=1e-6)


def test_a_token_that_the_model_lacks_is_refused_only_where_it_is_used(task, tmp_path, no_report):
    folder = tiny.save_model("gemma3_text", tmp_path / "model", spare_rows=0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<picture>"])
    tokenizer.save_pretrained(folder)
    run = lp.perturb(task, model=folder, cases=[], out=tmp_path / "out", **SHORT).get()
    assert len(lp.probes.attribution(run, texts=1).table)
    with pytest.raises(lp.InputError, match=r"holds the token '<picture>'"):
        lp.predict(run, ["A <picture> of soup"])
    with pytest.raises(lp.InputError, match=r"holds the token '<picture>'"):
        lp.perturb(tiny.frame().assign(text=lambda rows: rows.text + " <picture>"), model=folder, dry_run=True)


def test_a_decoder_in_a_wrapper_trains_and_patching_it_installs_nothing(task, tmp_path, no_report, monkeypatch):
    words = tiny.tokenizer("llama")
    text = {**tiny.GROUPED, "head_dim": 8, "vocab_size": len(words) + 8, "initializer_range": 0.2}
    vision = {**tiny.WIDE, "image_size": 16, "patch_size": 8}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    words.save_pretrained(tmp_path / "model")
    started = []
    monkeypatch.setattr(subprocess, "check_call", lambda command, **_: started.append(command))
    lp.perturb(task, model=tmp_path / "model", cases=[1], out=tmp_path / "out", **SHORT)
    run = lp.probe(tmp_path / "out", probes=["patching"], texts=2, progress=False).get(case=1)
    assert started == []
    assert run.probe_table("patching") is not None, run.skipped_probes()


def test_code_written_for_an_older_transformers_is_named_as_the_cause(model, task, tmp_path, monkeypatch):
    from test_models import edited

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    own = edited(model("llama"), tmp_path / "old", auto_map={"AutoModelForCausalLM": "old.OldModel"})
    (own / "old.py").write_text("from transformers.utils.import_utils import is_torch_fx_available\n")
    with pytest.raises(lp.InputError, match=r"(?s)code that comes with.*written for Transformers 4"):
        lp.perturb(task, model=own, cases=[], trust_remote_code=True, out=tmp_path / "out")


def chatting(template, folder, task, **settings):
    tokenizer = AutoTokenizer.from_pretrained(tiny.save_model("llama", folder), chat_template=template)
    tokenizer.save_pretrained(folder)
    spec = lp.RunSpec(
        model=str(folder), head="answer", chat_template=True, layout=Layout("a", "{text} {label}"), **settings
    )
    return plan_runs(task, [spec])[0]


def template(finished, generating):
    turns = "{% for m in messages %}<s>{{ m.role }}{% if m.role == 'user' %}\n\n{% else %}" + finished
    return (
        turns
        + "{% endif %}{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<s>assistant"
        + generating
        + "{% endif %}"
    )


@pytest.mark.parametrize(
    ("finished", "generating"),
    [(":<think></think>:", ":"), (":", ":<think>"), ("<channel>final:", ""), (": ", ":")],
    ids=["an empty thought", "a thought left open", "a channel", "a space"],
)
def test_the_label_stands_where_the_chat_template_puts_an_answer(task, tmp_path, finished, generating):
    plan, _, pretrained = chatting(template(finished, generating), tmp_path, task)
    (encoded,) = plan.prompt.encode(pretrained.vocabulary, ["Fry it"], [Shown.everywhere([0])])
    turns = [{"role": "user", "content": "Fry it"}, {"role": "assistant", "content": "cooking"}]
    trained = encoded.ids[: encoded.last_read + 1] + plan.prompt.targets[0]
    assert list(trained) == pretrained.vocabulary.tokenizer.apply_chat_template(turns)["input_ids"]
    assert any("prompt for generating" in notice for notice in plan.notices) == (finished != ": ")


def test_the_date_in_a_chat_template_does_not_change_the_key(task, tmp_path, monkeypatch):
    keys = set()
    for day in (1, 2):
        today = type("Today", (datetime,), {"now": staticmethod(lambda day=day: datetime(2026, 3, day))})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)
        keys.add(chatting("{{ strftime_now('%d %b %Y') }}" + template(":", ":"), tmp_path / str(day), task).plan.key)
    assert len(keys) == 1


NAMED = {"classes": {name: {"code": name} for name in ("cooking", "health", "money")}}


@pytest.mark.parametrize(
    ("case", "settings", "word"),
    [
        (0, {"head": "answer"}, "money"),
        (1, {"head": "answer"}, "money"),
        (0, {"wording": NAMED}, "money"),
        (5, {}, "two"),
        (4, {"head": "lab"}, "two"),
        (6, {}, "money category"),
    ],
)
def test_a_word_keeps_its_space_where_digits_do_not(planned, case, settings, word):
    plan, _, pretrained = planned("llama", case, **settings)
    (encoded,) = plan.prompt.encode(pretrained.vocabulary, ["Fry it"], [Shown.everywhere([2])])
    label = [index for index, role in zip(encoded.ids, encoded.roles, strict=True) if role is Role.LABEL]
    assert label == pretrained.vocabulary.tokenizer(f" {word}", add_special_tokens=False)["input_ids"]
    assert " " not in pretrained.vocabulary.tokens(encoded.ids[: encoded.roles.index(Role.LABEL)])


def test_labels_of_unequal_length_get_a_notice(planned):
    uneven = lp.load_task(tiny.frame(), class_names={"cooking": "cooking", "health": "health", "money": "zzq money"})
    for settings, words in (
        ({"head": "answer"}, "the answers take 1 to"),
        ({"layout": CASES[7]}, "labels in the input"),
    ):
        assert any(words in notice for notice in planned("gpt2", data=uneven, **settings).plan.notices)
        assert not any(words in notice for notice in planned("gpt2", **settings).plan.notices)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
@torch.no_grad()
def test_in_bfloat16_a_rows_scores_do_not_depend_on_its_neighbours(classifier, family):
    built = classifier(family, 1, dtype="bfloat16")
    with built.packed():
        one, other = (built.scores(built.encode(["Fry it", "Boil it", "Fry it"], [k, 0, k]))[1] for k in (1, 2))
    assert built.fast and torch.equal(one, other)
