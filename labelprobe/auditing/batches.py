"""Batches from a data loader, a list or a file, taken without moving the order in which they will be trained on."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import accumulate, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from labelprobe.data.table import PREFERENCE
from perturbations import InputError

USUAL_BATCH_SIZE = 8
MEDIA = ("pixel_values", "input_features", "image_embeds")


class Batch(NamedTuple):
    """`rows` number its rows in the user's data. Where the collator joined them into one, `ends` are their ends.

    With `has_pairs`, each row has two lines: the chosen replies come first, and then the rejected ones.
    """

    values: dict[str, Any]
    rows: Sequence[int]
    ends: Sequence[int] = ()
    has_pairs: bool = False

    @property
    def has_media(self) -> bool:
        """Pictures or sound, which cannot be dealt out to the batch's lines."""
        return any(key.startswith(MEDIA) for key in self.values)


class Sample(NamedTuple):
    batches: list[Batch]
    is_whole: bool


def gather(source: Any, most: int, shared: Sequence[object] = ()) -> Sample:
    """Up to `most` rows, from all over the data where it has a length. A collator is copied, but for `shared`."""
    if isinstance(source, str | Path):
        source = read_rows(source)
    if isinstance(source, DataLoader):
        return _collated(source, most, deepcopy(source.collate_fn, {id(item): item for item in shared}))
    if isinstance(source, Mapping):
        source = [source]
    if not isinstance(source, Iterable):
        raise InputError("Give the batches as a list of mappings, a DataLoader, a Dataset or a JSON Lines file.")
    if not hasattr(source, "__len__"):
        return _first(_numbered(source), most)
    batches = list(_numbered(source))
    Random(0).shuffle(batches)
    sample = _first(iter(batches), most)
    return sample._replace(batches=sorted(sample.batches, key=lambda batch: batch.rows[0]))


def read_rows(path: str | Path) -> list[dict[str, Any]]:
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8, which JSON Lines requires. Save it as UTF-8.") from error
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise InputError(f"{path}, line {number}, is not JSON. Write one object on each line.") from error
    return rows


def _collated(loader: DataLoader, most: int, collate: Any) -> Sample:
    """The loader's sampler is never asked, since that would use up a draw of its generator."""
    data: Any = loader.dataset
    if loader.batch_sampler is None and loader.batch_size is None:
        return gather(data, most)
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", USUAL_BATCH_SIZE)
    if isinstance(data, IterableDataset):
        items = list(enumerate(islice(data, most)))
        is_whole = len(items) < most
    else:
        items = [(row, data[row]) for row in sorted(Random(0).sample(range(len(data)), min(most, len(data))))]
        is_whole = len(items) == len(data)
    batches = []
    for at in range(0, len(items), size):
        rows, features = zip(*items[at : at + size], strict=True)
        lengths = [len(f["input_ids"]) for f in features if isinstance(f, Mapping) and "input_ids" in f]
        is_pair = _is_pair(features[0])
        values = _tensors(_checked(collate(list(features)), rows[0]), rows[0], nested=True)
        if len(values["input_ids"]) == len(rows):
            batches.append(Batch(values, rows))
        elif is_pair and len(values["input_ids"]) == 2 * len(rows):
            batches.append(Batch(values, rows, has_pairs=True))
        else:
            batches.append(Batch(values, rows, list(accumulate(lengths)) or [values["input_ids"].numel()]))
    return Sample(batches, is_whole)


def _first(batches: Iterator[Batch], most: int) -> Sample:
    taken, rows = list[Batch](), 0
    for batch in batches:
        if rows >= most:
            return Sample(taken, False)
        taken.append(batch)
        rows += len(batch.rows)
    return Sample(taken, True)


def _numbered(items: Iterable[Any]) -> Iterator[Batch]:
    """An item is one row, a padded batch, or a batch of lists that differ in length."""
    row = 0
    for item in items:
        ids = _checked(item, row)["input_ids"]
        nested = isinstance(ids[0], list | tuple) or getattr(ids[0], "ndim", 0) > 0
        parts = [item]
        if nested and len(set(map(len, ids))) > 1:
            columns = {key: value for key, value in item.items() if isinstance(value, list) and len(value) == len(ids)}
            parts, nested = [{key: value[at] for key, value in columns.items()} for at in range(len(ids))], False
        for part in parts:
            values = _tensors(part, row, nested)
            yield Batch(values, range(row, row + len(values["input_ids"])))
            row += len(values["input_ids"])


def _is_pair(item: Any) -> bool:
    return isinstance(item, Mapping) and all(any(str(key).startswith(side) for key in item) for side in PREFERENCE)


def _checked(item: Any, row: int) -> Mapping[str, Any]:
    if _is_pair(item) and "input_ids" not in item:
        raise InputError(
            f"Row {row} is a chosen and a rejected reply. Audit their RewardTrainer or DPOTrainer: lp.audit(trainer)."
        )
    if not isinstance(item, Mapping) or "input_ids" not in item:
        raise InputError(f"Row {row} has no input_ids. The audit takes tokenized rows, with input_ids and labels.")
    if not hasattr(item["input_ids"], "__len__") or not len(item["input_ids"]):
        raise InputError(f"The input_ids of row {row} must be a list of token ids, and not empty.")
    return item


def _tensors(item: Mapping[str, Any], row: int, nested: bool) -> dict[str, Any]:
    """Whatever is numbers, with a batch axis first. Texts and the like are of no use to a model."""
    values: dict[str, Any] = {}
    for key, value in item.items():
        if isinstance(value, int) and (nested or key.startswith(("max_length", "use_"))):  # Options of the model.
            values[key] = value
            continue
        try:
            tensor: Tensor = torch.as_tensor(value).detach().cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            if key in ("input_ids", "labels"):
                raise InputError(f"The {key} of row {row} must be numbers.") from error
            continue
        values[key] = tensor if nested else tensor[None]
    if "labels" not in values and isinstance(values.get("label"), Tensor):  # Transformers' collators rename it too.
        values["labels"] = values.pop("label")
    if values["input_ids"].ndim != 2 or values["input_ids"].is_floating_point():
        raise InputError(f"The input_ids of row {row} must be whole numbers, one list for each row.")
    return values
