"""Try the cures in order, choose on validation rows alone, and judge the one chosen on test rows."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from labelprobe.analysis.naming import short_model
from labelprobe.analysis.repair import Attempt, Repair, Yardstick, is_cured
from labelprobe.data.metrics import f1_scores
from labelprobe.repairing.cures import CURES
from labelprobe.repairing.patient import Patient

TRAIN_ROWS, VALIDATION_ROWS, TEST_ROWS = 800, 150, 1000
WORD_ROWS = 5_000


def cure(
    patient: Patient,
    retrained: Patient | None = None,
    train_rows: int = TRAIN_ROWS,
    eval_rows: int = TEST_ROWS,
    tell: Callable[[str], None] = lambda _: None,
) -> tuple[Repair, Patient | None]:
    """The account, and the best attempt if any was made. `retrained` is a model that never saw the marker."""
    started, own, tried = perf_counter(), patient.classifier, list[Attempt]()
    tell("checking the model")
    before, best, yardstick = patient.conditions("validation", VALIDATION_ROWS), None, None
    if before.leaning in ("leans", "unclear"):
        yardstick = _yardstick(patient, retrained)
        for name, (make, share) in CURES.items():
            tell(f"trying {name}")
            began = perf_counter()
            if (cured := make(patient, max(1, int(share * train_rows)))) is None:
                continue
            tried.append(Attempt(name, cured.conditions("validation", VALIDATION_ROWS), perf_counter() - began))
            if Attempt.best(tried, yardstick) is tried[-1]:
                best = cured
            # Only a real retraining shows that a dearer cure has nothing left to win.
            if retrained and is_cured(tried[-1].conditions, yardstick, exactly=True):
                break
    seconds, split = perf_counter() - started, "test" if "test" in patient.task.splits else "validation"
    tell("scoring")
    first = patient.conditions(split, eval_rows)
    after, reference = (one.conditions(split, eval_rows) if one else None for one in (best, retrained))
    marker = own.marking.description if own.marking else f"the label in {own.spec.layout.name}"
    return Repair(
        marker, short_model(own.spec.model), split, first, after or first, tuple(tried), yardstick, seconds, reference
    ), best


def _yardstick(patient: Patient, retrained: Patient | None) -> Yardstick:
    """What a cure is held against on the validation rows: a retrained model, or failing that a count of words."""
    if retrained:
        return Yardstick("retraining", retrained.conditions("validation", VALIDATION_ROWS)["absent"])
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import RidgeClassifier

    marking = patient.classifier.marking
    train, validation = patient.rows("train", WORD_ROWS), patient.rows("validation", VALIDATION_ROWS)
    bare = [list(map(marking.absent, split.examples)) if marking else split.examples for split in (train, validation)]
    several = len(patient.task.text_columns) > 1
    known, new = (
        [" ".join(e.fields[c] for c in patient.task.text_columns) if several else e.text for e in own] for own in bare
    )
    words = TfidfVectorizer(token_pattern=r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+|\S", sublinear_tf=True)
    targets = train.targets if patient.task.multi_label else train.targets[:, 0]
    predicted = RidgeClassifier().fit(words.fit_transform(known), targets).predict(words.transform(new))
    score = f1_scores(validation.targets, np.reshape(predicted, validation.targets.shape).astype(int))["macro_f1"]
    return Yardstick("a bag of words", score)
