"""Pattern induction: from the spans where a marker was seen in the sample to a pattern that finds it in any text.

The spans are grown outwards for as long as the rows agree, written as a regular expression, and tied to their place.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from labelprobe.scanning.characters import (
    AFTER_WORD,
    ALNUM,
    BEFORE_WORD,
    PAIRS,
    SENTENCE_ENDS,
    first_few,
    is_alnum,
    quoted,
)
from labelprobe.scanning.markers import (
    AT_END,
    AT_START,
    EchoMarker,
    PatternMarker,
    Side,
    Span,
    Spellings,
    at_side,
    name_patterns,
    repeats,
)
from labelprobe.scanning.separation import Separation, is_set_apart, separation_of
from labelprobe.scanning.settings import ScanSettings
from labelprobe.scanning.tokens import EDGE, NUMBER, SPACE, WORD, Flags, Ints, Spans, Tokens

CLOSERS = frozenset(PAIRS.values())
FIELD_ENDS = frozenset("|;；｜\t")
COMMAS = frozenset(",，")
CLAUSE_ENDS = frozenset(",;.!?，；。！？")
OCCURRENCES = (None, -1, 0, 1, -2)  # Every match, or failing that only the one at this index.


class Step(NamedTuple):
    """One step of a walk. `text` is empty where the rows differ. `ends` has each row's next token after the step."""

    pattern: str
    text: str
    ends: Ints


def _widened(spans: Spans, left: Sequence[Step], right: Sequence[Step]) -> Spans:
    return Spans(left[-1].ends + 1 if left else spans.first, right[-1].ends if right else spans.stop)


class Phrase(NamedTuple):
    """A pattern, the whole extent of its matches, and the longest word that every match has."""

    pattern: str
    spans: Spans
    needle: str


def phrase_marker(tokens: Tokens, forms: Sequence[Phrase], *, gaps: bool) -> PatternMarker:
    """A marker whose forms are whole phrases. With `gaps` they are worded, and names may vary inside one."""
    patterns, grown, needles = zip(*forms, strict=True)
    longest_first = np.argsort([-np.mean(each.stop - each.first) for each in grown], kind="stable")
    variants = tuple(dict.fromkeys(patterns[at] for at in longest_first))
    spans = Spans(*map(np.concatenate, zip(*grown, strict=True)))
    spans = spans.take(np.unique(tokens.row[spans.first], return_index=True)[1])
    needles = tuple(dict.fromkeys(needles)) if all(needles) else ()
    marker = _placed(tokens, spans, spans, f"(?P<value>{'|'.join(variants)})", needles=needles)
    is_rare = len(spans.first) < len(tokens.texts) / 2
    in_content = any(
        marker.side == "inside"
        or (gaps and is_rare and len(each.first) < tokens.settings.stock_phrase * len(tokens.texts))
        or (gaps and _opens_or_closes_a_sentence(tokens, each, marker.side))
        for each in grown
        if not is_set_apart(tokens, each)
    )
    names = list(dict.fromkeys(quoted(each.usual_text(tokens), 45 if len(grown) > 1 else 90) for each in grown))
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    if any("\\d" in each or "[^" in each for each in variants):
        listed = f"wording like {listed}"
    return replace(marker, variants=variants, description=listed + _where(marker), in_content=in_content)


def grown_phrase(tokens: Tokens, spans: Spans, *, grow: bool, gaps: bool) -> Phrase:
    """From spans that have one plain form."""
    left, right = (
        [] if not grow else _walk_block(tokens, *side) if gaps else _walk(tokens, *side, gaps=False)
        for side in ((spans.first - 1, -1), (spans.stop, 1))
    )
    left, right = _without_content(tokens, left, right, tokens.text(spans.first[0], spans.stop[0]))
    core = [_token_pattern(tokens, spans.first + at) for at in range(spans.stop[0] - spans.first[0])]
    if grow and gaps:
        opening, closing = (_names_to_edge(tokens, _widened(spans, left, right), step) for step in (-1, 1))
        if closing and not (left or right) and len(core) > 1:
            # Credits are typed by hand, and agree in little but their first two words.
            core, spans = [core[0], (f"(?i:{core[1][0]})", core[1][1])], Spans(spans.first, spans.first + 2)
        left, right = left + opening, right + closing
    middle = "".join(
        f" {pattern}" if at and tokens.spaced[spans.first[0] + at] else pattern for at, (pattern, _) in enumerate(core)
    )
    return Phrase(_joined(left, middle, right), _widened(spans, left, right), max((text for _, text in core), key=len))


