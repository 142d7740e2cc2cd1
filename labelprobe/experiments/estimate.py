"""What a study will cost on this machine, from its models' configs, its token counts and one timed matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

import torch

from labelprobe.data.splits import stratified_rows
from labelprobe.encoding.prompt import Shown
from labelprobe.experiments.plan import Planned
from labelprobe.models.devices import QUANTIZED_BYTES, choose_device, supports_bfloat16
from labelprobe.models.heads import HEADS
from labelprobe.models.kernels import MOST_PREPACKED_BYTES
from labelprobe.models.methods import METHODS
from labelprobe.models.training import VALIDATION_REPLIES

TEN_MINUTES = 600
# Pairs of `train_per_class` and `eval_rows` that are offered, the largest first.
SAMPLES = ((2000, 2000), (1000, 1000), (500, 500), (200, 300), (100, 200), (50, 200), (20, 100), (10, 50), (5, 30))
ROWS_MEASURED = 200

# Round figures for a CPU. benchmarks/estimating.py holds what comes of them against timed studies.
MATRIX_SHARE = 0.6  # Of the rate of a bare matrix product, which a pass through a model reaches.
WRITING_SHARE = 0.3  # The same when it writes a token for each of a few rows.
LAYER_SECONDS = 1e-3  # What Python adds to one layer of one pass.
PROBED_PASSES = 2, 6  # Forward passes over a probed row, without and with a label. A gradient counts as two.
START_SECONDS, RUN_SECONDS, FIGURE_SECONDS = 10, 0.5, 2  # Imports and the page; a run's files; a layout's figures.
PROCESS_BYTES = 0.8 * 2**30
LAYER_ACTIVATIONS = 20  # The values that a layer keeps for the backward pass, for each token and unit of width.


@dataclass(frozen=True)
class Estimate:
    """For a study from its start, in one process. `sample` has settings under which a longer one takes ten minutes.

    `peak_bytes` is the process's on a CPU, and otherwise the device's.
    """

    seconds: float
    peak_bytes: int
    device: str
    sample: dict[str, int] | None = None
    sample_seconds: float | None = None


class _Shape(NamedTuple):
    """`active` counts the weights that one token passes in the layers, and `weights` all that the model has."""

    width: int
    layers: int
    vocabulary: int
    active: float
    weights: float

    @classmethod
    def of(cls, item: Planned) -> "_Shape":
        """From the config alone, since building even an empty model takes seconds of imports."""
        config = item.pretrained.config.get_text_config()

        def size(*names: str) -> Any:
            return next((value for name in names if isinstance(value := getattr(config, name, None), int)), None)

        width, layers, heads = size("hidden_size"), size("num_hidden_layers"), size("num_attention_heads") or 1
        inner = size("moe_intermediate_size", "intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim") or 4 * width
        attention = 2 * width * (size("head_dim", "d_kv") or width / heads)
        attention *= heads + (size("num_key_value_heads") or heads)
        is_gated = size("num_key_value_heads") or getattr(config, "is_gated_act", False)  # Newer models have both.
        feed_forward = (3 if is_gated else 2) * width * inner
        active = layers * (attention + feed_forward * (size("num_experts_per_tok") or 1))
        weights = layers * (attention + feed_forward * (size("num_local_experts", "num_experts") or 1))
        if item.pretrained.architecture.has_target:  # A token passes one of two stacks, and cross-attention.
            layers, active, weights = 2 * layers, active + layers * attention / 2, 2 * weights + layers * attention
        vocabulary = item.pretrained.vocabulary.rows
        tables = 1 if getattr(config, "tie_word_embeddings", True) else 2
        return cls(width, layers, vocabulary, active, weights + tables * vocabulary * width)


class _Tokens(NamedTuple):
    """A row's means. A batch computes its `shared` beginning once. `answer` is what follows the question."""

    question: float
    shared: float
    answer: float
    longest: int

    @classmethod
    def of(cls, item: Planned) -> "_Tokens":
        prompt, train = item.plan.prompt, item.task.splits["train"]
        examples = train.take(stratified_rows(train, ROWS_MEASURED)).examples
        inputs = prompt.encode(item.pretrained.vocabulary, examples, [Shown.everywhere(e.target) for e in examples])
        questions = [encoded.reply or len(prompt.visible(encoded)) for encoded in inputs]
        answers = [len(prompt.gold_reply(encoded, e.target[0])) for encoded, e in zip(inputs, examples, strict=True)]
        shared = prompt.architecture.shareable(inputs[0].prefix)
        return cls(fmean(questions), shared, fmean(answers), max(len(encoded.ids) for encoded in inputs))


