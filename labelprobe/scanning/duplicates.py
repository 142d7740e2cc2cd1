"""Duplicates: rows, or one text of a row, that are in two splits, and copies that have different labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import entr

from labelprobe.data.copies import copy_groups
from labelprobe.notices import Notice
from labelprobe.scanning.characters import quoted
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import Floats, excess_evidence
from labelprobe.scanning.result import Exhibit, ScanFinding, label_of
from labelprobe.scanning.settings import ScanSettings
from labelprobe.scanning.tokens import Ints


@dataclass(frozen=True)
class Duplicates:
    """`splits` has the labelled rows of each, the one that is trained on first. `content` are the columns that make a
    copy. `groups` has a number for each row, the same for copies, and `answers` its whole label, negative if none.
    """

    corpus: Corpus
    splits: Mapping[str, Ints]
    content: Sequence[str]
    groups: Ints
    answers: Ints
    settings: ScanSettings

    def findings(self, prose: Sequence[str]) -> Iterator[ScanFinding]:
        """`prose` has the columns of running text."""
        yield from filter(None, (self._across_splits(), self._with_other_labels()))
        if len(self.splits) > 1:
            yield from self._texts_across_splits([name for name in prose if [name] != self.content])

    @cached_property
    def _shares(self) -> Floats:
        """`[answer]`: its share of the labelled rows."""
        return np.bincount(self.answers[self.answers >= 0]) / (self.answers >= 0).sum()

    def _note(self, marker: str, rows: Ints, twins: Ints, message: Notice, mend: Notice) -> ScanFinding:
        """One that tells nothing of the label."""
        corpus, chance, examples = self.corpus, 1 / max(2, int((self._shares > 0).sum())), []
        for row in (int(twins[0]), int(rows[0])):
            text = " | ".join(corpus.columns[name][row].as_py() for name in self.content)
            examples.append(Exhibit(row, corpus.place(row), label_of(corpus, row), text, ()))
        return ScanFinding(
            kind="duplicate",
            level="note",
            column=", ".join(self.content),
            marker=marker,
            bits=0.0,
            entropy=float(entr(self._shares).sum() / np.log(2)),
            balanced_accuracy=chance,
            chance=chance,
            rows=len(rows),
            message=message,
            mend=mend,
            examples=tuple(examples),
            code=message.code,
        )

    def _counts(self, rows: Ints) -> str:
        counts = ((np.isin(of_split, rows).sum(), len(of_split), name) for name, of_split in self.splits.items())
        return " and ".join(f"{count:,} of the {total:,} {name} rows" for count, total, name in counts if count)

    def _looked_up(self, found: ScanFinding, rows: Ints, twins: Ints) -> ScanFinding:
        """With what a model gains by looking these rows up: their twins' labels, and a guess for the other rows."""
        answers, held = self.answers, np.concatenate(list(self.splits.values())[1:])
        same, once = answers[rows] == answers[twins], np.unique(twins, return_index=True)[1]
        evidence = excess_evidence(same[once].sum(), self._shares[answers[twins[once]]].sum(), len(once))
        credit = pd.Series(found.chance, index=held)
        credit[rows] = same.astype(float)
        trust = (same.sum() + 0.5) / (len(same) + 1)
        return replace(
            found,
            level="suspect" if evidence >= self.settings.single_threshold else "note",
            balanced_accuracy=float(credit.groupby(answers[held]).mean().mean()),
            bits=max(0.0, np.log2(trust * same / self._shares[answers[rows]] + 1 - trust).sum() / len(held)),
        )

    def _across_splits(self) -> ScanFinding | None:
        groups, copies = self.groups, []
        earlier = np.full(groups.max() + 1, -1)
        for rows in self.splits.values():
            is_copy = earlier[groups[rows]] >= 0
            copies.append(rows[is_copy])
            new = rows[~is_copy][::-1]
            earlier[groups[new]] = new
        if not len(rows := np.concatenate(copies)):
            return None
        twins = earlier[groups[rows]]
        same = int((self.answers[rows] == self.answers[twins]).sum())
        message = Notice("copies-across-splits", counts=self._counts(rows), same=same)
        return self._looked_up(
            self._note("copies across splits", rows, twins, message, Notice("keep-in-one-split")), rows, twins
        )

    def _texts_across_splits(self, columns: Sequence[str]) -> Iterator[ScanFinding]:
        """A question or a document that a held-out row shares with a training row, in any of these columns."""
        if not columns:
            return
        (split, train), *others = self.splits.items()
        held = np.concatenate([rows for _, rows in others])
        held = held[~np.isin(self.groups[held], self.groups[train])]
        cells = pa.concat_arrays([self.corpus.columns[name] for name in columns])
        texts = copy_groups(cells, near=False).reshape(len(columns), -1)
        first = np.full(texts.max() + 1, -1)
        first[texts[:, train].T.ravel()[::-1]] = np.repeat(train, len(columns))[::-1]
        # A text that a good part of the rows have is an instruction, or a stock answer.
        is_stock = np.bincount(texts[:, train].ravel(), minlength=len(first)) > self.settings.few * len(train)
        first[is_stock] = first[texts.ravel()[pc.binary_length(cells).to_numpy() == 0]] = -1
        for name, of_column in zip(columns, texts, strict=True):
            rows = held[first[of_column[held]] >= 0]
            if len(rows) < max(self.settings.fewest_rows, self.settings.suspect_coverage * len(held)):
                continue
            twins, column = first[of_column[rows]], quoted(name)
            same, expected = (self.answers[rows] == self.answers[twins]).sum(), self._shares[self.answers[twins]].sum()
            figures = {"counts": self._counts(rows), "same": int(same), "expected": float(expected)}
            message = Notice("text-across-splits", column=column, split=split, **figures)
            shown, mend = replace(self, content=[name]), Notice("split-by-column", column=column)
            found = self._looked_up(
                shown._note(f"the same {column} across splits", rows, twins, message, mend), rows, twins
            )
            is_input = name in self.corpus.inputs
            is_common = is_input and len(rows) >= self.settings.few * len(held)
            yield replace(found, level="suspect" if is_common else found.level, is_input=is_input)

    def _with_other_labels(self) -> ScanFinding | None:
        rows, first = np.flatnonzero(self.answers >= 0), np.full(self.groups.max() + 1, -1)
        first[self.groups[rows[::-1]]] = rows[::-1]
        if not len(rows := rows[self.answers[rows] != self.answers[first[self.groups[rows]]]]):
            return None
        count = "1 row is a copy or near copy" if len(rows) == 1 else f"{len(rows):,} rows are copies or near copies"
        message, mend = Notice("copies-with-other-labels", count=count), Notice("read-the-copies")
        return self._note("copies with different labels", rows, first[self.groups[rows]], message, mend)
