"""Inputs as a model that was trained elsewhere is served: a row is written out, and its own tokenizer encodes it whole.

A token's role comes from the characters that it covers.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from labelprobe.data.task import Example, Task
from labelprobe.encoding.content import Marked, Piece, Spans
from labelprobe.encoding.vocabulary import Ids
from perturbations import InputError, LabelForms, Role
from perturbations.errors import listing
from perturbations.templates import CHOICES, Part

PLACEHOLDER = "\ue000"  # A character for private use, which no chat template holds.
TURN = re.compile(r"(system|user|assistant|reply)(?:_(\d+))?")


class Source(NamedTuple):
    """What the tokenizer was given: one text, a pair, or a chat's turns with their `speakers`.

    It made the input's first `length` tokens. A language model's answer follows them.
    """

    texts: tuple[str, ...]
    speakers: tuple[str, ...] = ()
    length: int = 0
    is_cut: bool = False

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": role, "content": text} for role, text in zip(self.speakers, self.texts, strict=True)]


class ServedTokens(NamedTuple):
    """`types` are the segment ids, if the tokenizer gives any, and `answers` the places of the slots."""

    ids: Ids
    roles: tuple[Role, ...]
    fields: tuple[str, ...]
    types: Ids
    answers: list[int]
    source: Source


class _Words(NamedTuple):
    text: str
    role: Role
    field: str = ""
    marked: Spans = ()
    is_answer: bool = False


@dataclass(frozen=True)
class Serving:
    """A layout in words. For a model that generates, these end before the answer, and the `tails` follow in tokens.
    Those hold a reply or a second stack's target too.

    `columns` are the text columns, if there are several, and `speakers` who says each in a chat. With `pairs`, the
    first column and the others are the tokenizer's two texts. `skipped` is the token at which a decoder's classifier
    does not pool.
    """

    train: tuple[Part, ...]
    eval: tuple[Part, ...]
    tails: tuple[tuple[Piece, ...], tuple[Piece, ...]] | None
    forms: LabelForms
    slot: str
    limit: int
    columns: tuple[str, ...] = ()
    speakers: tuple[str, ...] = ()
    pairs: bool = False
    skipped: int | None = None

    @property
    def has_reply(self) -> bool:
        return self.tails is not None and any(piece.in_reply for piece in self.tails[0])

    @property
    def is_continued(self) -> bool:
        """Whether the model goes on from these words, as a decoder does."""
        return self.tails is not None and not self.tails[0][0].opens_target

    def chat(self, tokenizer: Any, sources: Sequence[Source], **options: Any) -> Any:
        """The chats in their template. For a model that writes a label they end in a reply, opened as in training.

        A template that thinks would add an empty block of reasoning to that, so a model that writes its own is given
        the prompt to generate.
        """
        answer = [{"role": "assistant", "content": PLACEHOLDER}] if self.is_continued and not self.has_reply else []
        chats = [[*source.messages, *answer] for source in sources]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=self.has_reply, **options)

    def tokenize(
        self, tokenizer: Any, example: Example, label: Sequence[int] | None, random: Sequence[int], cuts: bool
    ) -> ServedTokens:
        """The training input that shows these classes, or without `label` the evaluation input.

        With `cuts` the tokenizer cuts an input to the limit, as it does for a classifier. A language model must
        keep its cue, so there the texts lose their ends.
        """
        sequences = self._written(example, label, random, tokenizer.sep_token or "\n")
        speakers = self.speakers
        if speakers:
            turns = [at for at, words in enumerate(sequences) if _joined(words) or at == len(sequences) - 1]
            sequences, speakers = [sequences[at] for at in turns], tuple(speakers[at] for at in turns)
        source = Source(tuple(map(_joined, sequences)), speakers)
        if speakers:
            blank = source._replace(texts=(PLACEHOLDER,) * len(speakers))
            whole, frame = self.chat(tokenizer, [source, blank], tokenize=False)
            if self.is_continued:
                whole = (whole if self.has_reply else whole.rpartition(PLACEHOLDER)[0]).removesuffix(" ")
            sequences = [_in_template(sequences, whole, frame)]
        texts, options = list(map(_joined, sequences)), {"add_special_tokens": not speakers, "verbose": False}
        found = tokenizer(*texts, return_offsets_mapping=True, **options)
        is_cut = len(found["input_ids"]) > self.limit
        if is_cut and cuts:
            found = tokenizer(*texts, return_offsets_mapping=True, truncation=True, max_length=self.limit, **options)
        roles, fields, answers = _roles(found, sequences)
        kept = np.arange(len(roles))
        if self.is_continued:  # A token that the tokenizer closes a text with comes after the answer.
            kept = kept[: max((at + 1 for at, text in enumerate(found.sequence_ids()) if text is not None), default=1)]
        if is_cut := is_cut and (cuts or len(kept) > self.limit):
            kept = _shortened(kept, roles, fields, self.limit)
        ids, types = found["input_ids"], found.get("token_type_ids") if self.tails is None else None
        return ServedTokens(
            tuple(ids[at] for at in kept),
            tuple(roles[at] for at in kept),
            tuple(fields[at] for at in kept),
            tuple(types[at] for at in kept) if types else (),
            np.searchsorted(kept, answers).tolist(),
            source._replace(length=len(kept), is_cut=is_cut),
        )

    def _written(
        self, example: Example, label: Sequence[int] | None, random: Sequence[int], separator: str
    ) -> list[list[_Words]]:
        """The words of each text that the tokenizer is given, or of each turn."""
        spans = example.spans if isinstance(example, Marked) else {}
        parts, sequences = self.eval if label is None else self.train, [list[_Words]()]

        def cell(name: str, space: str) -> list[_Words]:
            if name and name not in example.fields:
                raise InputError(f'The template needs the field "{name}", and a row has {listing(example.fields)}.')
            text, field = example.fields[name] if name else example.text, name or "text"
            return [_Words(space, Role.TEXT, field), _Words(text, Role.TEXT, field, spans.get(name, ()))]

        def choices(space: str) -> list[_Words]:
            words = []
            for at, (letter, option) in enumerate(zip(self.forms.codes, example.choices, strict=False)):
                words.append(_Words(f"{chr(10) if at else space}{letter}. ", Role.TEXT, CHOICES))
                words.append(_Words(option, Role.TEXT, CHOICES, spans.get(at, ())))
            return words

        def next_column() -> None:
            if len(sequences) < (2 if self.pairs else len(self.speakers)):
                sequences.append([])
            else:
                sequences[-1].append(_Words(separator, Role.SPECIAL) if self.pairs else _Words("\n", Role.CUE))

        for part in parts:
            if part.role is not Role.TEXT:
                value = self.slot if part.role is Role.SLOT else ""
                if part.role is Role.LABEL and label is not None:
                    value = self.forms.of(str(part.field))[(random if part.field == "random" else label)[part.slot]]
                sequences[-1].append(_Words(part.text, Role.CUE if value else part.role))
                sequences[-1].append(_Words(value, part.role, is_answer=part.is_answer))
            elif part.field == CHOICES and example.choices:
                sequences[-1] += choices(part.text)
            elif part.field != "text":
                sequences[-1] += cell(str(part.field), part.text)
            else:
                for at, column in enumerate(self.columns or ("",)):
                    if at:
                        next_column()
                    sequences[-1] += cell(column, "" if at else part.text)
                if example.choices and not any(other.field == CHOICES for other in parts):
                    if self.pairs:
                        next_column()
                    sequences[-1] += choices("" if self.pairs else "\n")
        return sequences


def _joined(words: Sequence[_Words]) -> str:
    return "".join(piece.text for piece in words)


def _in_template(turns: Sequence[Sequence[_Words]], whole: str, frame: str) -> list[_Words]:
    """The words of a chat that its template wrote as `whole`. In `frame` it wrote a placeholder for each turn."""
    words, at = list[_Words](), 0
    for turn, text, before in zip(turns, map(_joined, turns), frame.split(PLACEHOLDER), strict=False):
        # A template may trim a turn, or rewrite it. What cannot be found again counts as the template's own.
        written = text if whole.startswith(text, at + len(before)) else text.strip()
        earliest = at + len(before.rstrip() or before)
        if written and (start := whole.find(written, earliest)) >= 0:
            words += [_Words(whole[at:start], Role.SPECIAL), *_between(turn, text.index(written), len(written))]
            at = start + len(written)
    return [*words, _Words(whole[at:], Role.SPECIAL)]


def _between(words: Sequence[_Words], start: int, length: int) -> list[_Words]:
    """The words from one character on, for this many characters."""
    kept = []
    for piece in words:
        skipped = max(0, start)
        marked = [(max(0, first - skipped), max(0, last - skipped)) for first, last in piece.marked]
        kept.append(piece._replace(text=piece.text[skipped : max(0, start + length)], marked=marked))
        start -= len(piece.text)
    return kept


def _roles(found: Any, sequences: Sequence[Sequence[_Words]]) -> tuple[list[Role], list[str], list[int]]:
    """Each token's role and field, and the first token of each answer."""
    offsets = np.array(found["offset_mapping"], dtype=int).reshape(-1, 2)
    belongs = np.array([-1 if text is None else text for text in found.sequence_ids()], dtype=int)
    roles, fields, answers = [Role.SPECIAL] * len(offsets), [""] * len(offsets), list[int]()
    for number, words in enumerate(sequences):
        if not len(places := np.flatnonzero(belongs == number)) or not (text := _joined(words)):
            continue
        starts = np.cumsum([0, *(len(piece.text) for piece in words)])
        owner = np.repeat(np.arange(len(words)), np.diff(starts))
        label = np.array([piece.role is Role.LABEL for piece in words])[owner]
        for piece, start in zip(words, starts, strict=False):
            for first, last in piece.marked:
                label[start + first : start + min(last, len(piece.text))] = True
        # A tokenizer that trims offsets gives a lone space none, at the place where it ends.
        ends = offsets[places, 1].clip(1)
        begins = np.minimum(offsets[places, 0], ends - 1)
        ink = np.fromiter((not character.isspace() for character in text), bool, len(text))
        inked, labelled, both = (np.cumsum([0, *mask]) for mask in (ink, label, ink & label))
        # The space before a word does not make the word a label.
        is_label = np.where(inked[ends] > inked[begins], both[ends] > both[begins], labelled[ends] > labelled[begins])
        for place, at, shows in zip(places.tolist(), owner[ends - 1].tolist(), is_label.tolist(), strict=True):
            roles[place], fields[place] = Role.LABEL if shows else words[at].role, words[at].field
        opening = np.searchsorted(ends, starts[:-1][[piece.is_answer for piece in words]], side="right")
        answers += places[opening[opening < len(places)]].tolist()
    return roles, fields, answers


