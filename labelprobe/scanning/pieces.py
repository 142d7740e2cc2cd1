"""Pieces: runs of tokens that recur, anywhere in the text, each as long as it can be without losing rows."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from labelprobe.scanning.candidates import Candidate, Standing
from labelprobe.scanning.characters import PUNCTUATION, SENTENCE_ENDS, family
from labelprobe.scanning.evidence import Labels, presence_evidence, table_evidence
from labelprobe.scanning.framing import Seen, phrase_marker
from labelprobe.scanning.growing import AGREE
from labelprobe.scanning.tokens import EDGE, NUMBER, SPACE, SYMBOL, Flags, Ints, Tokens, presence

LONGEST, FEWEST_ROWS, MOST_KEPT, MOST_FORMS = 12, 3, 8, 400
STANDINGS: tuple[Standing, ...] = ("apart", "loose", "bare")
APART, LOOSE, BARE, NOTHING = range(4)
INSIDE, START, END = range(3)


class Pieces:
    """`table` has a row for each piece, and `places` and `owners` the first token and the piece of each occurrence."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        tables, places, owners = list[pd.DataFrame](), [], []
        for table, starts, which in self._repeats():
            owners.append(which + sum(map(len, tables)))
            tables.append(table)
            places.append(starts)
        self.table = pd.concat(tables, ignore_index=True)
        self.places, self.owners = np.concatenate(places), np.concatenate(owners)
        self.presence = presence(tokens.row[self.places], self.owners, (len(tokens.texts), len(self.table)))
        self.carriers = np.asarray(self.presence.sum(axis=0)).astype(int)
        self.standing, self.place = self._standing(), self.table.place.to_numpy()

    def _repeats(self) -> Iterator[tuple[pd.DataFrame, Ints, Ints]]:
        """Size by size. A piece may take in an edge of the text, which ties it there."""
        tokens = self.tokens
        starts, shorter = np.arange(len(tokens) - 1), np.zeros(len(tokens))
        stop = np.array([word in SENTENCE_ENDS for word in tokens.words])[tokens.literal]
        for size in range(1, LONGEST + 1):
            starts = starts[starts + size - 1 <= tokens.last[tokens.row[starts]]]
            grams = pd.factorize(tokens.key(starts, starts + size))[0]
            often = (np.bincount(grams, minlength=1) >= FEWEST_ROWS)[grams]
            starts, grams = starts[often], pd.factorize(grams[often])[0]
            counts = np.bincount(grams)
            one = np.zeros(len(counts), dtype=int)
            one[grams] = starts
            at_start, at_end = tokens.kind[one] == EDGE, tokens.kind[one + size - 1] == EDGE
            before, after = (starts - 1).clip(0), (starts + size).clip(max=len(tokens) - 1)
            # A full stop before a piece ends the content, and a line break on either side is no part of it.
            left, right = (
                np.where(edge, 0, _top_share(grams, counts, tokens.plain[side], tokens.kind[side] <= SPACE))
                for edge, side in ((at_start, before), (at_end, after))
            )
            bounded = [
                np.bincount(grams, tokens.hard[outer] | tokens.hard[inner], len(counts)) / np.maximum(counts, 1)
                for outer, inner in ((before, starts), (after, starts + size - 1))
            ]
            after_stop = np.bincount(grams, stop[before], len(counts)) >= AGREE * counts
            first, last = one + at_start, one + size - at_end
            table = pd.DataFrame(
                {
                    "first": first,
                    "size": last - first,
                    "place": at_start * START + at_end * END,
                    "bounded": (bounded[0] >= 0.9) & (bounded[1] >= 0.9),
                    "free": np.maximum(np.where(bounded[0] >= 0.9, 0, left), np.where(bounded[1] >= 0.9, 0, right)),
                    "cohesion": counts / np.maximum(np.maximum(shorter[one], shorter[one + 1]), counts),
                    "locked": counts / np.maximum(shorter[one + at_start], counts),
                }
            )
            kept = ((left < AGREE) | after_stop) & ((right < AGREE) | (size == LONGEST)) & (last > first)
            kept &= ~(at_start & at_end) & ~(stop[first] & (tokens.worth(first, np.maximum(last, first)) > 0))
            kept &= (tokens.kind[first.clip(max=len(tokens) - 1)] > SPACE) & (tokens.kind[last - 1] > SPACE)
            yield table[kept], (starts + at_start[grams])[kept[grams]], (kept.cumsum() - 1)[grams[kept[grams]]]
            shorter = np.zeros(len(tokens) + 1)
            shorter[starts] = counts[grams]

    def _standing(self) -> Ints:
        tokens, table = self.tokens, self.table
        first, size = table["first"].to_numpy(), table["size"].to_numpy()

        def count(flags: Flags) -> Ints:
            sums = np.append(0, np.cumsum(flags))
            return sums[first + size] - sums[first]

        def marked(test: Callable[[str], bool]) -> Flags:
            return np.array([test(word) for word in tokens.words])[tokens.literal]

        words, symbols = tokens.worth(first, first + size), count(tokens.kind == SYMBOL)
        odd = count((tokens.kind == SYMBOL) & ~marked(PUNCTUATION.__contains__))
        numbers, tied = count(tokens.kind == NUMBER), table.place.to_numpy() != INSIDE
        shouted = count(tokens.is_code | marked(lambda word: len(word) > 1 and word.isupper())) > 0
        bounded, cohesion = table.bounded.to_numpy(), table.cohesion.to_numpy()
        locked, free = tied & (table.locked.to_numpy() >= 0.9), table.free.to_numpy()
        wordless = np.select(
            [~tied & (size == 1), (odd > 0) | (numbers == 0), (symbols > 1) & bounded, tied & (free < 0.5)],
            [NOTHING, APART, APART, LOOSE],
            NOTHING,
        )
        solid = (cohesion >= 0.9) & ((free < 0.5) | (size >= LONGEST - 1))
        worded = np.select(
            [
                bounded | (solid & ((words >= 3) | (odd > 0) | (locked & (words >= 2)))),
                (locked & ((words >= 2) | shouted | (odd > 0)))
                | (words >= 4)
                | (solid & (words >= 2))
                | (count(tokens.is_code) > 0),
            ],
            [APART, LOOSE],
            BARE,
        )
        return np.where(self.carriers < FEWEST_ROWS, NOTHING, np.where(words > 0, worded, wordless))

    @cached_property
    def _occurrences(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.owners, kind="stable")
        return self.places[order], np.searchsorted(self.owners[order], np.arange(len(self.table) + 1))

    def _seen(self, piece: int) -> Seen:
        places, bounds = self._occurrences
        first = places[bounds[piece] : bounds[piece + 1]]
        first = first[np.diff(self.tokens.row[first], prepend=-1) > 0]
        return Seen(first, first + self.table["size"].iat[piece])

    def _family(self, piece: int) -> str:
        first = self.table["first"].iat[piece]
        text = self.tokens.text(first, first + self.table["size"].iat[piece])
        return "words" if any(map(str.isalnum, text)) else family(text[0])

    def propose(self, labels: Labels) -> list[Candidate]:
        counts = labels.counts(self.presence)
        hits, size, carriers = counts.data, labels.sizes[counts.col], self.carriers[counts.row]
        excess = hits / size - (carriers - hits) / np.maximum(len(labels) - size, 1)
        cells = pd.DataFrame({"piece": counts.row, "own": counts.col, "excess": excess, "recall": hits / size})
        cells["evidence"] = presence_evidence(hits, carriers, size, len(labels))
        cells["precision"] = hits / carriers
        cells = cells[excess > 0].sort_values("evidence", ascending=False, kind="stable").drop_duplicates("piece")
        standing = self.standing[cells.piece]
        floor = np.select([standing == APART, standing == LOOSE, standing == BARE], [0, 0.4, 0.8], np.inf)
        cells = cells[(cells.excess >= floor) & ((standing != BARE) | (cells.precision >= 0.75))]
        bar = labels.bar(int((self.standing != NOTHING).sum()) * len(labels.names))
        # Of pieces with the same rows, the one that stands most apart, is tied to an edge and is longest comes first.
        rank = cells.evidence * (1 - 0.1 * self.standing[cells.piece]) * (1 + 0.01 * (self.place[cells.piece] > 0))
        cells = cells.iloc[
            np.argsort(-(rank + 1e-3 * self.table["size"].to_numpy()[cells.piece]).to_numpy(), kind="stable")
        ]
        found, taken = list[Candidate](), np.zeros(len(self.tokens), dtype=bool)
        for seed in cells[cells.evidence >= bar].head(200).itertuples():
            seen = self._seen(seed.piece)
            if len(found) == MOST_KEPT or (taken[seen.first] | taken[seen.stop - 1]).mean() > 0.5:
                continue
            members = self._fellows(seed.piece, cells, seed.recall)
            forms = [self._seen(piece) for piece in members]
            for form in forms:
                for at in range(form.stop[0] - form.first[0]):
                    taken[form.first + at] = True
            if self._excess(forms, labels) >= 0.15:
                candidate = self._candidate(members, bar)
                # Enough stock phrases add up to a weak marker in any text.
                scattered = (
                    seed.excess < (0.2 if self.table.bounded.iat[seed.piece] else 0.35)
                    and candidate.standing == "apart"
                )
                found.append(candidate._replace(standing="loose") if scattered else candidate)
        return found + self._pools(labels)

    def _fellows(self, seed: int, cells: pd.DataFrame, recall: float) -> list[int]:
        """Other forms of the same marker: like it, in the same place, and in other rows."""
        like = (self.place[cells.piece] == self.place[seed]) & (cells.evidence > 2) & (cells.recall >= 0.3 * recall)
        like &= (self.standing[cells.piece] == BARE) == (self.standing[seed] == BARE)
        members, used = list[int](), np.zeros(len(self.tokens.texts), dtype=bool)
        for piece in [seed, *cells.piece[like].head(4 * MOST_FORMS)]:
            rows = self.tokens.row[self._seen(piece).first]
            if used[rows].mean() <= 0.05 and len(members) < MOST_FORMS and self._family(piece) == self._family(seed):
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

    def _candidate(self, members: list[int], bar: float) -> Candidate:
        standing, worded = STANDINGS[self.standing[members[0]]], self._family(members[0]) == "words"
        marker = phrase_marker(self.tokens, [self._seen(piece) for piece in members], grow=standing != "bare")
        return Candidate(marker, "template" if worded else "form", bar, standing, 1.1 if standing == "apart" else 0.9)

    @cached_property
    def _pooled(self) -> list[list[int]]:
        """For each place, the phrases that stand apart there and share out the rows among them."""
        first, size = self.table["first"].to_numpy(), self.table["size"].to_numpy()
        words, pools = self.tokens.worth(first, first + size), []
        fit = (self.standing == APART) & (words >= 2) & (self.carriers < 0.7 * len(self.tokens.texts))
        for place in (INSIDE, START, END):
            pieces = np.flatnonzero(fit & (self.place == place))
            members, used = list[int](), np.zeros(len(self.tokens.texts), dtype=bool)
            for piece in pieces[np.argsort(-(self.carriers * words)[pieces], kind="stable")][: 4 * MOST_FORMS].tolist():
                rows = self.tokens.row[self._seen(piece).first]
                if used[rows].mean() <= 0.1 and len(members) < MOST_FORMS:
                    members.append(piece)
                    used[rows] = True
            pools.append(members)
        return [members for members in pools if len(members) > 3]

    def _pools(self, labels: Labels) -> list[Candidate]:
        """Many forms, each too rare to be beyond chance by itself."""
        bar, found = labels.bar(30), []
        for members in self._pooled:
            forms = [self._seen(piece) for piece in members]
            values = self._values(forms)
            if table_evidence(labels.table(values)) >= bar and self._excess(forms, labels) >= 0.4:
                found.append(self._candidate(members, bar)._replace(exact=1.0))
        return found


def _top_share(grams: Ints, counts: Ints, neighbours: Ints, ignored: Flags) -> np.ndarray:
    """For each gram, the share of its occurrences that have its commonest neighbour."""
    pairs = pd.factorize(grams * (neighbours.max(initial=0) + 1) + neighbours)[0]
    most = np.zeros(len(counts), dtype=np.int64)
    np.maximum.at(most, grams, np.bincount(pairs)[pairs] * ~ignored)
    return most / np.maximum(counts, 1)
