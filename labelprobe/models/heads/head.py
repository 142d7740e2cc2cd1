"""Head: where a model is read, how that gives each class a score, the loss, and what it adds to the model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxtyping import Float, Int
from torch import Tensor, nn

from labelprobe.data.task import Task
from labelprobe.encoding.architectures import Architecture, ReadRule
from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.models.backbone import Backbone
from labelprobe.spec import RunSpec
from perturbations import baseline

if TYPE_CHECKING:
    from labelprobe.models.classifier import Classifier

Encodings = Sequence[Encoded]
Gold = Int[Tensor, "example slot"]
Scores = Float[Tensor, "example slot choice"]

# A confident model gives logits gradients far below this. They cannot move a weight beside AdamW's epsilon of 1e-8,
# but they turn into subnormal numbers, on which an Intel CPU's products are ten times slower.
LEAST_GRADIENT = 1e-20


def without_tiny_gradients(logits: Tensor) -> Tensor:
    if logits.requires_grad:
        logits.register_hook(lambda gradient: nn.functional.hardshrink(gradient, LEAST_GRADIENT))
    return logits


class Head(ABC):
    """A head that `fills_slot` scores label tokens. With `whole_answer`, a label may be several tokens and an end."""

    name: str
    fills_slot, whole_answer = True, False
    baseline = baseline("voc")

    @abstractmethod
    def settings(self, spec: RunSpec, task: Task, architecture: Architecture) -> dict[str, Any]:
        """Which of `pooling`, `read_at` and `loss` apply, with their values. Refuses what the head cannot do."""

    @abstractmethod
    def read_rule(self, spec: RunSpec, architecture: Architecture) -> ReadRule: ...

    @abstractmethod
    def logits(self, classifier: "Classifier", batch: Encodings, full_vocab: bool) -> Scores: ...

    @abstractmethod
    def supervised(self, prompt: Prompt, encoded: Encoded, gold: list[int]) -> dict[str, Any]:
        """`input_ids` and `labels` as the head's Transformers class takes them."""

    def layer(self, backbone: Backbone, prompt: Prompt) -> nn.Linear | None:
        """A new layer, which trains and is stored whatever the method."""
        return None

    def packs(self, backbone: Backbone) -> bool:
        """Whether it can read from packed rows."""
        return True

    def scores(self, classifier: "Classifier", batch: Encodings) -> Scores:
        return classifier.logits(batch)

    def loss(self, classifier: "Classifier", batch: Encodings, gold: Gold) -> Float[Tensor, " example"]:
        """Cross-entropy. Its sum over `loss_units` is the paper's Eq. 13 or 14."""
        full_vocab = classifier.spec.loss == "full-vocab"
        logits = classifier.logits([classifier.visible(encoded) for encoded in batch], full_vocab)
        targets = classifier.label_tokens[gold] if full_vocab else gold
        logits = without_tiny_gradients(logits).flatten(0, 1)
        return nn.functional.cross_entropy(logits, targets.flatten(), reduction="none").view_as(gold).sum(dim=1)

    def loss_units(self, prompt: Prompt, gold: Gold) -> int:
        return len(gold)
