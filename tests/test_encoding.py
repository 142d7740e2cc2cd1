import json
from dataclasses import replace
from math import log2

import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import labelprobe as lp
from labelprobe.encoding.prompt import Shown
from labelprobe.encoding.verdict import mutual_information
from perturbations import CASES, InputError, Layout, Role

TEXTS = st.lists(st.text() | st.sampled_from(["</s>", "[MASK]", "<mask>", "{label}", " 3", "soup " * 50])).map("".join)
FAMILIES = st.sampled_from(["gpt2", "llama", "bert", "roberta"])


def with_role(encoded, role):
    return tuple(index for index, own in zip(encoded.ids, encoded.roles, strict=True) if own is role)


@given(FAMILIES, st.sampled_from(["lab", "voc"]), TEXTS, st.integers(36, 90))
def test_roles_cover_the_input_and_only_the_text_is_cut(planned, family, head, text, limit):
    kept = set()
    for case in (None, 0, 3, 5, 6, 7, 8):
        plan, _, pretrained = planned(family, case, head=head, max_length=limit)
        prompt, vocabulary = plan.prompt, pretrained.vocabulary
        (whole,) = prompt.tokenize(vocabulary, [text], training=True)
        for encoded, uncut in zip(
            prompt.every_form(whole.ids), replace(prompt, room=10**6).every_form(whole.ids), strict=True
        ):
            assert len(encoded.ids) == len(encoded.roles) <= limit
            assert all(0 <= position < len(encoded.ids) for position in encoded.reads[0])
            assert all(with_role(encoded, role) == with_role(uncut, role) for role in Role if role is not Role.TEXT)
            kept.add(with_role(encoded, Role.TEXT))
    (tokens,) = kept
    assert tokens == whole.ids[: len(tokens)]
    assert not text.strip() or not set(tokens) & (vocabulary.special - {vocabulary.unknown})


@given(FAMILIES, st.integers(0, 8), st.permutations(["cooking", "health", "money"]), st.integers(36, 60))
def test_evaluation_inputs_never_depend_on_the_gold_class(model, tmp_path_factory, family, case, names, limit):
    rows = tiny.frame()
    relabelled = rows.assign(label=rows.label.replace(dict(zip(["cooking", "health", "money"], names, strict=True))))
    exports = []
    for data in (rows, relabelled):
        folder = tmp_path_factory.mktemp("export")
        lp.perturb(data, model=model(family), cases=[case], max_length=limit, export=folder)
        lines = next(folder.glob(f"*/*/case-{case}/test.jsonl")).read_text().splitlines()
        exports.append([(row["input_ids"], row["reads"]) for row in map(json.loads, lines)])
    assert exports[0] == exports[1]


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "roberta"])
@pytest.mark.parametrize("template", ["{text} {cue} {label}{trailer}", 'Text: {text}\nAnswer: "{label}"'])
def test_segments_get_the_ids_of_running_text(planned, family, template):
    plan, _, pretrained = planned(family, layout=Layout("mine", template))
    (encoded,) = plan.prompt.encode(pretrained.vocabulary, ["Fry the onions"], [Shown.everywhere([2])])
    whole = template.format(text="Fry the onions", cue="The predicted category is:", label=2, trailer=".")
    assert list(encoded.ids) == pretrained.vocabulary.tokenizer(whole)["input_ids"]
    assert with_role(encoded, Role.LABEL) == plan.prompt.targets[2]


def test_a_space_that_the_tokenizer_keeps_apart_ends_the_cue(planned):
    for case in (None, 0, 4):
        plan, _, pretrained = planned("llama", case)
        for encoded in plan.prompt.every_form((9,)):
            assert pretrained.vocabulary.tokens(with_role(encoded, Role.CUE))[-2:] == [":", " "]


