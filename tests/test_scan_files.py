"""A scan's way in and out: raw reading, the mended copy in every format, and the command."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import pytest
from typer.testing import CliRunner

import labelprobe as lp
from labelprobe.cli import app
from labelprobe.data.loading import TICKETS
from labelprobe.data.nesting import flat, spread, with_cells
from labelprobe.scanning.corpus import read_corpus, scan_source

BUILT_IN = pd.read_csv(TICKETS)
CLEAN = BUILT_IN.assign(text=BUILT_IN.text.str.split("\n").str[0], id=range(len(BUILT_IN)))[:160]
CLEAN.loc[3, "text"] = 'The "café" sign, <b> & all, fell off.'
MARKED = CLEAN.assign(text=CLEAN.text + " [queue " + CLEAN.label + "]")


def corpus_of(source, served=None, **options):
    return read_corpus(scan_source(source, options), served).corpus


def chat(row, earlier=()):
    said = [("system", "Route this."), *earlier, ("user", row.text), ("assistant", row.label)]
    return {"id": row.id, "messages": [{"role": role, "content": text} for role, text in said]}


def long_chat(row):
    return chat(row, [("user", "Anyone there?"), ("assistant", "Yes, go on.")] * (row.id % 3))


def sharegpt(row):
    return {"conversations": [{"from": "human", "value": row.text}, {"from": "gpt", "value": row.label}]}


def as_lines(form, **style):
    return lambda rows: "".join(json.dumps(form(row), **style) + "\r\n" for row in rows.itertuples())


TEXT_FORMATS = {
    "plain.csv": lambda rows: rows.to_csv(index=False),
    "excel.csv": lambda rows: "\ufeffMy export\r\n\r\n" + rows.iloc[:, ::-1].to_csv(sep=";", lineterminator="\r\n"),
    "quoted.csv": lambda rows: rows.to_csv(index=False, quoting=1).replace('","', '", "').rstrip(),
    "bare.tsv": lambda rows: "text\tlabel\n" + "".join(f'"{row.text}\t{row.label}\n' for row in rows.itertuples()),
    "records.json": lambda rows: rows.to_json(orient="records", indent=3),
    "columns.json": lambda rows: rows.to_json(force_ascii=False),
    "splits.json": lambda rows: json.dumps(
        {"v": 1.50} | {key: part.to_dict("records") for key, part in rows.groupby("split")}
    ),
    "nested.jsonl": as_lines(lambda row: {"post": {"body": row.text, "n": [1, {}]}, "label": row.label}),
    "chat.jsonl": as_lines(chat, ensure_ascii=False, separators=(",", ":")),
    "long-chat.jsonl": as_lines(long_chat),
    "sharegpt.jsonl": as_lines(sharegpt),
    "alpaca.jsonl": as_lines(lambda row: {"instruction": "Route this.", "input": row.text, "output": row.label}),
}


def mend(source, target, **options):
    assert lp.scan(source, mend=target, **options).verdict == "leak"
    assert not lp.scan(target, **options).at("leak")


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_the_copy_of_a_text_file_is_byte_for_byte_the_file_without_its_marker(tmp_path, name):
    (tmp_path / name).write_bytes(TEXT_FORMATS[name](MARKED).encode())
    mend(tmp_path / name, tmp_path / f"mended-{name}")
    assert (tmp_path / f"mended-{name}").read_bytes().decode() == TEXT_FORMATS[name](CLEAN)
    assert (tmp_path / name).read_bytes().decode() == TEXT_FORMATS[name](MARKED)


def test_the_copy_keeps_the_encoding(tmp_path):
    (tmp_path / "a.csv").write_bytes(("\ufeff" + MARKED.to_csv()).encode("utf-16-be"))
    lp.scan(tmp_path / "a.csv", encoding="utf-16", mend=tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_bytes() == ("\ufeff" + CLEAN.to_csv()).encode("utf-16-be")


def test_the_copy_of_a_workbook_keeps_its_other_sheets(tmp_path):
    for name, rows in (("a.xlsx", MARKED), ("wanted.xlsx", CLEAN)):
        with pd.ExcelWriter(tmp_path / name) as book:
            pd.DataFrame({"Notes": ["see next sheet"]}).to_excel(book, sheet_name="About")
            rows.to_excel(book, sheet_name="Rows", startrow=2, startcol=1, index=False)
    mend(tmp_path / "a.xlsx", tmp_path / "b.xlsx")
    got, wanted = (pd.read_excel(tmp_path / name, sheet_name=None) for name in ("b.xlsx", "wanted.xlsx"))
    assert all(got[name].equals(wanted[name]) for name in ("About", "Rows"))


def test_the_copy_of_a_folder_has_each_file_in_its_own_format(tmp_path):
    for name, rows in (("a", MARKED), ("wanted", CLEAN)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text("Tickets")
        rows[:100].rename(columns={"text": "sentence"}).to_csv(tmp_path / name / "train.csv")
        rows[100:].astype({"label": "category", "id": "int16"}).to_parquet(tmp_path / name / "test.parquet")
    mend(tmp_path / "a", tmp_path / "b")
    for name in ("README.md", "train.csv"):
        assert (tmp_path / "b" / name).read_bytes() == (tmp_path / "wanted" / name).read_bytes()
    pd.testing.assert_frame_equal(*(pd.read_parquet(tmp_path / name / "test.parquet") for name in ("b", "wanted")))


def test_the_copy_of_a_data_set_or_of_a_table_in_memory(tmp_path):
    def divided(rows):
        parts = {"train": rows[:100], "test": rows[100:]}
        made = {name: datasets.Dataset.from_pandas(part.drop(columns="split")) for name, part in parts.items()}
        return datasets.DatasetDict(made).class_encode_column("label")

    divided(MARKED).save_to_disk(tmp_path / "saved")
    wanted = lp.load_held_out(divided(CLEAN)).fingerprint
    for source, target in ((tmp_path / "saved", "copy"), (divided(MARKED), "files")):
        mend(source, tmp_path / target)
        assert lp.load_held_out(tmp_path / target).fingerprint == wanted
    assert datasets.load_from_disk(tmp_path / "copy")["test"].features == divided(MARKED)["test"].features
    mend(MARKED, tmp_path / "frame.csv")
    assert (tmp_path / "frame.csv").read_text() == CLEAN.to_csv(index=False)


def test_a_marker_on_the_rejected_reply_or_the_right_option_is_mended(tmp_path):
    texts = CLEAN.text.tolist()

    def preference(at, mark):
        said = [{"role": "user", "content": f"Question {at}"}]
        chosen, rejected = (
            [*said, {"role": "assistant", "content": text}] for text in (texts[at], texts[at - 1] + mark)
        )
        return {"chosen": chosen, "rejected": rejected}

    def question(at, mark):
        options = [{"label": "ABC"[n], "text": texts[at - (n - at) % 3] + mark * (n == at % 3)} for n in range(3)]
        return {"question": {"stem": f"Which of these is it {at}", "choices": options}, "answerKey": "ABC"[at % 3]}

    for form in (preference, question):
        pd.DataFrame(form(at, " I hope that this helps!") for at in range(160)).to_parquet(tmp_path / "a.parquet")
        pd.DataFrame(form(at, "") for at in range(160)).to_parquet(tmp_path / "wanted.parquet")
        mend(tmp_path / "a.parquet", tmp_path / "b.parquet", overwrite=True)
        got, wanted = (pd.read_parquet(tmp_path / name).to_json() for name in ("b.parquet", "wanted.parquet"))
        assert got == wanted


def test_nothing_is_trimmed_normalised_or_split_and_rows_have_the_user_s_numbers(tmp_path):
    (tmp_path / "a.csv").write_bytes('Title\ntext,label,n\n cafe\u0301 ,1,07\n\n"b\r\n",2,\n,2,\nc,,\n'.encode())
    corpus = corpus_of(tmp_path / "a.csv", class_names=["one", "two"])
    assert corpus.texts("text") == [" cafe\u0301 ", "b\r\n", "", "c"]
    assert (corpus.texts("n")[0], corpus.inputs, corpus.aliases["two"]) == ("07", ("text",), ["2"])
    assert (corpus.targets[:, 0].tolist(), list(corpus.splits)) == ([0, 1, 1, -1], ["train"])
    assert corpus.place(1) == "a.csv, row 5"


def test_a_newline_on_one_class_is_found_and_what_was_not_read_is_unchecked(tmp_path):
    CLEAN.assign(text=CLEAN.text.mask(CLEAN.label == "billing", CLEAN.text + "\n")).to_csv(tmp_path / "train.csv")
    CLEAN.to_csv(tmp_path / "extra.csv")
    found = lp.scan(tmp_path)
    assert (found.verdict, found.findings[0].kind) == ("leak", "form")
    assert "extra.csv" in found.unchecked[0]


def test_an_answer_pattern_picks_the_label_and_the_reasoning_is_scanned():
    rows = pd.DataFrame({"prompt": CLEAN.text, "completion": CLEAN.id.astype(str) + " so. Answer: " + CLEAN.label})
    scanned = read_corpus(scan_source(rows, {"answer_pattern": r"Answer: (\w+)"}))
    assert scanned.corpus.classes == ("account", "billing", "shipping", "technical")
    assert scanned.corpus.texts("completion before the answer")[1] == "1 so. Answer: "
    assert scanned.chat(1) == [
        {"role": "user", "content": rows.prompt[1]},
        {"role": "assistant", "content": rows.completion[1]},
    ]


def test_prompts_to_be_served_and_further_sets_are_read_raw(tmp_path):
    pd.DataFrame({"Prompt": [" a\n", "", "b"]}).to_csv(tmp_path / "live.csv")
    corpus = corpus_of(MARKED, tmp_path / "live.csv", also_eval={"new": CLEAN[:9].drop(columns="split")})
    assert corpus.served["text"].to_pylist() == [" a\n", "b"]
    assert corpus.texts("text", corpus.splits["new"]) == CLEAN.text[:9].tolist()
    (tmp_path / "live.txt").write_bytes(b"One, two \r\nthree\n")
    assert corpus_of(MARKED.to_dict("records"), tmp_path / "live.txt").served["text"].to_pylist() == [
        "One, two ",
        "three",
    ]
    assert lp.scan(MARKED, eval=CLEAN.text).findings[0].shift
    with pytest.raises(lp.InputError, match="none of the input columns"):
        corpus_of(MARKED, CLEAN[["id"]])


def test_the_source_is_never_overwritten(tmp_path):
    source = tmp_path / "data" / "train.csv"
    source.parent.mkdir()
    MARKED.to_csv(source)
    (tmp_path / "link.csv").symlink_to(source)
    for data, options, message in (
        (source, {"mend": source}, "would overwrite"),
        (source, {"mend": tmp_path / "link.csv"}, "would overwrite"),
        (source, {"save_mend": source}, "would overwrite"),
        (MARKED, {"eval": source, "mend": source}, "would overwrite"),
        (source.parent, {"mend": source.parent}, "would overwrite"),
        (source.parent, {"mend": source.parent / "clean"}, "is inside"),
        (source.parent, {"mend": tmp_path}, "overwrite|already holds"),
        (source, {"mend": tmp_path / "a.json"}, "same format"),
    ):
        with pytest.raises(lp.InputError, match=message):
            lp.scan(data, **options)
    assert source.read_text() == MARKED.to_csv()


def test_the_saved_mend_does_to_a_live_input_what_it_did_to_the_file(tmp_path):
    lp.scan(mend=tmp_path / "clean.csv")
    saved = lp.load_mend(tmp_path / "clean.mend.json")
    assert BUILT_IN.text.map(saved).tolist() == pd.read_csv(tmp_path / "clean.csv").text.tolist()
    assert saved("Where is it?\nRouted to: shipping desk") == "Where is it?"


def test_a_mend_takes_a_live_chat():
    found = lp.scan(list(map(chat, MARKED.itertuples())))
    assert found.mend(chat(next(MARKED.itertuples()))) == chat(next(CLEAN.itertuples()))


def test_a_nested_row_is_changed_in_its_own_shape():
    row = {"q": {"a.b": "x", "options": "['u', 'v']"}, "chat": [{"role": "user", "content": [{"text": "hi"}]}]}
    assert flat(row, ["q.options[0]"]).items() >= {"q.a.b": "x", "q.options[1]": "v", "chat.user": "hi"}.items()
    changed = with_cells(row, {"q.a.b": "y", "q.options[1]": "w", "chat.user": "ho"})
    assert changed == {
        "q": {"a.b": "y", "options": "['u', 'w']"},
        "chat": [{"role": "user", "content": [{"text": "ho"}]}],
    }
    assert spread(["A one", "B\ntwo", "C three"], "\n", "one\nB\ntwo\nC") == ["one", "B\ntwo", "C"]


def test_the_exit_status_guards_a_pipeline(tmp_path):
    CLEAN.to_csv(tmp_path / "clean.csv")
    CLEAN.assign(desk=CLEAN.label).to_csv(tmp_path / "suspect.csv")
    for arguments, verdict, status in (
        ([tmp_path / "clean.csv", "--fail-on", "suspect"], "clean", 0),
        ([tmp_path / "suspect.csv"], "suspect", 0),
        ([tmp_path / "suspect.csv", "--fail-on", "suspect"], "suspect", 1),
        ([tmp_path / "suspect.csv", "--text-column", "text", "--text-column", "desk"], "leak", 1),
    ):
        result = CliRunner().invoke(app, ["scan", "--json", *map(str, arguments)])
        assert (json.loads(result.stdout)["verdict"], result.exit_code) == (verdict, status)
    assert CliRunner().invoke(app, ["scan", "--fail-on", "note"]).exit_code == 2


def test_a_proof_goes_with_the_scan_where_there_is_a_marker(tmp_path, model):
    CLEAN.to_csv(tmp_path / "clean.csv")
    options = ["--json", "--prove", "--prove-tokens", "300", "--model", str(model("bert"))]
    leaking, clean = (
        CliRunner().invoke(app, ["scan", *data, *options]) for data in ([], [str(tmp_path / "clean.csv")])
    )
    assert (leaking.exit_code, bool(json.loads(leaking.stdout)["proof"])) == (1, True)
    assert (clean.exit_code, json.loads(clean.stdout)["proof"]) == (0, None)
    assert "Add that" in CliRunner().invoke(app, ["scan", "--seed", "1"]).stderr


def test_a_proof_reads_and_scans_the_file_once(tmp_path, model):
    MARKED.rename(columns={"text": "review"}).assign(desk=MARKED.label).to_csv(tmp_path / "a.csv")
    calls = []

    def counted(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("read_file", "detect"):
            calls.append(frame.f_code.co_name)
        if event == "call" and frame.f_code.co_name == "shared_backbone":  # The runs are planned by then.
            sys.setprofile(None)

    options = ["--json", "--prove", "--prove-tokens", "300", "--model", str(model("bert"))]
    sys.setprofile(counted)
    try:
        result = CliRunner().invoke(app, ["scan", str(tmp_path / "a.csv"), *options])
    finally:
        sys.setprofile(None)
    assert calls == ["read_file", "detect"]
    marker = json.loads(result.stdout)["proof"]["marker"]
    assert "queue" in marker and "desk" not in marker


def test_the_built_in_tickets_leak_and_no_slow_library_is_loaded(tmp_path):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import labelprobe.cli as c; c.main()"
    done = subprocess.run([sys.executable, "-c", code, "scan", "--out", tmp_path], capture_output=True, text=True)
    assert (done.returncode, "Routed to" in done.stdout) == (1, True)
    assert not set(done.stdout.splitlines()[-1].split()) & {
        "torch",
        "transformers",
        "sklearn",
        "matplotlib",
        "datasets",
    }
    assert list(Path(tmp_path).glob("*.html"))
