"""Classifier: a backbone, a head and a method that give scores `[example, slot, choice]`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from random import Random
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from labelprobe.data.task import Example, Task
from labelprobe.encoding.content import as_example
from labelprobe.encoding.marking import Marking
from labelprobe.encoding.pretrained import Pretrained, open_pretrained
from labelprobe.encoding.prompt import Encoded, Prompt, Shown
from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.attention import read_attention
from labelprobe.models.backbone import Backbone, make_room, not_finite, shared_backbone
from labelprobe.models.devices import choose_device, choose_dtype
from labelprobe.models.fastpath import FastPath, stand_ins, verified_fast_path
from labelprobe.models.foreign import sharing_weights
from labelprobe.models.heads import HEADS
from labelprobe.models.heads.head import Encodings, Gold, Head, Scores, without_tiny_gradients
from labelprobe.models.methods import METHODS
from labelprobe.models.methods.method import Method, Weights
from labelprobe.models.rows import Inputs, Row, by_budget, within_memory
from labelprobe.spec import RunSpec
from labelprobe.store.run import Run
from perturbations import InputError

HEAD = "head.safetensors"
ABSENT = -1e9  # Finite, so that any score that is not remains a fault.
CPU_TOKENS = 1024  # Larger batches fall out of the processor's cache and run slower.
TOKENS_PER_PREFIX = 4  # A line computes its shared prefix anew, so it should hold this many times as much besides.


class Classifier:
    """Puts the spec's method and head on a backbone, unless others are given; `close` takes them off again.

    `longest` is the longest input that the fast path must be right for. With 0 the plain path is used.
    `readout` is the Head, and `head` the layer that it adds, if any. With a `marking`, the marker is the label that
    is shown.
    """

    marking: Marking | None = None

    def __init__(
        self,
        backbone: Backbone,
        spec: RunSpec,
        prompt: Prompt,
        longest: int = 0,
        readout: Head | None = None,
        method: Method | None = None,
    ) -> None:
        self.backbone, self.spec, self.prompt, self.readout = backbone, spec, prompt, readout or HEADS[spec.head]
        self.vocabulary = backbone.pretrained.vocabulary
        self.tokenizer = self.vocabulary.tokenizer
        # For whole answers, each class's first token after the stem that they all share.
        self.label_tokens = torch.tensor([ids[len(prompt.stem)] for ids in prompt.targets], device=backbone.device)
        self.fast: FastPath | None = None
        self.plain_reason = ""
        self._longer: tuple[int, FastPath | None] = (0, None)
        if longest:
            self.try_fast_path(longest if method else longest + METHODS[spec.method].added_tokens(spec))
        self.packing = self._sparing = False
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(spec.seed)
            self.method = method or METHODS[spec.method](backbone, spec, prompt)
            self.head = self.readout.layer(backbone, prompt)
        self.model: Any = self.method.model

    def try_fast_path(self, longest: int) -> None:
        """Take it from now on, if it gives the model's own outputs for inputs of up to `longest` tokens."""
        if self.readout.packs(self.backbone):
            self.fast, self.plain_reason = self._verified(longest)

    def fast_path_for(self, longest: int) -> FastPath | None:
        """One that is right for inputs of this length, which may exceed what `fast` was checked for."""
        if self.plain_reason or (self.fast and self.fast.covers(longest)):
            return self.fast
        if self._longer[0] < longest:
            with self.evaluating():
                self._longer = longest, self._verified(longest)[0]
        return self._longer[1]

    def _verified(self, longest: int) -> tuple[FastPath | None, str]:
        backbone = self.backbone
        if limit := backbone.pretrained.max_length:
            longest = min(longest, limit - backbone.virtual_tokens)
        return verified_fast_path(backbone, backbone.logits if self.readout.fills_slot else backbone.hidden, longest)

    def close(self) -> None:
        self.method.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def parameters(self) -> dict[str, nn.Parameter]:
        """What training changes."""
        return self.method.parameters() | dict(self.head.named_parameters("head") if self.head else {})

    def copy_weights(self) -> Weights:
        return {name: parameter.detach().to("cpu", copy=True) for name, parameter in self.parameters().items()}

    @torch.no_grad()
    def set_weights(self, weights: Weights) -> None:
        parameters = self.parameters()
        # PEFT only warns when names do not match, and the adapter then does nothing.
        if parameters.keys() != weights.keys():
            raise InputError(f"The stored weights do not fit the modules of {self.backbone.pretrained.location}.")
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])

    def to_files(self, weights: Weights) -> dict[str, bytes]:
        files = self.method.to_files({name: weights[name] for name in self.method.parameters()})
        head = {name: weights[f"head.{name}"] for name in ("weight", "bias")} if self.head else {}
        return files | {HEAD: save(head)} if head else files

    def load_files(self, files: Mapping[str, bytes]) -> None:
        try:
            head = {f"head.{name}": tensor for name, tensor in load(files[HEAD]).items()} if self.head else {}
            self.set_weights(self.method.from_files(files) | head)
        except (KeyError, SafetensorError) as error:
            raise InputError(
                f"The run's adapter or weights are missing or damaged ({error}). Delete the run and train it again."
            ) from error

    def encode(
        self, texts: Sequence[Example | str], shown: Sequence[int | Sequence[int]] | None = None
    ) -> list[Encoded]:
        """Evaluation inputs, or training inputs that show a class index (a row of values if multi-label) each.

        `texts` are bare texts, or a split's `examples`. A `{random}` field gets a draw that depends on the text alone.
        """
        examples = list(map(as_example, texts))
        if shown is None:
            return self.prompt.encode(
                self.vocabulary, list(map(self.marking.absent, examples)) if self.marking else examples
            )
        rows = []
        for example, values in zip(examples, shown, strict=True):
            label, random = torch.as_tensor(values).reshape(-1).tolist(), Random(f"{self.spec.seed}/{example.text}")
            rows.append(Shown(label, self.prompt.draw(label, random, len(example.choices)).random))
        if self.marking:
            examples = [self.marking.showing(example, row.label) for example, row in zip(examples, rows, strict=True)]
        return self.prompt.encode(self.vocabulary, examples, rows)

    def as_trained(self, examples: Sequence[Example]) -> list[Encoded]:
        """Inputs as training makes them: a marker as it is, and a label as often right as the layout says."""
        random = Random(f"{self.spec.seed}/held-out")
        shown = [self.prompt.draw(example.target, random, len(example.choices)) for example in examples]
        return self.prompt.encode(
            self.vocabulary, list(map(self.marking.present, examples)) if self.marking else examples, shown
        )

    @contextmanager
    def packed(self) -> Iterator[None]:
        """Take the fast path inside this block, or what speeds up the plain one. A backward pass belongs inside too."""
        with self.fast.active() if self.fast else stand_ins(self.backbone):
            self.packing, self._sparing = self.fast is not None, True
            try:
                yield
            finally:
                self.packing = self._sparing = False

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch dropout off inside this block."""
        training = self.model.training
        self.model.eval()
        try:
            yield
        finally:
            self.model.train(training)

    def scores(self, batch: Encodings) -> Scores:
        """Logits, or for the answer head each whole answer's log-probability."""
        return self.offered(self.readout.scores(self, batch), batch)

    def logits(self, batch: Encodings, full_vocab: bool = False) -> Scores:
        """The head's output at the read positions; with `full_vocab`, for every token instead of the labels."""
        logits = self.readout.logits(self, batch, full_vocab)
        return logits if full_vocab else self.offered(logits, batch)

    def attention(self, batch: Encodings) -> Float[Tensor, "example layer head key"]:
        """How much each head attends to each token from the read position. Any virtual tokens are the last keys."""
        return read_attention(self, batch)

    def offered(self, scores: Scores, batch: Encodings) -> Scores:
        """Scores in which an option that a row lacks can never win."""
        if not any(encoded.offered for encoded in batch):
            return scores
        counts = torch.tensor([encoded.offered or scores.shape[-1] for encoded in batch], device=scores.device)
        return scores.masked_fill(torch.arange(scores.shape[-1], device=scores.device) >= counts[:, None, None], ABSENT)

    def loss(self, batch: Encodings, gold: Gold) -> Float[Tensor, ""]:
        return self.losses(batch, gold).sum()

    def losses(self, batch: Encodings, gold: Gold) -> Float[Tensor, " example"]:
        """A reply's is the sum over all its tokens."""
        if not self.prompt.has_reply:
            return self.readout.loss(self, batch, gold.to(self.backbone.device))
        positions = list(map(reply_positions, batch))
        parts = self.token_losses(batch, positions).split(list(map(len, positions)))
        return torch.stack([part.sum() for part in parts])

    def loss_units(self, gold: Gold, batch: Encodings = ()) -> int:
        """What the loss is divided by. Only a reply's depends on the inputs."""
        if self.prompt.has_reply:
            assert len(batch) == len(gold)
            return sum(len(reply_positions(encoded)) for encoded in batch)
        return self.readout.loss_units(self.prompt, gold)

    def token_losses(self, batch: Encodings, positions: Sequence[Sequence[int]]) -> Float[Tensor, " token"]:
        """The cross-entropy of the tokens at each input's `positions`, given those before them."""
        rows, tokens = [], []
        for encoded, places in zip(batch, positions, strict=True):
            rows.append(self.row(_cut(encoded, max(places)), [place - 1 for place in places]))
            tokens += [encoded.ids[place] for place in places]
        return self.read_losses(self.inputs(rows), tokens)

    def read_losses(self, inputs: Inputs, tokens: Sequence[int]) -> Float[Tensor, " read"]:
        """The cross-entropy of one token at each read position, over the whole vocabulary."""
        logits = without_tiny_gradients(self.backbone.logits(inputs))
        return nn.functional.cross_entropy(logits, torch.tensor(tokens, device=logits.device), reduction="none")

    def visible(self, encoded: Encoded) -> Encoded:
        """The input without the tokens that no read position can see."""
        return _cut(encoded, len(self.prompt.visible(encoded)))

    @property
    def scoring_tokens(self) -> int:
        """The most tokens in a pass that measures."""
        budget = self.spec.micro_batch_tokens
        if self.backbone.device.type != "cpu":
            return budget
        return min(budget, CPU_TOKENS, self.backbone.gradient_tokens if torch.is_grad_enabled() else budget)

    def batches(self, inputs: Encodings, budget: int, padded: bool = False) -> list[list[int]]:
        """Indices of `inputs` in groups of at most `budget` tokens. A line's usual prefix counts once."""
        if padded or self.fast is None:
            return list(by_budget([len(encoded.ids) for encoded in inputs], budget, padded=True))
        usual = self.usual_prefix(inputs)
        lengths = [len(e.ids) - (len(usual) if self.row(e, ()).chunks[0] == usual else 0) for e in inputs]
        return list(by_budget(lengths, budget - len(usual), padded=False))

    def usual_prefix(self, inputs: Encodings) -> Ids:
        counts = Counter(self.row(encoded, ()).chunks[0] for encoded in inputs)
        return max(counts, key=counts.__getitem__, default=())

    def inputs(self, rows: list[Row]) -> Inputs:
        self.vocabulary.require_rows(max(chunk) for row in rows for chunk in row.chunks if chunk)
        if self.fast and self.packing:
            return self.fast.pack(rows)
        return self.backbone.pad(rows)._replace(skips_padding=self._sparing)

    def row(self, encoded: Encoded, reads: Sequence[int]) -> Row:
        shared = self.prompt.architecture.shareable(encoded.prefix)
        return Row((encoded.ids[:shared], encoded.ids[shared:]), reads, encoded.types, encoded.target)


