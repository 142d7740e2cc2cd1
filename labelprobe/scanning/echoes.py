"""Echoes: a row's own class, by name or by code, in its text."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from labelprobe.scanning.candidates import Candidate, Standing
from labelprobe.scanning.characters import quoted
from labelprobe.scanning.evidence import Labels, table_evidence
from labelprobe.scanning.kinds import EchoMarker, name_pattern
from labelprobe.scanning.markers import Marker
from labelprobe.scanning.patterns import PatternMarker, at_an_edge

Spellings = tuple[tuple[str, ...], ...]
AT_A_PLACE = 1.04  # More exact than a name anywhere, and less than a phrase that was grown to its frame.


def echoes(texts: Sequence[str], labels: Labels, spellings: Spellings) -> list[Candidate]:
    if not spellings:
        return []
    named = [own[0] for own in spellings if own]
    listed = ", ".join(map(quoted, named[:3])) + ", …" * (len(named) > 3)
    probe = EchoMarker(names=spellings)
    counts = np.zeros((len(texts), len(spellings)), dtype=np.int32)
    for row, text in enumerate(texts):
        for _, whose in probe.mentions(text):
            counts[row, whose] += 1
    usual = np.sort(counts, axis=0)[len(texts) // 50]
    counts -= usual
    top = np.sort(counts, axis=1)[:, -2:]
    shown = np.where(top[:, 1] > top[:, 0].clip(0), counts.argmax(axis=1), -1)
    # Only a class's own name counts: one that leans to another class is an ordinary word.
    rates = labels.table(shown + 1)[1:] / np.maximum(labels.sizes, 1)
    own = np.flatnonzero((rates.argmax(axis=1) == np.arange(len(rates))) & (rates.max(axis=1) > 0))
    bar = labels.bar(1)
    excess = rates[own, own] - (rates[own].sum(axis=1) - rates[own, own]) / (len(labels.names) - 1)
    if table_evidence(labels.table(shown + 1)) < bar or excess.max(initial=0) < max(0.17, 0.5 * rates.max(initial=0)):
        return []
    description = f"the row's own class by name ({listed})"
    marker = EchoMarker(
        description=description, names=spellings, usual=tuple(usual.tolist()), keeps_list=bool(usual.any())
    )
    # A digit or a letter turns up in any text.
    standing: Standing = "apart" if max(map(len, named)) > 2 else "loose"
    found = [Candidate(marker, "echo", bar, standing)]
    if placed := at_an_edge(texts, "|".join(name_patterns(spellings))):
        placed = replace(placed, description=f"{description} at the {placed.side}")
        found.append(Candidate(placed, "echo", bar, standing, AT_A_PLACE))
    return found


def name_patterns(spellings: Spellings) -> list[str]:
    """The longest first, so that no name is taken for a shorter one that it begins with."""
    names = dict.fromkeys(name.strip() for own in spellings for name in own if name.strip())
    return [name_pattern(name) for name in sorted(names, key=len, reverse=True)]


def is_echo(marker: Marker, spellings: Spellings) -> bool:
    """Whether most of its forms name the class that they stand for. A `key: value` slot is a template all the same."""
    frame = marker.frame if isinstance(marker, PatternMarker) else ("", "")
    if re.search(r"[:=：]\W*$", frame[0]):
        return False
    own = [
        any(re.search(name_pattern(name), form.join(frame)) for name in names if name.strip())
        for form, names in zip(marker.forms, spellings, strict=False)
        if form
    ]
    return 2 * sum(own) > len(own) and not marker.edges
