"""Whether the class can still be read from the text."""

import pandas as pd

from labelprobe.plots.mechanism import plot_linear_probe
from labelprobe.probes.deeper.probe import Probe, means
from labelprobe.store.run import Run

MARGIN = 0.05  # Of accuracy.
LEAST_LEAD = 0.1  # Over the run's own head.


def _summed(per_text: pd.DataFrame) -> pd.DataFrame:
    """The trained model's rows also get their paired difference from the pretrained model's."""
    table = means("measure", "model", "site", "layer")(per_text)
    right = per_text.pivot(index=["site", "layer", "row"], columns="model", values="value")
    if "pretrained" not in right:
        return table
    changes = (right.trained - right.pretrained).groupby(["site", "layer"]).apply(_paired_interval).unstack()
    return table.merge(changes.assign(model="trained").reset_index(), how="left")


def _paired_interval(changes: pd.Series) -> pd.Series:
    """Agresti and Min's 95% interval. Unlike a bootstrap's, it has a width where all of a few texts agree."""
    gained, lost, texts = (changes > 0).sum() + 0.5, (changes < 0).sum() + 0.5, len(changes) + 2
    middle, half = (gained - lost) / texts, 1.96 * (gained + lost - (gained - lost) ** 2 / texts) ** 0.5 / texts
    return pd.Series({"change": changes.mean(), "change_low": middle - half, "change_high": middle + half})


def _say(run: Run, table: pd.DataFrame) -> str:
    last = table[(table.layer == table.layer.max()) & (table.site == "read position")].set_index("model")
    own, trained = run.record.measures[table.attrs["split"]].accuracy, last.loc["trained"]
    readable = trained.low > own + LEAST_LEAD
    start = f"With no label shown, a linear probe on the last layer's read position gets {trained.value:.0%} right"
    if "pretrained" not in last.index:
        return f"{start}, and the model's own head {own:.0%}." if readable else ""
    if not readable and trained.change_high >= 0:
        return ""
    change = f"{100 * trained.change_low:+.0f} to {100 * trained.change_high:+.0f} points on the same texts"
    if readable and trained.change_low > -MARGIN:
        lost = f"only the readout is lost, as the probe has lost under {100 * MARGIN:.0f} points"
    elif trained.change_high < 0:
        lost = "training has also cost some of the task"
    else:
        lost = f"it cannot be told whether the probe has lost {100 * MARGIN:.0f} points or more; try more --texts"
    start += f" ({last.value['pretrained']:.0%} before training)"
    return f"{start}, and the run's own head {own:.0%}: {lost} ({change})."


PROBE = Probe(
    "linear_probe",
    "Linear probe",
    "How well a simple classifier (ridge) can read the class from each layer's states, with no label in the input, "
    "before and after training. Bands are 95% intervals over texts.",
    measure="labelprobe.probes.layer_readouts:linear_probe_table",
    summed=_summed,
    draw=plot_linear_probe,
    say=_say,
    texts=200,
)
