"""Greedy generation in batches, with a cache. A row leaves its batch when it ends."""

from collections.abc import Collection, Iterator, Sequence
from itertools import count
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from labelprobe.encoding.prompt import Encoded, common_stem
from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.backbone import Backbone, not_finite
from labelprobe.models.classifier import TOKENS_PER_PREFIX, Classifier
from labelprobe.models.fastpath import FastPath, line_inputs, stand_ins
from labelprobe.models.rows import Inputs, Row, by_budget, within_memory

Logits = Float[Tensor, "row token"]

# A cached token takes far less memory than one in training, and a step of few rows is spent on reading the weights.
CACHED_PER_TRAINED_TOKEN = 4
MOST_CATCHING_UP = 16  # Steps in which a batch with the model's own cache is still fed its longer prompts.


class Batch(Protocol):
    """Rows whose keys and values are cached. `fed` is how many tokens of each it takes at its start."""

    fed: list[int]

    def start(self) -> Logits: ...

    def step(self, kept: list[int], sequences: Sequence[list[int]]) -> Logits:
        """Go on with the rows at these places, in this order. Each is given the last token of its sequence."""


@torch.no_grad()
def generate(
    classifier: Classifier, inputs: Sequence[Encoded], max_new_tokens: int, ends: Collection[int]
) -> list[Ids]:
    """The tokens that follow each input, through the first of `ends`, and within the model's limit on length."""
    if not inputs:
        return []
    backbone, written = classifier.backbone, dict[int, Ids]()
    rows = [Row((encoded.ids,), (), target=encoded.target) for encoded in inputs]
    classifier.vocabulary.require_rows(max(encoded.ids) for encoded in inputs)
    # The last token is never fed back, and so needs no position.
    positions = (backbone.pretrained.max_length or torch.inf) - backbone.virtual_tokens + 1
    limits = [int(max(1, min(max_new_tokens, positions - len(e.ids) + e.target))) for e in inputs]
    fast = classifier.fast_path_for(max(len(e.ids) + limit - 1 for e, limit in zip(inputs, limits, strict=True)))

    def write(group: list[int]) -> None:
        some, most = [rows[at] for at in group], [limits[at] for at in group]
        batch = PackedBatch(fast, some, max(most), classifier.scoring_tokens) if fast else PlainBatch(backbone, some)
        written.update(zip(group, _greedy(batch, some, most, ends), strict=True))

    if fast:
        shared, budget = len(_common_prefix(rows)), CACHED_PER_TRAINED_TOKEN * classifier.spec.micro_batch_tokens
        groups = by_budget([len(e.ids) - shared + max_new_tokens for e in inputs], budget, padded=True)
    else:
        groups = _of_like_length(inputs, classifier.scoring_tokens, max_new_tokens)
    with classifier.evaluating(), fast.active() if fast else stand_ins(backbone):
        within_memory(groups, write)
    return [written[at] for at in range(len(inputs))]


def _greedy(batch: Batch, rows: Sequence[Row], limits: Sequence[int], ends: Collection[int]) -> list[Ids]:
    prompts = [row.ids for row in rows]
    sequences, live = [list(ids[:fed]) for ids, fed in zip(prompts, batch.fed, strict=True)], list(range(len(rows)))

    def goes_on(at: int) -> bool:
        new = len(sequences[at]) - len(prompts[at])
        return new <= 0 or (new < limits[at] and sequences[at][-1] not in ends)

    logits = batch.start()
    while True:
        best = logits.max(dim=-1)
        if not best.values.isfinite().all():
            raise not_finite("The model's logits are not finite")
        for at, token in zip(live, best.indices.tolist(), strict=True):
            place = len(sequences[at])
            sequences[at].append(prompts[at][place] if place < len(prompts[at]) else token)
        left = [place for place, at in enumerate(live) if goes_on(at)]
        if not left:
            return [tuple(sequence[len(ids) :]) for sequence, ids in zip(sequences, prompts, strict=True)]
        # The last rows move into the places of those that ended, so that the others' cache need not move.
        staying, last = set(left), reversed(left)
        kept = [place if place in staying else next(last) for place in range(len(left))]
        live = [live[place] for place in kept]
        logits = batch.step(kept, [sequences[at] for at in live])


