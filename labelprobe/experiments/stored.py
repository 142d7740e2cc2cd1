"""Open what a study stored, and classify new texts with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from labelprobe.data.unlabelled import read_examples
from labelprobe.experiments.study import Study
from labelprobe.store.run import Run

if TYPE_CHECKING:
    from labelprobe.models.classifier import Classifier


def load_study(out: str | Path) -> Study:
    """Every run in an output folder."""
    return Study(out)


def load_run(folder: str | Path) -> Run:
    """One run, from its folder under `OUT/runs`."""
    return Run(folder)


def load_classifier(
    run: Run | str | Path, *, model: str | None = None, device: str = "auto", trust_remote_code: bool = False
) -> "Classifier":
    """A run's trained model, with `model`, `tokenizer`, `encode` and `scores`. Give `model` if its folder moved."""
    from labelprobe.models.classifier import restore

    return restore(run if isinstance(run, Run) else Run(run), model, device, trust_remote_code)


def predict(
    run: Run | str | Path,
    data: Any,
    *,
    text_column: str | Sequence[str] | None = None,
    choices_column: str | Sequence[str] | None = None,
    config: str | None = None,
    encoding: str | None = None,
    model: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> pd.DataFrame:
    """Classify a list of texts, or any table that `load_task` reads, in the run's evaluation layout.

    Columns are those that the run was trained on, unless others are named.
    """
    run = run if isinstance(run, Run) else Run(run)
    from labelprobe.experiments.predicting import prediction_table
    from labelprobe.models.classifier import restore

    record = run.record
    fields = [piece.field for piece in record.prompt.filled(False) if piece.field and not piece.options]
    given: dict[str, Any] = {
        "text_column": text_column,
        "choices_column": choices_column,
        "config": config,
        "encoding": encoding,
    }
    texts = record.data.reading.text_columns if record.data.reading else ()
    own = [name for name in fields if name not in texts or len(texts) == 1]
    rows, examples = read_examples(data, record.data.reading, fields=own, **given)
    classifier = restore(run, model, device, trust_remote_code, [example for example in examples if example.text])
    return prediction_table(classifier, run.classes, rows, examples)
