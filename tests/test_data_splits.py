"""Honest splits, held-out files, and saying what was left out."""

import pandas as pd
import pytest
import tiny

import labelprobe as lp
from labelprobe.data.loading import without_made_splits
from labelprobe.data.splits import first_places, sample_task, split_again

ROWS = pd.DataFrame({"text": [f"Text number {at}" for at in range(200)], "label": ["a", "b"] * 100})
NEAR = pd.concat(
    [
        ROWS,
        *(ROWS.assign(text=ROWS.text.map(change)) for change in (str.upper, lambda text: text.replace(" ", "\u00a0 "))),
    ]
)


def values(task, column):
    return [set(task.splits[name].fields[column]) for name in ("train", "validation", "test")]


def test_near_copies_stay_on_one_side():
    task = lp.load_task(NEAR)
    train, validation, test = ({text.split()[-1] for text in texts} for texts in values(task, "text"))
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (160, 20, 20, 200)
    assert lp.load_task(ROWS).fingerprint == "77a31fac7ccdbae0"  # Stored runs depend on it.


LONG = tiny.EVERYDAY[["text", "label"]][::2].assign(number=range(200))
LONG["text"] += " " + tiny.EVERYDAY.text[1::2].to_numpy()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.rstrip(".") + "!",
        lambda text: f"“{text}”…",
        lambda text: f"{text} Thanks",
        lambda text: text.replace(" ", "", 3),
    ],
)
@pytest.mark.parametrize("form", ["text", "pair", "chat", "options"])
def test_a_scan_finds_no_copies_across_the_splits_that_we_make(change, form):
    rows = pd.concat([LONG, LONG.assign(text=LONG.text.map(change))], ignore_index=True)
    options = {}
    if form == "pair":
        rows, options = (
            rows.assign(source=["web", "letter box"] * 100 + ["phone"] * 200),
            {"text_column": ["source", "text"]},
        )
    elif form == "chat":
        said = [[("system", "Sort."), ("user", row.text), ("assistant", row.label)] for row in rows.itertuples()]
        rows = rows[["number"]].assign(messages=[[{"role": a, "content": b} for a, b in turns] for turns in said])
    elif form == "options":
        rows = rows.assign(choices=[[f"{at} up", f"{at} down"] for at in rows.number], label=rows.number % 2)
        options = {"choices_column": "choices"}

    def copies_across(splits):
        return [each for each in lp.scan(rows.assign(split=splits), **options).findings if "across" in each.marker]

    made = {row: name for name, split in lp.load_task(rows, **options).splits.items() for row in split.places.row}
    assert not copies_across([made[row] for row in sorted(made)])
    assert copies_across(["train"] * 300 + ["test"] * 100)


def test_copies_beyond_ascii_are_the_same_to_a_split_and_a_scan():
    texts = [f"Été {at}，天气 很好。" for at in range(100)] + [f"E\u0301TÉ {at}\u200b天气很好！" for at in range(100)]
    rows = ROWS.assign(text=texts, number=[*range(100)] * 2)
    assert sum(map(len, values(lp.load_task(rows), "number"))) == 100
    found = lp.scan(rows.assign(split=["train"] * 100 + ["test"] * 100)).findings
    assert any("make up 100 of the 100 test rows" in each.message for each in found)


def test_made_splits_can_be_cut_again_by_other_copies():
    task = split_again(lp.load_task(NEAR), lambda train: first_places(train.texts))
    assert task.fingerprint == "5d4999d870850191"  # What version 0.1.0 gives, which kept only exact copies together.
    assert [notice.code for notice in task.notices] == ["split-made"] * 2 + ["copies-shared"] * 3


def test_near_copies_in_given_splits_are_counted():
    task = lp.load_task({"train": ROWS[:100], "validation": ROWS[100:], "test": NEAR.loc[[0, 1]]})
    assert task.notices[0].startswith("6 of 6 test texts are also in train, 4 of them but for letter case, spacing or")


def test_a_group_stays_on_one_side():
    rows = ROWS.assign(customer=[f"c{at // 5}" for at in range(200)])
    task = lp.load_task(rows, group_column="Customer")
    assert list(map(len, values(task, "customer"))) == [32, 4, 4]
    given = lp.load_task(
        {"train": rows[::2].assign(label=["a", "b"] * 50), "test": rows[1:20:2]}, group_column="customer"
    )
    assert any('test rows share their "customer" with train' in notice for notice in given.notices)
    with pytest.raises(lp.InputError, match='three groups of "customer"'):
        lp.load_task(rows.assign(customer="one"), group_column="customer")


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%j", "%Y%m%d", "%Y.%j", "1767%j000.5"])
def test_the_latest_rows_are_the_test_split(form):
    days = pd.date_range("2026-01-01", periods=50).repeat(4).strftime(form)
    task = lp.load_task(ROWS.assign(day=days).sample(frac=1, random_state=0), time_column="day")
    assert values(task, "day") == [set(days[:160]), set(days[160:180]), set(days[180:])]


@pytest.mark.parametrize(
    ("days", "message"),
    [
        (["01/02/2026", "02/01/2026"], "row 1: .* the day or the month first"),
        *(
            (days, "may be a date or a number")
            for days in (
                ["12.2025", "01.2026"],
                [12.2019, 1.202],
                ["52.2025", "1.2026"],
                ["2025.9", "2025.10"],
                ["31.01", "01.02"],
                ["12.25", "01.26"],
                ["122025", "012026"],
                [31122025, 1012026],
                ["311225", "010126"],
            )
        ),
        (["2026-01-01", "soon"], "row 2: .*soon"),
        (["2026-01-01", ""], 'row 2: "day" is empty'),
    ],
)
def test_times_that_cannot_be_put_in_order(days, message):
    with pytest.raises(lp.InputError, match=message):
        lp.load_task(ROWS.assign(day=days * 100), time_column="day")


