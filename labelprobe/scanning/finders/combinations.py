"""Combinations: two things that tell little by themselves, and give the class together."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from labelprobe.scanning.candidates import Candidate, Finder, Part, lumped
from labelprobe.scanning.evidence import Labels, table_evidence
from labelprobe.scanning.markers import CombinedMarker
from labelprobe.scanning.settings import ScanSettings


def distinct_parts(finders: Sequence[Finder], settings: ScanSettings) -> list[Part]:
    """The finders' parts that split the texts in a few large sets, each way of splitting once."""
    parts = dict[bytes, Part]()
    for part in (part for finder in finders for part in finder.parts()):
        values = pd.factorize(lumped(part.values))[0]
        if values.max() < settings.part_values and np.bincount(values).max() < settings.nearly_all * len(values):
            parts.setdefault(values.tobytes(), part._replace(values=values))
    return list(parts.values())[: settings.most_parts]


def _vary_freely(one: Part, other: Part, settings: ScanSettings) -> bool:
    """Whether most of their values meet, as two forms of one marker never do."""
    met = len(np.unique(one.values * settings.part_values + other.values))
    return bool(met >= settings.most * (one.values.max() + 1) * (other.values.max() + 1))


def combined(parts: Sequence[Part], labels: Labels) -> list[Candidate]:
    """The pair whose evidence is farthest beyond that of its halves, if the gain alone passes the threshold."""
    settings = labels.settings
    every = combinations(range(len(parts)), 2)
    pairs = [(one, other) for one, other in every if _vary_freely(parts[one], parts[other], settings)]
    threshold = labels.threshold(len(pairs), settings.rare_risk)
    alone = [max(0.0, table_evidence(labels.table(part.values))) for part in parts]
    gains = [
        table_evidence(labels.table(parts[one].values * settings.part_values + parts[other].values))
        - alone[one]
        - alone[other]
        for one, other in pairs
    ]
    if max(gains, default=0) < threshold:
        return []
    first, second = (parts[at].marker() for at in pairs[int(np.argmax(gains))])
    marker = CombinedMarker(
        parts=(first, second),
        description=f"{first.description} together with {second.description}",
        in_content=first.in_content or second.in_content,
    )
    return [Candidate(marker, "template", threshold, "named", settings.priorities.block)]
