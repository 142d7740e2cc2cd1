"""The outcome of a run: how much of the baseline's margin over chance it kept. The verdict plays no part."""

from typing import NamedTuple

from labelprobe.store.record import Measures

HELD_FROM, COLLAPSED_FROM = 0.9, 0.5
RELIES_FROM = 0.5  # Of texts whose prediction follows a wrong label.
LEAST_MARGIN, LEAST_DEVIATIONS = 0.05, 3


class Outcome(NamedTuple):
    retained: float | None
    outcome: str | None


def judge_outcome(run: Measures, excl: Measures | None, reliability: float = 1.0) -> Outcome:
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
    if (run.training_layout_f1 - excl.chance) / margin < HELD_FROM and not _copies(run, excl.chance, reliability):
        return Outcome(retained, "undertrained")
    return Outcome(retained, "collapsed" if retained <= COLLAPSED_FROM else "degraded")


def _copies(run: Measures, chance: float, reliability: float) -> bool:
    """A label that is only sometimes right caps a copier's score in its own layout, so the swap has to tell.

    The cap is not enough alone: a half-trained model that ignores the label can score as much.
    """
    if not 0 < reliability < 1 or run.swap_follow is None:
        return False
    at_cap = run.training_layout_f1 - chance >= HELD_FROM * reliability * (1 - chance)
    return run.swap_follow >= (RELIES_FROM if at_cap else HELD_FROM)