def reply_positions(encoded: Encoded) -> range:
    return range(encoded.reply, len(encoded.ids))


def _cut(encoded: Encoded, length: int) -> Encoded:
    return encoded._replace(**{name: getattr(encoded, name)[:length] for name in ("ids", "roles", "fields", "types")})


class Scored(NamedTuple):
    """`outside` marks the slots where the whole vocabulary's best token is no label; only under a full-vocab loss."""

    scores: NDArray[np.float32]
    outside: NDArray[np.bool_] | None

    @property
    def predicted(self) -> NDArray[np.integer]:
        return self.scores.argmax(axis=-1)


def score_all(classifier: Classifier, inputs: Sequence[Encoded], plain: bool = False) -> Scored:
    """`plain` runs the padded pass on whole inputs, as probes do."""
    full_vocab = classifier.spec.loss == "full-vocab"
    scores = np.empty((len(inputs), classifier.prompt.slots, classifier.prompt.choices), dtype=np.float32)
    outside = np.zeros(scores.shape[:2], dtype=bool)
    if not plain:
        inputs = [classifier.visible(encoded) for encoded in inputs]

    def score(group: list[int]) -> None:
        batch = [inputs[at] for at in group]
        if full_vocab:
            logits = classifier.logits(batch, full_vocab=True)
            outside[group] = ~torch.isin(logits.argmax(dim=-1), classifier.label_tokens).cpu().numpy()
            scores[group] = classifier.offered(logits[..., classifier.label_tokens], batch).cpu().numpy()
        else:
            scores[group] = classifier.scores(batch).cpu().numpy()

    with torch.no_grad(), classifier.evaluating(), nullcontext() if plain else classifier.packed():
        in_batches(classifier, inputs, score, padded=plain)
    if not np.isfinite(scores).all():
        raise not_finite("The model's scores are not finite")
    return Scored(scores, outside if full_vocab else None)


