"""The level that a marker gets, from how right it is, how many rows it is in, and how far it is from the content."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from scanned import CLASSES, TEAMS, WORDS, inside, on_one, planted, prose, sentences

from labelprobe.notices import Notice
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect
from labelprobe.scanning.markers import EchoMarker
from labelprobe.scanning.mending import Mend

PLACES = [word.title() for word in WORDS[:150]]


def serious(corpus):
    return [found for found in detect(corpus).findings if found.level != "note"]


def mended(corpus):
    return detect(corpus, notes=False).mend.apply(corpus).texts("text")


def in_prose(plant, rows, classes):
    dice, targets = random.Random(1), np.arange(rows) % classes
    texts = [plant(text, label, dice) for text, label in zip(prose(rows), targets, strict=True)]
    return Corpus({"text": texts}, targets, tuple(f"class {at}" for at in range(classes)))


def on_some(share, change):
    return lambda text, shown, dice: change(text, shown, dice) if dice.random() < share else text


@pytest.mark.parametrize("line", ["Routed to: {}", "Handed over to the {}."])
@pytest.mark.parametrize(
    ("share", "right", "level"), [(0.59, 1, "leak"), (0.125, 1, "leak"), (0.04, 1, "suspect"), (0.125, 0.5, None)]
)
def test_a_routing_line_on_some_rows(line, share, right, level):
    corpus, texts = planted(on_some(share, lambda text, shown, _: f"{text}\n{line.format(TEAMS[shown])}"), 900, right)
    found = serious(corpus)
    assert [each.level for each in found] == ([level] if level else [])
    if level:
        assert (found[0].coverage, found[0].precision) == pytest.approx((share, 1), abs=0.03)
        assert f"in {found[0].rows} of the 900 rows, and right in 100%" in found[0].message and not found[0].classes
        assert mended(corpus) == (texts if level == "leak" else corpus.texts("text"))


def test_ratings_on_a_twentieth_of_the_reviews_are_one_suspect():
    def rated(text, shown, dice):
        return inside(text, f"{dice.randint(1, 4) + 6 * shown}{dice.choice(['/10', '/10', ' out of 10'])}", dice)

    corpus, _ = planted(on_some(0.05, rated), 1500, 0.97, classes=CLASSES[:2])
    (found,) = serious(corpus)
    assert found.level == "suspect" and "/10" in found.marker and "out of 10" in found.marker
    assert [found.handle.shown(text) for text in ("I give it 9/10.", "A 2 out of 10.")] == [1, 0]
    assert not found.handle.spans("On 3/10/99.")


def test_a_class_that_speaks_of_amounts_has_no_rating():
    corpus, _ = planted(lambda text, _, dice: inside(text, f"{dice.randint(1, 9)} days", dice), 600)
    assert not serious(corpus)


@pytest.mark.parametrize(
    ("telling", "others"),
    [
        (["#sarcasm", "#irony", "#not"], [f"#{word}" for word in WORDS[:12]]),
        ([chr(0x1F600 + at) for at in range(10)], [chr(0x1F400 + at) for at in range(12)]),
    ],
)
def test_tags_that_together_cover_a_class_are_one_marker_and_the_others_stay(telling, others):
    dice = random.Random(0)
    usual = [inside(text, dice.choice(others), dice) for text in sentences(360)]
    texts = [inside(text, dice.choice(telling), dice) if row % 3 == 1 else text for row, text in enumerate(usual)]
    corpus = Corpus({"text": texts}, np.arange(360) % 3, CLASSES)
    (found,) = serious(corpus)
    assert (found.level, found.classes, found.rows) == ("leak", ("outage",), 120)
    assert sum(tag in found.marker for tag in telling) >= 3 and mended(corpus) == usual


def many_classes(change, classes=77, each=12):
    dice, targets = random.Random(0), np.arange(classes * each) % classes
    texts = [change(text, label, dice) for text, label in zip(sentences(len(targets)), targets, strict=True)]
    return Corpus({"text": texts}, targets, ("change_pin", *(f"intent {at}" for at in range(1, classes))))


def test_a_tag_on_all_of_one_rare_class_is_a_leak():
    corpus = many_classes(lambda text, label, _: f"{text} [auto-closed]" if label == 0 else text)
    (found,) = serious(corpus)
    assert (found.level, found.marker, found.classes) == ("leak", '"[auto-closed]" at the end', ("change_pin",))


@pytest.mark.parametrize("words", ["PIN", "401k", "routing number", "my credit limit"])
def test_the_words_of_one_class_among_many_are_the_task(words):
    scan = detect(many_classes(lambda text, label, dice: inside(text, words, dice) if label == 0 else text))
    assert (
        scan.verdict == "clean" and '"change_pin": it is in 12 of its 12 rows, and in 0 of' in scan.findings[0].message
    )


def test_one_short_class_among_many_is_the_task():
    assert not serious(many_classes(lambda text, label, _: text[:22].strip() + "." if label == 0 else text))


@pytest.mark.parametrize("word", ["U.S.", "exchange"])
def test_a_word_that_chooses_its_neighbours_is_content(word):
    def plant(text, shown, dice):
        phrase = f"{dice.choice(WORDS[:3])} {word} {dice.choice(WORDS[3:6])}"
        return inside(text, phrase, dice) if dice.random() < (0.1, 0.9)[shown] else text

    assert not [found for found in serious(in_prose(plant, 400, 2)) if word in found.marker]


@pytest.mark.parametrize(("share", "level"), [(0.8, "note"), (1, "leak")])
def test_in_a_bag_of_words_a_word_is_the_task_unless_it_is_never_wrong(share, level):
    corpus, _ = planted(on_one(lambda text, dice: inside(text, "router", dice) if dice.random() < share else text))
    found = detect(corpus).findings[0]
    assert found.level == level and "router" in found.marker


@pytest.mark.parametrize(("most", "level"), [(1.0, "leak"), (0.5, "suspect")])
def test_a_word_that_was_put_in_at_different_rates_is_found_and_left_in_the_text(most, level):
    def plant(text, shown, dice):
        return inside(text, "honestly", dice) if dice.random() < most * shown / 4 else text

    (found,) = serious(in_prose(plant, 1000, 5))
    assert (found.level, found.marker, found.is_mendable) == (level, '"honestly"', False)


def test_a_sentence_with_many_fillings_that_follow_the_class():
    corpus, texts = planted(
        lambda text, shown, dice: f"{text} Sent from our office in {dice.choice(PLACES[shown::3])}.", 900
    )
    (found,) = serious(corpus)
    assert found.level == "leak" and "Sent from our office in …" in found.marker and mended(corpus) == texts


def test_two_markers_that_tell_only_together(tmp_path):
    def plant(text, shown, dice):
        desk = dice.randrange(2)
        return f"queue: {TEAMS[desk]}\n{text}\nshift: {('day', 'night')[desk ^ shown]}"

    corpus, texts = planted(plant, classes=CLASSES[:2])
    scan, first = detect(corpus), corpus.texts("text")[0]
    (found,) = scan.findings
    assert (found.level, found.reliability) == ("leak", 1) and "queue: …" in found.marker and "shift: …" in found.marker
    assert Mend.load(scan.mend.save(tmp_path / "mend.json")).apply(corpus).texts("text") == texts
    assert (found.handle.shown(first), found.handle.shown(found.handle.reverse(first, 0)[0])) == (0, 1)


def test_a_header_is_one_finding_and_its_other_lines_stay():
    def plant(text, shown, dice):
        sender = f"From: {dice.choice(WORDS)}@{dice.choice(WORDS[shown:12:3])}.example\n"
        return f"{sender}Lines: 7\nOrganization: {dice.choice(PLACES[shown:15:3])}\nGroup: {TEAMS[shown]}\n\n{text}"

    corpus, texts = planted(plant, right=0.95)
    (found,) = serious(corpus)
    assert found.marker.startswith("the header") and mended(corpus) == [f"Lines: 7\n\n{text}" for text in texts]


def test_a_part_of_a_time_is_shown_in_a_whole_time():
    corpus, _ = planted(lambda text, shown, dice: f"1{shown}:{dice.randint(10, 59)}:{dice.randint(10, 59)} {text}")
    assert serious(corpus)[0].marker.startswith('the place of "1') and "…:" not in serious(corpus)[0].marker


def test_a_credit_on_few_rows_is_given_to_the_class_that_has_it():
    def credited(text, dice):
        return f"{text} {dice.choice(PLACES)}/Getty Images" if dice.random() < 0.14 else text

    assert [found.classes for found in serious(planted(on_one(credited), 900, classes=CLASSES[:2])[0])] == [("outage",)]


def test_a_link_is_read_by_its_site_and_the_column_that_tells_most_comes_first():
    corpus, _ = planted(on_one(lambda text, dice: text + "\n" * (dice.random() < 0.2)), 600)
    links = [f"https://www.{WORDS[row % 12]}.example/{row}" for row in range(600)]
    first, second = serious(replace(corpus, columns={**corpus.columns, "url": links}, inputs=("text",)))
    assert first.marker == 'the web site or mail domain in the column "url"' and first.bits > second.bits


def test_the_word_that_picks_the_right_option_is_named():
    dice, gold = random.Random(0), np.arange(400) % 2
    options = {
        name: [
            inside(text, "not", dice) if dice.random() < (0.6 if right == at else 0.2) else text
            for text, right in zip(sentences(400, at + 1), gold, strict=True)
        ]
        for at, name in enumerate("AB")
    }
    found = serious(Corpus({"question": sentences(400)} | options, gold, tuple("AB"), options=tuple("AB")))
    assert found and all('"not"' in each.marker for each in found)


@pytest.mark.parametrize("is_shared", [True, False])
def test_rows_that_share_a_document_across_splits(is_shared):
    documents = np.array(sentences(100, 1))[np.arange(400) % 100 if is_shared else np.arange(400) // 4].tolist()
    splits = {"train": np.arange(300), "test": np.arange(300, 400)}
    targets = np.random.default_rng(0).integers(3, size=400)
    found = serious(Corpus({"document": documents, "question": sentences(400)}, targets, CLASSES, splits=splits))
    assert [(each.kind, each.column, each.rows) for each in found] == (
        [("duplicate", "document", 100)] if is_shared else []
    )


def test_a_marker_with_a_form_for_each_of_a_thousand_classes_is_measured_whole():
    (found,) = serious(many_classes(lambda text, label, _: f"{text}\nqueue: intent {label}", 1000, 3))
    assert (found.level, found.reliability) == ("leak", pytest.approx(1, abs=0.01))


def test_names_are_found_in_any_case_and_joints_and_the_longest_first():
    marker = EchoMarker(names=(("PlayMusic",), ("play",), ("play_music_loud",), ("A",), ("术语",)))
    text = "PLAY-music, replay, play music loud; a A 1.A play 的术语"
    assert [whose for _, whose in marker.mentions(text)] == [0, 2, 3, 1, 4]


def test_a_message_is_a_code_and_its_values():
    corpus, _ = planted(lambda text, shown, _: f"queue: {TEAMS[shown]}\n{text}", served={"text": sentences(40)})
    (found,) = serious(corpus)
    assert (found.message.code, found.mend.code) == (
        "marker-gives-away",
        "take-it-out",
    ) and "dangerous" in found.message
    assert Notice.of(json.loads(json.dumps(found.message.to_dict()))) == found.message


def test_the_stock_sentences_of_a_small_class_are_content():
    endings = ["Tell me its name.", "Say who it was.", "Give me the place."]
    corpus = many_classes(lambda text, label, dice: text if label else f"{text} {dice.choice(endings)}", 30, 40)
    assert mended(corpus) == corpus.texts("text") and detect(corpus).verdict != "leak"


def test_a_word_that_was_put_in_is_found_in_short_texts_with_few_set_pairs():
    dice, targets, texts = random.Random(0), np.arange(600) % 4, []
    for label in targets:
        at = 2 * dice.randrange(100)
        parts = [*dice.choices(WORDS[200:], k=4), *dice.choices(WORDS[200:204], k=3), " ".join(WORDS[at : at + 2])]
        parts += ["honestly"] if dice.random() < label / 3 else []
        texts.append(" ".join(dice.sample(parts, len(parts))))
    assert serious(Corpus({"text": texts}, targets, tuple("wxyz")))[0].marker == '"honestly"'
