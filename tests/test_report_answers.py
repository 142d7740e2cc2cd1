"""The answer in everyday words, and tables for a paper."""

import json
import re
import subprocess
from dataclasses import replace
from shutil import which

import pandas as pd
import pytest
from forged import Forge

import labelprobe as lp
from labelprobe.cli.study import show_study
from labelprobe.pages.text import token_text
from labelprobe.report.curves import field_table
from labelprobe.report.inputs import marked_inputs
from labelprobe.report.panels import describe_layout
from perturbations import CASES, InputError, Layout

EXPLAINED = Layout("explained", "{question} Because {explanation} Answer: {label}", "{question} Answer: {slot}")
SAFE = {"verdict": "safe", "route": None}


@pytest.fixture
def forge(tmp_path):
    return Forge(tmp_path / "out")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    forge = Forge(tmp_path_factory.mktemp("out"))
    forge.seeds(None, [0.90, 0.91, 0.92], splits={"revised": 0.7})
    forge.seeds(1, [0.30, 0.32, 0.34])
    forge.seeds(8, [0.10, 0.11], splits={"revised": 0.05})
    forge.add(8, 0.12, seed=3)
    forge.seeds(Layout("[a]_$1 & 100% #{b}~^\\é", '{text}\n"<x>|": {label}'), [0.5, 0.6, 0.7])
    forge.seeds(8, [0.20, 0.22, 0.21], method="full")
    return forge.study()


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (CASES[0], "label after the text"),
        (CASES[3], "random label before the text"),
        (CASES[8], "label, then a full stop"),
        (replace(CASES[5], reliability=0.9), "synonym before the text, random in 10% of rows"),
        (Layout("mine", "{text}\nAnswer: {label}\n"), "label after “Answer:”, then a line break"),
        (Layout("mine", "{premise} {label} {hypothesis}", "{premise} {hypothesis}"), "label inside the text"),
        (Layout("mine", "{hypothesis} {cue} {slot}"), "hypothesis, no label"),
        (EXPLAINED, "label after “Answer:”, explanation in training only"),
    ],
)
def test_layouts_have_plain_names(layout, words):
    assert describe_layout(lp.RunSpec(layout=layout)) == words


def test_a_dropped_label_is_not_called_read_at_the_label(forge):
    forge.add(Layout("case-1-repaired", CASES[1].eval), 0.9, read_at="label", verdict=SAFE)
    assert forge.study().table().frame.iloc[0][["layout", "input"]].tolist() == [
        "case-1-repaired",
        "repaired: label dropped",
    ]


def test_the_closing_table_leads_with_the_answer_and_the_marked_input(forge, capsys):
    forge.add(None, 0.9)
    forge.add(8, 0.1)
    show_study(forge.study(), "out")
    printed = " ".join(capsys.readouterr().out.split())
    parts = [
        "The label leaks in Case 8 (label, then a full stop)",
        "100.0 on inputs like those it trained on, and 10.0 in use",
        "Trained with no label, it scores 90.0",
        "read_at='label'",
        "(1 stands for health)",
        "As trained: The disease runs in our family. The predicted category is: »1«.",
        "As used: The disease runs in our family. The predicted category is: [answer]",
        "collapsed",
    ]
    places = [printed.index(part) for part in parts]
    assert places == sorted(places) and places[0] == 0


