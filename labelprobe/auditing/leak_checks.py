"""Markers of the class in sight of the read position, as the scan's detector finds them."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from labelprobe.auditing.answers import MOSTLY, RowAnswer, are_class_sets, as_if_reasoned
from labelprobe.auditing.result import Audit, Finding, rows_of
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.prompt import common_stem
from labelprobe.encoding.vocabulary import IGNORED, Ids
from labelprobe.notices import Notice
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.demonstrations import MARKER, OwnDemonstrations, own_demonstrations
from labelprobe.scanning.detector import detect
from labelprobe.scanning.evidence import could_find
from labelprobe.scanning.markers import EchoMarker, Span
from labelprobe.scanning.result import ScanFinding
from labelprobe.scanning.settings import ScanSettings

COLUMN = "input"
IN_A_WORD = re.compile(r"[0-9A-Za-z_\u00c0-\u052f]{2}")  # The scripts that put spaces between words.

# Some twenty rows hold too little evidence for the scan's threshold, even of a marker that is never wrong. A false
# alarm is the lesser harm there, so the threshold is lowered. With still less, the audit is inconclusive.
AMPLE_EVIDENCE, LEAST_EVIDENCE, RISK_IN_FEW_ROWS = 12.0, 7.0, 0.1


class VisibleTexts:
    """What each read position sees, as text. `stem` is the start that all answers share: the class is read after it.

    What all rows begin and end with is left out. A long template would make them look like copies of each other, and
    a short one would make a text's first word look like the value in a slot.
    """

    def __init__(self, subject: Subject, answers: Sequence[RowAnswer], stem: Ids) -> None:
        self.subject, self.answers, self.stem = subject, answers, stem
        self._seen = seen = list(map(self._in_sight, answers))
        self._start = self._whole_words(seen, 1)
        end = self._whole_words([ids[self._start :] for ids in seen], -1)
        self._ids = [ids[self._start : len(ids) - end] for ids in seen]
        self.texts = list(map(subject.text, self._ids))

    def corpora(self) -> Iterator[Corpus]:
        """The text first. Then, where they apply, the places of the options and the tokens that the text hides."""
        corpus = self._corpus()
        if choices := _as_multiple_choice(corpus):
            corpus = replace(corpus, columns={COLUMN: choices.columns[COLUMN]})
        yield corpus
        if choices:
            yield choices
        if len(set(hidden := self._hidden_tokens())) > 1:
            texts = [f"{text}\ntoken ids: {ids}" for text, ids in zip(corpus.texts(COLUMN), hidden, strict=True)]
            yield replace(corpus, columns={COLUMN: texts})

    def prompts(self) -> Corpus:
        """All that is in sight, with what the rows share, such as fixed demonstrations."""
        return replace(self._corpus(), columns={COLUMN: list(map(self.subject.text, self._seen))})

    def places(self, at: int, spans: Sequence[Span], in_prompt: bool = False) -> set[int]:
        """The positions in its example of the tokens that hold these characters of a text, or of its whole prompt."""
        ids, skipped = (self._seen[at], 0) if in_prompt else (self._ids[at], self._start)

        def length(last: int) -> int:
            return len(self.subject.text(ids[: last + 1]))

        every = range(len(ids))
        bounds = [(bisect_right(every, start, key=length), bisect_left(every, end, key=length)) for start, end in spans]
        return {skipped + place for first, last in bounds for place in every[first : last + 1]}

    def _whole_words(self, rows: Sequence[Ids], step: int) -> int:
        """How many tokens all rows have at their start, or with a `step` of -1 at their end, short of half a word."""
        rows = [ids[::step] for ids in rows]
        count = len(common_stem(rows))

        def splits_a_word(pair: Ids) -> bool:
            whole, first = self.subject.text(pair[::step]), self.subject.text(pair[::step][:1])
            return len(pair) == 2 and bool(IN_A_WORD.fullmatch(whole[len(first) - 1 : len(first) + 1]))

        while count and all(map(splits_a_word, {ids[count - 1 : count + 1] for ids in rows})):
            count -= 1
        return count

    def _in_sight(self, answer: RowAnswer) -> Ids:
        if not self.subject.shift:
            return answer.example.ids
        telling = answer.reasoning or answer.places[min(len(self.stem), len(answer.places) - 1) :]
        return answer.example.ids[: telling[0]]

    def _corpus(self) -> Corpus:
        subject, answers, stem = self.subject, self.answers, self.stem
        values = sorted({answer.value for answer in answers})
        multi_label = are_class_sets(subject, answers)
        if multi_label:
            names = list(map(subject.class_name, range(len(values[0]))))
            targets = np.array([answer.value for answer in answers])
        else:
            if subject.classifies:
                names = [" ".join(map(subject.class_name, value)) for value in values]
            else:
                ending = len(common_stem([value[len(stem) + 1 :][::-1] for value in values]))
                names = [subject.text(value[len(stem) : len(value) - ending]).strip() for value in values]
            numbers = {value: at for at, value in enumerate(values)}
            targets = np.array([numbers[answer.value] for answer in answers])
        return Corpus({COLUMN: self.texts}, targets, tuple(names), multi_label=multi_label, place=self._place)

    def _place(self, at: int) -> str:
        return f"row {self.answers[at].row}"

    def _hidden_tokens(self) -> list[str]:
        """The tokens of each row that its text does not show: those with no spelling, and words split unusually."""
        again = self.subject.tokenizer(self.texts, add_special_tokens=False, split_special_tokens=False, verbose=False)
        odd = (Counter(ids) - Counter(usual) for ids, usual in zip(self._ids, again["input_ids"], strict=True))
        unknown = self.subject.vocabulary.unknown
        return ["-".join(str(token) for token in ids if token != unknown) or "none" for ids in odd]


def _as_multiple_choice(corpus: Corpus) -> Corpus | None:
    """Where each row offers its own class among a few others, the offer is the task. Only its place can leak."""
    if corpus.multi_label:
        return None
    names = EchoMarker(names=tuple((name,) for name in corpus.classes))
    texts, targets = corpus.texts(COLUMN), corpus.targets[:, 0].tolist()
    mentions = [names.mentions(text) for text in texts]
    offers = [[value for _, value in row] for row in mentions]
    fair = [
        target in offer and len(offer) == len(set(offer)) > 1 for target, offer in zip(targets, offers, strict=True)
    ]
    if np.mean(fair) < MOSTLY or len({frozenset(offer) for offer in offers}) == 1:
        return None

    def blanked(text: str, spans: list[Span]) -> str:
        for start, end in reversed(spans):
            text = f"{text[:start]}option{text[end:]}"
        return text

    width = max(len(offer) for offer, is_fair in zip(offers, fair, strict=True) if is_fair)
    options = {
        f"option {at + 1}": [corpus.classes[offer[at]] if at < len(offer) else "" for offer in offers]
        for at in range(width)
    }
    blanks = [blanked(text, [span for span, _ in row]) for text, row in zip(texts, mentions, strict=True)]
    gold = [
        offer.index(target) if is_fair else -1 for target, offer, is_fair in zip(targets, offers, fair, strict=True)
    ]
    return Corpus(
        {COLUMN: blanks} | options, np.array(gold), tuple(options), options=tuple(options), place=corpus.place
    )


def find_leaks(subject: Subject, answers: Sequence[RowAnswer], stem: Ids) -> Audit:
    """The audit of markers alone. A `leak` of the detector's is a finding, and a `suspect` a note."""
    sizes = Counter(answer.value for answer in answers)
    searched = [answer for answer in answers if sizes[answer.value] > 1 or are_class_sets(subject, [answer])]
    visible, scans = VisibleTexts(subject, searched, stem), []
    distinct = Counter(value for _, value in {*zip(visible.texts, (a.value for a in searched), strict=True)})
    classes = np.array([*distinct.values()])
    is_ample = are_class_sets(subject, searched) or could_find(classes, 1.0, AMPLE_EVIDENCE)
    settings = ScanSettings() if is_ample else ScanSettings(false_alarm_rate=RISK_IN_FEW_ROWS)
    for corpus in visible.corpora():
        scan = detect(corpus, notes=False, settings=settings)
        # Demonstrations are judged below, in the whole prompts.
        scans.append(replace(scan, findings=tuple(found for found in scan.findings if found.marker != MARKER)))
        if scans[-1].at("leak"):
            break
    findings = [_leak(visible, corpus, found) for found in scans[-1].at("leak")]
    notes = [Notice("suspect-in-sight", finding=found.message) for found in scans[0].at("suspect")]
    if searched and (shown := own_demonstrations(visible.prompts(), [COLUMN], np.arange(len(searched)))):
        if shown.finding.level == "leak":
            findings.insert(0, _demonstrated(visible, shown))
        else:
            notes.append(Notice("few-own-demonstrations", finding=shown.finding.message, mend=shown.finding.mend))
    unchecked = list(scans[0].unchecked)
    if len(searched) < len(answers):
        unchecked.append(Notice("unchecked-lone-answers", count=len(answers) - len(searched)))
    if not scans[0].enough_rows:
        unchecked.append(Notice("unchecked-unreliable-markers"))
        if not findings and not could_find(classes, 1.0, LEAST_EVIDENCE):
            findings.append(Finding.of("inconclusive", Notice("too-few-inputs", inputs=distinct.total())))
    return Audit(findings, notes, unchecked)


