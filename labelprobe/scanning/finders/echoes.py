"""Echoes: a row's own class, by name or by code, in its text."""

import re
from dataclasses import replace

import numpy as np

from labelprobe.scanning.candidates import Candidate, Finder
from labelprobe.scanning.characters import first_few
from labelprobe.scanning.evidence import Labels, table_evidence
from labelprobe.scanning.induction import at_an_edge
from labelprobe.scanning.markers import (
    EchoMarker,
    Marker,
    PatternMarker,
    Spellings,
    name_patterns,
)


class EchoFinder(Finder):
    """A text shows the class that it names most, beyond the mentions that every text has."""

    def propose(self, labels: Labels) -> list[Candidate]:
        if not (spellings := labels.spellings):
            return []
        settings, marker = self.settings, EchoMarker(names=spellings)
        counts = np.zeros((len(self.texts), len(spellings)), dtype=np.int32)
        for row, text in enumerate(self.texts):
            for _, label in marker.mentions(text):
                counts[row, label] += 1
        usual = np.sort(counts, axis=0)[int(settings.unlisted_rows * len(self.texts))]
        counts -= usual
        top = np.sort(counts, axis=1)[:, -2:]
        shown = np.where(top[:, 1] > top[:, 0].clip(0), counts.argmax(axis=1), -1)
        table, threshold = labels.table(shown + 1), labels.threshold()
        if table_evidence(table) < threshold:
            return []
        # Only a class's own name counts: one that leans to another class is an ordinary word.
        rates = labels.rates(table[1:])
        right = np.flatnonzero((rates.argmax(axis=1) == np.arange(len(rates))) & (rates.max(axis=1) > 0))
        excess = rates[right, right] - (rates[right].sum(axis=1) - rates[right, right]) / (len(labels.names) - 1)
        if excess.max(initial=0) < max(settings.echo_excess, rates.max(initial=0) / 2):
            return []
        names = [each[0] for each in spellings if each]
        description = f"the row's own class by name ({first_few(names)})"
        marker = replace(marker, description=description, usual=tuple(usual.tolist()), keeps_list=bool(usual.any()))
        found = [Candidate(marker, "echo", threshold, "named")]
        if placed := at_an_edge(self.texts, "|".join(name_patterns(spellings)), settings):
            placed = replace(placed, description=f"{description} at the {placed.side}")
            found.append(Candidate(placed, "echo", threshold, "named", settings.priorities.name_at_an_edge))
        return found


def is_echo(marker: Marker, spellings: Spellings) -> bool:
    """Whether most of its forms name the class that they stand for. A `key: value` slot is a template all the same."""
    frame = marker.frame if isinstance(marker, PatternMarker) else ("", "")
    if re.search(r"[:=：]\W*$", frame[0]):
        return False
    names = EchoMarker(names=spellings)
    forms = [(label, form.join(frame)) for label, form in enumerate(marker.forms) if form and spellings]
    named = [label in (whose for _, whose in names.mentions(text)) for label, text in forms]
    return 2 * sum(named) > len(named) and not marker.edges
