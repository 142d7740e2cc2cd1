"""Pieces: the recurring runs of tokens that follow the class, put together where they are forms of one marker."""

import re
from functools import cached_property

import numpy as np

from labelprobe.scanning.candidates import Candidate, Standing
from labelprobe.scanning.characters import PUNCTUATION, SENTENCE_ENDS, family, is_unspaced
from labelprobe.scanning.evidence import Floats, Labels, Leanings, leanings, table_evidence
from labelprobe.scanning.framing import Seen, phrase_marker
from labelprobe.scanning.repeats import APART, BARE, END, INSIDE, LOOSE, START, Repeats
from labelprobe.scanning.tokens import Ints

MOST_KEPT, MOST_FORMS = 8, 400
FURTHEST = 0.4  # The share of a text by which the places of two forms of one marker may differ.
EXACT = {"apart": 1.1, "loose": 1.05, "scattered": 0.85, "bare": 0.9}
MARKUP = re.compile(r"</?[A-Za-z]\w{0,5}(?: ?/)?>|&#?\w+;")


class Pieces(Repeats):
    @cached_property
    def _occurrences(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.owners, kind="stable")
        return self.places[order], np.searchsorted(self.owners[order], np.arange(len(self.table) + 1))

    @cached_property
    def _depth(self) -> Floats:
        """`[piece]`: how far into its texts it stands on average, from 0 to 1."""
        rows = self.tokens.row[self.places]
        depths = (self.places - self.tokens.first[rows]) / (self.tokens.last - self.tokens.first)[rows]
        return np.bincount(self.owners, depths, len(self.table)) / np.bincount(
            self.owners, minlength=len(self.table)
        ).clip(1)

    def _seen(self, piece: int) -> Seen:
        places, bounds = self._occurrences
        first = places[bounds[piece] : bounds[piece + 1]]
        first = first[np.diff(self.tokens.row[first], prepend=-1) > 0]
        return Seen(first, first + self.size[piece])

    def _text(self, piece: int) -> str:
        return self.tokens.text(self.first[piece], self.first[piece] + self.size[piece])

    def _family(self, piece: int) -> str:
        text = self._text(piece)
        if any(map(str.isalpha, MARKUP.sub("", text))):
            return "words without spaces" if any(map(is_unspaced, text)) else "words"
        return "stops" if set(text) <= SENTENCE_ENDS and len(text) == 1 else family(text[0])

    def propose(self, labels: Labels) -> list[Candidate]:
        # Most of the risk goes to what is common and stands apart, where a weak marker is worth finding.
        shares = np.select([self.standing == each for each in (APART, LOOSE, BARE)], [1, 0.3, 0.003], 0)
        lean = leanings(self.presence, labels, shares * np.minimum(self.carriers, len(labels) - self.carriers))
        floor = np.select([self.standing == each for each in (APART, LOOSE, BARE)], [0, 0.25, 0.8], np.inf)
        fit = np.flatnonzero((lean.excess > floor) & ((self.standing != BARE) | (lean.precision >= 0.75)))
        # Of pieces with the same rows, the one that stands most apart, is tied to an edge and is longest comes first.
        rank = lean.evidence * (1 - 0.1 * self.standing) * (1 + 0.01 * (self.place > 0)) + 1e-3 * self.size
        fit = fit[np.argsort(-rank[fit], kind="stable")]
        found, taken = list[Candidate](), np.zeros(len(self.tokens), dtype=bool)
        for seed in fit[lean.surplus[fit] >= 0][:200].tolist():
            seen = self._seen(seed)
            if len(found) == MOST_KEPT or (taken[seen.first] | taken[seen.stop - 1]).mean() > 0.5:
                continue
            members = self._fellows(seed, fit, lean)
            forms = [self._seen(piece) for piece in members]
            for form in forms:
                for at in range(form.stop[0] - form.first[0]):
                    taken[form.first + at] = True
            bar, excess = lean.evidence[seed] - lean.surplus[seed], self._excess(forms, labels)
            standing = self._standing_of(members, lean.excess[seed])
            if excess >= (0.15 if standing == "apart" else 0.25):
                found.append(self._candidate(members, bar, standing))
        return found + self._pools(labels)

    def _fellows(self, seed: int, fit: Ints, lean: Leanings) -> list[int]:
        """Other forms of the same marker: like it, about as common, in the same place, and in other rows."""
        ratio = lean.recall[fit] / lean.recall[seed]
        like = (self.place[fit] == self.place[seed]) & (lean.evidence[fit] > 1) & (ratio < 2)
        like &= (ratio > (0.45 if lean.recall[seed] > 0.5 else 0.25)) & (
            self.standing[fit] <= self.standing[seed] + (self.standing[seed] == APART)
        )
        like &= self.standing[fit] >= self.standing[seed] - 1
        like &= np.abs(self._depth[fit] - self._depth[seed]) < FURTHEST
        members = self._exclusive([seed, *fit[like][: 4 * MOST_FORMS].tolist()])
        # A marker covers each of its classes about as well. A class's own stock phrases cover far less of it.
        cover = np.bincount(lean.own[members], lean.recall[members])[lean.own[members]]
        return [piece for piece, share in zip(members, cover, strict=True) if share >= 0.6 * cover[0]]

    def _exclusive(self, pieces: list[int]) -> list[int]:
        """The first, and those of its family that keep out of the rows of the ones before."""
        members, used = list[int](), np.zeros(len(self.tokens.texts), dtype=bool)
        for piece in pieces:
            rows = self.tokens.row[self._seen(piece).first]
            apart = used[rows].sum() <= 0.05 * min(len(rows), used.sum())
            if apart and len(members) < MOST_FORMS and self._family(piece) == self._family(pieces[0]):
                members.append(piece)
                used[rows] = True
        return members

    def _values(self, forms: list[Seen]) -> Ints:
        values = np.zeros(len(self.tokens.texts), dtype=np.int64)
        for at, form in reversed(list(enumerate(forms, start=1))):
            values[self.tokens.row[form.first]] = at
        return values

    def _excess(self, forms: list[Seen], labels: Labels) -> float:
        """The most that these forms set one class apart: an upper bound, to spare the growing of weak ones."""
        table = labels.table(self._values(forms))
        rest = (table.sum(axis=1, keepdims=True) - table) / np.maximum(len(labels) - labels.sizes, 1)
        return float((table / np.maximum(labels.sizes, 1) - rest).clip(0).sum(axis=0).max())

    def _standing_of(self, members: list[int], strongest: float) -> Standing:
        """Enough stock phrases add up to a weak marker in any text, so one of them must be strong by itself."""
        if self.standing[members[0]] == BARE:
            return "bare"
        if len(members) > 1 and strongest < 0.35 and self.table.bounded.to_numpy()[members].mean() < 0.8:
            return "scattered"
        return "apart" if self.standing[members[0]] == APART and (strongest >= 0.2 or len(members) == 1) else "loose"

    def _candidate(self, members: list[int], bar: float, standing: Standing) -> Candidate:
        worded = self._family(members[0]).startswith("words")
        # Between two symbols or tags stands content, which is no part of the marker.
        forms = [self._seen(piece) for piece in members]
        marker = phrase_marker(self.tokens, forms, grow=standing != "bare", gaps=worded)
        everyday = set(self._text(members[0])) <= PUNCTUATION | SENTENCE_ENDS and self.size[members[0]] == 1
        return Candidate(marker, "template" if worded else "form", bar, standing, 0.75 if everyday else EXACT[standing])

    @cached_property
    def _pooled(self) -> list[list[int]]:
        """For each place, the phrases that stand apart there and share out the rows about evenly."""
        words, pools = self.tokens.worth(self.first, self.first + self.size), []
        fit = (self.standing == APART) & (words >= 2) & (self.carriers < 0.7 * len(self.tokens.texts))
        for place in (INSIDE, START, END):
            pieces = np.flatnonzero(fit & (self.place == place))
            pieces = pieces[np.argsort(-(self.carriers * words)[pieces], kind="stable")][: 4 * MOST_FORMS]
            members = self._exclusive(pieces.tolist())
            pools.append([piece for piece in members if self.carriers[piece] >= 0.2 * self.carriers[members].max()])
        return [members for members in pools if len(members) > 1]

    def _pools(self, labels: Labels) -> list[Candidate]:
        """Many forms, each too rare to be beyond chance by itself."""
        bar, found = labels.bar(6), []
        for members in self._pooled:
            forms = [self._seen(piece) for piece in members]
            if table_evidence(labels.table(self._values(forms))) >= bar and self._excess(forms, labels) >= 0.35:
                covers = self.carriers[members].sum() >= 0.8 * len(labels)
                found.append(self._candidate(members, bar, self._standing_of(members, covers))._replace(exact=1.0))
        return found
