"""The model under audit: what kind it is, and how to call it as its trainer would."""

import random
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, cached_property
from inspect import Parameter, signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labelprobe.auditing.chats import ChatFrame, chat_form
from labelprobe.auditing.trainers import TrainingLoop
from labelprobe.encoding.pretrained import is_causal
from labelprobe.encoding.vocabulary import Ids, Vocabulary
from labelprobe.models.foreign import is_classifier, unwrapped
from labelprobe.models.layers import find_layers
from labelprobe.scanning.characters import UNSPACED
from perturbations import InputError

TARGET_KEYS = ("labels", "shift_labels")
ADDED_SPACE = re.compile(f"(?<=[{UNSPACED}]) +| +(?=[{UNSPACED}])")


class Subject:
    """A causal or masked language model, or a sequence classifier, with its tokenizer.

    With `has_stand_in_head`, the classifier's head was made for the audit and says nothing about the classes.
    """

    def __init__(self, model: Any, tokenizer: Any, loop: TrainingLoop, has_stand_in_head: bool = False) -> None:
        self.loop, self.has_stand_in_head = loop, has_stand_in_head
        self._template = getattr(tokenizer, "chat_template", None)
        self.model, self.base = unwrapped(model)
        self.classifies = is_classifier(self.base)
        self.causal = is_causal(type(self.base).__name__, self.base.config)
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
        self.vocabulary = Vocabulary(self.tokenizer, self.causal)
        self.special = self.vocabulary.special | {
            index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special
        }
        self.token = cache(lambda index: self.vocabulary.tokens([index])[0])

    @property
    def shift(self) -> int:
        """How far before its target a language model's output is read."""
        return int(self.causal and not self.classifies)

    @property
    def regresses(self) -> bool:
        return self.base.config.num_labels == 1 or self.base.config.problem_type == "regression"

    @property
    def attention(self) -> str:
        return str(self.base.config.get_text_config()._attn_implementation)

    @property
    def rounds_coarsely(self) -> bool:
        return self.loop.autocast is not None or self.base.dtype not in (torch.float32, torch.float64)

    @cached_property
    def layers(self) -> torch.nn.ModuleList | None:
        """The text model's, also inside a wrapper that has others for pictures."""
        is_wrapper = self.base.config.get_text_config() is not self.base.config
        return find_layers(self.base.get_decoder() if is_wrapper else self.base)

    @cached_property
    def chat(self) -> ChatFrame | None:
        return chat_form(self.tokenizer, self._template or self.tokenizer.chat_template) if self.shift else None

    @cached_property
    def stops(self) -> set[int]:
        """The tokens at which generation ends."""
        listed = getattr(getattr(self.base, "generation_config", None), "eos_token_id", None)
        stops = [self.tokenizer.eos_token_id, self.chat.stop if self.chat else None, *np.ravel(listed or []).tolist()]
        return {token for token in stops if token is not None}

    def holds_turns(self, ids: Ids) -> bool:
        return self.chat is not None and (self.has(ids, self.chat.replying) or self.has(ids, self.chat.asking))

    def has(self, ids: Ids, phrase: str) -> bool:
        return self.count(ids, phrase) > 0

    def count(self, ids: Ids, phrase: str) -> int:
        """The phrase is looked for in the text, since its tokens depend on what is beside it."""
        wanted = "".join(phrase.casefold().split())
        return "".join(self.vocabulary.decode(ids).casefold().split()).count(wanted) if wanted else 0

    def place_after(self, ids: Ids, phrase: str) -> int | None:
        """The place after the last `phrase`. It is near the end as a rule, so ever longer endings are tried."""
        start, length = len(ids), 64
        while start:
            start, length = max(0, len(ids) - length), 4 * length
            ending = ids[start:]
            if total := self.count(ending, phrase):
                return start + bisect_left(range(len(ending)), total, key=lambda end: self.count(ending[:end], phrase))
        return None

    def text(self, ids: Ids) -> str:
        """An unknown token stands for a word of the text, so it is written as one and not as a tag."""
        text = self.vocabulary.decode(ids)
        text = ADDED_SPACE.sub("", text) if self._invents_spaces else text
        return text if self.vocabulary.unknown is None else text.replace(self.tokenizer.unk_token, "unknown")

    @cached_property
    def _invents_spaces(self) -> bool:
        """BERT's tokenizer keeps no spaces, and writes one after every Chinese character."""
        return self.vocabulary.start("a,b") == self.vocabulary.start("a , b")

    def class_name(self, label: float) -> str:
        """A classifier's own name for it, or else the number."""
        name = "" if self.regresses else str((self.base.config.id2label or {}).get(label, ""))
        return name if name and not name.startswith("LABEL_") else f"{label:g}"

    def quote(self, ids: Any) -> str:
        return '"{}"'.format(self.vocabulary.decode(ids).replace("\n", "\\n"))

    @property
    def known_tokens(self) -> int:
        return self.base.get_input_embeddings().weight.shape[0]

    def check_ids(self, ids: Tensor, row: int) -> None:
        if not 0 <= ids.min() <= ids.max() < (known := self.known_tokens):
            raise InputError(
                f"Row {row} holds token ids outside the model's {known:,}. Give the model that they were made for."
            )

    def logits(self, values: Mapping[str, Any]) -> Tensor:
        # With a cache, Transformers no longer finds the borders of packed examples. See `caches`.
        defaults = {"use_cache": False} if self.causal else {}
        arguments = {key: value for key, value in self._arguments(values).items() if key not in TARGET_KEYS}
        with self._precision():
            return self.model(**defaults | arguments).logits.float()

    def loss(self, values: Mapping[str, Any]) -> Tensor:
        """The trainer's, or else the model's own."""
        config = self.base.config
        problem = getattr(config, "problem_type", None)  # A classifier guesses it from its first labels, and keeps it.
        try:
            with self._precision():
                arguments = self._arguments(values, every=self.loop.loss is not None)
                return self.loop.loss(self.model, arguments) if self.loop.loss else self.model(**arguments).loss
        finally:
            if self.classifies:
                config.problem_type = problem

    def caches(self, values: Mapping[str, Any]) -> bool | None:
        """Whether the model keeps a cache in training. None if that depends on a call that the audit cannot see."""
        checkpoints = any(getattr(module, "gradient_checkpointing", False) for module in self.base.modules())
        if checkpoints or self.loop.checkpoints or not self.causal:
            return False
        by_default = bool(getattr(self.base.config.get_text_config(), "use_cache", False))
        if not by_default or self.loop.loss is None:
            return None if by_default else False
        given: dict[str, Any] = {}
        with (
            self.model.register_forward_pre_hook(lambda _, __, options: given.update(options), with_kwargs=True),
            torch.no_grad(),
            suppress(Exception),  # The check of the loss reports it.
        ):
            self.loss(values)
        return given.get("use_cache") is not False if given else None

    def _arguments(self, values: Mapping[str, Any], every: bool = False) -> dict[str, Any]:
        parameters = signature(type(self.base).forward).parameters
        every |= any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
        return {
            key: value.to(self._device, copy=True) if isinstance(value, Tensor) else value
            for key, value in values.items()
            if every or key in parameters
        }

    @property
    def _device(self) -> torch.device:
        return self.base.get_input_embeddings().weight.device

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._device.type, self.loop.autocast) if self.loop.autocast else nullcontext()

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training


@contextmanager
def same_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
