import json
import logging
import re
import shlex

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny

import labelprobe as lp
from labelprobe.data import table as limits
from labelprobe.data.splits import sample_task

ROWS = pd.DataFrame({"text": [f'Text {at}, "quoted"; café' for at in range(30)], "label": ["good", "bad", "NA"] * 10})
CLEAN = lp.load_task(ROWS).fingerprint
CSV = ROWS.to_csv(index=False)


def written(tmp_path, content, name="data.csv", encoding="utf-8"):
    path = tmp_path / name
    path.write_bytes(content.encode(encoding))
    return path


def labelled(labels):
    return pd.DataFrame({"text": [f"text {at}" for at in range(len(labels))], "label": labels})


def test_the_built_in_set_is_balanced_and_no_word_decides_a_class():
    task = lp.load_task()
    assert (task.counts().to_numpy() == [56, 8, 16]).all()
    assert not task.notices
    words = tiny.EVERYDAY.assign(word=tiny.EVERYDAY.text.str.lower().str.findall("[a-z]+").map(set)).explode("word")
    counts = words.groupby(["word", "label"]).size().unstack(fill_value=0)
    telling = counts[counts.max(axis=1) > 0.6 * counts.sum(axis=1)]
    assert telling.max(axis=None) <= 0.15 * 80


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv", CSV),
        ("data.csv", CSV.replace("é", "e\u0301")),
        ("data.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("data.csv", ROWS.to_csv(index=False, sep=";")),
        ("data.tsv", ROWS.to_csv(index=False, sep="\t")),
        ("data.tsv", "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS.to_numpy())),
        ("data.csv", "My export, 2026\n\n" + CSV.replace("\n", "\n\n,\n")),
        ("data.csv", "sep=;\n" + ROWS.to_csv(sep=";")),
        ("data.csv", CSV.replace("text,label", " Sentence , CATEGORY ").replace('",', '", ').replace("\n", " \n")),
        ("data.csv", CSV.replace("\n", ",,\n") + "text,label,,\n"),
        ("data.json", ROWS.to_json(orient="records", indent=2)),
        ("data.json", ROWS.to_json()),
        ("data.json", json.dumps({"version": 1, "data": ROWS.to_dict("records")})),
        ("data.json", ROWS.to_json(orient="records", lines=True)),
        ("data.jsonl", "\ufeff" + ROWS.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n")),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, content):
    assert lp.load_task(written(tmp_path, content, name)).fingerprint == CLEAN


@pytest.mark.parametrize("cell", [' "b, c"', ' "b"', '"b\r\nc"', '"b\rc"', "  b "])
def test_trimming_is_a_view_of_what_a_scan_reads(tmp_path, cell):
    path = written(tmp_path, "label,text\n" + "".join(f"{at % 2},row {at}\n" for at in range(9)) + f"1,{cell}\n")
    raw, trimmed = (lp.load_held_out(path, raw=raw).splits["test"].texts[-1] for raw in (True, False))
    assert trimmed == raw.strip().replace("\r\n", "\n").replace("\r", "\n")
    assert '"' not in raw


def test_binary_formats_and_tables_in_memory(tmp_path):
    ROWS.to_parquet(tmp_path / "data.parquet")
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame({"Notes": ["see next sheet"]}).to_excel(book, sheet_name="About")
        ROWS.to_excel(book, sheet_name="Rows", startrow=2, startcol=1, index=False)
    dataset = datasets.Dataset.from_pandas(ROWS)
    dataset.save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "data.parquet", tmp_path / "data.xlsx", tmp_path / "saved", dataset):
        assert lp.load_task(source).fingerprint == CLEAN


def test_splits_come_from_files_sheets_keys_or_a_column(tmp_path, task):
    parts = {name: rows.drop(columns="split") for name, rows in tiny.frame().groupby("split")}
    (tmp_path / "files").mkdir()
    parts["train"].to_csv(tmp_path / "files/my_train.csv")
    parts["validation"].to_json(tmp_path / "files/dev.jsonl", orient="records", lines=True)
    parts["test"][:4].to_parquet(tmp_path / "files/test-00000-of-00002.parquet")
    parts["test"][4:].to_parquet(tmp_path / "files/test-00001-of-00002.parquet")
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        for name, rows in parts.items():
            rows.to_excel(book, sheet_name=name.replace("validation", "Val"))
    keyed = written(tmp_path, json.dumps({name: rows.to_dict("records") for name, rows in parts.items()}), "a.json")
    divided = datasets.DatasetDict({name: datasets.Dataset.from_pandas(rows) for name, rows in parts.items()})
    divided.save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "files", tmp_path / "book.xlsx", keyed, parts, divided, tmp_path / "saved"):
        assert lp.load_task(source).fingerprint == task.fingerprint


def test_a_hub_set_with_an_unlabelled_test_split_is_reported_on_validation(monkeypatch, model, tmp_path):
    features = datasets.Features({"sentence": datasets.Value("string"), "label": datasets.ClassLabel(names=["z", "a"])})

    def part(name, labels):
        texts = [f"{name} {at}" for at in range(len(labels))]
        return datasets.Dataset.from_dict({"sentence": texts, "label": labels}, features)

    hub = {
        ("clue/clue", "tnews"): {
            "train": part("t", [0, 1] * 4),
            "validation": part("v", [0, 1]),
            "test": part("x", [-1] * 3),
        }
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda name, config: datasets.DatasetDict(hub[name, config]))
    task = lp.load_task("clue/clue", config="tnews")
    assert (task.classes, list(task.splits)) == (("z", "a"), ["train", "validation"])
    assert "3 test rows have the label -1" in task.notices[0]
    study = lp.perturb(task, model=model("gpt2"), cases=[], epochs=1, out=tmp_path)
    assert study.results.split.tolist() == ["validation"]
    assert "the data has no test labels" in (tmp_path / "report.html").read_text()
    with pytest.raises(lp.InputError, match=r"could not be loaded.*\n.*config="):
        lp.load_task("clue/clue")


def test_class_names(tmp_path):
    rows = labelled([10, 2, 1] * 4)
    assert lp.load_task(rows).classes == ("1", "2", "10")
    assert lp.load_task(rows, class_names=["x", "b", "a"]).classes == ("x", "b", "a")
    assert lp.load_task(rows.assign(Label_Text=["ten", "two", "one"] * 4)).classes == ("one", "two", "ten")
    signed = lp.load_task(labelled([-1, 1] * 5), class_names={-1: "no", 1: "yes"})
    assert signed.counts().sum(axis=1).to_dict() == {"no": 5, "yes": 5}
    typed = datasets.Dataset.from_pandas(labelled([0, 1] * 5)).cast_column(
        "label", datasets.ClassLabel(names=["z", "a"])
    )
    typed.to_parquet(tmp_path / "typed.parquet")
    assert lp.load_task(tmp_path / "typed.parquet").classes == ("z", "a")
    with pytest.raises(lp.InputError, match="the same ClassLabel"):
        lp.load_task({"train": typed, "test": typed.cast_column("label", datasets.ClassLabel(names=["a", "z"]))})


def test_spellings_of_one_label_are_merged_and_losses_are_counted_aloud(tmp_path, caplog):
    cells = [
        "1",
        "1.0",
        " 1 ",
        "Good",
        "good",
        "good",
        "null",
        "null",
        "null",
        "None",
        "None",
        "None",
        "",
    ]
    content = labelled(cells).to_csv(index=False) + "NA,1\n,good\n"
    with caplog.at_level(logging.WARNING):
        task = lp.load_task(written(tmp_path, content))
    assert task.counts().sum(axis=1).to_dict() == {"1": 4, "good": 3, "None": 3, "null": 3}
    assert "NA" in [text for split in task.splits.values() for text in split.texts]
    for notice in ('"Good" into "good"', "1 train row has no label", "has no text"):
        assert notice in caplog.text


@pytest.mark.parametrize("others", [["0", "1"], ["so so", "it's good"]])
def test_minus_one_beside_other_labels_is_refused_and_both_ways_out_work(tmp_path, cli, others):
    path = written(tmp_path, labelled([*others, "-1.0"] * 10).to_csv(index=False))
    message = cli("data", path, status=2).stderr
    assert message == cli("scan", path, status=2).stderr
    assert "row 4: -1 stands beside other labels, in 10 rows" in message
    as_class, as_missing = (shlex.split(way) for way in re.findall(r"(--class-names.*?)\.(?:\s|$)", message))
    classes = [json.loads(cli("data", path, *way, "--json").stdout)["classes"] for way in (as_class, as_missing)]
    assert [set(own) for own in classes] == [{"-1", *others}, set(others)]
    assert set(lp.scan(path, class_names=[*others, "-1"]).classes) == {"-1", *others}


def test_minus_one_is_refused_wherever_it_is_unclear():
    rows, mixed = labelled([0, 1] * 10), labelled([0, 1, -1] * 10)
    quiz = mixed.assign(choices=[[f"a{at}", "b"] for at in range(30)])
    for read, source, options in (
        (lp.load_task, {"train": rows, "test": mixed}, {}),
        (lp.load_task, rows, {"also_eval": {"more": mixed}}),
        (lp.load_task, quiz, {"choices_column": "choices"}),
        (lp.load_task, labelled([[0, 1], [2], [2, -1]] * 10), {}),
        (lp.load_held_out, mixed, {"class_names": ["bad", "neutral", "good"]}),
    ):
        with pytest.raises(lp.InputError, match="-1 stands beside other labels"):
            read(source, **options)


def test_minus_one_is_no_label_in_a_split_of_nothing_else_or_under_a_class_label():
    signed, withheld = labelled([-1, 1] * 10), labelled([-1] * 5)
    assert "test" not in lp.load_task({"train": signed, "test": withheld}, class_names={-1: "no", 1: "yes"}).splits
    assert lp.load_held_out(withheld, class_names={-1: "no", 1: "yes"}).counts().test.tolist() == [5, 0]
    typed = datasets.Dataset.from_pandas(labelled([0, 1, -1] * 10))
    task = lp.load_task(typed.cast_column("label", datasets.ClassLabel(names=["z", "a"])))
    assert task.counts().sum(axis=1).to_dict() == {"z": 10, "a": 10}
    assert "10 train rows have the label -1" in task.notices[0]


def test_a_long_id_beside_a_gap_keeps_its_digits(tmp_path):
    dataset = datasets.Dataset.from_dict(ROWS.to_dict("list") | {"id": [2**60 + 1, None] * 15})
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in (dataset, tmp_path / "a.parquet"):
        assert lp.load_held_out(source).splits["test"].fields["id"][:2] == [str(2**60 + 1), ""]


def test_labels_that_may_be_slips_get_a_notice():
    notices = " ".join(lp.load_task(labelled([0, 1, 2] * 4 + ["n/a"])).notices)
    assert 'Most labels are numbers, but not "n/a"' in notices
    assert 'on one row only: "n/a"' in notices


def test_a_stray_quote_in_a_tsv_swallows_no_rows(tmp_path):
    content = 'text\tlabel\n"opens\ta\n' + "".join(f"t{at}\t{'ab'[at % 2]}\n" for at in range(8)) + 'closes"\tb\n'
    assert lp.load_task(written(tmp_path, content, "data.tsv")).counts().sum(axis=None) == 10


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "No row has both"),
        ("a.csv", "review,stars\na,1\n", r'"review", "stars".*\n.*text_column= and label_column='),
        ("a.csv", "review,comment,label\na,b,1\n", "several columns that could hold the text"),
        ("a.csv", "text,label,Label\na,b,1\n", "several columns that could hold the label"),
        ("a.csv", "text,label\na,1\nb, c,2\n", "row 3 has more cells"),
        ("a.csv", "text,label\nb,c,d,e,f,g,h,i,2\na,1\n", "row 2 has more cells"),
        ("a.csv", 'text,label\n"a,1\nb,2\n"c" d,1\n', "unbalanced quotation mark on or before line 4"),
        ("a.csv", "text,label,split\na,1,tarin\n", 'row 2: the split "tarin"'),
        ("a.csv", "text,label\na,1\nb,2\n", "too few texts"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": }\n', "not valid JSON.*line 2"),
        ("a.jsonl", '{"text": ["a"], "label": 1}\n', "holds a list"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', "surrogate"),
        ("a.json", "[1, 2]", "one object for each example"),
        ("a.xlsx", "text,label", "not a readable .xlsx"),
        ("a.parquet", "text,label", "not a readable .parquet"),
        ("a.docx", "text,label", "not of a kind"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(lp.InputError, match=message):
        lp.load_task(written(tmp_path, content, name))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.linspace(0, 1, 50), "look continuous"),
        (["same"] * 9, "only one class"),
        ([f"id-{at}" for at in range(50)], "a label of its own"),
        (["a", "b", "a|b"] * 4, r"label_separator='\|'"),
        (["a", "b", "a, b"] * 4, "label_separator=','"),
        (["1", "01", "2"] * 4, "one class or two"),
    ],
)
def test_labels_that_cannot_be_classes(labels, message):
    with pytest.raises(lp.InputError, match=message):
        lp.load_task(labelled(labels))


