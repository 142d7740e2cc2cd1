"""Markers of the class in sight of the read position, as the scan's detector finds them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from labelprobe.auditing.answers import RowAnswer, are_class_sets
from labelprobe.auditing.result import Finding, rows_of
from labelprobe.auditing.sights import COLUMN, Sights
from labelprobe.auditing.subject import Subject
from labelprobe.encoding.vocabulary import Ids
from labelprobe.scanning.corpus import Corpus
from labelprobe.scanning.demonstrations import MARKER, OwnDemonstrations, own_demonstrations
from labelprobe.scanning.detector import detect
from labelprobe.scanning.evidence import RISK, could_find
from labelprobe.scanning.result import ScanFinding

# Some twenty rows hold too little evidence for the scan's bar, even of a marker that is never wrong. There a false
# alarm is the lesser harm, so the bar is lowered. With still less evidence, the audit is inconclusive.
AMPLE_EVIDENCE, LEAST_EVIDENCE, RISK_IN_FEW_ROWS = 12.0, 7.0, 0.1


class MarkerSearch(NamedTuple):
    findings: list[Finding]
    notes: list[str]
    unchecked: list[str]


def find_leaks(subject: Subject, answers: Sequence[RowAnswer], stem: Ids) -> MarkerSearch:
    """A `leak` of the detector's is a finding, and a `suspect` a note."""
    sizes = Counter(answer.value for answer in answers)
    searched = [answer for answer in answers if sizes[answer.value] > 1 or are_class_sets(subject, [answer])]
    sights, scans = Sights(subject, searched, stem), []
    distinct = Counter(value for _, value in {*zip(sights.texts, (a.value for a in searched), strict=True)})
    classes = np.array([*distinct.values()])
    is_ample = are_class_sets(subject, searched) or could_find(classes, 1.0, AMPLE_EVIDENCE)
    for corpus in sights.corpora():
        scan = detect(corpus, notes=False, risk=RISK if is_ample else RISK_IN_FEW_ROWS)
        # Demonstrations are judged below, in the whole prompts.
        scans.append(replace(scan, findings=tuple(found for found in scan.findings if found.marker != MARKER)))
        if scans[-1].at("leak"):
            break
    findings = [_leak(sights, corpus, found) for found in scans[-1].at("leak")]
    notes = [f"Suspect: {found.message}" for found in scans[0].at("suspect")]
    if searched and (shown := own_demonstrations(sights.prompts(), [COLUMN], np.arange(len(searched)))):
        if shown.finding.level == "leak":
            findings.insert(0, _demonstrated(sights, shown))
        else:
            notes.append(f"{shown.finding.message} {shown.finding.mend}")
    unchecked = [sentence[0].lower() + sentence[1:].rstrip(".") for sentence in scans[0].unchecked]
    if len(searched) < len(answers):
        unchecked.append(f"markers in examples whose answer occurs only once ({len(answers) - len(searched):,})")
    if not scans[0].enough_rows:
        unchecked.append("markers that are sometimes wrong (too few rows)")
        if not findings and not could_find(classes, 1.0, LEAST_EVIDENCE):
            message = (
                f"{distinct.total():,} different inputs, in these classes, are too few to tell a marker from chance."
            )
            findings.append(Finding("inconclusive", message, "Give more rows, above all of the rare classes."))
    return MarkerSearch(findings, notes, unchecked)


def _leak(sights: Sights, corpus: Corpus, found: ScanFinding) -> Finding:
    subject, marker, texts = sights.subject, found.handle, corpus.texts(COLUMN)
    marked = list(range(len(texts)))
    if marker is not None and not marker.on_options:
        marked = [at for at, text in enumerate(texts) if _gives(found, text, corpus.targets[at])] or marked
    at = marked[0]
    answer = sights.answers[at]
    spans = marker.spans(texts[at], frame=False) if marker and texts[at].startswith(sights.texts[at]) else []
    places = sorted(sights.places(at, spans))
    seen = ""
    if places:
        shown = subject.quote(answer.example.ids[place] for place in places)
        seen = f" Row {answer.row} has {shown} at token {places[0]}, and its target is {answer.name(subject)}."
    reader = "pooled token" if subject.classifies else "position that predicts the class"
    return Finding(
        "leak",
        f"The {reader} can see a marker of it. {found.message}{seen}",
        "Take the marker out of the input, or make it the same for every class."
        + " If it is the answer itself, put the loss on its first token." * subject.shift,
        rows_of(sights.answers[at] for at in marked),
        answer.draw(subject, len(sights.stem), places),
    )


def _demonstrated(sights: Sights, shown: OwnDemonstrations) -> Finding:
    at, span = next(iter(shown.spans.items()))
    drawn = sights.answers[at].draw(sights.subject, len(sights.stem), sights.places(at, [span], in_prompt=True))
    rows = rows_of(sights.answers[at] for at in shown.spans)
    return Finding("leak", shown.finding.message, shown.finding.mend, rows, drawn)


def _gives(found: ScanFinding, text: str, target: np.ndarray) -> bool:
    """Whether the row has the marker in the form that its class has."""
    marker = found.handle
    assert marker is not None
    reading = marker.read(text)
    own = int(target[marker.slot])
    return bool(reading) and (marker.shown(text) == own or reading == marker.reading(marker.forms[own]))
