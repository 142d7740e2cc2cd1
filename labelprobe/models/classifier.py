"""Classifier: a backbone, a head and an adapter that give scores `[example, slot, choice]`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from labelprobe.encoding.prompt import Encoded, Prompt, Shown
from labelprobe.models.backbone import Backbone
from labelprobe.models.fast import verified_fast_path
from labelprobe.models.lora import lora_config
from labelprobe.models.rows import Inputs, Row, by_budget
from labelprobe.spec import RunSpec

ANSWER_READS = 1024  # Each costs a vocabulary's worth of logits.


class Classifier:
    """Adds an adapter to a backbone; `close` takes it off again.

    `longest` is the longest input that the fast path must be right for. With 0 the plain path is used.
    """

    head: nn.Linear | None = None

    def __init__(self, backbone: Backbone, spec: RunSpec, prompt: Prompt, longest: int = 0) -> None:
        from peft import get_peft_model

        self._describe(backbone, spec, prompt, longest)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(spec.seed)
            self.model: Any = get_peft_model(backbone.model, lora_config(backbone, spec)).eval()
            if spec.head == "lab":
                self.head = nn.Linear(backbone.width, prompt.slots if prompt.slots > 1 else prompt.choices)
                nn.init.normal_(self.head.weight, std=0.02)
                nn.init.zeros_(self.head.bias)
                self.head.to(backbone.device)

    def _describe(self, backbone: Backbone, spec: RunSpec, prompt: Prompt, longest: int = 0) -> None:
        self.backbone, self.spec, self.prompt = backbone, spec, prompt
        self.vocabulary = backbone.pretrained.vocabulary
        self.tokenizer = self.vocabulary.tokenizer
        # For the answer head, each class's first token after the stem that all answers share.
        self.label_tokens = torch.tensor([ids[len(prompt.stem)] for ids in prompt.targets], device=backbone.device)
        read_out = backbone.hidden if spec.head == "lab" else backbone.logits
        self.fast, self.plain_reason = verified_fast_path(backbone, read_out, longest) if longest else (None, "")
        self._packing = False

    @property
    def has_adapter(self) -> bool:
        """Whether the model before training is still at hand, beneath an adapter."""
        return hasattr(self.model, "disable_adapter")

    def close(self) -> None:
        self.model.unload().eval().requires_grad_(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def parameters(self) -> dict[str, nn.Parameter]:
        """What training changes, under the names that it has in PEFT's files."""
        named = {name.replace(".default.", "."): p for name, p in self.model.named_parameters() if ".lora_" in name}
        return named if self.head is None else named | dict(self.head.named_parameters("head"))

    def encode(self, texts: Sequence[str], shown: Sequence[int | Sequence[int]] | None = None) -> list[Encoded]:
        """Evaluation inputs, or training inputs that show a class index (a row of values if multi-label) each."""
        if shown is None:
            return self.prompt.encode(self.vocabulary, texts)
        rows = [Shown.everywhere(torch.as_tensor(values).reshape(-1).tolist()) for values in shown]
        return self.prompt.encode(self.vocabulary, texts, rows)

    @contextmanager
    def packed(self) -> Iterator[None]:
        """Take the fast path inside this block, if the model has one. A backward pass belongs inside too."""
        if self.fast is None:
            yield
            return
        with self.fast.active():
            self._packing = True
            try:
                yield
            finally:
                self._packing = False

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch dropout off inside this block."""
        training = self.model.training
        self.model.eval()
        try:
            yield
        finally:
            self.model.train(training)

    def scores(self, batch: Sequence[Encoded]) -> Float[Tensor, "example slot choice"]:
        """Logits, or for the answer head each whole answer's log-probability."""
        if self.spec.head != "answer":
            return self.logits(batch)
        rows = [self._answer_row(encoded, choice) for encoded in batch for choice in range(self.prompt.choices)]
        choices = list(range(self.prompt.choices)) * len(batch)
        step = max(1, ANSWER_READS // max(map(len, self.prompt.targets)))
        if not self._packing:  # Padded rows repeat the prompt.
            step = max(1, min(step, self.spec.micro_batch_tokens // max(len(row.ids) for row in rows)))
        parts = [
            self._log_probability(rows[at : at + step], choices[at : at + step]) for at in range(0, len(rows), step)
        ]
        return torch.cat(parts).view(len(batch), 1, -1)

    def logits(self, batch: Sequence[Encoded], full_vocab: bool = False) -> Float[Tensor, "example slot choice"]:
        """The head's output at the read positions; with `full_vocab`, for every token instead of the labels."""
        if self.head is None:
            inputs = self._inputs([self._row(encoded, [group[0] for group in encoded.reads]) for encoded in batch])
            return self.backbone.logits(inputs, None if full_vocab else self.label_tokens).unflatten(
                0, (len(batch), -1)
            )
        hidden = self.backbone.hidden(self._inputs([self._row(encoded, encoded.reads[0]) for encoded in batch]))
        groups = hidden.split([len(encoded.reads[0]) for encoded in batch])
        return as_slots(self.head(torch.stack([group.mean(dim=0) for group in groups])), self.prompt.slots)

    def loss(self, batch: Sequence[Encoded], gold: Int[Tensor, "example slot"]) -> Float[Tensor, ""]:
        """Cross-entropy, summed. Over `loss_units` it is Eq. 13 or 14, or an answer's mean loss per token."""
        if self.spec.head == "answer":
            choices = gold[:, 0].tolist()
            rows = [self._answer_row(encoded, choice) for encoded, choice in zip(batch, choices, strict=True)]
            return -self._log_probability(rows, choices).sum()
        full_vocab = self.spec.loss == "full-vocab"
        gold = gold.to(self.backbone.device)
        logits = self.logits([self.visible(encoded) for encoded in batch], full_vocab)
        targets = self.label_tokens[gold] if full_vocab else gold
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    def loss_units(self, gold: Int[Tensor, "example slot"]) -> int:
        if self.spec.head == "answer":
            return sum(len(self.prompt.targets[choice]) for choice in gold[:, 0].tolist())
        return len(gold)

    def visible(self, encoded: Encoded) -> Encoded:
        """The input without the tokens that no read position can see."""
        length = len(self.prompt.visible(encoded))
        return encoded._replace(ids=encoded.ids[:length], roles=encoded.roles[:length])

    def batches(self, inputs: Sequence[Encoded], budget: int, padded: bool = False) -> list[list[int]]:
        """Indices of `inputs` in groups of at most `budget` tokens."""
        return list(by_budget([len(encoded.ids) for encoded in inputs], budget, padded or self.fast is None))

    def _inputs(self, rows: list[Row]) -> Inputs:
        return self.fast.pack(rows) if self.fast and self._packing else self.backbone.pad(rows)

    def _row(self, encoded: Encoded, reads: Sequence[int]) -> Row:
        shared = encoded.prefix if self.prompt.causal else 0
        return Row((encoded.ids[:shared], encoded.ids[shared:]), reads)

    def _answer_row(self, encoded: Encoded, choice: int) -> Row:
        answer, stem = self.prompt.targets[choice], len(self.prompt.stem)
        first = encoded.last_read - stem
        prompt = self._row(self.visible(encoded), ())
        return Row((*prompt.chunks, answer[stem:-1]), range(first, first + len(answer)))

    def _log_probability(self, rows: list[Row], choices: list[int]) -> Float[Tensor, " row"]:
        answers = [self.prompt.targets[choice] for choice in choices]
        tokens = torch.tensor([token for answer in answers for token in answer], device=self.backbone.device)
        losses = nn.functional.cross_entropy(self.backbone.logits(self._inputs(rows)), tokens, reduction="none")
        return -torch.stack([part.sum() for part in losses.split([len(answer) for answer in answers])])


def as_slots(logits: Float[Tensor, "example class"], slots: int) -> Float[Tensor, "example slot choice"]:
    if slots == 1:
        return logits[:, None]
    return torch.stack([torch.zeros_like(logits), logits], dim=-1)  # A softmax over (0, s) is sigmoid(s).