def test_other_encodings_need_the_option(tmp_path):
    for encoding in ("cp1252", "utf-16"):
        path = written(tmp_path, CSV, encoding=encoding)
        with pytest.raises(lp.InputError, match="encoding="):
            lp.load_task(path)
        assert lp.load_task(path, encoding=encoding).fingerprint == CLEAN


def test_splits_are_checked_against_each_other():
    with pytest.raises(lp.InputError, match='test split has classes that train lacks: "new"'):
        lp.load_task({"train": ROWS, "test": labelled(["good", "new"])})
    task = lp.load_task({"train": ROWS, "validation": ROWS[:3], "test": labelled(["good", "bad", "NA"])})
    assert task.notices == ("3 of 3 validation texts are also in train. That is a leak too, and flatters the score.",)


def test_made_splits_are_stratified_and_keep_copies_together():
    rows = labelled(["a"] * 200 + ["b"] * 50)
    assert lp.load_task(rows).counts().to_numpy().tolist() == [[160, 20, 20], [40, 5, 5]]
    assert not any("also in" in notice for notice in lp.load_task(pd.concat([rows] * 3)).notices)
    given = lp.load_task({"train": rows, "test": labelled(["a", "b"]).replace("text", "other", regex=True)})
    assert given.counts().to_numpy().tolist() == [[180, 20, 1], [45, 5, 1]]