@torch.no_grad()
def token_losses(
    classifier: Classifier, inputs: Sequence[Encoded], positions: Sequence[Sequence[int]]
) -> list[NDArray[np.float32]]:
    """For each input, the cross-entropy of the tokens at its `positions`, given those before them."""
    losses = dict[int, NDArray[np.float32]]()

    def measure(group: list[int]) -> None:
        found = classifier.token_losses([inputs[at] for at in group], [positions[at] for at in group]).cpu()
        if not found.isfinite().all():
            raise not_finite("The model's losses are not finite")
        losses.update(zip(group, map(Tensor.numpy, found.split([len(positions[at]) for at in group])), strict=True))

    with classifier.evaluating(), classifier.packed():
        in_batches(classifier, inputs, measure, padded=False)
    return [losses[at] for at in range(len(inputs))]


def in_batches(
    classifier: Classifier, inputs: Sequence[Encoded], work: Callable[[list[int]], None], padded: bool
) -> None:
    """Call `work` on groups of indices, halving a group that does not fit in memory."""
    budget = classifier.scoring_tokens
    if classifier.fast and not padded and not torch.is_grad_enabled():
        around_prefix = (1 + TOKENS_PER_PREFIX) * len(classifier.usual_prefix(inputs))
        budget = max(budget, min(around_prefix, classifier.spec.micro_batch_tokens))
    within_memory(classifier.batches(inputs, budget, padded), work)


