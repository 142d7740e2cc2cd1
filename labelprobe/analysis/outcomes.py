"""The outcome of a run: how much of the baseline's margin over chance it kept."""

from typing import NamedTuple

from labelprobe.store.record import Measures, Plan

HELD_FROM, COLLAPSED_FROM = 0.9, 0.5
RELIES_FROM = 0.5  # Of texts whose prediction follows a wrong label.
LEAST_MARGIN, LEAST_DEVIATIONS = 0.05, 3


class Outcome(NamedTuple):
    retained: float | None
    outcome: str | None


def keeps_leak(plan: Plan) -> bool:
    """Whether the data's own leak is still in the inputs that the run is scored on."""
    verdict, layout = plan.verdict, plan.spec.layout
    return bool(verdict.marker) and verdict.marker_field not in layout.train_only and not layout.marker


def judge_outcome(
    run: Measures, excl: Measures | None, reliability: float = 1.0, scored_with_leak: bool = False
) -> Outcome:
    """Both are None without a baseline, and `retained` is when the baseline is too near chance to divide by.

    A run that is scored with a marker of the data is judged without it, against the better of its own score and the
    baseline's. If the marker was not taken out, a loss still counts, but a good score shows nothing.
    """
    if run.macro_f1_without_marker is not None:
        better = max(run, excl or run, key=lambda measures: measures.macro_f1)
        found = _against(run.model_copy(update={"macro_f1": run.macro_f1_without_marker}), better, reliability)
        follows = (run.swap_follow or 0) >= RELIES_FROM
        return found._replace(outcome="degraded") if found.outcome == "held" and follows else found
    found = _against(run, excl, reliability)
    return Outcome(None, "inconclusive") if found.outcome == "held" and scored_with_leak else found


def _against(run: Measures, excl: Measures | None, reliability: float) -> Outcome:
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
