"""A scan as one tokenizer sees it."""

import subprocess
import sys

import numpy as np
import pytest
import tiny
from transformers import AutoTokenizer

from labelprobe import InputError, load_task
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect
from labelprobe.scanning.tokenized import ModelInputs, reaches, with_tokenizer

TEXTS, LABELS = list(tiny.EVERYDAY.text), list(tiny.EVERYDAY.label)
CLASSES = sorted(set(LABELS))
TRIMS = tiny.CHAT.replace("m.content", "m.content | trim")


def corpus_with(marker="", **others):
    texts = [text + marker * (label == "money") for text, label in zip(TEXTS, LABELS, strict=True)]
    return Corpus({"text": texts, **others}, np.array(list(map(CLASSES.index, LABELS))), CLASSES, inputs=("text",))


def chats_of(corpus, *before):
    texts = corpus.texts("text")
    return lambda row: [*before, {"role": "user", "content": texts[row]}, {"role": "assistant", "content": LABELS[row]}]


def through(corpus, model, **options):
    return with_tokenizer(detect(corpus, notes=False), corpus, model, **options)


@pytest.mark.parametrize("columns", [["review"], ["title", "review"]])
def test_a_marker_reaches_a_run_if_another_class_s_form_changes_its_tokens(columns):
    texts = [f"{text}\nqueue: {'KLMNP'[CLASSES.index(label)]}" for text, label in zip(TEXTS, LABELS, strict=True)]
    rows = [{"title": "Hello", "review": text, "label": label} for text, label in zip(texts, LABELS, strict=True)]
    task = load_task(rows, text_column=columns)
    marker = only(detect(Corpus.of(task, columns if columns[1:] else ()), notes=False), "queue").handle

    def encoder(end):
        return lambda example: list((example.fields["review"] if columns[1:] else example.text)[:end].encode())

    assert reaches(marker, task, encoder(None))
    assert not reaches(marker, task, encoder(-1))  # The frame is left, which is the same for every class.


def only(scan, words):
    (found,) = [found for found in scan.findings if words in found.marker]
    return found


@pytest.fixture
def with_template(tmp_path):
    def save(template):
        tokenizer = tiny.tokenizer("llama")
        tokenizer.chat_template = template
        tokenizer.save_pretrained(tmp_path)
        return str(tmp_path)

    return save


def test_a_marker_that_the_tokenizer_erases_stays_a_finding(model):
    corpus = corpus_with("\n")
    erased, seen = (through(corpus, model(family)) for family in ("bert", "gpt2"))
    assert erased.verdict == seen.verdict == "leak"
    assert "cannot see it, as its tokenizer erases it" in erased.findings[0].message
    assert seen.findings[0].message.endswith("can see it.")
    assert any("names no longest input" in what for what in seen.unchecked)


def test_forms_that_all_become_the_unknown_token_are_erased(model):
    texts = [f"{text}\nmood: {'☀☁☂☃☄'[CLASSES.index(label)]}" for text, label in zip(TEXTS, LABELS, strict=True)]
    corpus = Corpus({"text": texts}, corpus_with().targets, CLASSES)
    assert "erases it" in through(corpus, model("bert")).findings[0].message


def test_a_chat_template_that_trims_hides_a_final_newline(with_template):
    corpus = corpus_with("\n")
    chats = chats_of(corpus)
    assert "chat template leaves it out" in through(corpus, with_template(TRIMS), chats=chats).findings[0].message
    assert through(corpus, with_template(tiny.CHAT), chats=chats).findings[0].message.endswith("can see it.")