def _shortened(kept: np.ndarray, roles: Sequence[Role], fields: Sequence[str], limit: int) -> np.ndarray:
    """The places that are left when the longest fields lose their ends. A marker stays."""
    texts, counted = [at for at in kept if roles[at] is Role.TEXT], dict[str, int]()
    depths = []
    for at in texts:
        depths.append(counted.setdefault(fields[at], 0))
        counted[fields[at]] += 1
    if (excess := len(kept) - limit) > len(texts):
        raise InputError(f"The template and the marker leave no room for a row's text within {limit:,} tokens.")
    return np.setdiff1d(kept, np.take(texts, np.argsort(depths, kind="stable")[len(texts) - max(0, excess) :]))


def in_served_turns(task: Task, with_reply: bool) -> tuple[Task, tuple[str, ...]]:
    """The task with a text column for each turn that any of its chats has, and who speaks in each.

    Data that is no chat has no speakers.
    """
    splits, prefix = list(task.splits.values()), f"{task.text_columns[0]}." if len(task.text_columns) == 1 else ""
    inside = [name for name in splits[0].fields if prefix and name.startswith(prefix)]
    turns = {name: match for name in inside if (match := TURN.fullmatch(name.removeprefix(prefix)))}
    if not turns:
        return task, ()

    def order(name: str) -> tuple[bool, int]:
        speaker, back = turns[name][1], int(turns[name][2] or 1)
        return speaker != "system", 0 if speaker == "reply" else (speaker == "user") - 2 * back

    columns = sorted((name for name in turns if with_reply or turns[name][1] != "reply"), key=order)
    others = [*(set(inside) - set(turns)), "tools", "chat_template_kwargs"]
    for split in splits:
        cells = zip(*(split.fields[name] for name in columns if turns[name][1] != "reply"), strict=True)
        for row, (text, spoken) in enumerate(zip(split.texts, cells, strict=True)):
            extra = any(split.fields[name][row] for name in others if name in split.fields)
            if extra or "".join(text.split()) != "".join("".join(spoken).split()):
                raise InputError(
                    f"{split.places.describe(row) if split.places else 'A row'}: this chat has tools, settings for its "
                    "template or turns that do not alternate, so it cannot be written as the model was served. Give "
                    "the prompts as the text that apply_chat_template makes of them, in a column named prompt."
                )
    speakers = tuple(turns[name][1].replace("reply", "assistant") for name in columns)
    return replace(task, text_columns=tuple(columns)) if len(columns) > 1 else task, speakers
