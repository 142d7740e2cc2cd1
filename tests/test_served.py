"""A model that was trained elsewhere gets the scores that plain Transformers gives it, or none."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from setups import load, sft
from ticket_rows import DESKS, WORDS, tickets
from tokenizers import processors
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertForSequenceClassification,
)

import labelprobe as lp
from labelprobe.encoding.architectures import Decoder
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.models.fastpath import FastPath
from labelprobe.report.inputs import marked_inputs
from perturbations import Layout

NAMES, MARKER, PLAIN = dict(enumerate(WORDS)), r"\nqueue: (\w+)", Layout("plain", "{text}")
ROWS = tickets(rows=90)
TEST = ROWS.query("split == 'test'")
pytest_plugins = ["ticket_models"]
pytestmark = pytest.mark.usefixtures("no_report")


def examined(model, tokenizer, rows, out, layout=None, **options):
    (run,) = lp.examine(model, tokenizer, rows, layout, **{"probes": [], "probe_rows": 3} | options, out=out).runs
    return run


def classifier(folder, **options):
    torch.manual_seed(0)
    model, tokenizer = load(folder, AutoModelForSequenceClassification, **{"id2label": NAMES} | options)
    return model.eval(), tokenizer


@torch.no_grad()
def assert_own_logits(run, model, tokenizer, *columns):
    own = [model(**tokenizer(*row, truncation=True, return_tensors="pt")).logits for row in zip(*columns, strict=True)]
    np.testing.assert_allclose(np.stack(run.table("predictions", "test").scores), torch.cat(own), atol=2e-3)


def tokens_with_role(run, role):
    return "".join(run.table("alignment").query("stage == 'training' and role == @role").token).replace("#", "")


def test_a_pair_has_its_segment_ids(model, tmp_path):
    own, tokenizer = classifier(model("bert"))
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    rows = ROWS.rename(columns={"text": "hypothesis"}).assign(premise=tiny.EVERYDAY.text[:90].tolist())
    run = examined(own, tokenizer, rows, tmp_path, PLAIN, probes=["knockout", "logit_lens"], texts=2)
    assert_own_logits(run, own, tokenizer, rows.premise[TEST.index], TEST.text)
    assert run.skipped_probes() == []


def test_a_text_may_hold_the_padding_token(model, tmp_path):
    own, tokenizer = classifier(model("roberta"))
    rows = ROWS.assign(text=ROWS.text.mask(ROWS.index == TEST.index[7], "a <pad> b"))
    assert_own_logits(examined(own, tokenizer, rows, tmp_path, PLAIN), own, tokenizer, rows.text[TEST.index])


def test_an_added_token_is_one_token_and_is_the_marker(model, tmp_path):
    own, tokenizer = classifier(model("bert"))
    tokenizer.add_tokens([f"<{desk}>" for desk in DESKS.values()], special_tokens=True)
    rows = tickets(" <{}>", 90)
    assert_own_logits(examined(own, tokenizer, rows, tmp_path, PLAIN), own, tokenizer, rows.text[TEST.index])
    marked = examined(own, tokenizer, rows, tmp_path, marker=r" <(\w+)>").table("alignment").query("role == 'label'")
    assert len(marked) == 1 and marked.token.item() in tokenizer.get_added_vocab()


def test_an_input_is_cut_only_at_the_models_own_limit(tmp_path):
    own, tokenizer = classifier(tiny.save_model("bert", tmp_path / "long", max_position_embeddings=600))
    tokenizer.model_max_length = 600
    rows = ROWS.assign(text=["a " * (575 + at % 4 * 10) + text for at, text in enumerate(ROWS.text)])
    run, texts = examined(own, tokenizer, rows, tmp_path, PLAIN), rows.text[TEST.index]
    assert_own_logits(run, own, tokenizer, texts)
    cut = np.mean([len(ids) > 600 for ids in tokenizer(texts.tolist()).input_ids])
    assert 0 < run.record.measures["test"].truncated_share == cut < 1


@pytest.mark.parametrize("padding", [None, 1, 2])
def test_a_decoder_is_read_where_it_pools(model, tmp_path, padding):
    own, tokenizer = classifier(model("gpt2"), pad_token_id=padding)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    run = examined(own, tokenizer, ROWS, tmp_path, PLAIN)
    assert_own_logits(run, own, tokenizer, TEST.text)
    read = run.table("alignment").query("stage == 'training' and read").token.item()
    assert (read == "</s>") == (padding != 2) and own.config.pad_token_id == padding


def test_a_masked_language_model_is_read_at_its_mask(model, tmp_path):
    own, tokenizer = load(model("bert"), AutoModelForMaskedLM)
    wording = {"classes": {name: {"code": name} for name in WORDS}}
    run = examined(own, tokenizer, ROWS, tmp_path, Layout("cloze", *["{text} is {slot} ."] * 2), wording=wording)
    inputs = tokenizer([f"{text} is [MASK] ." for text in TEST.text], padding=True, return_tensors="pt")
    logits = own(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].detach()
    expected = logits[:, tokenizer.convert_tokens_to_ids(list(WORDS))]
    np.testing.assert_allclose(np.stack(run.table("predictions", "test").scores), expected, atol=1e-3)


def chats(rows, reply="{}"):
    """Every second has a system turn, and every third an earlier round."""
    earlier = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Go on."}]
    turns = [
        [{"role": "system", "content": "Sort it."}] * (at % 2)
        + earlier * (at % 3 == 0)
        + [{"role": "user", "content": row.text}, {"role": "assistant", "content": reply.format(row.label)}]
        for at, row in enumerate(rows.sample(frac=1, random_state=0).itertuples())
    ]
    return pd.DataFrame({"messages": turns, "split": rows.split.tolist()})


def test_each_chat_is_written_by_the_models_template_with_its_own_turns(model, tmp_path):
    own, tokenizer = load(model("llama"))
    tokenizer.chat_template = tiny.CHAT.replace("m.content", "m.content | trim")
    data = chats(ROWS.assign(text=" " + ROWS.text))
    run = examined(own, tokenizer, data, tmp_path, marker=MARKER, head="answer")
    inputs = run.record.prompt.encode(Vocabulary(tokenizer, Decoder()), run.task.splits["test"].examples)
    prompts = [turns[:-1] for turns in data.messages[TEST.index]]
    expected = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    assert [list(one.ids[: one.source.length]) for one in inputs] == expected
    assert tokens_with_role(run, "label").strip().startswith("queue: ") and "user" in tokens_with_role(run, "special")
    (_, shown), _ = marked_inputs(lp.load_study(tmp_path).panels[0].variants[0])
    assert [part.text.split()[0] for part in shown if part.marked] == ["↵queue:"] and shown[0].text[0] != "↵"
    with pytest.raises(lp.InputError, match=r"row 1: this chat has tools.*apply_chat_template"):
        examined(own, tokenizer, data.assign(tools='[{"name": "route"}]'), tmp_path, marker="auto")


def test_a_language_model_keeps_its_marker_when_a_text_is_too_long(model, tmp_path):
    own, tokenizer = load(model("gpt2"))
    rows = ROWS.assign(text="a " * 300 + ROWS.text)
    run = examined(own, tokenizer, rows, tmp_path, Layout("mine", "{text} Answer: {label}"), marker=MARKER)
    assert tokens_with_role(run, "label").strip().startswith("queue: ") and len(run.table("alignment")) <= 2 * 192
    assert run.record.measures["test"].truncated_share == 1


def test_a_fixed_sentence_round_the_label_is_one_long_label(model, tmp_path):
    data = chats(tickets(), "It is {} then.")
    train = data.query("split == 'train'")[["messages"]].to_dict("records")
    trainer = sft(model("llama"), train, tmp_path / "sft", learning_rate=1e-2, num_train_epochs=6)
    options = {"marker": "auto", "answer_pattern": r"It is (\w+)", "eval_rows": 30}
    trainer.train()
    run = examined(trainer.model, trainer.processing_class, data, tmp_path, **options)
    assert run.record.codes[0] == "It is cooking then." and run.conditions()["present"] > 0.9


class Unmasked(BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, **_):
        return super().forward(input_ids)


def test_a_model_that_we_cannot_run_as_transformers_does_is_refused(model, tmp_path):
    own, tokenizer = load(model("bert"), Unmasked, id2label=NAMES)
    rows = ROWS.assign(text=["a " * (at % 7) + text for at, text in enumerate(ROWS.text)])
    with pytest.raises(lp.InputError, match=r"the tokens agree, and the logits differ by .*changes with padding"):
        examined(own, tokenizer, rows, tmp_path, PLAIN)

    class Shifting(type(tokenizer)):
        def __call__(self, *texts, **options):
            found = super().__call__(*texts, **options)
            if options.get("return_tensors"):
                found["input_ids"][:, 2] = self.mask_token_id
            return found

    tokenizer.__class__ = Shifting
    with pytest.raises(lp.InputError, match=r'token 3 is "\[MASK\]" in Transformers'):
        examined(classifier(model("bert"))[0], tokenizer, ROWS, tmp_path, PLAIN)
    assert not list(tmp_path.iterdir())


def test_the_fast_path_scores_a_model_only_if_it_gives_the_logits_of_transformers(model, tmp_path, monkeypatch):
    def packed_lines(out):
        with mock.patch.object(FastPath, "pack", autospec=True, side_effect=FastPath.pack) as pack:
            assert_own_logits(
                examined(own, tokenizer, rows, out, PLAIN), own, tokenizer, rows.premise[TEST.index], TEST.text
            )
        return max(len(call.args[1]) for call in pack.call_args_list)

    own, tokenizer = classifier(model("bert"))
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    rows = ROWS.rename(columns={"text": "hypothesis"}).assign(premise=tiny.EVERYDAY.text[:90].tolist())
    assert packed_lines(tmp_path / "a") > 10
    # A fault that the fast path's own check cannot see, since its rows have no segment ids.
    monkeypatch.setattr("labelprobe.models.fastpath.Line.types", property(lambda _: [], lambda *_: None), raising=False)
    assert packed_lines(tmp_path / "b") <= 10


@pytest.fixture(scope="module")
def unnamed(leaning):
    """Its outputs are health, money and cooking."""
    model, tokenizer = load(leaning, AutoModelForSequenceClassification)
    for weights in model.classifier.parameters():
        weights.data = weights.data[[1, 2, 0]]
    model.config.id2label = {output: f"LABEL_{output}" for output in range(3)}
    return model, tokenizer


def test_unnamed_outputs_are_put_in_order_by_the_models_predictions(unnamed, tmp_path):
    run = examined(*unnamed, tickets(), tmp_path, marker=MARKER)
    assert run.conditions()["present"] == 1
    assert any('outputs are "health", "money", "cooking"' in notice for notice in run.record.notices)
    given = examined(*unnamed, tickets(), tmp_path, marker=MARKER, model_classes=["money", "health", "cooking"])
    assert given.key != run.key and given.conditions()["present"] == pytest.approx(1 / 3)


def test_an_order_that_is_in_doubt_is_asked_for(unnamed, model, tmp_path):
    with pytest.raises(lp.InputError, match=r"do not tell .* model_classes="):
        examined(*load(model("bert"), AutoModelForSequenceClassification, num_labels=3), ROWS, tmp_path, PLAIN)
    numbered = tickets().assign(label=lambda rows: rows.label.map({"cooking": 0, "health": 1, "money": 2}))
    with pytest.raises(lp.InputError, match=r"do not fit the data's class numbers.*model_classes=\['1', '2', '0'\]"):
        examined(*unnamed, numbered, tmp_path, PLAIN)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (ROWS, {"marker": "queue:"}, "is the same for every class"),
        (ROWS, {"marker": "(?s).*"}, "leaves no text"),
        (ROWS, {"marker": MARKER, "max_length": 5}, "is cut off at 5 tokens"),
        (
            tickets("", 90).assign(text=lambda r: r.text + r.label.map({"money": "\n"}).fillna("")),
            {"marker": "\n"},
            "erases",
        ),
        (pd.concat([ROWS.drop(TEST.index), tickets("", 90).loc[TEST.index]]), {"marker": MARKER}, "No held-out row"),
        (ROWS.assign(text=ROWS.text + [" a", " b"] * 45), {"marker": " ([ab])$"}, "does not follow the class"),
    ],
)
def test_a_marker_that_is_not_really_tested_is_an_error(unnamed, tmp_path, rows, options, cause):
    with pytest.raises(lp.InputError, match=cause):
        examined(*unnamed, rows, tmp_path, model_classes=["health", "money", "cooking"], **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "classes", "columns"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["negative", "positive"], ["text"]),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", ["0", "1"], ["query", "text"]),
    ],
)
def test_classifiers_from_the_hub_get_their_own_logits(tmp_path, name, classes, columns):
    texts = tiny.EVERYDAY.text[:12].tolist()
    rows = pd.DataFrame({"query": texts[::2] * 2, "text": texts, "label": classes * 6})
    run = examined(name, None, rows, tmp_path, PLAIN, text_column=columns, model_classes=classes)
    own, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    logits = own(**tokenizer(*(rows[own].tolist() for own in columns), padding=True, return_tensors="pt")).logits
    found = np.stack(run.table("predictions").scores)
    np.testing.assert_allclose(found[:, -logits.shape[1] :], logits.detach(), atol=1e-3)
