"""`voc`: the language model's own logits for one label token a class."""

from typing import TYPE_CHECKING, Any

from labelprobe.data.task import Task
from labelprobe.encoding.architectures import Architecture, ReadRule
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.encoding.vocabulary import IGNORED
from labelprobe.models.heads.head import Encodings, Head, Scores
from labelprobe.spec import RunSpec

if TYPE_CHECKING:
    from labelprobe.models.classifier import Classifier


class Voc(Head):
    name = "voc"

    def settings(self, spec: RunSpec, task: Task, architecture: Architecture) -> dict[str, Any]:
        read_at = spec.read_at or ("label" if spec.case is None else "last")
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
