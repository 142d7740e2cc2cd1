"""Separation: how far a marker stands from the content. It is judged from the texts alone, without their labels."""

import re
from typing import Literal

import numpy as np

from labelprobe.scanning.characters import LETTER, PAIRS, is_prose_mark
from labelprobe.scanning.tokens import EDGE, Spans, Tokens

# From far to near:
#   apart     a frame, a line or sentence of its own, a tag, white space, an odd character
#   column    a cell of its own, which may be a fair input
#   added     plain words that the text reads as well without; an affix; a number in a recurring frame
#   style     length, letter case, final punctuation, signs such as "$" or "’"
#   named     a class's name, or one of a few plain words at an edge, as "Who" and "Where" are in questions
#   ordinary  everyday punctuation, capitals or another script, in running text
#   woven     words that belong to their sentence
#   whole     so much of the text that nothing would be left without it
Separation = Literal["apart", "column", "added", "style", "named", "ordinary", "woven", "whole"]
FOREIGN = ("apart", "column", "added")  # What is no part of the content.

CODE = re.compile(rf"\A[#@]|[:=：]|&#?\w+;|\d[{LETTER}]|[{LETTER}]\d")
TAG = re.compile(r"[#@]\w+")
LEAST_RATIO = 20  # A word may be so many times as common in one class as in the others, by its topic alone.
FLAT = 0.01  # Neighbours that meet by chance less often than this are all rare, and too few to be compared.


def separation_of(tokens: Tokens, spans: Spans, rows: int) -> Separation:
    """Of one form of a phrase, whose forms are in so many `rows` together."""
    settings, text, (first, stop) = tokens.settings, spans.usual_text(tokens), spans
    if not any(map(str.isalnum, text)):
        return "style" if all(is_prose_mark(each) or each == " " for each in text) else "apart"
    if ((tokens.kind[first - 1] == EDGE) & (tokens.kind[stop] == EDGE)).mean() > 0.5:
        return "whole"
    is_fixed = spans.texts(tokens).count(text) > settings.most * len(first)
    # Inside a line, what has a frame may be a heading or a quotation.
    has_place = max(tokens.ends_line[first - 1].mean(), tokens.ends_line[stop].mean()) > settings.most
    # A code that is always the same, such as "401k", is a word like any other unless it keeps to one place.
    is_word = is_fixed and text.replace(" ", "").isalnum() and not (has_place and _keeps_to_its_place(tokens, spans))
    if (has_frame(text) and not is_word) or _is_a_line_or_sentence(tokens, spans):
        is_tag = is_fixed and (PAIRS.get(text[0]) == text[-1] or TAG.fullmatch(text))
        return "apart" if has_place or is_tag else "added"
    fewest = settings.suspect_coverage * len(tokens.texts)
    if len(first) < fewest or rows < settings.added_share * len(tokens.texts) or _is_a_list_item(tokens, spans):
        return "woven"
    if _is_stuck_on(tokens, spans):
        return "added"
    words = np.median(tokens.word_count(*spans))
    if words < 2 and is_bag_of_words(tokens):
        return "woven"
    # An adjective can be cut out too, and may be the topic of a small class.
    is_common = words >= settings.sentence_words or rows >= settings.added_word_share * len(tokens.texts)
    return "added" if is_common and _insertion_distance(tokens, spans) < settings.insertion_distance else "woven"


def is_bag_of_words(tokens: Tokens) -> bool:
    """Where words do not choose their neighbours, any word looks as if it had been put in."""
    return tokens.word_order < tokens.settings.word_order


def has_frame(text: str) -> bool:
    """Whether it is a code, or has a key, brackets or a symbol that running text lacks."""
    if not all(each.isalnum() or each.isspace() or is_prose_mark(each) for each in text):
        return True
    return any(map(str.isalnum, text)) and bool(PAIRS.get(text[0], "\0") in text or CODE.search(text))


def is_set_apart(tokens: Tokens, spans: Spans) -> bool:
    """Whether a mend can tell where it starts and ends: it is a line or a clause, or has a frame."""
    settings, (first, stop), text = tokens.settings, spans, spans.usual_text(tokens)
    if (tokens.ends_line[first - 1] & tokens.ends_line[stop]).mean() > settings.nearly_all or has_frame(text):
        return True
    bounded = (tokens.hard[first - 1] | tokens.hard[first]) & (tokens.hard[stop] | tokens.hard[stop - 1])
    is_clause = np.median(tokens.word_count(*spans)) >= settings.sentence_words or (text[0].isupper() and " " in text)
    return bool(is_clause and bounded.mean() > settings.nearly_all)


