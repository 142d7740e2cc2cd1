"""The model under audit: what kind it is, and how to call it as its trainer would."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from inspect import Parameter, signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labelprobe.encoding.pretrained import is_causal
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.models.foreign import is_classifier, unwrapped
from perturbations import InputError

TARGET_KEYS = ("labels", "shift_labels")


class Subject:
    """A causal or masked language model, or a sequence classifier, with its tokenizer."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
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

    def quote(self, ids: Any) -> str:
        return '"{}"'.format(self.tokenizer.decode(list(ids)).replace("\n", "\\n"))

    def check_ids(self, ids: Tensor, row: int) -> None:
        known = self.base.get_input_embeddings().weight.shape[0]
        if not 0 <= ids.min() <= ids.max() < known:
            raise InputError(
                f"Row {row} holds token ids outside the model's {known:,}. Give the model that they were made for."
            )

    def logits(self, values: Mapping[str, Any]) -> Tensor:
        parameters = signature(type(self.base).forward).parameters
        takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
        device = self.base.get_input_embeddings().weight.device
        arguments = {
            key: value.to(device) if isinstance(value, Tensor) else value
            for key, value in values.items()
            if key not in TARGET_KEYS and (takes_any or key in parameters)
        }
        # With a cache, Transformers no longer finds the borders of packed examples.
        return self.model(**arguments | ({"use_cache": False} if self.causal else {})).logits.float()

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