def _common_prefix(rows: Sequence[Row]) -> Ids:
    """Each row keeps a token of its own to be read at."""
    return common_stem([row.ids[:-1] for row in rows])


def _of_like_length(inputs: Sequence[Encoded], budget: int, new_tokens: int) -> Iterator[list[int]]:
    """Groups for a PlainBatch. The longer the replies, the more it gains from having many rows."""
    lengths = [len(encoded.ids) - encoded.target for encoded in inputs]
    budget *= min(new_tokens, CACHED_PER_TRAINED_TOKEN)
    bands = [length // MOST_CATCHING_UP for length in lengths]
    for band in sorted(set(bands)):
        members = [at for at in range(len(inputs)) if bands[at] == band]
        for group in by_budget([len(inputs[at].ids) + new_tokens for at in members], budget, padded=True):
            yield [members[at] for at in group]


class PackedBatch:
    """On the fast path. Prompts are packed without padding, and what they all begin with is cached once.

    A layer's cache has a line for each row, in which the prompts end in one column. A step is a line of one token a
    row, in which this class attends.
    """

    read_places: Tensor | None = None

    def __init__(self, fast: FastPath, rows: Sequence[Row], new_tokens: int, budget: int) -> None:
        self.fast, self.device = fast, fast.backbone.device
        prefix = _common_prefix(rows)
        self.rows = [Row((prefix, row.ids[len(prefix) :]), (len(row.ids) - 1,)) for row in rows]
        self.fed = [len(row.ids) for row in rows]
        self.lengths = [length - len(prefix) for length in self.fed]
        self.budget = max(budget, TOKENS_PER_PREFIX * len(prefix))
        self.shared = len(prefix) + fast.backbone.virtual_tokens
        self.column, self.columns = max(self.lengths), max(self.lengths) + new_tokens - 1
        self.length, self.longest = len(rows), 0  # The fast path was checked for the longest that a row can become.
        starts = self.column - torch.tensor(self.lengths, device=self.device)
        self.unused = torch.arange(self.columns, device=self.device) < starts[:, None]
        self.prefixes: list[Float[Tensor, "2 kv_head token dim"]] = []
        self.caches: list[Float[Tensor, "2 row kv_head column dim"]] = []
        self._layers = count()

    def start(self) -> Logits:
        groups = list(by_budget(self.lengths, self.budget, padded=False))
        logits = torch.cat([self._take_prompts(group) for group in groups])
        return logits[torch.tensor([at for group in groups for at in group], device=self.device).argsort()]

    def _take_prompts(self, group: list[int]) -> Logits:
        inputs, layers = self.fast.pack([self.rows[at] for at in group]), count()
        # The line has the prefix, and then each row's own tokens.
        places = [(at, column) for at in group for column in range(self.column - self.lengths[at], self.column)]
        rows, columns = torch.tensor(places).T

        def keep(query: Tensor, key: Tensor, value: Tensor, scale: float) -> None:
            states, layer = torch.cat([key, value]), next(layers)
            if layer == len(self.caches):
                self.prefixes.append(states[:, :, : self.shared].clone())
                self.caches.append(states.new_zeros(2, len(self.rows), key.shape[1], self.columns, key.shape[3]))
            by_token = states[:, :, self.shared : self.shared + len(places)].movedim(2, 0)
            self.caches[layer][:, rows.to(key.device), :, columns.to(key.device)] = by_token

        with self.fast.watched(keep if self.columns > self.column else lambda *_: None):
            return self.fast.backbone.logits(inputs)

    def step(self, kept: list[int], sequences: Sequence[list[int]]) -> Logits:
        if moved := [(place, source) for place, source in enumerate(kept) if place != source]:
            places, sources = map(list, zip(*moved, strict=True))
            self.unused[places] = self.unused[sources]
            for cache in self.caches:
                cache[:, places] = cache[:, sources]
        before = self.fast.first_position + self.fast.backbone.virtual_tokens - 1
        tokens = [[sequence[-1] for sequence in sequences], [before + len(sequence) for sequence in sequences]]
        self.length, self.column, self._layers, self.fast.attending = len(kept), self.column + 1, count(), self
        reads = torch.arange(self.length, device=self.device)
        return self.fast.backbone.logits(line_inputs(torch.tensor(tokens, device=self.device), reads))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, drop: float) -> Tensor:
        layer = next(self._layers)
        cache = self.caches[layer][:, : self.length, :, : self.column]
        cache[:, :, :, -1] = torch.cat([key, value]).transpose(1, 2)
        (keys, values), (shared_keys, shared_values) = cache, self.prefixes[layer]
        # The query heads that share a key head are multiplied with it together: [row, kv_head, head, dim].
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        unused = self.unused[: self.length, None, None, : self.column].to(query.device)
        scores = (queries @ keys.mT).masked_fill(unused, -torch.inf)
        scores = torch.cat([torch.einsum("rkhd,ktd->rkht", queries, shared_keys), scores], dim=-1)
        weights = (scores.float() * scale).softmax(dim=-1).to(query.dtype)
        on_shared, on_rest = weights.split([self.shared, self.column], dim=-1)
        return (torch.einsum("rkht,ktd->rkhd", on_shared, shared_values) + on_rest @ values).flatten(1, 2)[None]


