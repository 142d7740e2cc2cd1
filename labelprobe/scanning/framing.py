"""Write down a marker that was seen in the sample as a pattern, which finds it in any text."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from labelprobe.scanning.characters import AFTER_WORD, ALNUM, BEFORE_WORD, LETTER, PAIRS, is_alnum, quoted
from labelprobe.scanning.growing import (
    FIELD_ENDS,
    Atom,
    block,
    names_to_edge,
    token_pattern,
    walk,
    within_field,
    without_content,
)
from labelprobe.scanning.kinds import is_prose_mark
from labelprobe.scanning.markers import Side
from labelprobe.scanning.patterns import AT_END, AT_START, PatternMarker, repeats, surroundings
from labelprobe.scanning.tokens import BREAK, EDGE, NUMBER, Flags, Ints, Tokens

CHECKED = 150
STRAY = 0.03  # The share of rows in which content may happen to look like the marker.
STOCK_PHRASE = 0.03  # Plain words on a smaller share of the rows are how a small class puts things.
CLAUSE_ENDS = frozenset(",;.!?，；。！？")


class Seen(NamedTuple):
    """Spans of tokens, at most one in a row."""

    first: Ints
    stop: Ints

    def take(self, which: np.ndarray) -> "Seen":
        return Seen(self.first[which], self.stop[which])

    def widened(self, left: Sequence[Atom], right: Sequence[Atom]) -> "Seen":
        return Seen(left[-1].ends + 1 if left else self.first, right[-1].ends if right else self.stop)


def _joined(left: Sequence[Atom], middle: str, right: Sequence[Atom]) -> str:
    return "".join(atom.pattern for atom in reversed(left)) + middle + "".join(atom.pattern for atom in right)


def _span_pattern(tokens: Tokens, seen: Seen) -> str:
    """For spans that have one plain form."""
    return "".join(
        " " * bool(at and tokens.spaced[seen.first[0] + at]) + token_pattern(tokens, seen.first + at)[0]
        for at in range(seen.stop[0] - seen.first[0])
    )


def phrase_marker(tokens: Tokens, forms: Sequence[Seen], *, grow: bool, gaps: bool) -> PatternMarker:
    """A marker whose forms are whole phrases, each grown to its own extent."""
    variants, grown, sizes = list[str](), list[Seen](), list[float]()
    needles = list[str]()
    for seen in forms:
        sides = (seen.first - 1, -1), (seen.stop, 1)
        left, right = (
            [] if not grow else block(tokens, *side) if gaps else walk(tokens, *side, gaps=False) for side in sides
        )
        left, right = without_content(tokens, left, right, tokens.text(seen.first[0], seen.stop[0]))
        core = _span_pattern(tokens, seen)
        if grow and gaps:
            span = seen.widened(left, right)
            opening, closing = (names_to_edge(tokens, *span, step) for step in (-1, 1))
            if closing and not (left or right) and seen.stop[0] - seen.first[0] > 1:
                # Credits are typed by hand, and agree in little but their first two words.
                first, second = (token_pattern(tokens, seen.first + at)[0] for at in (0, 1))
                core = f"{first}{' ' * bool(tokens.spaced[seen.first[0] + 1])}(?i:{second})"
                seen = Seen(seen.first, seen.first + 2)
            left, right = left + opening, right + closing
        variants.append(_joined(left, core, right))
        fixed = [token_pattern(tokens, seen.first + at)[1] for at in range(seen.stop[0] - seen.first[0])]
        needles.append(max(fixed, key=len))
        grown.append(seen.widened(left, right))
        sizes.append(float(np.mean(grown[-1].stop - grown[-1].first)))
    variants = list(dict.fromkeys(variants[at] for at in np.argsort(-np.array(sizes), kind="stable")))
    seen = Seen(*map(np.concatenate, zip(*grown, strict=True)))
    seen = seen.take(np.unique(tokens.row[seen.first], return_index=True)[1])
    marker = _placed(tokens, seen, seen, f"(?P<value>{'|'.join(variants)})")
    is_rare = len(seen.first) < len(tokens.texts) / 2
    in_content = any(
        marker.side == "inside"
        or (gaps and is_rare and len(each.first) < STOCK_PHRASE * len(tokens.texts))
        or (gaps and _opens_or_closes_a_sentence(tokens, each, marker.side))
        for each in grown
        if not _is_set_apart(tokens, each)
    )
    names = [quoted(_sketch(tokens, each), 90 // min(len(grown), 2)) for each in grown]
    names = list(dict.fromkeys(names))
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    listed = f"wording like {listed}" if any("\\d" in each or "[^" in each for each in variants) else listed
    marker = replace(marker, needles=tuple(dict.fromkeys(needles)) if all(needles) else ())
    return replace(marker, variants=tuple(variants), description=listed + _where(marker), in_content=in_content)


def slot_marker(tokens: Tokens, seen: Seen, usual: Flags | None, names: Sequence[str] = ()) -> PatternMarker:
    """A marker whose forms fill one frame. `usual` says which spans have values to list; numbers and codes have none.

    `names` has a pattern for each class's name. A slot that holds some of them may hold any.
    """
    if recurring := usual is not None:
        seen = _whole_values(tokens, seen)
    left, right = walk(tokens, seen.first - 1, -1), walk(tokens, seen.stop, 1)
    keyed = any(atom.text in (":", "=", "：") for atom in left[:3])
    left, right = within_field(left, keyed), within_field(right, keyed)
    if left and right and all(side[-1].text in FIELD_ENDS | {",", "，"} for side in (left, right)):
        left = left[:-1]
    left, right = without_content(tokens, left, right, "")
    whole = seen.widened(left, right)
    values = Counter(map(tokens.text, seen.first.tolist(), seen.stop.tolist()))
    forms = seen.take(usual) if usual is not None and usual.any() else seen
    shapes = {re.sub(r"\d+", r"\\d+", re.escape(each)) for each in set(map(tokens.text, *forms))}
    known = sorted(shapes, key=lambda each: (-len(each), each))
    coded = (tokens.kind[seen.first] == NUMBER).mean() > 0.5 and (seen.stop - seen.first == 1).all()
    word = rf"{ALNUM}+(?:[-_./]{ALNUM}+)*" if recurring and not coded else rf"{ALNUM}+(?:\.\d+)?"
    keyed = any(atom.text.isalpha() for atom in left + right)
    closed = [
        bool(side) or (tokens.kind[at] <= BREAK).mean() > 0.9
        for side, at in ((left, seen.first - 1), (right, seen.stop))
    ]
    listed = known if recurring or len(known) < 4 else []
    is_named = 2 * sum(any(re.fullmatch(name, each) for name in names) for each in values) > len(values)
    if listed and is_named:
        listed = [*sorted(names, key=len, reverse=True), *listed]
    # Content has brackets too, so brackets alone do not vouch for a value that no row had in them.
    is_open = keyed or bool(left and right and (coded or not listed))
    if is_open and all(closed) and not coded:
        value = _any_filling(values, left, right)
    else:
        value = "|".join(listed + [word] * (is_open or not listed))
    pattern, again = (_joined(left, f"(?P<value>{each})", right) for each in (value, "|".join(listed) or word))
    marker = _placed(tokens, whole, seen, pattern, again)
    at = int(np.argmax((whole.stop - whole.first) == np.sort(whole.stop - whole.first)[len(whole.first) // 2]))
    text = tokens.texts[tokens.row[seen.first[at]]]
    edges = (
        tokens.start[whole.first[at]],
        tokens.start[seen.first[at]],
        tokens.end[seen.stop[at] - 1],
        tokens.end[whole.stop[at] - 1],
    )
    frame = text[edges[0] : edges[1]], text[edges[2] : edges[3]]
    examples = ", ".join(quoted(each, 40) for each, _ in values.most_common(3)) + (", …" if len(values) > 3 else "")
    framed = f"the slot {quoted(frame[0][-50:] + '…' + frame[1][:30], 90)}" if any(frame) else "the wording"
    is_bare = not (is_named or coded or _is_set_apart(tokens, whole)) and any(map(str.isalpha, "".join(values)))
    in_content = is_bare and marker.side != "inside" and _opens_or_closes_a_sentence(tokens, whole, marker.side)
    return replace(marker, frame=frame, description=f"{framed}{_where(marker)} ({examples})", in_content=in_content)


def _any_filling(values: Collection[str], left: Sequence[Atom], right: Sequence[Atom]) -> str:
    """So that a frame is still found when a live system puts something new in it.

    It has no clause or sentence mark that the values lack, and does not run over the start of another frame.
    """
    marks = "".join(sorted(CLAUSE_ENDS - set("".join(values))))
    character = rf"[^\r\n{re.escape(marks)}]"
    if left:
        character = rf"(?:(?! ?{_joined(left, '', [])}){character})"
    filling = f"{character}{{0,{2 * max(map(len, values)) + 20}}}" + "?" * bool(right)
    return filling if left else f"(?m:^){filling}"


def _where(marker: PatternMarker) -> str:
    if marker.side == "start" and marker.pattern.startswith(AT_START):
        return " at the start"
    return " at the end" if marker.side == "end" and marker.pattern.endswith(AT_END) else ""


def _opens_or_closes_a_sentence(tokens: Tokens, seen: Seen, side: Side) -> bool:
    """Whether the texts start with a capital, or end with a stop, and would not without these spans."""
    others = np.setdiff1d(np.arange(len(tokens.texts)), tokens.row[seen.first])
    rows = others if len(others) >= len(tokens.texts) / 4 else np.arange(len(tokens.texts))
    if side == "start":
        whole, rest = (tokens.is_capitalised[places].mean() for places in (tokens.first[rows] + 1, seen.stop))
    else:
        whole, rest = (tokens.is_stop[places].mean() for places in (tokens.last[rows] - 1, seen.first - 1))
    return bool(whole > 0.5 and rest < whole / 2)


def _is_set_apart(tokens: Tokens, seen: Seen) -> bool:
    """Whether it could not pass for running text: it is a line, a sentence, a code, or has a symbol or brackets."""
    if ((tokens.kind[seen.first - 1] <= BREAK) & (tokens.kind[seen.stop] <= BREAK)).mean() > 0.9:
        return True
    text = _sketch(tokens, seen)
    is_worded = any(map(str.isalnum, text))
    if is_worded and (
        PAIRS.get(text[0], "\0") in text or re.search(rf"[:=：]|&#?\w+;|\d[{LETTER}]|[{LETTER}]\d", text)
    ):
        return True
    if not all(each.isalnum() or each.isspace() or is_prose_mark(each) for each in text.lstrip("#@" * is_worded)):
        return True
    walls = (tokens.hard[seen.first - 1] | tokens.hard[seen.first]) & (
        tokens.hard[seen.stop] | tokens.hard[seen.stop - 1]
    )
    is_sentence = np.median(tokens.worth(seen.first, seen.stop)) >= 3 or (text[0].isupper() and " " in text)
    return bool((is_worded and text[0] in "#@") or (is_sentence and walls.mean() > 0.9))


def _whole_values(tokens: Tokens, seen: Seen) -> Seen:
    """Where values have no common frame on one side, each may go on by itself."""
    first, stop = seen.first.copy(), seen.stop.copy()
    keys = tokens.key(first, stop)
    for step, places in ((-1, seen.first - 1), (1, seen.stop)):
        if walk(tokens, places, step, gaps=False):
            continue
        for key in np.unique(keys)[:200]:
            own = keys == key
            atoms = walk(tokens, places[own], step, gaps=False) if own.sum() > 3 else []
            atoms = without_content(tokens, atoms, [], "")[0] if step < 0 else atoms
            if atoms:
                (first if step < 0 else stop)[own] = atoms[-1].ends + (step < 0)
    # What they all run into is the frame.
    for ends, step in ((first, 1), (stop, -1)):
        while True:
            outermost = tokens.plain[ends - (step < 0)]
            shared = (outermost == np.bincount(outermost).argmax()) & (stop - first > 1)
            if shared.mean() < 0.9:
                break
            ends += step * shared
    return Seen(first, stop)


def _sketch(tokens: Tokens, seen: Seen) -> str:
    return Counter(map(tokens.text, seen.first[:50].tolist(), seen.stop[:50].tolist())).most_common(1)[0][0]


def _placed(tokens: Tokens, whole: Seen, value: Seen, pattern: str, known: str = "") -> PatternMarker:
    """Tie the pattern to the place of these spans, with what more it needs to find them and no others.

    `known` is the pattern with only the values that were seen, if it allows others.
    """
    rows = tokens.row[whole.first]
    marked = [
        (tokens.texts[row], (start, end))
        for row, start, end in zip(
            rows[:CHECKED].tolist(),
            tokens.start[whole.first].tolist(),
            tokens.end[whole.stop - 1].tolist(),
            strict=False,
        )
    ]
    around = [(text[:start], text[end:]) for text, (start, end) in marked]
    others = [tokens.texts[row] for row in np.setdiff1d(np.arange(len(tokens.texts)), rows)[:CHECKED]]
    sketch = [tokens.text(whole.first[at], whole.stop[at]) for at in range(min(len(rows), CHECKED))]
    guards = [
        guard
        if any(is_alnum(each[at]) for each in sketch)
        and not any(_touches(pair, each, at) for pair, each in zip(around, sketch, strict=True))
        else ""
        for guard, at in ((BEFORE_WORD, 0), (AFTER_WORD, -1))
    ]
    if not all(is_alnum(each[0]) for each in sketch):
        guards[0] = guards[0] and f"(?:{BEFORE_WORD}|{AFTER_WORD})"
    if not all(is_alnum(each[-1]) for each in sketch):
        guards[1] = guards[1] and f"(?:{BEFORE_WORD}|{AFTER_WORD})"
    is_apart = _is_set_apart(tokens, whole)
    if is_apart and re.match(r"(?:\(\?P<value>)?[A-Z][a-z]", pattern) and all(each[:2].istitle() for each in sketch):
        guards[0] = ""  # Its capital shows where it starts, also where it is stuck to the text before.
    core = f"(?P<frame>{guards[0]}{pattern}{guards[1]})"
    # A bare word beside itself may be the content's own last word.
    again = f"(?P<frame>{guards[0]}{known or pattern}{guards[1]})" if is_apart else ""
    runs = [[span, *(each.span("frame") for each in repeats(again, text, span))] for text, span in marked]
    if 2 * sum(
        len({text[slice(*span)] for span in run}) > 1 for (text, _), run in zip(marked, runs, strict=True)
    ) > len(runs):
        again = ""  # It is one item of a list.
    elif again:
        around = [(text[: min(run)[0]], text[max(run)[1] :]) for (text, _), run in zip(marked, runs, strict=True)]
    side, margins, flush = surroundings(around, others)
    wanted = {
        row: (start, end)
        for row, start, end in zip(
            rows.tolist(), tokens.start[value.first].tolist(), tokens.end[value.stop - 1].tolist(), strict=True
        )
    }
    checked = sorted({*range(0, len(tokens.texts), max(1, len(tokens.texts) // CHECKED)), *rows[:40].tolist()})

    def is_right(marker: PatternMarker, row: int) -> bool:
        text = tokens.texts[row]
        spans = marker.spans(text, frame=False)
        if row not in wanted:
            return not spans
        if _where(marker):  # What was seen elsewhere in this row is then the content's.
            return bool(spans)
        own = replace(marker, again="").spans(text, frame=False) if len(spans) > 1 else spans
        is_alone = len(own) == 1 or (is_apart and len({text[slice(*span)] for span in own}) == 1)
        return wanted[row] in spans and is_alone

    best, most = None, -1
    for (before, after), occurrence in product(_contexts(tokens, whole, side, is_apart), (None, -1, 0, 1, -2)):
        marker = PatternMarker(
            pattern=before + core + after, occurrence=occurrence, margins=margins, side=side, flush=flush, again=again
        )
        right = sum(is_right(marker, row) for row in checked)
        is_looser = occurrence is not None or (best is not None and _where(best) and not _where(marker))
        if right > most + (STRAY * len(checked) if is_looser else 0):
            best, most = marker, right
        if most == len(checked):
            break
    assert best
    return best


def _touches(around: tuple[str, str], text: str, at: int) -> bool:
    return bool(is_alnum(text[at]) and is_alnum(around[1][:1] if at else around[0][-1:]))


def _contexts(tokens: Tokens, whole: Seen, side: Side, is_apart: bool) -> list[tuple[str, str]]:
    """What may be asked to stand before and after the frame: its edge and its line first, then the least else."""
    before, after = list[str](), list[str]()
    for options, places, step in ((before, whole.first - 1, -1), (after, whole.stop, 1)):
        is_edge = side == ("start" if step < 0 else "end")
        if is_edge:
            options.append(AT_START if step < 0 else AT_END)
            if not is_apart:  # The same words anywhere else are content.
                continue
        if (tokens.kind[places] <= BREAK).mean() > 0.9:
            options.append("(?m:^)" if step < 0 else r"(?=\r?\n|\Z)")
        options.append("")
        if not is_edge and (atoms := walk(tokens, places, step, gaps=False, lines=True)):
            reached = len(atoms) <= 12 and bool((tokens.kind[atoms[-1].ends] == EDGE).mean() > 0.9)
            if step < 0:
                options.append(r"\A" * reached + _joined(atoms[:12], "", []))
            else:
                options.append("(?=" + _joined([], "", atoms[:12]) + r"\Z" * reached + ")")
    return sorted(product(before, after), key=lambda pair: before.index(pair[0]) + after.index(pair[1]))
