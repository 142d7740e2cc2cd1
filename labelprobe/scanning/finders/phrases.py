"""Phrases: recurring runs of tokens that follow the class, put together where they are the forms of one marker."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd

from labelprobe.scanning.candidates import Candidate, Finder, Part
from labelprobe.scanning.characters import PUNCTUATION, SENTENCE_ENDS, family, is_unspaced
from labelprobe.scanning.evidence import Associations, Floats, Labels, associations
from labelprobe.scanning.induction import Phrase, grown_phrase, phrase_marker
from labelprobe.scanning.markers import Marker
from labelprobe.scanning.separation import FOREIGN, has_frame, is_bag_of_words, separation_of
from labelprobe.scanning.tokens import EDGE, NUMBER, SPACE, SYMBOL, WORD, Flags, Ints, Spans, Tokens, presence

APART, LOOSE, BARE, NOTHING = range(4)
INSIDE, START, END = range(3)
SOFT = frozenset(",，、'’‘\"“”-–—/&%$:;")  # Marks that running text has between any two words.
KEY_ENDS = frozenset(":：")
MARKUP = re.compile(r"</?[A-Za-z]\w{0,5}(?: ?/)?>|&#?\w+;")
# Of phrases with the same rows, the one that stands most apart and is longest comes first.
BY_SEPARATION, BY_SIZE = 0.1, 0.001


class Repeats:
    """The maximal repeats of some texts: the phrases that are as long as they can be without losing rows.

    `table` has a row for each phrase, and `places` and `owners` the first token and the phrase of each occurrence.
    A phrase is `bounded` if punctuation or an edge parts it from the text on both sides, and `walls` counts the sides
    where that is more than a comma. `free` is the share of its commonest neighbour on an open side. `cohesion` is how
    often it occurs against its longest parts, and `locked` how often at its edge against anywhere.
    """

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.settings = tokens, tokens.settings
        tables, places, owners = list[pd.DataFrame](), [], []
        for table, starts, which in self._by_size():
            owners.append(which + sum(map(len, tables)))
            tables.append(table)
            places.append(starts)
        self.table = pd.concat(tables, ignore_index=True)
        self.places, self.owners = np.concatenate(places), np.concatenate(owners)
        self.presence = presence(tokens.row[self.places], self.owners, (len(tokens.texts), len(self.table)))
        self.by_phrase = self.presence.tocsc()
        self.support = np.asarray(self.presence.sum(axis=0)).astype(int)
        self.first, self.size, self.place = (self.table[name].to_numpy() for name in ("first", "size", "place"))
        self.words = tokens.word_count(self.first, self.first + self.size)
        self.bounded, self.separation = self._separation()

    def _by_size(self) -> Iterator[tuple[pd.DataFrame, Ints, Ints]]:
        """A phrase may take in an edge of the text, which ties it there."""
        tokens, settings, stop = self.tokens, self.settings, self.tokens.is_stop
        starts, shorter = np.arange(len(tokens) - 1), np.zeros(len(tokens))
        aside = (tokens.kind <= SPACE) | tokens.is_template
        wall = (tokens.hard & ~tokens.where(SOFT.__contains__)) | tokens.is_template
        script = np.where(tokens.where(is_unspaced), -1, 1) * (tokens.kind == WORD)
        everyday = tokens.where({"", *PUNCTUATION, *SOFT}.__contains__)
        telling = np.append(0, np.cumsum(~everyday))
        opens = np.roll((tokens.kind == WORD) & (tokens.spaced | (script < 0)), -1)
        breaks = np.append(0, np.cumsum(stop & opens))
        # A phrase starts and ends outside the template, which would make any word beside it look like one.
        starts = starts[~tokens.is_template[starts] & ~((tokens.kind[starts] == EDGE) & tokens.is_template[starts + 1])]
        for size in range(1, settings.longest_phrase + 1):
            starts = starts[starts + size - 1 <= tokens.last[tokens.row[starts]]]
            grams = pd.factorize(tokens.key(starts, starts + size))[0]
            often = (np.bincount(grams, minlength=1) >= settings.fewest_rows)[grams]
            starts, grams = starts[often], pd.factorize(grams[often])[0]
            if size > 1 and not len(grams):
                return
            counts = np.bincount(grams)
            one = np.zeros(len(counts), dtype=int)
            one[grams] = starts
            at_start, at_end = tokens.kind[one] == EDGE, tokens.kind[one + size - 1] == EDGE
            before, after = (starts - 1).clip(0), (starts + size).clip(max=len(tokens) - 1)
            sides = (before, starts), (after, starts + size - 1)
            # A full stop before a phrase ends the content, and a line break on either side is no part of it.
            left, right = (
                np.where(edge, 0, _top_share(grams, counts, tokens.plain[side], aside[side]))
                for edge, side in ((at_start, before), (at_end, after))
            )
            parted = [
                _share(grams, tokens.hard[outer] | tokens.hard[inner] | (script[outer] * script[inner] < 0))
                for outer, inner in sides
            ]
            walls = [_share(grams, wall[outer] | wall[inner]) >= settings.nearly_all for outer, inner in sides]
            first, end = one + at_start, one + size - at_end
            table = pd.DataFrame(
                {
                    "first": first,
                    "size": end - first,
                    "place": at_start * START + at_end * END,
                    "bounded": np.minimum(*parted) >= settings.nearly_all,
                    "walls": np.sum(walls, axis=0),
                    "free": np.maximum(left * (parted[0] < 0.5), right * (parted[1] < 0.5)),
                    "cohesion": counts / np.maximum(np.maximum(shorter[one], shorter[one + 1]), counts),
                    "locked": counts / np.maximum(shorter[one + at_start], counts),
                }
            )
            kept = (left < settings.agreement) | (_share(grams, stop[before]) >= settings.agreement)
            kept &= (right < settings.agreement) | (size == settings.longest_phrase) | (stop & opens)[end - 1]
            kept &= (end > first) & ~aside[first.clip(max=len(tokens) - 1)] & ~aside[end - 1]
            kept &= ~(stop[first] & ~stop[end - 1])
            # Sentences that belong together are joined later. Here the first might be the end of the content.
            kept &= breaks[np.maximum(end - 1, first)] == breaks[first]
            yield table[kept], (starts + at_start[grams])[kept[grams]], (kept.cumsum() - 1)[grams[kept[grams]]]
            shorter = np.zeros(len(tokens) + 1)
            # That a colon or an edge is met elsewhere too says nothing of how a phrase holds together.
            shorter[starts] = counts[grams] * (telling[starts + size] > telling[starts])

    def _separation(self) -> tuple[Flags, Ints]:
        """`[phrase]`: whether it is bounded, and whether it is `APART`, `LOOSE`, `BARE` or `NOTHING`."""
        tokens, settings, first, size, words = self.tokens, self.settings, self.first, self.size, self.words
        cohesion, free, walls = (self.table[name].to_numpy() for name in ("cohesion", "free", "walls"))

        def count(flags: Flags) -> Ints:
            sums = np.append(0, np.cumsum(flags))
            return sums[first + size] - sums[first]

        last, tied, symbols = first + size - 1, self.place != INSIDE, count(tokens.kind == SYMBOL)
        odd = count((tokens.kind == SYMBOL) & ~tokens.where((PUNCTUATION | SOFT).__contains__)) > 0
        long, cohesive = words >= settings.sentence_words, cohesion >= settings.nearly_all
        sentence = long & tokens.where(str.istitle)[first] & (tokens.is_stop[last] | tokens.is_stop[last + 1])
        # Any name may stand between two commas.
        bounded = self.table.bounded.to_numpy() & (tied | (walls == 2) | long)
        bounded |= sentence & cohesive
        locked = tied & (self.table.locked.to_numpy() >= settings.nearly_all)
        solid = cohesive & ((free < 0.5) | (size >= settings.longest_phrase - 1))
        is_key = tokens.where(KEY_ENDS.__contains__)[last]

        distinctive = long | odd | (symbols - count(tokens.is_stop) > 1) | is_key | (locked & (words >= 2))
        loose = (words >= settings.sentence_words + 1) | ((words >= 2) & (locked | (solid & (walls > 0))))
        loose |= self.table.bounded.to_numpy() & (walls > 0)
        worded = np.select([bounded | (solid & distinctive), loose], [APART, LOOSE], BARE)
        # One symbol inside the text is a matter of spelling, whatever happens to stand beside it.
        spelling = ~tied & ((size == 1) | (cohesion < settings.symbol_cohesion))
        apart = odd | (count(tokens.kind == NUMBER) == 0) | ((symbols + tied > 1) & bounded)
        wordless = np.where(apart & ~spelling, APART, NOTHING)
        return bounded, np.where(self.support < settings.fewest_rows, NOTHING, np.where(words > 0, worded, wordless))

    @cached_property
    def _occurrences(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.owners, kind="stable")
        return self.places[order], np.searchsorted(self.owners[order], np.arange(len(self.table) + 1))

    @cached_property
    def depth(self) -> Floats:
        """`[phrase]`: how far into its texts it stands on average, from 0 to 1."""
        tokens, rows = self.tokens, self.tokens.row[self.places]
        return _share(self.owners, (self.places - tokens.first[rows]) / (tokens.last - tokens.first)[rows])

    def spans(self, phrase: int) -> Spans:
        """Its first occurrence in each row."""
        places, bounds = self._occurrences
        first = places[bounds[phrase] : bounds[phrase + 1]]
        first = first[np.diff(self.tokens.row[first], prepend=-1) > 0]
        return Spans(first, first + self.size[phrase])

    def text(self, phrase: int) -> str:
        return self.tokens.text(self.first[phrase], self.first[phrase] + self.size[phrase])

    def is_worded(self, phrase: int) -> bool:
        return any(map(str.isalpha, MARKUP.sub("", self.text(phrase))))

    def family(self, phrase: int) -> str:
        text = self.text(phrase)
        if self.is_worded(phrase):
            return "words without spaces" if any(map(is_unspaced, text)) else "words"
        return "stops" if text in SENTENCE_ENDS else family(text[0])


def _share(groups: Ints, values: np.ndarray) -> Floats:
    """For each group, the mean of its values."""
    return np.bincount(groups, values) / np.bincount(groups).clip(1)


def _top_share(grams: Ints, counts: Ints, neighbours: Ints, ignored: Flags) -> Floats:
    """For each gram, the share of its occurrences that have its commonest neighbour."""
    pairs = pd.factorize(grams * (neighbours.max(initial=0) + 1) + neighbours)[0]
    most = np.zeros(len(counts), dtype=np.int64)
    np.maximum.at(most, grams, np.bincount(pairs[~ignored], minlength=len(pairs))[pairs])
    return most / np.maximum(counts, 1)


class PhraseFinder(Finder):
    """The phrase with the most evidence is a seed, and is joined by the other forms of its marker."""

    def __init__(self, tokens: Tokens, classes: int) -> None:
        super().__init__(tokens, classes)
        self._grown, self._kind = cache(self._grow), cache(self._kind_of)

    def _grow(self, phrase: int) -> Phrase:
        # Between two symbols or tags stands content, which is no part of the marker.
        repeats, grow = self.repeats, self.repeats.separation[phrase] != BARE
        return grown_phrase(self.tokens, repeats.spans(phrase), grow=grow, gaps=repeats.is_worded(phrase))

    def _kind_of(self, phrase: int) -> tuple[str, bool]:
        """Its separation if it had enough other forms, and whether it has a frame. A marker's forms agree in both."""
        spans = self._grown(phrase).spans
        separation = separation_of(self.tokens, spans, len(self.texts))
        return "foreign" if separation in FOREIGN else separation, has_frame(spans.usual_text(self.tokens))

    @cached_property
    def repeats(self) -> Repeats:
        return Repeats(self.tokens)

    def propose(self, labels: Labels) -> list[Candidate]:
        settings, repeats, separation = self.settings, self.repeats, self.repeats.separation
        weights = np.array([*settings.phrase_risk_weights, 0.0])[separation]
        weights *= np.minimum(repeats.support, len(labels) - repeats.support)
        tested = associations(repeats.presence, labels, weights)
        least = np.array([0, settings.loose_excess, settings.loose_excess, np.inf])[separation]
        is_rare = (separation == BARE) & (repeats.support < settings.added_share * len(labels))
        fit = np.flatnonzero(((tested.excess > least) | (repeats.table.bounded & (separation == LOOSE))) & ~is_rare)
        rank = tested.evidence * (1 - BY_SEPARATION * separation) + BY_SIZE * repeats.size
        fit = fit[np.argsort(-rank[fit], kind="stable")]
        tried = Counter[bool]()
        found, taken = list[Candidate](), np.zeros(len(self.tokens), dtype=bool)
        for seed in fit[(tested.evidence >= tested.threshold)[fit]][: settings.most_seeds].tolist():
            spans = repeats.spans(seed)
            if len(found) == settings.most_phrases or (taken[spans.first] | taken[spans.stop - 1]).mean() > 0.5:
                continue
            # A class's own words are many and strong, and must not use up the tries of its phrases.
            tried[separation[seed] == BARE] += 1
            if tried[separation[seed] == BARE] > settings.phrases_tried:
                continue
            is_content = self._kind(seed)[0] in ("woven", "whole")
            forms = [seed] if is_content else self._forms(seed, fit, tested)
            for form in forms:
                taken[repeats.spans(form).first[:, None] + np.arange(repeats.size[form])] = True
            if candidate := self._candidate(forms, tested.threshold[seed], labels):
                found.append(candidate)
        return found

    def parts(self) -> Iterator[Part]:
        def marker(phrase: int) -> Marker:
            return phrase_marker(self.tokens, [self._grown(phrase)], gaps=repeats.is_worded(phrase))

        repeats, few = self.repeats, self.settings.few * len(self.texts)
        fit = np.flatnonzero((repeats.separation == APART) & (repeats.words > 0) & (repeats.support > few))
        for phrase in fit[np.argsort(-repeats.size[fit], kind="stable")][: self.settings.most_seeds].tolist():
            values = np.zeros(len(self.texts), dtype=np.int64)
            values[self.tokens.row[repeats.spans(phrase).first]] = 1
            yield Part(values, partial(marker, phrase))

    def _forms(self, seed: int, fit: Ints, tested: Associations) -> list[int]:
        """The seed and the other forms of its marker: like it, about as common, at its place, and in other rows."""
        settings, repeats, separation = self.settings, self.repeats, self.repeats.separation
        ratio = tested.recall[fit] / tested.recall[seed]
        like = (repeats.place[fit] == repeats.place[seed]) & (tested.evidence[fit] > settings.form_evidence)
        like &= (ratio > settings.form_ratio) & (ratio < 2)
        like &= separation[fit] <= max(separation[seed], LOOSE)
        like &= np.abs(repeats.depth[fit] - repeats.depth[seed]) < settings.form_distance
        forms = self._exclusive([seed, *fit[like][: settings.forms_tried].tolist()])
        # A marker covers each of its classes about as well. A class's own stock phrases cover far less of it.
        cover = np.bincount(tested.label[forms], tested.recall[forms])[tested.label[forms]]
        # Some phrases are in a few rows of one class by luck. Only forms that cover it are vouched for by each other.
        is_sure = (cover > 0.5) | (tested.evidence[forms] >= settings.retest_share * tested.threshold[seed])
        return np.array(forms)[is_sure & (cover >= settings.form_cover * cover[0])].tolist()

    def _exclusive(self, phrases: list[int]) -> list[int]:
        """The first, and those of its family that keep out of the rows of the ones before."""
        settings, repeats, forms, used = self.settings, self.repeats, list[int](), np.zeros(len(self.texts), dtype=bool)
        by_phrase, covered = repeats.by_phrase, 0
        for phrase in phrases:
            rows = by_phrase.indices[by_phrase.indptr[phrase] : by_phrase.indptr[phrase + 1]]
            keeps_out = used[rows].sum() <= settings.exceptions * min(len(rows), covered)
            if (
                not keeps_out
                or len(forms) == settings.most_forms
                or repeats.family(phrase) != repeats.family(phrases[0])
            ):
                continue
            if self._kind(phrase) == self._kind(phrases[0]):
                forms.append(phrase)
                used[rows] = True
                covered = int(used.sum())
        return forms

    def _candidate(self, forms: list[int], threshold: float, labels: Labels) -> Candidate | None:
        """None if it is too weak for its separation even in these rows, which spares the making of its pattern."""
        settings, repeats, is_worded = self.settings, self.repeats, self.repeats.is_worded(forms[0])
        spans, values = list(map(repeats.spans, forms)), np.zeros(len(self.texts), dtype=np.int64)
        for at, each in reversed(list(enumerate(spans, start=1))):
            values[self.tokens.row[each.first]] = at
        table = labels.table(values)
        excess, rates = labels.excess(table).clip(0).sum(axis=0).max(), labels.rates(table[1:])
        is_telling = rates.max(axis=1).sum() >= settings.word_precision * rates.sum()
        is_telling &= (values > 0).mean() >= settings.suspect_coverage
        if excess < settings.least_excess and not is_telling:
            return None

        tokens, seed = self.tokens, self._grown(forms[0]).spans
        separation, text = separation_of(tokens, seed, int((values > 0).sum())), seed.usual_text(tokens)
        is_line = (tokens.ends_line[seed.first - 1] & tokens.ends_line[seed.stop]).mean() > settings.most
        is_sparse = len(forms) > 1 and rates[0].max() < 0.5 and (values > 0).mean() < settings.few
        if is_sparse and is_worded and not (is_line or has_frame(text)):
            separation = "woven"  # A small class has several stock sentences.
        is_regular = excess >= settings.flawless - settings.stray
        if separation in ("woven", "whole") and not is_regular:
            return None
        marker = phrase_marker(tokens, list(map(self._grown, forms)), gaps=is_worded)
        # One word that many of a class's texts start with may be its verb; a frame inside a line may be a quotation.
        is_verb = text.isalpha() and repeats.words[forms[0]] < 2 and not is_regular
        is_quotation = has_frame(text) and excess < settings.leak_reliability
        if separation == "woven" or (separation == "added" and (is_verb or is_quotation)):
            marker = replace(marker, in_content=True)
        if separation == "woven" and is_bag_of_words(tokens):
            separation = "ordinary"  # No sentence vouches for it, so a word that is never wrong is a leak.
        if repeats.text(forms[0]) in PUNCTUATION | SENTENCE_ENDS:
            priority = settings.priorities.everyday_mark
        elif marker.in_content:
            priority = settings.priorities.word
        else:
            priority = settings.priorities.plain_phrase if separation == "added" else settings.priorities.phrase
        return Candidate(marker, "template" if is_worded else "form", threshold, separation, priority)
