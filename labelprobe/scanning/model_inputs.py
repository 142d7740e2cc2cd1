"""A corpus's rows as the tokens that one model would be given. Only its tokenizer is loaded."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from labelprobe.scanning.corpus import Corpus
from perturbations.errors import InputError

Chat = list[dict[str, str]]
NO_LIMIT = 10**9  # Transformers gives a tokenizer that names no limit a far larger one.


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
        self,
        name: str,
        corpus: Corpus,
        max_length: int | None,
        chats: Callable[[int], Chat] | None,
        trust_remote_code: bool,
    ) -> None:
        self.name, self.chats, self._corpus = name, chats, corpus
        self._tokenizer = _load_tokenizer(name, trust_remote_code)
        own = self._tokenizer.model_max_length
        self.limit: int | None = max_length or (own if own < NO_LIMIT else None)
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
        own, *changed = (self._of_chat(row, each) for each in (chat, *others))
        if own is None or not (theirs := [each.ids for each in changed if each]):
            return None
        start = min(_shared(own.ids, ids) for ids in theirs)
        return range(start, len(own.ids) - min(_shared(own.ids[start:][::-1], ids[start:][::-1]) for ids in theirs))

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
            self.refusals[row] = _first_line(error)
            return None
        ids = self._tokenizer(text, add_special_tokens=not self.has_template, verbose=False)["input_ids"]
        return ModelInput((text,), ids, ids[: self.limit])

    def _of_texts(self, texts: list[str], cuts: bool = True) -> ModelInput:
        given = texts if len(texts) == 2 else ["\n".join(texts)]  # A tokenizer has a form of its own for a pair.
        ids = kept = self._tokenizer(*given, verbose=False)["input_ids"]
        if cuts and self.limit and len(ids) > self.limit:
            kept = self._tokenizer(*given, truncation=True, max_length=self.limit)["input_ids"]
        return ModelInput(tuple(given), ids, kept)


def _edited(chat: Chat, cell: str, changed: str) -> Chat | None:
    """A cell is one turn, a part of one, or several turns written out. None if no turn holds what changed."""
    start = _shared(cell, changed)
    end = _shared(cell[start:][::-1], changed[start:][::-1])
    for context in (len(cell), 40, 10, 0):
        before, after = cell[max(0, start - context) : start], cell[len(cell) - end :][:context]
        old, new = (before + text[start : len(text) - end] + after for text in (cell, changed))
        holding = [at for at, turn in enumerate(chat) if old and old in turn["content"]]
        if holding:
            at = min(holding, key=lambda at: len(chat[at]["content"]))
            return [*chat[:at], chat[at] | {"content": new.join(chat[at]["content"].rsplit(old, 1))}, *chat[at + 1 :]]
    return None


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (own, theirs) in pairs if own != theirs), min(len(one), len(other)))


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
                f"{name} comes with code of its own. If you trust it, give --trust-remote-code."
            ) from error
        raise InputError(
            f"--model: cannot load the tokenizer of {name} ({_first_line(error).rstrip('.')}). "
            "Give a Hub id, such as distilbert/distilgpt2, or a folder written by save_pretrained."
        ) from error
    if not set(tokenizer("a 1")["input_ids"]) - set(tokenizer.all_special_ids):
        raise InputError(f"--model: {name} has no usable tokenizer. Save the tokenizer beside the model.")
    return tokenizer


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
