"""Tool calls and the parts of a turn: read, scanned, and reached by an edit."""

import json

import pandas as pd
import pytest
import tiny

import labelprobe as lp
from labelprobe.data.nesting import flat, with_cells
from labelprobe.encoding.compiling import in_turns

ROWS = tiny.EVERYDAY[::2]


def called(name, arguments):
    return {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}


CALLS = {
    "string": lambda name, given: {"content": None, "tool_calls": [called(name, json.dumps(given))]},
    "compact": lambda name, given: {"content": "", "tool_calls": [called(name, json.dumps(given, separators=",:"))]},
    "object": lambda name, given: {"tool_calls": [called(name, given)]},
    "flat": lambda name, given: {"tool_calls": [{"name": name, "args": given}]},
    "single": lambda name, given: {"content": None, "function_call": {"name": name, "arguments": json.dumps(given)}},
    "part": lambda name, given: {"content": [{"type": "tool_use", "id": "c1", "name": name, "input": given}]},
}


def chat(text, call, label=None, result="done"):
    turns = [{"role": "user", "content": text}, {"role": "assistant", **call}]
    rest = [{"role": "tool", "content": result}, {"role": "assistant", "content": label}]
    return {"messages": turns + rest * bool(label)}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("form", CALLS)
def test_a_call_is_its_name_and_a_line_for_each_argument_and_each_can_be_edited(form):
    def row(name="route", **changes):
        given = {"note": "one\ntwo", "to": {"desks": ["a", "b"], "urgent": True}, "id": 2**60 + 1} | changes
        return chat("Help", CALLS[form](name, {key: value for key, value in given.items() if value}), "money")

    text = flat(row())["messages"]
    assert text == f"Help\nroute\nnote: one\ntwo\nto.desks: a\nto.desks: b\nto.urgent: true\nid: {2**60 + 1}\ndone"
    for gone, left in {
        "\ntwo": row(note="one"),
        "\nnote: one\ntwo": row(note=None),
        "\nto.desks: a": row(to={"desks": ["b"], "urgent": True}),
        f"\nid: {2**60 + 1}": row(id=None),
        "\nroute": row(""),
    }.items():
        for column in ("messages", "messages.assistant"):
            new = f"\n{flat(row())[column]}".replace(gone, "")[1:]
            assert with_cells(row(), {column: new}) == left


@pytest.mark.parametrize("form", CALLS)
def test_a_label_in_an_argument_is_a_leak_that_a_mend_takes_out(tmp_path, form):
    def rows(leaks):
        for at, (text, label) in enumerate(zip(ROWS.text, ROWS.label, strict=True)):
            yield chat(
                text, CALLS[form]("route", {"ticket": at * 37 % 101, **({"desk": label} if leaks else {})}), label
            )

    assert lp.scan(lines(tmp_path / "a.jsonl", rows(True)), mend=tmp_path / "b.jsonl").verdict == "leak"
    assert (tmp_path / "b.jsonl").read_text() == lines(tmp_path / "c.jsonl", rows(False)).read_text()


def test_a_label_in_a_function_s_name_or_a_nested_result_is_a_leak():
    def result(label):
        return [{"type": "tool_result", "tool_use_id": "c1", "content": parts("Found.", f"Filed under {label}.")}]

    pairs = list(zip(ROWS.text, ROWS.label, strict=True))
    named = [chat(text, CALLS["string"](f"send_to_{label}", {}), label) for text, label in pairs]
    nested = [chat(text, CALLS["part"]("look", {}), label, result(label)) for text, label in pairs]
    assert [lp.scan(rows).verdict for rows in (named, nested)] == ["leak", "leak"]


@pytest.mark.parametrize("form", CALLS)
def test_a_call_can_be_the_answer(tmp_path, form):
    said = parts if form == "part" else str  # Parquet has one type for all content.
    rows = [chat(said(row.text), CALLS[form]("route", {"desk": row.label})) for row in ROWS.itertuples()]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    for source in (rows, tmp_path / "a.parquet"):
        task = lp.load_held_out(source)
        assert task.splits["test"].texts == ROWS.text.tolist()
        assert [task.classes[at] for at in task.splits["test"].targets[:, 0]] == list("route desk: " + ROWS.label)
    assert lp.load_task(rows, answer_pattern=r"desk: (\w+)").classes == tuple(sorted(set(ROWS.label)))


def test_a_closing_call_of_sharegpt_is_the_answer():
    said = [[("human", row.text), ("function_call", json.dumps({"name": row.label}))] for row in ROWS.itertuples()]
    rows = [{"conversations": [{"from": who, "value": text} for who, text in turns]} for turns in said]
    assert lp.load_task(rows).classes[0] == '{"name": "cooking"}'


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_marker_in_any_text_part_is_found_and_the_other_parts_are_kept(tmp_path, place):
    def rows(marker):
        for row in ROWS.itertuples():
            texts = [row.text.rstrip(".?!"), "Please help"]
            texts.insert(place, marker.format(row.label))
            yield {
                "messages": [{"role": "user", "content": parts(*texts)}, {"role": "assistant", "content": row.label}]
            }

    assert lp.scan(lines(tmp_path / "a.jsonl", rows("Routed to: {}")), mend=tmp_path / "b.jsonl").verdict == "leak"
    assert (tmp_path / "b.jsonl").read_text() == lines(tmp_path / "c.jsonl", rows("")).read_text()


def test_a_tool_s_result_stays_in_the_input_of_a_chat_template():
    task = in_turns(lp.load_task([chat(row.text, CALLS["flat"]("look", {}), row.label) for row in ROWS.itertuples()]))
    example = task.splits["train"].examples[0]
    assert "\n".join(example.fields[name] for name in task.text_columns).endswith("\nlook\ndone")
