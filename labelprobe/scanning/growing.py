"""From the places where a marker was seen to its whole extent: walk outwards for as long as the rows agree."""

import re
from typing import NamedTuple

import numpy as np

from labelprobe.scanning.characters import ALNUM, PAIRS, SENTENCE_ENDS
from labelprobe.scanning.tokens import BREAK, EDGE, NUMBER, SPACE, WORD, Ints, Tokens

AGREE = 0.95
LONGEST, LONGEST_GAP, MOST_GAPS = 400, 8, 5
MOST_NAMES = 12  # Words in a credit or a dateline.
CLOSERS = frozenset(PAIRS.values())
FIELD_ENDS = frozenset("|;；｜\t")
ANY_NUMBER = rf"(?=\D{{0,40}}\d){ALNUM}+(?:\.\d+)?"


class Atom(NamedTuple):
    """One step of a walk. `text` is empty where the rows differ. `ends` has each row's next token after the step."""

    pattern: str
    text: str
    ends: Ints


def _usual(keys: Ints) -> tuple[int, float]:
    values, counts = np.unique(keys, return_counts=True)
    return int(values[counts.argmax()]), counts.max() / len(keys)


def token_pattern(tokens: Tokens, places: Ints) -> tuple[str, str]:
    """A pattern for the tokens at these places, which have one plain form, and their text if they have one."""
    literal, share = _usual(tokens.literal[places])
    word = tokens.words[literal]
    if tokens.kind[places[0]] != NUMBER or (share == 1 and len(places) > 4):
        return re.escape(word), word
    seen = [tokens.words[each] for each in np.unique(tokens.literal[places])]
    if all(re.fullmatch(r"[\d.]+", each) for each in seen):
        return r"\d+(?:\.\d+)?" if any("." in each for each in seen) else r"\d+", ""
    stem = tokens.words[tokens.plain[places[0]]]
    if stem != "0" and len(np.unique(tokens.plain[places])) == 1:
        return re.sub(r"\d+", r"\\d+", stem), ""
    return f"{ALNUM}+", ""


def walk(tokens: Tokens, places: Ints, step: int, *, gaps: bool = True, lines: bool = False) -> list[Atom]:
    """What the rows have in common from `places` on, in the order met. It stops at a line's end, unless `lines`."""
    atoms, live = list[Atom](), np.ones(len(places), dtype=bool)
    while len(atoms) < LONGEST:
        here, kinds = places[live], tokens.kind[places[live]]
        if (kinds <= (EDGE if lines else BREAK)).mean() > 1 - AGREE:
            break
        word, share = _usual(tokens.plain[here])
        spaced = tokens.spaced[here + (step < 0)].mean()
        space = " " if spaced > 0.99 else " ?" if spaced else ""
        if share >= AGREE or (kinds == NUMBER).mean() >= AGREE:
            agree = tokens.plain[places] == word if share >= AGREE else tokens.kind[places] == NUMBER
            live &= agree
            pattern, text = token_pattern(tokens, places[live])
            places = places + step * live
        elif gaps and len(here) > 4 and sum(not atom.text for atom in atoms) < MOST_GAPS + 6:
            last = tokens.words[tokens.literal[here[0] - step]]
            if last in (SENTENCE_ENDS | CLOSERS if step > 0 else SENTENCE_ENDS | PAIRS.keys()):
                break
            if not (found := _gap(tokens, here, step) or _pool(tokens, here, step)):
                break
            pattern, text, places = found[0], "", places.copy()
            places[live] = found[1]
            live[live] = found[1] != here
        else:
            break
        atoms.append(Atom(space + pattern if step > 0 else pattern + space, text, places))
    return atoms


def _gap(tokens: Tokens, places: Ints, step: int) -> tuple[str, Ints] | None:
    """A few words that vary, such as a name, up to something that all the rows have again."""
    ahead = (places[:, None] + step * np.arange(LONGEST_GAP + 1)).clip(0, len(tokens) - 1)
    ended = np.maximum.accumulate(tokens.kind[ahead] <= BREAK, axis=1)
    keys = np.where(ended, 0, tokens.plain[ahead])
    keys[:, 0] = -1
    options = []
    for key in np.unique(keys[:3, 1:]).tolist():
        found = keys == key
        reached, at = found.any(axis=1), found.argmax(axis=1)
        # What comes after every word marks no end of a gap.
        if reached.mean() >= AGREE and (not key or found.sum(axis=1).mean() < 3):
            options.append((at[reached].mean(), key, at))
    if not options:
        return None
    _, key, at = min(options, key=lambda option: option[0])
    if key and (tokens.plain[places - step] == key).all():  # Between two commas stands the next item of a list.
        return None
    ends = places + step * at
    first, stop = (places, ends) if step > 0 else (ends + 1, places + 1)
    rows = tokens.row[places]
    whole = tokens.worth(tokens.first[rows], tokens.last[rows])
    beyond = tokens.worth(*((ends, tokens.last[rows]) if step > 0 else (tokens.first[rows], ends + 1)))
    behind = whole - beyond - tokens.worth(first, stop)
    # Short content can look like a gap. A gap is shorter than what it leaves, and a name is a few words at most.
    if np.median(tokens.worth(first, stop)) > 3 or (beyond.mean() < 1 and (behind.std() < 0.5)):
        return None
    width = 2 * int((tokens.end[stop - 1] - tokens.start[first]).max()) + 10
    landing = tokens.words[key]
    barred = re.escape(landing) if len(landing) == 1 and not landing.isalnum() else ""
    # Without a fixed start, a gap would be tried from every character of a text.
    start = rf"(?:(?<![^\r\n{barred}])|(?<=[\n{barred}] ))(?=\S)" if step < 0 and (barred or not key) else ""
    return rf"{start}[^\r\n{barred}]{{1,{width}}}" + ("?" if key and not barred else ""), ends


