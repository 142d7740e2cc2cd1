"""Classify new examples with a stored run, and write the predictions."""

import json
import logging
import math
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import parquet

from labelprobe.data.nesting import LISTS
from labelprobe.data.task import Example, cell_text, class_names
from labelprobe.models.classifier import ABSENT, Classifier, score_all
from labelprobe.report.rendering import to_csv
from perturbations import InputError

log = logging.getLogger("labelprobe")


def prediction_table(
    classifier: Classifier, classes: Sequence[str], rows: pd.DataFrame, examples: list[Example]
) -> pd.DataFrame:
    """`rows` with `prediction`, `probability` and a score for each class. A row without text gets none."""
    prompt, multi_label = classifier.prompt, classifier.prompt.slots > 1
    places = [at for at, example in enumerate(examples) if example.text]
    present = [examples[at] for at in places]
    if over := [at for at in places if len(examples[at].choices) > len(classes)]:
        raise InputError(f"Row {over[0] + 1} has more options than the {len(classes)} that the run was trained with.")
    if len(places) < len(examples):
        log.warning(f"{len(examples) - len(places):,} of {len(examples):,} rows have no text, and get no prediction.")
    if cut := sum(len(own) > prompt.room for own in prompt.tokenize(classifier.vocabulary, present, training=False)):
        log.warning(
            f"{cut:,} of {len(examples):,} texts are cut to their first {prompt.room:,} tokens, as in training."
        )
    scored = score_all(classifier, classifier.encode(present))
    scores = scored.scores[..., 1] - scored.scores[..., 0] if multi_label else scored.scores[:, 0]
    added = pd.DataFrame(np.where(scores == ABSENT, np.nan, scores), places, [f"score_{name}" for name in classes])
    probability = torch.from_numpy(scored.scores).softmax(dim=-1).amax(dim=-1).prod(dim=-1)
    added.insert(0, "probability", probability.numpy())
    added.insert(0, "prediction", [class_names(row, classes, multi_label) for row in scored.predicted.tolist()])
    if any(example.choices for example in present):
        added.insert(1, "choice", [e.choices[at] for e, (at,) in zip(present, scored.predicted, strict=True)])
    theirs = rows.rename(columns={name: f"input_{name}" for name in added.columns})
    return pd.concat([theirs, added.reindex(range(len(examples))).set_axis(rows.index)], axis=1)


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
    rows = zip(*(map(_plain, cells.tolist()) for cells in columns.values()), strict=True)
    lines = [json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False, default=str) for row in rows]
    text = "[" + ",\n".join(lines) + "]" if suffix == ".json" else "\n".join(lines)
    return f"{text}\n".encode(errors="backslashreplace")


def _plain(cell: Any) -> Any:
    """A cell in the types that JSON has, with None where it is missing."""
    if isinstance(cell, dict):
        return {str(key): _plain(value) for key, value in cell.items()}
    if isinstance(cell, LISTS):
        return list(map(_plain, cell))
    if pd.isna(cell) or (isinstance(cell, float) and math.isinf(cell)):
        return None
    return cell.item() if isinstance(cell, np.number | np.bool_) else cell


def _arrow(cells: pd.Series) -> pa.Array:
    """Parquet has one type to a column, so cells that have none in common are written as text."""
    try:
        column = pa.array(cells, from_pandas=True)
        parquet.write_table(pa.table([column[:0]], ["cells"]), BytesIO())  # Arrow has types that Parquet lacks.
    except (pa.ArrowException, OverflowError, UnicodeError):
        texts = (json.dumps(cell, default=str) if isinstance(cell, list) else cell for cell in map(_plain, cells))
        return pa.array([None if cell is None else cell_text(cell) for cell in texts], pa.string())
    return column
