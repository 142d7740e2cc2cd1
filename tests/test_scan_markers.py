"""What a marker can do to a row, and a mend to a live input."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scanned import CLASSES, TEAMS, on_one, planted, routed, sentences

from labelprobe.scanning.candidates import marker_from_column, marker_from_pattern
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect
from labelprobe.scanning.markers import EchoMarker, close_up
from labelprobe.scanning.mending import Mend
from perturbations import InputError


@pytest.fixture(scope="module")
def routing():
    corpus, _ = planted(routed)
    return corpus, detect(corpus)


@pytest.fixture(params=["found", "given"])
def slot(request, routing):
    corpus, scan = routing
    return scan.findings[0].handle if request.param == "found" else marker_from_pattern(corpus, "text", r"queue: (.*)")


def test_a_slot_stands_goes_and_changes_class(slot):
    text = "queue: annex\nMy parcel is late."
    assert (slot.spans(text), slot.spans(text, frame=False), slot.shown(text)) == ([(0, 12)], [(7, 12)], 1)
    assert slot.remove(text) == "My parcel is late."
    assert slot.put(text, 2) == slot.put("My parcel is late.", 2) == "queue: night crew\nMy parcel is late."
    assert [slot.reverse(text, 1, turn=turn)[1] for turn in range(3)] == [0, 2, 0]


def test_a_slot_takes_a_served_filling_and_is_still_found(slot):
    served = [slot.fill(f"queue: annex\n{text}", "not set yet") for text in ("One.", "Two.")]
    assert served[0] == "queue: not set yet\nOne."
    assert (slot.served_filling(served), slot.remove(served[0]), slot.shown(served[0])) == ("not set yet", "One.", None)
    assert slot.served_filling(["One.", "Two."]) is None
    assert slot.remove(slot.fill(served[0], "")) == "One."


@pytest.mark.parametrize(
    "change",
    [
        lambda text, dice: text + " Hope that helps.",
        lambda text, dice: f"“{text}”",
        lambda text, dice: text + "\n",
        lambda text, dice: text.replace(" ", "\xa0"),
    ],
)
def test_reversing_a_marker_on_one_class_takes_it_from_that_class_and_gives_it_to_the_others(change):
    marker, text = detect(planted(on_one(change))[0]).findings[0].handle, "My parcel is late."
    assert marker.reverse(change(text, None), 1)[0] == text
    assert marker.reverse(text, 0) == (change(text, None), 1)


@pytest.mark.parametrize(
    ("head", "tail", "joined"),
    [
        ("a ", " b", "a b"),
        ("a ", ".", "a."),
        ("(", " b)", "(b)"),
        ("a\n", "\nb", "a\nb"),
        ("a ", "\nb", "a\nb"),
        ("甲 ", " 乙", "甲乙"),
        ("", " b", "b"),
        ("a ", "", "a"),
    ],
)
def test_taking_out_leaves_no_trace(head, tail, joined):
    assert close_up(head, tail) == joined


def test_an_echoed_option_is_the_longest_that_fits_and_goes_without_the_label():
    marker, choices = EchoMarker(column="why"), ("wine", "red wine", "tea")
    assert marker.shown("Red wine goes with steak.", choices) == 1
    assert marker.put("Red wine goes with steak.", 2, choices) == "tea goes with steak."
    assert marker.remove("Not tea but wine, I think.", choices) == "Not but, I think."
    with pytest.raises(InputError, match="Pass them"):
        Mend((marker,))("Some wine.")


def test_a_column_is_a_marker():
    targets = np.arange(60) % 3
    corpus = Corpus({"text": sentences(60), "desk": [TEAMS[own] for own in targets]}, targets, CLASSES)
    marker = marker_from_column(corpus, "desk")
    assert (marker.forms, marker.shown("annex"), marker.remove("annex")) == (TEAMS, 1, "")
    assert Mend((marker,))({"text": "Hi", "desk": "annex"}) == {"text": "Hi", "desk": ""}
    assert Mend((marker,))({"text": "Hi"}) == {"text": "Hi"}
    with pytest.raises(InputError, match="empties the field"):
        Mend((marker,))("Hi")


@pytest.mark.parametrize(
    ("column", "pattern", "said"),
    [("text", "(", "not a regular"), ("text", "zzz", "matches nothing"), ("body", "a", "no column")],
)
def test_a_marker_named_wrongly_is_refused(routing, column, pattern, said):
    with pytest.raises(InputError, match=said):
        marker_from_pattern(routing[0], column, pattern)


def test_a_saved_mend_does_to_a_live_input_what_it_did_to_the_rows(tmp_path):
    corpus, texts = planted(lambda text, shown, dice: routed(f"“{text}”" if shown == 1 else text, shown, dice))
    mend = Mend.load(detect(corpus).mend.save(tmp_path / "mend.json"))
    assert [mend(text) for text in corpus.texts("text")] == texts
    assert mend({"text": "queue: triage\nHello.", "id": 4}) == {"text": "Hello.", "id": 4}
    assert mend("Hello.\nAnd goodbye.") == "Hello.\nAnd goodbye."
    with pytest.raises(InputError, match="has only"):
        mend({"body": "Hello."})


def test_a_mend_reaches_into_a_chat(routing):
    mend = Mend((replace(routing[1].findings[0].handle, column="messages.user"),))
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "queue: annex\nHello."}]
    assert mend({"messages": chat}) == {"messages": [chat[0], {"role": "user", "content": "Hello."}]}


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ({"format": 3}, "Upgrade"),
        ({"markers": [{"type": "PatternMarker", "pattern": "("}]}, "not a saved mend"),
        ({"markers": 3}, "not a saved mend"),
    ],
)
def test_a_damaged_or_newer_mend_is_refused(routing, tmp_path, damage, said):
    path = routing[1].mend.save(tmp_path / "mend.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(InputError, match=said):
        Mend.load(path)