def _pool(tokens: Tokens, places: Ints, step: int) -> tuple[str, Ints] | None:
    """A name before the phrase: one of a few words with a capital that are seldom met anywhere else."""
    if step > 0 or not all(tokens.words[word].istitle() for word in tokens.literal[places]):
        return None
    words, which, counts = np.unique(tokens.plain[places], return_inverse=True, return_counts=True)
    own = (counts >= 0.7 * tokens.frequency[words])[which] & (tokens.kind[places] == WORD)
    if own.mean() < 0.85 or (tokens.kind[places] != WORD).any() or (counts == 1).sum() > 0.3 * len(places):
        return None
    return f"{ALNUM}+", places + step


def names_to_edge(tokens: Tokens, first: Ints, stop: Ints, step: int) -> list[Atom]:
    """The names between a phrase and an edge of the text: a place before "(Reuters)", a person after "Photo by".

    Nothing, unless they are a small part of the text, and the rest of it is not written in capitals too.
    """
    rows = tokens.row[first]
    head, tail = (tokens.first[rows] + 1, first), (stop, tokens.last[rows])
    own, other = (tail, head) if step > 0 else (head, tail)
    words, parted = tokens.worth(*own), tokens.hard[first - 1 if step > 0 else stop - 1]
    near = (words <= MOST_NAMES) & (tokens.worth(*other) >= 3 * words) & parted
    if near.mean() < 0.9 or np.median(words) < 1:
        return []
    capitals = np.append(0, np.cumsum(tokens.is_capitalised))
    named = (capitals[own[1]] - capitals[own[0]])[near].sum() / max(words[near].sum(), 1)
    if named < 0.5 or capitals[-1] > 0.4 * (tokens.kind == WORD).sum():
        return []
    if step < 0:
        return [Atom(rf"(?:\A(?:[^\sa-z]\S* ){{1,{MOST_NAMES // 2}}})?", "", np.where(near, own[0], first) - 1)]
    width = int((tokens.end[own[1]] - tokens.end[stop - 1])[near].max()) + 20
    ends = np.where(near, own[1] - (tokens.kind[own[1] - 1] <= SPACE), stop)
    return [Atom(rf"(?:(?![a-z]{{2}}\. )[^\r\n]){{0,{width}}}?(?=\s*\Z)", "", ends)]


def block(tokens: Tokens, places: Ints, step: int) -> list[Atom]:
    """A walk that goes on over further lines, as far as they have wording of their own, as a signature does."""
    atoms, line = walk(tokens, places, step, lines=True), walk(tokens, places, step)
    kept, worded = len(line), False
    for at, atom in enumerate(atoms[kept:], start=kept):
        met = atom.ends - step
        if tokens.is_template[met].mean() > 0.5:
            break
        worded = not atom.text.endswith("\n") and (
            worded or (bool(atom.text.strip()) and atom.text not in SENTENCE_ENDS)
        )
        if worded and (tokens.kind[atom.ends] <= BREAK).mean() >= AGREE:
            kept = at + 1
    return atoms[:kept] if kept > len(line) else line


def within_field(atoms: list[Atom], keyed: bool) -> list[Atom]:
    """Up to the separator that ends a field such as `key: value`, with that separator."""
    for at, atom in enumerate(atoms):
        if atom.text in FIELD_ENDS or (keyed and atom.text in (",", "，")):
            return atoms[: at + 1]
    return atoms


def without_content(tokens: Tokens, left: list[Atom], right: list[Atom], inner: str) -> tuple[list[Atom], list[Atom]]:
    """Give back what belongs to the content: the stop of the sentence before, white space, half a pair of brackets."""
    stops = [at for at, atom in enumerate(left) if atom.text in SENTENCE_ENDS]
    if stops and not any(atom.text.isalnum() or not atom.text for atom in left[stops[-1] :]):
        while len(stops) > 1 and stops[-2] == stops[-1] - 1:
            stops.pop()
        left = left[: stops[-1]]
    for opener, closer in PAIRS.items():
        texts = [atom.text for atom in left], [atom.text for atom in right]
        surplus = sum(side.count(opener) - side.count(closer) for side in (*texts, inner))
        if surplus > 0 and opener in texts[0] and opener != "<":
            left = left[: len(left) - 1 - texts[0][::-1].index(opener)]
        elif surplus < 0 and closer in texts[1] and closer != ">":
            right = right[: len(right) - 1 - texts[1][::-1].index(closer)]
    for side, step in ((left := left[:], -1), (right := right[:], 1)):
        while side and _usual(tokens.kind[side[-1].ends - step])[0] <= SPACE:
            side.pop()
    return left, right
