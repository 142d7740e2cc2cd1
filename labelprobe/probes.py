"""One measurement of one stored run, as a result with `.table` and `.plot()`.

PyTorch loads only for those that run the model. Their tables are kept in the run's folder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, Unpack

import pandas as pd

from labelprobe.experiments.study import Study
from labelprobe.pages.rendering import data_address
from labelprobe.pages.text import attribution_html
from labelprobe.plots.style import Figure, PlotOptions
from labelprobe.probing import PROBES
from labelprobe.probing.probe import ProbeKeywords, ProbeOptions, Unavailable
from labelprobe.report.charts import PLOTS
from labelprobe.report.curves import reliability_table, repair_table
from labelprobe.report.panels import Panel, describe_scored
from labelprobe.store.run import Run, attention_table, confusion_table
from perturbations import InputError

__all__ = [
    "ProbeResult",
    "ablation",
    "alignment",
    "attention",
    "attribution",
    "commitment",
    "confusion",
    "induction",
    "knockout",
    "linear_probe",
    "logit_lens",
    "onset",
    "patching",
    "reliability",
    "repair",
]

TEXTS_SHOWN = 3


class TrainingKeywords(ProbeKeywords, total=False):
    """For the functions that train new runs."""

    progress: bool


@dataclass(frozen=True, eq=False)
class ProbeResult:
    """`table` is the measurement, `per_text` what it was summed from, and `finding` what it shows, if anything.

    `input` says what the model was given, where the layout's name would mislead.
    """

    name: str
    layout: str
    table: pd.DataFrame
    per_text: pd.DataFrame = field(default_factory=pd.DataFrame)
    finding: str = ""
    input: str = ""

    def plot(self, **options: Unpack[PlotOptions]) -> Figure:
        """The figure. `options` are `ax`, `figsize`, `title` and `style`, as for `Study.plot`."""
        table = self.table if "layout" in self.table else self.table.assign(layout=self.layout)
        return PLOTS[self.name](table.assign(input=self.input) if self.input else table, **options)

    def __repr__(self) -> str:
        return f"{self.finding}\n{self.table!r}".strip()

    def _repr_html_(self) -> str:
        tokens = attribution_html(self.per_text, self.layout, TEXTS_SHOWN) if self.name == "attribution" else ""
        image = f'<img alt="{self.name}" src="{data_address(self.plot().png(dpi=85))}">'
        return f'<p class="tex2jax_ignore mathjax_ignore">{escape(self.finding)}</p>{image}{tokens}'


def attention(run: Run, split: str | None = None, by_field: bool = False) -> ProbeResult:
    """Attention from the read position in the training layout, by layer, head and role, and if asked by field."""
    if not run.has_gold_replies(split):
        raise Unavailable("split-without-replies", split=run.split(split))
    per_text = run.table("attention", run.split(split))
    return ProbeResult("attention", run.spec.layout.name, attention_table(run, split, by_field), per_text)


def confusion(run: Run, split: str | None = None) -> ProbeResult:
    """The confusion matrix in the evaluation layout."""
    tables = confusion_table(run, split), run.predictions(split)
    return ProbeResult("confusion", run.spec.layout.name, *tables, input=describe_scored(run.spec))


def alignment(run: Run, split: str | None = None) -> ProbeResult:
    """One training input, token by token. `per_text` has the gradients and swaps, if the layout shows a label."""
    table = run.table("alignment").query("stage == 'training'").drop(columns="stage")
    per_text = run.table("label_use", run.split(split)) if run.shows_label else pd.DataFrame()
    return ProbeResult("alignment", run.spec.layout.name, table, per_text)


def commitment(run: Run, **options: Unpack[ProbeKeywords]) -> ProbeResult:
    """Where in a reply the class is settled: the label that follows 0, 25, 50, 75 and 100% of the reasoning.

    `options` are `texts`, `split`, `dtype`, `model`, `device` and `trust_remote_code`, as for `labelprobe.probe`.
    """
    return _measured("commitment", run, options)


def attribution(run: Run, **options: Unpack[ProbeKeywords]) -> ProbeResult:
    """How much each part of the input adds to the right answer, by Integrated Gradients.

    `options` are `texts`, `split`, `dtype`, `model`, `device` and `trust_remote_code`, as for `labelprobe.probe`.
    """
    return _measured("attribution", run, options)


def patching(run: Run, **options: Unpack[ProbeKeywords]) -> ProbeResult:
    """Where the label enters the read position: the effect of restoring each layer, role, head and MLP.

    `options` are `texts`, `split`, `dtype`, `model`, `device` and `trust_remote_code`, as for `labelprobe.probe`.
    """
    return _measured("patching", run, options)


def logit_lens(run: Run, **options: Unpack[ProbeKeywords]) -> ProbeResult:
    """What the model would answer after each layer, with the true label shown, a wrong one and none.

    `options` are `texts`, `split`, `dtype`, `model`, `device` and `trust_remote_code`, as for `labelprobe.probe`.
    """
    return _measured("logit_lens", run, options)


def ablation(run: Run, **options: Unpack[ProbeKeywords]) -> ProbeResult:
    """What is left of the label's effect without the heads that patching ranks highest, and without random ones.

    `options` are `texts`, `split`, `dtype`, `model`, `device` and `trust_remote_code`, as for `labelprobe.probe`.
    """
    return _measured("ablation", run, options)


def induction(run: Run, **options: Unpack[ProbeKeywords]) -> ProbeResult:
    """Whether the heads that copy the label are induction heads, and what each set does for in-context learning.

    `options` are `texts`, `split`, `shots`, `heads`, `dtype`, `model`, `device` and `trust_remote_code`, as for
    `labelprobe.probe`.
    """
    return _measured("induction", run, options)


def knockout(run: Run, **options: Unpack[ProbeKeywords]) -> ProbeResult:
    """How many texts still follow a swapped label when attention to it is blocked from each layer on.

    `options` are `texts`, `split`, `dtype`, `model`, `device` and `trust_remote_code`, as for `labelprobe.probe`.
    """
    return _measured("knockout", run, options)


def linear_probe(run: Run, **options: Unpack[ProbeKeywords]) -> ProbeResult:
    """How well a ridge classifier reads the class from each layer with no label shown, before and after training.

    `options` are `texts`, `split`, `dtype`, `model`, `device` and `trust_remote_code`, as for `labelprobe.probe`.
    """
    return _measured("linear_probe", run, options)


def onset(run: Run, **options: Unpack[ProbeKeywords]) -> ProbeResult:
    """Accuracy, attention to the label and swap follow over the run's first steps, which are taken again.

    `options` are `texts`, `split`, `onset_steps`, `model`, `device` and `trust_remote_code`, as for `labelprobe.probe`.
    """
    return _measured("onset", run, options)


def reliability(
    run: Run, values: Sequence[float] = (0, 0.5, 0.9, 1), **options: Unpack[TrainingKeywords]
) -> ProbeResult:
    """Train the run's layout with the label right with each probability in `values`: score against `leak_bits`.

    `options` are `model`, `device`, `trust_remote_code` and `progress`, as for `labelprobe.probe`.
    """
    if not any(0 < value < 1 for value in values):
        raise InputError("Give at least one reliability between 0 and 1.")
    tables = (reliability_table(panel, through=run) for panel in _followed_up(run, reliability=values, **options))
    return ProbeResult("reliability", run.spec.layout.name, pd.concat(tables))


def repair(run: Run, **options: Unpack[TrainingKeywords]) -> ProbeResult:
    """Train the smallest change that the verdict clears, and give the score before and after.

    `options` are `model`, `device`, `trust_remote_code` and `progress`, as for `labelprobe.probe`.
    """
    tables = (repair_table(panel, run) for panel in _followed_up(run, repair=True, **options))
    return ProbeResult("repair", run.spec.layout.name, pd.concat(tables))


def _measured(name: str, run: Run, options: ProbeKeywords) -> ProbeResult:
    from labelprobe.probing.bench import Bench

    probe = PROBES[name]
    per_text = Bench(run, ProbeOptions.checked(options)).table(probe)
    return ProbeResult(name, run.spec.layout.name, probe.summarize(per_text), per_text, probe.finding(run, per_text))


def _followed_up(run: Run, **options: Any) -> list[Panel]:
    from labelprobe.experiments.probe import probe

    out = run.folder.parents[1]
    study = probe(out, where={"run": run.key}, **options)
    wanted = run.record.condition("layout", "read_at")
    return Study(out, {r.key for r in study.runs if r.record.condition("layout", "read_at") == wanted}).panels