def test_a_held_out_file_is_scored_whole():
    for source in (ROWS, ROWS.assign(split="test"), {"test": ROWS}):
        task = lp.load_held_out(source)
        assert (list(task.splits), task.splits["test"].texts) == (["test"], ROWS.text.tolist())
        assert "All 200 test rows are taken to be rows that the model was not trained on" in task.notices[-1]
    assert (task.language, len(sample_task(task, 2, 10).splits["test"])) == ("en", 10)
    assert lp.load_held_out({"train": ROWS[::2], "test": ROWS[1::2]}).held_out == ["test"]
    assert lp.load_held_out(ROWS, class_names=["c", "b", "a"]).counts().test.tolist() == [0, 100, 100]
    with pytest.raises(lp.InputError, match="train split"):
        lp.load_held_out(ROWS.assign(split="train"))


def test_made_splits_can_be_undone():
    task = lp.load_task(ROWS)
    undone, whole = without_made_splits(task), lp.load_held_out(ROWS)
    assert (task.made, undone.made) == (("validation", "test"), ())
    assert (undone.splits["test"].fingerprint, undone.notices) == (whole.splits["test"].fingerprint, whole.notices)
    parts = {"train": ROWS[:150], "test": ROWS[150:]}
    assert without_made_splits(lp.load_task(parts)).fingerprint == lp.load_held_out(parts).fingerprint


def test_raw_texts_are_as_they_were_written(tmp_path):
    texts = [f" cafe\u0301 {at}" + "\r\n" * (at % 2) for at in range(30)]
    pd.DataFrame({"text": texts, "label": ["a", "b"] * 15}).to_csv(tmp_path / "a.csv", index=False)
    assert lp.load_held_out(tmp_path / "a.csv", raw=True).splits["test"].texts == texts
    assert lp.load_held_out(tmp_path / "a.csv").splits["test"].texts[1] == "café 1"


@pytest.mark.parametrize("columns", [["text", "label"], ["label", "text"], ["label", "text", "id"]])
@pytest.mark.parametrize("last", [11, 40])
@pytest.mark.parametrize(("separator", "ending"), [(",", "\n"), (", ", "\r\n"), (";", "\r")])
def test_rows_that_stray_quotes_swallow_are_refused(tmp_path, columns, last, separator, ending):
    rows = ROWS.assign(id=ROWS.index.astype(str))[columns]
    rows.loc[10, "text"], rows.loc[last, "text"] = '"Opens', 'closes"'
    content = "".join(separator.join(row) + ending for row in [columns, *rows.to_numpy()])
    (tmp_path / "a.csv").write_bytes(content.encode())
    for read in (lp.load_task, lp.scan):
        with pytest.raises(lp.InputError, match=f'row 12: "text" holds {last - 9} lines that each look like a row'):
            read(tmp_path / "a.csv")
    (tmp_path / "a.csv").write_bytes(content.replace('"Opens', '"""Opens"').replace('closes"', '"closes"""').encode())
    assert lp.load_held_out(tmp_path / "a.csv").splits["test"].texts == rows.text.tolist()


@pytest.mark.parametrize(
    "swallowed",
    [
        '"Opens,c\nmore,c\nand more,c\ncloses",a',  # A whole class.
        '"Opens,a\nno label\nmore,b\nmore, and more,a\ncloses",b',
        '"A text of\ntwo lines",a\n"Opens,a\nmore,b\nmore,a\ncloses",b',
    ],
)
def test_untidy_rows_are_not_swallowed_either(tmp_path, swallowed):
    (tmp_path / "a.csv").write_text(ROWS.to_csv(index=False) + swallowed)
    with pytest.raises(lp.InputError, match="stray quotation mark"):
        lp.load_task(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "form", ["Hello, Sam\n{}\nThanks", "Hello, Sam\nWell, {}\nThanks", "Dear Sam,\n{},\nBye", "One, a\nTwo, b\n{}"]
)
def test_an_ordinary_text_of_several_lines_is_no_swallowed_row(tmp_path, form):
    ROWS.assign(text=ROWS.text.map(form.format)).to_csv(tmp_path / "a.csv", index=False)
    assert not any("look like a row" in notice for notice in lp.load_task(tmp_path / "a.csv").notices)


def test_one_text_among_many_of_several_lines_may_look_like_rows_by_chance(tmp_path):
    rows = ROWS.assign(text=ROWS.text + "\nThanks", label=[0, 1] * 100)
    rows.loc[5, "text"] = "It weighs 2,0\nkilos"
    rows.to_csv(tmp_path / "a.csv", index=False)
    task = lp.load_held_out(tmp_path / "a.csv")
    assert (task.splits["test"].texts, "row 7" in task.notices[0]) == (rows.text.tolist(), True)


def test_files_sheets_and_columns_that_are_left_out_are_said(tmp_path):
    with pd.ExcelWriter(tmp_path / "train.xlsx") as book:
        ROWS.assign(text_b="more", **{"": "nameless"}).to_excel(book, sheet_name="Rows", index=False)
        ROWS[["text"]].to_excel(book, sheet_name="Later", index=False)
    ROWS.to_csv(tmp_path / "eval.csv")
    notices = " ".join(lp.load_task(tmp_path).notices)
    assert all(name in notices for name in ('"eval.csv"', '"Later"', '"text_b"', "column 4 has no name"))
