"""The paper's Fig. 11 as a table: what each token is, what is read, and what the reading can see."""

from collections.abc import Sequence

import pandas as pd

from labelprobe.encoding.prompt import Encoded, Prompt
from labelprobe.encoding.vocabulary import Vocabulary


def alignment_table(prompt: Prompt, vocabulary: Vocabulary, encoded: Encoded, targets: Sequence[str]) -> pd.DataFrame:
    """A row for each token. `targets` names what each slot is trained to give; all other outputs are discarded."""
    target_at: dict[int, list[str]] = {}
    for group, target in zip(encoded.reads, targets, strict=True):
        for position in group:
            target_at.setdefault(position, []).append(target)
    return _table(vocabulary, encoded, len(prompt.visible(encoded)), target_at)


def answer_alignment_table(prompt: Prompt, vocabulary: Vocabulary, encoded: Encoded, gold: int) -> pd.DataFrame:
    """The answer head's training input: the gold answer takes the slot, and each of its tokens is a target.

    `visible` is what the first token that tells the classes apart can see.
    """
    answer, seen = prompt.targets[gold], encoded.last_read + 1
    start = seen - len(prompt.stem)
    roles = encoded.roles[:start] + (encoded.roles[seen],) * len(answer)
    forced = encoded._replace(ids=encoded.ids[:start] + answer, roles=roles, fields=encoded.fields[:start])
    target_at = {start - 1 + at: [token.strip()] for at, token in enumerate(vocabulary.tokens(answer))}
    return _table(vocabulary, forced, seen, target_at)


def _table(vocabulary: Vocabulary, encoded: Encoded, visible: int, target_at: dict[int, list[str]]) -> pd.DataFrame:
    positions = range(len(encoded.ids))
    return pd.DataFrame(
        {
            "position": positions,
            "token": vocabulary.tokens(encoded.ids),
            "written": vocabulary.written(encoded.ids),
            "role": [role.value for role in encoded.roles],
            "field": [field for _, field in encoded.parts],
            "visible": [position < visible for position in positions],
            "read": [position in target_at for position in positions],
            "target": [" ".join(target_at.get(position, [])) for position in positions],
        }
    )
