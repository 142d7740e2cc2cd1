"""Layouts that public sets come in. Each is read as the plain table is, and is mended into the same layout."""

import bz2
import gzip
import io
import lzma
import shlex
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather
from typer.testing import CliRunner

import labelprobe as lp
from labelprobe.cli import app
from labelprobe.data import files
from labelprobe.data.loading import TICKETS, load_unsplit
from labelprobe.data.task import WHOLE_REPLY
from labelprobe.data.unlabelled import Prompts, prompts_for, read_examples

ROWS = pd.read_csv(TICKETS)[["text", "label"]][:120]
CLEAN = ROWS.assign(text=ROWS.text.str.split("\n").str[0])
MARKED = CLEAN.assign(text=CLEAN.text + " [queue " + CLEAN.label + "]")
CLASSES = sorted(set(CLEAN.label))
CARD = """---
configs:
- config_name: tickets
  data_files:
  - split: train
    path: tickets/a-*
  - split: test
    path: tickets/b-*
- config_name: other
  data_files: other/*
dataset_info:
- config_name: tickets
  features:
  - name: text
    dtype: string
  - name: label
    dtype:
      class_label:
        names: [account, billing, shipping, technical]
---
"""


def csv(rows, **style):
    return rows.to_csv(index=False, **style).encode()


def lines(texts, end="\n"):
    return "".join(text + end for text in texts).encode()


def arrow(rows):
    table, out = pa.table(rows.to_dict("list")), io.BytesIO()
    with pa.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table)
    return out.getvalue()


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return out.getvalue()


def gz(data):
    return gzip.compress(data, mtime=0)


def halves(rows):
    return {"train": rows[:80], "test": rows[80:]}.items()


def clone(rows):
    coded = rows.assign(label=rows.label.map(CLASSES.index))
    parts = {"tickets/a-0.csv": coded[:40], "tickets/a-1.csv": coded[40:80], "tickets/b-0.csv": coded[80:]}
    other = csv(pd.DataFrame({"n": [1]}))
    return {"README.md": CARD.encode(), "other/n.csv": other} | {name: csv(part) for name, part in parts.items()}


BY_FILE, BY_FOLDER = {"label_from": "file"}, {"label_from": "folder"}
BY_NUMBER = {"no_header": True, "text_column": 2, "label_column": 1}
# The files of each layout, by name, and the options that it needs. Several files are given as their folder.
LAYOUTS = {
    "gz": (lambda rows: {"a.csv.gz": gz(csv(rows))}, {}),
    "bz2": (lambda rows: {"a.jsonl.bz2": bz2.compress(rows.to_json(orient="records", lines=True).encode())}, {}),
    "xz": (lambda rows: {"a.tsv.xz": lzma.compress(csv(rows, sep="\t"))}, {}),
    "zst": (lambda rows: {"a.csv.zst": pa.compress(csv(rows), "zstd", asbytes=True)}, {}),
    "zip": (lambda rows: {"a.zip": zipped({"readme": b"Hi", "x/rows.csv": csv(rows), "__MACOSX/._x": b"\0"})}, {}),
    "arrow": (lambda rows: {"a.arrow": arrow(rows)}, {}),
    "packed splits": (lambda rows: {f"{name}.csv.gz": gz(csv(part)) for name, part in halves(rows)}, {}),
    "fastText": (lambda rows: {"a.txt": lines("__label__" + rows.label + " " + rows.text, "\r\n")}, {}),
    "fastText, label last": (
        lambda rows: {f"a.{name}": lines(part.text + "\t__label__" + part.label) for name, part in halves(rows)},
        {},
    ),
    "no header": (lambda rows: {"a.csv": csv(rows[["label", "text"]], header=False, sep=";")}, BY_NUMBER),
    "no header or suffix": (lambda rows: {"Collection": lines(rows.label + "\t" + rows.text)}, BY_NUMBER),
    "a column for each class": (
        lambda rows: {"a.csv": csv(rows[["text"]].join(pd.get_dummies(rows.label, dtype=int)))},
        {"label_column": CLASSES},
    ),
    "a table for each class": (
        lambda rows: {f"{name}.csv": csv(part[["text"]]) for name, part in rows.groupby("label")},
        BY_FILE,
    ),
    "lines for each class": (
        lambda rows: {"README": b"Hi"} | {f"{k}.gz": gz(lines(part.text, "\n\n")) for k, part in rows.groupby("label")},
        BY_FILE,
    ),
    "lines for each split and class": (
        lambda rows: {
            f"{split}_{name}.txt": lines(part.text)
            for split, half in halves(rows)
            for name, part in half.groupby("label")
        },
        BY_FILE,
    ),
    "a folder for each class": (
        lambda rows: {f"{row.label}/{row.Index}": row.text.encode() for row in rows.itertuples()},
        BY_FOLDER,
    ),
    "class folders in split folders": (
        lambda rows: (
            {"train/urls.txt": b"a\n"}
            | {
                f"{k}/{row.label}/{row.Index}.txt": row.text.encode()
                for k, of in halves(rows)
                for row in of.itertuples()
            }
        ),
        BY_FOLDER,
    ),
    "Hub clone": (clone, {"config": "tickets"}),
}


