"""The search for a marker: tokens at a fixed place that have one form for each class."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, product, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from labelprobe.encoding.prompt import common_stem
from labelprobe.encoding.vocabulary import Ids

RIGHT_ON = 0.99
LEAST_RECALL = 0.9  # Or a constant would pass where one class has 99% of the rows.
REACH = 32  # Tokens looked at on either side of a template, and the longest form.
LONGEST_ANCHOR, MOST_OCCURRENCES, TEMPLATE_SAMPLE = 3, 12, 40
OUTSIDE, MISSING = -1, -(10**9)
Numbers = NDArray[np.int64]


class Marker(NamedTuple):
    """`places` has its positions in each row where it is right. `accuracy` and `recall` are on held-out rows."""

    accuracy: float
    recall: float
    places: dict[int, range]

    @property
    def is_certain(self) -> bool:
        return self.accuracy >= RIGHT_ON and self.recall >= LEAST_RECALL


def best_marker(contexts: Sequence[Ids], classes: Sequence[int]) -> Marker | None:
    """`contexts` are what each row's read position sees. Every class has at least two rows."""
    rows, best = _Rows(contexts), None
    members: dict[int, list[int]] = defaultdict(list)
    for row, own in enumerate(classes):
        members[own].append(row)
    classmate = np.empty(len(classes), dtype=int)
    for own_rows in members.values():
        classmate[own_rows] = np.roll(own_rows, 1)
    tried = set()
    for anchor, span in _frames(rows):
        offsets = np.arange(-REACH, span + REACH + 1)
        for offset, step in product(offsets[_follows_class(rows.at(anchor, offsets), classmate)], (1, -1)):
            if (site := ((anchor + offset).tobytes(), step)) not in tried:
                tried.add(site)
                found = _try(rows, anchor + offset, step, members)
                if found.is_certain:
                    return _widened(found, rows, anchor + offset, members)
                best = max(best or found, found, key=lambda marker: marker.accuracy + marker.recall)
    return best


class _Rows:
    """All rows' tokens end to end, with an index from a token to its places."""

    def __init__(self, contexts: Sequence[Ids]) -> None:
        self.contexts = contexts
        self.lengths = np.array([len(context) for context in contexts])
        self.starts = self.lengths.cumsum() - self.lengths
        self.tokens = np.array([*chain.from_iterable(contexts), *[OUTSIDE] * LONGEST_ANCHOR])
        self._order = np.argsort(self.tokens, kind="stable")
        self._sorted = self.tokens[self._order]

    def at(self, anchor: Numbers, offsets: Numbers) -> Numbers:
        positions = anchor[:, None] + offsets
        inside = (positions >= 0) & (positions < self.lengths[:, None])
        return np.where(inside, self.tokens[np.where(inside, self.starts[:, None] + positions, 0)], OUTSIDE)

    def occurrences(self, phrase: Ids) -> Iterator[Numbers]:
        """In each row, the place of the phrase's first occurrence, its last, its second, and so on."""
        places = self._order[slice(*np.searchsorted(self._sorted, [phrase[0], phrase[0] + 1]))]
        for offset, token in enumerate(phrase[1:], start=1):
            places = places[self.tokens[places + offset] == token]
        first, end = np.searchsorted(places, self.starts), np.searchsorted(places, self.starts + self.lengths)
        for skipped in range(MOST_OCCURRENCES):
            if (present := end - first > skipped).mean() < RIGHT_ON:
                return
            for index in (first + skipped, end - 1 - skipped):
                yield np.where(present, places[index.clip(0, len(places) - 1)] - self.starts, MISSING)


