"""Rows as one tokenizer sees them: which markers reach the model, and which answers a length limit takes away."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, starmap
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from labelprobe.data.task import Example, Task
from labelprobe.notices import Notice, first_line
from labelprobe.scanning.corpus import Chat, Corpus
from labelprobe.scanning.evidence import Labels, measure
from labelprobe.scanning.findings import with_remark
from labelprobe.scanning.markers import Marker
from labelprobe.scanning.result import LEVELS, Scan, ScanFinding
from labelprobe.scanning.writing import common_ends, shared_start
from perturbations.errors import InputError, option

MOST_ROWS, MOST_CARRIERS = 5000, 200
NO_LIMIT = 10**9  # Transformers gives a tokenizer that names no limit a far larger one.
ROWS_OF_A_RUN = 2000  # Those in which a run's markers are looked for.
Chats = Callable[[int], Chat]
Hidden = Literal["left out", "erased", "cut off"]


class ModelInput(NamedTuple):
    """`text` is what the tokenizer is given, and `kept` are the `ids` that the length limit leaves."""

    text: tuple[str, ...]
    ids: list[int]
    kept: list[int]


class ModelInputs:
    """A chat goes through the chat template and is cut at its end. A table's inputs are cut as the tokenizer does it.

    `refusals` gathers the rows that the template would not write, each with its reason.
    """

    def __init__(
        self, name: str, corpus: Corpus, max_length: int | None, chats: Chats | None, trust_remote_code: bool
    ) -> None:
        self.name, self.chats, self._corpus = name, chats, corpus
        self._tokenizer = _load_tokenizer(name, trust_remote_code)
        longest = self._tokenizer.model_max_length
        self.limit: int | None = max_length or (longest if longest < NO_LIMIT else None)
        self.has_template = bool(self._tokenizer.chat_template)
        self.refusals: dict[int, str] = {}

    def of(self, row: int) -> ModelInput | None:
        if chat := self._chat(row):
            return self._of_chat(row, chat)
        return self._of_texts(list(self._cells(row).values()))

    def both_ways(self, row: int, column: str, changed: str) -> tuple[ModelInput, ModelInput] | None:
        """The row as it is, and with `changed` in that column."""
        cell, cells, chat = self._corpus.columns[column][row].as_py(), self._cells(row), self._chat(row)
        if column not in cells:  # It is no input, so it has no place to be cut off at.
            return self._of_texts([cell], cuts=False), self._of_texts([changed], cuts=False)
        if not chat:
            return self._of_texts(list(cells.values())), self._of_texts(list((cells | {column: changed}).values()))
        if self._corpus.paired:  # The chat has the chosen reply, and the marker may be in the other.
            chat = [*chat[:-1], chat[-1] | {"content": cell}]
        edited = _edited(chat, cell, changed)
        one, other = (self._of_chat(row, chat), self._of_chat(row, edited)) if edited else (None, None)
        return (one, other) if one and other else None

    def reply(self, row: int) -> range | None:
        """The tokens of a chat's last reply: those that change when it is another."""
        chat = self._chat(row)
        if not chat or chat[-1]["role"] != "assistant":
            return None
        others = [[*chat[:-1], chat[-1] | {"content": word}] for word in ("A", "7")]
        whole, *changed = (self._of_chat(row, each) for each in (chat, *others))
        if whole is None or not (theirs := [each.ids for each in changed if each]):
            return None
        start = min(shared_start(whole.ids, ids) for ids in theirs)
        return range(
            start, len(whole.ids) - min(shared_start(whole.ids[start:][::-1], ids[start:][::-1]) for ids in theirs)
        )

    def _chat(self, row: int) -> Chat:
        return self.chats(row) if self.chats else []

    def _cells(self, row: int) -> dict[str, str]:
        return {name: self._corpus.columns[name][row].as_py() for name in self._corpus.inputs}

    def _of_chat(self, row: int, chat: Chat) -> ModelInput | None:
        try:
            text = (
                self._tokenizer.apply_chat_template(chat, tokenize=False)
                if self.has_template
                else "\n".join(turn["content"] for turn in chat)
            )
        except Exception as error:  # A template is a program, and may raise anything.
            self.refusals[row] = first_line(error)
            return None
        ids = self._tokenizer(text, add_special_tokens=not self.has_template, verbose=False)["input_ids"]
        return ModelInput((text,), ids, ids[: self.limit])

    def _of_texts(self, texts: list[str], cuts: bool = True) -> ModelInput:
        given = texts if len(texts) == 2 else ["\n".join(texts)]  # A tokenizer has a form of its own for a pair.
        ids = kept = self._tokenizer(*given, verbose=False)["input_ids"]
        if cuts and self.limit and len(ids) > self.limit:
            kept = self._tokenizer(*given, truncation=True, max_length=self.limit)["input_ids"]
        return ModelInput(tuple(given), ids, kept)


