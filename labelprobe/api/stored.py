"""Open what a study stored, and classify new texts with it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from labelprobe.store.run import Run
from labelprobe.studies.study import Study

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
    from labelprobe.models.restoring import restore

    return restore(run if isinstance(run, Run) else Run(run), model, device, trust_remote_code)


def predict(
    run: Run | str | Path,
    data: Any,
    *,
    text_column: str | None = None,
    config: str | None = None,
    encoding: str | None = None,
    model: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> pd.DataFrame:
    """Classify a list of texts, or any table that `load_task` reads, in the run's evaluation layout."""
    run = run if isinstance(run, Run) else Run(run)
    from labelprobe.models.restoring import restore
    from labelprobe.running.predicting import prediction_table, read_texts

    rows, texts = read_texts(data, text_column, config, encoding)
    return prediction_table(restore(run, model, device, trust_remote_code, texts), run.classes, rows, texts)