def write(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / name if len(contents) == 1 else folder


def held(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def labelled(task):
    splits = task.splits.values()
    return sorted((row.text, task.classes[row.target[0]]) for split in splits for row in split.examples)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_read_and_its_copy_is_byte_for_byte_the_data_without_the_marker(tmp_path, layout):
    contents, options = LAYOUTS[layout]
    source = write(tmp_path / "data", contents(MARKED))
    task = load_unsplit(source, **options)
    assert labelled(task) == sorted(zip(MARKED.text, MARKED.label, strict=True))
    if "split" in layout or "last" in layout or "Hub" in layout:
        assert {name: len(split) for name, split in task.splits.items()} == {"train": 80, "test": 40}
    copy = tmp_path / "copy" / source.relative_to(tmp_path / "data")
    found = lp.scan(source, mend=copy, save_mend=tmp_path / "mend.json", **options)
    assert held(tmp_path / "copy") == contents(CLEAN) and held(tmp_path / "data") == contents(MARKED)
    assert (found.account.rows, found.account.rows_changed, found.account.left) == (120, 120, ())


@pytest.mark.parametrize("layout", ["no header", "a column for each class", "a table for each class", "gz"])
def test_the_proposed_command_writes_the_copy(tmp_path, monkeypatch, layout):
    monkeypatch.chdir(tmp_path)
    contents, options = LAYOUTS[layout]
    command = lp.scan(write(tmp_path / "data", contents(MARKED)), **options).mend_command
    assert "120 of 120 rows changed" in CliRunner().invoke(app, shlex.split(command)[1:]).stderr


def test_a_row_that_is_a_file_is_named_by_it_and_unlabelled_files_are_no_class(tmp_path):
    contents = LAYOUTS["class folders in split folders"][0]
    extra = {"train/unsup/0.txt": b"Hello. [queue billing]", ".git/objects/1": b"\0"}
    found = lp.scan(write(tmp_path / "data", contents(MARKED) | extra), mend=tmp_path / "copy", **BY_FOLDER)
    assert found.classes == tuple(CLASSES) and (tmp_path / "copy/train/unsup/0.txt").read_text() == "Hello."
    assert not (tmp_path / "copy/.git").exists() and "train/urls.txt" in found.unchecked[0]
    for example in found.findings[0].examples:
        assert (tmp_path / "data" / example.place).read_text() == example.text
    (tmp_path / "copy/test/billing/stale.txt").write_text("Of another day.")
    with pytest.raises(lp.InputError, match=r"stale\.txt"):
        lp.scan(tmp_path / "data", mend=tmp_path / "copy", overwrite=True, **BY_FOLDER)


def test_a_class_may_be_called_train_or_license(tmp_path):
    by_folder = {f"{name}/{at}.txt": f"A {name}, {at}".encode() for name in ("bus", "train") for at in range(3)}
    assert load_unsplit(write(tmp_path / "a", by_folder), **BY_FOLDER).classes == ("bus", "train")
    by_file = {f"{name}.txt": b"One\nTwo\n" for name in ("license", "train_ticket", "LICENSE")}
    assert load_unsplit(write(tmp_path / "b", by_file), **BY_FILE).classes == ("license", "train_ticket")


def test_several_labels_to_a_row(tmp_path):
    (tmp_path / "a.txt").write_text("__label__x __label__y one\n__label__y two\n")
    flags = pd.DataFrame({"text": ["one", "two", "three", "four"], "y": [1, 1, 0, -1], "x": [1.0, 0.0, 0.0, -1]})
    by_line, by_column = load_unsplit(tmp_path / "a.txt"), load_unsplit(flags, label_column=["y", "x"])
    assert (by_line.classes, by_line.splits["train"].targets.tolist()) == (("x", "y"), [[1, 1], [0, 1]])
    assert (by_column.classes, by_column.splits["train"].targets.tolist()) == (("y", "x"), [[1, 1], [1, 0], [0, 0]])
    assert list(by_column.splits["train"].fields) == ["text"]
    for cells, message in (([1, 0.4, 0, 0], 'row 2: "x" holds "0.4"'), ([1, None, 0, 0], 'row 2: "x" holds nothing')):
        with pytest.raises(lp.InputError, match=message):
            load_unsplit(flags.assign(x=cells), label_column=["y", "x"])


def test_column_numbers_are_not_the_labels_of_options(tmp_path):
    (tmp_path / "a.csv").write_text("Why?,so,no,2\nHow?,thus,not,1\nWho?,me,you,2\n")
    task = load_unsplit(tmp_path / "a.csv", no_header=True, text_column=1, choices_column=[2, 3], label_column=4)
    assert task.splits["train"].targets[:, 0].tolist() == [1, 0, 1]


def test_feather_and_a_table_beside_its_archive(tmp_path):
    feather.write_feather(CLEAN, tmp_path / "a.feather")
    folder = write(tmp_path / "b", {"train.csv": csv(CLEAN), "train.csv.zip": zipped({"train.csv": csv(MARKED)})})
    assert (
        labelled(load_unsplit(tmp_path / "a.feather"))
        == labelled(load_unsplit(folder))
        == labelled(load_unsplit(CLEAN))
    )


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
TOPICS = b"Category,Question,Best Answer\nLaw,Why?,So.\nFood,How?,Thus.\n"


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ({"a/1.txt": b"x", "b/1.txt": b"y"}, {}, "label_from='folder'"),
        ({"train/a/1.txt": b"x", "train/b/1.txt": b"y", ".gitattributes": b""}, {}, "label_from='folder'"),
        ({"a.csv": b"text\nx", "b.csv": b"text\ny"}, {}, "label_from='file'"),
        ({"a.csv": b"text\nx", "b.csv": b"text\ny"}, BY_FOLDER, "a folder for each class"),
        ({"a.csv": b"text\nx", "b.csv": b"text\ny"}, BY_FILE | {"label_column": "x"}, "both give the label"),
        ({"a.csv": b"text\nx"}, BY_FILE, "give the folder"),
        ({"a.csv": b"good,Fine film\nbad,Dull"}, {}, "no_header=True"),
        ({"a.csv": b"good,Fine film\nbad,Dull"}, {"no_header": True}, '1 is "good", 2 is "Fine film"'),
        ({"a.zip": zipped({"train.csv": b"x", "test.csv": b"y"})}, {}, "Unzip it"),
        ({"a.tar.gz": gz(b"x")}, {}, "Unpack an archive"),
        ({"a.csv.gz": gz(csv(CLEAN))[:-99]}, {}, r"not a readable \.gz"),
        ({"a.csv.zst": pa.compress(csv(CLEAN), "zstd", asbytes=True)[:-99]}, {}, r"not a readable \.zst"),
        ({"a.txt": b"__label__a one\ntwo __label__b three"}, {}, "row 2 has a __label__ inside"),
        ({".gitattributes": b"", "data/train-00000-of-00001.parquet": POINTER}, {}, "git lfs pull"),
        ({"a.csv": POINTER}, {}, "git lfs pull"),
        (clone(CLEAN), {"config": "none"}, "tickets.*\n.*config="),
        ({"a.csv": TOPICS}, {}, "label_column='Category'"),
    ],
)
def test_the_error_names_the_way_out(tmp_path, contents, options, message):
    with pytest.raises(lp.InputError, match=message):
        load_unsplit(write(tmp_path, contents), **options)


