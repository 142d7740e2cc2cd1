"""How strong is a leak? It depends on how far the marker stands from the content."""

import numpy as np

from labelprobe.scanning.candidates import Standing
from labelprobe.scanning.evidence import Labels
from labelprobe.scanning.markers import ABSENT
from labelprobe.scanning.result import Level
from labelprobe.scanning.strength import Strength
from labelprobe.scanning.tokens import Ints

LEAK = 0.7
SUSPECT: dict[Standing, float] = {
    "apart": 0.2,
    "loose": 0.45,
    "scattered": 0.6,
    "ordinary": 0.6,
    "whole": 0.7,
    "bare": np.inf,
}
# For words in running text: the precision and recall, and what both must be sure to exceed.
WORD_LEVELS: tuple[tuple[Level, float, float], ...] = (("leak", 0.95, 0.9), ("suspect", 0.9, 0.85))


def level_of(standing: Standing, strength: Strength, values: Ints, readings: list[str], labels: Labels) -> Level:
    if standing in ("apart", "loose", "scattered") and strength.reliability >= LEAK:
        return "leak"
    if standing in ("ordinary", "bare"):
        hits, carriers, sizes = word_counts(values, readings, labels)
        most = np.maximum(np.maximum(carriers, sizes), 1)
        for level, least, sure in WORD_LEVELS:
            if ((hits >= least * most) & (_lower_bound(hits, most) >= sure)).any():
                return level
    return "suspect" if strength.reliability >= SUSPECT[standing] else "note"


def word_counts(values: Ints, readings: list[str], labels: Labels) -> tuple[Ints, Ints, Ints]:
    """`[class]`: its rows that have one of its forms, all rows that have one, and all its rows."""
    table = labels.table(values)
    table[[reading == ABSENT for reading in readings[: len(table)]]] = 0
    owner, classes = (table / np.maximum(labels.sizes, 1)).argmax(axis=1), len(labels.names)
    hits = np.bincount(owner, table[np.arange(len(table)), owner], classes)
    return hits.astype(int), np.bincount(owner, table.sum(axis=1), classes).astype(int), labels.sizes


def _lower_bound(hits: Ints, rows: Ints, z: float = 1.5) -> np.ndarray:
    """Wilson's."""
    return (hits + z * z / 2 - z * np.sqrt(hits * (rows - hits) / rows + z * z / 4)) / (rows + z * z)
