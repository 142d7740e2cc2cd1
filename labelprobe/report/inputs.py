"""One real input of a layout, as trained and as used, with its label marked: for the page and the terminal."""

from itertools import compress

import pandas as pd

from labelprobe.pages.text import Stretch, joined, visible
from labelprobe.report.panels import Variant
from perturbations.errors import and_list
from perturbations.templates import field_names

STAGES = {"training": "as trained", "evaluation": "as used"}
MARKED_STAGES = {"training": "with the marker", "evaluation": "without it"}
FROZEN_STAGES = {"training": "with any label", "evaluation": "as used"}
LONGEST, SLOT, OWN_REPLY, THEN_TARGET = 160, "[answer]", "[its own reply]", "⇒"


def marked_inputs(variant: Variant) -> list[tuple[str, list[Stretch]]]:
    """The label is marked, and so is a field that only training has."""
    tokens = variant.example
    stages = MARKED_STAGES if variant.conditions else FROZEN_STAGES if variant.is_frozen else STAGES
    lines = {stage: _stretches(tokens[tokens.stage == stage], variant) for stage in stages}
    if variant.spec.layout.reply:
        lines["evaluation"] += [Stretch(" "), Stretch(OWN_REPLY, spelt=True, faded=True)]
    if variant.is_frozen and variant.spec.is_baseline:
        del lines["training"]
    return [(stages[stage].capitalize(), stretches) for stage, stretches in lines.items()]


def input_key(variant: Variant) -> str:
    """What is marked, if anything."""
    if variant.conditions:
        return "Marked: the marker."
    marks = ["the gold reasoning"] if variant.reasons_first else []
    if variant.spec.layout.shows_label and not marks:
        marks.append(f"the label{_meaning(variant)}")
    sentences = [f"Marked: {and_list(marks)}."] if (marks := [*marks, *variant.train_only]) else []
    if variant.spec.label_in:
        sentences.append(f"The encoder reads what is before {THEN_TARGET}, and the decoder what is after it.")
    return " ".join(sentences)


def _meaning(variant: Variant) -> str:
    """What the marked label stands for, in brackets. Nothing if it is just the class's name."""
    record, tokens = variant.runs[0].record, variant.example.query("stage == 'training'")
    layout, classes = record.spec.layout, record.data.classes
    if record.data.multi_label:
        return " (a yes or a no for each class, in order)"
    shown = "".join(compress(_written(tokens), tokens.role == "label")).strip()
    meant, fields = dict(zip(record.codes, classes, strict=False)), set(field_names(layout.train))
    if not fields & {"synonym", "paraphrase"}:
        return f" ({shown} stands for {meant[shown]})" if meant.get(shown, shown) != shown else ""
    if layout.reliability < 1 or "random" in fields:
        return f" (“{shown}” stands for a class, which need not be this text's)"
    if len(record.prompt.targets[0]) > 1:  # A whole answer is stored token by token.
        return f" (“{shown}” stands for this text's class)"
    # The label shows the text's class, which is also what the read position is trained to give.
    target = tokens.target[tokens.read].iloc[0]
    return f" (“{shown}” stands for {target if record.prompt.pools else meant[target]})"


def _stretches(tokens: pd.DataFrame, variant: Variant) -> list[Stretch]:
    whole = variant.spec.head == "answer"  # Its one answer is stored token by token.
    pooled, stretches, stack = tokens.read.all(), list[Stretch](), "source"
    for token, written in zip(tokens.to_dict("records"), _written(tokens), strict=True):
        read = token["read"] and not pooled
        if token.get("stack", stack) != stack:
            stack = token["stack"]
            stretches += [Stretch(" "), Stretch(THEN_TARGET, spelt=True)]
        if token["role"] == "special" and not read and (written.strip() or not stretches):
            continue
        if token["role"] == "slot" and stretches and stretches[-1].text == SLOT and whole:
            continue
        telling = token["role"] == "reply" and token["visible"] if variant.reasons_first else token["role"] == "label"
        telling &= token["visible"] or not variant.conditions  # The answer is a label too, and no marker.
        marked = telling or token.get("field") in variant.train_only
        words = (
            SLOT if token["role"] == "slot" else "".join("↵" if c == "\n" else visible(c) for c in written.lstrip(" "))
        )
        look = Stretch(words, marked, token["role"] in ("slot", "special"), not token["visible"], read)
        if written.startswith(" ") or token["role"] == "slot" or (stretches and stretches[-1].text == THEN_TARGET):
            inside = bool(stretches) and stretches[-1]._replace(text=words) == look
            stretches.append(look._replace(text=" ") if inside else Stretch(" "))
        stretches.append(look)
    return [_cut(stretch) for stretch in joined(stretches[1:] if stretches[0].text == " " else stretches)]


def _written(tokens: pd.DataFrame) -> list[str]:
    """Where only the tokens are stored and they carry no spaces, as WordPiece's do not, each word gets one."""
    if "written" in tokens:
        return tokens.written.tolist()
    if tokens.token.str.startswith(" ").any():
        return tokens.token.tolist()
    return [token[2:] if token.startswith("##") else f" {token}" for token in tokens.token]


def _cut(stretch: Stretch) -> Stretch:
    text, half = stretch.text, LONGEST // 2
    return stretch if len(text) <= LONGEST + 10 else stretch._replace(text=f"{text[:half]} … {text[-half:]}")