def _frames(rows: _Rows) -> Iterator[tuple[Numbers, int]]:
    """Places in each row to count from: its ends, and the start of each stretch of template, with its length."""
    sample = rows.contexts[:: max(1, len(rows.contexts) // TEMPLATE_SAMPLE)]
    sizes = range(LONGEST_ANCHOR, 0, -1)
    phrases = Counter(
        phrase
        for context in sample
        for phrase in dict.fromkeys(context[at : at + size] for size in sizes for at in range(len(context)))
    )
    template = [phrase for phrase, count in phrases.items() if count >= 0.8 * len(sample)]
    ends = [rows.lengths - 1, np.zeros_like(rows.lengths)]
    # Anchors at a fixed distance from each other look at the same tokens.
    stretches: dict[bytes, tuple[Numbers, set[int]]] = {}
    for anchor in chain(ends, *map(rows.occurrences, template)):
        origin = int(anchor[anchor != MISSING][0])
        shape = np.where(anchor == MISSING, MISSING, anchor - origin)
        stretches.setdefault(shape.tobytes(), (shape, set()))[1].add(origin)
    for shape, origins in stretches.values():
        yield shape + min(origins), max(origins) - min(origins)


def _follows_class(tokens: Numbers, classmate: Numbers) -> NDArray[np.bool_]:
    """The columns in which two rows of a class differ less than half as often as any two rows."""
    strangers = np.random.RandomState(0).permutation(len(tokens))
    within = (tokens != tokens[classmate]).sum(axis=0)
    between = np.maximum(
        (tokens != tokens[strangers]).sum(axis=0), (tokens != tokens[strangers[strangers]]).sum(axis=0)
    )
    return 2 * within < between


def _try(rows: _Rows, start: Numbers, step: int, members: dict[int, list[int]]) -> Marker:
    """Learn each class's form on half of its rows and predict the others, then the other way round."""
    read = [tuple(tokens) for tokens in rows.at(start, step * np.arange(REACH)).tolist()]
    places = {}
    for half in (0, 1):
        forms = _shortest({own: _consensus([read[row] for row in ours[half::2]]) for own, ours in members.items()})
        owners: dict[Ids, list[int]] = defaultdict(list)
        for own, form in forms.items():
            owners[form].append(own)
        for own, ours in members.items():
            for row in ours[1 - half :: 2]:
                length = next((n for n in range(REACH, 0, -1) if read[row][:n] in owners), 0)
                if owners.get(read[row][:length]) == [own]:
                    places[row] = range(start[row], start[row] + step * length, step)
    recall = np.mean([np.mean([row in places for row in ours]) for ours in members.values()])
    return Marker(len(places) / len(read), float(recall), places)


def _widened(marker: Marker, rows: _Rows, start: Numbers, members: dict[int, list[int]]) -> Marker:
    """The search stops at any tokens that tell. The whole form goes on both ways, up to the template."""
    sides = [rows.at(start, offsets).tolist() for offsets in (-np.arange(1, REACH + 1), np.arange(REACH))]
    fixed = {own: [common_stem([tuple(side[row]) for row in ours]) for side in sides] for own, ours in members.items()}
    template = set.intersection(*({*before, *after} for before, after in fixed.values())) | {OUTSIDE}
    places = dict(marker.places)
    for own, ours in members.items():
        before, after = (len(list(takewhile(lambda token: token not in template, side))) for side in fixed[own])
        places |= {row: range(start[row] - before, start[row] + after) for row in ours if after and row in places}
    return marker._replace(places=places)


def _consensus(sequences: list[Ids]) -> Ids:
    """The longest start that most of them have."""
    least, form = len(sequences) // 2 + 1, list[int]()
    for at in range(REACH):
        ((token, count),) = Counter(sequence[at] for sequence in sequences).most_common(1)
        if count < least or token == OUTSIDE:
            break
        form.append(token)
        sequences = [sequence for sequence in sequences if sequence[at] == token]
    return tuple(form)


def _shortest(forms: dict[int, Ids]) -> dict[int, Ids]:
    """Each form up to the token that sets it apart. What follows may be the text."""
    ordered = sorted(forms, key=forms.__getitem__)
    shared = [0, *(len(common_stem([forms[a], forms[b]])) for a, b in pairwise(ordered)), 0]
    return {own: forms[own][: max(shared[at], shared[at + 1]) + 1] for at, own in enumerate(ordered)}
