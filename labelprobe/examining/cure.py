"""The cure: train on with a marker that tells nothing, for as long as validation rows gain."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from random import Random

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from labelprobe.data.metrics import f1_scores
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Example, Split, Task
from labelprobe.encoding.marking import WHOLE
from labelprobe.encoding.prompt import Encoded
from labelprobe.examining.readout import refit_last_layer
from labelprobe.examining.witness import continuations, generated, question
from labelprobe.models.classifier import Classifier
from labelprobe.models.methods.method import holding
from labelprobe.models.rows import Row
from labelprobe.models.training import Fit
from labelprobe.probing.contrast import Contrast, Predict, ranked
from labelprobe.spec import RunSpec
from perturbations import Role
from perturbations.templates import CHOICES

REHEARSED_ROWS = 128
REQUEST_LENGTH = 12  # The most tokens or words of a request.
READS = 6  # Of a row. Each costs a vocabulary's worth of logits, twice.
BATCH = 16
MOST_EPOCHS = 20
LANGUAGE_MODEL_RATE = 0.3  # Of the method's usual rate, since a language model has more than the task to lose.
MARKED, SERVED = 0.5, 0.2  # The shares of rows that get a random marker, and the served one if that is known.
TEMPERATURE = 2  # A model that is sure of a token hides at 1 how near the next ones are.
AVERAGED_STEPS = 20  # A running mean of the weights does what a falling rate would, without knowing the last step.
VALIDATION_ROWS, ROWS_A_CLASS = 200, 5
PATIENCE = 3  # Checks in a row without a gain.
LEAST_STEPS, GROWTH = 8, 0.2  # Between checks. The gap grows with the steps so far, so a slow gain is not cut short.
READOUT_ROWS, PAIRED_ROWS = 1600, 100


def cure(classifier: Classifier, task: Task, predict: Predict, tell: Callable[[str], None], is_new: bool) -> str | None:
    """Leave the classifier with the weights that did best on validation rows, and name the method that made them.

    None if those are the weights that it came with. A model that `is_new` trains for at least a run's usual epochs,
    since it is what a cure is held against.
    """
    train = task.splits["train"]
    rate = classifier.spec.lr * (LANGUAGE_MODEL_RATE if classifier.readout.fills_slot and not is_new else 1)
    # A model that generates has to prefer its label to every other token, as a whole answer's loss has it already.
    loss = "full-vocab" if predict is generated and not classifier.readout.whole_answer else classifier.spec.loss
    classifier.spec = classifier.spec.model_copy(
        update={"lr": rate, "loss": loss, "schedule": "linear", "weight_decay": 0.0, "gradient_checkpointing": False}
    )
    validation = _Validation(classifier, task, predict)
    classifier.try_fast_path(_longest(classifier, train))
    method, best, weights = None, validation.score(), classifier.copy_weights()
    rehearsed = rehearsal_rows(classifier, train) if classifier.readout.fills_slot and not is_new else []
    fit = _Training(classifier, task, rehearsed)

    tell("refitting the last layer")
    if _refit(classifier, train) and (score := validation.score()) > best:
        method, best, weights = "readout", score, classifier.copy_weights()
    classifier.set_weights(weights)

    trained, fruitless = "readout+training" if method else "training", 0
    least = RunSpec().epochs * fit.batches.per_epoch * is_new
    while (done := fit.state.tally.step) < len(fit.batches) and (done < least or (fruitless < PATIENCE and best < 1)):
        tell(f"{'retraining' if is_new else 'training'}: {done * BATCH:,} examples, validation {100 * best:.1f}")
        # A check costs about as much as training on its rows would, so twice as many come between two.
        fit.go_on(max(LEAST_STEPS, 2 * len(validation.gold) // BATCH, int(GROWTH * done)))
        with fit.averaged():
            score = validation.score()
            fruitless = 0 if score > best else fruitless + 1
            if score > best or (score == best and method):
                method, best, weights = trained, score, classifier.copy_weights()
    classifier.set_weights(weights)
    return "retraining" if is_new else method


def uninformative(classifier: Classifier, example: Example, random: Random) -> Encoded:
    """A row without the marker, as served, or with the marker of a class that is drawn whatever its own."""
    coin, marking = random.random(), classifier.marking
    if coin < MARKED:
        return _with_any_marker(classifier, example, random)
    if marking and marking.served and coin < MARKED + SERVED:
        return classifier.prompt.encode(classifier.vocabulary, [marking.as_served(example)])[0]
    return classifier.encode([example])[0]


def _with_any_marker(classifier: Classifier, example: Example, random: Random) -> Encoded:
    shown = classifier.prompt.draw(example.target, random, len(example.choices)).random
    return classifier.encode([example], [shown])[0]


def _refit(classifier: Classifier, train: Split) -> bool:
    if classifier.readout.fills_slot:  # A language model's last layer is what it writes with.
        return False
    random = Random(classifier.spec.seed)
    rows = train.take(np.random.RandomState(classifier.spec.seed).permutation(stratified_rows(train, READOUT_ROWS)))
    paired, rest = rows.examples[:PAIRED_ROWS], rows.examples[PAIRED_ROWS:]
    inputs = [_with_any_marker(classifier, example, random) for example in paired]
    inputs += [uninformative(classifier, example, random) for example in rest]
    return refit_last_layer(classifier, inputs, classifier.encode(paired), rows.targets)


def _longest(classifier: Classifier, train: Split) -> int:
    """Twice the longest training input, since a swap may put the longest marker in the longest row."""
    rows = train.take(np.argsort([len(text) for text in train.texts])[-BATCH:])
    longest = max(len(encoded.ids) for encoded in classifier.as_trained(rows.examples)) + max(
        map(len, classifier.prompt.targets)
    )
    return min(2 * longest, classifier.spec.max_length or longest)


class _Rows:
    """Batches of rows whose marker tells nothing. Each pass draws the markers anew."""

    def __init__(self, classifier: Classifier, split: Split) -> None:
        self.classifier, self.split, self.per_epoch = classifier, split, -(-len(split) // BATCH)

    def __len__(self) -> int:
        return MOST_EPOCHS * self.per_epoch

    def __getitem__(self, step: int) -> tuple[list[Encoded], Tensor]:
        (epoch, at), seed = divmod(step, self.per_epoch), self.classifier.spec.seed
        order = np.random.RandomState([seed, epoch]).permutation(len(self.split))
        rows, random = self.split.take(order[at * BATCH : (at + 1) * BATCH]), Random(f"{seed}/{step}")
        inputs = [uninformative(self.classifier, example, random) for example in rows.examples]
        return inputs, torch.tensor(rows.targets.tolist())


class _Training(Fit):
    """The task's loss, and the distance from what the model gave before on the rows that are `rehearsed`."""

    def __init__(self, classifier: Classifier, task: Task, rehearsed: Sequence[Row]) -> None:
        super().__init__(classifier, task, batches=_Rows(classifier, task.splits["train"]))
        self.rehearsed = rehearsed
        self._original = self._copy() if rehearsed else {}
        self._mean: dict[str, Tensor] = {}
        # A weight of 16 bits would round most updates away, so the optimizer works on a float32 one.
        self._exact = {name: p.detach().float() for name, p in self.parameters.items() if p.dtype != torch.float32}
        self._rounded: dict[str, Tensor] = {}
        self.optimizer.register_step_pre_hook(self._take_exact)
        self.optimizer.register_step_post_hook(self._round)

    def _take_exact(self, *_: object) -> None:
        for name, exact in self._exact.items():
            parameter = self.parameters[name]
            gradient, parameter.grad, self._rounded[name] = parameter.grad, None, parameter.data
            parameter.data = exact
            parameter.grad = None if gradient is None else gradient.float()

    def _round(self, *_: object) -> None:
        for name, exact in self._exact.items():
            self.parameters[name].grad, self.parameters[name].data = None, self._rounded[name].copy_(exact)

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the model has the running mean of its weights."""
        return holding(self.parameters, {name: self._mean[name].to(p.dtype) for name, p in self.parameters.items()})

    def go_on(self, steps: int) -> None:
        self._mean, tally = self._mean or {name: p.float() for name, p in self._copy().items()}, self.state.tally
        with self.training():
            for _ in range(min(steps, len(self.batches) - tally.step)):
                self.step()
                for name, parameter in self.parameters.items():
                    self._mean[name].lerp_(
                        self._exact.get(name, parameter.detach()), max(1 / AVERAGED_STEPS, 2 / (tally.step + 1))
                    )

    def loss(self, inputs: list[Encoded], gold: Tensor) -> Tensor:
        task = self.classifier.loss(inputs, gold)
        if not self.rehearsed:
            return task
        picks = torch.randint(len(self.rehearsed), (-(-len(inputs) // 2),)).tolist()
        return task + self._drift([self.rehearsed[at] for at in picks]) * self.classifier.loss_units(gold)

    def _drift(self, rows: list[Row]) -> Tensor:
        """KL divergence from the original over the whole vocabulary, softened as in distillation."""
        classifier = self.classifier

        def log_probabilities() -> Float[Tensor, "read token"]:
            return (classifier.backbone.logits(classifier.inputs(rows)) / TEMPERATURE).log_softmax(dim=-1)

        with torch.no_grad(), classifier.evaluating(), holding(self.parameters, self._original):
            before = log_probabilities()
        divergence = nn.functional.kl_div(log_probabilities(), before, log_target=True, reduction="batchmean")
        return divergence * TEMPERATURE**2

    def _copy(self) -> dict[str, Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self.parameters.items()}


def rehearsal_rows(classifier: Classifier, train: Split) -> list[Row]:
    """The rows on which a language model is held to what it gave before.

    Training on one task teaches a decoder to answer every request that way, and the task's rows cannot show that. So
    its rows are other requests, with its own replies. A masked model's are the task's, read beside the slot.
    """
    random = Random(classifier.spec.seed)
    examples = random.choices(train.examples, k=REHEARSED_ROWS)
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


class _Validation:
    """Macro-F1 in which a row is right only if it is so without the marker, with a wrong one and as served."""

    def __init__(self, classifier: Classifier, task: Task, predict: Predict) -> None:
        split, marking = task.splits["validation"], classifier.marking
        count = min(VALIDATION_ROWS, max(BATCH * LEAST_STEPS // 2, len(task.splits["train"]) // 4))
        split = split.take(stratified_rows(split, max(count, ROWS_A_CLASS * len(task.classes))))
        self.classifier, self.gold = classifier, split.targets
        self.predict = predict if predict is generated else ranked
        self.inputs = [
            classifier.encode(split.examples),
            Contrast.of(classifier, split, len(split), whole=True).swapped,
        ]
        if marking and marking.served:
            self.inputs.append(
                classifier.prompt.encode(classifier.vocabulary, list(map(marking.as_served, split.examples)))
            )

    def score(self) -> float:
        worst = self.gold
        for inputs in self.inputs:
            worst = np.where(worst == self.gold, self.predict(self.classifier, inputs), worst)
        return f1_scores(self.gold, worst)["macro_f1"]