def test_the_size_limit_holds_once_a_file_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FILE_BYTES", 5000)
    with pytest.raises(lp.InputError, match="the limit is"):
        load_unsplit(write(tmp_path, {"a.csv.gz": gz(b"text,label\n" + b"a,b\n" * 5000)}))


def test_a_guessed_label_is_named_in_the_first_line(tmp_path):
    MARKED.rename(columns={"label": "topic"}).assign(id=1).to_csv(path := tmp_path / "a.csv", index=False)
    first = CliRunner().invoke(app, ["scan", str(path)]).stdout.splitlines()[0]
    assert first.startswith('The label leaks, taking "topic" for the label.')
    assert lp.load_task(path).notices[0].values == {"column": "topic"}
    assert lp.scan(path, label_column="topic").guessed_label == ""


def test_rows_to_classify_and_prompts_come_in_these_layouts_too(tmp_path):
    folder = write(tmp_path / "a", {"x/1.txt": b"One", "y/2.txt": b"Two"})
    rows, _ = read_examples(folder, None, **BY_FOLDER)
    assert rows.to_numpy().tolist() == [["One", "1.txt", "x"], ["Two", "2.txt", "y"]]
    prompts, task = Prompts(str(write(tmp_path, {"live.txt.gz": gz(b"One\nTwo\n")}))), load_unsplit(CLEAN)
    assert prompts_for(task, prompts, ["text"]) == {"text": ["One", "Two"]}
    (tmp_path / "live.txt.gz").unlink()
    assert prompts_for(task, prompts, ["text"]) == {"text": ["One", "Two"]}


