"""Multiple choice and pairs: can the right option be picked by its place, its length, its words, or an echo of it?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from labelprobe.scanning.characters import quoted
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import Floats, deal, excess_evidence
from labelprobe.scanning.fields import ALONE, word_scores
from labelprobe.scanning.kinds import EchoMarker
from labelprobe.scanning.levels import LEAK, SUSPECT
from labelprobe.scanning.result import Exhibit, Kind, ScanFinding
from labelprobe.scanning.sentences import against_chance, split_shift, unused, weaker_elsewhere
from labelprobe.scanning.tokens import Ints, Tokens
from labelprobe.scanning.trials import Trial, label_of


class OptionRows:
    """Each check scores the options, `[row, option]`, and picks the best. `rows` are judged, in the split `part`."""

    def __init__(self, corpus: Corpus, rows: Ints, part: str, risk: float) -> None:
        self.corpus, self.rows, self.part, self.bar = corpus, rows, part, float(np.log(4 / risk))
        self.gold = corpus.targets[:, 0]
        self.lengths = np.stack([pc.utf8_length(corpus.columns[name]).to_numpy() for name in corpus.options], axis=1)
        self.offered = self.lengths > 0
        self.offered[np.arange(len(corpus)), self.gold.clip(0)] = True
        self.noun, self.right = ("reply", "chosen") if corpus.paired else ("option", "right")
        self.columns = ", ".join(corpus.options)

    def order(self) -> Iterator[ScanFinding | None]:
        for name, sign in (("longest", 1), ("shortest", -1)):
            name = name.replace("est", "er") if len(self.corpus.options) == 2 else name
            mend = f"Add rows whose {self.right} {self.noun} is not the {name}, or even out the lengths."
            yield self._finding("order", f"the {name} {self.noun}", sign * self.lengths, mend)
        if not self.corpus.paired:
            folds = deal(np.zeros(len(self.corpus), dtype=int))
            counts = np.zeros((folds.max() + 1, self.offered.shape[1]))
            np.add.at(counts, (folds[self.rows], self.gold[self.rows]), 1)
            place = int(counts.sum(axis=0).argmax())
            scores = (counts.sum(axis=0) - counts)[folds]
            picked = scores == scores.max(axis=1, keepdims=True)
            yield self._finding("order", f"the option in place {place + 1}", picked, "Shuffle each row's options.")

    def echo(self, column: str) -> ScanFinding | None:
        corpus, rows = self.corpus, np.arange(len(self.corpus))
        marker = EchoMarker(column=column, description=f"the {self.noun} whose text is in {quoted(column)}")
        scores = np.zeros(self.offered.shape, dtype=np.int8)
        for part in np.array_split(rows, len(rows) // 50_000 + 1):
            for row, text, choices in zip(part, corpus.texts(column, part), corpus.choices(part), strict=True):
                if (shown := marker.shown(text, choices)) is not None:
                    scores[row, shown] = 1
        is_input = column in corpus.inputs
        mend = f"Keep {quoted(column)} out of the input, or take every {self.noun}'s text out of it."
        if not (found := self._finding("echo", marker.description, scores, mend)):
            return None
        examples = []
        for example in found.examples:
            (text,), (choices,) = corpus.texts(column, rows[[example.row]]), corpus.choices(rows[[example.row]])
            examples.append(example._replace(text=text, spans=tuple(marker.spans(text, choices))))
        own = scores[self.rows, self.gold[self.rows]].mean()
        another = scores[self.rows].sum(axis=1).mean() - own
        said = f" The {self.right} one is there in {own:.0%} of rows, and another in {another:.0%}."
        return replace(
            found,
            level=found.level if is_input else "suspect",
            column=column,
            message=found.message + said + unused(is_input),
            is_input=is_input,
            examples=tuple(examples),
            handle=marker,
        )

    def alone(self, trial: Trial, tokens: Tokens) -> ScanFinding | None:
        """`trial` has the options as its cells, one column after another."""
        assert trial.rows is not None
        words = word_scores(tokens, trial.labels_of(trial.sample))
        scores = np.zeros(self.offered.shape)
        scores[trial.rows[trial.sample], trial.sample // len(self.corpus)] = words[:, 1] - words[:, 0]
        mend = "Train on these without the question, and score the rows that it misses apart."
        marker = f"the {self.noun} that looks best by its words alone"
        found = self._finding("field", marker, scores, mend, np.unique(trial.rows[trial.sample]))
        # A good reply may well look good by itself.
        return found and replace(found, level="note" if self.corpus.paired else "suspect")

    def _credit(self, scores: np.ndarray, rows: Ints) -> tuple[Floats, Floats]:
        """For each row, the share of the pick that went to the right option, and what a guess would get."""
        scores = np.where(self.offered[rows], scores[rows], -np.inf)
        picked = scores == scores.max(axis=1, keepdims=True)
        return picked[np.arange(len(rows)), self.gold[rows]] / picked.sum(axis=1), 1 / self.offered[rows].sum(axis=1)

    def _finding(
        self, kind: Kind, marker: str, scores: np.ndarray, mend: str, sample: Ints | None = None
    ) -> ScanFinding | None:
        corpus, rows = self.corpus, self.rows if sample is None else sample
        credit, guess = self._credit(scores, rows)
        accuracy, chance = float(credit.mean()), float(guess.mean())
        reliability = (accuracy - chance) / max(1 - chance, 1e-9)
        # A pick that was learnt from the other rows is not independent of them.
        bar = self.bar + np.log(len(corpus.options)) if sample is None else 2 * self.bar
        if (
            reliability < (SUSPECT["apart"] if sample is None else ALONE)
            or excess_evidence(credit.sum(), guess.sum(), len(rows)) < bar
        ):
            return None
        by_split, differing = {self.part: reliability}, []
        for name, own in corpus.splits.items() if sample is None else ():
            if name != self.part and len(own := own[self.gold[own] >= 0]):
                theirs, luck = self._credit(scores, own)
                by_split[name] = float((theirs.mean() - luck.mean()) / max(1 - luck.mean(), 1e-9))
                if abs(by_split[name] - reliability) >= max(
                    0.25, 1.5 * np.sqrt(1 / len(own) + 1 / len(rows)) / (1 - chance)
                ):
                    differing.append(name)
        shift, decided = split_shift(by_split, self.part, differing), credit != guess
        examples = []
        for row in rows[np.argsort(-credit, kind="stable")[:2]].tolist():
            (choices,) = corpus.choices(np.array([row]))
            start = sum(len(choice) + 3 for choice in choices[: self.gold[row]])
            span = (start, start + len(choices[self.gold[row]]))
            examples.append(Exhibit(row, corpus.place(row), label_of(corpus, row), " | ".join(choices), (span,)))
        how = "is nearly always" if reliability >= LEAK else "tends to be"
        figures = against_chance(accuracy, chance, self.part, corpus.splits)
        said = f"{marker[0].upper()}{marker[1:]} {how} the {self.right} one: {figures}."
        return ScanFinding(
            kind, "leak" if reliability >= LEAK else "suspect", self.columns, marker,
            bits=_bits(credit[decided], guess[decided]) / len(rows),
            entropy=float(-np.log2(guess).mean()),
            balanced_accuracy=accuracy,
            chance=chance,
            rows=int(decided.sum()),
            message=f"{said} {shift or weaker_elsewhere(by_split, self.part)}".strip(),
            mend=mend,
            by_split=by_split,
            shift=shift,
            examples=tuple(examples),
        )  # fmt: skip


def _bits(credit: Floats, guess: Floats) -> float:
    """Saved in all, when each half of the rows trusts the pick as far as the other half bore it out."""
    saved = 0.0
    for half in (0, 1):
        other, lucky = credit[1 - half :: 2], guess[1 - half :: 2]
        trust = max(0.0, (other - lucky).sum() / ((1 - lucky).sum() + 1))
        saved += np.log2(trust * credit[half::2] / guess[half::2] + 1 - trust).sum()
    return max(0.0, float(saved))
