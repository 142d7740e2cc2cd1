"""Try the cures in order, choose on validation rows alone, and judge the one chosen on test rows."""

from collections.abc import Callable
from functools import cache
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from labelprobe.analysis.naming import short_model
from labelprobe.analysis.repair import Attempt, Repair, Yardstick, is_cured
from labelprobe.data.sampling import stratified_rows
from labelprobe.data.task import Split
from labelprobe.repairing.counting import COUNTED_ROWS, WordCount
from labelprobe.repairing.cures import BRIEF, refit_readout, train_on
from labelprobe.repairing.patient import Patient
from labelprobe.repairing.votes import can_vote
from labelprobe.store.conditions import Conditions

TRAIN_ROWS, VALIDATION_ROWS, TEST_ROWS = 800, 100, 1000
LEAST_PER_CLASS = 5  # Validation rows, where there are many classes.
READOUT_SHARE = 2  # Times the rows for training, since a row costs the readout under half as much.
VOTED_SHARE, SETTLED_SHARE = 1.5, 0.75  # With votes it has less to learn, and least where words settle the class.
VOTED_A_CLASS = 60
ENOUGH = 0.95  # More than a cure needs, since a few validation rows can flatter it.
GENTLE = 0.3  # Of the learning rate, on top of a refitted readout.


def cure(
    patient: Patient,
    retrained: Patient | None = None,
    train_rows: int = TRAIN_ROWS,
    eval_rows: int = TEST_ROWS,
    tell: Callable[[str], None] = lambda _: None,
) -> tuple[Repair, Patient | None]:
    """The account, and the best attempt if any was made. `retrained` is a model that never saw the marker."""
    started, own, tried, best = perf_counter(), patient.classifier, list[Attempt](), None
    rows, words = max(VALIDATION_ROWS, LEAST_PER_CLASS * len(patient.task.classes)), WordCount(patient)

    def yardstick(split: str, most: int, before: Conditions, reference: Conditions | None) -> Yardstick:
        """A retrained model, or failing that the better of a count of words and what the model could do already."""
        if reference:
            return Yardstick("retraining", reference["absent"])
        counted = Yardstick("a bag of words", words.score(patient.rows(split, most)))
        return max(counted, Yardstick("the original without the marker", before["absent"]), key=lambda one: one.score)

    tell("checking the model")
    original, split = cache(patient.conditions), "test" if "test" in patient.task.splits else "validation"
    before = original("validation", rows)
    # The test rows may show that a cure is needed, but have no say in which.
    if (
        _needs_cure(before)
        or _needs_cure(original("validation", max(rows, eval_rows)))
        or original(split, eval_rows).leaning == "leans"
    ):
        aim = yardstick("validation", rows, before, retrained.conditions("validation", rows) if retrained else None)
        # Layers that have learnt the task are kept. Those that learnt only the marker do worse than pretrained ones.
        has_task = before["absent"] >= aim.needed(before.chance)
        reset = patient.pretrained is not None and not has_task
        vote = not has_task and can_vote(own, patient.task) and words.tell_the_class()
        fit_rows = _readout_rows(train_rows, len(patient.task.classes), words if vote else None)
        tried, best = _try(patient, reset, vote, aim, fit_rows, train_rows, rows, tell)
    seconds = perf_counter() - started
    tell("scoring")
    first = original(split, eval_rows)
    after, reference = (one.conditions(split, eval_rows) if one else None for one in (best, retrained))
    held_against = yardstick(split, eval_rows, first, reference) if tried else None
    marker = own.marking.description if own.marking else f"the label in {own.spec.layout.name}"
    model = short_model(own.spec.model)
    return Repair(marker, model, split, first, after or first, tuple(tried), held_against, seconds, reference), best


def _needs_cure(own: Conditions) -> bool:
    """A few rows can miss a weak lean, so a model is left alone only on the word of more."""
    return own.leaning in ("leans", "unclear")


def _readout_rows(train_rows: int, classes: int, voting: WordCount | None) -> int:
    share = READOUT_SHARE if voting is None else SETTLED_SHARE if voting.settle_the_class() else VOTED_SHARE
    return min(READOUT_SHARE * train_rows, max(round(share * train_rows), VOTED_A_CLASS * classes))


def _is_enough(attempt: Attempt, aim: Yardstick, outnumbered: bool = False) -> bool:
    """Training on top of votes doubles the cost and seldom gains, so their whole interval must be short of a cure.

    `outnumbered` training would see under half as many rows as were counted. From reset layers it then does harm more
    often than good, and a few validation rows cannot tell which.
    """
    own = attempt.conditions
    if not attempt.has_votes:
        return is_cured(own, aim, ENOUGH)
    may_do = min(score.high for score in own.scores.values()) >= aim.needed(own.chance)
    return not own.follows and (may_do or (outnumbered and attempt.was_reset))


def _try(
    patient: Patient,
    reset: bool,
    vote: bool,
    aim: Yardstick,
    fit_rows: int,
    train_rows: int,
    rows: int,
    tell: Callable[[str], None],
) -> tuple[list[Attempt], Patient]:
    """The readout, with votes or without, then training unless that is enough, and the better of the two."""
    train, tried, models = patient.task.splits["train"], list[Attempt](), list[Patient]()

    def attempt(name: str, make: Callable[[], Patient | None]) -> None:
        name, began = "reset+" * reset + name, perf_counter()
        tell(f"trying {name}")
        if cured := make():
            tried.append(Attempt(name, cured.conditions("validation", rows), perf_counter() - began))
            models.append(cured)

    fitting = stratified_rows(train, fit_rows)
    rest = np.delete(np.arange(len(train)), fitting)
    # The readout gets its own rows right, so training on top of it needs others. Those may have been counted.
    fresh = _some(train, rest, train_rows if len(rest) >= train_rows else 0)
    more = _some(train, rest, max(0, COUNTED_ROWS - len(fitting)))
    counted = train.take(np.concatenate([fitting, more])) if vote else None
    attempt("votes" if vote else "readout", lambda: refit_readout(patient, train.take(fitting), reset, counted))
    if not tried or not len(fresh):
        attempt("training", lambda: train_on(patient, train, train_rows, reset))
    elif not _is_enough(tried[0], aim, 2 * train_rows < len(counted or ())):
        count = -(-train_rows // 2) if is_cured(tried[0].conditions, aim) else train_rows
        attempt("training", lambda: train_on(models[0], train.take(fresh), count, lr=GENTLE * BRIEF["lr"]))
    return tried, models[[one.method for one in tried].index(Attempt.best(tried).method)]


def _some(split: Split, rows: NDArray[np.integer], most: int) -> NDArray[np.integer]:
    return rows[stratified_rows(split.take(rows), most)] if len(rows) else rows
