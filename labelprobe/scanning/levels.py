"""Levels: one judgement of a marker, from how right it is, how many rows it stands in, and its separation."""

from typing import Literal

import numpy as np

from labelprobe.scanning.evidence import Strength
from labelprobe.scanning.result import Level
from labelprobe.scanning.separation import FOREIGN, Separation
from labelprobe.scanning.settings import ScanSettings

# What a level rests on: all the rows, those that the marker stands in, or those of two classes.
Basis = Literal["all", "marked", "pair"]


def judge_level(separation: Separation, strength: Strength, settings: ScanSettings) -> tuple[Level, Basis]:
    """The nearer a marker stands to the content, the more it needs, and the fewer ways it has to show that."""
    leak, suspect = settings.reliability_needed(separation)
    is_foreign, reliability = separation in FOREIGN, strength.reliability
    # Among many classes, some one class always has a word, a length or a comma that the others lack.
    is_niche = strength.class_share < settings.least_class_share
    if separation == "named":
        reliability = strength.overall
    elif is_niche and is_foreign:
        leak = settings.strong_reliability if separation == "added" else settings.leak_reliability
    elif is_niche and (separation != "style" or reliability < settings.flawless):
        reliability = strength.overall
    if reliability >= leak:
        is_partial = strength.precision > max(reliability + settings.grouping_gain, settings.strong_reliability)
        return "leak", "marked" if is_partial else "all"
    if is_foreign and strength.pair_reliability >= settings.leak_reliability:
        return "leak", "pair"

    coverages, precisions = zip(*settings.leak_where_it_stands, strict=True)
    coverage = strength.coverage * (settings.added_coverage if separation == "added" else 1)
    is_decisive = coverage >= coverages[0] and strength.precision >= np.interp(coverage, coverages, precisions)
    if is_foreign and is_decisive:
        return "leak", "marked"
    is_telling = strength.coverage >= settings.suspect_coverage and strength.precision >= settings.suspect_precision
    if (is_foreign and is_telling) or (is_decisive and separation in ("style", "named")):
        return "suspect", "marked"
    return "suspect" if reliability >= suspect else "note", "all"
