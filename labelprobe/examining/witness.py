"""A model called as Transformers' docs call it, with none of our batching or reading.

Our own logits must equal these before a number is given, and a repair's outcome is measured this way.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import takewhile, zip_longest
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from labelprobe.data.metrics import NO_LABEL
from labelprobe.encoding.prompt import Encoded
from labelprobe.encoding.served import Source
from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.classifier import Classifier
from labelprobe.models.generation import generate
from labelprobe.models.heads.lab import OwnClassifier
from labelprobe.models.rounding import rounding_step
from labelprobe.models.rows import by_budget
from perturbations import InputError
from perturbations.errors import listing

TOLERANCE = 1e-3  # Of the largest logit. Padding and the order of sums move a float32 one by far less.
STEPS = 2  # In 16 bits the limit is so many of the dtype's steps, which is how a last product may be rounded.
REPLIES_CHECKED, TOKENS_CHECKED = 2, 16


@torch.no_grad()
def check_against_transformers(classifier: Classifier, inputs: Sequence[Encoded]) -> None:
    """Refuse the model unless our logits for a batch equal its own for each row alone, as do the replies written.

    A fast path that fails this is given up, and the plain one is held to the same test.
    """
    # Transformers has no way of its own to cut a language model's text and keep its cue.
    inputs = [encoded for encoded in inputs if classifier.prompt.pools or not _source(encoded).is_cut]
    if not inputs:
        return
    tolerance = max(TOLERANCE, STEPS * rounding_step(classifier.backbone.model))
    checks = [_other_logits, _other_reply] if classifier.spec.generates else [_other_logits]
    for check in checks:
        differs = partial(classifier.backbone.beyond_rounding, partial(check, classifier, inputs, tolerance))
        if (refusal := differs()) and classifier.fast:
            classifier.fast, classifier.plain_reason = None, "its outputs change when input is packed"
            refusal = differs()
        if refusal:
            raise refusal


def _other_logits(classifier: Classifier, inputs: Sequence[Encoded], tolerance: float) -> InputError | None:
    with classifier.packed():
        batch = classifier.readout.logits(classifier, list(map(classifier.visible, inputs)), False)
    for encoded, ours in zip(inputs, batch, strict=True):
        source, arguments = _source(encoded), _tokenized(classifier, [_source(encoded)])
        if not source.length:
            continue
        ids = arguments["input_ids"][0].tolist()
        if tuple(ids[: source.length]) != encoded.ids[: source.length]:
            at = next(at for at, (one, other) in enumerate(zip_longest(ids, encoded.ids)) if one != other)
            tokens = [listing(classifier.vocabulary.tokens(each[at : at + 1])) or "none" for each in (ids, encoded.ids)]
            raise _refusal(classifier, source, f"token {at + 1} is {tokens[0]} in Transformers, and {tokens[1]} here")
        theirs = _plain_logits(classifier, encoded, arguments)
        if _are_close(ours, theirs, tolerance):
            continue
        alone = classifier.readout.logits(classifier, [classifier.visible(encoded)], False)[0]
        if _are_close(alone, theirs, tolerance):
            cause = "They agree for the row alone, so the model's output changes with padding"
        elif unused := arguments.keys() - classifier.backbone.pad([classifier.row(encoded, (0,))]).arguments.keys():
            cause = f"Its tokenizer also gives it {listing(sorted(unused))}"
        else:
            cause = "Its forward pass, or its adapter, does more than its layers and its head"
        gap = float((ours - theirs).abs().max())
        return _refusal(classifier, source, f"the tokens agree, and the logits differ by {gap:.2g}. {cause}")
    return None


def _other_reply(classifier: Classifier, inputs: Sequence[Encoded], tolerance: float) -> InputError | None:
    """Each token that we generate must be the model's likeliest, to rounding, in a pass with no cache."""
    questions = list(map(classifier.prompt.question, inputs[:REPLIES_CHECKED]))
    replies = generate(classifier, questions, TOKENS_CHECKED, classifier.prompt.ends)
    for asked, reply in zip(questions, replies, strict=True):
        arguments = _continued(asked, _tokenized(classifier, [_source(asked)]), asked.ids + reply[:-1])
        logits = classifier.model(**arguments).logits[0, -len(reply) :].float().cpu()
        if not _are_close(logits[range(len(reply)), list(reply)], logits.max(dim=-1).values, tolerance):
            words = listing([classifier.vocabulary.decode(reply)])
            return _refusal(classifier, _source(asked), f"it writes {words} here, and something else in Transformers")
    return None


@torch.no_grad()
def classified(classifier: Classifier, inputs: Sequence[Encoded]) -> NDArray[np.integer]:
    """A sequence classifier's classes `[text, slot]`, in batches if it and its tokenizer can pad."""
    head, model = classifier.readout, classifier.model
    assert isinstance(head, OwnClassifier) and classifier.prompt.serving is not None
    padding, finds_end = classifier.tokenizer.pad_token_id, classifier.prompt.architecture.pooling == "last"
    pads = padding is not None and not (finds_end and classifier.prompt.serving.skipped != padding)
    classes = np.empty((len(inputs), classifier.prompt.slots), dtype=int)
    for group in by_budget(
        [len(encoded.ids) for encoded in inputs], classifier.scoring_tokens if pads else 0, padded=True
    ):
        arguments = _tokenized(classifier, [_source(inputs[at]) for at in group])
        if not arguments["input_ids"].numel():
            arguments = {"input_ids": torch.tensor([inputs[at].ids for at in group], device=model.device)}
        classes[group] = head.by_class(model(**arguments).logits, classifier.prompt.slots).argmax(dim=-1).cpu()
    return classes


