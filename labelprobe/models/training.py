"""One fit: its batches, its AdamW steps, its validation, and a state that survives the process."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from math import isfinite
from random import Random
from statistics import fmean
from time import monotonic, perf_counter
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load, save
from torch import Tensor, nn

from labelprobe.data.metrics import f1_scores
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Split, Task
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.encoding.replies import lacks_gold_replies
from labelprobe.encoding.vocabulary import Vocabulary
from labelprobe.models.backbone import not_finite
from labelprobe.models.classifier import Classifier, reply_positions, score_all, token_losses
from labelprobe.models.devices import forked_rng, has_fused_optimizer, is_out_of_memory, peak_bytes, reset_peak_bytes
from labelprobe.models.generation import generate
from labelprobe.models.methods.method import Weights
from labelprobe.spec import RunSpec, digest
from perturbations.errors import RunError, option

Loss = TypeVar("Loss")

SECONDS_BETWEEN_CHECKPOINTS = 120
CHEAP_BYTES = 2**26  # More trained weights than this are saved by the clock alone, and not at each validation.
# Writing a reply costs about what training on it does, so a validation writes this many, or so many for each class.
VALIDATION_REPLIES, REPLIES_PER_CLASS = 64, 4


@dataclass
class Tally:
    """`losses` and `gradient_norms` cover the steps since the last validation."""

    micro_batch_tokens: int
    step: int = 0
    seconds: float = 0.0
    tokens: int = 0
    validation_seconds: float = 0.0
    validation_tokens: int = 0
    peak_bytes: int = 0
    best_step: int = 0
    best_f1: float = -1.0
    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    curve: list[dict[str, float]] = field(default_factory=list)


@dataclass
class State:
    """Random state needs no saving, since each step is seeded afresh."""

    tally: Tally
    last: Weights = field(default_factory=dict)
    best: Weights = field(default_factory=dict)
    optimizer: Weights = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        groups = {"last": self.last, "best": self.best, "optimizer": self.optimizer}
        tensors = {f"{group}/{name}": t for group, weights in groups.items() for name, t in weights.items()}
        tally = torch.frombuffer(bytearray(json.dumps(asdict(self.tally)), "utf-8"), dtype=torch.uint8)
        return save({"tally": tally, **tensors})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        tensors = load(data)
        state = cls(Tally(**json.loads(tensors.pop("tally").numpy().tobytes())))
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            getattr(state, group)[name] = tensor
        return state


class Steps(Protocol):
    """The inputs and the gold classes of each step."""

    per_epoch: int

    def __len__(self) -> int: ...

    def __getitem__(self, step: int) -> tuple[list[Encoded], Tensor]: ...


class Batches:
    """Every layout under one seed gets the same texts at the same step."""

    def __init__(self, spec: RunSpec, prompt: Prompt, vocabulary: Vocabulary, split: Split) -> None:
        self.spec, self.prompt, self.split = spec, prompt, split
        self.texts = prompt.tokenize(vocabulary, split.examples, training=True)
        self.per_epoch = spec.steps(len(split)) // spec.epochs
        self._order = (-1, np.empty(0, dtype=int))

    def __len__(self) -> int:
        return self.per_epoch * self.spec.epochs

    def __getitem__(self, step: int) -> tuple[list[Encoded], Tensor]:
        epoch, at = divmod(step, self.per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, np.random.RandomState([self.spec.seed, epoch]).permutation(len(self.split))
        rows = self._order[1][at * self.spec.batch_size : (at + 1) * self.spec.batch_size]
        gold = self.split.targets[rows].tolist()
        random = Random(f"{self.spec.seed}/{step}")
        inputs = [
            self.prompt.assemble(self.texts[row], self.prompt.draw(target, random, self.texts[row].offered))
            for row, target in zip(rows, gold, strict=True)
        ]
        return inputs, torch.tensor(gold)


class Ready:
    """Inputs that are encoded already, taken once in their order."""

    def __init__(self, inputs: list[Encoded], targets: NDArray[np.integer], size: int) -> None:
        self.inputs, self.targets, self.size = inputs, targets, size
        self.per_epoch = -(-len(inputs) // size)

    def __len__(self) -> int:
        return self.per_epoch

    def __getitem__(self, step: int) -> tuple[list[Encoded], Tensor]:
        rows = slice(step * self.size, (step + 1) * self.size)
        return self.inputs[rows], torch.tensor(self.targets[rows].tolist())


class Fit:
    """Trains `classifier` on `task`, from the start or from a saved state."""

    def __init__(
        self, classifier: Classifier, task: Task, state: State | None = None, batches: Steps | None = None
    ) -> None:
        self.classifier, self.spec = classifier, classifier.spec
        self.batches = batches or Batches(self.spec, classifier.prompt, classifier.vocabulary, task.splits["train"])
        self.validation = task.splits["validation"]
        self.parameters = classifier.parameters()
        matrices = [p for p in self.parameters.values() if p.ndim > 1]
        biases = [p for p in self.parameters.values() if p.ndim == 1]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": biases, "weight_decay": 0.0}]
        fused = has_fused_optimizer(classifier.backbone.device)
        self.optimizer = torch.optim.AdamW(groups, lr=self.spec.lr, weight_decay=self.spec.weight_decay, fused=fused)
        self.state = state or State(Tally(self._first_budget()))
        self._saved_at = monotonic()
        if state:
            self._resume(state)

    def run(
        self,
        on_step: Callable[[int], None] | None = None,
        on_checkpoint: Callable[[State], None] | None = None,
        on_log: Callable[[int, dict[str, float]], None] | None = None,
    ) -> State:
        """Train to the end. `on_step` gets the number of steps done, and may use the classifier freely.

        `on_log` gets that number too, with each step's loss and gradient norm, and each validation's scores.
        """
        with self.training():
            while not self.is_finished:
                self.step()
                self.after_step(on_step, on_checkpoint, on_log)
        return self.snapshot()

    @property
    def is_finished(self) -> bool:
        return self.state.tally.step >= len(self.batches)

    def after_step(
        self,
        on_step: Callable[[int], None] | None = None,
        on_checkpoint: Callable[[State], None] | None = None,
        on_log: Callable[[int, dict[str, float]], None] | None = None,
    ) -> None:
        """Validate in the middle and at the end of an epoch, and tell the callbacks."""
        tally, per_epoch = self.state.tally, self.batches.per_epoch
        logged = {"train/loss": tally.losses[-1], "train/gradient_norm": tally.gradient_norms[-1]}
        if validating := tally.step % per_epoch in (0, per_epoch // 2):
            self._validate()
            logged |= {f"validation/{name}": tally.curve[-1][f"validation_{name}"] for name in ("loss", "macro_f1")}
        if on_log:
            on_log(tally.step, logged)
        cheap = validating and sum(p.nbytes for p in self.parameters.values()) <= CHEAP_BYTES
        if on_checkpoint and (cheap or monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS):
            on_checkpoint(self.snapshot())
            self._saved_at = monotonic()
        if on_step:
            on_step(tally.step)

    def train(self, on_step: Callable[[float], None] | None = None) -> None:
        """Take every step, with no validation and no checkpoint. `on_step` gets the share that is done."""
        with self.training():
            while not self.is_finished:
                self.step()
                if on_step:
                    on_step(self.state.tally.step / len(self.batches))

    @contextmanager
    def training(self) -> Iterator[None]:
        """Dropout on, and the caller's random state set aside."""
        backbone = self.classifier.backbone
        if self.spec.gradient_checkpointing:
            backbone.model.activation_checkpointing_enable()
        reset_peak_bytes(backbone.device)
        try:
            with forked_rng(backbone.device), torch.enable_grad():
                self.classifier.model.train()
                yield
        finally:
            self.classifier.model.eval()
            if self.spec.gradient_checkpointing:
                backbone.model.activation_checkpointing_disable()
                backbone.model.disable_input_require_grads()

    def step(self) -> None:
        started, (inputs, gold) = perf_counter(), self.next_batch()
        self.update(self.within_memory(inputs, partial(self._backward, inputs, gold)), inputs, gold)
        self.state.tally.seconds += perf_counter() - started

    def next_batch(self) -> tuple[list[Encoded], Tensor]:
        """Without the tokens that no loss can see."""
        inputs, gold = self.batches[self.state.tally.step]
        return inputs if self.classifier.prompt.has_reply else list(map(self.classifier.visible, inputs)), gold

    def update(self, loss: float, inputs: list[Encoded], gold: Tensor) -> None:
        """Take the optimizer's step with the gradients that this batch has left."""
        tally, prompt = self.state.tally, self.classifier.prompt
        gradients = [p.grad for p in self.parameters.values() if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if not (isfinite(loss) and norm.isfinite()):
            raise not_finite(f"The {'gradient' if isfinite(loss) else 'loss'} is not finite at step {tally.step + 1}")
        if self.spec.schedule == "linear":
            nn.utils.clip_grads_with_norm_(self.parameters.values(), 1.0, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = self.spec.lr * (1 - tally.step / len(self.batches))
        self.optimizer.step()
        tally.step += 1
        tally.losses.append(loss)
        tally.gradient_norms.append(float(norm))
        forced = 0 if prompt.has_reply else sum(map(prompt.forced, gold[:, 0].tolist()))
        tally.tokens += sum(len(prompt.trained(encoded)) for encoded in inputs) + forced

    def loss(self, inputs: list[Encoded], gold: Tensor) -> Tensor:
        """Summed over part of a batch."""
        return self.classifier.loss(inputs, gold)

    def within_memory(self, inputs: list[Encoded], backward: Callable[[list[list[int]]], Loss]) -> Loss:
        """Call `backward` with the batch in groups, which are made smaller from now on if one does not fit."""
        tally = self.state.tally
        while True:
            groups = self.classifier.batches(inputs, tally.micro_batch_tokens)
            try:
                return backward(groups)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(groups) == len(inputs):
                    raise RunError(
                        f"One example does not fit in memory. Use {option('gradient_checkpointing', True)} or a lower "
                        f"{option('max_length')}."
                    ) from None
            largest = max(sum(len(inputs[at].ids) for at in group) for group in groups)
            tally.micro_batch_tokens = min(tally.micro_batch_tokens, largest) // 2

    def _backward(self, inputs: list[Encoded], gold: Tensor, groups: list[list[int]]) -> float:
        self.optimizer.zero_grad()
        torch.manual_seed(int(digest(self.spec.seed, self.state.tally.step), 16))
        total, units = 0.0, self.classifier.loss_units(gold, inputs)
        with self.classifier.packed():
            for group in groups:
                loss = self.loss([inputs[at] for at in group], gold[group]) / units
                self.note_memory()
                loss.backward()
                total += loss.item()
        return total

    def note_memory(self) -> None:
        """A CPU keeps no peak that can be reset, so it is sampled while all activations are held."""
        tally = self.state.tally
        tally.peak_bytes = max(tally.peak_bytes, peak_bytes(self.classifier.backbone.device))

    def _ranked(self) -> tuple[float, float, int]:
        """The validation's macro-F1, its loss, and the tokens that they took."""
        gold, inputs = self.validation.targets, self.classifier.encode(self.validation.examples)
        scored = score_all(self.classifier, inputs)
        logits, targets = torch.from_numpy(scored.scores).flatten(0, 1), torch.tensor(gold).long().flatten()
        loss = float(nn.functional.cross_entropy(logits, targets, reduction="sum")) / len(gold)
        tokens = sum(len(self.classifier.prompt.visible(encoded)) for encoded in inputs)
        return f1_scores(gold, scored.predicted)["macro_f1"], loss, tokens

    def _generated(self) -> tuple[float, float, int]:
        """The same for a reply. The loss is the gold replies', but a score with those would flatter the model."""
        classifier, prompt = self.classifier, self.classifier.prompt
        count = max(VALIDATION_REPLIES, REPLIES_PER_CLASS * prompt.choices)
        sample = self.validation.take(stratified_rows(self.validation, count))
        questions = [prompt.question(encoded) for encoded in classifier.encode(sample.examples)]
        written = generate(classifier, questions, prompt.max_new_tokens, prompt.ends)
        predicted = np.array(
            [[prompt.parse(classifier.vocabulary, ids, e.offered)] for e, ids in zip(questions, written, strict=True)]
        )
        inputs = classifier.as_trained(sample.examples)
        losses = np.concatenate(token_losses(classifier, inputs, list(map(reply_positions, inputs))))
        tokens = sum(len(encoded.ids) for encoded in (*questions, *inputs)) + sum(map(len, written))
        loss = np.nan if lacks_gold_replies(prompt, self.validation) else float(losses.mean())
        return f1_scores(sample.targets, predicted)["macro_f1"], loss, tokens

    def _validate(self) -> None:
        tally, started = self.state.tally, perf_counter()
        f1, loss, tokens = self._generated() if self.classifier.prompt.has_reply else self._ranked()
        tally.validation_seconds += perf_counter() - started
        tally.validation_tokens += tokens
        tally.curve.append(
            {
                "step": tally.step,
                "epoch": tally.step / self.batches.per_epoch,
                "train_loss": fmean(tally.losses),
                "gradient_norm": fmean(tally.gradient_norms),
                "validation_loss": loss,
                "validation_macro_f1": f1,
            }
        )
        tally.losses, tally.gradient_norms = [], []
        if f1 > tally.best_f1:
            tally.best_f1, tally.best_step, self.state.best = f1, tally.step, self.classifier.copy_weights()

    def snapshot(self) -> State:
        self.state.last = self.classifier.copy_weights()
        self.state.optimizer = {
            f"{index}/{name}": tensor.to("cpu", copy=True)
            for index, moments in self.optimizer.state_dict()["state"].items()
            for name, tensor in moments.items()
        }
        return self.state

    def _first_budget(self) -> int:
        """An accelerator says when a pass is too large, and then gets smaller ones."""
        backbone, budget = self.classifier.backbone, self.spec.micro_batch_tokens
        is_bounded = backbone.device.type == "cpu" and not self.spec.gradient_checkpointing
        return min(budget, backbone.gradient_tokens) if is_bounded else budget

    def _resume(self, state: State) -> None:
        self.classifier.set_weights(state.last)
        saved = self.optimizer.state_dict()
        for key, tensor in state.optimizer.items():
            index, name = key.split("/")
            saved["state"].setdefault(int(index), {})[name] = tensor.clone()
        self.optimizer.load_state_dict(saved)