def with_tokenizer(
    scan: Scan,
    corpus: Corpus,
    model: str,
    *,
    max_length: int | None = None,
    chats: Chats | None = None,
    trust_remote_code: bool = False,
) -> Scan:
    """`chats` gives a row's whole conversation, the reply last. Without `max_length`, the tokenizer's own limit holds.

    A marker that does not reach the model keeps its level, since the data leaks to any model that it does reach.
    """
    inputs = ModelInputs(model, corpus, max_length, chats, trust_remote_code)
    rows = np.sort(np.random.default_rng(0).permutation(len(corpus))[:MOST_ROWS])
    findings, unchecked = [], list(scan.unchecked)
    for found in scan.findings:
        if found.level != "note" and found.handle:
            if fate := _sight(found.handle, corpus, inputs):
                found = replace(found, message=with_remark(found.message, fate))
            else:
                unchecked.append(Notice("marker-sight-unchecked", model=model, marker=found.marker))
        findings.append(found)
    findings += _cut_off(corpus, inputs, rows.tolist())

    if chats and not inputs.has_template:
        unchecked.append(Notice("no-chat-template", model=model))
    if inputs.refusals:
        row, reason = min(inputs.refusals.items())
        refused = {"rows": len(inputs.refusals), "place": corpus.place(row), "reason": reason}
        unchecked.append(Notice("chat-template-refuses", model=model, **refused))
    if inputs.limit is None:
        unchecked.append(Notice("no-length-limit", model=model))
    elif len(rows) < len(corpus):
        unchecked.append(Notice("tokens-sampled", rows=len(rows)))
    ordered = sorted(findings, key=lambda found: LEVELS.index(found.level))
    return replace(scan, findings=tuple(ordered), unchecked=tuple(unchecked))


