"""One real input of a layout, as the model was trained on it and as it is used."""

import pandas as pd

from labelprobe.analysis.panels import Variant
from labelprobe.report.marking import Stretch, joined, visible
from perturbations.errors import and_list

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
    record, tokens = variant.runs[0].record, variant.example
    shown = "".join(tokens.token[tokens.role == "label"]).strip()
    meant = {} if record.data.multi_label else dict(zip(record.codes, record.data.classes, strict=False))
    label = "the label" + (f" ({shown} stands for {meant[shown]})" if meant.get(shown, shown) != shown else "")
    marks = [label] * record.spec.layout.shows_label + list(variant.train_only)
    return f"Marked: {and_list(marks)}." if marks else ""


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