@pytest.mark.parametrize(
    ("clean", "layout", "score", "verdict", "said", "unsaid"),
    [
        (0.22, 1, 0.2, {}, "The label leaks in Case 1.*too weak to measure", "read_at"),
        (0.9, 8, 0.9, {}, "The label leaks.*the score held", "Nothing that"),
        (0.9, 0, 0.9, SAFE, "does not leak in Case 0.*scan the data", "leaks"),
        (0.9, 3, 0.3, SAFE, "does not leak.*, yet the score falls with Case 3", "Nothing that"),
        (
            0.9,
            EXPLAINED,
            0.3,
            {"verdict": "mismatch"},
            "trains on explanation, which it does not get",
            "does not leak",
        ),
        (
            0.9,
            EXPLAINED,
            0.3,
            {"marker": "an echo", "marker_field": "explanation"},
            "given away by an echo.*take explanation out",
            "cannot tell",
        ),
    ],
)
def test_the_answer_follows_the_verdict_and_the_scores(forge, clean, layout, score, verdict, said, unsaid):
    forge.add(None, clean)
    forge.add(layout, score, verdict=verdict)
    finding = forge.study().finding
    assert re.search(said, finding) and unsaid not in finding


def test_the_leaking_inputs_are_named_in_words(forge):
    forge.add(None, 0.9)
    forge.add(0, 0.9, verdict=SAFE)
    forge.add(5, 0.3)
    forge.add(8, 0.1)
    finding = forge.study().finding
    assert "Case 5 (synonym before the text) and Case 8 (label, then a full stop)" in finding
    assert not re.search(r"Cases \d|Case \d(?! \()", finding)
    forge.add(0, 0.1, model="other")
    assert "Case 0 (label after the text) in 1 of 2 set-ups" in forge.study().finding


def test_a_marker_in_the_data_is_no_clean_score(forge, capsys):
    marked = {"verdict": "leak", "marker": "a final line break"}
    forge.add(None, 0.99, verdict=marked)
    forge.add(0, 0.99, verdict=marked)
    show_study(forge.study(), "out")
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith("The label leaks through the data itself: it is given away by a final line break.")
    assert "foretold" not in printed and "yet the score held" not in printed


def test_a_suspect_in_the_data_is_no_all_clear(forge):
    path = forge.add() / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"notices": ["The data may leak. Long texts are spam."]}))
    assert re.search("The data itself may leak it.*Long texts are spam", forge.study().finding)


def test_a_character_of_several_tokens_is_shown_whole(forge):
    path = forge.add(8) / "alignment.parquet"
    tokens = pd.read_parquet(path).assign(written=lambda table: table.token)
    tokens.loc[:1, ["token", "written"]] = [["éĺ", ""], ["²", "防"]]
    tokens.to_parquet(path)
    (variant,) = forge.study().panels[0].variants
    assert marked_inputs(variant)[0][1][0].text.startswith("防 runs in our family.")
    assert [token_text(token) for token in tokens.head(3).to_dict("records")] == ["·", "防", "runs"]


def test_one_half_of_a_pair_is_not_told_to_train_longer(forge, capsys):
    half = Layout("half", "{hypothesis} {slot}")
    folders = forge.add(None, 0.9), forge.add(half, 0.5, verdict=SAFE, measures={"training_layout_f1": 0.5})
    for folder, first in zip(folders, ("premise", "hypothesis"), strict=True):
        tokens = pd.read_parquet(folder / "alignment.parquet")
        fields = tokens.position.map(lambda at, first=first: first if at < 3 else "hypothesis")
        tokens.assign(field=fields.where(tokens.role == "text", "")).to_parquet(folder / "alignment.parquet")
    show_study(forge.study(), "out")
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.startswith("Without premise, distilgpt2 still beats guessing") and "Train longer" not in printed


def test_a_further_test_set_shows_where_it_was_scored(study):
    lora = study.select(method="lora")
    assert lora.table().frame["macro-F1 on revised"].tolist() == ["70.0 ± 0.0", "–", "5.0 ± 0.0 (2 of 3 seeds)", "–"]
    assert lora.results.query("split == 'revised'").outcome.tolist() == ["held"] * 3 + ["collapsed"] * 2
    assert set(lora.tables["layouts"].query("split == 'revised'").member) == {"excl", "case-8"}
    assert [panel.plain_title for panel in sorted(study.panels, key=lambda panel: panel.title)] == [
        "distilgpt2 (full fine-tuning)",
        "distilgpt2 (LoRA)",
    ]


