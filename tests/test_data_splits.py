"""Honest splits, held-out files, and saying what was left out."""

import pandas as pd
import pytest

import labelprobe as lp
from labelprobe.data.held_out import without_made_splits
from labelprobe.data.sampling import sample_task

ROWS = pd.DataFrame({"text": [f"Text number {at}" for at in range(200)], "label": ["a", "b"] * 100})
NEAR = pd.concat(
    [
        ROWS,
        *(ROWS.assign(text=ROWS.text.map(change)) for change in (str.upper, lambda text: text.replace(" ", "\u00a0 "))),
    ]
)


def values(task, column):
    return [set(task.splits[name].fields[column]) for name in ("train", "validation", "test")]


def test_near_copies_stay_on_one_side_and_the_released_split_is_kept_as_earlier():
    task = lp.load_task(NEAR)
    train, validation, test = ({text.split()[-1] for text in texts} for texts in values(task, "text"))
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (160, 20, 20, 200)
    # Both were computed by version 0.1.0.
    assert task.earlier.fingerprint == "5d4999d870850191"
    assert (lp.load_task(ROWS).fingerprint, lp.load_task(ROWS).earlier) == ("77a31fac7ccdbae0", None)


def test_near_copies_in_given_splits_are_counted():
    task = lp.load_task({"train": ROWS[:100], "validation": ROWS[100:], "test": NEAR.loc[[0, 1]]})
    assert task.notices[0].startswith("6 of 6 test texts are also in train, 4 of them but for letter case or spacing")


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


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%j"])
def test_the_latest_rows_are_the_test_split(form):
    days = pd.date_range("2026-01-01", periods=50).repeat(4).strftime(form)
    task = lp.load_task(ROWS.assign(day=days).sample(frac=1, random_state=0), time_column="day")
    assert values(task, "day") == [set(days[:160]), set(days[160:180]), set(days[180:])]


@pytest.mark.parametrize(
    ("days", "message"),
    [
        (["01/02/2026", "02/01/2026"], "row 1: .* the day or the month first"),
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
def test_rows_that_stray_quotes_swallow_are_said(tmp_path, columns, last):
    rows = ROWS.assign(id=ROWS.index.astype(str))[columns]
    rows.loc[10, "text"], rows.loc[last, "text"] = '"Opens', 'closes"'
    (tmp_path / "a.csv").write_text("".join(",".join(row) + "\n" for row in [columns, *rows.to_numpy()]))
    assert (
        f'row 12: "text" holds {last - 9} lines that each look like a row'
        in lp.load_task(tmp_path / "a.csv").notices[0]
    )


def test_an_ordinary_text_of_several_lines_is_no_swallowed_row(tmp_path):
    ROWS.assign(text="Hello, Sam\n" + ROWS.text + "\nThanks").to_csv(tmp_path / "a.csv", index=False)
    assert not any("look like a row" in notice for notice in lp.load_task(tmp_path / "a.csv").notices)


def test_files_sheets_and_columns_that_are_left_out_are_said(tmp_path):
    with pd.ExcelWriter(tmp_path / "train.xlsx") as book:
        ROWS.assign(text_b="more", **{"": "nameless"}).to_excel(book, sheet_name="Rows", index=False)
        ROWS[["text"]].to_excel(book, sheet_name="Later", index=False)
    ROWS.to_csv(tmp_path / "eval.csv")
    notices = " ".join(lp.load_task(tmp_path).notices)
    assert all(name in notices for name in ('"eval.csv"', '"Later"', '"text_b"', "column 4 has no name"))
