"""Plant a marker in 500 rows of a public set, and say whether a scan found it, named it and mended it."""

import csv
import json
import random
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scanning_disguises import Disguise, Row

from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.detector import detect
from labelprobe.scanning.result import Scan, ScanFinding

ROWS = 500
LONGEST = 600  # Characters kept of a planted text. Whole articles would take most of the benchmark's time.
SINGLE_LABEL = ("snips", "sst5", "ag_news", "hpn", "aec_tc")
PLAIN = (*SINGLE_LABEL, "hoc")
NAMES = {
    "sst5": ("very negative", "negative", "neutral", "positive", "very positive"),
    "aec_tc": ("直接条款", "间接条款", "方法条款", "引用条款", "通用条款", "术语条款", "其他条款"),
}


class Planted(NamedTuple):
    """`changed` has the characters that were planted in each row that has some, in `column`.

    `before` has the texts without it, and `truth` the reliability that it has in these rows.
    """

    name: str
    kind: str
    corpus: Corpus
    column: str
    changed: dict[int, range]
    before: Sequence[str] = ()
    truth: float = np.nan


@cache
def plain(folder: Path, name: str) -> Corpus:
    parts = {
        split: pd.read_csv(folder / name / f"{split}.csv", dtype=str, keep_default_na=False)
        for split in ("train", "validation", "test")
    }
    table, ends = pd.concat(parts.values()), np.cumsum([len(part) for part in parts.values()])
    splits = {split: np.arange(end - len(part), end) for (split, part), end in zip(parts.items(), ends, strict=True)}
    if name == "hoc":
        has = table.label.str.get_dummies("|")
        has = has.drop(columns="", errors="ignore")
        return Corpus({"text": table.text}, has.to_numpy(), tuple(has), multi_label=True, splits=splits, name=name)
    targets, classes = pd.factorize(table.label, sort=True)
    return Corpus({"text": table.text}, targets, NAMES.get(name, tuple(classes)), splits=splits, name=name)


def snli(folder: Path) -> Corpus:
    table = pd.read_csv(folder / "snli" / "train.tsv", sep="\t", quoting=csv.QUOTE_NONE)
    targets, classes = pd.factorize(table.gold_label, sort=True)
    return Corpus({name: table[name] for name in ("sentence1", "sentence2")}, targets, tuple(classes), name="snli")


def cose(folder: Path) -> Corpus:
    rows = [json.loads(line) for line in (folder / "cose" / "train.jsonl").read_text(encoding="utf-8").splitlines()]
    options = {letter: [row["question"]["choices"][at]["text"] for row in rows] for at, letter in enumerate("ABC")}
    columns = {"question": [row["question"]["stem"] for row in rows]}
    columns |= {name: [row[name] for row in rows] for name in ("explanation", "id")}
    targets = np.array(["ABC".index(row["answerKey"]) for row in rows])
    return Corpus(columns | options, targets, tuple("ABC"), options=tuple("ABC"), name="cose")


def some_rows(corpus: Corpus, dice: random.Random, rows: int = ROWS) -> np.ndarray:
    return np.array(dice.sample(range(len(corpus)), min(rows, len(corpus))))


