"""The deeper probes: their options, and their stored tables summed over texts."""

from typing import NamedTuple

import pandas as pd
from pydantic import Field

from labelprobe.data.intervals import mean_over_texts
from labelprobe.spec import Settings
from labelprobe.store.run import Run


class Probe(NamedTuple):
    """`by` are the columns that tell its measurements apart, and `texts` how many it uses by default."""

    by: tuple[str, ...]
    texts: int
    needs_label: bool


PROBES = {
    "attribution": Probe(("measure", "role"), 10, False),
    "patching": Probe(("part", "layer", "head", "role"), 20, True),
    "logit_lens": Probe(("measure", "shown", "layer"), 40, False),
    "ablation": Probe(("measure", "chosen", "count", "heads"), 20, True),
    "knockout": Probe(("measure", "from_layer"), 20, True),
    "linear_probe": Probe(("measure", "model", "site", "layer"), 200, False),
    "onset": Probe(("measure", "step"), 20, False),
}


class ProbeOptions(Settings):
    texts: int | None = Field(default=None, gt=0)
    split: str | None = None
    onset_steps: int = Field(default=32, gt=0)
    model: str | None = None
    device: str = "auto"
    trust_remote_code: bool = False


def probe_view(run: Run, name: str) -> pd.DataFrame | None:
    """The mean `value` of each measurement with its interval, or None if the probe has not been run."""
    per_text = run.probe_table(name)
    if per_text is None:
        return None
    if name == "attribution":
        return _by_role(per_text)
    # A mean over random sets of heads is no longer a count of texts.
    table = mean_over_texts(per_text, PROBES[name].by, () if name == "ablation" else ("swap_follow", "accuracy"))
    return table.astype({"layer": "Int64", "head": "Int64"}) if name == "patching" else table


def _by_role(tokens: pd.DataFrame) -> pd.DataFrame:
    """Texts whose attributions do not add up stay in, and `incomplete` counts them."""
    sums = tokens.groupby(["row", "role"], sort=False).value.sum().reset_index()
    sizes = sums.value.abs()
    shares = sums.assign(value=sizes / sizes.groupby(sums.row).transform("sum"), measure="share")
    table = mean_over_texts(pd.concat([sums.assign(measure="log-odds"), shares]), PROBES["attribution"].by)
    return table.assign(incomplete=tokens.row[~tokens.complete].nunique())