class PlainBatch:
    """With the model's own cache. All rows start at the length of the shortest prompt, so that none is padded."""

    def __init__(self, backbone: Backbone, rows: Sequence[Row]) -> None:
        self.backbone, self.targets = backbone, [row.target for row in rows]
        self.length = min(len(row.ids) - row.target for row in rows)
        self.fed = [row.target + self.length for row in rows]
        self.cache = backbone.new_cache()
        self.inputs = backbone.encoding_sources(self._whole([row.ids for row in rows]))

    def start(self) -> Logits:
        return self._cached_logits(self.inputs)

    def step(self, kept: list[int], sequences: Sequence[list[int]]) -> Logits:
        backbone, arguments = self.backbone, self.inputs.arguments
        cached = self.inputs.masks[-1].shape[1]  # The mask of the last pass, which counts any virtual tokens.
        self.length, self.targets = self.length + 1, [self.targets[place] for place in kept]
        if self.cache.get_seq_length() != cached:  # The model keeps no cache of this kind.
            return backbone.logits(self._whole(sequences))
        if len(kept) < len(arguments["attention_mask"]):
            self.cache.reorder_cache(torch.tensor(kept, device=backbone.device))
            arguments["attention_mask"] = arguments["attention_mask"][kept]
            if encoded := arguments.get("encoder_outputs"):
                encoded.last_hidden_state = encoded.last_hidden_state[kept]
        tokens = torch.tensor([sequence[-1:] for sequence in sequences], device=backbone.device)
        stack, rows = "decoder_" if backbone.architecture.has_target else "", torch.arange(len(kept)).to(tokens)
        arguments |= {f"{stack}input_ids": tokens, f"{stack}attention_mask": tokens.new_ones(len(kept), cached + 1)}
        return self._cached_logits(Inputs(arguments, (rows, torch.zeros_like(rows))))

    def _whole(self, sequences: Sequence[Sequence[int]]) -> Inputs:
        rows = [
            Row((tuple(ids[: target + self.length]),), (target + self.length - 1,), target=target)
            for ids, target in zip(sequences, self.targets, strict=True)
        ]
        return self.backbone.pad(rows)._replace(skips_padding=True)

    def _cached_logits(self, inputs: Inputs) -> Logits:
        arguments = inputs.arguments | {"past_key_values": self.cache, "use_cache": True}
        return self.backbone.logits(inputs._replace(arguments=arguments))
