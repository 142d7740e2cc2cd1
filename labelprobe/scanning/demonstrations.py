"""Few-shot prompts in which the row's own text is one of the demonstrations, beside its answer.

No template is assumed. A prompt ends with its query, so the longest ending that also occurs earlier in the prompt is
the candidate. It counts if it is a whole text in both places, and if the answer beside the copy is the row's class.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from labelprobe.notices import Notice
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.evidence import Labels, excess_evidence, measure, stratified_sample
from labelprobe.scanning.markers import EchoMarker, Span
from labelprobe.scanning.result import Exhibit, Level, ScanFinding, label_of
from labelprobe.scanning.settings import DEFAULTS, ScanSettings
from labelprobe.scanning.tokens import Ints

MARKER = "the row itself among its demonstrations"
STOPS = ".!?。！？"
# A text starts a line, or follows a key, a tag, a quotation mark or the number of a list.
BEFORE_A_TEXT = re.compile(r"(?m)(?:^[ \t]*(?:\d+[.)]|[*•-])|^|[\t:：>\]|\"“「=])\s*")
GOES_ON, KEY = re.compile(r"[ .,;!?'，。-]*(?=\w)"), re.compile(r"\w+ ?[:：]")
WORD = re.compile(r"\w+")


class Copy(NamedTuple):
    """`at` counts the prompts. The query starts at `query`, and its earlier copy has the characters `span`."""

    at: int
    span: Span
    query: int


class OwnDemonstrations(NamedTuple):
    """`spans` has, for each such row, the characters of its copy in the inputs joined by line breaks."""

    finding: ScanFinding
    spans: dict[int, Span]


def demonstration_findings(corpus: Corpus, rows: Ints, settings: ScanSettings) -> list[ScanFinding]:
    """A sample of the labelled `rows` is tried first, and all are counted only if it has such rows."""
    inputs = [name for name in corpus.inputs if name not in corpus.options]
    if corpus.paired or not inputs:
        return []
    width = sum(corpus.columns[name].nbytes for name in inputs) / len(corpus)
    sample = stratified_sample(rows, np.zeros(len(corpus), dtype=int), settings.sample_size(width), settings)
    for query in reversed(inputs):
        columns = [*(name for name in inputs if name != query), query]
        found = own_demonstrations(corpus, columns, sample, settings)
        if found and len(sample) < len(rows):
            found = own_demonstrations(corpus, columns, rows, settings)
        if found:
            return [found.finding]
    return []


def own_demonstrations(
    corpus: Corpus, columns: Sequence[str], rows: Ints, settings: ScanSettings = DEFAULTS
) -> OwnDemonstrations | None:
    """The prompts are these columns in turn, with the query in the last."""
    texts = ["\n".join(cells) for cells in zip(*(corpus.texts(name, rows) for name in columns), strict=True)]
    names = EchoMarker(names=tuple((name, *corpus.aliases.get(name, ())) for name in corpus.classes))
    prompts, cue = _without_cue(texts, settings)
    if not (copies := _copies(texts, prompts, cue, names, settings.demonstration_frame)):
        return None
    targets = corpus.targets[rows]
    has_class = targets.astype(bool) if corpus.multi_label else targets == np.arange(len(corpus.classes))
    shown = _shown_classes(texts, copies, names, has_class, settings)
    if shown is None:
        return None
    leaks = [copy for copy, answer in zip(copies, shown, strict=True) if answer >= 0 and has_class[copy.at, answer]]

    values = np.zeros(len(rows), dtype=np.int64)
    values[[copy.at for copy in copies]] = shown + 1
    slot = int(np.bincount(shown[shown >= 0]).argmax()) if corpus.multi_label else 0
    classes = ("no", "yes") if corpus.multi_label else corpus.classes
    strength = measure(values, Labels.of(targets[:, slot], classes, settings))
    spans = {int(rows[copy.at]): copy.span for copy in leaks}
    examples = tuple(
        Exhibit(row, corpus.place(row), label_of(corpus, row), texts[at], (span, (query, len(prompts[at]))))
        for row, (at, span, query) in zip(spans, leaks[:2], strict=False)
    )
    ends = np.cumsum([len(corpus.columns[name][examples[0].row].as_py()) + 1 for name in columns])
    finding = ScanFinding(
        kind="echo",
        level=_level(prompts, leaks, settings),
        column=columns[int(np.searchsorted(ends, leaks[0].span[0], side="right"))],
        marker=MARKER,
        bits=strength.bits,
        entropy=strength.entropy,
        balanced_accuracy=strength.accuracy,
        chance=strength.chance,
        rows=len(leaks),
        message=Notice("own-demonstration", rows=len(leaks), total=len(rows), place=examples[0].place),
        mend=Notice("draw-demonstrations-again"),
        code="own-demonstration",
        examples=examples,
    )
    return OwnDemonstrations(finding, spans)


def _without_cue(texts: Sequence[str], settings: ScanSettings) -> tuple[list[str], str]:
    """The texts in lower case and up to the query's last word, and the cue that nearly all of them end with."""
    backwards = sorted(text[::-1] for text in texts)
    spared = len(texts) * settings.percent_without_cue // 200
    cue = commonprefix([backwards[spared], backwards[-1 - spared]])[::-1]  # noqa: RUF071
    cue = cue.lstrip(" " + STOPS)  # Most texts may end in a full stop of their own.
    kept = (text.removesuffix(cue).rstrip(" \t\r\n" + STOPS) for text in texts)
    # The one letter whose lower case is two characters would move every span.
    return [text.replace("İ", "I").lower() for text in kept], cue


