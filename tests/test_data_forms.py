"""Pairs, nested columns, options and chats."""

import json
import pickle

import pandas as pd
import pytest

import labelprobe as lp
from labelprobe.cli.options import data_arguments
from labelprobe.data.splits import sample_task
from labelprobe.data.task import Reading
from labelprobe.data.unlabelled import prompts_for, read_examples

LABELS = ["yes", "no", "maybe"] * 10
FIRST, SECOND = [f"First {at}" for at in range(30)], [f"second {at}" for at in range(30)]
OPTIONS = [[f"{word} {at}" for word in ("red", "green", "blue")[: 2 + bool(at % 5)]] for at in range(30)]
GOLD = [at % len(options) for at, options in enumerate(OPTIONS)]


def pairs(first="premise", second="hypothesis", label="label"):
    return pd.DataFrame({first: FIRST, second: SECOND, label: LABELS})


def whole(source, **options):
    return lp.load_held_out(source, **options).splits["test"]


def lines(tmp_path, rows):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize("names", [("premise", "hypothesis"), ("Sentence1", "sentence2", "gold_label")])
def test_a_usual_pair_is_found_and_said(tmp_path, names):
    pairs(*names).iloc[:, ::-1].to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    task = lp.load_held_out(tmp_path / "a.tsv")
    assert task.text_columns == names[:2]
    assert task.splits["test"].examples[1] == lp.Example(
        "First 1\nsecond 1", {names[0]: "First 1", names[1]: "second 1"}, (1,)
    )
    assert f'"{names[0]}" and "{names[1]}"' in task.notices[0]
    assert Reading.model_validate_json(task.reading.model_dump_json()) == task.reading


def test_named_text_columns_keep_their_order_and_an_empty_cell_is_said():
    rows = pairs("a", "b")
    rows.loc[3, "a"] = " "
    task = lp.load_held_out(rows, text_column=["b", "A"])
    assert task.splits["test"].texts[2:4] == ["second 2\nFirst 2", "second 3\n"]
    assert 'row 4: "a" is empty' in task.notices[0]
    with pytest.raises(lp.InputError, match='"a" is named twice'):
        lp.load_task(rows, text_column=["a", "a"])


def test_the_fingerprint_has_the_text_columns_and_the_options_but_no_other_field():
    plain = pd.DataFrame({"text": [f"{a}\n{b}" for a, b in zip(FIRST, SECOND, strict=True)], "label": LABELS})
    task, wider = lp.load_task(plain), lp.load_task(plain.assign(id=range(30)), also_eval={"more": plain})
    assert task.fingerprint == wider.fingerprint != lp.load_task(pairs()).fingerprint
    assert task.splits["train"].fingerprint != wider.splits["train"].fingerprint
    assert task.keeping([]).splits["train"].fingerprint == wider.keeping([]).splits["train"].fingerprint
    quiz = pd.DataFrame({"question": FIRST, "choices": OPTIONS, "answer": GOLD})
    other = quiz.assign(choices=[[text.upper() for text in row] for row in OPTIONS])
    assert lp.load_task(quiz).fingerprint != lp.load_task(other).fingerprint


def test_an_answer_is_half_of_a_pair_only_if_it_is_a_text():
    rows = pairs("question", "answer")
    task, alone = lp.load_task(rows), lp.load_task(rows, text_column="question")
    assert (task.text_columns, alone.text_columns) == (("question", "answer"), ("question",))
    for answer in (rows.label.str.upper(), [["a list"]] * 29 + [[]]):
        assert lp.load_task(rows.assign(answer=answer)).fingerprint == alone.fingerprint
    assert lp.scan(rows.assign(answer=answer)).columns[0] == "question"


def test_labels_that_differ_by_a_full_stop_are_pointed_out():
    assert '"yes", "yes."' in " ".join(lp.load_task(pairs().replace("maybe", "yes.")).notices)


def test_fields_are_every_column_but_the_label_by_dotted_name(tmp_path):
    rows = [
        {"post": {"body": text, "by": {"id": at, "tags": ["a", "b"]}}, "label": label, "why": " so " * (at != 7)}
        for at, (text, label) in enumerate(zip(FIRST, LABELS, strict=True))
    ]
    task = lp.load_held_out(lines(tmp_path, rows))
    fields = {"post.body": "First 0", "post.by.id": "0", "post.by.tags": "a\nb", "why": "so"}
    assert task.splits["test"].examples[0] == lp.Example("First 0", fields, (2,))
    assert pickle.loads(pickle.dumps(task)).splits["test"].fingerprint == task.splits["test"].fingerprint
    assert list(task.keeping(["post.by.id"]).splits["test"].fields) == ["post.by.id"]
    for field, message in (("why", r'rows.jsonl, row 8: "why" is empty'), ("label", "{label}"), ("x", '"post.body"')):
        with pytest.raises(lp.InputError, match=message):
            task.keeping([field])
    with pytest.raises(lp.InputError, match=r'row 1: "post" holds a dict.*"post.body"'):
        lp.load_task(tmp_path / "rows.jsonl", text_column="post")


