"""Probe: a deeper measurement, with all that the commands and the report need of it. Loads no PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import pandas as pd
from pydantic import Field

from labelprobe.data.metrics import mean_over_texts
from labelprobe.plots.style import Figure
from labelprobe.spec import Settings
from labelprobe.store.run import Run
from perturbations import InputError

if TYPE_CHECKING:
    from labelprobe.probes.bench import Bench

LEAST_EFFECT = 1.0  # In log-odds. Shares of anything smaller are shares of noise.
MOST = 0.5


class Unavailable(InputError):
    """A probe does not apply to this run or this model. The others may."""


class ProbeOptions(Settings):
    texts: int | None = Field(default=None, gt=0)
    split: str | None = None
    onset_steps: int = Field(default=32, gt=0)
    model: str | None = None
    device: str = "auto"
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Probe:
    """`measure` takes a Bench and a number of texts, by default `texts`, and gives a `value` for each `row`.

    Where it imports PyTorch it is given as "module:function", to load on first use. `summed` turns its table into
    means with intervals, which `draw` plots and `say` puts in a sentence, or in none.
    """

    name: str
    heading: str
    caption: str
    measure: "str | Callable[[Bench, int], pd.DataFrame]"
    summed: Callable[[pd.DataFrame], pd.DataFrame]
    draw: Callable[[pd.DataFrame], Figure]
    say: Callable[[Run, pd.DataFrame], str]
    texts: int = 20
    needs_label: bool = False
    needs_training: bool = False

    def measured(self, bench: "Bench", texts: int) -> pd.DataFrame:
        return (resolve_name(self.measure) if isinstance(self.measure, str) else self.measure)(bench, texts)

    def view(self, run: Run, split: str | None = None) -> pd.DataFrame | None:
        """The stored table, summed. None if the probe has not been run."""
        return None if (per_text := run.probe_table(self.name, split)) is None else self.summed(per_text)

    def sentence(self, run: Run, split: str | None = None) -> str:
        return "" if (per_text := run.probe_table(self.name, split)) is None else self.finding(run, per_text)

    def finding(self, run: Run, per_text: pd.DataFrame) -> str:
        summed, split = self.summed(per_text), per_text.attrs["split"]
        summed.attrs = {"split": split}
        said = self.say(run, summed) if run.shows_class else ""
        return f"{said} (Measured on {split}.)" if said and split != run.split() else said


def means(*by: str, shares: tuple[str, ...] = ("swap_follow", "accuracy")) -> Callable[[pd.DataFrame], pd.DataFrame]:
    return lambda per_text: mean_over_texts(per_text, by, shares)


def matters(effect: pd.Series) -> bool:
    return effect.low > 0 and effect.value >= LEAST_EFFECT
