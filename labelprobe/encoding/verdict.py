"""The verdict: what the read position can see of the gold class, before any training."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import log2
from typing import Literal

from labelprobe.encoding.prompt import Encoded, Prompt, Shown
from labelprobe.spec import digest
from perturbations import Role


@dataclass(frozen=True)
class Verdict:
    """`route` says how a leak arrives: as the read position's own token, or through attention. The route
    "reply" is no leak: the label is read from reasoning that the model writes itself in use, so only generation can
    score the run.

    `marker` describes a label in disguise that the data itself holds, in a field that the read position sees. If
    the layout itself does not leak, there is then no `route`. Where nothing leaks, `suspect` describes the strongest
    thing in such a field that may. `leak_bits` is then what the scan found it to tell.
    """

    verdict: Literal["leak", "mismatch", "suspect", "safe"]
    leak_bits: float
    route: Literal["self", "attention", "reply"] | None
    marker: str = ""
    marker_field: str = ""
    suspect: str = ""
    suspect_field: str = ""


def judge(prompt: Prompt) -> Verdict:
    """Show each class with a short text and an over-long one, and take the worst slot."""
    leak_bits, on_label, mismatch = 0.0, False, seen_fields(prompt, True) != seen_fields(prompt, False)
    if prompt.has_reply:  # Its prompt holds no label.
        return Verdict("mismatch" if mismatch else "safe", 0.0, "reply" if prompt.carrier is Role.REPLY else None)
    for text in _stand_in_texts(prompt):
        evaluation = prompt.assemble(text)
        for slot in range(prompt.slots):
            inputs = _each_class_shown(prompt, text, slot)
            sharing = Counter(prompt.visible(encoded, slot) for encoded in inputs)
            bits = prompt.coverage * mutual_information(sharing.values(), prompt.reliability)
            leak_bits = max(leak_bits, bits)
            on_label |= bits > 0 and any(e.roles[at] is Role.LABEL for e in inputs for at in e.reads[slot])
            mismatch |= any(_read_tokens(encoded, slot) != _read_tokens(evaluation, slot) for encoded in inputs)
    if leak_bits > 0:
        return Verdict("leak", leak_bits, "self" if on_label else "attention")
    return Verdict("mismatch" if mismatch else "safe", 0.0, None)


def seen_fields(prompt: Prompt, training: bool) -> set[str]:
    """The fields of an example that a read position can see, in training or at evaluation."""
    shown = Shown.everywhere([0] * prompt.slots) if training else None
    encoded = prompt.assemble(next(_stand_in_texts(prompt)), shown)
    return {field for role, field in encoded.parts[: len(prompt.visible(encoded))] if role == Role.TEXT}


def mutual_information(group_sizes: Iterable[int], reliability: float) -> float:
    """Bits between a uniform gold class and what is seen, where the classes of a group look alike.

    A group of m in n classes is seen with probability m/n. Given the gold class, that is
    r + (1 - r) m/n if the group holds it, and (1 - r) m/n if not.
    """
    sizes = list(group_sizes)
    if reliability == 0 or len(sizes) == 1:
        return 0.0
    bits = 0.0
    for seen in (size / sum(sizes) for size in sizes):
        by_chance = (1 - reliability) * seen
        for gold_share, seen_given_gold in ((seen, reliability + by_chance), (1 - seen, by_chance)):
            if seen_given_gold > 0:
                bits += gold_share * seen_given_gold * log2(seen_given_gold / seen)
    return round(bits, 12)


def visible_signature(prompt: Prompt) -> str:
    """A hash of all that training and evaluation can see. Prompts that agree on it train alike."""
    text = (-1,)
    inputs = [prompt.assemble(text)]
    for slot in range(prompt.slots):
        inputs += _each_class_shown(prompt, text, slot) + _each_class_shown(prompt, text, slot, random=True)
    seen = [(encoded.ids if encoded.reply else prompt.visible(encoded), encoded.reads) for encoded in inputs]
    drawn = prompt.reliability if any(view != seen[1] for view in seen[2:]) else None
    covered = prompt.coverage if any(view != seen[0] for view in seen[1:]) else None
    places = [(encoded.reply, encoded.target) for encoded in inputs], [piece.span for piece in prompt.filled(True)]
    spaces = [piece.space for piece in (*prompt.train, *prompt.eval) if piece.role is Role.TEXT]
    # Even a field that is out of sight takes room from the others.
    fields = [[piece.field for piece in prompt.filled(training)] for training in (True, False)]
    return digest(seen, drawn, spaces, prompt.targets, prompt.room, fields, covered, places)


def _stand_in_texts(prompt: Prompt) -> Iterator[tuple[int, ...]]:
    # Negative ids belong to no vocabulary, so a text's token never passes for a label's.
    for length in (3, prompt.room + 8):
        yield (-1,) * length


def _each_class_shown(prompt: Prompt, text: tuple[int, ...], slot: int, random: bool = False) -> list[Encoded]:
    """Vary one slot's label alone. A `{random}` field is independent of the class, so holding it still is exact."""
    still = [0] * prompt.slots
    rows = [[*still[:slot], value, *still[slot + 1 :]] for value in range(prompt.choices)]
    return [prompt.assemble(text, Shown(still, row) if random else Shown(row, still)) for row in rows]


def _read_tokens(encoded: Encoded, slot: int) -> list[int]:
    return [encoded.ids[at] for at in encoded.reads[slot]]
