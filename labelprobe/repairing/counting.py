"""WordCount: what a bag of words scores without the marker, to hold a cure against when nothing better is at hand."""

from functools import cached_property
from typing import Any

import numpy as np

from labelprobe.data.metrics import chance_level, f1_scores
from labelprobe.data.task import Split
from labelprobe.repairing.patient import Patient
from labelprobe.store.conditions import LEAST_MARGIN

COUNTED_ROWS, CHECKED_ROWS = 5_000, 1_000
MOSTLY = 0.75  # Of the way from guessing to a perfect score.
WORD = r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+|\S"


class WordCount:
    def __init__(self, patient: Patient) -> None:
        self.patient = patient

    def score(self, split: Split) -> float:
        predicted = np.reshape(self._fitted.predict(self._texts(split)), split.targets.shape).astype(int)
        return f1_scores(split.targets, predicted)["macro_f1"]

    def tell_the_class(self) -> bool:
        """Whether words alone beat guessing on validation rows."""
        score, chance = self._checked
        return score >= chance + LEAST_MARGIN

    def settle_the_class(self) -> bool:
        """Whether they leave little for anything else to tell."""
        score, chance = self._checked
        return score >= chance + MOSTLY * (1 - chance)

    @cached_property
    def _checked(self) -> tuple[float, float]:
        split = self.patient.rows("validation", CHECKED_ROWS)
        return self.score(split), chance_level(split.targets)["chance"]

    @cached_property
    def _fitted(self) -> Any:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import RidgeClassifier
        from sklearn.pipeline import make_pipeline

        train = self.patient.rows("train", COUNTED_ROWS)
        model = make_pipeline(TfidfVectorizer(token_pattern=WORD, sublinear_tf=True), RidgeClassifier())
        return model.fit(self._texts(train), train.targets if self.patient.task.multi_label else train.targets[:, 0])

    def _texts(self, split: Split) -> list[str]:
        marking, columns = self.patient.classifier.marking, self.patient.task.text_columns
        bare = map(marking.absent, split.examples) if marking else split.examples
        return [" ".join(one.fields[column] for column in columns) if len(columns) > 1 else one.text for one in bare]
