"""Probe: a measurement of a stored run, with all that the commands and the report need of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import pandas as pd
from pydantic import Field

from labelprobe.data.metrics import mean_over_texts
from labelprobe.notices import Notice
from labelprobe.plots.style import Figure
from labelprobe.spec import Settings
from labelprobe.store.run import Run
from perturbations import InputError, Role

if TYPE_CHECKING:
    from labelprobe.probing.bench import Bench

LEAST_EFFECT = 1.0  # In log-odds. Shares of anything smaller are shares of noise.
MOST = 0.5  # What a sentence means by the word.
MOST_HEADS = 16  # That are ablated together.

HeadPlace = tuple[int, int]  # A layer, and a head in it.


class Unavailable(InputError):
    """A probe does not apply to this run or this model. The others may. It is made as its `notice` is."""

    def __init__(self, code: str, /, **values: Any) -> None:
        self.notice = Notice(code, **values)
        super().__init__(self.notice)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Unavailable, self.notice.code, **self.notice.values), ()


class ProbeKeywords(TypedDict, total=False):
    """ProbeOptions as keyword arguments. `labelprobe.probe` says what each does."""

    texts: int | None
    split: str | None
    onset_steps: int
    shots: int | None
    heads: int | None
    dtype: Literal["float32", "bfloat16"] | None
    model: str | None
    device: str
    trust_remote_code: bool


class ProbeOptions(Settings):
    texts: int | None = Field(default=None, gt=0)
    split: str | None = None
    onset_steps: int = Field(default=32, gt=0)
    shots: int | None = Field(default=None, gt=0)
    heads: int | None = Field(default=None, gt=0, le=MOST_HEADS)
    dtype: Literal["float32", "bfloat16"] | None = None
    model: str | None = None
    device: str = "auto"
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Probe:
    """`measure` takes a Bench and a number of texts, by default `texts`, and gives a `value` for each `row`.

    It is called with gradients off, and imports PyTorch itself, since the report draws stored tables without that.
    `summarize` turns its table into means with intervals, which `draw` plots and `describe` puts in a sentence, or
    in none. `settings` gives the options, besides the texts, that its table depends on.
    """

    name: str
    heading: str
    caption: str
    measure: Callable[["Bench", int], pd.DataFrame]
    summarize: Callable[[pd.DataFrame], pd.DataFrame]
    draw: Callable[..., Figure]
    describe: Callable[[Run, pd.DataFrame], str]
    texts: int = 20
    needs_label: bool = False
    needs_reply: bool = False
    needs_training: bool = False
    settings: Callable[[ProbeOptions], dict[str, Any]] = lambda _: {}

    def applies(self, run: Run) -> bool:
        """Whether the run has what this probe is about. If not, it is passed over in silence."""
        return (run.shows_label or not self.needs_label) and (run.record.prompt.has_reply or not self.needs_reply)

    def view(self, run: Run, split: str | None = None) -> pd.DataFrame | None:
        """The stored table's summary. None if the probe has not been run."""
        return None if (per_text := run.probe_table(self.name, split)) is None else self.summarize(per_text)

    def sentence(self, run: Run) -> str:
        return "" if (per_text := run.probe_table(self.name)) is None else self.finding(run, per_text)

    def finding(self, run: Run, per_text: pd.DataFrame) -> str:
        summary, split = self.summarize(per_text), per_text.attrs["split"]
        summary.attrs = {"split": split}
        sentence = self.describe(run, summary) if run.shows_class else ""
        return f"{sentence} (Measured on {split}.)" if sentence and split != run.split() else sentence


def means(*by: str) -> Callable[[pd.DataFrame], pd.DataFrame]:
    return lambda per_text: mean_over_texts(per_text, by, shares=("swap_follow", "accuracy", "agreement"))


def label_role(run: Run) -> Role:
    """The role of the tokens that show the class: a label or a marker, or else the reasoning of a reply."""
    return Role.LABEL if run.record.marking else run.record.prompt.carrier


def label_noun(run: Run) -> str:
    """What a sentence calls those tokens."""
    return "marker" if run.record.marking else "reasoning" if label_role(run) is Role.REPLY else "label"


def matters(effect: pd.Series) -> bool:
    return effect.low > 0 and effect.value >= LEAST_EFFECT