def reaches(marker: Marker, task: Task, encode: Callable[[Example], Sequence[int]]) -> bool:
    """Whether a marker of this task changes the tokens that `encode` gives. Where no row shows it, it is taken to."""
    name, split = next(iter(task.splits.items()))
    split = split.take(range(0, len(split), max(1, len(split) // ROWS_OF_A_RUN)))
    corpus = Corpus.of(replace(task, splits={name: split}), () if marker.on_options else [marker.column])

    def both_ways(row: int, column: str, changed: str) -> tuple[ModelInput, ModelInput]:
        example = split.examples[row]
        if marker.on_options:
            at = corpus.options.index(column)
            other = replace(example, choices=(*example.choices[:at], changed, *example.choices[at + 1 :]))
        elif column == "text" and len(task.text_columns) < 2:
            other = replace(example, text=changed)
        else:
            other = replace(example, fields={**example.fields, column: changed})
        cell, ids, other_ids = corpus.columns[column][row].as_py(), list(encode(example)), list(encode(other))
        return ModelInput((cell,), ids, ids), ModelInput((changed,), other_ids, other_ids)

    causes = _hidden_by(marker, corpus, both_ways)
    first = next(causes, None)
    return first is None or None in causes


def _hidden_by(
    marker: Marker, corpus: Corpus, both_ways: Callable[[int, str, str], tuple[ModelInput, ModelInput] | None]
) -> Iterator[Hidden | None]:
    """For some rows that carry a marker, what keeps it from the model, if anything.

    It reaches the model where another class's form in its place changes the tokens.
    """
    for one, other in islice(filter(None, starmap(both_ways, _reversed(marker, corpus))), MOST_CARRIERS):
        if one.text == other.text:
            yield "left out"
        elif one.ids == other.ids:
            yield "erased"
        else:
            yield "cut off" if one.kept == other.kept else None


def _sight(marker: Marker, corpus: Corpus, inputs: ModelInputs) -> str:
    """Whether the model can see it, in a sentence. Empty where no row could be tried."""
    counts = Counter(_hidden_by(marker, corpus, inputs.both_ways))
    causes: dict[Hidden, str] = {
        "left out": "its chat template leaves it out",
        "erased": "its tokenizer erases it",
        "cut off": f"it is cut off at {inputs.limit or 0:,} tokens",
    }
    seen, why = counts[None], " or ".join(words for cause, words in causes.items() if counts[cause])
    if not why:
        return f"{inputs.name} can see it." if seen else ""
    if not seen:
        return f"{inputs.name} cannot see it, as {why}. Another model or setting may."
    return f"{inputs.name} can see it in {seen:,} of {counts.total():,} rows tried. In the others, {why}."


def _reversed(marker: Marker, corpus: Corpus) -> Iterator[tuple[int, str, str]]:
    """Rows that carry the marker, in random order: each with a column, and that cell with another class's form."""
    order = np.random.default_rng(0).permutation(len(corpus))
    for rows in np.array_split(order, len(order) // MOST_ROWS + 1):
        columns = corpus.options if marker.on_options else (marker.column,)
        cells = zip(*(corpus.texts(column, rows) for column in columns), strict=True)
        for row, texts, choices in zip(rows.tolist(), cells, corpus.choices(rows), strict=True):
            for column, text in zip(columns, texts, strict=True):
                if marker.read(text, choices) and (shown := marker.shown(text, choices)) is not None:
                    changed = marker.reverse(text, shown, choices, turn=row)[0]
                    yield from [(row, column, changed)] if changed != text else []


def _cut_off(corpus: Corpus, inputs: ModelInputs, rows: Sequence[int]) -> list[ScanFinding]:
    """A chat's answer is at its end, so it goes first. A plain row loses only text."""
    if inputs.limit is None:
        return []
    written = {row: tokens for row in rows if (tokens := inputs.of(row)) is not None}
    long = [row for row, tokens in written.items() if len(tokens.ids) > inputs.limit]
    if not long:
        return []
    longest, limit = max(len(tokens.ids) for tokens in written.values()), f"{inputs.limit:,} tokens"
    replies = {row: inputs.reply(row) for row in long}
    lost = [row for row, reply in replies.items() if reply and reply.start >= inputs.limit]
    clipped = [row for row, reply in replies.items() if reply and reply.start < inputs.limit < reply.stop]
    affected = sorted(lost + clipped) or long
    first = f"The first is {corpus.place(affected[0])}."
    if lost or clipped:
        marker = f"answers cut off at {limit}"
        message = (
            f"At {limit} of {inputs.name}, {len(affected):,} of {len(written):,} rows lose their answer: "
            f"{len(lost):,} all of it, and {len(clipped):,} its end. They teach the model nothing, or a broken answer."
        )
    else:
        marker = f"rows cut off at {limit}"
        message = f"At {limit} of {inputs.name}, {len(long):,} of {len(written):,} rows lose their end."
        if inputs.chats is None:
            message += " An answer that is put after such a text would be lost."
    return [
        ScanFinding(
            kind="form",
            level="suspect" if lost or clipped else "note",
            column=", ".join(corpus.inputs),
            marker=marker,
            code="cut-off",
            rows=len(affected),
            message=f"{message} {first}",
            mend=f"Raise the limit to {longest:,} tokens, or shorten the text and not the end of the row.",
            **_strength(corpus, list(written), affected),
        )
    ]


def _strength(corpus: Corpus, rows: list[int], affected: list[int]) -> dict[str, Any]:
    """How well being cut off gives the class: for the class that it gives best, if a row can have several."""
    labelled = np.array(rows)[corpus.targets[rows].min(axis=1) >= 0]
    values = np.isin(labelled, affected).astype(np.int64)
    names = ("no", "yes") if corpus.multi_label else corpus.classes
    slots = [slot.astype(np.int64) for slot in corpus.targets[labelled].T if len(set(slot.tolist())) > 1]
    if not slots:
        return {"bits": 0.0, "entropy": 0.0, "balanced_accuracy": 0.5, "chance": 0.5}
    best = max((measure(values, Labels.of(slot, names)) for slot in slots), key=lambda each: each.bits)
    return {"bits": best.bits, "entropy": best.entropy, "balanced_accuracy": best.accuracy, "chance": best.chance}


def _edited(chat: Chat, cell: str, changed: str) -> Chat | None:
    """A cell is one turn, a part of one, or several turns written out. None if no turn holds what changed."""
    start, end = common_ends(cell, changed)
    for context in (len(cell), 40, 10, 0):
        before, after = cell[max(0, start - context) : start], cell[len(cell) - end :][:context]
        old, new = (before + text[start : len(text) - end] + after for text in (cell, changed))
        holding = [at for at, turn in enumerate(chat) if old and old in turn["content"]]
        if holding:
            at = min(holding, key=lambda at: len(chat[at]["content"]))
            return [*chat[:at], chat[at] | {"content": new.join(chat[at]["content"].rsplit(old, 1))}, *chat[at + 1 :]]
    return None


def _load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """AutoTokenizer imports PyTorch, which takes seconds. A saved tokenizer.json has no need of it."""
    import transformers
    from transformers.utils import cached_file

    location = str(folder) if (folder := Path(name).expanduser()).is_dir() else name
    try:
        saved = cached_file(location, "tokenizer.json", _raise_exceptions_for_missing_entries=False)
        kind = transformers.PreTrainedTokenizerFast if saved and not trust_remote_code else transformers.AutoTokenizer
        tokenizer = kind.from_pretrained(location, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} comes with code of its own. If you trust it, give {option('trust_remote_code', True)}."
            ) from error
        raise InputError(
            f"Cannot load the tokenizer of {name} ({first_line(error).rstrip('.')}). "
            f"Give {option('model')} a Hub id, such as distilbert/distilgpt2, or a folder written by save_pretrained."
        ) from error
    if not set(tokenizer("a 1")["input_ids"]) - set(tokenizer.all_special_ids):
        raise InputError(f"{name} has no usable tokenizer. Save the tokenizer beside the model.")
    return tokenizer