def slot_marker(
    tokens: Tokens, spans: Spans, usual: Flags | None, spellings: Spellings = ()
) -> tuple[PatternMarker, Separation]:
    """A marker whose forms fill one frame. `usual` says which spans have values to list; numbers and codes have none.

    `spellings` has the classes' names. A slot that holds some of them may hold any.
    """
    settings = tokens.settings
    if recurring := usual is not None:
        spans = _whole_values(tokens, spans)
    left, right = _frame(tokens, spans)
    whole, values = _widened(spans, left, right), Counter(spans.texts(tokens))
    forms = spans.take(usual) if usual is not None and usual.any() else spans
    shapes = {re.sub(r"\d+", r"\\d+", re.escape(each)) for each in set(forms.texts(tokens))}
    listed = (
        sorted(shapes, key=lambda each: (-len(each), each)) if recurring or len(shapes) <= settings.most_shapes else []
    )
    names = EchoMarker(names=spellings)
    is_named = 2 * sum([at for at, _ in names.mentions(each)] == [(0, len(each))] for each in values) > len(values)
    if listed and is_named:
        listed = [*sorted(name_patterns(spellings), key=len, reverse=True), *listed]
    is_coded = (tokens.kind[spans.first] == NUMBER).mean() > 0.5 and (spans.stop - spans.first == 1).all()
    word = rf"{ALNUM}+(?:[-_./]{ALNUM}+)*" if recurring and not is_coded else rf"{ALNUM}+(?:\.\d+)?"
    is_closed = all(
        side or tokens.ends_line[at].mean() > settings.nearly_all
        for side, at in ((left, spans.first - 1), (right, spans.stop))
    )
    # Content has brackets too, so brackets alone do not vouch for a value that no row had in them.
    is_open = any(step.text.isalpha() for step in left + right) or (left and right and (is_coded or not listed))
    if is_open and is_closed and not is_coded:
        value = _any_filling(values, left, right, settings)
    else:
        value = "|".join([*listed, word] if is_open or not listed else listed)
    pattern, known = (_joined(left, f"(?P<value>{each})", right) for each in (value, "|".join(listed) or word))
    marker = _placed(tokens, whole, spans, pattern, known)

    sizes = whole.stop - whole.first
    median = np.argmax(sizes == np.sort(sizes)[len(sizes) // 2], keepdims=True)
    ((start, end),), ((value_start, value_end),) = (each.take(median).characters(tokens) for each in (whole, spans))
    text = tokens.texts[tokens.row[spans.first[median[0]]]]
    frame = text[start:value_start], text[value_end:end]
    before, after = frame[0][-50:], frame[1][:30]
    if any(not step.text for step in left + right):  # The frame has parts that vary, so it can only be an example.
        filling = text[value_start:value_end]
        framed = f"the place of {quoted(filling, 40)} in wording like {quoted(before + filling + after, 120)}"
    elif marker.side == "start" and not before and after.strip() in COMMAS:
        framed = "the item before the comma"
    else:
        framed = f"the slot {quoted(f'{before}…{after}', 90)}" if any(frame) else "the wording"
    examples = first_few([each for each, _ in values.most_common()], width=40)
    is_plain = not (is_coded or is_set_apart(tokens, whole)) and any(map(str.isalpha, "".join(values)))
    in_content = (
        is_plain
        and not is_named
        and marker.side != "inside"
        and _opens_or_closes_a_sentence(tokens, whole, marker.side)
    )
    marker = replace(marker, frame=frame, description=f"{framed}{_where(marker)} ({examples})", in_content=in_content)
    if not any(map(str.isalnum, whole.usual_text(tokens))):
        return marker, separation_of(tokens, whole, len(whole.first))
    return marker, "named" if is_plain and not any(map(str.strip, frame)) else "apart"


def _frame(tokens: Tokens, spans: Spans) -> tuple[list[Step], list[Step]]:
    """What the rows have on either side of a value. Of a field such as `key: value`, it has one separator."""
    left, right = _walk(tokens, spans.first - 1, -1), _walk(tokens, spans.stop, 1)
    is_keyed = any(step.text in (":", "=", "：") for step in left[: tokens.settings.longest_anchor])
    separators = FIELD_ENDS | COMMAS if is_keyed else FIELD_ENDS
    left, right = (
        next((side[: at + 1] for at, step in enumerate(side) if step.text in separators), side)
        for side in (left, right)
    )
    if left and right and {left[-1].text, right[-1].text} <= FIELD_ENDS | COMMAS:
        left = left[:-1]
    return _without_content(tokens, left, right)


def _any_filling(values: Collection[str], left: Sequence[Step], right: Sequence[Step], settings: ScanSettings) -> str:
    """So that a frame is still found when a live system puts something new in it.

    It has no clause or sentence mark that the values lack, and does not run over the start of another frame.
    """
    marks = "".join(sorted(CLAUSE_ENDS - set("".join(values))))
    character = rf"[^\r\n{re.escape(marks)}]"
    if left:
        character = rf"(?:(?! ?{_joined(left, '', [])}){character})"
    filling = f"{character}{{0,{2 * max(map(len, values)) + settings.filling_slack}}}{'?' if right else ''}"
    return filling if left else f"(?m:^){filling}"


def _whole_values(tokens: Tokens, spans: Spans) -> Spans:
    """Where values have no common frame on one side, each may go on by itself."""
    settings, first, stop, keys = tokens.settings, spans.first.copy(), spans.stop.copy(), tokens.key(*spans)
    for step, places in ((-1, spans.first - 1), (1, spans.stop)):
        if _walk(tokens, places, step, gaps=False):
            continue
        for key in np.unique(keys)[: settings.most_seeds]:
            same = keys == key
            steps = _walk(tokens, places[same], step, gaps=False) if same.sum() > settings.fewest_rows else []
            if steps := _without_content(tokens, steps, [])[0] if step < 0 else steps:
                (first if step < 0 else stop)[same] = steps[-1].ends + (step < 0)
    # What they all run into is the frame.
    for ends, step in ((first, 1), (stop, -1)):
        while True:
            outermost = tokens.plain[ends - (step < 0)]
            shared = (outermost == np.bincount(outermost).argmax()) & (stop - first > 1)
            if shared.mean() < settings.nearly_all:
                break
            ends += step * shared
    return Spans(first, stop)


def _joined(left: Sequence[Step], middle: str, right: Sequence[Step]) -> str:
    return "".join(step.pattern for step in reversed(left)) + middle + "".join(step.pattern for step in right)


def _mode(keys: Ints) -> tuple[int, float]:
    """The commonest, and its share."""
    values, counts = np.unique(keys, return_counts=True)
    return int(values[counts.argmax()]), counts.max() / len(keys)


def _token_pattern(tokens: Tokens, places: Ints) -> tuple[str, str]:
    """A pattern for the tokens at these places, which have one plain form, and their text if they have one."""
    literal, share = _mode(tokens.literal[places])
    word = tokens.words[literal]
    if tokens.kind[places[0]] != NUMBER or (share == 1 and len(places) >= tokens.settings.fewest_to_generalise):
        return re.escape(word), word
    seen = [tokens.words[each] for each in np.unique(tokens.literal[places])]
    if all(re.fullmatch(r"[\d.]+", each) for each in seen):
        return r"\d+(?:\.\d+)?" if any("." in each for each in seen) else r"\d+", ""
    stem = tokens.words[tokens.plain[places[0]]]
    if stem != "0" and len(np.unique(tokens.plain[places])) == 1:
        return re.sub(r"\d+", r"\\d+", stem), ""
    return f"{ALNUM}+", ""


def _walk(tokens: Tokens, places: Ints, step: int, *, gaps: bool = True, lines: bool = False) -> list[Step]:
    """What the rows have in common from `places` on, in the order met. It stops at a line's end, unless `lines`."""
    settings, steps, live = tokens.settings, list[Step](), np.ones(len(places), dtype=bool)
    while len(steps) < settings.longest_walk:
        here, kinds = places[live], tokens.kind[places[live]]
        if (kinds == EDGE if lines else tokens.ends_line[here]).mean() > 1 - settings.agreement:
            break
        word, share = _mode(tokens.plain[here])
        spaced = tokens.spaced[here + (step < 0)].mean()
        space = " " if spaced > settings.always_spaced else " ?" if spaced else ""
        may_vary = (
            len(here) >= settings.fewest_to_generalise and sum(not each.text for each in steps) < settings.most_gaps
        )
        if share >= settings.agreement or (kinds == NUMBER).mean() >= settings.agreement:
            live &= tokens.plain[places] == word if share >= settings.agreement else tokens.kind[places] == NUMBER
            pattern, text = _token_pattern(tokens, places[live])
            places = places + step * live
        elif gaps and may_vary:
            last = tokens.words[tokens.literal[here[0] - step]]
            if last in SENTENCE_ENDS or last in (CLOSERS if step > 0 else PAIRS):
                break
            if not (found := _gap(tokens, here, step)):
                break
            pattern, text, places = found[0], "", places.copy()
            places[live] = found[1]
            live[live] = found[1] != here
        else:
            break
        steps.append(Step(space + pattern if step > 0 else pattern + space, text, places))
    return steps


def _walk_block(tokens: Tokens, places: Ints, step: int) -> list[Step]:
    """A walk that goes on over further lines, as far as they have wording of their own, as a signature does."""
    steps, line = _walk(tokens, places, step, lines=True), _walk(tokens, places, step)
    kept, worded = len(line), False
    for at, (_, text, ends) in enumerate(steps[kept:], start=kept):
        if tokens.is_template[ends - step].mean() > 0.5:
            break
        worded = not text.endswith("\n") and (worded or (bool(text.strip()) and text not in SENTENCE_ENDS))
        if worded and tokens.ends_line[ends].mean() >= tokens.settings.agreement:
            kept = at + 1
    return steps[:kept] if kept > len(line) else line


def _gap(tokens: Tokens, places: Ints, step: int) -> tuple[str, Ints] | None:
    """A few words that vary, such as a name, up to something that all the rows have again."""
    settings = tokens.settings
    ahead = (places[:, None] + step * np.arange(settings.longest_gap + 1)).clip(0, len(tokens) - 1)
    keys = np.where(np.maximum.accumulate(tokens.ends_line[ahead], axis=1), 0, tokens.plain[ahead])
    keys[:, 0] = -1
    landings = []
    for key in np.unique(keys[: settings.fewest_rows, 1:]).tolist():
        found = keys == key
        reached, at = found.any(axis=1), found.argmax(axis=1)
        if reached.mean() >= settings.agreement:
            landings.append((at[reached].mean(), key, at))
    if not landings:
        return None
    _, key, at = min(landings, key=lambda landing: landing[0])
    if key and (tokens.plain[places - step] == key).all():  # Between two commas stands the next item of a list.
        return None
    ends, rows = places + step * at, tokens.row[places]
    first, stop = (places, ends) if step > 0 else (ends + 1, places + 1)
    inside = tokens.word_count(first, stop)
    beyond = tokens.word_count(*((ends, tokens.last[rows]) if step > 0 else (tokens.first[rows], ends + 1)))
    behind = tokens.word_count(tokens.first[rows], tokens.last[rows]) - beyond - inside
    # Short content can look like a gap: nothing lies beyond it, and all the rest has the same length in every row.
    if np.median(inside) > settings.gap_words or (beyond.mean() < 1 and behind.std() < 0.5):
        return None
    width = 2 * int((tokens.end[stop - 1] - tokens.start[first]).max()) + settings.gap_slack
    landing = tokens.words[key]
    barred = re.escape(landing) if len(landing) == 1 and not landing.isalnum() else ""
    # Without a fixed start, a gap would be tried from every character of a text.
    start = rf"(?:(?<![^\r\n{barred}])|(?<=[\n{barred}] ))(?=\S)" if step < 0 and (barred or not key) else ""
    return rf"{start}[^\r\n{barred}]{{1,{width}}}" + ("?" if key and not barred else ""), ends


def _names_to_edge(tokens: Tokens, spans: Spans, step: int) -> list[Step]:
    """The names between a phrase and an edge of the text: a place before "(Reuters)", a person after "Photo by".

    Nothing, unless they are a small part of the text, and the rest of it is not written in capitals too.
    """
    settings, (first, stop), rows = tokens.settings, spans, tokens.row[spans.first]
    head, tail = Spans(tokens.first[rows] + 1, first), Spans(stop, tokens.last[rows])
    names, rest = (tail, head) if step > 0 else (head, tail)
    words, parted = tokens.word_count(*names), tokens.hard[first - 1 if step > 0 else stop - 1]
    near = (words <= settings.credit_words) & (tokens.word_count(*rest) >= settings.text_per_credit * words) & parted
    if near.mean() < settings.nearly_all or np.median(words) < 1:
        return []
    capitals = np.append(0, np.cumsum(tokens.is_capitalised))
    named = (capitals[names.stop] - capitals[names.first])[near].sum() / max(words[near].sum(), 1)
    if named < 0.5 or capitals[-1] > settings.capitalised_text * (tokens.kind == WORD).sum():
        return []
    if step < 0:
        pattern = rf"(?:\A(?:[^\sa-z]\S* ){{1,{settings.credit_words // 2}}})?"
        return [Step(pattern, "", np.where(near, names.first, first) - 1)]
    width = int((tokens.end[names.stop] - tokens.end[stop - 1])[near].max()) + settings.filling_slack
    ends = np.where(near, names.stop - (tokens.kind[names.stop - 1] <= SPACE), stop)
    return [Step(rf"(?:(?![a-z]{{2}}\. )[^\r\n]){{0,{width}}}?(?=\s*\Z)", "", ends)]


def _without_content(
    tokens: Tokens, left: list[Step], right: list[Step], inner: str = ""
) -> tuple[list[Step], list[Step]]:
    """Give back what belongs to the content: the stop of the sentence before, white space, half a pair of brackets."""
    stops = [at for at, step in enumerate(left) if step.text in SENTENCE_ENDS]
    if stops and not any(step.text.isalnum() or not step.text for step in left[stops[-1] :]):
        left = left[: stops[-1]]
    for opener, closer in PAIRS.items():
        before, after = [step.text for step in left], [step.text for step in right]
        surplus = sum(side.count(opener) - side.count(closer) for side in (before, after, inner))
        if surplus > 0 and opener in before and opener != "<":
            left = left[: len(left) - 1 - before[::-1].index(opener)]
        elif surplus < 0 and closer in after and closer != ">":
            right = right[: len(right) - 1 - after[::-1].index(closer)]
    for side, step in ((left := left[:], -1), (right := right[:], 1)):
        while side and _mode(tokens.kind[side[-1].ends - step])[0] <= SPACE:
            side.pop()
    return left, right


def _where(marker: PatternMarker) -> str:
    return f" at the {marker.side}" if marker.is_anchored else ""


def _opens_or_closes_a_sentence(tokens: Tokens, spans: Spans, side: Side) -> bool:
    """Whether the texts start with a capital, or end with a stop, and would not without these spans."""
    every = np.arange(len(tokens.texts))
    others = np.setdiff1d(every, tokens.row[spans.first])
    rows = others if len(others) >= tokens.settings.enough_others * len(every) else every
    if side == "start":
        whole, rest = (tokens.is_capitalised[places].mean() for places in (tokens.first[rows] + 1, spans.stop))
    else:
        whole, rest = (tokens.is_stop[places].mean() for places in (tokens.last[rows] - 1, spans.first - 1))
    return bool(whole > 0.5 and rest < whole / 2)


def placement(
    around: Sequence[tuple[str, str]], others: Sequence[str], settings: ScanSettings
) -> tuple[Side, tuple[str, str], bool]:
    """A marker's side, margins and flush, from the text before and after it in some rows, and the rows without it."""
    first, last = (sum(not each[at].strip() for each in around) / len(around) for at in (0, 1))
    side: Side = "start" if first > max(settings.most, last) else "end" if last > settings.most else "inside"
    inner = [each for each in around if all(each)] if side == "inside" else []
    gaps = Counter(
        (head[len(head.rstrip()) :], tail[: len(tail) - len(tail.lstrip())]) for head, tail in inner or around
    )
    margins = gaps.most_common(1)[0][0]
    alike = sum(text.startswith(margins[0]) if side == "start" else text.endswith(margins[1]) for text in others)
    return side, margins, side != "inside" and 2 * alike < len(others)


def at_an_edge(
    texts: Sequence[str], pattern: str, settings: ScanSettings, *, repeated: bool = False
) -> PatternMarker | None:
    """The pattern tied to the start or the end, if most of the texts that have it have it there.

    With `repeated`, further matches next to that one belong to it.
    """
    anywhere = re.compile(pattern)
    has = [bool(anywhere.search(text)) for text in texts]
    sides: tuple[Side, ...] = ("end", "start")
    for side in sides:
        again = f"(?P<frame>(?P<value>{pattern}))" if repeated else ""
        marker = PatternMarker(pattern=at_side(f"(?P<value>{pattern})", side), side=side, again=again)
        found = [(text, marker.spans(text) if has_it else []) for text, has_it in zip(texts, has, strict=True)]
        around = [(text[: spans[0][0]], text[spans[-1][1] :]) for text, spans in found if spans]
        if around and len(around) >= settings.most * sum(has):
            _, margins, flush = placement(around, [text for text, spans in found if not spans], settings)
            return replace(marker, margins=margins, flush=flush)
    return None


def _placed(
    tokens: Tokens, whole: Spans, value: Spans, pattern: str, known: str = "", needles: tuple[str, ...] = ()
) -> PatternMarker:
    """Tie the pattern to the place of these spans, with what more it needs to find them and no others.

    `known` is the pattern with only the values that were seen, if it allows others.
    """
    settings, texts, rows, is_apart = (
        tokens.settings,
        tokens.texts,
        tokens.row[whole.first],
        is_set_apart(tokens, whole),
    )
    marked = [
        (texts[row], span) for row, span in zip(rows[: settings.checked_rows], whole.characters(tokens), strict=False)
    ]
    others = [texts[row] for row in np.setdiff1d(np.arange(len(texts)), rows)[: settings.checked_rows]]
    opening, closing = _word_guard(marked, 0), _word_guard(marked, -1)
    is_titled = all(text[start:end][:2].istitle() for text, (start, end) in marked)
    if is_apart and is_titled and re.match(r"(?:\(\?P<value>)?[A-Z][a-z]", pattern):
        opening = ""  # Its capital shows where it starts, also where it is stuck to the text before.
    core = f"(?P<frame>{opening}{pattern}{closing})"
    # A bare word beside itself may be the content's own last word.
    again = f"(?P<frame>{opening}{known or pattern}{closing})" if is_apart else ""
    runs = [(text, [span, *(each.span("frame") for each in repeats(again, text, span))]) for text, span in marked]
    around = [(text[: min(run)[0]], text[max(run)[1] :]) for text, run in runs]
    side, margins, flush = placement(around, others, settings)
    wanted = dict(zip(rows.tolist(), value.characters(tokens), strict=True))
    spread = range(0, len(texts), max(1, len(texts) // settings.checked_rows))
    checked = {*spread, *rows[: settings.checked_marked_rows].tolist()}

    def is_right(marker: PatternMarker, row: int) -> bool:
        spans = marker.spans(texts[row], frame=False)
        if row not in wanted:
            return not spans
        if marker.is_anchored:  # What was seen elsewhere in this row is then the content's.
            return bool(spans)
        matches = replace(marker, again="").spans(texts[row], frame=False) if len(spans) > 1 else spans
        is_alone = len(matches) == 1 or (is_apart and len({texts[row][start:end] for start, end in matches}) == 1)
        return wanted[row] in spans and is_alone

    best, most = None, -1
    for before, after in _contexts(tokens, whole, side, is_apart):
        every = PatternMarker(
            pattern=before + core + after, margins=margins, side=side, flush=flush, again=again, needles=needles
        )
        # Picking one match can only help in the rows that are wrong with all of them.
        wrong = [row for row in checked if not is_right(every, row)]
        for marker in (replace(every, occurrence=occurrence) for occurrence in OCCURRENCES):
            is_looser = marker.occurrence is not None or bool(best and best.is_anchored and not marker.is_anchored)
            needed = most + (settings.stray * len(checked) if is_looser else 0)
            if marker.occurrence is None:
                right = len(checked) - len(wrong)
            elif len(checked) - sum(not is_right(marker, row) for row in wrong) > needed:
                right = sum(is_right(marker, row) for row in checked)
            else:
                continue
            if right > needed:
                best, most = marker, right
        if most == len(checked):
            break
    assert best
    return best


def _word_guard(marked: Sequence[tuple[str, Span]], at: int) -> str:
    """What keeps the first (0) or last (-1) character of a match from inside a word, unless it was seen there."""
    inner = [is_alnum(text[start:end][at]) for text, (start, end) in marked]
    outer = [is_alnum(text[end : end + 1] if at else text[:start][-1:]) for text, (start, end) in marked]
    if not any(inner) or any(map(all, zip(inner, outer, strict=True))):
        return ""
    if not all(inner):
        return f"(?:{BEFORE_WORD}|{AFTER_WORD})"
    return AFTER_WORD if at else BEFORE_WORD


def _contexts(tokens: Tokens, whole: Spans, side: Side, is_apart: bool) -> list[tuple[str, str]]:
    """What may be asked to stand before and after the frame: its edge and its line first, then the least else."""
    settings, before, after = tokens.settings, list[str](), list[str]()
    for options, places, step in ((before, whole.first - 1, -1), (after, whole.stop, 1)):
        if is_edge := side == ("start" if step < 0 else "end"):
            options.append(AT_START if step < 0 else AT_END)
            if not is_apart:  # The same words anywhere else are content.
                continue
        if tokens.ends_line[places].mean() > settings.nearly_all:
            options.append("(?m:^)" if step < 0 else r"(?=\r?\n|\Z)")
        options.append("")
        if not is_edge and (steps := _walk(tokens, places, step, gaps=False, lines=True)):
            near = steps[: settings.longest_phrase]
            to_edge = len(near) == len(steps) and (tokens.kind[steps[-1].ends] == EDGE).mean() > settings.nearly_all
            start, end = (r"\A", r"\Z") if to_edge else ("", "")
            options.append(start + _joined(near, "", []) if step < 0 else f"(?={_joined([], '', near)}{end})")
    return sorted(product(before, after), key=lambda pair: before.index(pair[0]) + after.index(pair[1]))
