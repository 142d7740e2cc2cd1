"""Patient: a working copy of a trained model, with its adapter merged in, and the rows to cure and judge it on."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from labelprobe.data.sampling import stratified_rows
from labelprobe.data.task import Split, Task
from labelprobe.encoding.pretrained import loading
from labelprobe.models.backbone import Backbone
from labelprobe.models.classifier import HEAD, Classifier
from labelprobe.models.errors import RunError
from labelprobe.models.heads.lab import OwnClassifier
from labelprobe.models.methods.method import Method
from labelprobe.models.scoring import longest_in, score_all
from labelprobe.probes.conditions import conditions_table
from labelprobe.store.conditions import Conditions

MARKER_ROOM = 32  # Tokens by which another class's marker may be longer than a row's own.


@dataclass(frozen=True)
class Patient:
    """`pretrained` makes a copy of the model with the layers that it had before training, where those are known."""

    classifier: Classifier
    task: Task
    pretrained: Callable[[], Any] | None = None
    longest: int = 0

    @classmethod
    def of(cls, classifier: Classifier, task: Task, pretrained: Callable[[], Any] | None = None) -> "Patient":
        method, longest = classifier.method, 0
        # A sequence classifier pools each padded row itself, so it cannot take packed ones.
        if not isinstance(classifier.readout, OwnClassifier):
            longest = longest_in(task, classifier.prompt, classifier.backbone.pretrained)
            longest = min(longest + MARKER_ROOM, classifier.spec.max_length or longest)
        return cls(classifier, task, pretrained or (method.reset if method.can_reset else None), longest).copy()

    def copy(self, method: type[Method] = Method, reset: bool = False, **settings: Any) -> "Patient":
        """Another copy, ready to be trained by `method` with these settings. With `reset`, of the pretrained layers."""
        model = self.pretrained() if reset and self.pretrained else self.classifier.method.merged()
        return replace(self, classifier=self._around(model, method, settings))

    def conditions(self, split: str, rows: int | None = None) -> Conditions:
        return Conditions.of(conditions_table(self.classifier, self.rows(split, rows), self.task.classes))

    def rows(self, split: str, most: int | None) -> Split:
        return self.task.splits[split].take(stratified_rows(self.task.splits[split], most))

    def save(self, folder: Path) -> None:
        """Write a model that Transformers loads by itself, and check that it then gives the same scores."""
        own, model = self.classifier, self.classifier.method.merged()
        with loading("the repaired model"), torch.random.fork_rng(devices=[]):
            model.save_pretrained(folder)
            own.tokenizer.save_pretrained(folder)
            loaded = self._around(type(model).from_pretrained(folder), Method, {})
        if own.head is not None:
            save_file(own.head.state_dict(), folder / HEAD)
        inputs = own.encode(self.rows("validation", 4).examples)
        found, expected = (torch.from_numpy(score_all(one, inputs).scores) for one in (loaded, own))
        if not torch.allclose(found, expected, rtol=1e-3, atol=1e-2):
            raise RunError(f"The model in {folder} does not load to the scores that it was saved with. Do not use it.")

    def _around(self, model: Any, method: type[Method], settings: dict[str, Any]) -> Classifier:
        own = self.classifier
        backbone = Backbone(own.backbone.pretrained, own.backbone.device, torch.float32, model)
        spec, prompt = own.spec.model_copy(update=settings), own.prompt
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(spec.seed)
            new = Classifier(backbone, spec, prompt, self.longest, own.readout, method(backbone, spec, prompt))
        new.marking, new.head = own.marking, deepcopy(own.head)
        return new