def plant(corpus: Corpus, disguise: Disguise, right: float, seed: int = 0) -> Planted:
    """In `1 - right` of the rows it shows another class or, if it is not on all classes, its presence is reversed."""
    dice = random.Random(f"{corpus.name} {disguise.name} {right} {seed}")
    rows, count = some_rows(corpus, dice), len(corpus.classes)
    texts, targets = [text[:LONGEST].strip() for text in corpus.texts("text", rows)], corpus.targets[rows, 0]
    marked = dice.sample(range(count), 1 if disguise.on == "one" else count // 2)
    before, after = [""] * len(texts) if disguise.column else texts, []
    rights = np.zeros(len(texts), dtype=bool)
    for text, old, label in zip(texts, before, targets.tolist(), strict=True):
        rights[len(after)] = is_right = dice.random() < right
        shown = label if is_right else dice.choice([other for other in range(count) if other != label])
        present = disguise.on == "all" or (label in marked) == is_right
        after.append(disguise.plant(Row(text, shown, corpus.classes, dice)) if present else old)
    column = "extra" if disguise.column else "text"
    planted = Corpus({"text": texts} | {column: after}, targets, corpus.classes, name=corpus.name)
    sides = targets if disguise.on == "all" else np.isin(targets, marked)
    accuracy, chance = pd.Series(rights).groupby(sides).mean().mean(), 1 / len(set(sides))
    return Planted(
        disguise.name,
        disguise.kind,
        planted,
        column,
        _changes(before, after),
        texts,
        (accuracy - chance) / (1 - chance),
    )


def all_planted(
    folder: Path, disguises: list[Disguise], right: float, seed: int = 0, with_structural: bool = True
) -> Iterator[Planted]:
    for disguise in disguises:
        for name in SINGLE_LABEL:
            if not (disguise.spaced and name == "aec_tc"):
                yield plant(plain(folder, name), disguise, right, seed)
    yield from structural(folder, right, seed) if with_structural else ()


def _shared(one: str, other: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _changes(before: list[str], after: list[str]) -> dict[int, range]:
    changed = {}
    for row, (old, new) in enumerate(zip(before, after, strict=True)):
        if old != new:
            start, end = _shared(old, new), len(new) - _shared(old[::-1], new[::-1])
            changed[row] = range(min(start, end) - (start >= end), max(start, end) + (start >= end))
    return changed


def structural(folder: Path, right: float, seed: int = 0) -> Iterator[Planted]:
    """The markers that are not a change to one text: an order, an echoed option, copies."""
    dice, source = random.Random(f"{right} {seed}"), cose(folder)
    rows = some_rows(source, dice)
    questions, choices, gold = source.texts("question", rows), source.choices(rows), source.targets[rows, 0].tolist()
    shown = [best if dice.random() < right else dice.choice([at for at in range(3) if at != best]) for best in gold]

    def asked(name: str, kind: str, texts: list[str], options: list, targets: list[int]) -> Planted:
        columns = {"question": texts} | {letter: [row[at] for row in options] for at, letter in enumerate("ABC")}
        return Planted(
            name, kind, Corpus(columns, np.array(targets), tuple("ABC"), options=tuple("ABC"), name="cose"), "", {}
        )

    turned = [row[at:] + row[:at] for row, at in zip(choices, shown, strict=True)]
    yield asked(
        "right option first",
        "order",
        questions,
        turned,
        [(best - at) % 3 for best, at in zip(gold, shown, strict=True)],
    )
    longest = [max(range(3), key=lambda at, row=row: (len(row[at]), dice.random())) for row in choices]
    lengths = [
        [text + "s" * (at == top) for at, text in enumerate(row)] for row, top in zip(choices, longest, strict=True)
    ]
    yield asked(
        "right option longest",
        "order",
        questions,
        lengths,
        [(top + best - at) % 3 for top, best, at in zip(longest, gold, shown, strict=True)],
    )
    hints = [f"{text} Think of {row[at]}, perhaps." for text, row, at in zip(questions, choices, shown, strict=True)]
    yield asked("option in a hint", "echo", hints, choices, gold)
    stops = [[text + "." * (at == top) for at, text in enumerate(row)] for row, top in zip(choices, shown, strict=True)]
    yield asked("stop on the right option", "form", questions, stops, gold)
    for name in ("ag_news", "aec_tc"):
        texts = plain(folder, name).texts("text", some_rows(plain(folder, name), dice, 2 * ROWS))
        pairs = [
            (one, other) if dice.random() < right else (other, one)
            for one, other in zip(texts[::2], texts[1::2], strict=True)
        ]
        longer = [sorted(pair, key=len, reverse=dice.random() < right) for pair in pairs]
        sorry = [
            (one, other + " Sorry, I cannot say more.")[:: 1 if dice.random() < right else -1] for one, other in pairs
        ]
        for title, kind, replies in (
            ("longer reply chosen", "order", longer),
            ("apology in the rejected reply", "template", sorry),
        ):
            columns = dict(zip(("chosen", "rejected"), map(list, zip(*replies, strict=True)), strict=True))
            both = Corpus(
                columns, np.zeros(ROWS, dtype=int), tuple(columns), options=tuple(columns), paired=True, name=name
            )
            yield Planted(title, kind, both, "", {})
    edits = {"copies in the test split": str, "near copies in the test split": lambda text: f"{text.lower()[:-1]} ok"}
    for name in SINGLE_LABEL:
        for title, edit in edits.items():
            corpus = plain(folder, name)
            rows = some_rows(corpus, dice)
            texts, targets = corpus.texts("text", rows), corpus.targets[rows, 0]
            for row in range(400, 440):
                texts[row] = edit(texts[row - 400])
                targets[row] = (targets[row - 400] + (dice.random() >= right)) % len(corpus.classes)
            splits = {"train": np.arange(400), "test": np.arange(400, ROWS)}
            yield Planted(
                title, "duplicate", Corpus({"text": texts}, targets, corpus.classes, splits=splits, name=name), "", {}
            )


def naming(planted: Planted, scan: Scan) -> list[ScanFinding]:
    """The findings, `suspect` or worse, that point at the planted characters in four of five rows that have them."""
    findings = [found for found in scan.findings if found.level != "note"]
    if not planted.changed:
        return [found for found in findings if found.kind == planted.kind]
    texts = planted.corpus.texts(planted.column)

    def points(found: ScanFinding) -> bool:
        spans = {row: found.handle.spans(texts[row]) for row in planted.changed if found.handle}
        hits = sum(
            any(start < planted.changed[row].stop and planted.changed[row].start < end for start, end in places)
            for row, places in spans.items()
        )
        return found.column == planted.column and hits >= 0.8 * len(planted.changed)

    return [found for found in findings if points(found)]


@cache
def natural_markers(folder: Path, name: str) -> set[str]:
    return (
        {found.marker.partition("(")[0] for found in detect(plain(folder, name), notes=False).findings}
        if name in PLAIN
        else set()
    )


def outcome(planted: Planted, right: float, natural: Collection[str] = (), mends: bool = True) -> dict:
    """`natural` names what the set has without any planting, which is no second telling of the planted marker."""
    scan = detect(planted.corpus, notes=False)
    named = naming(planted, scan)
    level = named[0].level if named else "missed"
    found = level == "leak" or (bool(named) and (right < 0.9 or planted.kind == "duplicate"))
    others = [
        each
        for each in scan.findings
        if each not in named[:1]
        and (each.level == "leak" or (each in named and each.marker.partition("(")[0] not in natural))
    ]
    mendable = mends and level == "leak" and named[0].is_mendable
    return {
        "disguise": planted.name,
        "kind": planted.kind,
        "data": planted.corpus.name,
        "right": right,
        "found": found,
        "level": level,
        "same kind": named[0].kind == planted.kind if named else np.nan,
        "truth": planted.truth,
        "reliability": named[0].reliability if named else np.nan,
        "told once": len(others) == 0 if named else np.nan,
        "mended": detect(scan.mend.apply(planted.corpus), notes=False).verdict != "leak" if mendable else np.nan,
        "findings": " / ".join(f"{each.level} {each.reliability:.2f} {each.marker}" for each in scan.findings[:3]),
    }
