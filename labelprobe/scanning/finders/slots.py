"""Slots: places that a recurring frame or an edge of the text points to, and that hold one of a few values."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple

import numpy as np
import pandas as pd

from labelprobe.scanning.candidates import Candidate, Finder, Part, best_table, by_ranges, by_views, encode, lumped
from labelprobe.scanning.evidence import Labels, ceiling
from labelprobe.scanning.induction import slot_marker
from labelprobe.scanning.markers import ColumnMarker, Marker
from labelprobe.scanning.tokens import EDGE, NUMBER, SPACE, WORD, Flags, Ints, Spans

CODE_VIEWS = ("whole", "first character", "last character", "shape", "length")
KEY_ENDS = frozenset(":：=")
FIXED_WORDS = 4  # One more than an anchor has, so that the rows agree in more than what they were chosen for.
TIE_BREAK = 1e-6  # Of two slots with the same evidence, the one with shorter values comes first.


class Slot(NamedTuple):
    """`values` numbers what fills it in each row that has it. Without them, the fillings are numbers or codes."""

    spans: Spans
    values: Ints | None


class SlotFinder(Finder):
    """Slots are found without looking at the labels, so few are tested, and a handful of rows can show a marker."""

    def propose(self, labels: Labels) -> list[Candidate]:
        tokens, scored, ceilings = self.tokens, [], dict[bytes, float]()
        for slot in self._slots:
            rows, (views, readings) = tokens.row[slot.spans.first], self._readings(slot)
            tables = list(map(labels.take(rows).table, readings))
            for reading, table in zip(readings, tables, strict=True):
                ceilings[rows.tobytes() + reading.tobytes()] = ceiling(table)
            best, evidence = best_table(tables, self.settings)
            scored.append((evidence - TIE_BREAK * np.mean(slot.spans.stop - slot.spans.first), slot, views[best]))
        # After Tarone: a slot that could not pass the threshold, whatever the labels, need not raise it.
        highest = np.array(list(ceilings.values()))
        for tests in count(1):
            threshold = labels.threshold(tests) - np.log(self.settings.slot_risk)
            if (highest >= threshold).sum() <= tests:
                break
        found, taken = list[Candidate](), np.zeros(len(tokens), dtype=int)
        for evidence, slot, view in sorted(scored, key=lambda each: -each[0]):
            if evidence < threshold or len(found) == self.settings.most_markers:
                break
            first, last = slot.spans.first, slot.spans.stop - 1
            if np.maximum(taken[first], taken[last]).mean() <= self.settings.slot_overlap:
                taken[np.union1d(first, last)] += 1
                found.append(self._candidate(slot, view, labels, threshold))
        return found

    def parts(self) -> Iterator[Part]:
        def marker(spans: Spans) -> Marker:
            return replace(slot_marker(self.tokens, spans, np.ones(len(spans.first), dtype=bool))[0], view="wording")

        for spans, filled in self._slots:
            if filled is not None:
                values = np.zeros(len(self.texts), dtype=np.int64)
                values[self.tokens.row[spans.first]] = filled + 1
                yield Part(values, partial(marker, spans))

    def _readings(self, slot: Slot) -> tuple[list[Marker], list[Ints]]:
        """The ways to read its fillings, and each row's reading in each way."""
        if slot.values is not None:
            return [ColumnMarker(view="wording")], [slot.values]
        texts, views = slot.spans.texts(self.tokens), by_views(ColumnMarker(), CODE_VIEWS)
        if (self.tokens.kind[slot.spans.first] == NUMBER).mean() > self.settings.most:
            views += by_ranges(ColumnMarker(), texts, self.settings)
        return views, [pd.factorize(lumped(encode(map(view.reading, texts))[0]))[0] for view in views]

    def _candidate(self, slot: Slot, view: Marker, labels: Labels, threshold: float) -> Candidate:
        tokens, settings, (spans, values) = self.tokens, self.settings, slot
        usual = None if values is None else self._is_usual(spans, labels)
        marker, separation = slot_marker(tokens, spans, usual, labels.spellings)
        marker = replace(marker, view=view.view, edges=view.edges)
        if view.edges or view.view not in ("whole", "wording"):
            part = "size" if view.edges else view.view
            marker = replace(marker, description=f"the {part} of the value in {marker.description}")
        is_worded = any(map(str.isalnum, "".join(marker.frame))) or (tokens.kind[spans.first] >= NUMBER).mean() > 0.5
        is_open = (not marker.frame[0] and marker.side != "start") or (not marker.frame[1] and marker.side != "end")
        if (tokens.is_stop[spans.first] & (spans.stop - spans.first == 1)).mean() > settings.few:
            priority = settings.priorities.slot_with_stops
        elif is_open and values is not None and values.max() >= settings.many_values * self.classes:
            priority = settings.priorities.open_slot
        else:
            priority = settings.priorities.worded_slot if is_worded else 1.0
        return Candidate(marker, "template" if is_worded else "form", threshold, separation, priority)

    def _is_usual(self, spans: Spans, labels: Labels) -> Flags:
        """`[span]`: whether a fair share of some class has its value. Any other is content, in a row with no marker."""
        values = pd.factorize(self.tokens.key(*spans))[0]
        shares = labels.rates(labels.take(self.tokens.row[spans.first]).table(values)).max(axis=1)
        return (shares[values] >= self.settings.exceptions) | (spans.stop - spans.first >= self.settings.sentence_words)

    @cached_property
    def _slots(self) -> list[Slot]:
        tokens, slots = self.tokens, dict[bytes, Slot]()
        stops = {step: [tokens.nearest(flags, step) for flags in (tokens.hard, tokens.ends_line)] for step in (1, -1)}
        for places, step in self._sites():
            for slot in self._fillings(places, step, stops[step]):
                slots.setdefault(np.concatenate([*slot.spans, [slot.values is None]]).tobytes(), slot)
        return list(slots.values())

    def _sites(self) -> Iterator[tuple[Ints, int]]:
        """In each row that has it, the token next to one occurrence of an anchor, and the direction away from it."""
        tokens, settings, tried = self.tokens, self.settings, set()
        yield tokens.first + 1, 1
        yield tokens.last - 1, -1
        fewest = max(settings.fewest_anchored, settings.suspect_coverage * len(self.texts))
        for places, size in self._anchors(fewest):
            begins = np.flatnonzero(np.diff(tokens.row[places], prepend=-1))
            counts = np.diff(begins, append=len(places))
            hard = tokens.hard[places[0] : places[0] + size]
            is_worded = (tokens.kind[places[0] : places[0] + size] == WORD).any()
            # Only a template has its anchors the same number of times in each row.
            is_regular = np.bincount(counts).max() >= settings.most * len(counts)
            depth = settings.regular_anchor_depth if is_regular else settings.anchor_depth if hard.any() else 1
            skips = range(min(int(counts.min()), depth))
            is_phrase = size == settings.longest_anchor and not hard.any()
            for step, is_key in ((1, is_phrase or (is_worded and hard[-1])), (-1, is_worded and hard[0])):
                if len(begins) < (fewest if is_key and is_regular else settings.most * len(self.texts)):
                    continue
                for index in [at for skip in skips for at in (begins + skip, begins + counts - 1 - skip)]:
                    site = places[index] + (size if step > 0 else -1)
                    if (key := (site.tobytes(), step)) not in tried:
                        tried.add(key)
                        yield site, step

    def _anchors(self, fewest: float) -> Iterator[tuple[Ints, int]]:
        """For each short run of tokens that is common, or is a key and met so often: where it starts, and its size."""
        tokens, starts = self.tokens, np.flatnonzero(self.tokens.kind != EDGE)
        common, ends_key = max(fewest, self.settings.few * len(self.texts)), tokens.where(KEY_ENDS.__contains__)
        for size in range(1, self.settings.longest_anchor + 1):
            starts = starts[tokens.kind[starts + size - 1] != EDGE]
            grams = pd.factorize(tokens.key(starts, starts + size))[0]
            counts = np.bincount(grams, minlength=1)[grams]
            starts, grams, counts = (each[counts >= fewest] for each in (starts, grams, counts))
            order = np.flatnonzero((counts >= common) | ends_key[starts + size - 1])
            order = order[np.argsort(grams[order], kind="stable")]
            for places in np.split(starts[order], np.flatnonzero(np.diff(grams[order])) + 1) if len(order) else ():
                yield places, size

    def _fillings(self, places: Ints, step: int, stops: list[Ints]) -> Iterator[Slot]:
        """The values that start at these places: one token, a few more, or all up to each of the `stops`."""
        tokens, settings, anchored = self.tokens, self.settings, len(places)
        places = places[(tokens.kind[places] > SPACE) & (~tokens.is_template[places] | (tokens.kind[places] == NUMBER))]
        if len(places) <= settings.fewest_rows or 2 * len(places) < anchored or np.ptp(tokens.literal[places]) == 0:
            return

        def up_to(ends: Ints) -> tuple[Spans, Ints, Ints]:
            spans = Spans(places, ends) if step > 0 else Spans(ends + 1, places + 1)
            values = pd.factorize(tokens.key(*spans))[0]
            return spans, values, np.bincount(values)

        single = up_to(places + step)
        if (tokens.kind[places] == NUMBER).mean() >= settings.most:
            yield Slot(single[0], None)
        for longer in (False, True):
            spans, values, counts = up_to(self._branches(places, step)) if longer else single
            usual = counts >= max(2, settings.few * anchored / self.classes)
            # Running text has a long tail of rare words at any place. A slot has none.
            if counts[usual].sum() < settings.slot_coverage * anchored:
                break
            if usual.sum() > 1:
                yield Slot(spans, pd.factorize(lumped(values))[0])
        # After fixed wording, as in "Sent from our office in", there may be very many values.
        is_fixed = step > 0 and all(np.ptp(tokens.plain[places - back]) == 0 for back in range(1, FIXED_WORDS + 1))
        if not is_fixed and (tokens.hard[places - step] | tokens.hard[places]).mean() < settings.nearly_all:
            return
        for nearest in stops:
            spans, values, counts = up_to(nearest[places + step])
            often = counts >= (2 if is_fixed else max(2, settings.rare_value * anchored / self.classes))
            recurs = often[values] & (spans.stop - spans.first <= settings.longest_value)
            if often.sum() > 1 and recurs.sum() >= (0.5 if is_fixed else settings.most) * anchored:
                yield Slot(spans.take(recurs), pd.factorize(values[recurs])[0])

    def _branches(self, places: Ints, step: int) -> Ints:
        """Where each value ends: it goes on while nearly all the rows that have it go on in one of a few ways."""
        tokens, settings, ends = self.tokens, self.settings, places + step
        values = pd.factorize(tokens.plain[places])[0]
        for _ in range(settings.longest_value):
            longer = pd.factorize(values * len(tokens.words) + tokens.plain[ends])[0]
            parents, children = np.bincount(values)[values], np.bincount(longer)[longer]
            usual = (children >= np.maximum(2, settings.few * parents)) & ~tokens.ends_line[ends]
            usual &= (step > 0) | ~tokens.is_stop[ends]
            goes_on = usual & (np.bincount(values, usual)[values] >= (1 - settings.stray) * parents)
            # What all the rows have next is the frame.
            if not goes_on.any() or np.ptp(tokens.plain[ends]) == 0:
                break
            ends = ends + step * goes_on
            values = pd.factorize(np.where(goes_on, longer, -1 - values))[0]
        return ends
