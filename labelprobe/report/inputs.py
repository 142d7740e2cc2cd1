"""One real input of a layout, as the model was trained on it and as it is used."""

from itertools import compress

import pandas as pd

from labelprobe.analysis.panels import Variant
from labelprobe.report.marking import Stretch, joined, visible
from perturbations.errors import and_list
from perturbations.templates import field_names

STAGES = {"training": "As trained", "evaluation": "As used"}
MARKED_STAGES = {"training": "With it", "evaluation": "Without it"}
LONGEST, SLOT = 160, "[answer]"


def marked_inputs(variant: Variant) -> list[tuple[str, list[Stretch]]]:
    """The label is marked, and so is a field that only training has."""
    tokens = variant.example
    stages = MARKED_STAGES if variant.conditions else STAGES
    return [(name, _stretches(tokens[tokens.stage == stage], variant)) for stage, name in stages.items()]


def input_key(variant: Variant) -> str:
    """What is marked, if anything."""
    if variant.conditions:
        return "Marked: the marker."
    shows_label = variant.runs[0].spec.layout.shows_label
    marks = ([f"the label{_meaning(variant)}"] if shows_label else []) + list(variant.train_only)
    return f"Marked: {and_list(marks)}." if marks else ""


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
    pooled, stretches = tokens.read.all(), list[Stretch]()
    for token, written in zip(tokens.to_dict("records"), _written(tokens), strict=True):
        read = token["read"] and not pooled
        if token["role"] == "special" and not read and written.strip():
            continue
        marked = token["role"] == "label" or token.get("field") in variant.train_only
        words = (
            SLOT if token["role"] == "slot" else "".join("↵" if c == "\n" else visible(c) for c in written.lstrip(" "))
        )
        look = Stretch(words, marked, token["role"] in ("slot", "special"), not token["visible"], read)
        if written.startswith(" ") or token["role"] == "slot":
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
