"""Batches to the examples that they hold, without their padding, and each chat's last reply."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad as pad_tensor
from torch.utils.data import DataLoader, IterableDataset

from labelprobe.auditing.subject import IN_DECODER, SHIFTS_LABELS, ChatFrame, Subject, boundary_of, places_of
from labelprobe.data.formats import FileOptions, read_file
from labelprobe.data.table import PREFERENCE
from labelprobe.encoding.vocabulary import IGNORED, Ids
from perturbations import InputError

USUAL_BATCH_SIZE = 8
MEDIA = ("pixel_values", "input_features", "image_embeds")
SHORTEST_EXAMPLE, MOST_START_TOKENS = 3, 3
Positions = NDArray[np.integer]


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
        """Pictures or sound, which cannot be split among the batch's lines."""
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
    tables = read_file(Path(path), FileOptions(lambda _: False)).values()
    return [row.dropna().to_dict() for table in tables for _, row in table.frame.iterrows()]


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
        lists = [value for value in (ids, item.get("labels")) if nested and isinstance(value, list | tuple)]
        if any(len(set(map(np.size, value))) > 1 for value in lists):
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
            tensor: Tensor = torch.as_tensor(np.array(value) if isinstance(value, np.ndarray) else value).detach().cpu()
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


@dataclass(frozen=True, eq=False)
class Supervised:
    """It stands at `positions` in line `line` of its batch, and in row `row` of the user's data.

    `labels` has a target for each token, or a classifier's one class or row of values. It is empty if none is given.
    """

    batch: Batch
    line: int
    row: int
    positions: Positions
    ids: Ids
    labels: tuple[Any, ...]

    @property
    def whole_line(self) -> list[int]:
        return self.batch.values["input_ids"][self.line].tolist()

    @property
    def padding(self) -> int:
        return self.batch.values["input_ids"].shape[1] - len(self.ids)

    @property
    def source(self) -> int:
        """How many of its tokens go to an encoder-decoder's encoder."""
        return int(np.searchsorted(self.positions, boundary_of(self.batch.values)))


def split_examples(subject: Subject, batches: Sequence[Batch], need_labels: bool = True) -> list[Supervised]:
    examples, opening, known = [], _opening_pads(subject, batches), subject.known_tokens
    for batch in batches:
        batch = _as_one_row(subject, batch) if subject.has_two_stacks else batch
        if not 0 <= batch.values["input_ids"].min() <= batch.values["input_ids"].max() < known:
            raise InputError(
                f"Row {batch.rows[0]} holds token ids outside the model's {known:,}. Give the model they were made for."
            )
        labels = _labels(subject, batch, need_labels)
        for line, ids in enumerate(batch.values["input_ids"].numpy()):
            targets = None if labels is None or subject.classifies else labels[line]
            for positions in _pieces(subject, batch, line, ids, targets, opening):
                row = _row_at(batch, line, positions[0])
                given = ids[:0] if labels is None else labels[line].ravel() if targets is None else targets[positions]
                tokens = tuple(ids[positions].tolist())
                examples.append(Supervised(batch, line, row, positions, tokens, tuple(given.tolist())))
    if not examples:
        raise InputError("There are no rows to audit.")
    return examples


def _as_one_row(subject: Subject, batch: Batch) -> Batch:
    """An encoder-decoder's batch in the form of a decoder's, which `Subject` takes apart again for the model.

    A line is the source, the decoder's inputs and the last target. A label follows the position that predicts it.
    """
    given, pad = batch.values, subject.tokenizer.pad_token_id or 0
    source, labels = given["input_ids"], given.get("labels")
    if labels is not None and (labels.ndim != 2 or len(labels) != len(source) or labels.is_floating_point()):
        raise InputError(f"The labels of row {batch.rows[0]} must be the token ids of its target.")
    decoder = (
        given["decoder_input_ids"] if "decoder_input_ids" in given else subject.decoder_inputs(len(source), labels)
    )
    mask = given.get("decoder_attention_mask", torch.ones_like(decoder))
    if mask.shape != decoder.shape or (labels is not None and labels.shape != decoder.shape):
        raise InputError(f"The decoder's inputs, mask and labels of row {batch.rows[0]} must be equally long.")
    values = {key: value for key, value in given.items() if key not in ("decoder_input_ids", "decoder_attention_mask")}
    if labels is not None:
        labels = pad_tensor(labels, (1, 0), value=IGNORED)
        is_last = (labels != IGNORED) & ((labels != IGNORED).flip(1).cumsum(1).flip(1) == 1)
        decoder = torch.where(
            is_last, labels.clamp(0, subject.known_tokens - 1), pad_tensor(decoder, (0, 1), value=pad)
        )
        mask = torch.where(is_last, 1, pad_tensor(mask, (0, 1)))
        values["labels"] = pad_tensor(labels, (source.shape[1], 0), value=IGNORED)
    values["input_ids"] = torch.cat([source, decoder], dim=1)
    values["attention_mask"] = torch.cat([given.get("attention_mask", torch.ones_like(source)), mask], dim=1)
    values[IN_DECODER] = torch.cat([torch.zeros_like(source), torch.ones_like(decoder)], dim=1)
    return batch._replace(values=values | {SHIFTS_LABELS: "decoder_input_ids" not in given})


