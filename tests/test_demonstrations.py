"""A row among its own few-shot demonstrations is a leak, to the scan and to the audit. Other rows are none."""

from random import Random

import pandas as pd
import pytest
import tiny
from setups import load, supervised
from transformers import AutoModelForSequenceClassification

import labelprobe as lp
from labelprobe.scanning.demonstrations import MARKER

POOL = Random(0).sample(list(zip(tiny.EVERYDAY.text, tiny.EVERYDAY.label, strict=True)), 200)
CLASSES = sorted({label for _, label in POOL})
FORMS = {
    "keys": ("Text: {text}\nTopic: {label}\n\n", "Text: {text}\nTopic:"),
    "one line each": ("{text} => {label}\n", "{text} =>"),
    "another frame for the query": ('Example {at}: "{text}" is about {label}.\n', "Now classify: {text}"),
    "numbered": ("{at}. {text} ({label})\n", "9. {text}"),
    "label first": ("[{label}] {text}\n", "Which topic?\n{text}"),
    "json": ('{{"text": "{text}", "label": "{label}"}}\n', '{{"text": "{text}", "label": "'),
}


def shots(at, own=True, pool=POOL):
    dice = Random(at)
    others = dice.sample([pair for pair in pool if pair != pool[at]], 4)
    return dice.sample([*others[:3], pool[at] if own else others[3]], 4)


def prompt(text, shown, form="keys"):
    demonstration, query = FORMS[form]
    written = [demonstration.format(at=at, text=other, label=label) for at, (other, label) in enumerate(shown, 1)]
    return "".join(written) + query.format(text=text)


def frame(choose, form="keys", pool=POOL):
    return pd.DataFrame([{"text": prompt(text, choose(at), form), "label": own} for at, (text, own) in enumerate(pool)])


def chats(own):
    def turns(pairs):
        said = [pair for text, label in pairs for pair in (("user", text), ("assistant", label))]
        return [{"role": role, "content": content} for role, content in said]

    return [turns([*shots(at, own), pair]) for at, pair in enumerate(POOL)]


def found(data, **options):
    return [(each.level, each.rows) for each in lp.scan(data, **options).findings if each.marker == MARKER]


@pytest.mark.parametrize("form", FORMS)
def test_a_scan_finds_it_in_any_template(form):
    assert found(frame(shots, form)) == [("leak", len(POOL))]
    honest = lp.scan(frame(lambda at: shots(at, False), form))
    assert honest.verdict == "clean" and MARKER not in [each.marker for each in honest.findings]


def test_a_scan_finds_it_in_the_turns_of_a_chat():
    assert found(pd.DataFrame({"messages": chats(True)})) == [("leak", len(POOL))]
    assert lp.scan(pd.DataFrame({"messages": chats(False)})).verdict == "clean"


@pytest.mark.parametrize("columns", [["examples", "query"], ["query", "examples"]])
def test_demonstrations_in_a_column_of_their_own(columns):
    rows = [
        {"examples": "".join(f"{other} => {own}\n" for other, own in shots(at)), "query": text, "label": label}
        for at, (text, label) in enumerate(POOL)
    ]
    (worst,) = [each for each in lp.scan(pd.DataFrame(rows), text_column=columns).findings if each.marker == MARKER]
    assert (worst.level, worst.rows, worst.column) == ("leak", len(POOL), "examples")


def test_demonstrations_that_spell_the_classes_otherwise():
    rows = frame(shots)
    assert found(rows.assign(label=rows.label.map(CLASSES.index))) == [("leak", len(POOL))]


def test_only_some_rows_and_rows_that_are_there_twice():
    assert found(frame(lambda at: shots(at, at % 5 == 0))) == [("leak", len(POOL) // 5)]
    twice = POOL[:80] * 2
    ((level, rows),) = found(frame(lambda at: shots(at, pool=twice), pool=twice))
    assert level == "leak" and rows > len(twice) / 2


def test_a_fixed_prompt_that_shows_four_training_rows_is_a_note():
    assert found(frame(lambda at: POOL[:4])) == [("note", 4)]


def test_a_copy_that_says_nothing_of_the_class_is_no_leak():
    assert not found(frame(lambda at: [(text, Random(text).choice(CLASSES)) for text, _ in shots(at)]))
    twice = [f"Text: {text}\nTopics: {', '.join(CLASSES)}\nRead it again.\nText: {text}" for text, _ in POOL]
    assert not found(pd.DataFrame({"text": twice, "label": [label for _, label in POOL]}))


def test_a_last_line_that_a_class_shares_is_not_the_row():
    signed = [(f"{text}\nFrom: office {CLASSES.index(label)}", label) for text, label in POOL]
    assert not found(frame(lambda at: shots(at, False, signed), pool=signed))


def test_an_audit_names_the_rows_and_draws_the_copy(model):
    gpt2, tokenizer = load(model("gpt2"))

    def audit(choose):
        rows = [
            {"prompt": prompt(text, choose(at)[:2]), "completion": f" {own}"} for at, (text, own) in enumerate(POOL)
        ]
        return lp.audit(gpt2, supervised(tokenizer, rows), tokenizer=tokenizer)

    leaking = audit(lambda at: [POOL[at - 1], POOL[at if at % 4 == 0 else at - 2]])
    assert (leaking.verdict, leaking.findings[0].rows) == ("leak", tuple(range(0, len(POOL), 4)))
    drawn = leaking.alignment[(leaking.alignment.role == "label") & leaking.alignment.visible]
    assert POOL[0][0].rstrip(".!?") in "".join(drawn.token)
    assert audit(lambda at: shots(at, False)).verdict == "safe"
    fixed = audit(lambda at: POOL)
    assert fixed.verdict == "safe" and any("In 2 of 200 rows" in note for note in fixed.notes)


@pytest.mark.parametrize(("own", "expected"), [(True, "leak"), (False, "safe")])
def test_an_audit_of_chats(model, own, expected):
    llama, tokenizer = load(model("llama"))
    ids = tokenizer.apply_chat_template(chats(own), chat_template=tiny.CHAT, return_dict=True)["input_ids"]
    tokenizer.chat_template = tiny.CHAT
    assert lp.audit(llama, [{"input_ids": row, "labels": row} for row in ids], tokenizer=tokenizer).verdict == expected


def test_an_audit_of_a_classifier_whose_tokenizer_drops_line_breaks(model):
    bert, tokenizer = load(model("bert"), AutoModelForSequenceClassification, num_labels=len(CLASSES))

    def audit(own):
        texts = [
            prompt(text, [POOL[at - 1], POOL[at - 2 + 2 * own], POOL[at - 3]]) for at, (text, _) in enumerate(POOL)
        ]
        rows = [{**tokenizer(text), "labels": CLASSES.index(pair[1])} for text, pair in zip(texts, POOL, strict=True)]
        return lp.audit(bert, rows, tokenizer=tokenizer)

    assert "demonstrations" in audit(True).findings[0].message
    assert audit(False).verdict == "safe"
