"""Classify new examples with a stored run, and write the predictions."""

import json
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import parquet

from labelprobe.data.metrics import NO_LABEL
from labelprobe.data.nesting import cell_text, plain
from labelprobe.data.table import LabelFrom
from labelprobe.data.task import Example, class_names
from labelprobe.data.unlabelled import read_examples
from labelprobe.models.classifier import ABSENT, Classifier, restore, score_all
from labelprobe.notices import Notice, log
from labelprobe.pages.rendering import to_csv
from labelprobe.probing.bridge import StoredClassifier
from labelprobe.probing.contrast import parsed, written
from labelprobe.store.run import Run
from perturbations import InputError


def load_classifier(
    run: Run | str | Path, *, model: str | None = None, device: str = "auto", trust_remote_code: bool = False
) -> StoredClassifier:
    """Load a run's trained model, with `model`, `tokenizer`, `encode`, `scores`, `attention` and `bridge`.

    Args:
        run: A Run, or its folder under `OUT/runs`.
        model: Where the pretrained model is, if its folder has moved.
        device: "cpu", or an accelerator such as "cuda", "cuda:1" or "mps". "auto" is one if there is any.
        trust_remote_code: Run code that comes with the model.
    """
    return StoredClassifier(restore(run if isinstance(run, Run) else Run(run), model, device, trust_remote_code))


def predict(
    run: Run | str | Path,
    data: Any,
    *,
    text_column: str | Sequence[str] | None = None,
    choices_column: str | Sequence[str] | None = None,
    label_from: LabelFrom | None = None,
    no_header: bool = False,
    config: str | None = None,
    encoding: str | None = None,
    model: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> pd.DataFrame:
    """Classify new texts with a stored run, in its evaluation layout.

    Args:
        run: A Run, or its folder under `OUT/runs`.
        data: A list of texts, or any table that `load_task` reads. It needs no labels.
        text_column, choices_column: The columns to read, if they are not named as the run's were.
        label_from, no_header: As for `load_task`.
        config, encoding: A Hub set's configuration, and a file's encoding.
        model, device, trust_remote_code: As for `load_classifier`.

    Returns:
        The data's columns, then `prediction`, its `probability`, and a `score_` column for each class. A run that
        is scored by generation gives `prediction` and the `reply` that it wrote. One that names no class predicts None.
    """
    run = run if isinstance(run, Run) else Run(run)
    reading = run.record.data.reading
    texts = reading.text_columns if reading else ()
    named = [piece.field for piece in run.record.prompt.filled(False) if piece.field and not piece.options]
    rows, examples = read_examples(
        data,
        reading,
        fields=[name for name in named if name not in texts or len(texts) == 1],
        text_column=text_column,
        choices_column=choices_column,
        label_from=label_from,
        no_header=no_header,
        config=config,
        encoding=encoding,
    )
    filled = [example for example in examples if example.text]
    classifier = restore(run, model, device, trust_remote_code, filled, borrows=True)
    return prediction_table(classifier, run.classes, rows, examples)


def prediction_table(
    classifier: Classifier, classes: Sequence[str], rows: pd.DataFrame, examples: list[Example]
) -> pd.DataFrame:
    """`rows` with `prediction`, and the scores or the reply that it comes from. A row without text gets none."""
    prompt = classifier.prompt
    places = [at for at, example in enumerate(examples) if example.text]
    present = [examples[at] for at in places]
    if over := [at for at in places if len(examples[at].choices) > len(classes)]:
        raise InputError(f"Row {over[0] + 1} has more options than the {len(classes)} that the run was trained with.")
    if len(places) < len(examples):
        log.warning(Notice("rows-not-predicted", empty=len(examples) - len(places), rows=len(examples)))
    if cut := sum(prompt.are_cut(classifier.vocabulary, present)):
        log.warning(Notice("predicted-texts-cut", cut=cut, rows=len(examples), room=prompt.room))
    added = (_generated if prompt.generation else _ranked)(classifier, classes, present).set_axis(places)
    if any(example.choices for example in present):
        chosen = [dict(zip(classes, example.choices, strict=False)) for example in present]
        added.insert(1, "choice", [choices.get(name) for choices, name in zip(chosen, added.prediction, strict=True)])
    theirs = rows.rename(columns={name: f"input_{name}" for name in added.columns})
    return pd.concat([theirs, added.reindex(range(len(examples))).set_axis(rows.index)], axis=1)


def _generated(classifier: Classifier, classes: Sequence[str], examples: list[Example]) -> pd.DataFrame:
    prompt, vocabulary = classifier.prompt, classifier.vocabulary
    inputs = classifier.encode(examples)
    replies = written(classifier, inputs)
    found = parsed(classifier, inputs, replies)[:, 0].tolist()
    if unparsed := found.count(NO_LABEL):
        log.warning(Notice("replies-without-label", unparsed=unparsed, rows=len(found)))
    names = [None if at == NO_LABEL else classes[at] for at in found]
    return pd.DataFrame({"prediction": names, "reply": [prompt.reply_text(vocabulary, reply) for reply in replies]})


def _ranked(classifier: Classifier, classes: Sequence[str], examples: list[Example]) -> pd.DataFrame:
    scored, multi_label = score_all(classifier, classifier.encode(examples)), classifier.prompt.slots > 1
    scores = scored.scores[..., 1] - scored.scores[..., 0] if multi_label else scored.scores[:, 0]
    added = pd.DataFrame(np.where(scores == ABSENT, np.nan, scores), columns=[f"score_{name}" for name in classes])
    probability = torch.from_numpy(scored.scores).softmax(dim=-1).amax(dim=-1).prod(dim=-1)
    added.insert(0, "probability", probability.numpy())
    added.insert(0, "prediction", [class_names(row, classes, multi_label) for row in scored.predicted.tolist()])
    return added


def predictions_file(table: pd.DataFrame, suffix: str = ".csv") -> bytes:
    """JSON Lines, JSON or Parquet by the suffix, with each cell as it is. Any other is CSV, which guards formulas."""
    suffix = suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".json", ".parquet"):
        joined = table.prediction.map(lambda names: "|".join(names) if isinstance(names, list) else names)
        return to_csv(table.assign(prediction=joined)).encode()
    columns: dict[str, pd.Series] = {}
    for name, cells in table.items():
        name = str(name)
        while name in columns:  # A CSV file may have one name twice, and these formats may not.
            name += "_"
        columns[name] = cells
    if suffix == ".parquet":
        file = BytesIO()
        parquet.write_table(pa.table({name: _arrow(cells) for name, cells in columns.items()}), file)
        return file.getvalue()
    rows = zip(*(map(plain, cells.tolist()) for cells in columns.values()), strict=True)
    lines = [json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False, default=str) for row in rows]
    text = "[" + ",\n".join(lines) + "]" if suffix == ".json" else "\n".join(lines)
    return f"{text}\n".encode(errors="backslashreplace")


def _arrow(cells: pd.Series) -> pa.Array:
    """Parquet has one type to a column, so cells that have none in common are written as text."""
    try:
        column = pa.array(cells, from_pandas=True)
        parquet.write_table(pa.table([column[:0]], ["cells"]), BytesIO())  # Arrow has types that Parquet lacks.
    except (pa.ArrowException, OverflowError, UnicodeError):
        texts = (json.dumps(cell, default=str) if isinstance(cell, list) else cell for cell in map(plain, cells))
        return pa.array([None if cell is None else cell_text(cell) for cell in texts], pa.string())
    return column
