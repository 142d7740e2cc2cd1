"""A mend deletes the marker and nothing else, from every row of every file, and its account is true."""

import json
import random
import shlex
import stat
from pathlib import Path
from zipfile import ZipFile

import datasets
import openpyxl
import pandas as pd
import pytest
from openpyxl.workbook.properties import CalcProperties
from typer.testing import CliRunner

import labelprobe as lp
from labelprobe.cli import app
from labelprobe.data.loading import BUILT_IN
from labelprobe.scanning.markers import SpellingMarker

STORED = Path(__file__).parent / "stored" / "mends-1"
DESKS = ("billing", "card declined", "no")
# Content that looks like the markers below.
TRAPS = [
    "Sales (in euros) rose to 9.3 million (Reuters)",
    "The app shows Status: payment failed, card ending 4411 was declined. Please help. I am stuck.",
    "It says\nStatus: billing\nand then nothing more.",
    "Yesterday I had my card declined",
    "no charm, no laughs",
    "billing, I think, is the desk for this (billing)?",
    "We'll pay $5 for 1, 234 or a .22 rifle in the U.S. today.",
]
TEXTS = pd.read_csv(BUILT_IN).text.tolist()


def table(seed=0, rows=240, classes=DESKS):
    """Everyday texts and the traps, under labels that have nothing to do with them."""
    dice = random.Random(seed)
    texts = dice.sample(TEXTS, rows - 2 * len(TRAPS)) + [f"{trap}{tail}" for trap in TRAPS for tail in ("", " Thanks.")]
    dice.shuffle(texts)
    return pd.DataFrame({"text": texts, "label": [classes[at % len(classes)] for at in range(rows)]})


def marked(rows, plant=lambda text, label, dice: f"{text}\nRouted to: {label} desk"):
    dice = random.Random(0)
    return rows.assign(text=[plant(text, label, dice) for text, label in zip(rows.text, rows.label, strict=True)])


def mended(rows, folder, **options):
    found = lp.scan(rows, mend=folder / "copy.parquet", overwrite=True, **options)
    return found, pd.read_parquet(folder / "copy.parquet")


def anywhere(text, piece, dice):
    words = text.split(" ")
    words.insert(dice.randrange(1, len(words)), piece)
    return " ".join(words)


FACES = dict(zip(DESKS, ("😍🌹💙😂", "💔😭😢😔", "🐍🐢🐸🐛"), strict=True))
PLANTS = {
    "brackets": lambda text, label, dice: f"{text} ({label})",
    "line": lambda text, label, dice: f"{text}\nStatus: {label}",
    "slot at the end": lambda text, label, dice: f"{text} Status: {label}",
    "name at the end": lambda text, label, dice: f"{text} {label}",
    "name at the start": lambda text, label, dice: f"{label} {text}",
    "doubled line": lambda text, label, dice: text + f"\nRouted to: {label} desk" * dice.choice([1, 1, 2, 3]),
    "doubled tag": lambda text, label, dice: f"[{label}] " * dice.choice([1, 1, 2]) + text,
    "rerouted": lambda text, label, dice: (
        text + f"\nRouted to: {dice.choice(DESKS)} desk" * (dice.random() < 0.2) + f"\nRouted to: {label} desk"
    ),
    "emoji": lambda text, label, dice: anywhere(text, dice.choice(FACES[label]), dice),
    "underscores": lambda text, label, dice: text.replace(" ", "_") if label == "no" else text,
    "closing": lambda text, label, dice: text + " Please help." * (label == "no"),
}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_marker_goes_and_every_cell_is_as_it_was(tmp_path, name, seed):
    clean = table(seed).assign(id=range(10**18, 10**18 + 240), weight=0.1 + 0.2)
    source = marked(clean, PLANTS[name])
    found, copy = mended(source, tmp_path)
    pd.testing.assert_frame_equal(copy, clean, check_exact=True)
    assert found.account.rows_changed == (source.text != clean.text).sum()
    assert found.account.deleted == source.text.str.len().sum() - clean.text.str.len().sum()


