"""The outcome of a run: how much of the baseline's margin over chance it kept. The verdict plays no part."""

from typing import NamedTuple

from labelprobe.store.record import Measures

HELD_FROM, COLLAPSED_FROM = 0.9, 0.5
LEAST_MARGIN, LEAST_DEVIATIONS = 0.05, 3


class Outcome(NamedTuple):
    retained: float | None
    outcome: str | None


def judge_outcome(run: Measures, excl: Measures | None) -> Outcome:
    """Both are None without a baseline, and `retained` is when the baseline is too near chance to divide by."""
    if excl is None:
        return Outcome(None, None)
    margin = excl.macro_f1 - excl.chance
    if margin <= max(LEAST_MARGIN, LEAST_DEVIATIONS * excl.chance_sd):
        return Outcome(None, "inconclusive")
    retained = (run.macro_f1 - excl.chance) / margin
    if retained >= HELD_FROM:
        return Outcome(retained, "held")
    # A shortcut scores well in its own layout. A run that fails there too has not learnt anything yet.
    if (run.training_layout_f1 - excl.chance) / margin < HELD_FROM:
        return Outcome(retained, "undertrained")
    return Outcome(retained, "collapsed" if retained <= COLLAPSED_FROM else "degraded")
