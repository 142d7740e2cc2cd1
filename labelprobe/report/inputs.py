"""Real inputs as the page shows them: as trained and as used, and token by token with attention."""

import json
from itertools import compress
from typing import Any, NamedTuple

import pandas as pd

from labelprobe.plots.tokens import MOST_TOKENS, token_text, token_tip
from labelprobe.report.downloads import packed_address
from labelprobe.report.marking import Stretch, joined, visible
from labelprobe.report.panels import Panel, Variant
from labelprobe.store.run import Run
from perturbations.errors import and_list
from perturbations.templates import field_names

STAGES = {"training": "As trained", "evaluation": "As used"}
MARKED_STAGES = {"training": "With it", "evaluation": "Without it"}
LONGEST, SLOT = 160, "[answer]"

PAGE_VALUES = 4_000_000  # Attention weights in one page, beyond those of each layout's first text.
TEXTS_BY_ROLE, LONGEST_NAME, LONGEST_TEXT = 3, 60, 200
EXAMPLE = "example"
STAGE_TITLES = {"training": "as trained", "evaluation": "as used"}
MARKED_STAGE_TITLES = {"training": "with the marker", "evaluation": "without it"}
TokenInputs = dict[str, dict[str, dict[str, Any]]]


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


class TokenView(NamedTuple):
    """`first` has each layout's tokens as the page opens, and `source` all that the script can draw."""

    first: dict[str, list[dict[str, Any]]]
    texts: dict[str, str]
    stages: dict[str, str]
    layers: list[int]
    heads: list[int]
    by_head: bool
    source: str


def token_view(panel: Panel, layouts_in_page: int) -> TokenView:
    """Each layout is shown at its first seed."""
    stored = {variant.name: _inputs(variant.runs[0], PAGE_VALUES // layouts_in_page) for variant in panel.variants}
    keys = list(dict.fromkeys(key for inputs in stored.values() for key in inputs))
    common = next((k for k in keys if k.startswith("tokens") and all(k in own for own in stored.values())), EXAMPLE)
    if common == EXAMPLE:
        stored = {variant.name: _example(variant.runs[0]) | stored[variant.name] for variant in panel.variants}
    owners = {key: variant.runs[0] for variant in reversed(panel.variants) for key in stored[variant.name]}
    names = {key: _name(key, owners[key]) for key in dict.fromkeys([common, *keys])}
    first = {name: inputs[common]["training"] for name, inputs in stored.items()}
    heads = {tuple(head) for own in stored.values() for stages in own.values() for head in stages["training"]["heads"]}
    return TokenView(
        {name: _drawn(shown) for name, shown in first.items()},
        names,
        MARKED_STAGE_TITLES if panel.only_markers else STAGE_TITLES,
        sorted({layer for layer, _ in heads}),
        sorted({head for _, head in heads}),
        any(shown["heads"] for shown in first.values()),
        packed_address(json.dumps(stored, separators=(",", ":")).encode()),
    )


def _inputs(run: Run, room: int) -> TokenInputs:
    """By text, then by stage. A run that stored no tokens by head has each role's share by head."""
    if not (run.folder / "tokens.parquet").exists():
        return _by_role(run)
    inputs: TokenInputs = {}
    for (split, row), text in run.table("tokens").groupby(["split", "row"], sort=False):
        if not inputs or (room := room - len(text)) >= 0:
            inputs[f"tokens {row} {split}"] = {
                str(stage): _input(own) for stage, own in text.groupby("stage", sort=False)
            }
    return inputs


def _by_role(run: Run) -> TokenInputs:
    table, texts, inputs = run.table("attention", run.split()), run.task.splits[run.split()].texts, {}
    order = list(dict.fromkeys(run.table("alignment").query("stage == 'training'").role))
    for row in table.row.unique()[:TEXTS_BY_ROLE]:
        own = table[(table.row == row) & table.role.isin(order)]
        own = own.groupby(["layer", "head", "role"], as_index=False).attention.sum()
        words = own.role.map(lambda role: f"({role})").mask(own.role == "text", texts[row][:LONGEST_TEXT])
        inputs[f"roles {row} {run.split()}"] = {
            "training": _input(own.assign(token=words, position=own.role.map(order.index)))
        }
    return inputs


def _example(run: Run) -> TokenInputs:
    return {EXAMPLE: {str(stage): _input(own) for stage, own in run.table("alignment").groupby("stage", sort=False)}}


def _input(table: pd.DataFrame) -> dict[str, Any]:
    tokens = table.drop_duplicates("position").sort_values("position")
    if len(tokens) > MOST_TOKENS:
        tokens = pd.concat([tokens.head(MOST_TOKENS // 2), tokens.tail(MOST_TOKENS // 2)])
    shown, by_head = [_token(token) for token in tokens.to_dict("records")], "layer" in table
    if len(shown) < table.position.nunique():
        shown[MOST_TOKENS // 2]["text"] = f"… {shown[MOST_TOKENS // 2]['text']}"
    shares = table.pivot(index=["layer", "head"], columns="position", values="attention") if by_head else None
    values = tokens[["attention"]].T if shares is None else shares[tokens.position]
    return {
        "tokens": shown,
        "heads": [] if shares is None else [[int(layer), int(head)] for layer, head in shares.index],
        "attention": (1000 * values.fillna(0)).round().astype(int).to_numpy().tolist(),
    }


def _token(token: dict[str, Any]) -> dict[str, Any]:
    seen = bool(token.get("visible", True))
    look = f"role-{token['role']}" + " read" * bool(token.get("read")) + " faded" * (not seen)
    return {"text": token_text(token), "look": look, "tip": token_tip(token), "seen": seen}


def _drawn(shown: dict[str, Any]) -> list[dict[str, Any]]:
    shares = [sum(values) / len(values) / 10 for values in zip(*shown["attention"], strict=True)]
    most = max(shares) or 1
    return [
        token | {"tip": token["tip"] + f", attention {share:.1f}%" * token["seen"], "bar": round(100 * share / most)}
        for token, share in zip(shown["tokens"], shares, strict=True)
    ]


def _name(key: str, run: Run) -> str:
    if key == EXAMPLE:
        return "the example, by token, over all heads"
    kind, row, split = key.split(" ", 2)
    text = " ".join(run.task.splits[split].texts[int(row)].split())
    return "by role: " * (kind == "roles") + (text if len(text) <= LONGEST_NAME else f"{text[:LONGEST_NAME]}…")