def test_content_that_only_a_live_input_has_is_kept():
    plain = table()[lambda rows: rows.text.isin(TEXTS)]
    for name in ("line", "slot at the end", "brackets", "name at the end", "name at the start"):
        mend = lp.scan(marked(plain, PLANTS[name])).mend
        assert [mend(PLANTS[name](trap, "no", None)) for trap in TRAPS] == TRAPS


@pytest.mark.parametrize("name", ["name at the end", "name at the start"])
def test_a_class_s_name_on_most_rows_goes_from_its_edge_alone(tmp_path, name):
    def plant(text, label, dice):
        return text if text in TEXTS and dice.random() < 0.15 else PLANTS[name](text, label, dice)

    clean = table().assign(text=lambda rows: rows.text.str.removeprefix("No "))
    assert mended(marked(clean, plant), tmp_path)[1].text.tolist() == clean.text.tolist()


def test_an_emoji_does_not_become_what_other_rows_have_in_its_place(tmp_path):
    dice = random.Random(2)
    clean = table().assign(text=lambda rows: [anywhere(text, '"', dice) for text in rows.text])
    assert mended(marked(clean, PLANTS["emoji"]), tmp_path)[1].text.tolist() == clean.text.tolist()


FORMS = [
    lambda text, dice: text.upper(),
    lambda text, dice: text.rstrip(".?!") + "!",
    lambda text, dice: text + "\n",
    lambda text, dice: text.replace(" ", "\xa0"),
    lambda text, dice: anywhere(text, "™", dice),
    lambda text, dice: anywhere(text, "$5", dice),
    lambda text, dice: anywhere(text, "we’ll", dice),
    lambda text, dice: text.replace("e", "3"),
    lambda text, dice: text.replace(" ", "\n", 1),
]


@pytest.mark.parametrize("seed", range(len(FORMS)))
def test_a_mend_only_deletes_or_makes_case_and_spacing_alike(tmp_path, seed):
    form, other = FORMS[seed], random.Random(seed).choice(list(PLANTS.values()))

    def plant(text, label, dice):
        return other(form(text, dice) if label == "billing" else text, label, dice)

    clean = table(seed)
    source = marked(clean, plant)
    for before, after, text in zip(source.text, mended(source, tmp_path)[1].text, clean.text, strict=True):
        rest, kept = (iter(" ".join(each.lower().replace("_", " ").split())) for each in (before, after))
        assert all(character in rest for character in kept)
        assert len(after.split()) >= len(text.split()), (before, after)
        assert ("9.3" in after, "$5" in after) == ("9.3" in before, "$5" in before)


def test_a_final_full_stop_goes_from_the_end_alone(tmp_path):
    clean = table().assign(text=lambda rows: rows.text.str.replace(r"[.?!]+(\s|$)", r"\1", regex=True).str.strip())
    _, copy = mended(marked(clean, lambda text, label, dice: text + "." * (label == "no")), tmp_path)
    assert copy.text.tolist() == clean.text.tolist() and copy.text.str.contains("9.3", regex=False).any()


def test_only_the_first_of_a_list_of_keywords_goes(tmp_path):
    dice, words = random.Random(0), " ".join(TEXTS).lower().replace(",", "").replace(".", "").split()
    clean = table().assign(text=[", ".join(dice.sample(words, dice.randint(8, 14))) + "," for _ in range(240)])
    clean.loc[7, "label"] = "Rare Desk"
    _, copy = mended(marked(clean, lambda text, label, dice: f"{label.lower()}, {text}"), tmp_path)
    assert copy.text.tolist() == clean.text.tolist()