def test_leak_bits_is_the_mutual_information():
    assert mutual_information([1] * 7, 1) == pytest.approx(log2(7))
    assert mutual_information([2, 1, 1], 1) == 1.5
    assert mutual_information([1] * 7, 0) == 0
    # Two classes at r = 0.5 are a binary channel that errs a quarter of the time.
    assert mutual_information([1, 1], 0.5) == pytest.approx(1 + 0.25 * log2(0.25) + 0.75 * log2(0.75))


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("gpt2", {"case": 8}, ("leak", "self")),
        ("gpt2", {"case": 1}, ("leak", "attention")),
        ("bert", {"case": 0}, ("leak", "self")),
        ("gpt2", {"case": 8, "read_at": "label"}, ("safe", None)),
        ("gpt2", {"case": 6, "read_at": "label"}, ("safe", None)),
        ("gpt2", {"layout": Layout("mine", "{text} Answer: {label}.")}, ("safe", None)),
        ("gpt2", {"layout": Layout("mine", "{text} Answer: {label}."), "read_at": "last"}, ("leak", "self")),
        ("gpt2", {"layout": Layout("m", "{text} {synonym} so {label}", "{text} so {slot}")}, ("leak", "attention")),
        ("gpt2", {"layout": Layout("mine", "{random} {text} is {label}", "{text} is {slot}")}, ("safe", None)),
        ("gpt2", {"layout": Layout("mine", "{text} is {label}", "{text} was {slot}")}, ("mismatch", None)),
        ("gpt2", {"case": 0, "head": "lab", "pooling": "first"}, ("safe", None)),
        ("gpt2", {"case": 8, "head": "lab", "pooling": "mean"}, ("leak", "self")),
        ("bert", {"case": 3, "head": "lab", "pooling": "mean"}, ("mismatch", None)),
        ("gpt2", {"case": 0, "instruction": "few-shot"}, ("safe", None)),
        ("bert", {"instruction": "list"}, ("safe", None)),
        ("llama", {"case": 8, "head": "answer", "chat_template": True}, ("safe", None)),
        ("llama", {"case": 1, "head": "answer", "chat_template": True}, ("leak", "attention")),
        ("llama", {"case": 0, "chat_template": True}, ("safe", None)),
    ],
)
def test_verdict_and_route(planned, family, settings, expected):
    verdict = planned(family, **settings).plan.verdict
    assert (verdict.verdict, verdict.route) == expected


def test_classes_that_share_a_form_or_an_unreliable_label_leak_less(planned):
    wording = {"classes": {"health": {"paraphrase": "other"}, "money": {"paraphrase": "other"}}}
    assert planned("bert", 7, wording=wording).plan.verdict.leak_bits == pytest.approx(log2(3) - 2 / 3)
    assert 0 < planned("bert", layout=replace(CASES[1], name="half", reliability=0.5)).plan.verdict.leak_bits < 1


@pytest.mark.parametrize(
    ("family", "head", "initials"),
    [
        ("bert", "lab", "sllsslllll"),
        ("bert", "voc", "sllmslllll"),
        ("gpt2", "lab", "sllmslllll"),
        ("gpt2", "voc", "smlmsmllll"),
    ],
)
def test_multi_label_verdicts_are_the_worst_slots(model, multi_task, family, head, initials):
    verdicts = lp.perturb(multi_task, model=model(family), head=head, dry_run=True).verdicts
    assert "".join(verdicts.verdict.str[0]) == initials
    assert set(verdicts.leak_bits) == {0, 1}


def test_multi_label_case_8_puts_the_trailer_after_each_value(planned, multi_task):
    plan, _, pretrained = planned("gpt2", 8, multi_task)
    encoded = plan.prompt.assemble((9,), Shown.everywhere([1, 0, 1]))
    assert pretrained.vocabulary.tokenizer.decode(encoded.ids).endswith(": 1. 0. 1.")
    assert [encoded.roles[position] for (position,) in encoded.reads] == [Role.LABEL] * 3


def test_the_chat_template_wraps_the_layout_with_roles_intact(planned):
    plan, _, pretrained = planned("llama", 0, head="answer", chat_template=True, instruction="question")
    tokenizer = pretrained.vocabulary.tokenizer
    (encoded,) = plan.prompt.encode(pretrained.vocabulary, ["Fry it"], [Shown.everywhere([0])])
    question = "Which category does the text below belong to?\nFry it The predicted category is:"
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "cooking"}]
    assert tokenizer.decode(encoded.ids) + "<end>\n" == tokenizer.apply_chat_template(turns, tokenize=False)
    assert tokenizer.decode(with_role(encoded, Role.TEXT)) == "Fry it"
    assert tokenizer.decode(plan.prompt.targets[0]) == "cooking<end>"


@pytest.mark.parametrize("language", ["en", "zh"])
def test_demonstrations_come_from_training_data(planned, task, language):
    plan, _, pretrained = planned("bloom", instruction="few-shot", language=language)
    instruction = pretrained.vocabulary.tokenizer.decode(with_role(plan.prompt.assemble((9,)), Role.INSTRUCTION))
    shown = {name: sum(text in instruction for text in split.texts) for name, split in task.splits.items()}
    assert shown == {"train": 4, "validation": 0, "test": 0}


def test_many_classes_get_distinct_single_token_codes(model):
    rows = pd.DataFrame({"text": [f"text {at}" for at in range(900)], "label": [f"c{at % 300}" for at in range(900)]})
    preview = lp.perturb(rows, model=model("bert"), cases=[0, 5], dry_run=True)
    assert preview.verdicts.leak_bits.tolist() == pytest.approx([0, log2(300), log2(300)])


def test_a_template_longer_than_the_limit_is_refused(planned):
    with pytest.raises(InputError, match=r"leaves none for the text.*max_length="):
        planned("gpt2", layout=Layout("long", "word " * 300 + "{text} {label}"))
