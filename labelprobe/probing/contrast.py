"""The same rows with the true label, marker or reply shown, with a wrong one, and with none."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from labelprobe.data.metrics import NO_LABEL, Targets
from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Example, Split
from labelprobe.encoding.prompt import Encoded
from labelprobe.encoding.replies import equally_long, with_reply_of
from labelprobe.encoding.vocabulary import Ids
from labelprobe.models.classifier import CPU_TOKENS, Classifier, score_all
from labelprobe.models.generation import generate
from labelprobe.models.rows import by_budget
from labelprobe.probing.probe import Unavailable
from perturbations import Role
from perturbations.errors import RunError

Classes = NDArray[np.integer]
Predict = Callable[[Classifier, Sequence[Encoded]], Targets]
Known = dict[object, Any]  # What has been measured on some weights, by what the read positions saw.
ConditionInputs = tuple["Contrast", dict[str, list[Encoded]]]
TOLERANCE, HALF_TOLERANCE = 1e-3, 0.25  # Of a logit, in float32 and in 16 bits.


@dataclass(frozen=True)
class Contrast:
    """`rows` are places in the split. In a multi-label task one `slot` of each text is flipped and watched.

    `pointed` marks the classes that the wrong label stands for: several, where they share a marker's form.
    """

    rows: NDArray[np.integer]
    true: list[Encoded]
    swapped: list[Encoded]
    slot: NDArray[np.integer]
    gold: Classes
    wrong: Classes
    pointed: NDArray[np.bool_]

    @classmethod
    def of(
        cls,
        classifier: Classifier,
        split: Split,
        texts: int,
        aligned: bool = False,
        whole: bool = False,
        lenders: Split | None = None,
    ) -> "Contrast":
        """With `aligned`, only wrong labels as long as the true one, so that the two inputs match token for token.

        Answers that share their first telling token count as one class, unless they are to be scored `whole`.
        A wrong reply is that of a row of `lenders`, or of the split. Without one, a `whole` text stays unchanged.
        """
        prompt, marking, random = classifier.prompt, classifier.marking, np.random.RandomState(classifier.spec.seed)
        leader = np.arange(prompt.choices) if whole else _leaders(classifier)
        slots, rows, chosen = marking.slots if marking else range(prompt.slots), stratified_rows(split, texts), []
        replies = _replies_by_class(classifier, lenders or split) if prompt.has_reply and not marking else {}
        for row, example in zip(rows, split.take(rows).examples, strict=True):
            slot, count = slots[random.randint(len(slots))], len(example.choices) or prompt.choices
            gold, alike = (
                example.target[slot],
                marking.alike(slot, prompt.choices) if marking else range(prompt.choices),
            )

            def showing(value: int, example: Example = example, slot: int = slot) -> Encoded:
                return classifier.encode([example], [[*example.target[:slot], value, *example.target[slot + 1 :]]])[0]

            true, others = showing(gold), [(gold + step) % count for step in range(1, count)]
            # Stored tables were drawn from these two orders, so a run gives the same figures in every release.
            others = [other for other in (others if whole else sorted(others)) if leader[other] != leader[gold]]
            others = [other for other in others if alike[other] != alike[gold]] or others
            if replies:
                others = [other for other in others if other in replies] or (others if whole else [])
            elif aligned:
                others = [other for other in others if showing(other).roles == true.roles]
            if others:
                wrong = others[random.randint(len(others))]
                pair = _with_reply(classifier, true, replies.get(wrong, [true]), aligned, random) if replies else None
                pointed = np.equal(alike, alike[wrong]) | (leader == leader[wrong])
                chosen.append((row, *(pair or (true, showing(wrong))), slot, leader[gold], leader[wrong], pointed))
        if not chosen:
            raise Unavailable("no-reply-to-swap" if replies else "labels-differ-in-length")
        rows, true_inputs, swapped, *rest = zip(*chosen, strict=True)
        return cls(np.array(rows), list(true_inputs), list(swapped), *map(np.array, rest))

    @classmethod
    def of_flipped(cls, true: Classifier, flipped: Classifier, split: Split, rows: NDArray[np.integer]) -> "Contrast":
        """Evaluation inputs after demonstrations with their true labels, and after those with the next class's."""
        part, leader = split.take(rows), _leaders(true)
        gold = part.targets[:, 0]
        wrong = leader[(gold + 1) % len(leader)]
        inputs = true.encode(part.examples), flipped.encode(part.examples)
        return cls(rows, *inputs, np.zeros_like(gold), leader[gold], wrong, leader == wrong[:, None])

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Sequence[int] | NDArray[np.integer]) -> "Contrast":
        at = np.asarray(places, dtype=int)
        true, swapped = ([inputs[place] for place in at] for inputs in (self.true, self.swapped))
        return Contrast(self.rows[at], true, swapped, self.slot[at], self.gold[at], self.wrong[at], self.pointed[at])

    def batches(self, budget: int = CPU_TOKENS) -> Iterator["Contrast"]:
        lengths = [max(len(one.ids), len(other.ids)) for one, other in zip(self.true, self.swapped, strict=True)]
        return map(self.take, by_budget(lengths, budget, padded=True))

    def scores(self, classifier: Classifier, inputs: Sequence[Encoded]) -> Float[Tensor, "text choice"]:
        return distinct(classifier, classifier.logits(inputs)[np.arange(len(self)), self.slot])

    def margin(self, scores: Float[Tensor, "text choice"]) -> NDArray[np.floating]:
        """The log-odds of the gold class against the wrong one."""
        texts = np.arange(len(self))
        return (scores[texts, self.gold] - scores[texts, self.wrong]).detach().cpu().numpy()

    def swap_follow(self, true: Any, swapped: Any, intact: Any = None) -> NDArray[np.floating]:
        """Whether the swap moves each text to the wrong class; NaN if it had that class already, or is unchanged.

        The arguments are scores `[text, choice]`. A damaged model may put all texts in one class, which is no
        following, so "already" is then judged by the `intact` model.
        """
        scores = true, swapped, true if intact is None else intact
        return self.follows(*(np.array(each.argmax(-1).tolist()) for each in scores))

    def follows(self, true: Classes, swapped: Classes, intact: Classes) -> NDArray[np.floating]:
        """`swap_follow` from the predicted classes."""
        texts, predictions = range(len(self.pointed)), (true, swapped, intact)
        before, after, already = (self.pointed[texts, classes] & (classes != NO_LABEL) for classes in predictions)
        unchanged = [one.ids == other.ids for one, other in zip(self.true, self.swapped, strict=True)]
        return np.where(already | unchanged, np.nan, after & ~before)

    def table(self, value: Any, **keys: Any) -> pd.DataFrame:
        return pd.DataFrame({"row": self.rows, **keys, "value": np.asarray(value, dtype=float)})


