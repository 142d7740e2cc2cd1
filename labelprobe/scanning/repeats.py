"""Repeats: runs of tokens that recur, each as long as it can be without losing rows, and how far each stands apart."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from labelprobe.scanning.characters import PUNCTUATION, is_unspaced
from labelprobe.scanning.growing import AGREE
from labelprobe.scanning.tokens import EDGE, NUMBER, SPACE, SYMBOL, WORD, Flags, Ints, Tokens, presence

LONGEST, FEWEST_ROWS = 12, 3
APART, LOOSE, BARE, NOTHING = range(4)
INSIDE, START, END = range(3)
SOFT = frozenset(",，、'’‘\"“”-–—/&%$:;")
KEY_ENDS = frozenset(":：")


class Repeats:
    """`table` has a row for each piece, and `places` and `owners` the first token and the piece of each occurrence.

    A piece is `bounded` if punctuation or an edge parts it from the text on both sides, and `walls` counts the sides
    where that is more than a comma. `free` is the share of its commonest neighbour on an open side. `cohesion` is how
    often it occurs against its longest parts, and `locked` how often at its edge against anywhere.
    """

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
        self.first, self.size, self.place = (self.table[name].to_numpy() for name in ("first", "size", "place"))
        self.standing = self._standing()

    def _repeats(self) -> Iterator[tuple[pd.DataFrame, Ints, Ints]]:
        """Size by size. A piece may take in an edge of the text, which ties it there."""
        tokens = self.tokens
        starts, shorter = np.arange(len(tokens) - 1), np.zeros(len(tokens))
        stop = tokens.is_stop
        aside = (tokens.kind <= SPACE) | tokens.is_template
        soft = np.array([word in SOFT for word in tokens.words])[tokens.literal]
        wall = (tokens.hard & ~soft) | tokens.is_template
        script = np.array([-1 if is_unspaced(word) else 1 for word in tokens.words])[tokens.literal] * (
            tokens.kind == WORD
        )
        everyday = np.array([not word or word in PUNCTUATION or word in SOFT for word in tokens.words])
        telling = np.append(0, np.cumsum(~everyday[tokens.literal]))
        opens = np.roll((tokens.kind == WORD) & (tokens.spaced | (script < 0)), -1)
        breaks = np.append(0, np.cumsum(stop & opens))
        # A piece starts and ends outside the template, which would make any word beside it look like a phrase.
        starts = starts[~tokens.is_template[starts] & ~((tokens.kind[starts] == EDGE) & tokens.is_template[starts + 1])]
        for size in range(1, LONGEST + 1):
            starts = starts[starts + size - 1 <= tokens.last[tokens.row[starts]]]
            grams = pd.factorize(tokens.key(starts, starts + size))[0]
            often = (np.bincount(grams, minlength=1) >= FEWEST_ROWS)[grams]
            starts, grams = starts[often], pd.factorize(grams[often])[0]
            if size > 1 and not len(grams):
                return
            counts = np.bincount(grams)
            one = np.zeros(len(counts), dtype=int)
            one[grams] = starts
            at_start, at_end = tokens.kind[one] == EDGE, tokens.kind[one + size - 1] == EDGE
            before, after = (starts - 1).clip(0), (starts + size).clip(max=len(tokens) - 1)
            # A full stop before a piece ends the content, and a line break on either side is no part of it.
            left, right = (
                np.where(edge, 0, _top_share(grams, counts, tokens.plain[side], aside[side]))
                for edge, side in ((at_start, before), (at_end, after))
            )
            bounded = [
                np.bincount(
                    grams, tokens.hard[outer] | tokens.hard[inner] | (script[outer] * script[inner] < 0), len(counts)
                )
                / np.maximum(counts, 1)
                for outer, inner in ((before, starts), (after, starts + size - 1))
            ]
            walls = [
                np.bincount(grams, wall[outer] | wall[inner], len(counts)) >= 0.9 * counts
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
                    "walls": walls[0].astype(int) + walls[1],
                    "free": np.maximum(left * (bounded[0] < 0.5), right * (bounded[1] < 0.5)),
                    "cohesion": counts / np.maximum(np.maximum(shorter[one], shorter[one + 1]), counts),
                    "locked": counts / np.maximum(shorter[one + at_start], counts),
                }
            )
            kept = (
                ((left < AGREE) | after_stop)
                & ((right < AGREE) | (size == LONGEST) | (stop & opens)[last - 1])
                & (last > first)
            )
            kept &= ~(at_start & at_end) & ~(stop[first] & ~stop[last - 1])
            kept &= ~(stop[first] & (tokens.worth(first, np.maximum(last, first)) > 0))
            kept &= ~aside[first.clip(max=len(tokens) - 1)] & ~aside[last - 1]
            # Sentences that belong together are joined later. Here the first might be the end of the content.
            kept &= breaks[np.maximum(last - 1, first)] == breaks[first]
            yield table[kept], (starts + at_start[grams])[kept[grams]], (kept.cumsum() - 1)[grams[kept[grams]]]
            shorter = np.zeros(len(tokens) + 1)
            # That a colon or an edge is met elsewhere too says nothing of how a phrase holds together.
            shorter[starts] = counts[grams] * (telling[starts + size] > telling[starts])

    def _standing(self) -> Ints:
        tokens, table = self.tokens, self.table
        first, size = self.first, self.size

        def count(flags: Flags) -> Ints:
            sums = np.append(0, np.cumsum(flags))
            return sums[first + size] - sums[first]

        def marked(test: Callable[[str], bool]) -> Flags:
            return np.array([test(word) for word in tokens.words])[tokens.literal]

        words, symbols = tokens.worth(first, first + size), count(tokens.kind == SYMBOL)
        odd = count((tokens.kind == SYMBOL) & ~marked((PUNCTUATION | SOFT).__contains__))
        numbers, tied = count(tokens.kind == NUMBER), table.place.to_numpy() != INSIDE
        shouted = count(tokens.is_code | marked(lambda word: len(word) > 1 and word.isupper())) > 0
        ends = tokens.is_stop
        sentence = marked(str.istitle)[first] & (ends[first + size - 1] | ends[first + size]) & (words >= 3)
        cohesion, free = table.cohesion.to_numpy(), table.free.to_numpy()
        walls = table.walls.to_numpy()
        # Any name may stand between two commas.
        bounded = table.bounded.to_numpy() & (tied | (walls == 2) | (words >= 3))
        table["bounded"] = bounded = bounded | (sentence & (cohesion >= 0.9))
        locked = tied & (table.locked.to_numpy() >= 0.9)
        # One symbol inside the text is a matter of spelling, whatever happens to stand beside it.
        wordless = np.select(
            [
                ~tied & ((size == 1) | (cohesion < 0.3)),
                (odd > 0) | (numbers == 0),
                (symbols + tied > 1) & bounded,
                tied & (free < 0.5),
            ],
            [NOTHING, APART, APART, LOOSE],
            NOTHING,
        )
        solid = (cohesion >= 0.9) & ((free < 0.5) | (size >= LONGEST - 1))
        worded = np.select(
            [
                bounded
                | (
                    solid
                    & (
                        (words >= 3)
                        | (odd > 0)
                        | (symbols - count(ends) > 1)
                        | marked(KEY_ENDS.__contains__)[first + size - 1]
                        | (locked & (words >= 2))
                    )
                ),
                (locked & ((words >= 2) | shouted | ((odd > 0) & (cohesion > 0.5))))
                | (words >= 4)
                | (solid & (words >= 2) & (walls > 0)),
            ],
            [APART, LOOSE],
            BARE,
        )
        return np.where(self.carriers < FEWEST_ROWS, NOTHING, np.where(words > 0, worded, wordless))


def _top_share(grams: Ints, counts: Ints, neighbours: Ints, ignored: Flags) -> np.ndarray:
    """For each gram, the share of its occurrences that have its commonest neighbour."""
    pairs = pd.factorize(grams * (neighbours.max(initial=0) + 1) + neighbours)[0]
    most = np.zeros(len(counts), dtype=np.int64)
    np.maximum.at(most, grams, np.bincount(pairs[~ignored], minlength=len(pairs))[pairs])
    return most / np.maximum(counts, 1)