def _repeated_ending(text: str) -> int:
    """The length of the longest ending that also occurs before itself."""

    def is_new(length: int) -> bool:
        return text.find(text[-length:], 0, len(text) - length) < 0

    return bisect_left(range(1, len(text) // 2 + 1), True, key=is_new)


def _copies(texts: Sequence[str], prompts: Sequence[str], cue: str, names: EchoMarker, frame: int) -> list[Copy]:
    """Demonstrations that were chosen for their likeness often end as the query does, so an ending is not enough."""
    backwards, copies = sorted({prompt[::-1] for prompt in prompts}), []
    cue = cue.strip(" .,;!?，。")
    for at, (text, prompt) in enumerate(zip(texts, prompts, strict=True)):
        length = _repeated_ending(prompt)
        query = len(prompt) - length
        if not WORD.search(prompt, query):
            continue
        start = prompt.find(prompt[query:])
        if (gap := GOES_ON.match(text, start + length)) and not (
            KEY.match(text, gap.end())
            or (cue and text.startswith(cue, gap.end()))
            or any(span[0] == 0 for span, _ in names.mentions(text[gap.end() : gap.end() + frame]))
        ):
            continue
        shared = _text_starts(text, start, length, names, frame) & _text_starts(text, query, length, names, frame)
        # The demonstrations before the two may end alike, in the same answer.
        answered = _last_answer(text[query : len(prompt)], cue, names)
        skipped = min((place for place in shared if place > answered), default=min(shared, default=0))
        if not shared or not WORD.search(prompt, query + skipped):
            continue
        # What other rows end with too may be a last field or a signature, unless it follows a demonstration's answer.
        ending = prompt[query + skipped :][::-1]
        second = bisect_left(backwards, ending) + 1
        is_common = second < len(backwards) and backwards[second].startswith(ending)
        if not is_common or _follows_an_answer(text, query + skipped, start + length, names, frame):
            skipped = length - len(prompt[query + skipped :].lstrip())
            copies.append(Copy(at, (start + skipped, start + length), query + skipped))
    return copies


def _last_answer(stretch: str, cue: str, names: EchoMarker) -> int:
    """Where the last answer starts, or -1. It follows the cue, or is a class's name that stands by itself."""
    places = {match.end() for match in BEFORE_A_TEXT.finditer(stretch)}
    named = [
        start for (start, end), _ in names.mentions(stretch) if start in places and not GOES_ON.match(stretch, end)
    ]
    cued = [match.end() for match in re.finditer(rf"{re.escape(cue)}\s*", stretch)] if cue else []
    return max([*named, *cued], default=-1)


def _text_starts(text: str, start: int, length: int, names: EchoMarker, frame: int) -> set[int]:
    """Where in these characters a text may start, counted from the first. One also starts after "Answer: name"."""
    first = max(0, start - frame)
    places = {match.end() for match in BEFORE_A_TEXT.finditer(text, first, start + length)}
    if places:
        window = text[first : start + length]
        answers = [end for (begins, end), _ in names.mentions(window) if first + begins in places]
        places |= {first + end + window.startswith(" ", end) for end in answers}
    return {place - start for place in places if start <= place < start + length}


def _follows_an_answer(text: str, start: int, earliest: int, names: EchoMarker, frame: int) -> bool:
    """Whether the last words before `start` are a class's name, after a key or on a line of its own."""
    first = max(earliest, start - frame)
    mentions = names.mentions(text[first:start])
    if not mentions or WORD.search(text, first + mentions[-1][0][1], start):
        return False
    return any(match.end() == first + mentions[-1][0][0] for match in BEFORE_A_TEXT.finditer(text, first, start))


def _shown_classes(
    texts: Sequence[str],
    copies: Sequence[Copy],
    names: EchoMarker,
    has_class: NDArray[np.bool_],
    settings: ScanSettings,
) -> Ints | None:
    """The class beside each copy, or -1. None unless it is the row's own, as it is not where a prompt repeats a text.

    `has_class` is `[prompt, class]`.
    """
    theirs = has_class[[copy.at for copy in copies]]
    for number, (shown, shares) in enumerate(_readings(texts, copies, names, has_class, settings)):
        read = np.flatnonzero(shown >= 0)
        right, lucky = theirs[read, shown[read]].sum(), shares[shown[read]].sum()
        if right <= lucky or right - lucky < settings.leak_reliability * (len(copies) - lucky):
            continue
        # The few rows that a fixed prompt shows are too few for evidence, so only the plainest reading counts there.
        is_few = number == 0 and len(copies) < settings.demonstrated_often * len(texts)
        if is_few or excess_evidence(right, lucky, len(read)) >= settings.single_threshold:
            return shown
    return None


def _readings(
    texts: Sequence[str],
    copies: Sequence[Copy],
    names: EchoMarker,
    has_class: NDArray[np.bool_],
    settings: ScanSettings,
) -> Iterator[tuple[Ints, NDArray[np.float64]]]:
    """Ways to read each copy's class, each with how often a guess of each class would be right."""
    after = [texts[at][end : min(end + settings.answer_reach, query)] for at, (_, end), query in copies]
    before = [texts[at][max(0, start - settings.demonstration_frame) : start] for at, (start, _), _ in copies]
    for stretches, nearest in ((after, 0), (before, -1)):
        mentions = map(names.mentions, stretches)
        yield np.array([found[nearest][1] if found else -1 for found in mentions]), has_class.mean(axis=0)

    # Demonstrations may spell the classes in their own way. A word then means what it means in the other rows.
    theirs = has_class[[copy.at for copy in copies]].astype(int)
    words = [WORD.findall(stretch) for stretch in after]
    place = 0
    while True:
        answers = [row[place] if place < len(row) else "" for row in words]
        ((commonest, count),) = Counter(answers).most_common(1)
        if not commonest or count < settings.nearly_all * len(answers):
            break
        place += 1
    codes = np.unique(answers, return_inverse=True)[1]
    counts = np.zeros((codes.max() + 1, theirs.shape[1]), dtype=int)
    np.add.at(counts, codes, theirs)
    others = counts[codes] - theirs
    yield np.where(others.any(axis=1), others.argmax(axis=1), -1), theirs.mean(axis=0)


def _level(prompts: Sequence[str], leaks: Sequence[Copy], settings: ScanSettings) -> Level:
    """Demonstrations that are fixed, or drawn blindly, show a few rows to themselves. That is a note.

    A text that stands in the prompts of k rows is in its own with a chance of k in all, so about k rows are.
    """
    queries = [prompts[copy.at][copy.query :] for copy in leaks[:: len(leaks) // settings.copies_counted + 1]]
    blind = float(np.median([sum(query in prompt for prompt in prompts) for query in queries]))
    share = len(leaks) / len(prompts)
    if share >= settings.demonstrated_often:
        return "leak"
    if excess_evidence(len(leaks), blind, len(prompts)) < settings.single_threshold:
        return "note"
    return "leak" if share >= settings.demonstrated_rarely else "suspect"