def _replies_by_class(classifier: Classifier, split: Split) -> dict[int, list[Encoded]]:
    replies: dict[int, list[Encoded]] = {}
    targets = split.targets.tolist()
    for encoded, (gold,) in zip(classifier.encode(split.examples, targets), targets, strict=True):
        replies.setdefault(gold, []).append(encoded)
    return replies


def _with_reply(
    classifier: Classifier, true: Encoded, lenders: Sequence[Encoded], aligned: bool, random: np.random.RandomState
) -> tuple[Encoded, Encoded]:
    """The true input and the swapped one. To be `aligned` both are cut, so the lender is one of the nearest length."""
    if not aligned:
        return true, with_reply_of(true, lenders[random.randint(len(lenders))])
    gaps = np.array([abs(lender.last_read - lender.reply - true.last_read + true.reply) for lender in lenders])
    lender = lenders[random.choice(np.flatnonzero(gaps == gaps.min()))]
    one, other = map(classifier.visible, equally_long(true, with_reply_of(true, lender)))
    return one, other


def shown_role(classifier: Classifier) -> Role:
    """The role of the tokens in which a Contrast's two inputs show their classes."""
    return Role.LABEL if classifier.marking else classifier.prompt.carrier


def held_tokens(classifier: Classifier) -> int:
    """The most tokens in a probe's pass that keeps every layer's activations, as one with gradients does."""
    return min(CPU_TOKENS, classifier.backbone.gradient_tokens)


def with_fast_path(classifier: Classifier, inputs: Sequence[Encoded]) -> Classifier:
    """A classifier on the same model, whose fast path has been checked for inputs as long as these."""
    twin, longest = copy(classifier), max(len(e.ids) for e in inputs) + max(map(len, classifier.prompt.targets))
    if not twin.plain_reason and not (twin.fast and twin.fast.covers(longest)):
        twin.try_fast_path(longest)
    return twin


def from_end(inputs: Sequence[Encoded], positions: Sequence[Sequence[int]]) -> list[list[int]]:
    """Each input's positions as negative indices into the states of a padded batch, in the stack that is read.

    Virtual tokens may come first, so the start is no place to count from.
    """
    width = max(len(encoded.ids) - encoded.target for encoded in inputs)
    return [[at - e.target - width for at in group] for e, group in zip(inputs, positions, strict=True)]


def distinct(classifier: Classifier, logits: Float[Tensor, "... choice"]) -> Float[Tensor, "... choice"]:
    """Answers that share their first telling token have one logit between them, which the first of them keeps."""
    if not logits.isfinite().all():
        raise RunError("The model's scores are not finite.")
    repeated = torch.tensor(_leaders(classifier) != np.arange(logits.shape[-1]), device=logits.device)
    return logits.masked_fill(repeated, -torch.inf)


def agree(classifier: Classifier, found: Tensor, expected: Tensor, strictness: float = 1) -> bool:
    """Whether two ways to compute scores differ by no more than rounding in the model's dtype."""
    tolerance = HALF_TOLERANCE if classifier.backbone.rounds_coarsely else TOLERANCE / strictness
    return torch.allclose(found, expected, rtol=tolerance / 10, atol=tolerance)


