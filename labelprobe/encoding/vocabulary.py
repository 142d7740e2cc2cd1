"""A tokenizer, asked for the ids that a segment would have in running text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from string import digits
from typing import Any, NamedTuple

from labelprobe.encoding.architectures import Architecture
from labelprobe.notices import Notice
from perturbations import InputError
from perturbations.errors import option
from perturbations.templates import field_names

Ids = tuple[int, ...]
IGNORED = -100  # Transformers' mark for a position without a target.
CACHED_TEXTS = 500_000
# Some chat templates ask for the date, which would give new inputs, and new keys, every day. This goes before them.
_DATE = "".join(f" | replace('%{code}', '{datetime(2024, 7, 26):%{code}}')" for code in "aAbBdHIjmMpSyY")
FIXED_DATE = "{% macro strftime_now(form) %}{{ form" + _DATE + " }}{% endmacro %}"


class Wrapping(NamedTuple):
    """The special tokens before the input, before the answer and after the input, and the one that ends an answer.

    `space` is what a chat template puts between the opening of the reply and its first word. `reply` is a
    layout's reply as the chat template writes it.
    """

    before: Ids
    between: Ids
    after: Ids
    end: int
    space: str = ""
    notices: tuple[Notice, ...] = ()
    between_turns: tuple[Ids, ...] = ()
    reply: str = ""


class Vocabulary:
    """Tokenizes segments one by one. Special-token strings in them stay text.

    `rows` is how many tokens the model has embeddings for, and `positions` how many it takes at once.
    """

    def __init__(
        self,
        tokenizer: Any,
        architecture: Architecture,
        rows: int | None = None,
        positions: int | None = None,
        decoder_start: int | None = None,
    ) -> None:
        self.positions = positions
        self.decoder_start = tokenizer.bos_token_id if decoder_start is None else decoder_start
        self.rows = min(rows or len(tokenizer), len(tokenizer))
        self.tokenizer = tokenizer
        self.architecture = architecture
        self.name: str = tokenizer.name_or_path
        self.special = set(tokenizer.all_special_ids)
        # GPT-2 names its end-of-text token as the unknown one, though it has a token for every byte.
        self.unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        self._texts: dict[str, Ids] = {}
        self._phrases: dict[str, Ids] = {}
        if not set(self.start("a 1")) - self.special:
            raise InputError(f"{self.name} has no usable tokenizer. Save the tokenizer beside the model.")

    @cached_property
    def slot(self) -> int:
        slot = getattr(self.tokenizer, f"{self.architecture.slot_token}_id")
        if slot is None:
            raise InputError(f"The tokenizer of {self.name} has no {self.architecture.slot_token} to use as the slot.")
        return slot

    @cached_property
    def joins_space(self) -> bool:
        """Whether a space and a digit make one token (GPT-2) rather than two (SmolLM2)."""
        return all(len(self.phrase(f" {digit}")) <= 1 for digit in digits)

    @cached_property
    def pair_separator(self) -> Ids:
        """What the model was pretrained to find between two texts."""
        if not self.architecture.closes_texts:
            return ()
        wrapping, pair = self.wrapping(False), self.tokenizer("a", "a")["input_ids"]
        inner = pair[len(wrapping.before) : len(pair) - len(wrapping.after)]
        return tuple(index for index in inner if index in self.special)

    @cached_property
    def target_opening(self) -> Ids:
        """What a second stack is given before a target's first word. BART's open with `<s>`, as its texts do."""
        if self.decoder_start is None:
            raise InputError(f"The config of {self.name} has no decoder_start_token_id. Add it to config.json.")
        return self.decoder_start, *(index for index in self.wrapping(False).before if index != self.decoder_start)

    def require_rows(self, ids: Iterable[int]) -> None:
        """A tokenizer may have tokens that its model lacks, as Gemma 3's has for images. Only their use is a fault."""
        if (last := max(ids, default=0)) >= self.rows:
            raise InputError(
                f"The input holds the token {self.tokenizer.convert_ids_to_tokens(last)!r} (id {last:,}), and "
                f"{self.name} has embeddings for only {self.rows:,}. Take it out, or resize the model's embeddings."
            )

    def start(self, text: str) -> Ids:
        """The ids of words that open an input."""
        return self._tokenize([text])[0]

    def phrase(self, text: str) -> Ids:
        """The ids of words that follow others."""
        if text not in self._phrases:
            self._phrases[text] = self._continuations([text])[0]
        return self._phrases[text]

    def markup(self, text: str) -> Ids:
        """The ids of a reply's fixed words, in which `<think>` and the like are the tokens of those names."""
        if not any(token in text for token in self.tokenizer.added_tokens_encoder):
            return self.phrase(text)
        anchor, ids = self._with_specials(self._anchor), self._with_specials(self._anchor + text)
        return ids[len(anchor) :] if ids[: len(anchor)] == anchor else self._with_specials(text)

    def texts(self, texts: Sequence[str], space: str = "") -> list[Ids]:
        """The ids of users' texts, each tokenized once however many runs use it."""
        if len(self._texts) > CACHED_TEXTS:
            self._texts.clear()
        spaced = [space + text for text in texts]
        new = [text for text in dict.fromkeys(spaced) if text not in self._texts]
        for at in range(0, len(new), 1000):
            batch = new[at : at + 1000]
            tokenize = self._continuations if space else self._tokenize
            self._texts.update(zip(batch, tokenize(batch), strict=True))
        return [self._texts[text] for text in spaced]

    def places(self, text: str, space: str, spans: Sequence[tuple[int, int]]) -> frozenset[int]:
        """Which of a text's tokens hold any of these characters."""
        (ids,), before = self.texts([text], space), self._anchor + space if space else ""
        found = self.tokenizer(before + text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        extra = len(found["input_ids"]) - len(ids)
        held = (found.char_to_token(len(before) + at) for start, end in spans for at in range(start, end))
        return frozenset(place - extra for place in held if place is not None)

    def decode(self, ids: Sequence[int]) -> str:
        """The text as it is. Some tokenizers ask to have spaces tidied, which Transformers refuses with a warning."""
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def words(self) -> Iterator[str]:
        """The vocabulary's alphabetic tokens in id order, as codes for tasks with many classes."""
        for index in range(self.rows):
            word = self.decode([index]).strip()
            if word.isalpha() and index not in self.special:
                yield word

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """Each token as a reader would write it. Part of a character keeps the tokenizer's spelling."""
        decoded = [self.decode([index]) for index in ids]
        spelled = self.tokenizer.convert_ids_to_tokens(list(ids))
        return [raw if "\ufffd" in text or not text else text for text, raw in zip(decoded, spelled, strict=True)]

    def written(self, ids: Sequence[int]) -> list[str]:
        """What each token adds to the text. A character of several tokens comes with the last of them."""
        texts = [self.decode(ids[:end]).rstrip("\ufffd") for end in range(len(ids) + 1)]
        return [after[len(before) :] for before, after in pairwise(texts)]

    def wrapping(self, chat: bool, roles: Sequence[str] = ("user",), reply: str = "") -> Wrapping:
        """The tokenizer's own special tokens, or its chat template's for turns of these roles."""
        if chat:
            return self._chat_wrapping(roles, reply)
        bare, wrapped = self.start("a"), tuple(self.tokenizer("a")["input_ids"])
        at = next(at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare)
        closing = wrapped[at + len(bare) :] if self.architecture.closes_texts else ()
        return Wrapping(wrapped[:at], (), closing, self.slot)

    def _chat_wrapping(self, roles: Sequence[str], reply: str) -> Wrapping:
        if not self.architecture.generates or self.architecture.has_target or not self.tokenizer.chat_template:
            raise InputError(
                f"{self.name} is not a decoder with a chat template. Use an instruction-tuned model, "
                f"or leave out {option('chat_template')}."
            )
        # A template that thinks opens a reply one way to generate, and another before a finished answer.
        trained, answered, closing = self._chat(roles, "<answer>").partition("<answer>")
        if trained.count("<question>") != len(roles) or not answered:
            raise InputError(f"The chat template of {self.name} does not hold each turn exactly once.")
        asked = self._chat(roles)
        opening = asked if reply else trained
        opening, space = (opening[:-1], " ") if opening.endswith(" ") else (opening, "")
        before, *turns_apart, between, after = map(self._with_specials, (*opening.split("<question>"), closing))
        finished, generating = (text.rpartition("<question>")[2] for text in (opening, asked))
        notices = []
        if finished != generating.removesuffix(" "):
            notices = [Notice("chat-template-opens-two-ways", model=self.name, trained=finished, generating=generating)]
        if reply:
            reply = space + _as_written(reply, generating, self._chat(roles, reply).removesuffix(closing))
        added = self.tokenizer.added_tokens_decoder
        end = next((index for index in after if index in added), self.slot)
        return Wrapping(before, between, (), end, space, tuple(notices), tuple(turns_apart), reply)

    def _chat(self, roles: Sequence[str], reply: str = "") -> str:
        """Turns that all say `<question>`, with this reply or with the prompt to generate one."""
        turns = [{"role": role, "content": "<question>"} for role in roles]
        turns += [{"role": "assistant", "content": reply}] if reply else []
        template = self.tokenizer.get_chat_template()
        template = FIXED_DATE + template if "strftime_now" in template else template
        return self.tokenizer.apply_chat_template(
            turns, chat_template=template, tokenize=False, add_generation_prompt=not reply
        )

    def _with_specials(self, text: str) -> Ids:
        return tuple(self.tokenizer(text, add_special_tokens=False, split_special_tokens=False)["input_ids"])

    @cached_property
    def _anchor(self) -> str:
        return "\n" if "\n" in self.decode(self.start("a\nb")) else ":"

    def _continuations(self, texts: list[str]) -> list[Ids]:
        # SentencePiece puts a space before whatever it is given, so tokenize behind an anchor and drop that.
        anchor, *joined = self._tokenize([self._anchor, *(self._anchor + text for text in texts)])
        return [
            ids[len(anchor) :] if ids[: len(anchor)] == anchor else self.start(text)
            for text, ids in zip(texts, joined, strict=True)
        ]

    def _tokenize(self, texts: list[str]) -> list[Ids]:
        batch = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [self._spell_out_specials(ids) for ids in batch["input_ids"]]

    def _spell_out_specials(self, ids: list[int]) -> Ids:
        """A unigram vocabulary holds `</s>` as an ordinary piece, which `split_special_tokens` cannot stop."""
        controls = self.special - {self.unknown}
        if controls.isdisjoint(ids):
            return tuple(ids)
        spelled: list[int] = []
        for index in ids:
            if index in controls:
                letters = " ".join(self.tokenizer.convert_ids_to_tokens(index))
                spelled += self.tokenizer(letters, add_special_tokens=False)["input_ids"]
            else:
                spelled.append(index)
        return tuple(spelled)


def _as_written(reply: str, generating: str, chat: str) -> str:
    """What the model has to write after the prompt that ends in `generating`, for a finished `chat` with this reply.

    Qwen3's template lays a think block out, or adds an empty one. Others open a block in their prompt, and drop it
    from a finished reply, as DeepSeek-R1's does, or put an empty one before it. There the reply goes on in that block.
    """
    finished, opened = chat.rpartition("<question>")[2], re.search(r"(<[^<>]+>)\s*$", generating)
    written, thinks = finished.removeprefix(generating), opened and reply.lstrip().startswith(opened[1])
    is_whole = finished.startswith(generating) and field_names(written) == field_names(reply)
    if opened and thinks and (not is_whole or opened[1] in written):
        return reply.lstrip().removeprefix(opened[1]).lstrip()
    return written if is_whole else reply