def allow_for_reasoning(
    subject: Subject, answers: Sequence[RowAnswer], stem: Ids, findings: list[Finding]
) -> list[Finding]:
    """In plain text, a marker that stands only where the model may be writing its own reasoning is no proven leak."""
    markers = [finding for finding in findings if finding.message.code == "marker-in-sight"]
    reasoned = as_if_reasoned(answers) if markers else []
    if not reasoned or find_leaks(subject, reasoned, stem).verdict == "leak":
        return findings
    return [
        Finding.of("inconclusive", Notice("marker-or-reasoning", **f.message.values), f.rows, f.alignment)
        if f in markers
        else f
        for f in findings
    ]


def _leak(visible: VisibleTexts, corpus: Corpus, found: ScanFinding) -> Finding:
    subject, marker, texts = visible.subject, found.handle, corpus.texts(COLUMN)
    marked = list(range(len(texts)))
    if marker is not None and not marker.on_options:
        marked = [at for at, text in enumerate(texts) if _gives(found, text, corpus.targets[at])] or marked
    at = marked[0]
    answer = visible.answers[at]
    spans = marker.spans(texts[at], frame=False) if marker and texts[at].startswith(visible.texts[at]) else []
    places = sorted(visible.places(at, spans))
    example = ""
    if places:
        tokens = subject.quote(answer.example.ids[place] for place in places)
        example = Notice("marker-example", row=answer.row, tokens=tokens, place=places[0], target=answer.name(subject))
    code = "marker-in-sight-of-pooling" if subject.classifies else "marker-in-sight"
    message, mend = Notice(code, finding=found.message, example=example), Notice("take-marker-out")
    if subject.shift:
        has_loss = any(answer.example.labels[place] != IGNORED for place in places)
        mend = Notice("take-marker-out-or-mask-prompt" if has_loss else "take-marker-out-or-supervise", mend=mend)
    rows = rows_of(visible.answers[at] for at in marked)
    return Finding("leak", message, mend, rows, answer.draw(subject, len(visible.stem), places))


def _demonstrated(visible: VisibleTexts, shown: OwnDemonstrations) -> Finding:
    at, span = next(iter(shown.spans.items()))
    drawn = visible.answers[at].draw(visible.subject, len(visible.stem), visible.places(at, [span], in_prompt=True))
    rows = rows_of(visible.answers[at] for at in shown.spans)
    return Finding("leak", Notice.of(shown.finding.message), Notice.of(shown.finding.mend), rows, drawn)


def _gives(found: ScanFinding, text: str, target: np.ndarray) -> bool:
    """Whether the row has the marker in the form that its class has."""
    marker = found.handle
    assert marker is not None
    reading = marker.read(text)
    gold = int(target[marker.slot])
    return bool(reading) and (marker.shown(text) == gold or reading == marker.reading(marker.forms[gold]))