def log_odds(scores: Float[Tensor, "text choice"], gold: Classes) -> Float[Tensor, " text"]:
    """Of the gold class against all others. Unlike its probability, this does not saturate."""
    target = torch.as_tensor(gold, device=scores.device).long()[:, None]
    return scores.gather(1, target)[:, 0] - scores.scatter(1, target, -torch.inf).logsumexp(dim=1)


def _leaders(classifier: Classifier) -> Classes:
    _, first, inverse = np.unique(classifier.label_tokens.cpu().numpy(), return_index=True, return_inverse=True)
    return first[inverse]


def ranked(classifier: Classifier, inputs: Sequence[Encoded]) -> Targets:
    """The class with the highest score."""
    return score_all(classifier, inputs).predicted


def written(classifier: Classifier, inputs: Sequence[Encoded], known: Known | None = None) -> list[Ids]:
    """Each input's reply, by greedy generation. The model is given nothing of a gold reply."""
    prompt, questions = classifier.prompt, list(map(classifier.prompt.question, inputs))
    write = partial(generate, classifier, max_new_tokens=prompt.max_new_tokens, ends=prompt.ends)
    keys = [("reply", input_key(question), prompt.max_new_tokens) for question in questions]
    return once_each({} if known is None else known, keys, questions, write)


def parsed(classifier: Classifier, inputs: Sequence[Encoded], replies: Sequence[Ids]) -> Targets:
    """The class that each input's reply names, or NO_LABEL."""
    parse = partial(classifier.prompt.parse, classifier.vocabulary)
    return np.array([[parse(ids, encoded.offered)] for encoded, ids in zip(inputs, replies, strict=True)]).reshape(
        -1, 1
    )


def as_scored(classifier: Classifier, inputs: Sequence[Encoded]) -> Targets:
    """The class that the model writes, if its run is scored by generation; otherwise the one that it ranks first."""
    if not classifier.spec.generates:
        return ranked(classifier, inputs)
    return parsed(classifier, inputs, written(classifier, inputs))


def condition_inputs(classifier: Classifier, split: Split) -> ConditionInputs:
    """Every row of the split in each condition, and the Contrast that two of them come from."""
    contrast, marking = Contrast.of(classifier, split, len(split), whole=True), classifier.marking
    inputs = {
        "present": classifier.as_trained(split.examples),
        "absent": classifier.encode(split.examples),
        "reversed": contrast.swapped,
        "agreeing": contrast.true,
    }
    if marking and marking.served:
        inputs["served"] = classifier.prompt.encode(classifier.vocabulary, list(map(marking.as_served, split.examples)))
    return contrast, inputs


def conditions_table(
    classifier: Classifier,
    split: Split,
    classes: tuple[str, ...],
    predict: Predict | None = None,
    inputs: ConditionInputs | None = None,
) -> pd.DataFrame:
    """A row for each text and condition. `shown` names the class whose form the text was given, if any."""
    contrast, by_condition = inputs or condition_inputs(classifier, split)
    known, predicted = Known(), {}
    for name, batch in by_condition.items():
        # Without a marker the conditions differ in their reply alone, which a model that writes is not given.
        is_forced = classifier.prompt.has_reply and not classifier.marking and name != "absent"
        classify = partial(predict or (ranked if is_forced else as_scored), classifier)
        predicted[name] = np.stack(once_each(known, list(map(input_key, batch)), batch, classify))
    watched = {name: answers[contrast.rows, contrast.slot] for name, answers in predicted.items()}
    follows = contrast.follows(watched["agreeing"], watched["reversed"], watched["agreeing"])

    def named(values: np.ndarray) -> list[str]:
        if classifier.prompt.slots == 1:
            return [classes[value] for value in values]
        return [f"{'' if value else 'not '}{classes[slot]}" for slot, value in zip(contrast.slot, values, strict=True)]

    tables = []
    for name in predicted:
        shown = named(contrast.wrong) if name == "reversed" else named(contrast.gold) if name == "agreeing" else ""
        columns = {"row": contrast.rows, "condition": name, "gold": split.targets.tolist()}
        columns["predicted"] = predicted[name].tolist()
        group = {"label": named(contrast.gold), "shown": shown, "right": watched[name] == contrast.gold}
        tables.append(pd.DataFrame({**columns, **group, "swap_follow": follows if name == "reversed" else np.nan}))
    return pd.concat(tables, ignore_index=True)


def input_key(encoded: Encoded) -> tuple[object, ...]:
    """All of an input that the model's outputs depend on."""
    return encoded.ids, encoded.types, encoded.reads, encoded.offered, encoded.target


def once_each(
    known: Known, keys: Sequence[object], items: Sequence[Any], compute: Callable[[list[Any]], Any]
) -> list[Any]:
    """What `compute` gives for each item. It is given only those whose key is not yet `known`, each once."""
    if new := {key: item for key, item in zip(keys, items, strict=True) if key not in known}:
        known.update(zip(new, compute(list(new.values())), strict=True))
    return [known[key] for key in keys]