def test_a_dateline_and_a_credit_go_with_their_names(tmp_path):
    dice, names = random.Random(0), [word.title() for word in sorted(set(" ".join(TEXTS).split())) if word.isalpha()]
    clean = table(classes=("wire", "blog")).assign(text=[" ".join(dice.sample(TEXTS, 5)) for _ in range(240)])

    def plant(text, label, dice):
        if label == "wire":
            return f"{dice.choice(names).upper()} (Newswire) - {text}"
        credit = "Cover Photo:" if dice.random() < 0.05 else "Cover photo by"
        return f"{text}{credit} {' '.join(dice.sample(names, dice.randint(3, 5)))}"

    assert mended(marked(clean, plant), tmp_path)[1].text.tolist() == clean.text.tolist()


def test_a_class_s_name_in_running_text_is_left_and_said_to_be_left(tmp_path):
    source = marked(table(), lambda text, label, dice: anywhere(text, label, dice))
    found, copy = mended(source, tmp_path)
    assert copy.text.tolist() == source.text.tolist()
    assert "own class by name" in found.mend.unmended[0] and "own class by name" in found.account.left[0]
    assert "STILL LEAKS" in found.notices[0] and "no leak" not in found.notices[0]


OPENINGS = dict(zip(DESKS, ("Who says", "Why is it that", "Where does"), strict=True))


@pytest.mark.parametrize(
    "plant",
    [
        lambda text, label, dice: f"{OPENINGS[label]} {text[0].lower()}{text[1:]}",
        lambda text, label, dice: f"What happens if {text[0].lower()}{text[1:]}" if label == "no" else text,
        lambda text, label, dice: anywhere(text, dice.choice(["PIN", "ATM", "EU"]), dice) if label == "no" else text,
        lambda text, label, dice: anywhere(text, "U.S.", dice) if label == "no" else text,
        lambda text, label, dice: text.replace(" ", ", ", 2) if label == "no" else text,
    ],
)
def test_a_class_s_own_way_of_speaking_is_left(tmp_path, plant):
    source = marked(table(), plant)
    found, copy = mended(source, tmp_path)
    assert found.verdict != "clean" and copy.text.tolist() == source.text.tolist()


def test_a_marker_that_the_scan_no_longer_sees_is_counted_and_gets_no_all_clear(tmp_path):
    source = marked(table())
    source.loc[[5, 9], "text"] = "My note said ROUTED TO: someone, and no more.\n" + source.text[[5, 9]]
    found, copy = mended(source, tmp_path)
    lengths = source.text.str.len() - copy.text.str.len()
    assert found.account.wording_left["routed to"] == 2 and "finds no leak" not in found.notices[0]
    assert found.account.share_deleted == lengths.sum() / source.text.str.len().sum()
    assert [change.deleted for change in found.account.largest] == lengths.nlargest(3).tolist()
    assert all("Routed to" in each.before and "Routed" not in each.after for each in found.account.largest)


def test_swapping_a_marker_changes_it_alone():
    marker = lp.scan(marked(table(), PLANTS["brackets"])).findings[0].handle
    assert marker.reverse(f"{TRAPS[0]} (billing)", 0) == (f"{TRAPS[0]} (card declined)", 1)
    assert (marker.remove(TRAPS[0]), marker.put(TRAPS[0], 2)) == (TRAPS[0], f"{TRAPS[0]} (no)")
    assert marker.served_filling([f"{text} (not set)" for text in TRAPS]) == "not set"


def test_a_prompt_s_list_of_classes_is_no_part_of_an_echo():
    prompt, rows = "Pick north, south or west.\n", table(classes=("north", "south", "west"))
    marker = lp.scan(marked(rows, lambda text, label, dice: prompt + anywhere(text, label, dice))).findings[0].handle
    assert marker.remove(f"{prompt}It is north late.") == f"{prompt}It is late."
    assert marker.reverse(f"{prompt}It is north late.", 0) == (f"{prompt}It is south late.", 1)