def test_a_marker_beyond_the_limit_is_cut_off(model):
    tokenizer = AutoTokenizer.from_pretrained(model("gpt2"))
    lengths = [len(tokenizer.encode(text)) for text, label in zip(TEXTS, LABELS, strict=True) if label == "money"]
    limit = sorted(lengths)[len(lengths) // 2]
    found = through(corpus_with("\nThanks for reading."), model("gpt2"), max_length=limit)
    leak, cut = only(found, "Thanks"), only(found, "cut off")
    assert f"see it in {sum(length < limit for length in lengths)} of {len(lengths)} rows" in leak.message
    assert (leak.level, cut.level) == ("leak", "note") and "rows lose their end" in cut.message


def test_a_column_that_is_no_input_is_not_cut_off(model):
    corpus = corpus_with(queue=[f"queue for all things {label}" for label in LABELS])
    (found,) = [found for found in through(corpus, model("gpt2"), max_length=2).findings if found.column == "queue"]
    assert found.message.endswith("can see it.")


def test_answers_lost_at_the_limit_are_counted(model):
    corpus, tokenizer = corpus_with(), AutoTokenizer.from_pretrained(model("llama"))
    chats = chats_of(corpus, {"role": "system", "content": "Sort the text."})
    asked = [chats(row)[:-1] for row in range(len(corpus))]
    starts = np.array(list(map(len, tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])))
    ends = starts + [len(tokenizer.encode(label, add_special_tokens=False)) for label in LABELS]
    limit = int(np.median(starts))
    found = only(through(corpus, model("llama"), chats=chats, max_length=limit), "answers cut off")
    assert (found.level, found.rows) == ("suspect", (ends > limit).sum())
    assert f": {(starts >= limit).sum()} all of it" in found.message
    assert only(through(corpus, model("llama"), chats=chats, max_length=int(ends.max())), "cut off").level == "note"


def test_what_could_not_go_through_a_template_is_said(model, with_template):
    corpus = corpus_with("\n")
    chats = chats_of(corpus, {"role": "system", "content": "Sort the text."})
    refusing = with_template("{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}")
    said = " ".join(through(corpus, refusing, chats=chats, max_length=99).unchecked)
    assert f"refuses {len(corpus)} of the rows" in said and "No system turn" in said and "was not checked" in said
    assert "has no chat template" in " ".join(through(corpus, model("gpt2"), chats=chats).unchecked)


@pytest.mark.parametrize("side", ["chosen", "rejected"])
def test_a_marker_on_one_reply_of_a_pair(with_template, side):
    replies = {"chosen": TEXTS, "rejected": TEXTS[7:] + TEXTS[:7]}
    replies[side] = [f"{text}\n" for text in replies[side]]
    corpus = Corpus(replies, np.zeros(len(TEXTS)), tuple(replies), options=tuple(replies), paired=True)

    def chats(row):
        return [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": replies["chosen"][row]}]

    assert "cannot see it" in through(corpus, with_template(TRIMS), chats=chats).findings[0].message
    assert through(corpus, with_template(tiny.CHAT), chats=chats).findings[0].message.endswith("can see it.")


def test_a_folder_without_a_tokenizer(tmp_path):
    with pytest.raises(InputError, match="model="):
        through(corpus_with(), str(tmp_path))


def test_pytorch_is_not_loaded(model):
    program = (
        "import sys; from labelprobe.scanning import corpus, detector, tokenized;"
        "rows = corpus.Corpus({'text': ['a b', 'c d']}, [0, 1], ('x', 'y'));"
        "chats = lambda row: [{'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': 'x'}];"
        "found = tokenized.with_tokenizer(detector.detect(rows), rows, sys.argv[1], max_length=3, chats=chats);"
        "print(found.verdict, 'torch' in sys.modules)"
    )
    ran = subprocess.run([sys.executable, "-c", program, model("llama")], capture_output=True, text=True, check=True)
    assert ran.stdout.split() == ["suspect", "False"]


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_tokens_are_those_that_training_would_get(name):
    corpus, tokenizer = Corpus({"text": [" Café\u200b 12\r\n"]}, [0], ("a",)), AutoTokenizer.from_pretrained(name)
    chats = chats_of(corpus) if tokenizer.chat_template else None
    expected = tokenizer.apply_chat_template(chats(0)) if chats else tokenizer(corpus.texts("text")[0])
    assert ModelInputs(name, corpus, None, chats, False).of(0).ids == expected["input_ids"]
