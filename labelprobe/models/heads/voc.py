"""The heads that read the language model's own logits: `voc` for one token a class, and `answer` for several."""

from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor

from labelprobe.data.task import Task
from labelprobe.encoding.architectures import Architecture, ReadRule
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.encoding.vocabulary import IGNORED
from labelprobe.models.heads.head import Encodings, Gold, Head, Scores
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import option

if TYPE_CHECKING:
    from labelprobe.models.classifier import Classifier


MOST_READS = 1024  # Each costs a vocabulary's worth of logits.


class Voc(Head):
    name = "voc"

    def settings(self, spec: RunSpec, task: Task, architecture: Architecture) -> dict[str, Any]:
        read_at = spec.read_at or spec.usual_read_at
        return {"loss": spec.loss, "read_at": read_at if architecture.shift and not spec.is_baseline else None}

    def read_rule(self, spec: RunSpec, architecture: Architecture) -> ReadRule:
        return architecture.read_rule(spec.read_at)

    def logits(self, classifier: "Classifier", batch: Encodings, full_vocab: bool) -> Scores:
        inputs = classifier.inputs([classifier.row(e, [group[0] for group in e.reads]) for e in batch])
        logits = classifier.backbone.logits(inputs, None if full_vocab else classifier.label_tokens)
        return logits.unflatten(0, (len(batch), -1))

    def supervised(self, prompt: Prompt, encoded: Encoded, gold: list[int]) -> dict[str, Any]:
        labels = [IGNORED] * len(encoded.ids)
        for (read,), value in zip(encoded.reads, gold, strict=True):
            labels[read + prompt.architecture.shift] = prompt.targets[value][0]
        return {"input_ids": encoded.ids, "labels": labels}


class Answer(Voc):
    """A decoder's log-probability of each whole answer and its end token. Its loss is a mean over tokens.

    Its `logits` are those of the first token that tells the classes apart.
    """

    name, whole_answer = "answer", True

    def settings(self, spec: RunSpec, task: Task, architecture: Architecture) -> dict[str, Any]:
        head, voc = option("head", "answer"), option("head", "voc")
        if not architecture.generates:
            raise InputError(f"{head} needs a decoder, and {spec.model} is an {architecture.name}. Use {voc}.")
        if task.multi_label:
            raise InputError(f"{head} names one class, and this task is multi-label. Use {voc} or lab.")
        if spec.read_at == "last":
            raise InputError(f"{head} reads before each token of the answer. Leave out {option('read_at', 'last')}.")
        return {}

    def scores(self, classifier: "Classifier", batch: Encodings) -> Scores:
        prompt = classifier.prompt
        pairs = [(encoded, choice) for encoded in batch for choice in range(prompt.choices)]
        longest = max(map(len, prompt.targets))
        step = max(1, MOST_READS // longest)
        if not classifier.packing:  # Padded rows repeat the prompt.
            step = max(1, min(step, classifier.spec.micro_batch_tokens // (max(len(e.ids) for e in batch) + longest)))
        parts = [_log_probability(classifier, pairs[at : at + step]) for at in range(0, len(pairs), step)]
        return torch.cat(parts).view(len(batch), 1, -1)

    def loss(self, classifier: "Classifier", batch: Encodings, gold: Gold) -> Float[Tensor, " example"]:
        return -_log_probability(classifier, list(zip(batch, gold[:, 0].tolist(), strict=True)))

    def loss_units(self, prompt: Prompt, gold: Gold) -> int:
        return sum(len(prompt.targets[choice]) for choice in gold[:, 0].tolist())

    def supervised(self, prompt: Prompt, encoded: Encoded, gold: list[int]) -> dict[str, Any]:
        question, answer = encoded.ids[: encoded.last_read + 1 - len(prompt.stem)], prompt.targets[gold[0]]
        return {"input_ids": question + answer, "labels": [*[IGNORED] * len(question), *answer]}


def _log_probability(classifier: "Classifier", pairs: list[tuple[Encoded, int]]) -> Float[Tensor, " pair"]:
    stem, answers = len(classifier.prompt.stem), [classifier.prompt.targets[choice] for _, choice in pairs]
    rows = []
    for (encoded, _), answer in zip(pairs, answers, strict=True):
        question, first = classifier.row(classifier.visible(encoded), ()), encoded.last_read - stem
        chunks = (*question.chunks, answer[stem:-1])
        rows.append(question._replace(chunks=chunks, reads=range(first, first + len(answer))))
    inputs = classifier.inputs(rows)
    if len(pairs) > len({encoded.ids for encoded, _ in pairs}) and not classifier.model.training:
        inputs = classifier.backbone.encoding_sources(inputs)
    losses = classifier.read_losses(inputs, [token for answer in answers for token in answer])
    return -torch.stack([part.sum() for part in losses.split([len(answer) for answer in answers])])