@pytest.mark.parametrize(
    "cell",
    [
        list,
        json.dumps,
        repr,
        lambda texts: "[" + " ".join(map(repr, texts)) + "]",
        lambda texts: [{"label": key, "text": text} for key, text in zip("ABC", texts, strict=False)],
        lambda texts: {"label": list("ABC")[: len(texts)], "text": texts},
        lambda texts: dict(zip("ABC", texts, strict=False)),
    ],
)
@pytest.mark.parametrize("gold", ["letter", "from-0", "from-1", "text"])
def test_options_and_golds_in_every_form_read_alike(cell, gold):
    golds = {
        "letter": [f"({'abc'[at]})" for at in GOLD],
        "from-0": GOLD,
        "from-1": [at + 1 for at in GOLD],
        "text": [row[at] for row, at in zip(OPTIONS, GOLD, strict=True)],
    }
    rows = pd.DataFrame({"question": FIRST, "options": map(cell, OPTIONS), "answer": golds[gold]})
    task = lp.load_held_out(rows)
    assert (task.classes, task.has_choices, task.text_columns) == (("A", "B", "C"), True, ("question",))
    assert task.splits["test"].choices == list(map(tuple, OPTIONS))
    assert task.splits["test"].targets[:, 0].tolist() == GOLD


def test_a_column_for_each_option_and_its_faults():
    rows = pd.DataFrame(dict(zip("xyz", row, strict=False)) for row in OPTIONS).assign(text=FIRST, label=GOLD)
    assert whole(rows, choices_column=["x", "y", "z"]).choices == list(map(tuple, OPTIONS))
    for column, value, message in (("y", "", 'row 2: option B in "y" is empty'), ("label", 7, 'row 2: the answer "7"')):
        with pytest.raises(lp.InputError, match=message):
            lp.load_task(rows.assign(**{column: rows[column].mask(rows.index == 1, value)}), choices_column=list("xyz"))


@pytest.mark.parametrize(
    ("options", "golds", "form", "places"),
    [(["a", "b", "c"], [1, 2], "from-1", [0, 1]), (["2", "1", "0"], [0, 2], "text", [2, 0])],
)
def test_a_gold_that_can_be_read_two_ways_is_not_guessed(options, golds, form, places):
    rows = pd.DataFrame({"text": FIRST, "o": [options] * 30, "label": golds * 15})
    with pytest.raises(lp.InputError, match=f"row 1: .*gold_form='{form}'"):
        lp.load_task(rows, choices_column="o")
    assert whole(rows, choices_column="o", gold_form=form).targets[:2, 0].tolist() == places


def test_a_flat_table_with_a_label_stays_classification_and_its_options_are_pointed_out():
    task = lp.load_task(pd.DataFrame({"question": FIRST, "choices": OPTIONS, "label": GOLD}))
    assert not task.has_choices
    assert (task.notices[0].code, task.notices[0].values) == ("options-unused", {"column": "choices"})


def turns(*said, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in said]


CHATS = {
    "messages": lambda text, label: {"messages": turns(("system", "Sort"), ("user", text), ("assistant", label))},
    "sharegpt": lambda text, label: {
        "conversations": turns(("system", "Sort"), ("human", text), ("gpt", label), keys=("from", "value"))
    },
    "parts": lambda text, label: {
        "messages": turns(("user", [{"type": "text", "text": f"Sort\n{text}"}]), ("assistant", label)),
        "category": "other",
    },
    "completion": lambda text, label: {"prompt": f"Sort\n{text}", "completion": f" {label}"},
    "turns": lambda text, label: {
        "prompt": turns(("system", "Sort"), ("user", text)),
        "completion": turns(("assistant", label)),
    },
    "alpaca": lambda text, label: {"instruction": "Sort", "input": text, "output": label},
}


@pytest.mark.parametrize("form", CHATS)
def test_a_chat_is_what_was_asked_and_its_label_the_last_reply(tmp_path, form):
    task = lp.load_held_out(lines(tmp_path, map(CHATS[form], FIRST, LABELS)))
    split = task.splits["test"]
    assert split.texts == [f"Sort\n{text}" for text in FIRST]
    assert [task.classes[at] for at in split.targets[:, 0]] == LABELS
    assert not any("maybe" in cell for cells in split.fields.values() for cell in cells)
    assert [row.text for row in read_examples(tmp_path / "rows.jsonl", task.reading)[1]] == split.texts