def test_samples_are_nested_and_stratified():
    task = lp.load_task()
    small, large = sample_task(task, 3, 10), sample_task(task, 10, 20)
    assert (small.counts().to_numpy() == [3, 2, 2]).all()
    assert all(set(small.splits[name].texts) < set(large.splits[name].texts) for name in task.splits)


def test_multi_label_rows_come_as_lists_or_joined(tmp_path, multi_task):
    rows = tiny.multi_label_frame()
    joined = written(tmp_path, rows.assign(label=rows.label.map(" | ".join)).to_csv(index=False))
    assert lp.load_task(joined, label_separator="|").fingerprint == multi_task.fingerprint
    assert lp.load_task(written(tmp_path, rows.to_csv(index=False))).fingerprint == multi_task.fingerprint
    hot = rows.assign(label=[[int(name in names) for name in multi_task.classes] for names in rows.label])
    assert lp.load_task(hot, class_names=multi_task.classes).fingerprint == multi_task.fingerprint
    assert multi_task.splits["train"].targets[4].tolist() == [0, 0, 0]
    assert lp.load_task(labelled(["a", "b", "a|b"] * 4), label_separator="none").classes == ("a", "a|b", "b")


def test_limits(tmp_path):
    assert len(lp.load_task(labelled([f"c{at % 1500}" for at in range(6000)])).classes) == 1500
    with pytest.raises(lp.InputError, match="limit is 10,000"):
        lp.load_task(labelled([f"c{at % 10_001}" for at in range(30_003)]))
    with pytest.raises(lp.InputError, match="row 32: the text has 1,000,001 characters"):
        lp.load_task(written(tmp_path, CSV + "x" * (limits.TEXT_CHARACTERS + 1) + ",good\n"))
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(lp.InputError, match="limit is 2 GiB"):
        lp.load_task(tmp_path / "huge.csv")