class _Cost:
    """Of one run, in the number type that it would train in."""

    def __init__(self, item: Planned, tokens: _Tokens, device: torch.device, dtype: torch.dtype) -> None:
        self.item, self.spec, self.tokens, self.shape = item, item.plan.spec, tokens, _Shape.of(item)
        self.device, self.dtype, self.rate = device, dtype, _matrix_rate(device, dtype, self.shape.width)
        self.has_reply, self.is_whole = item.plan.prompt.has_reply, HEADS[self.spec.head].whole_answer
        self.reads = tokens.answer if self.has_reply or self.is_whole else int(self.spec.loss == "full-vocab")

    def rows(self, per_class: int | None, eval_rows: int | None) -> dict[str, int]:
        rows = {name: len(split) for name, split in self.item.task.splits.items()}
        if per_class is None or eval_rows is None:
            return rows
        most = {"train": per_class * len(self.item.task.classes)}
        return {name: min(count, most.get(name, eval_rows)) for name, count in rows.items()}

    def fit_seconds(self, rows: dict[str, int]) -> float:
        """Its training, with two validations an epoch, and the scores that all its runs share."""
        spec, steps = self.spec, self.spec.steps(rows["train"])
        passes = {"full": 3, "head": 1}.get(spec.method, 2) + spec.gradient_checkpointing
        training = passes * self._forward(spec.epochs * rows["train"], steps, self.reads) if steps else 0
        if self.has_reply:
            validation = self._writing(min(rows["validation"], VALIDATION_REPLIES)) * 1.5
        else:
            validation = self._ranking(rows["validation"])
        held_out = sum(count for name, count in rows.items() if name != "train")
        scores = self._ranking(held_out) * (2 if self.item.plan.verdict.verdict != "safe" else 1)
        scores += self._writing(held_out) if spec.generates else 0
        return training + validation * min(steps, 2 * spec.epochs) + scores

    def run_seconds(self, rows: dict[str, int]) -> float:
        """Its three measurements."""
        if self.item.plan.is_trial:
            return RUN_SECONDS
        probed = sum(min(count, self.spec.probe_rows) for name, count in rows.items() if name != "train")
        passes = PROBED_PASSES[self.spec.layout.shows_label or bool(self.item.plan.marking)]
        return RUN_SECONDS + passes * self._forward(probed, probed / self.spec.batch_size, 0)

    @property
    def peak_bytes(self) -> float:
        spec, shape, size = self.spec, self.shape, self.dtype.itemsize
        weights = shape.weights * (QUANTIZED_BYTES if spec.quantize else size)
        if spec.method == "full":  # Gradients, AdamW's two moments, and copies: pretrained, best, last and saved.
            weights *= 10
        elif self.device.type == "cpu" and shape.active * size <= MOST_PREPACKED_BYTES:
            weights += 2 * shape.active * size
        tokens = max(self.tokens.longest, min(spec.micro_batch_tokens, spec.batch_size * self.tokens.longest))
        layers = 2 if spec.gradient_checkpointing or not spec.steps(1) else shape.layers
        logits = 3 * 4 * shape.vocabulary * spec.batch_size * self.reads
        activations = LAYER_ACTIVATIONS * tokens * layers * shape.width * size
        return (PROCESS_BYTES if self.device.type == "cpu" else 0) + weights + activations + logits

    def _forward(self, rows: float, batches: float, reads: float, more_tokens: float = 0) -> float:
        """`reads` counts a row's projections onto the whole vocabulary."""
        tokens, shape = self.tokens, self.shape
        fed = rows * (tokens.question - tokens.shared + tokens.answer - 1 + more_tokens) + batches * tokens.shared
        operations = 2 * (fed * shape.active + rows * reads * shape.vocabulary * shape.width)
        return operations / (MATRIX_SHARE * self.rate) + batches * shape.layers * LAYER_SECONDS

    def _ranking(self, rows: int) -> float:
        prompt = self.item.plan.prompt
        answers = sum(map(len, prompt.targets)) if self.is_whole else 0
        return self._forward(rows, rows / 32, answers or min(self.reads, 1), max(0, answers - prompt.choices))

    def _writing(self, rows: int) -> float:
        """A batch goes on until its longest reply is over."""
        tokens, shape = self.tokens, self.shape
        operations = 2 * rows * tokens.answer * (shape.active + shape.vocabulary * shape.width)
        steps = -(-rows // VALIDATION_REPLIES) * min(2 * tokens.answer, self.item.plan.prompt.max_new_tokens)
        asking = 2 * rows * tokens.question * shape.active / MATRIX_SHARE
        return (operations / WRITING_SHARE + asking) / self.rate + steps * shape.layers * LAYER_SECONDS


def estimate(planned: Sequence[Planned], device_name: str, may_round: bool) -> Estimate:
    """With `may_round`, runs whose number type is still open are taken to get bfloat16 where that is faster."""
    device, tokens, costs = choose_device(device_name), dict[object, _Tokens](), list[_Cost]()
    for item in planned:
        plan, inputs = item.plan, item.plan.condition("seed")
        if inputs not in tokens:
            tokens[inputs] = _Tokens.of(item)
        rounds = may_round and supports_bfloat16(device) and not METHODS[plan.spec.method].needs_float32
        costs.append(_Cost(item, tokens[inputs], device, torch.bfloat16 if rounds else getattr(torch, plan.spec.dtype)))
    fits = {cost.item.plan.fit: cost for cost in costs}.values()
    figures = FIGURE_SECONDS * len({cost.item.plan.condition("seed") for cost in costs if not cost.item.plan.is_trial})

    def seconds(per_class: int | None = None, eval_rows: int | None = None) -> float:
        training = sum(cost.fit_seconds(cost.rows(per_class, eval_rows)) for cost in fits)
        return START_SECONDS + figures + training + sum(c.run_seconds(c.rows(per_class, eval_rows)) for c in costs)

    whole, peak = seconds(), round(max(cost.peak_bytes for cost in costs))
    if whole <= TEN_MINUTES or not (fitting := [sample for sample in SAMPLES if seconds(*sample) <= TEN_MINUTES]):
        return Estimate(whole, peak, device.type)
    # A sample that was asked for is never made larger.
    names, spec = ("train_per_class", "eval_rows"), planned[0].plan.spec
    sample = {name: min(size, getattr(spec, name) or size) for name, size in zip(names, fitting[0], strict=True)}
    return Estimate(whole, peak, device.type, sample, seconds(*fitting[0]))


@cache
def _matrix_rate(device: torch.device, dtype: torch.dtype, width: int) -> float:
    """Operations a second, at best, in a product as large as a batch's. A very wide model is no faster."""
    width = min(width, 1024 if device.type == "cpu" else 8192)
    left, right = (torch.ones(rows, width, device=device, dtype=dtype) for rows in (256, 2 * width))
    times = []
    for _ in range(6):
        started = perf_counter()
        (left @ right.T)[0, 0].item()  # Asking for a value waits for the device.
        times.append(perf_counter() - started)
    return 2 * len(left) * right.numel() / min(times)