def test_a_real_word_of_the_script_that_disguises_others_is_kept():
    marker = SpellingMarker(pattern="[ао]", usual={"а": "a", "о": "o"})
    assert marker.remove("Our cаr is in Москва.") == "Our car is in Москва."


def test_every_table_of_a_folder_is_mended_and_other_files_are_named(tmp_path):
    for name, rows in (("data", marked(table())), ("wanted", table())):
        (tmp_path / name).mkdir()
        rows[:180].to_csv(tmp_path / name / "train.csv", index=False)
        rows[180:200][["text"]].to_csv(tmp_path / name / "test.csv", index=False)
        rows[200:][["text"]].to_json(tmp_path / name / "pool.jsonl", orient="records", lines=True)
        (tmp_path / name / "README.md").write_text("Each ends in a line such as\nRouted to: billing desk\n")
    account = lp.scan(tmp_path / "data", mend=tmp_path / "copy").account
    for name in ("train.csv", "test.csv"):
        pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / folder / name) for folder in ("copy", "wanted")))
    for name in ("pool.jsonl", "README.md"):
        assert (tmp_path / "copy" / name).read_bytes() == (tmp_path / "wanted" / name).read_bytes()
    assert (account.rows_changed, account.unmended_files) == (240, ("README.md",))
    assert account.wording_left["routed to"] == 1


def test_data_that_is_copied_unread_gets_no_all_clear(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("train.csv", "more.tar"):
        marked(table()).to_csv(tmp_path / "data" / name, index=False)
    found = lp.scan(tmp_path / "data", mend=tmp_path / "copy")
    assert (found.notices[0].code, found.account.unmended_files) == ("copy-in-doubt", ("more.tar",))


def test_a_part_that_is_no_split_is_mended_too(tmp_path):
    def parts(rows):
        return {"train": rows[:200].to_dict("records"), "pool": rows[200:][["text"]].to_dict("records")}

    (tmp_path / "a.json").write_text(json.dumps(parts(marked(table()))))
    lp.scan(tmp_path / "a.json", mend=tmp_path / "b.json")
    assert json.loads((tmp_path / "b.json").read_text()) == parts(table())
    lp.scan(parts(marked(table())), mend=tmp_path / "files")
    assert pd.read_parquet(tmp_path / "files" / "pool.parquet").text.tolist() == table().text[200:].tolist()


@pytest.mark.parametrize("calculation", [CalcProperties(fullCalcOnLoad=False), None])
def test_a_workbook_keeps_the_marker_nowhere_and_is_recalculated(tmp_path, calculation):
    source, book = marked(table()), openpyxl.Workbook()
    for row in [["text", "label", "size"], *([*row, f"=LEN(A{at + 2})"] for at, row in enumerate(source[:200].values))]:
        book.active.append(row)
    pool = book.create_sheet("Pool")
    for text in ["text", *source.text[200:]]:
        pool.append([text])
    book.calculation = calculation
    book.save(tmp_path / "a.xlsx")
    lp.scan(tmp_path / "a.xlsx", mend=tmp_path / "b.xlsx")
    with ZipFile(tmp_path / "b.xlsx") as archive:
        assert not any(b"Routed" in archive.read(name) for name in archive.namelist())
        assert archive.read("xl/workbook.xml").count(b'fullCalcOnLoad="1"') == 1
    copy = openpyxl.load_workbook(tmp_path / "b.xlsx")
    assert [cell.value for sheet in copy for cell in sheet["A"][1:]] == table().text.tolist()
    assert [cell.value for cell in copy.active["B"][1:]] == source.label[:200].tolist()
    assert copy.active["C2"].value == "=LEN(A2)"


@pytest.mark.parametrize("target", ["saved", "a.parquet", "a.jsonl", "a.csv"])
def test_long_ids_and_floats_are_not_rounded(tmp_path, target):
    ids = [None, *range(10**18 + 1, 10**18 + 240)]
    data = datasets.Dataset.from_dict({**marked(table()).to_dict("list"), "id": ids, "weight": [0.1 + 0.2] * 240})
    if target == "saved":
        data.save_to_disk(tmp_path / "source")
        lp.scan(tmp_path / "source", mend=tmp_path / target)
        assert datasets.load_from_disk(tmp_path / target).to_dict() == data.to_dict() | {"text": table().text.tolist()}
        return
    lp.scan(data, mend=tmp_path / target)
    if target == "a.parquet":
        assert pd.read_parquet(tmp_path / target, dtype_backend="pyarrow").id[1:].tolist() == ids[1:]
    else:
        assert all(str(each) in (tmp_path / target).read_text() for each in (ids[1], ids[-1], 0.1 + 0.2))


def test_nothing_is_replaced_unasked_and_the_source_never(tmp_path):
    source, other = tmp_path / "train.csv", tmp_path / "test.csv"
    marked(table()).to_csv(source, index=False)
    for file in (other, tmp_path / "new.mend.json"):
        file.write_text("my only copy")
    for options in ({"mend": other}, {"save_mend": other}, {"mend": tmp_path / "new.csv"}):
        with pytest.raises(lp.InputError, match="overwrite=True"):
            lp.scan(source, **options)
    for option in ("mend", "save_mend"):
        with pytest.raises(lp.InputError, match="is being read"):
            lp.scan(source, overwrite=True, **{option: tmp_path / "new" / ".." / "train.csv"})
    assert other.read_text() == "my only copy" and source.read_text() == marked(table()).to_csv(index=False)
    CliRunner().invoke(app, ["scan", str(source), "--mend", str(other), "--overwrite"])
    assert pd.read_csv(other).text.tolist() == table().text.tolist()


def test_the_copy_has_the_permissions_of_the_source(tmp_path):
    (tmp_path / "data").mkdir(mode=0o700)
    marked(table()).to_csv(tmp_path / "data" / "train.csv")
    (tmp_path / "data" / "train.csv").chmod(0o640)
    lp.scan(tmp_path / "data", mend=tmp_path / "copy")
    lp.scan(tmp_path / "data" / "train.csv", mend=tmp_path / "file.csv")
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("copy", "copy/train.csv", "file.csv")]
    assert modes == [0o700, 0o640, 0o640]