def question(classifier: Classifier, encoded: Encoded) -> Ids:
    """An input without any part of its answer."""
    length = encoded.source.length if encoded.source else encoded.last_read + 1 - len(classifier.prompt.stem)
    return encoded.ids[: max(1, length)]


@torch.no_grad()
def continuations(classifier: Classifier, prompts: Sequence[Ids], most_tokens: int, samples: bool = False) -> list[Ids]:
    """The tokens that `generate` adds to each prompt before an end token, in batches."""
    model, filler = classifier.model, classifier.vocabulary.slot
    ends = {*np.ravel(model.generation_config.eos_token_id or []).tolist(), filler}
    ends |= {ids[-1] for ids in classifier.prompt.targets if classifier.readout.whole_answer}
    choosing = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0} if samples else {"do_sample": False}
    written: list[Ids] = [()] * len(prompts)
    for group in by_budget([len(ids) + most_tokens for ids in prompts], 2 * classifier.scoring_tokens, padded=True):
        width = max(len(prompts[at]) for at in group)
        ids = [[filler] * (width - len(prompts[at])) + list(prompts[at]) for at in group]
        mask = [[0] * (width - len(prompts[at])) + [1] * len(prompts[at]) for at in group]
        found = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=max(1, min(most_tokens, (classifier.backbone.pretrained.max_length or np.inf) - width)),
            num_beams=1,
            use_cache=True,
            eos_token_id=sorted(ends),
            pad_token_id=filler,
            **choosing,
        )
        for at, tokens in zip(group, found[:, width:].tolist(), strict=True):
            written[at] = tuple(takewhile(lambda token: token not in ends, tokens))
    return written


def generated(classifier: Classifier, inputs: Sequence[Encoded]) -> NDArray[np.integer]:
    """The class `[text, 1]` whose answer each reply begins with, or NO_LABEL."""
    whole = classifier.readout.whole_answer
    answers = [classifier.vocabulary.decode(ids[:-1] if whole else ids).strip() for ids in classifier.prompt.targets]
    longest_first = sorted(range(len(answers)), key=lambda choice: -len(answers[choice]))
    patterns = {choice: re.compile(rf"\s*{re.escape(answers[choice])}(?![A-Za-z0-9_])") for choice in longest_first}
    # One more token is for a space before the answer, and one shows that a word ends there.
    most = max(map(len, classifier.prompt.targets)) + 2 - whole
    prompts = [question(classifier, encoded) for encoded in inputs]
    written = map(classifier.vocabulary.decode, continuations(classifier, prompts, most))
    return np.array(
        [[next((k for k, pattern in patterns.items() if pattern.match(reply)), NO_LABEL)] for reply in written]
    )


def _source(encoded: Encoded) -> Source:
    assert encoded.source is not None
    return encoded.source


def _tokenized(classifier: Classifier, sources: Sequence[Source]) -> dict[str, Tensor]:
    tokenizer, serving = classifier.tokenizer, classifier.prompt.serving
    assert serving is not None
    options: dict[str, Any] = {"padding": len(sources) > 1, "return_tensors": "pt"}
    options |= {"truncation": True, "max_length": serving.limit} if classifier.prompt.pools else {}
    if sources[0].speakers:
        found = serving.chat(tokenizer, sources, **options)
    else:
        found = tokenizer(*map(list, zip(*(source.texts for source in sources), strict=True)), **options)
    return dict(found.to(classifier.backbone.device))


def _plain_logits(
    classifier: Classifier, encoded: Encoded, arguments: dict[str, Tensor]
) -> Float[Tensor, "slot choice"]:
    head, reads = classifier.readout, [group[0] for group in encoded.reads]
    if isinstance(head, OwnClassifier):
        return head.by_class(classifier.model(**arguments).logits, classifier.prompt.slots)[0]
    if classifier.prompt.architecture.generates:  # It gets the prompt, then the part of the answer that is no choice.
        arguments = _continued(encoded, arguments, encoded.ids[: encoded.last_read + 1])
    # Virtual tokens may come first, so places count from the end.
    end = encoded.last_read + 1 if classifier.prompt.architecture.generates else arguments["input_ids"].shape[1]
    logits = classifier.model(**arguments).logits[0, [read - end for read in reads]]
    return logits.to(classifier.backbone.device)[:, classifier.label_tokens].float()


def _continued(encoded: Encoded, arguments: dict[str, Tensor], ids: Ids) -> dict[str, Tensor]:
    """The tokenizer's arguments for an input's words, and after them the rest of `ids`."""
    length = _source(encoded).length
    if encoded.target:
        return arguments | {"decoder_input_ids": arguments["input_ids"].new_tensor([ids[length:]])}
    rests = {"input_ids": ids[length:], "attention_mask": [1] * (len(ids) - length)}
    return {
        name: torch.cat([values[:, :length], values.new_tensor([rests.get(name, [0] * (len(ids) - length))])], dim=1)
        for name, values in arguments.items()
    }


def _are_close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    return bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max().clamp(min=1))


def _refusal(classifier: Classifier, source: Source, where: str) -> InputError:
    return InputError(
        f"{classifier.spec.model} is not measured, since labelprobe cannot run it as Transformers does. "
        f"For {listing(source.texts)}, {where}."
    )
