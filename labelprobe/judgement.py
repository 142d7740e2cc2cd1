"""The three questions, their answers, and the thresholds that decide them.

    question                     a fault              perhaps one   none            cannot tell
    Is the label in the input?   leak                 suspect       clean, safe     inconclusive
    Does the model use it?       leans                              does not lean   unclear, inconclusive
    What does it cost?           collapsed, degraded                held            undertrained, inconclusive

Scores are fractions, and a score's lead is what it has over chance.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Leak = Literal["leak", "suspect", "clean", "inconclusive"]
Leaning = Literal["leans", "does not lean", "unclear", "inconclusive"]
Cost = Literal["held", "degraded", "collapsed", "undertrained", "inconclusive"]
Cure = Literal["cured", "marker-free", "left alone", "not cured"]
HARMED = frozenset({"degraded", "collapsed"})

LEAST_MARGIN = 0.05
"""The lead that a score needs however many texts there are. A share of a smaller one is a share of noise."""
LEAST_DEVIATIONS = 3
"""The lead that a score needs on few texts, in standard deviations of guessing."""
HELD_FROM = 0.9
"""The share of a lead that counts as all of it."""
COLLAPSED_FROM = 0.5
"""The share of a lead at or below which a model is nearer to guessing than to its reference."""
FOLLOWS_FROM = 0.1
"""The share of texts that follow a wrong label or marker, from which a model is said to use it."""


class Score(NamedTuple):
    """With its 95% interval over texts."""

    value: float
    low: float
    high: float


def retained(score: float, reference: float, chance: float) -> float:
    """The share of the reference's lead that the score has. Against a reference of 1, this is a reliability."""
    return (score - chance) / (reference - chance)


def holds(score: float, reference: float, chance: float) -> bool:
    """Whether the score retains `HELD_FROM` of the reference's lead. Unlike `retained`, it needs no lead."""
    return score - chance >= HELD_FROM * (reference - chance)


def allowed_loss(reference: float, chance: float) -> float:
    """How far a score may fall below the reference and still hold."""
    return (1 - HELD_FROM) * max(0, reference - chance)


def beats_chance(score: float, chance: float, chance_sd: float) -> bool:
    return score - chance > max(LEAST_MARGIN, LEAST_DEVIATIONS * chance_sd)


def follows(swap_follow: float | None) -> bool:
    """Whether a wrong label or marker is followed too often for a sound model. Not so if it was not measured."""
    return swap_follow is not None and swap_follow >= FOLLOWS_FROM


def judge_leak(levels: Iterable[str], enough_rows: bool) -> Leak:
    """Is the label in the input? `levels` are those of the findings."""
    found = set(levels)
    if "leak" in found:
        return "leak"
    if "suspect" in found:
        return "suspect"
    return "clean" if enough_rows else "inconclusive"


def judge_leaning(score: float, chance: float, drops: dict[str, Score], swap_follow: Score | None) -> Leaning:
    """Does the model use it? `drops` are what the `score` with the marker loses in each other condition.

    Leaning takes a loss that is both large and beyond chance, and not leaning takes no large loss at all.
    """
    allowed = allowed_loss(score, chance)
    # A wrong marker's words may mean something, and sway even a model that never saw it. So that may cost double.
    large = [drop for name, drop in drops.items() if drop.value > (2 * allowed if name == "reversed" else allowed)]
    certain = [drop.low > 0 for drop in large]
    if swap_follow and follows(swap_follow.value):
        certain.append(swap_follow.low > FOLLOWS_FROM / 2)
    if not certain:
        return "does not lean"
    return "leans" if any(certain) else "unclear"


def judge_cost(share: float) -> Cost:
    """What does it cost? `share` is what is `retained`."""
    if share >= HELD_FROM:
        return "held"
    return "collapsed" if share <= COLLAPSED_FROM else "degraded"
