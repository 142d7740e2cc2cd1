"""The token view: attention from the read position, for a text, a layer and a head that the reader picks."""

import json
from typing import Any, NamedTuple

import pandas as pd

from labelprobe.analysis.panels import Panel
from labelprobe.plots.tokens import MOST_TOKENS, token_text, token_tip
from labelprobe.report.downloads import packed_address
from labelprobe.store.run import Run

PAGE_VALUES = 4_000_000  # Attention weights in one page, beyond those of each layout's first text.
TEXTS_BY_ROLE, LONGEST_NAME, LONGEST_TEXT = 3, 60, 200
EXAMPLE = "example"
STAGES = {"training": "as trained", "evaluation": "as used"}
MARKED_STAGES = {"training": "with the marker", "evaluation": "without it"}
TokenInputs = dict[str, dict[str, dict[str, Any]]]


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
        MARKED_STAGES if panel.only_markers else STAGES,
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
