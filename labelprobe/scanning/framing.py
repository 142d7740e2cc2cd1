"""Write down a marker that was seen in the sample as a pattern, which finds it in any text."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from labelprobe.scanning.characters import AFTER_WORD, ALNUM, BEFORE_WORD, is_alnum, quoted
from labelprobe.scanning.growing import FIELD_ENDS, Atom, block, token_pattern, walk, within_field, without_content
from labelprobe.scanning.markers import Side
from labelprobe.scanning.patterns import PatternMarker, surroundings
from labelprobe.scanning.tokens import BREAK, EDGE, NUMBER, Ints, Tokens

CHECKED = 150
WHERE = {"start": " at the start", "end": " at the end", "inside": ""}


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
        variants.append(_joined(left, _span_pattern(tokens, seen), right))
        fixed = [token_pattern(tokens, seen.first + at)[1] for at in range(seen.stop[0] - seen.first[0])]
        needles.append(max(fixed, key=len))
        grown.append(seen.widened(left, right))
        sizes.append(float(np.mean(grown[-1].stop - grown[-1].first)))
    variants = list(dict.fromkeys(variants[at] for at in np.argsort(-np.array(sizes), kind="stable")))
    seen = Seen(*map(np.concatenate, zip(*grown, strict=True)))
    seen = seen.take(np.unique(tokens.row[seen.first], return_index=True)[1])
    marker = _placed(tokens, seen, seen, f"(?P<value>{'|'.join(variants)})")
    names = [quoted(_sketch(tokens, each), 90 // min(len(grown), 2)) for each in grown]
    names = list(dict.fromkeys(names))
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    listed = f"wording like {listed}" if any("\\d" in each or "[^" in each for each in variants) else listed
    marker = replace(marker, needles=tuple(dict.fromkeys(needles)) if all(needles) else ())
    return replace(marker, variants=tuple(variants), description=listed + WHERE[marker.side])


def slot_marker(tokens: Tokens, seen: Seen, recurring: bool) -> PatternMarker:
    """A marker whose forms fill one frame. `recurring` values can be listed; others are numbers or codes."""
    if recurring:
        seen = _whole_values(tokens, seen)
    left, right = walk(tokens, seen.first - 1, -1), walk(tokens, seen.stop, 1)
    keyed = any(atom.text in (":", "=", "：") for atom in left[:3])
    left, right = within_field(left, keyed), within_field(right, keyed)
    if left and right and all(side[-1].text in FIELD_ENDS | {",", "，"} for side in (left, right)):
        left = left[:-1]
    left, right = without_content(tokens, left, right, "")
    whole = seen.widened(left, right)
    values = Counter(map(tokens.text, seen.first.tolist(), seen.stop.tolist()))
    known = sorted({re.sub(r"\d+", r"\\d+", re.escape(each)) for each in values}, key=lambda each: (-len(each), each))
    coded = (tokens.kind[seen.first] == NUMBER).mean() > 0.5 and (seen.stop - seen.first == 1).all()
    word = rf"{ALNUM}+(?:[-_./]{ALNUM}+)*" if recurring and not coded else rf"{ALNUM}+(?:\.\d+)?"
    named = any(atom.text.isalpha() for atom in left + right) or bool(left and right)
    closed = [
        bool(side) or (tokens.kind[at] <= BREAK).mean() > 0.9
        for side, at in ((left, seen.first - 1), (right, seen.stop))
    ]
    listed = known if recurring or len(known) < 4 else []
    if named and all(closed) and not coded:
        # Any filling, so that the frame is still found when a live system puts something new in it.
        value = rf"[^\r\n]{{0,{2 * max(map(len, values)) + 20}}}" + ("?" if right else "")
        value = value if left else f"(?m:^){value}"
    else:
        value = "|".join(listed + [word] * (named or not listed))
    marker = _placed(tokens, whole, seen, _joined(left, f"(?P<value>{value})", right))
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
    return replace(marker, frame=frame, description=f"{framed}{WHERE[marker.side]} ({examples})")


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


def _placed(tokens: Tokens, whole: Seen, value: Seen, pattern: str) -> PatternMarker:
    """Add no more context to the pattern than it needs to find these spans and no others."""
    rows = tokens.row[whole.first]
    starts, ends = tokens.start[whole.first], tokens.end[whole.stop - 1]
    around = [
        (tokens.texts[row][:start], tokens.texts[row][end:])
        for row, start, end in zip(rows[:CHECKED], starts, ends, strict=False)
    ]
    others = [tokens.texts[row] for row in np.setdiff1d(np.arange(len(tokens.texts)), rows)[:CHECKED]]
    side, margins, flush = surroundings(around, others)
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
    core = f"(?P<frame>{guards[0]}{pattern}{guards[1]})"
    wanted = {
        row: [(start, end)]
        for row, start, end in zip(
            rows.tolist(), tokens.start[value.first].tolist(), tokens.end[value.stop - 1].tolist(), strict=True
        )
    }
    checked = sorted({*range(0, len(tokens.texts), max(1, len(tokens.texts) // CHECKED)), *rows[:40].tolist()})
    best, most = None, -1
    for (before, after), occurrence in product(_contexts(tokens, whole, side), (None, -1, 0, 1, -2)):
        marker = PatternMarker(
            pattern=before + core + after, occurrence=occurrence, margins=margins, side=side, flush=flush
        )
        right = sum(marker.spans(tokens.texts[row], frame=False) == wanted.get(row, []) for row in checked)
        if right > most + (0.03 * len(checked) if occurrence is not None else 0):
            best, most = marker, right
        if most == len(checked):
            break
    assert best
    return best


def _touches(around: tuple[str, str], text: str, at: int) -> bool:
    return bool(is_alnum(text[at]) and is_alnum(around[1][:1] if at else around[0][-1:]))


def _contexts(tokens: Tokens, whole: Seen, side: Side) -> list[tuple[str, str]]:
    """What may be asked to stand before and after the frame, from least to most."""
    before, after = [""], [""]
    for options, places, step in ((before, whole.first - 1, -1), (after, whole.stop, 1)):
        atoms = walk(tokens, places, step, gaps=False, lines=True)
        ends = atoms[-1].ends if atoms else places
        if side == ("start" if step < 0 else "end"):
            options.append(r"\A\s*?" if step < 0 else r"(?=\s*\Z)")
        elif (tokens.kind[places] <= BREAK).mean() > 0.9:
            options.append("(?m:^)" if step < 0 else r"(?=\r?\n|\Z)")
        if atoms and side != ("start" if step < 0 else "end"):
            reached = len(atoms) <= 12 and bool((tokens.kind[ends] == EDGE).mean() > 0.9)
            if step < 0:
                options.append(r"\A" * reached + _joined(atoms[:12], "", []))
            else:
                options.append("(?=" + _joined([], "", atoms[:12]) + r"\Z" * reached + ")")
    pairs = list(product(before, after))
    # What is tied to an edge of the text keeps to it, so that the same words elsewhere in a live input are left alone.
    if side != "inside" and np.median(tokens.worth(whole.first, whole.stop)) < 2:
        pairs = [pair for pair in pairs if pair[side == "end"]]
    return sorted(pairs, key=lambda pair: len(pair[0]) + len(pair[1]))
