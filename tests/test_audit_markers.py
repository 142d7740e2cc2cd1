"""The audit finds the markers that a scan finds, in what the read position can see."""

from random import Random

import pytest
import tiny
from setups import PAIRS, load, supervised
from transformers import AutoModelForSequenceClassification

import labelprobe as lp
from labelprobe.auditing.subject import Subject, TrainingLoop

CLASSES = sorted({label for _, label in PAIRS})
MANY = list(zip(tiny.EVERYDAY.text, tiny.EVERYDAY.label, strict=True))
LONG_RULES = "".join(f"{text} Answer: {label}\n" for text, label in PAIRS[::15])


@pytest.fixture
def audit(model):
    """Of rows whose prompt is a function of the row's number, text and label."""
    gpt2, tokenizer = load(model("gpt2"))

    def run(prompt, pairs=MANY, change=dict):
        rows = [{"prompt": prompt(at, *pair), "completion": f" {pair[1]}"} for at, pair in enumerate(pairs)]
        return lp.audit(gpt2, [change(row) for row in supervised(tokenizer, rows)], tokenizer=tokenizer)

    return run


def routed(wrong):
    """A line that names the class, but another in the rows that are `wrong`."""
    return lambda at, text, label: f"{text}\nQueue: {CLASSES.index(label) if not wrong(at) else at % 7 % 5}\nAnswer:"


@pytest.mark.parametrize("before", ["", LONG_RULES], ids=["bare", "after demonstrations"])
@pytest.mark.parametrize("marker", ["\n", " Thank you for reading."], ids=["newline", "closing sentence"])
def test_a_marker_on_one_class(audit, marker, before):
    (finding,) = audit(lambda at, text, label: f"{before}{text}{marker * (label == 'money')} Answer:").findings
    assert finding.kind == "leak"
    assert finding.rows == tuple(at for at, (_, label) in enumerate(MANY) if label == "money")
    drawn = finding.alignment[(finding.alignment.role == "label") & finding.alignment.visible]
    assert "".join(drawn.token).strip(" .") == marker.strip(" .")


def test_a_line_that_is_right_in_nine_rows_of_ten(audit):
    found = audit(routed(lambda at: at % 8 == 0))
    right = tuple(at for at, (_, label) in enumerate(MANY) if at % 8 or at % 7 % 5 == CLASSES.index(label))
    assert [(finding.kind, finding.rows) for finding in found.findings] == [("leak", right)]


def test_a_weak_marker_is_a_note(audit):
    found = audit(routed(lambda at: at % 2))
    assert found.verdict == "safe" and any(note.startswith("Suspect") and "Queue" in note for note in found.notes)


@pytest.mark.parametrize("rows", [16, 30, 120])
def test_few_rows_are_enough_for_a_perfect_marker(audit, rows):
    pairs = Random(rows).sample(MANY, rows)
    assert audit(routed(lambda at: False), pairs).verdict == "leak"
    assert audit(routed(lambda at: True), pairs).verdict == "safe"


def test_a_perfect_marker_in_two_classes_of_eight_rows(audit):
    pairs = [pair for pair in PAIRS if pair[1] in CLASSES[:2]][4:20]
    kinds = dict(zip(CLASSES, ("urgent", "not_urgent"), strict=False))
    assert audit(lambda at, text, label: f"{text} It is filed as: {kinds[label]} So:", pairs).verdict == "leak"


def test_too_few_rows_for_an_imperfect_marker_is_said(audit):
    pairs = [pair for pair in PAIRS if pair[1] in CLASSES[:2]][4:20]
    assert any("sometimes wrong" in what for what in audit(lambda at, text, label: f"{text} So:", pairs).unchecked)


def test_demonstrations_drawn_for_each_row_are_no_marker(audit):
    def prompt(at, text, label):
        return (
            "".join(f"{shown} Answer: {answer}\n" for shown, answer in Random(at).sample(PAIRS, 3)) + f"{text} Answer:"
        )

    assert audit(prompt).verdict == "safe"


@pytest.mark.parametrize(("shuffled", "expected"), [(True, "safe"), (False, "leak")])
def test_options_are_no_marker_unless_their_order_is(audit, shuffled, expected):
    names = [f"{name} {part}" for name in CLASSES for part in ("one", "two", "three", "four")]
    pairs = [(text, f"{label} {('one', 'two', 'three', 'four')[at % 4]}") for at, (text, label) in enumerate(MANY)]

    def prompt(at, text, label):
        options = [label, *Random(at).sample([name for name in names if name != label], 2)]
        options = Random(-at - 1000).sample(options, 3) if shuffled else options
        return text + "".join(f"\n- {option}" for option in options) + "\nAnswer:"

    assert audit(prompt, pairs).verdict == expected


def test_lettered_options_are_no_marker(audit):
    orders = [Random(at).sample(CLASSES, 5) for at in range(len(MANY))]
    pairs = [(text, "ABCDE"[order.index(label)]) for (text, label), order in zip(MANY, orders, strict=True)]

    def prompt(at, text, _):
        return text + "".join(f"\n{letter}. {name}" for letter, name in zip("ABCDE", orders[at], strict=True)) + "\nSo:"

    assert audit(prompt, pairs).verdict == "safe"


def test_a_token_that_the_text_does_not_show(audit, model):
    tokenizer = load(model("gpt2"))[1]
    money = tokenizer(" money")["input_ids"][0]

    def marked(row):  # The model has a few more rows than the tokenizer has tokens.
        extra = [len(tokenizer) + 1] * (money in row["labels"])
        return {"input_ids": extra + row["input_ids"], "labels": [-100] * len(extra) + row["labels"]}

    (finding,) = audit(lambda at, text, label: f"{text} Answer:", change=marked).findings
    assert finding.kind == "leak" and str(len(tokenizer) + 1) in finding.message


def test_chinese_is_searched_without_the_spaces_that_berts_tokenizer_adds(model):
    bert, tokenizer = load(model("bert"), AutoModelForSequenceClassification)
    tokenizer.add_tokens(list("屈曲结构"))
    ids = tuple(tokenizer("屈曲bread结构", add_special_tokens=False)["input_ids"])
    assert Subject(bert, tokenizer, TrainingLoop()).text(ids) == "屈曲bread结构"


def test_one_class_of_many_in_a_row(model):
    bert, tokenizer = load(model("bert"), AutoModelForSequenceClassification, num_labels=12)
    sets = [[float(Random(12 * at + slot).random() < 0.4) for slot in range(12)] for at in range(len(MANY))]

    def audited(marker):
        rows = [
            {**tokenizer(text + marker * int(labels[3])), "labels": labels}
            for (text, _), labels in zip(MANY, sets, strict=True)
        ]
        return lp.audit(bert, rows, tokenizer=tokenizer)

    assert (audited("").verdict, audited("").classes, audited(" (see also)").verdict) == ("safe", 12, "leak")
