"""Tokens: a sample's texts end to end in arrays, with nothing left out, so that counting needs no loop over rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from labelprobe.scanning.characters import ALNUM, SENTENCE_ENDS, is_alnum, is_invisible
from labelprobe.scanning.settings import ScanSettings

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
EDGE, BREAK, SPACE, SYMBOL, NUMBER, WORD = range(6)
# One space before a token is kept with it. All other white space is a token.
TOKEN = re.compile(rf"(?: (?=\S))?(?:\d+\.\d+(?!{ALNUM})|{ALNUM}+|\r\n| +|.)", re.DOTALL)
JOINERS = frozenset("'’-_/.")
_BASE = 0x9E3779B97F4A7C15  # Of the rolling hash. Any odd number has an inverse modulo 2**64.


def _kind(word: str) -> int:
    if not word:
        return EDGE
    if word[-1] == "\n":
        return BREAK
    if word.isspace():
        return SPACE
    if any(map(str.isdecimal, word)):
        return NUMBER
    return (
        WORD if is_alnum(word) or (unicodedata.category(word[0])[0] in "LM" and not is_invisible(word[0])) else SYMBOL
    )


class Spans(NamedTuple):
    """Of tokens, at most one in a row."""

    first: Ints
    stop: Ints

    def take(self, which: np.ndarray) -> "Spans":
        return Spans(self.first[which], self.stop[which])

    def texts(self, tokens: "Tokens") -> list[str]:
        return list(map(tokens.text, self.first.tolist(), self.stop.tolist()))

    def usual_text(self, tokens: "Tokens") -> str:
        first, stop = (ends[: tokens.settings.voting_rows] for ends in self)
        return Counter(Spans(first, stop).texts(tokens)).most_common(1)[0][0]

    def characters(self, tokens: "Tokens") -> list[tuple[int, int]]:
        return list(zip(tokens.start[self.first].tolist(), tokens.end[self.stop - 1].tolist(), strict=True))


class Tokens:
    """Every array is `[token]`. A row has an empty token of kind `EDGE` at each end. A span is `[first, stop)`.

    `literal` and `plain` index `words`. In `plain`, numbers and one-off codes are all "0", so that one phrase covers
    its varying fillings. `spaced` says that one space comes before the token; `hard` that it parts the text.
    """

    def __init__(self, texts: Sequence[str], settings: ScanSettings) -> None:
        self.texts, self.settings = texts, settings
        rows = [["", *TOKEN.findall(text), ""] for text in texts]
        sizes = np.array([len(row) for row in rows])
        self.first, self.last = sizes.cumsum() - sizes, sizes.cumsum() - 1
        self.row = np.repeat(np.arange(len(rows)), sizes)
        numbering = {each: at for at, each in enumerate(dict.fromkeys(chain.from_iterable(rows)))}
        written = np.fromiter(map(numbering.__getitem__, chain.from_iterable(rows)), np.int64, sizes.sum())
        spaced = np.array([each[:1] == " " and not each.isspace() for each in numbering])
        ids = {"": 0, "0": 1}
        literal = [ids.setdefault(each[gap:], len(ids)) for each, gap in zip(numbering, spaced.tolist(), strict=True)]
        self.spaced, self.literal = spaced[written], np.array(literal)[written]
        widths = np.array([len(each) for each in numbering])[written]
        self.end = widths.cumsum() - widths.cumsum()[self.first][self.row]
        self.start = self.end - widths + self.spaced
        kinds = np.array([_kind(word) for word in ids])
        self.kind = kinds[self.literal]
        self.plain = self._plain(ids, kinds)[self.literal]
        self.words = list(ids)
        self.hard = self._hard()
        words = np.where(self.where(is_alnum), 1, settings.words_per_character)
        self._word_counts = np.append(0, np.cumsum(words * ((self.kind == WORD) | self.is_code)))

    def __len__(self) -> int:
        return len(self.row)

    def where(self, test: Callable[[str], object]) -> Flags:
        """Which tokens pass the test."""
        return np.fromiter(map(bool, map(test, self.words)), bool, len(self.words))[self.literal]

    def _plain(self, ids: dict[str, int], kinds: Ints) -> Ints:
        plain, counts = np.arange(len(ids)), np.bincount(self.literal, minlength=len(ids))
        often, words = max(self.settings.fewest_rows, int(self.settings.code_share * len(self.texts))), list(ids)
        varying = [at for at in np.flatnonzero(kinds == NUMBER) if counts[at] < often or words[at][0].isdecimal()]
        stems = pd.Series([re.sub(r"[\d.]+", "0", words[at]) for at in varying], dtype=object)
        totals = pd.Series(counts[varying]).groupby(stems).transform("sum")
        for at, stem, total in zip(varying, stems, totals, strict=True):
            is_prefixed = total >= often and re.fullmatch(r"(\D{2,}|[A-Z])0|0\D{2,}", stem)
            plain[at] = ids.setdefault(stem, len(ids)) if is_prefixed else 1
        return plain

    def _hard(self) -> Flags:
        wordy = self.kind >= NUMBER
        joiner = self.where(JOINERS.__contains__)
        inside_word = joiner & ~self.spaced & np.roll(wordy, 1) & np.roll(wordy & ~self.spaced, -1)
        # Scraped text often lacks the space between two sentences.
        inside_word &= ~(self.is_stop & np.roll(self.is_titled, -1))
        return ~wordy & ~inside_word

    @cached_property
    def folded(self) -> Ints:
        """As `plain`, but the same in any letter case."""
        return pd.factorize(np.array([word.lower() for word in self.words], dtype=object))[0][self.plain]

    @cached_property
    def is_code(self) -> Flags:
        """Letters and digits together that recur, such as "Q4"."""
        return (self.kind == NUMBER) & (self.plain != 1)

    @cached_property
    def ends_line(self) -> Flags:
        """A line break, or an edge of the text."""
        return self.kind <= BREAK

    @cached_property
    def is_stop(self) -> Flags:
        return self.where(SENTENCE_ENDS.__contains__)

    @cached_property
    def is_capitalised(self) -> Flags:
        return self.where(lambda word: word[:1].isupper())

    @cached_property
    def is_titled(self) -> Flags:
        return self.where(lambda word: len(word) > 1 and word.istitle())

    @cached_property
    def is_comma(self) -> Flags:
        return self.where(frozenset(",，、").__contains__)

    @cached_property
    def word_order(self) -> float:
        """How many times as often a pair of words is met again as in a random order. A bag of words has about 1."""
        places = np.flatnonzero((self.kind[:-1] == WORD) & (self.kind[1:] == WORD))
        first, second = self.folded[places] * len(self.words), self.folded[places + 1]
        pairs = pd.factorize(first + second)[0]
        is_rare = np.bincount(pairs)[pairs] < self.settings.added_share * len(self.texts)  # No part of a marker.
        # A common word meets all others in any order, which hides the few set pairs of short texts such as headlines.
        is_common = np.bincount(self.folded)[self.folded] >= self.settings.added_word_share * len(self.texts)
        ratios = []
        for kept in (is_rare, is_rare & ~is_common[places] & ~is_common[places + 1]):
            # Within each text, since words of one topic meet in any order.
            order = np.argsort(self.row[places[kept]] + np.random.default_rng(0).random(kept.sum()))
            real, shuffled = (
                kept.sum() - len(pd.unique(first[kept] + each)) for each in (second[kept], second[kept][order])
            )
            ratios.append(real / (shuffled + 2 * np.sqrt(shuffled + 1)))  # Less what luck may give.
        return float(max(ratios))

    @cached_property
    def is_template(self) -> Flags:
        """In a run of three tokens, or next to an edge, that nearly every row has: a prompt's own words."""
        fixed = np.zeros(len(self), dtype=bool)
        inner = np.flatnonzero(self.row[:-2] == self.row[2:])
        for starts, size in ((inner, 3), (self.first, 2), (self.last - 1, 2)):
            grams = pd.factorize(self.key(starts, starts + size))[0]
            rows = np.bincount(pd.unique(grams * len(self.texts) + self.row[starts]) // len(self.texts), minlength=1)
            for at in range(size):
                fixed[starts[rows[grams] >= self.settings.nearly_all * len(self.texts)] + at] = True
        return fixed & (self.kind != EDGE)

    @cached_property
    def _sums(self) -> tuple[np.ndarray, list[np.ndarray]]:
        powers, inverse = (
            np.cumprod(np.full(len(self) + 1, base, dtype=np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64))
        )
        terms = ((2 * ids + 2 + self.spaced).astype(np.uint64) * powers[:-1] for ids in (self.plain, self.literal))
        return inverse, [np.append(np.uint64(0), np.cumsum(each)) for each in terms]

    def key(self, first: Ints, stop: Ints, *, literal: bool = False) -> NDArray[np.uint64]:
        """A hash of each span, whatever comes before it."""
        inverse, sums = self._sums
        return (sums[literal][stop] - sums[literal][first]) * inverse[first] - self.spaced[first]

    def word_count(self, first: Ints, stop: Ints) -> NDArray[np.float64]:
        """How many words each span holds."""
        return self._word_counts[stop] - self._word_counts[first]

    def text(self, first: int, stop: int) -> str:
        return self.texts[self.row[first]][self.start[first] : self.end[stop - 1]] if stop > first else ""

    def nearest(self, flags: Flags, step: int) -> Ints:
        """For each token, the place of the first flagged one from it on, in that direction. Edges must be flagged."""
        places = np.arange(len(self))
        if step < 0:
            return np.maximum.accumulate(np.where(flags, places, 0))
        return np.minimum.accumulate(np.where(flags, places, len(self) - 1)[::-1])[::-1]

    @cached_property
    def bag(self) -> tuple[sparse.csr_array, list[str]]:
        """`[row, word]`: which words each row has, whatever their case, and those words."""
        wordy = self.kind >= NUMBER
        which, words = pd.factorize(np.array([word.lower() for word in self.words], dtype=object)[self.literal[wordy]])
        return presence(self.row[wordy], which, (len(self.texts), len(words))), list(words)


def presence(rows: Ints, columns: Ints, shape: tuple[int, int]) -> sparse.csr_array:
    matrix = sparse.csr_array((np.ones(len(rows), dtype=np.float32), (rows, columns)), shape=shape)
    matrix.data[:] = 1
    return matrix
