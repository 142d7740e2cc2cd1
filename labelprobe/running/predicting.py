"""Classify new texts with a stored run."""

import logging
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import torch

from labelprobe.data.files import numbered
from labelprobe.data.sources import read_source
from labelprobe.data.table import Columns, Table
from labelprobe.data.task import class_names
from labelprobe.models.classifier import Classifier
from labelprobe.models.scoring import score_all
from perturbations import InputError

log = logging.getLogger("labelprobe")


def read_texts(
    data: Any, column: str | None, config: str | None, encoding: str | None
) -> tuple[pd.DataFrame, list[str]]:
    """The rows to classify, and their texts. Wholly blank rows of a file are no rows."""
    if isinstance(data, list | tuple | pd.Series | np.ndarray):
        frame = pd.DataFrame({"text": pd.Series(list(data), dtype=object)})
        return frame, Table(numbered(frame), "The texts").texts("text")
    columns = Columns(column, needs_label=False)
    tables = read_source(data, columns, config, encoding)
    frames, texts = [], []
    for name, table in tables:
        cells, frame = pd.Series(table.texts(columns.text_in(table)), dtype=object), table.frame
        if isinstance(data, str | PathLike):
            filled = (frame.notna() & (frame.astype("str") != "")).any(axis=1).to_numpy()
            cells, frame = (
                cells[filled],
                frame.loc[filled, (frame.columns != "") | frame.notna().any().to_numpy()],
            )
        frames.append(frame.assign(split=name) if len(tables) > 1 and "split" not in frame else frame)
        texts += cells.tolist()
    rows = pd.concat(frames, ignore_index=True)
    if not any(texts):
        raise InputError("There is no text to classify.")
    return rows.set_axis(data.index) if isinstance(data, pd.DataFrame) else rows, texts


def prediction_table(
    classifier: Classifier, classes: Sequence[str], rows: pd.DataFrame, texts: list[str]
) -> pd.DataFrame:
    """`rows` with `prediction`, `probability` and a score for each class. A row without text gets none."""
    prompt, multi_label = classifier.prompt, classifier.prompt.slots > 1
    places = [at for at, text in enumerate(texts) if text]
    present = [texts[at] for at in places]
    if len(places) < len(texts):
        log.warning(f"{len(texts) - len(places):,} of {len(texts):,} rows have no text, and get no prediction.")
    if cut := sum(len(ids) > prompt.room for ids in prompt.tokenize(classifier.vocabulary, present, training=False)):
        log.warning(f"{cut:,} of {len(texts):,} texts are cut to their first {prompt.room:,} tokens, as in training.")
    scored = score_all(classifier, classifier.encode(present))
    scores = scored.scores[..., 1] - scored.scores[..., 0] if multi_label else scored.scores[:, 0]
    added = pd.DataFrame(scores, index=places, columns=[f"score_{name}" for name in classes])
    probability = torch.from_numpy(scored.scores).softmax(dim=-1).amax(dim=-1).prod(dim=-1)
    added.insert(0, "probability", probability.numpy())
    added.insert(0, "prediction", [class_names(row, classes, multi_label) for row in scored.predicted.tolist()])
    theirs = rows.rename(columns={name: f"input_{name}" for name in added.columns})
    return pd.concat([theirs, added.reindex(range(len(texts))).set_axis(rows.index)], axis=1)