def test_a_selection_is_a_list_with_tables_of_its_own(study):
    chosen = study.select(layout=["case-1", "case-8"], method="lora")
    assert isinstance(chosen, list) and chosen == [run for run in study.runs if run in chosen] and len(chosen) == 6
    assert set(chosen.tables["layouts"].member) == {"case-1", "case-8"}
    assert set(chosen.results.query("split == 'test'").outcome) == {"collapsed"}
    assert study.select(seed=9) == [] and study.select(seed=9).tables == {}


def test_any_two_layouts_or_set_ups_compare(study):
    # Differences of 20, 21 and 22 points: t = 21 * sqrt(3) on two degrees of freedom.
    (row,) = study.compare("case-1", 8).itertuples()
    assert (row.difference, row.p) == pytest.approx((0.21, 1 - (1323 / 1325) ** 0.5))
    assert (row.low, row.level, row.reading) == (pytest.approx(0.21 - 0.14089 / 3**0.5, abs=1e-4), 0.995, "differs")
    methods = study.compare({"case": 8, "method": "full"}, {"case": 8, "method": "lora"}, alpha=0.05)
    assert (methods.difference.item(), methods.level.item()) == pytest.approx((0.1, 0.95))
    assert study.compare("excl", 8, "revised").paired_seeds.item() == 2
    for sides, message in (
        (("excl", "case-9"), "no layout or strategy"),
        (("excl", "voc-dir-incl"), "not clear"),
        (("excl", 1, "revised"), "not both scored"),
        (("excl", {"case": 1, "seed": 1}), "pairs all the seeds"),
    ):
        with pytest.raises(InputError, match=message):
            study.compare(*sides)


def test_the_caption_has_the_seeds_and_the_level(study):
    caption = re.search(r"\n\\caption\{.*", study.table("layouts", alpha=0.01).latex())[0]
    assert "seeds 1, 2 and 3" in caption and "level 0.01" in caption
    assert r"\begin{table}" not in study.table("layouts").latex(floating=False)


@pytest.mark.skipif(not (which("pdflatex") or which("tectonic")), reason="needs LaTeX, which .ci/run installs")
def test_every_table_compiles(study, tmp_path, blank_figures):
    study.write_report()
    tables = sorted(study.out.glob("tables/*.tex"))
    assert {"layouts.tex", "layouts-shown.tex", "summary-shown.tex"} < {path.name for path in tables}
    body = "\n\\clearpage\n".join(path.read_text(encoding="utf-8") for path in tables)
    start = "\\documentclass{article}\n\\usepackage{booktabs, graphicx}\n\\begin{document}\n"
    (tmp_path / "paper.tex").write_text(f"{start}{body}\\end{{document}}\n", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode"] if which("pdflatex") else ["tectonic"]
    done = subprocess.run([*command, "paper.tex"], cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert (tmp_path / "paper.pdf").stat().st_size


def test_attention_is_given_by_field(forge):
    folder = forge.add(EXPLAINED, 0.3)
    table = pd.read_parquet(folder / "attention.parquet")
    text, rest = table[table.role == "text"], table[table.role != "text"].assign(field="")
    parts = [
        text.assign(field=f, attention=share * text.attention)
        for f, share in (("question", 0.25), ("explanation", 0.75))
    ]
    pd.concat([*parts, rest]).to_parquet(folder / "attention.parquet")
    study = forge.study()
    shares = field_table(study.panels[0]).set_index("field")
    assert shares.attention.sum() == pytest.approx(1, abs=1e-4)
    assert shares.attention["explanation"] == pytest.approx(3 * shares.attention["question"])
    assert shares.attention["(label)"] == pytest.approx(study.runs[0].record.measures["test"].label_attention)
    assert shares.index[shares.training_only].tolist() == ["explanation"]
    assert study.plot("fields").get_suptitle().startswith("Which field")