def test_replies_that_are_no_closed_set_need_a_pattern(tmp_path):
    replies = [f"Answer: no? Step {at}. Answer: {label}" for at, label in enumerate(LABELS)]
    path = lines(tmp_path, map(CHATS["messages"], FIRST, replies))
    with pytest.raises(lp.InputError, match=r"not a closed set.*answer_pattern="):
        lp.load_task(path)
    assert whole(path, answer_pattern=r"Answer: (\w+)").targets[:3, 0].tolist() == [2, 1, 0]
    for pattern, message in (("(", "not a regular expression"), ("Verdict", "matches nothing")):
        with pytest.raises(lp.InputError, match=message):
            lp.load_task(path, answer_pattern=pattern)
    judged = pd.DataFrame({"prompt": FIRST, "completion": replies, "label": [True, False] * 15})
    assert lp.load_task(judged).text_columns == ("prompt", "completion")


def test_further_test_sets_are_held_out_and_sampled():
    revised = pairs("PREMISE").assign(label=["No", "no", "yes"] * 10)
    task = lp.load_task(pairs(), also_eval={"revised": revised})
    assert task.held_out == ["validation", "test", "revised"]
    assert task.counts().revised.to_dict() == {"maybe": 0, "no": 20, "yes": 10}
    assert task.splits["revised"].fields["premise"] == FIRST
    assert len(sample_task(task, None, 3).splits["revised"]) == 3
    for sets, message in (
        ({"dev": revised}, "another split's"),
        ({"../up": revised}, "letters, digits"),
        ({"new": revised.assign(label="never")}, 'row 1: the label "never" is not a class'),
        ({"new": revised.drop(columns="hypothesis")}, 'no column "hypothesis"'),
    ):
        with pytest.raises(lp.InputError, match=message):
            lp.load_task(pairs(), also_eval=sets)


def test_new_rows_are_read_as_the_run_s_were(caplog):
    rows = pd.DataFrame({"text": FIRST, "body": SECOND, "label": LABELS})
    reading = lp.load_task(rows, text_column="body").reading
    for data in (rows, SECOND, rows.to_dict("records"), [lp.Example(text) for text in SECOND]):
        assert [row.text for row in read_examples(data, reading)[1]] == SECOND
    assert read_examples(rows, reading, text_column="text")[1][0].text == "First 0"
    assert read_examples(rows, reading, fields=["text"])[1][0].fields == {"text": "First 0"}
    with pytest.raises(lp.InputError, match='reads the column "body"'):
        read_examples(rows[["text"]], reading)
    assert [row.text for row in read_examples(rows, None)[1]] == FIRST
    assert 'read from "text", not "body"' in caplog.text


def test_new_rows_of_a_pair_or_with_options():
    reading = lp.load_task(pairs()).reading
    renamed = read_examples(pairs("a", "b"), reading, text_column=["a", "b"])[1][0]
    assert renamed == lp.Example("First 0\nsecond 0", {"premise": "First 0", "hypothesis": "second 0"})
    with pytest.raises(lp.InputError, match="texts alone are not enough"):
        read_examples(FIRST, reading)
    quiz = pd.DataFrame({"question": FIRST, "choices": OPTIONS, "answer": GOLD})
    asked = read_examples([{"question": "Why?", "choices": ["a", "b"]}, {}], lp.load_task(quiz).reading)[1]
    assert asked == [lp.Example("Why?", choices=("a", "b")), lp.Example("")]


def test_served_prompts_are_read_for_a_run_as_for_a_scan(tmp_path):
    task = lp.load_task(pd.DataFrame({"review": FIRST, "desk": SECOND, "label": LABELS}), raw=True)
    (tmp_path / "live.txt").write_text("One, two \nthree\n")
    for source in (tmp_path / "live.txt", pd.DataFrame({"Prompt": ["One, two ", "", "three"]}), ["One, two ", "three"]):
        assert prompts_for(task, source, ["text"]) == {"text": ["One, two ", "three"]}
    assert prompts_for(task, [{"review": "a", "desk": "b"}], ["text", "desk"]) == {"text": ["a"], "desk": ["b"]}
    assert prompts_for(lp.load_task(pairs()), [{"premise": "a"}], ["hypothesis"]) == {"hypothesis": [""]}


def test_flags_become_arguments():
    values = {"text_column": ["a"], "choices_column": ["x", "y"], "also_eval": ["b=c=d.csv"], "class_names": "0=u, 1=v"}
    wanted = {"text_column": "a", "choices_column": ["x", "y"], "also_eval": {"b": "c=d.csv"}}
    assert data_arguments(values) == wanted | {"class_names": {"0": "u", "1": "v"}}
    for sets in (["file.csv"], ["a=b", "a=c"]):
        with pytest.raises(lp.InputError, match="--also-eval"):
            data_arguments({"also_eval": sets})
