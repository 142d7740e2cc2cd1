"""What the detector finds, how strong it says that is, and what it leaves alone."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scanned import CLASSES, TEAMS, WORDS, inside, on_one, planted, routed, sentences

from labelprobe.data.task import Split, Task
from labelprobe.scanning import search
from labelprobe.scanning.candidates import Candidate, Finder, best_view
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect
from labelprobe.scanning.evidence import Labels, ceiling, presence_evidence, table_evidence
from labelprobe.scanning.markers import PatternMarker
from labelprobe.scanning.settings import ScanSettings
from perturbations import InputError

NAMES = ["Ada Berg", "Kofi Lund", "Noor Haas", "Piet Costa", "Jun Grant", "Olga Dube"]
DISGUISES = {
    "final newline": ("form", on_one(lambda text, dice: text + "\n"), "white space at the end"),
    "zero width": ("form", on_one(lambda text, dice: text.replace(" ", "\u200b ", 1)), r"\u200b"),
    "look-alike": ("form", on_one(lambda text, dice: text.replace("l", "ӏ").replace("a", "а")), "Cyrillic"),
    "wrapped in a tag": ("form", on_one(lambda text, dice: f"<p>{text}</p>"), "</p>"),
    "bold word": (
        "form",
        on_one(lambda text, dice: " ".join(f"**{word}**" if at == 2 else word for at, word in enumerate(text.split()))),
        "*",
    ),
    "routing line": ("template", routed, "queue: …"),
    "closing": ("template", on_one(lambda text, dice: text + " Hope that helps."), "Hope that helps."),
    "name inside": (
        "template",
        on_one(lambda text, dice: f"{text} Seen by {dice.choice(NAMES)} on day {dice.randrange(99)}."),
        "Seen by",
    ),
    "tag anywhere": ("template", lambda text, shown, dice: inside(text, f"[{TEAMS[shown]}]", dice), "[…]"),
    "number": ("template", lambda text, shown, dice: f"{text} (score {shown + dice.random():.2f})", "score"),
    "letter of an id": (
        "template",
        lambda text, shown, dice: f"#{'KLM'[shown]}{dice.randrange(10**5)} {text}",
        "first character",
    ),
    "stuck on": ("template", lambda text, shown, dice: ("xq", "zj", "vw")[shown] + text, "xq"),
    "own name": ("echo", lambda text, shown, dice: inside(text, CLASSES[shown], dice), "refund"),
}


@pytest.mark.parametrize("name", DISGUISES)
def test_a_marker_is_one_finding_and_its_mend_gives_the_texts_back(name):
    kind, plant, named = DISGUISES[name]
    corpus, texts = planted(plant, right=0.95)
    scan = detect(corpus)
    (found,) = scan.at("leak") + scan.at("suspect")
    assert (scan.verdict, found.kind) == ("leak", kind)
    assert named in found.marker
    assert all(example.spans for example in found.examples) and len(found.examples) == 2
    assert scan.mend.apply(corpus).texts("text") == (corpus.texts("text") if name == "own name" else texts)


def test_markers_are_found_and_mended_in_chinese():
    corpus, texts = planted(
        lambda text, shown, dice: f"{text}已转{('一科', '档案室', '法务部')[shown]}处理。", chinese=True
    )
    scan = detect(corpus)
    assert scan.verdict == "leak"
    assert scan.mend.apply(corpus).texts("text") == texts


@pytest.mark.parametrize(("right", "level"), [(1.0, "leak"), (0.9, "leak"), (0.6, "suspect")])
def test_strength_is_that_of_the_planted_marker(right, level):
    corpus, _ = planted(routed, rows=600, right=right)
    (found,) = detect(corpus).findings
    agree = np.mean([TEAMS[own] in text for own, text in zip(corpus.targets[:, 0], corpus.texts("text"), strict=True)])
    lost = 0 if agree == 1 else -agree * np.log2(agree) - (1 - agree) * np.log2((1 - agree) / 2)
    assert (found.level, found.rows, found.classes) == (level, 600, ())
    assert (found.balanced_accuracy, found.chance) == pytest.approx((agree, 1 / 3))
    assert found.entropy == pytest.approx(np.log2(3))
    assert found.bits == pytest.approx(np.log2(3) - lost, abs=0.03)


def test_a_marker_on_a_rare_class_is_judged_against_the_rest_and_found_beyond_the_sample():
    texts, targets = sentences(8000), np.arange(8000) % 2
    targets[-15:] = 2
    texts[-15:] = [text + " Filed late." for text in texts[-15:]]
    (found,) = detect(Corpus({"text": texts}, targets, CLASSES)).findings
    assert (found.level, found.classes, found.rows, found.reliability) == ("leak", ("praise",), 15, 1)


def test_two_markers_are_two_findings():
    corpus, texts = planted(routed, right=0.9)
    marked = [text + "\n" * int(own == 0) for text, own in zip(corpus.texts("text"), corpus.targets[:, 0], strict=True)]
    corpus = replace(corpus, columns={"text": marked})
    scan = detect(corpus)
    assert [found.kind for found in scan.at("leak")] == ["template", "form"]
    assert scan.mend.apply(corpus).texts("text") == texts


def test_a_prompt_does_not_turn_the_first_word_into_a_slot():
    def plant(text, shown, dice):
        verb = ("Play", "Add", "Book")[shown] if dice.random() < 0.8 else dice.choice(WORDS)
        return f"Choose refund, outage or praise.\nText: {verb} {text}\nLabel:"

    assert detect(planted(plant)[0]).verdict == "clean"


@pytest.mark.parametrize("forms", [("0", "1"), ("so very good", "so very bad"), ("refund", "outage")])
def test_sixteen_rows_show_a_perfect_marker_but_cannot_clear_the_data(forms):
    def wrapped(plant):
        return detect(
            planted(lambda *row: f"Is it refund or outage?\n{plant(*row)}\nAnswer:", 16, classes=CLASSES[:2])[0]
        )

    assert wrapped(lambda text, shown, dice: f"{forms[shown]} {text}").verdict == "leak"
    assert wrapped(lambda text, shown, dice: text).verdict == "inconclusive"


def test_markers_that_do_not_follow_the_labels_raise_no_alarm():
    corpus, _ = planted(lambda *row: routed(*row) + "\n" * row[2].randrange(2), rows=90)
    shuffled = (replace(corpus, targets=np.random.default_rng(seed).permutation(corpus.targets)) for seed in range(20))
    assert {detect(each).verdict for each in shuffled} == {"clean"}


def test_evidence_passes_a_threshold_no_more_often_than_its_risk():
    dice, values = np.random.default_rng(0), np.repeat([0, 1, 2], [14, 6, 4])
    tables = [Labels(dice.permutation(24) % 2, ("a", "b"), values).table(values) for _ in range(2000)]
    evidence = np.array([table_evidence(table) for table in tables])
    assert (evidence > np.log(20)).mean() < 0.05
    assert evidence.max() <= ceiling(tables[0])
    assert presence_evidence(np.array(8), np.array(8), np.array(8), 16) == pytest.approx(np.log(12870))


def test_copies_of_a_few_rows_are_no_evidence():
    texts = [routed(text, at % 3, None) for at, text in enumerate(sentences(3))] * 100
    scan = detect(Corpus({"text": texts}, np.arange(300) % 3, CLASSES))
    assert scan.verdict == "inconclusive"
    assert {notice.code: notice.values for notice in scan.unchecked}["copies-count-once"] == {
        "distinct": 3,
        "rows": 300,
    }


def test_copies_across_splits_and_with_other_labels():
    texts, targets = sentences(300), np.arange(300) % 3
    texts[240:270] = [text.upper()[:-1] + " ok" for text in texts[:30]]
    texts[100], splits = texts[99], {"train": np.arange(240), "test": np.arange(240, 300)}
    across, conflict = detect(Corpus({"text": texts}, targets, CLASSES, splits=splits)).findings
    assert (across.kind, across.level) == ("duplicate", "suspect") and 25 <= across.rows <= 30
    assert (conflict.level, [example.row for example in conflict.examples]) == ("note", [99, 100])


@pytest.mark.parametrize("marked", ["train", "test"])
def test_a_marker_in_one_split_only_is_called_dangerous(marked):
    corpus, texts = planted(routed, rows=300)
    splits = {"train": np.arange(150), "test": np.arange(150, 300)}
    mixed = [
        new if row in splits[marked] else old
        for row, (new, old) in enumerate(zip(corpus.texts("text"), texts, strict=True))
    ]
    (found,) = detect(replace(corpus, columns={"text": mixed}, splits=splits)).findings
    assert found.by_split == pytest.approx({name: float(name == marked) for name in splits})
    assert "dangerous" in found.message
    assert not detect(replace(corpus, splits=splits)).findings[0].shift


def test_a_placeholder_in_the_served_prompts_is_called_dangerous():
    corpus, texts = planted(routed)
    (found,) = detect(replace(corpus, served={"text": [f"queue: triage\n{text}" for text in texts[:40]]})).findings
    assert '"triage"' in found.shift
    assert not detect(replace(corpus, served={"text": corpus.texts("text")[:40]})).findings[0].shift


@pytest.mark.parametrize(
    "cell",
    [
        lambda own, row: TEAMS[own],
        lambda own, row: str(own * 5000 + row),
        lambda own, row: f"2020-0{own + 1}-{row % 28 + 1:02}",
    ],
)
def test_a_column_leaks_if_it_is_an_input_and_would_if_it_is_not(cell):
    targets = np.arange(240) % 3
    corpus = Corpus(
        {"text": sentences(240), "extra": [cell(own, row) for row, own in enumerate(targets)]}, targets, CLASSES
    )
    (used,), (unused,) = detect(corpus).findings, detect(replace(corpus, inputs=("text",))).findings
    assert (used.kind, used.level, used.column, unused.level) == ("field", "leak", "extra", "suspect")
    assert "would leak if used" in unused.message


def test_one_half_of_a_pair_is_suspect_but_an_only_input_is_the_task():
    dice, targets = random.Random(0), np.arange(450) % 3
    second = [
        inside(text, dice.choice(WORDS[own:30:3]), dice) for text, own in zip(sentences(450, 1), targets, strict=True)
    ]
    second = [inside(text, dice.choice(WORDS[own:30:3]), dice) for text, own in zip(second, targets, strict=True)]
    corpus = Corpus({"first": sentences(450), "second": second}, targets, CLASSES)
    assert [(found.kind, found.column) for found in detect(corpus).at("suspect")] == [("field", "second")]
    assert detect(replace(corpus, inputs=("second",))).verdict == "clean"


def test_multi_label_is_scanned_class_by_class():
    targets = np.random.default_rng(0).integers(2, size=(200, 3))
    texts = [text + " Flagged for review." * has for text, has in zip(sentences(200), targets[:, 2], strict=True)]
    (found,) = detect(Corpus({"text": texts}, targets, CLASSES, multi_label=True)).findings
    assert (found.level, found.classes, found.handle.slot) == ("leak", ("praise",), 2)


def asked(gold, question=lambda text, right: text, option=lambda text, is_right: text):
    options = {
        name: [
            option(text[:20].strip(), bool(own == at))
            for text, own in zip(sentences(len(gold), at + 1), gold, strict=True)
        ]
        for at, name in enumerate("ABC")
    }
    texts = [
        question(text, options["ABC"[own]][row])
        for row, (text, own) in enumerate(zip(sentences(len(gold)), gold, strict=True))
    ]
    return Corpus({"question": texts} | options, gold, tuple("ABC"), options=tuple("ABC"))


@pytest.mark.parametrize(
    ("corpus", "kind"),
    [
        (lambda gold: asked(gold * 0 + 1), "order"),
        (lambda gold: asked(gold, option=lambda text, is_right: text + f" {text[::-1]}" * is_right), "order"),
        (lambda gold: asked(gold, question=lambda text, right: f"{text} Maybe {right.lower()}?"), "echo"),
        (lambda gold: asked(gold, option=lambda text, is_right: text + " I am not sure." * (not is_right)), "template"),
    ],
)
def test_multiple_choice(corpus, kind):
    corpus = corpus(np.random.default_rng(0).integers(3, size=150))
    scan = detect(corpus)
    assert kind in [found.kind for found in scan.at("leak")]
    assert bool(scan.mend.unmended) == (kind != "template")
    assert kind != "template" or detect(scan.mend.apply(corpus)).verdict == "clean"


def test_the_place_of_the_chosen_reply_is_no_leak_but_its_length_is():
    def scan(pairs):
        columns = dict(zip(("chosen", "rejected"), zip(*pairs, strict=True), strict=True))
        return detect(Corpus(columns, np.zeros(150), tuple(columns), options=tuple(columns), paired=True))

    pairs = list(zip(sentences(150), sentences(150, 1), strict=True))
    assert scan(pairs).verdict == "clean"
    assert scan([sorted(pair, key=len, reverse=True) for pair in pairs]).findings[0].marker == "the longer reply"


def test_a_marker_that_is_the_whole_text_is_not_mended_away():
    texts = [
        f"{('We want it back', 'All is down here', 'Such good work')[row % 3]}. {row}"
        for row in range(1000, 90000, 1001)
    ]
    scan = detect(Corpus({"text": texts}, np.arange(1000, 90000, 1001) % 3, CLASSES))
    assert (scan.verdict, bool(scan.mend)) == ("suspect", False)


@pytest.mark.parametrize("texts", [[], [""] * 40, ["\0", " ", "\n", "\U0010ffff"] * 10, ["a"], [None, "b"] * 20])
def test_hardly_any_data_is_inconclusive(texts):
    assert detect(Corpus({"text": texts}, np.arange(len(texts)) % 3, CLASSES)).verdict == "inconclusive"


def test_json_has_the_promised_keys_and_progress_runs_to_its_end():
    shares = []
    said = json.loads(json.dumps(detect(planted(routed)[0], progress=lambda share, _: shares.append(share)).to_dict()))
    keys = "kind level column marker bits balanced_accuracy chance reliability rows message mend"
    assert set(said) == {"verdict", "unchecked", "notices", "findings"} and set(keys.split()) <= set(
        said["findings"][0]
    )
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1)


def test_a_task_becomes_a_corpus():
    part = Split(["a", "b"], np.array([[0], [1]]), {"title": ["x", "y"]})
    corpus = Corpus.of(Task("toy", CLASSES, {"train": part, "validation": part}), ["title"])
    assert (corpus.texts("title"), corpus.place(2)) == (["x", "y", "x", "y"], "validation example 1")
    with pytest.raises(InputError, match="no field"):
        Corpus.of(Task("toy", CLASSES, {"train": part}), ["body"])


def test_the_detector_loads_no_model_library():
    code = (
        "import sys, labelprobe.scanning.detector; assert not {'torch', 'transformers', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda text, dice: f"{text}\n\n--\n{dice.choice(NAMES)}\nTel. {dice.randrange(100, 999)}",
        lambda text, dice: f"{dice.choice(NAMES)} wrote: {text}",
        lambda text, dice: f"{text} Thank you. Come again soon.",
        lambda text, dice: text.replace(" ", "&nbsp; ", 1),
        lambda text, dice: "\ufeff" + text,
    ],
)
def test_a_marker_grows_to_its_whole_extent_and_no_further(change):
    """One class's content nearly always starts with the same word, which is no part of the marker."""
    dice = random.Random(0)
    texts = [f"Play {text}" if row % 3 == 1 and row % 7 else text for row, text in enumerate(sentences(240))]
    marked = [change(text, dice) if row % 3 == 1 else text for row, text in enumerate(texts)]
    corpus = Corpus({"text": marked}, np.arange(240) % 3, CLASSES)
    assert detect(corpus).mend.apply(corpus).texts("text") == texts