def by_line(examples: Sequence[Supervised]) -> list[list[Supervised]]:
    """The examples that go through the model as one sequence."""
    lines: dict[tuple[int, int], list[Supervised]] = {}
    for example in examples:
        lines.setdefault((id(example.batch), example.line), []).append(example)
    return list(lines.values())


def _labels(subject: Subject, batch: Batch, needed: bool) -> NDArray[Any] | None:
    values, row = batch.values, batch.rows[0]
    shape = tuple(values["input_ids"].shape)
    if subject.shift and "shift_labels" in values:  # Transformers takes these as they are, in place of labels.
        labels = np.pad(values["shift_labels"].numpy()[:, :-1], ((0, 0), (1, 0)), constant_values=IGNORED)
    elif "labels" in values:
        labels = np.atleast_1d(np.asarray(values["labels"].tolist()))
    elif needed:
        raise InputError(f"Row {row} has no labels. Give the rows as the model gets them, after the collator.")
    else:
        return None
    if len(labels) == shape[0] if subject.classifies else labels.shape == shape:
        return labels if subject.classifies else _token_labels(subject, batch, labels)
    if not needed:
        return None
    raise InputError(
        f"The labels of row {row} have the shape {labels.shape}, and its input_ids {shape}. "
        "A language model takes a label for each token, and a sequence classifier one for each row."
    )


def _token_labels(subject: Subject, batch: Batch, labels: NDArray[Any]) -> Positions:
    possible = (labels == IGNORED) | ((labels >= 0) & (labels < subject.known_tokens) & (labels == labels.round()))
    if not possible.all():
        line, place = np.argwhere(~possible)[0]
        raise InputError(
            f"Row {_row_at(batch, line, place)} has the label {labels[line, place]:g}, which is none of the model's "
            f"{subject.known_tokens:,} tokens. Mark a position that has no target with {IGNORED}."
        )
    return labels.astype(np.int64)


def _row_at(batch: Batch, line: int, place: int) -> int:
    if not batch.ends:
        return batch.rows[line]
    joined = np.searchsorted(batch.ends, line * batch.values["input_ids"].shape[1] + place, side="right")
    return batch.rows[min(int(joined), len(batch.rows) - 1)]


def _opening_pads(subject: Subject, batches: Sequence[Batch]) -> int:
    """Where the start token also pads, as GPT-2's does, the few that every line opens with are the row's own."""
    tokenizer = subject.tokenizer
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id != tokenizer.bos_token_id:
        return 0
    runs = [(batch.values["input_ids"] == tokenizer.pad_token_id).cumprod(dim=1).sum(dim=1).min() for batch in batches]
    shortest = int(min(runs, default=0))
    return shortest if shortest <= MOST_START_TOKENS else 0


def _pieces(
    subject: Subject, batch: Batch, line: int, ids: Positions, labels: Positions | None, opening: int
) -> Iterator[Positions]:
    def column(key: str) -> Positions | None:
        value = batch.values.get(key)
        if key == "position_ids" and value is not None and value.ndim == 3:
            value = value[0]
        return value[line].numpy() if value is not None and value.shape == batch.values["input_ids"].shape else None

    mask, counted = column("attention_mask"), column("position_ids")
    if mask is not None and subject.has_two_stacks:
        yield _of_two_stacks(subject, ids, mask, labels, boundary_of(batch.values))
        return
    real = np.flatnonzero(_unpadded(subject, ids, labels, opening) if mask is None else mask)
    starts = np.zeros(len(real), dtype=bool)
    if counted is not None:
        starts[1:] |= np.diff(counted[real]) <= 0
    if mask is not None:  # Some collators number the examples in the mask.
        starts[1:] |= np.diff(mask[real].astype(int)) != 0
    if len(batch.values["input_ids"]) == 1 and batch.ends and batch.ends[-1] == len(ids):
        starts[1:] |= np.isin(real[1:], batch.ends)
    if subject.classifies or not starts.any():
        cuts = _joined_by_end_tokens(subject, ids[real], labels[real]) if subject.shift and labels is not None else []
    else:
        cuts = np.flatnonzero(starts).tolist()
    for piece in np.split(real, cuts):
        # Padding in a packed row restarts at every token, or counts as one more example.
        if (len(piece) and not cuts) or (len(piece) > 1 and (ids[piece] != subject.tokenizer.pad_token_id).any()):
            yield piece


