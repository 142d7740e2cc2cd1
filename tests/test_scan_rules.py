"""Markers and mends that the benchmark does not plant. Each case is decided by one rule of the detector."""

import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from scanned import CLASSES, TEAMS, inside, on_one, planted, routed, sentences

from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.demonstrations import MARKER
from labelprobe.scanning.detector import detect


def mended(corpus):
    return detect(corpus, notes=False).mend.apply(corpus).texts("text")


def written_otherwise(change, chinese):
    """Every row has a comma and two lines, and one class has them changed. Also the rows without the change."""
    dice, usual = random.Random(0), []
    for text in sentences(240, chinese=chinese):
        words = [text[:6], text[6:]] if chinese else text.split()
        words[dice.randrange(len(words) // 2)] += "，" if chinese else ","
        at = dice.randrange(len(words) // 2 + 1, len(words)) if not chinese else 0
        usual.append("".join(words) if chinese else " ".join(words[:at]) + "\n" + " ".join(words[at:]))
    texts = [change(text) if row % 3 == 1 else text for row, text in enumerate(usual)]
    return Corpus({"text": texts}, np.arange(240) % 3, CLASSES), usual


FORMS = {
    "blank lines": (lambda text: text.replace("\n", "\n\n"), False),
    "indented lines": (lambda text: text.replace("\n", "\n  "), False),
    "white space at the end of a line": (lambda text: text.replace("\n", " \n"), False),
    "a space before punctuation": (lambda text: text.replace(",", " ,"), False),
    "spaces between characters": (lambda text: f"{text[:12]} {text[12:]}", True),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_way_of_typing_is_found_and_undone(name):
    corpus, usual = written_otherwise(*FORMS[name])
    assert [found.marker for found in detect(corpus).at("leak")] == [name]
    assert mended(corpus) == usual


def test_an_everyday_mark_that_takes_the_place_of_another_is_made_alike():
    corpus, usual = written_otherwise(lambda text: text.replace("，", ","), True)
    assert mended(corpus) == [text.replace("，", ",") for text in usual]


def test_the_number_of_lines_is_found():
    def broken(text, shown, dice):
        spaces = [match.start() for match in re.finditer(" ", text)]
        breaks = dice.sample(spaces, dice.choice((1, 2) if shown else (3, 4)))
        return "".join("\n" if at in breaks else character for at, character in enumerate(text))

    assert "the number of lines" in [found.marker for found in detect(planted(broken)[0]).at("leak")]


def test_rows_of_a_plain_table_that_are_alike_are_no_copies():
    targets = np.arange(240) % 3
    corpus = Corpus({"desk": ["KLM"[label] for label in targets], "day": ["0", "1"] * 120}, targets, CLASSES)
    assert [found.column for found in detect(corpus).at("leak")] == ["desk"]


def test_a_number_behind_a_key_is_found_in_some_of_the_rows():
    def scored(text, shown, dice):
        return inside(text, f"score: {shown + dice.random():.2f}", dice) if dice.random() < 0.6 else text

    assert "score: …" in detect(planted(scored)[0]).findings[0].marker


def test_a_small_class_keeps_its_stock_phrase():
    texts = [text[:-1].lower() for text in sentences(800)]
    texts[1::40] = [f"{text} credit limit" for text in texts[1::40]]
    corpus = Corpus({"text": texts}, np.arange(800) % 40, tuple(f"class {at}" for at in range(40)))
    scan = detect(corpus, notes=False)
    assert scan.verdict == "clean"


def test_common_words_in_one_class_s_letter_case_are_no_second_marker():
    def titled(text, shown, dice):
        text = f"this is why {text.lower()}" if dice.random() < 0.8 else text.lower()
        return text.title() if shown == 1 else text

    corpus, _ = planted(titled, classes=CLASSES[:2])
    assert [found.marker for found in detect(corpus).at("leak")] == ["the letter case"]


def test_the_prompt_after_a_closing_line_stays():
    question = "\nWhich desk is it for?"
    sign = on_one(lambda text, dice: f"{text}\nSent by hand.")
    corpus, texts = planted(lambda *row: sign(*row) + question)
    assert mended(corpus) == [text + question for text in texts]


def test_json_without_its_first_key_is_still_json():
    corpus, texts = planted(lambda text, shown, dice: json.dumps({"desk": TEAMS[shown], "body": text}))
    assert list(map(json.loads, mended(corpus))) == [{"body": text} for text in texts]


def test_a_marker_that_one_of_three_splits_lacks_is_told_once():
    corpus, texts = planted(routed, rows=450, right=0.9)
    splits = dict(zip(("train", "validation", "test"), np.split(np.arange(450), 3), strict=True))
    (found,) = detect(
        replace(corpus, columns={"text": corpus.texts("text")[:300] + texts[300:]}, splits=splits)
    ).findings
    assert found.shift and found.by_split["test"] == 0


@pytest.mark.parametrize(("start", "between", "cue"), [("Text: ", " Label: ", ""), ("> ", " is about ", " is about")])
def test_a_demonstration_with_its_answer_on_the_same_line(start, between, cue):
    dice, texts, prompts = random.Random(0), [text[:-1] for text in sentences(90)], []
    for row, text in enumerate(texts):
        shown = dice.sample([*dice.sample(range(90), 2), row], 3)
        prompts.append("".join(f"{start}{texts[at]}{between}{CLASSES[at % 3]}\n" for at in shown) + start + text + cue)
    scan = detect(Corpus({"text": prompts}, np.arange(90) % 3, CLASSES), notes=False)
    assert MARKER in [found.marker for found in scan.at("leak")]
