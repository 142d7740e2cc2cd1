"""Findings about copies: across splits, and with different labels."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import entr

from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import FAMILIES, RISK, excess_evidence
from labelprobe.scanning.result import Exhibit, Level, ScanFinding
from labelprobe.scanning.tokens import Ints
from labelprobe.scanning.trials import label_of


def duplicates(corpus: Corpus, columns: list[str], groups: Ints, answers: Ints, train: str) -> Iterator[ScanFinding]:
    """`answers` numbers each row's whole label, and is negative where there is none."""
    labelled = answers >= 0
    shares = np.bincount(answers[labelled]) / labelled.sum()
    entropy, chance = float(entr(shares).sum() / np.log(2)), 1 / max(2, int((shares > 0).sum()))

    def finding(
        level: Level, marker: str, rows: Ints, twins: Ints, accuracy: float, bits: float, *words: str
    ) -> ScanFinding:
        shown = [int(twins[0]), int(rows[0])]
        texts = [" | ".join(corpus.columns[column][row].as_py() for column in columns) for row in shown]
        examples = tuple(
            Exhibit(row, corpus.place(row), label_of(corpus, row), text, ())
            for row, text in zip(shown, texts, strict=True)
        )
        figures = bits, entropy, accuracy, chance, len(rows)
        return ScanFinding(
            "duplicate", level, ", ".join(columns), marker, *figures, words[0], words[1], examples=examples
        )

    earlier = np.full(groups.max() + 1, -1)
    names = [train, *(name for name in corpus.splits if name != train)]
    copied, twins, held, counts = [], [], [], []
    for name in names:
        rows = corpus.splits[name][labelled[corpus.splits[name]]]
        if name != train:
            found = rows[earlier[groups[rows]] >= 0]
            copied.append(found)
            twins.append(earlier[groups[found]])
            held.append(rows)
            counts += [f"{len(found):,} of the {len(rows):,} {name} rows"] * bool(len(found))
        new = rows[earlier[groups[rows]] < 0][::-1]
        earlier[groups[new]] = new
    if counts:
        rows, twin, every = map(np.concatenate, (copied, twins, held))
        same, once = answers[rows] == answers[twin], np.unique(groups[rows], return_index=True)[1]
        evidence = excess_evidence(same[once].sum(), shares[answers[twin[once]]].sum(), len(once))
        level: Level = "suspect" if evidence >= np.log(FAMILIES / RISK) else "note"
        # Looking a row up gives its copy's label, and a guess for the others.
        credit = pd.Series(chance, index=every)
        credit[rows] = same.astype(float)
        trust, prior = (same.sum() + 0.5) / (len(same) + 1), shares[answers[rows]]
        bits = max(0.0, np.log2(trust * same / prior + 1 - trust).sum() / len(every))
        yield finding(
            level, "copies across splits", rows, twin, float(credit.groupby(answers[every]).mean().mean()), bits,
            f"Copies or near copies of rows in another split make up {' and '.join(counts)}. The label is the same in"
            f" {same.sum():,} of them, which a model can get right from memory.",
            "Keep each text in one split only.",
        )  # fmt: skip
    rows = np.flatnonzero(labelled)
    earlier[groups[rows[::-1]]] = rows[::-1]
    if len(rows := rows[answers[rows] != answers[earlier[groups[rows]]]]):
        count = "1 row is a copy or near copy" if len(rows) == 1 else f"{len(rows):,} rows are copies or near copies"
        yield finding(
            "note", "copies with different labels", rows, earlier[groups[rows]], chance, 0.0,
            f"{count} of an earlier row, with a different label.",
            "Read them. Where the difference in wording does not explain the label, correct it or drop the row.",
        )  # fmt: skip