def _is_a_line_or_sentence(tokens: Tokens, spans: Spans) -> bool:
    first, stop = spans
    line = tokens.ends_line[first - 1] & tokens.ends_line[stop]
    # The text before it may lack its stop. A capital then opens a sentence, unless it is that of a name, or "I".
    has_capital = tokens.is_titled[first] & ~tokens.is_capitalised[first + 1]
    opens = tokens.is_stop[first - 1] | tokens.ends_line[first - 1] | has_capital
    closes = tokens.is_stop[stop - 1] | tokens.is_stop[stop] | tokens.ends_line[stop]
    is_sentence = opens & closes & (tokens.word_count(first, stop) >= 2)
    return bool((line | is_sentence).mean() > tokens.settings.nearly_all)


def _is_a_list_item(tokens: Tokens, spans: Spans) -> bool:
    """Whether it ends at a comma in texts that are lists, such as keywords. Any item can be cut out of a list."""
    commas, words = tokens.is_comma, tokens.word_count(tokens.first, tokens.last).sum()
    is_list = tokens.settings.list_item_words * commas.sum() > words
    return bool(is_list and (commas[spans.stop - 1] | commas[spans.stop] | commas[spans.first - 1]).mean() > 0.5)


def _keeps_to_its_place(tokens: Tokens, spans: Spans) -> bool:
    """Whether few other texts have its wording somewhere else."""
    text = spans.usual_text(tokens)
    return tokens.settings.most * sum(text in each for each in tokens.texts) <= len(spans.first)


def _is_stuck_on(tokens: Tokens, spans: Spans) -> bool:
    """Whether it stands before or after a text or a sentence that is whole without it."""
    settings, (first, stop) = tokens.settings, spans
    after_a_stop = tokens.is_stop[first - 1] | tokens.ends_line[first - 1]
    if (after_a_stop & (tokens.is_comma[stop - 1] | tokens.is_comma[stop])).mean() > settings.most:
        return True
    others = np.setdiff1d(np.arange(len(tokens.texts)), tokens.row[first])
    is_phrase = np.median(tokens.word_count(first, stop)) >= 2
    for outer, inner, usual, is_proper in (
        (first - 1, stop, tokens.first[others] + 1, tokens.is_capitalised),
        (stop, first - 1, tokens.last[others] - 1, tokens.is_stop),
    ):
        if not len(others) or (tokens.kind[outer] == EDGE).mean() < settings.nearly_all:
            continue
        if not _keeps_to_its_place(tokens, spans):
            return False
        if (proper := is_proper[usual].mean()) > 0.5:
            # One word with a capital, before another, may be a verb before a name.
            is_verb = not is_phrase and is_proper[first].mean() > 0.5
            return bool(is_proper[inner].mean() > proper / 2 and not is_verb)
        # Without capitals or stops, only the words can show that a text starts or ends there.
        seen, expected = (
            np.bincount(tokens.folded[at], minlength=len(tokens.words)) / len(at) for at in (inner, usual)
        )
        return bool(is_phrase and np.minimum(seen, LEAST_RATIO * expected).sum() > settings.edge_overlap)
    return False


def _insertion_distance(tokens: Tokens, spans: Spans) -> float:
    """How unusually the text reads with these spans cut out, from 0 to 1.

    Words that were put in leave two neighbours that follow one another as they do elsewhere. Words that belong there
    choose their own neighbours. So the tokens on one side are compared with those that the tokens on the other side
    have next to them elsewhere, by the squared distance of the two distributions. Both directions count, but next to
    a stop or an edge only the nearer: a class may open its sentences in its own way.
    """
    words, size, (first, stop) = tokens.folded, len(tokens.words), spans
    is_bound, distances = tokens.is_stop | tokens.ends_line, []
    start, end = np.zeros((2, len(tokens.texts)), dtype=np.int64)
    start[tokens.row[first]], end[tokens.row[first]] = first, stop
    for step, given_at, beside_at in ((1, first - 1, stop), (-1, stop, first - 1)):
        near, far = words[given_at], words[beside_at]
        places = np.flatnonzero(np.bincount(near, minlength=size).astype(bool)[words])
        rows = tokens.row[places]
        kept = places != (tokens.last if step > 0 else tokens.first)[rows]
        kept &= (np.maximum(places, places + step) < start[rows]) | (np.minimum(places, places + step) >= end[rows])
        places = places[kept]
        if not is_bound[beside_at].any():  # It was put inside sentences only.
            places = places[~is_bound[places + step]]
        given, beside = words[places], words[places + step]
        known = np.bincount(given, minlength=size)
        near, far = near[known[near] > 0], far[known[near] > 0]
        if (count := len(near)) < tokens.settings.fewest_to_generalise:
            distances.append(1.0)
            continue
        weights = (np.bincount(near, minlength=size) / known.clip(1) / count)[given]
        expected, seen = np.bincount(beside, weights, size), np.bincount(far, minlength=size)
        # No token is paired with itself, or few rows would seem to differ.
        alike = seen @ (seen - 1) / (count * (count - 1)) + expected @ expected - weights @ weights
        distances.append((alike - 2 * expected @ seen / count) / (alike + FLAT))
    is_placed = max(is_bound[side].mean() for side in (first - 1, stop)) > tokens.settings.most
    return float(min(distances) if is_placed else np.mean(distances))
