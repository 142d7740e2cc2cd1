"""Multiple choice and pairs: markers in the options, then whether place, length, words or an echo picks the best."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from labelprobe.judgement import retained
from labelprobe.notices import Notice
from labelprobe.scanning.characters import quoted
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import (
    Floats,
    excess_evidence,
    naive_bayes,
    once_each,
    stratified_folds,
    stratified_sample,
)
from labelprobe.scanning.findings import (
    LabelledColumn,
    against_chance,
    judge_all,
    split_shift,
    unused,
    weaker_elsewhere,
    worded,
)
from labelprobe.scanning.markers import EchoMarker
from labelprobe.scanning.mending import Mend, strip
from labelprobe.scanning.result import Exhibit, Kind, ScanFinding, label_of
from labelprobe.scanning.search import search
from labelprobe.scanning.settings import ScanSettings
from labelprobe.scanning.tokens import Ints, Tokens, presence

CHECKS = 4  # The longest, the shortest, the place and the words share one search's risk.
CHUNK_ROWS = 50_000  # That are Python strings at one time.
SEPARATOR = " | "


def option_findings(
    corpus: Corpus, splits: Mapping[str, Ints], split: str, rows: Ints, settings: ScanSettings, risk: float
) -> list[ScanFinding]:
    """`splits` has the labelled rows of each, and `rows` the distinct ones of `split`."""
    checks, size, count = _OptionChecks(corpus, rows, split, settings, risk), len(corpus), len(corpus.options)
    places = np.arange(count)[:, None]
    gold = np.where((checks.gold >= 0) & checks.offered.T, places == checks.gold, -1).ravel()

    def cells_of(rows: Ints) -> Ints:
        cells = (places * size + rows).ravel()
        return cells[gold[cells] >= 0]

    cells = pa.concat_arrays([corpus.columns[name] for name in corpus.options])
    sample_size = settings.sample_size(cells.nbytes / size, 2 * settings.sample_rows // count)
    column = LabelledColumn(
        corpus=corpus,
        name=checks.columns,
        cells=cells,
        targets=gold,
        classes=("rejected", "chosen") if corpus.paired else ("wrong", "right"),
        splits={name: cells_of(splits[name]) for name in splits},
        split=split,
        judged=cells_of(rows),
        sample=cells_of(stratified_sample(rows, np.zeros(size, dtype=int), sample_size, settings)),
        settings=settings,
        risk=risk,
        weight=1 - 1 / max(count, 2),
        rows=np.tile(np.arange(size), count),
    )
    # Sets reuse their wrong options. The search counts each once; guessing by the words alone may use that.
    same = cells.dictionary_encode().indices.to_numpy()
    once = replace(column, judged=once_each(column.judged, same, gold), sample=once_each(column.sample, same, gold))
    matches = search(once.sampled(), once.sample_labels)[0]
    markers = judge_all(once, [match for match in matches if match.marker.removable])
    # A sentence added to the wrong options also makes them longer.
    if handles := [found.handle for found in markers if found.handle]:
        checks = _OptionChecks(Mend(tuple(handles)).apply(corpus), rows, split, settings, risk)
    words = Tokens([strip(handles, text) for text in column.texts(column.sample)], settings)
    echoes = [checks.echo(name) for name in corpus.columns if name not in corpus.options]
    return markers + [found for found in (*checks.order(), *echoes, checks.words_alone(column, words)) if found]


class _OptionChecks:
    """Each check scores the options, `[row, option]`, and picks the best. `rows` are judged, and are of `split`."""

    def __init__(self, corpus: Corpus, rows: Ints, split: str, settings: ScanSettings, risk: float) -> None:
        self.corpus, self.rows, self.split, self.settings = corpus, rows, split, settings
        self.threshold = float(np.log(CHECKS / risk))
        self.gold = corpus.targets[:, 0]
        self.lengths = np.stack([pc.utf8_length(corpus.columns[name]).to_numpy() for name in corpus.options], axis=1)
        self.offered = self.lengths > 0
        self.offered[np.arange(len(corpus)), self.gold.clip(0)] = True
        self.noun, self.right = ("reply", "chosen") if corpus.paired else ("option", "right")
        self.columns = ", ".join(corpus.options)

    def order(self) -> Iterator[ScanFinding | None]:
        names = ("longer", "shorter") if len(self.corpus.options) == 2 else ("longest", "shortest")
        for name, sign in zip(names, (1, -1), strict=True):
            mend = Notice("even-out-lengths", right=self.right, noun=self.noun, name=name)
            yield self._finding(
                "order", "longest" if sign > 0 else "shortest", f"the {name} {self.noun}", sign * self.lengths, mend
            )
        if not self.corpus.paired:
            folds = stratified_folds(np.zeros(len(self.corpus), dtype=int), self.settings.folds)
            counts = np.zeros((folds.max() + 1, self.offered.shape[1]))
            np.add.at(counts, (folds[self.rows], self.gold[self.rows]), 1)
            place = int(counts.sum(axis=0).argmax())
            scores = (counts.sum(axis=0) - counts)[folds]
            picked = scores == scores.max(axis=1, keepdims=True)
            yield self._finding("order", "place", f"the option in place {place + 1}", picked, Notice("shuffle-options"))

    def echo(self, column: str) -> ScanFinding | None:
        corpus, rows = self.corpus, np.arange(len(self.corpus))
        marker = EchoMarker(column=column, description=f"the {self.noun} whose text is in {quoted(column)}")
        scores = np.zeros(self.offered.shape, dtype=np.int8)
        for chunk in np.array_split(rows, len(rows) // CHUNK_ROWS + 1):
            for row, text, choices in zip(chunk, corpus.texts(column, chunk), corpus.choices(chunk), strict=True):
                if (shown := marker.shown(text, choices)) is not None:
                    scores[row, shown] = 1
        is_input = column in corpus.inputs
        mend = Notice("take-options-out", column=quoted(column), noun=self.noun)
        right = float(scores[self.rows, self.gold[self.rows]].mean())
        wrong = float(scores[self.rows].sum(axis=1).mean() - right)
        remarks = Notice("option-echoed", right=self.right, share=right, wrong=wrong), unused(is_input)
        if not (found := self._finding("echo", "", marker.description, scores, mend, remarks=remarks)):
            return None
        examples = []
        for example in found.examples:
            (text,), (choices,) = corpus.texts(column, rows[[example.row]]), corpus.choices(rows[[example.row]])
            examples.append(example._replace(text=text, spans=tuple(marker.spans(text, choices))))
        return replace(
            found,
            level=found.level if is_input else "suspect",
            column=column,
            is_input=is_input,
            examples=tuple(examples),
            handle=marker,
        )

    def words_alone(self, column: LabelledColumn, tokens: Tokens) -> ScanFinding | None:
        """`column` has the options as its cells, one column after another."""
        assert column.rows is not None
        words, rows = naive_bayes(tokens.bag[0], column.sample_labels), column.rows[column.sample]
        scores = np.zeros(self.offered.shape)
        scores[rows, column.sample // len(self.corpus)] = words[:, 1] - words[:, 0]
        guesses, remarks = {f"the {self.noun} that looks best by its words alone": scores}, []
        if telling := self._telling_word(column, tokens):
            at, hits, count = telling
            word, has = quoted(tokens.bag[1][at]), np.zeros(self.offered.shape)
            has[rows, column.sample // len(self.corpus)] = tokens.bag[0][:, [at]].toarray().ravel()
            guesses = {f"{marker} (above all {word})": scores for marker in guesses}
            guesses[f"the {self.noun} with the word {word}"] = has  # One word can be lost in the noise of all.
            remarks.append(Notice("option-word", noun=self.noun, word=word, right=self.right, hits=hits, rows=count))
        mend, judged = Notice("train-without-question"), np.unique(rows)
        findings = (self._finding("field", "words-alone", *guess, mend, judged, remarks) for guess in guesses.items())
        found = next(filter(None, findings), None)
        # A good reply may well look good by itself.
        return found and replace(found, level="note" if self.corpus.paired else "suspect")

    def _telling_word(self, column: LabelledColumn, tokens: Tokens) -> tuple[int, int, int] | None:
        """The word farthest beyond chance, in how many rows it picks the right option, and in how many it picks."""
        assert column.rows is not None
        (bag, words), (rows, row) = tokens.bag, np.unique(column.rows[column.sample], return_inverse=True)
        by_row = presence(row, np.arange(len(row)), (len(rows), len(row)))
        having, offered = (by_row @ bag).tocoo(), np.bincount(row)
        picks = having.data < offered[having.row]
        word, chance = having.col[picks], having.data[picks] / offered[having.row[picks]]
        is_right = bag[column.targets[column.sample] == 1].sum(axis=0)
        hits = is_right - np.bincount(having.col[~picks], minlength=len(words))
        count, lucky, variance = (np.bincount(word, each, len(words)) for each in (None, chance, chance * (1 - chance)))
        deviations = (hits - lucky) / np.sqrt(variance + 1)
        if not len(words) or deviations.max() ** 2 / 2 < np.log(len(words)):
            return None
        best = int(deviations.argmax())
        return best, int(hits[best]), int(count[best])

    def _credit(self, scores: np.ndarray, rows: Ints) -> tuple[Floats, Floats]:
        """For each row, the share of the pick that went to the right option, and what a guess would get."""
        scores = np.where(self.offered[rows], scores[rows], -np.inf)
        picked = scores == scores.max(axis=1, keepdims=True)
        return picked[np.arange(len(rows)), self.gold[rows]] / picked.sum(axis=1), 1 / self.offered[rows].sum(axis=1)

    def _finding(
        self,
        kind: Kind,
        code: str,
        marker: str,
        scores: np.ndarray,
        mend: Notice,
        sample: Ints | None = None,
        remarks: Sequence[str] = (),
    ) -> ScanFinding | None:
        """With `sample`, the scores were learnt, and only those rows have any."""
        corpus, settings = self.corpus, self.settings
        if sample is None:
            rows, least, threshold = self.rows, settings.suspect_apart, self.threshold + np.log(len(corpus.options))
        else:  # A pick that was learnt from the other rows is not independent of them.
            rows, least, threshold = sample, settings.suspect_alone, 2 * self.threshold
        credit, guess = self._credit(scores, rows)
        accuracy, chance, reliability = float(credit.mean()), float(guess.mean()), _reliability(credit, guess)
        if reliability < least or excess_evidence(credit.sum(), guess.sum(), len(rows)) < threshold:
            return None
        by_split, differing = {self.split: reliability}, []
        for name, others in corpus.splits.items() if sample is None else ():
            if name != self.split and len(others := others[self.gold[others] >= 0]):
                by_split[name] = _reliability(*self._credit(scores, others))
                error = np.sqrt(1 / len(others) + 1 / len(rows)) / 2 / (1 - chance)  # The most that it can be.
                if settings.is_shift(by_split[name] - reliability, error):
                    differing.append(name)
        shift, decided = split_shift(by_split, self.split, differing), credit != guess
        is_leak = reliability >= settings.leak_reliability
        figures = against_chance(accuracy, chance, self.split, corpus.splits)
        remarks = shift or weaker_elsewhere(by_split, self.split), *remarks
        values = {"subject": marker[0].upper() + marker[1:], "right": self.right, "figures": figures}
        return ScanFinding(
            kind=kind,
            level="leak" if is_leak else "suspect",
            column=self.columns,
            marker=marker,
            bits=_bits(credit[decided], guess[decided]) / len(rows),
            entropy=float(-np.log2(guess).mean()),
            balanced_accuracy=accuracy,
            chance=chance,
            rows=int(decided.sum()),
            message=worded("option-gives-away" if is_leak else "option-hints", remarks, **values),
            code=code,
            mend=mend,
            by_split=by_split,
            shift=shift,
            examples=tuple(map(self._exhibit, rows[np.argsort(-credit, kind="stable")[:2]].tolist())),
        )

    def _exhibit(self, row: int) -> Exhibit:
        (choices,), gold = self.corpus.choices(np.array([row])), self.gold[row]
        start = sum(len(choice + SEPARATOR) for choice in choices[:gold])
        span = start, start + len(choices[gold])
        return Exhibit(row, self.corpus.place(row), label_of(self.corpus, row), SEPARATOR.join(choices), (span,))


def _reliability(credit: Floats, guess: Floats) -> float:
    """It is 0 where no row has a second option."""
    return retained(float(credit.mean()), 1, float(guess.mean())) if guess.mean() < 1 else 0.0


def _bits(credit: Floats, guess: Floats) -> float:
    """Saved in all, when each half of the rows trusts the pick as far as the other half bore it out."""
    saved = 0.0
    for half in (0, 1):
        other, lucky = credit[1 - half :: 2], guess[1 - half :: 2]
        trust = max(0.0, (other - lucky).sum() / ((1 - lucky).sum() + 1))
        saved += np.log2(trust * credit[half::2] / guess[half::2] + 1 - trust).sum()
    return max(0.0, float(saved))
