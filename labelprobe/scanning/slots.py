"""Slots: places that a recurring frame or an edge of the text points to, and that hold one of a few values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from labelprobe.scanning.candidates import Candidate, best_table, encode, lumped, views_of
from labelprobe.scanning.evidence import Labels, ceiling
from labelprobe.scanning.framing import Seen, slot_marker
from labelprobe.scanning.kinds import ColumnMarker
from labelprobe.scanning.markers import Marker
from labelprobe.scanning.tokens import BREAK, EDGE, NUMBER, SPACE, WORD, Flags, Ints, Tokens

LONGEST_ANCHOR, LONGEST_VALUE, MOST_KEPT = 3, 48, 6
SHARES = 3  # Of the risk that one search may take.
USUAL = 0.05  # The share of a class's rows that makes a short value one of its forms.
CODE_VIEWS = ("whole", "first character", "last character", "first two characters", "shape", "length")


class Slot(NamedTuple):
    """`values` numbers what fills it in each row that has it. Without them, the fillings are numbers or codes."""

    seen: Seen
    values: Ints | None


class Slots:
    """They are found without looking at the labels, so few are tested, and a handful of rows can show a marker."""

    def __init__(self, tokens: Tokens, classes: int) -> None:
        self.tokens, self.classes = tokens, classes
        self._stops = {
            step: [tokens.nearest(flags, step) for flags in (tokens.hard, tokens.kind <= BREAK)] for step in (1, -1)
        }

    def propose(self, labels: Labels, names: Sequence[str] = ()) -> list[Candidate]:
        tokens, scored, ceilings = self.tokens, [], dict[bytes, float]()
        for at, (seen, values) in enumerate(self._slots):
            rows = tokens.row[seen.first]
            own, views, readings = labels.take(rows), list[Marker]([ColumnMarker(view="wording")]), [values]
            if values is None:
                texts = list(map(tokens.text, seen.first.tolist(), seen.stop.tolist()))
                numeric = True if (tokens.kind[seen.first] == NUMBER).mean() > 0.8 else None
                views = views_of(ColumnMarker(), texts, CODE_VIEWS, numeric=numeric)
                readings = [pd.factorize(lumped(encode(map(view.reading, texts))[0]))[0] for view in views]
            tables = [own.table(np.asarray(each)) for each in readings]
            ceilings |= {
                rows.tobytes() + np.asarray(each).tobytes(): ceiling(table)
                for each, table in zip(readings, tables, strict=True)
            }
            best, evidence = best_table(tables)
            scored.append((evidence - 1e-6 * np.mean(seen.stop - seen.first), at, views[best]))
        # After Tarone: a slot that could not pass the bar, whatever the labels, need not raise it.
        bars = (labels.bar(count) - np.log(SHARES) for count in range(1, len(ceilings) + 2))
        highest = np.array(list(ceilings.values()))
        bar = next(bar for count, bar in enumerate(bars, start=1) if (highest >= bar).sum() <= count)
        found, taken = list[Candidate](), np.zeros(len(tokens), dtype=int)
        for evidence, at, view in sorted(scored, key=lambda each: -each[0]):
            seen, values = self._slots[at]
            if evidence < bar or len(found) == MOST_KEPT:
                break
            if np.maximum(taken[seen.first], taken[seen.stop - 1]).mean() > 1.5:
                continue
            taken[np.union1d(seen.first, seen.stop - 1)] += 1
            marker = slot_marker(tokens, seen, None if values is None else self._is_usual(seen, labels), names)
            worded = any(map(str.isalnum, "".join(marker.frame))) or (tokens.kind[seen.first] >= NUMBER).mean() > 0.5
            marker = replace(marker, view=view.view, edges=view.edges)
            if view.edges or view.view not in ("whole", "wording"):
                part = "size" if view.edges else view.view
                marker = replace(marker, description=f"the {part} of the value in {marker.description}")
            # A full stop among words is the end of the content, in the rows that have no marker.
            stops = (tokens.is_stop[seen.first] & (seen.stop - seen.first == 1)).mean()
            # Where nothing bounds many values on one side, their extent is a guess.
            unbounded = any(
                not own and marker.side != side for own, side in zip(marker.frame, ("start", "end"), strict=True)
            )
            guessed = unbounded and values is not None and values.max() >= 1.5 * self.classes
            exact = 0.8 if stops > 0.1 else 0.9 if guessed else 1.25 if worded else 1.0
            found.append(Candidate(marker, "template" if worded else "form", bar, exact=exact))
        return found

    def _is_usual(self, seen: Seen, labels: Labels) -> Flags:
        """`[span]`: whether a fair share of some class has its value. Any other is content, in a row with no marker."""
        values = pd.factorize(self.tokens.key(*seen))[0]
        table = labels.take(self.tokens.row[seen.first]).table(values)
        shares = (table / np.maximum(labels.sizes, 1)).max(axis=1)
        return (shares[values] >= USUAL) | (seen.stop - seen.first > 2)

    @cached_property
    def _slots(self) -> list[Slot]:
        slots: dict[bytes, Slot] = {}
        for places, step in self._sites():
            for slot in self._fillings(places, step):
                slots.setdefault(np.concatenate([*slot.seen, [slot.values is None]]).tobytes(), slot)
        return list(slots.values())

    def _sites(self) -> Iterator[tuple[Ints, int]]:
        """In each row that has it, the token next to one occurrence of an anchor, and the direction away from it."""
        tokens, rows, tried = self.tokens, len(self.tokens.texts), set()
        yield tokens.first + 1, 1
        yield tokens.last - 1, -1
        starts = np.flatnonzero(tokens.kind != EDGE)
        for size in range(1, LONGEST_ANCHOR + 1):
            starts = starts[tokens.kind[starts + size - 1] != EDGE]
            grams = pd.factorize(tokens.key(starts, starts + size))[0]
            often = (np.bincount(grams, minlength=1) >= max(6, rows / 10))[grams]
            starts, grams = starts[often], grams[often]
            order = np.argsort(grams, kind="stable")
            for places in np.split(starts[order], np.flatnonzero(np.diff(grams[order])) + 1) if len(order) else ():
                begins = np.flatnonzero(np.diff(tokens.row[places], prepend=-1))
                counts = np.diff(begins, append=len(places))
                hard = tokens.hard[places[0] : places[0] + size]
                worded = (tokens.kind[places[0] : places[0] + size] == WORD).any()
                # Only a template has its anchors the same number of times in each row.
                regular = np.bincount(counts).max() >= 0.8 * len(counts)
                keyed = {1: hard[-1] and worded, -1: hard[0] and worded}
                for step in (1, -1):
                    if len(begins) < (max(6, rows / 10) if keyed[step] and regular else 0.8 * rows):
                        continue
                    depth = min(int(counts.min()), 8 if regular else 1 + 2 * int(hard.any()))
                    for index in [at for skip in range(depth) for at in (begins + skip, begins + counts - 1 - skip)]:
                        site = places[index] + (size if step > 0 else -1)
                        if (key := (site.tobytes(), step)) not in tried:
                            tried.add(key)
                            yield site, step

    def _fillings(self, places: Ints, step: int) -> Iterator[Slot]:
        tokens = self.tokens
        anchored = len(places)
        places = places[(tokens.kind[places] > SPACE) & (~tokens.is_template[places] | (tokens.kind[places] == NUMBER))]
        if len(places) < max(4, 0.5 * anchored) or (tokens.literal[places] == tokens.literal[places[0]]).all():
            return

        def span(ends: Ints) -> Seen:
            return Seen(places, ends) if step > 0 else Seen(ends + 1, places + 1)

        single = span(places + step)
        if (tokens.kind[places] == NUMBER).mean() >= 0.8:
            yield Slot(single, None)
        for longer in (False, True):
            seen = span(self._branches(places, step)) if longer else single
            values = pd.factorize(tokens.key(*seen))[0]
            counts = np.bincount(values)
            usual = counts >= max(2, 0.1 * anchored / self.classes)
            # Running text has a long tail of rare words at any place. A slot has none.
            if counts[usual].sum() < 0.98 * anchored:
                break
            if usual.sum() > 1:
                yield Slot(seen, pd.factorize(lumped(values))[0])
        if (tokens.hard[places - step] | tokens.hard[places]).mean() < 0.9:
            return
        for stops in self._stops[step]:
            seen = span(stops[places + step])
            short = seen.stop - seen.first <= LONGEST_VALUE
            values = pd.factorize(tokens.key(*seen))[0]
            counts = np.bincount(values)
            often = counts >= max(2, 0.02 * anchored / self.classes)
            recurs = short & often[values]
            if often.sum() > 1 and recurs.sum() >= 0.8 * anchored:
                yield Slot(seen.take(recurs), pd.factorize(values[recurs])[0])
            elif (seen.stop - seen.first == 1).mean() >= 0.95 and 2 * len(counts) > len(values):
                yield Slot(single, None)

    def _branches(self, places: Ints, step: int) -> Ints:
        """Where each value ends: it goes on while nearly all the rows that have it go on in one of a few ways."""
        tokens, ends = self.tokens, places + step
        values = pd.factorize(tokens.plain[places])[0]
        for _ in range(LONGEST_VALUE):
            longer = pd.factorize(values * len(tokens.words) + tokens.plain[ends])[0]
            parents, children = np.bincount(values)[values], np.bincount(longer)[longer]
            usual = (children >= np.maximum(2, 0.1 * parents)) & (tokens.kind[ends] > BREAK)
            usual &= (step > 0) | ~tokens.is_stop[ends]
            goes_on = usual & (np.bincount(values, usual)[values] >= 0.97 * parents)
            # What all the rows have next is the frame.
            if not goes_on.any() or (tokens.plain[ends] == tokens.plain[ends[0]]).all():
                break
            ends = ends + step * goes_on
            values = pd.factorize(np.where(goes_on, longer, -1 - values))[0]
        return ends