def longest_input(prompt: Prompt, text_lengths: Sequence[int]) -> int:
    """The most tokens that the fast path will be given for texts of these lengths."""
    frame = max(len(prompt.visible(encoded)) for encoded in prompt.every_form(()))
    written = max(prompt.longest_reply, prompt.max_new_tokens) if prompt.has_reply else 0
    return frame + min(max(text_lengths), prompt.room) + max(written, *map(prompt.forced, range(prompt.choices)))


def longest_in(task: Task, prompt: Prompt, pretrained: Pretrained) -> int:
    """The longest input of a task, in either layout."""
    examples = [example for split in task.splits.values() for example in split.examples]
    tokenized = (prompt.tokenize(pretrained.vocabulary, examples, training) for training in (True, False))
    return longest_input(prompt, [len(ids) for layout in tokenized for ids in layout])


def open_model(run: Run, model: str | None, trust_remote_code: bool) -> Pretrained:
    """A stored run is data, so it cannot itself allow a model's code to run."""
    return open_pretrained(model or run.record.model.location, trust_remote_code, run.record.model.revision)


def backbone_for(run: Run, pretrained: Pretrained, device_name: str, dtype_name: str, borrows: bool) -> Backbone:
    """One with modules of its own. If it `borrows`, its weights are those of the process's one backbone."""
    device, dtype, spec = choose_device(device_name), choose_dtype(dtype_name), run.spec
    if borrows and not METHODS[spec.method].changes_backbone:
        shared = shared_backbone(pretrained, device_name, dtype_name, spec.quantize)
        return Backbone(pretrained, device, dtype, sharing_weights(shared.model))
    make_room()
    return Backbone(pretrained, device, dtype, quantize=spec.quantize)


def restore(
    run: Run,
    model: str | None,
    device_name: str,
    trust_remote_code: bool,
    texts: Sequence[Example] = (),
    dtype: str = "",
    borrows: bool = False,
) -> Classifier:
    """The run's scored checkpoint, with the fast path checked for `texts`. One that users get never `borrows`."""
    record = run.record
    if record.fitting is None:
        raise InputError(f"Run {run.key} was trained elsewhere, and its weights are not stored. Use examine again.")
    pretrained = open_model(run, model, trust_remote_code)
    backbone = backbone_for(run, pretrained, device_name, dtype or record.fitting.dtype, borrows)
    lengths = [len(ids) for ids in record.prompt.tokenize(pretrained.vocabulary, texts, training=False)]
    longest = longest_input(record.prompt, lengths) if lengths else 0
    classifier = Classifier(backbone, record.spec, record.prompt, longest)
    classifier.load_files(run.checkpoint_files(record.spec.checkpoint))
    return classifier