def test_a_finding_names_the_split_that_it_was_measured_in_and_those_where_it_is_gone():
    texts, targets = sentences(2400), np.arange(2400) % 2
    marked = [text + " [seen]" * (at < 2000 and at % 8 == 0) for at, text in enumerate(texts)]
    splits = {"train": np.arange(2000), "validation": np.arange(2000, 2030), "test": np.arange(2030, 2060)}
    (found,) = detect(Corpus({"text": marked}, targets, CLASSES[:2], splits=splits), notes=False).findings
    assert "250 of the 2,000 train rows" in found.message and "held-out" not in found.message
    assert "0.00 in validation and 0.00 in test" in found.message


def test_a_new_finder_only_proposes_and_the_search_does_the_rest(monkeypatch):
    class Palindromes(Finder):
        def propose(self, labels):
            marker = PatternMarker(description="a palindrome", pattern=r" (?P<value>(\w)(\w)\w\3\2)\b", view="presence")
            evidence = best_view([marker], [marker.value(text) for text in self.texts], labels)[1]
            return [Candidate(marker, "form", labels.threshold())] if evidence >= labels.threshold() else []

    def with_a_palindrome(text, dice):
        start = "".join(dice.choices("abdegiklmnoprstu", k=3))
        return inside(text, start + start[1::-1], dice)

    corpus, _ = planted(on_one(with_a_palindrome))
    assert detect(corpus).verdict == "clean"
    monkeypatch.setattr(search, "FINDERS", [*search.FINDERS, Palindromes])
    scan = detect(corpus)
    assert [(found.marker, found.classes) for found in scan.at("leak")] == [("a palindrome", ("outage",))]
    assert detect(scan.mend.apply(corpus)).verdict == "clean"


def test_settings_hold_for_one_scan():
    corpus, _ = planted(routed, right=0.9)
    assert (
        detect(
            corpus, settings=ScanSettings(leak_apart=0.95, leak_reliability=0.95, leak_where_it_stands=((0.1, 1),))
        ).verdict
        == "suspect"
    )
    assert detect(corpus, settings=ScanSettings(false_alarm_rate=1e-200)).verdict != "leak"
    assert detect(corpus, settings=ScanSettings(folds=4)).verdict == detect(corpus).verdict == "leak"
