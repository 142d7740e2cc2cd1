"""One example as the table that the alignment diagram draws."""

from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from labelprobe.auditing.subject import Subject
from perturbations import Role


def diagram(
    subject: Subject,
    title: str,
    ids: Sequence[int],
    targets: Mapping[int, str],
    label: Collection[int] = (),
    sees: int | None = None,
) -> pd.DataFrame:
    """`targets` are by read position, and `label` the positions that hold the class. The first read sees `sees`."""

    def role(position: int) -> Role:
        if ids[position] in subject.special:
            return Role.SLOT if ids[position] == subject.tokenizer.mask_token_id else Role.SPECIAL
        return Role.LABEL if position in label else Role.TEXT

    if sees is None:
        sees = min(targets, default=-1) + 1 if subject.causal else len(ids)
    positions = range(len(ids))
    return pd.DataFrame(
        {
            "layout": title,
            "position": positions,
            "token": [subject.token(index) for index in ids],
            "role": [role(position).value for position in positions],
            "visible": [position < sees for position in positions],
            "read": [position in targets for position in positions],
            "target": [targets.get(position, "") for position in positions],
        }
    )