def test_a_reply_is_kept_whole_beside_the_answer_that_is_picked_from_it():
    rows = pd.DataFrame({"prompt": CLEAN.text, "completion": "It is so. Answer: " + CLEAN.label + "."})
    task = load_unsplit(rows, answer_pattern=r"Answer: (\w+)")
    assert task.splits["train"].fields[WHOLE_REPLY] == rows.completion.tolist()


def test_a_run_trains_on_class_folders_and_classifies_a_file_without_a_header(tmp_path, model, no_report):
    folder = write(tmp_path / "data", LAYOUTS["class folders in split folders"][0](CLEAN))
    small = {"epochs": 1, "train_per_class": 2, "eval_rows": 4, "probe_rows": 2}
    study = lp.perturb(folder, model=model("bert"), cases=[8], out=tmp_path / "out", **small, **BY_FOLDER)
    (tmp_path / "new.csv").write_text("7,Where is my parcel?\n8,Why this charge?\n")
    predicted = lp.predict(study.runs[0], tmp_path / "new.csv", no_header=True, text_column="2")
    assert predicted["1"].tolist() == ["7", "8"] and set(predicted.prediction) <= set(CLASSES)
    assert lp.predict(study.runs[0], folder / "test", **BY_FOLDER)["folder name"].nunique() == 4
