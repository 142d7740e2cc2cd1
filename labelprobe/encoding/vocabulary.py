"""A tokenizer, asked for the ids that a segment would have in running text."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from string import digits
from typing import Any, NamedTuple

from perturbations import InputError

Ids = tuple[int, ...]
IGNORED = -100  # Transformers' mark for a position without a target.
CACHED_TEXTS = 500_000


class Wrapping(NamedTuple):
    """The special tokens before the input, before the answer and after the input, and the one that ends an answer."""

    before: Ids
    between: Ids
    after: Ids
    end: int


class Vocabulary:
    """Tokenizes segments one by one. Special-token strings in them stay text."""

    def __init__(self, tokenizer: Any, causal: bool) -> None:
        self.tokenizer = tokenizer
        self.causal = causal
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
        slot = self.tokenizer.eos_token_id if self.causal else self.tokenizer.mask_token_id
        if slot is None:
            kind = "end-of-text" if self.causal else "mask"
            raise InputError(f"The tokenizer of {self.name} has no {kind} token to use as the slot.")
        return slot

    @cached_property
    def joins_space(self) -> bool:
        """Whether a space and a digit make one token (GPT-2) rather than two (SmolLM2)."""
        return all(len(self.phrase(f" {digit}")) <= 1 for digit in digits)

    def start(self, text: str) -> Ids:
        """The ids of words that open an input."""
        return self._tokenize([text])[0]

    def phrase(self, text: str) -> Ids:
        """The ids of words that follow others."""
        if text not in self._phrases:
            self._phrases[text] = self._continuations([text])[0]
        return self._phrases[text]

    def texts(self, texts: Sequence[str], space: str = "") -> list[Ids]:
        """The ids of users' texts, each tokenized once however many runs use it."""
        if len(self._texts) > CACHED_TEXTS:
            self._texts.clear()
        spaced = [space + text.lstrip(" ") for text in texts]
        new = [text for text in dict.fromkeys(spaced) if text not in self._texts]
        for at in range(0, len(new), 1000):
            batch = new[at : at + 1000]
            tokenize = self._continuations if space else self._tokenize
            self._texts.update(zip(batch, tokenize(batch), strict=True))
        return [self._texts[text] for text in spaced]

    def words(self) -> Iterator[str]:
        """The vocabulary's alphabetic tokens in id order, as codes for tasks with many classes."""
        for index in range(len(self.tokenizer)):
            word = self.tokenizer.decode([index]).strip()
            if word.isalpha() and index not in self.special:
                yield word

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """Each token as a reader would write it. Part of a character keeps the tokenizer's spelling."""
        decoded = [self.tokenizer.decode([index], clean_up_tokenization_spaces=False) for index in ids]
        spelled = self.tokenizer.convert_ids_to_tokens(list(ids))
        return [raw if "\ufffd" in text or not text else text for text, raw in zip(decoded, spelled, strict=True)]

    def wrapping(self, chat: bool) -> Wrapping:
        """The tokenizer's own special tokens, or its chat template's.

        A decoder's input gets none at its end: they would move its last token.
        """
        if chat:
            return self._chat_wrapping()
        bare, wrapped = self.start("a"), tuple(self.tokenizer("a")["input_ids"])
        at = next(at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare)
        return Wrapping(wrapped[:at], (), () if self.causal else wrapped[at + len(bare) :], self.slot)

    def _chat_wrapping(self) -> Wrapping:
        if not self.causal or not self.tokenizer.chat_template:
            raise InputError(
                f"{self.name} is not a decoder with a chat template. Use an instruction-tuned model, "
                "or leave out --chat-template."
            )
        turns = [{"role": "user", "content": "<question>"}, {"role": "assistant", "content": "<answer>"}]
        prompt = self.tokenizer.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
        if prompt.count("<question>") != 1:
            raise InputError(f"The chat template of {self.name} does not hold the user's turn exactly once.")
        closing = self.tokenizer.apply_chat_template(turns, tokenize=False).partition("<answer>")[2]
        before, between, after = (
            tuple(self.tokenizer(text, add_special_tokens=False, split_special_tokens=False)["input_ids"])
            for text in (*prompt.split("<question>"), closing)
        )
        added = self.tokenizer.added_tokens_decoder
        return Wrapping(before, between, (), next((index for index in after if index in added), self.slot))

    @cached_property
    def _anchor(self) -> str:
        return "\n" if "\n" in self.tokenizer.decode(self.start("a\nb")) else ":"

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
