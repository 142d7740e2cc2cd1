"""Rehearsal: the rows on which a language model is held to what it gave before a cure.

Training on one task teaches a decoder to answer every request that way, and the task's own rows cannot show that.
"""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np
import torch

from labelprobe.data.task import Example, Split
from labelprobe.encoding.marking import WHOLE
from labelprobe.encoding.prompt import Encoded
from labelprobe.examining.witness import continuations, question
from labelprobe.models.classifier import Classifier
from labelprobe.models.rows import Row
from perturbations import Role
from perturbations.templates import CHOICES

ROWS = 128
REQUEST_LENGTH = 12  # The most tokens or words of a request.
READS = 6  # Of a row. Each costs a vocabulary's worth of logits, twice.


def rehearsal_rows(classifier: Classifier, train: Split) -> list[Row]:
    """A decoder's are other requests with its own replies. A masked model's are the task's, read beside the slot."""
    random = Random(classifier.spec.seed)
    examples = random.choices(train.examples, k=ROWS)
    if not classifier.prompt.architecture.generates:
        return [_beside_the_slot(classifier, encoded, random) for encoded in classifier.encode(examples)]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(classifier.spec.seed)
        requests = _other_requests(classifier, examples, random)
        questions = [question(classifier, encoded) for encoded in classifier.encode(requests)]
        answers = continuations(classifier, questions, READS, samples=True)
    rows = []
    for asked, answer in zip(questions, answers, strict=True):
        ids = (asked + answer)[: classifier.spec.max_length]
        rows.append(Row(((), ids), [random.randrange(len(asked)), *range(len(asked) - 1, len(ids))]))
    return rows


def _beside_the_slot(classifier: Classifier, encoded: Encoded, random: Random) -> Row:
    others = np.setdiff1d(np.arange(len(encoded.ids)), encoded.reads).tolist()
    return classifier.row(encoded, random.sample(others, min(len(others), READS)))


def _other_requests(classifier: Classifier, examples: Sequence[Example], random: Random) -> list[Example]:
    """The rows with another last text. The model makes up half of them, and an instruction-tuned one writes real
    requests. One that was tuned on replies alone writes only labels, so the others are words of the texts in no order.
    """
    inputs, half = classifier.encode(examples), len(examples) // 2
    fields = [_last_field(encoded) for encoded in inputs]
    openings = [
        encoded.ids[: (*encoded.fields, field).index(field)] or (classifier.vocabulary.slot,)
        for encoded, field in zip(inputs[:half], fields, strict=False)
    ]
    made_up = continuations(classifier, openings, REQUEST_LENGTH, samples=True)
    texts = [classifier.vocabulary.decode(ids).strip() for ids in made_up]
    marking = classifier.marking
    words = [word for example in examples for word in (marking.absent(example) if marking else example).text.split()]
    texts += [" ".join(random.choices(words or [""], k=random.randint(1, REQUEST_LENGTH))) for _ in examples[half:]]
    return [
        replace(example, text=text, fields={**example.fields, field: text})
        for example, field, text in zip(examples, fields, texts, strict=True)
    ]


def _last_field(encoded: Encoded) -> str:
    """A chat's closing turn, or the second of a pair."""
    return next((field for role, field in encoded.parts[::-1] if role == Role.TEXT and field != CHOICES), WHOLE)