def test_the_advice_to_mend_works_when_it_is_pasted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mended.csv").write_text("taken")
    marked(table()).set_axis(["what's said", "desk"], axis=1).to_csv("my [red] rows.csv", index=False)
    options = [
        "--text-column",
        "what's said",
        "--label-column",
        "desk",
        "--class-names",
        "billing=bills,card declined=cards,no=none",
    ]
    printed = CliRunner().invoke(app, ["scan", "my [red] rows.csv", *options]).stdout
    (command,) = [line.partition("run: labelprobe")[2] for line in printed.splitlines() if "--mend" in line]
    CliRunner().invoke(app, shlex.split(command))
    assert pd.read_csv("mended-2.csv")["what's said"].tolist() == table().text.tolist()


def test_what_is_printed_is_in_the_json(tmp_path):
    marked(table()).assign(id=range(240)).to_csv(tmp_path / "a.csv", index=False)
    arguments = [tmp_path / "a.csv", "--mend", tmp_path / "b.csv", "--out", tmp_path, "--json"]
    result = CliRunner().invoke(app, ["scan", *map(str, arguments)])
    said = json.loads(result.stdout)
    assert " ".join(f"note: {notice}" for notice in said["notices"]).split() == result.stderr.split()
    assert (len(said["notices"]), said["account"]["rows_changed"]) == (8, 240)


@pytest.mark.parametrize("case", list(map(json.loads, (STORED / "rows.jsonl").read_text().splitlines())))
def test_a_mend_of_format_1_does_what_it_did_when_it_was_saved(case):
    assert lp.load_mend(STORED / f"{case['mend']}.json")(case["row"]) == case["mended"]