def _of_two_stacks(
    subject: Subject, ids: Positions, mask: Positions, labels: Positions | None, boundary: int
) -> Positions:
    """The source without its padding, masked or not, and the decoder's part up to its last target."""
    source = np.flatnonzero(_unpadded(subject, ids[:boundary], None, 0) & (mask[:boundary] != 0))
    end = len(ids)
    if labels is not None:
        is_target = (labels != IGNORED) & (
            (labels != subject.tokenizer.pad_token_id) | np.isin(labels, [*subject.stops])
        )
        end = max([boundary, *np.flatnonzero(is_target)]) + 1
    return np.concatenate([source, boundary + np.flatnonzero(mask[boundary:end])])


def _unpadded(subject: Subject, ids: Positions, labels: Positions | None, opening: int) -> NDArray[np.bool_]:
    """For a row without a mask. Where the end token pads, the first one after the text is the text's own."""
    pad = subject.tokenizer.pad_token_id
    real = ids != pad
    if not real.any():
        return ~real
    first, last = np.flatnonzero(real)[[0, -1]]
    real[first - opening : last + 1 + (pad == subject.tokenizer.eos_token_id)] = True
    return real if labels is None else real | ((labels != IGNORED) & (labels != pad))


def _joined_by_end_tokens(subject: Subject, ids: Positions, labels: Positions) -> list[int]:
    """Where examples start in a row that was packed without position_ids. A chat's turns are one example."""
    tokenizer, tokens = subject.tokenizer, tuple(ids.tolist())
    if subject.chat and subject.holds_turns(tokens):
        starts = sorted({place for start in subject.chat.starts for place in places_of(start, tokens)})
        return [start for before, start in pairwise([0, *starts]) if start - before >= SHORTEST_EXAMPLE]
    if subject.special.intersection(tokens) - {tokenizer.bos_token_id, tokenizer.eos_token_id}:
        return []
    ends = (np.flatnonzero(ids == tokenizer.eos_token_id) + 1).tolist()
    cuts = [end for end, following in pairwise([*ends, len(ids)]) if min(following - end, end) >= SHORTEST_EXAMPLE]
    supervised = [bool((part != IGNORED).any()) for part in np.split(labels, cuts)]
    return cuts if sum(supervised) > 1 and all(supervised[1:-1]) else []


class Reply(NamedTuple):
    """It runs from `start` to `end`. What precedes `concludes` is reasoning. All are equal if there is no reply."""

    start: int
    concludes: int
    end: int


def are_chats(subject: Subject, rows: Sequence[Ids]) -> bool:
    sample = rows[:: max(1, len(rows) // 50)]
    return 2 * sum(subject.holds_turns(ids) for ids in sample) >= len(sample)


def last_reply(subject: Subject, chat: ChatFrame, ids: Ids) -> Reply:
    nothing = Reply(len(ids), len(ids), len(ids))
    start = subject.place_after(ids, chat.replying)
    if start is None:
        return nothing
    if any(chat.replying in phrase for phrase in chat.ends_of_thought):  # The reasoning is a turn of its own.
        earlier = subject.place_after(ids[: start - 1], chat.replying)
        thought = subject.place_after(ids[: start - 1], chat.thinking)
        if earlier and thought and thought >= earlier and not subject.count(ids[earlier:], chat.asking):
            start = earlier
    spacing = chat.replying[len(chat.replying.rstrip()) :]
    while start < len(ids) and spacing and spacing.startswith(token := subject.token(ids[start])):
        start, spacing = start + 1, spacing[len(token) :]
    thoughts = (subject.place_after(ids[start:], phrase) or 0 for phrase in chat.ends_of_thought)
    concludes = start + max(thoughts)
    end = ids.index(chat.stop, concludes) + 1 if chat.stop in ids[concludes:] else len(ids)
    # A further turn that has no reply was cut off, and the reply before it is only a demonstration.
    goes_on = len(ids) - end > len(chat.closing) or subject.count(ids[concludes:], chat.asking)
    return nothing if goes_on else Reply(start, concludes, end)
