"""Whether the class can still be read from the text."""

import pandas as pd

from labelprobe.plots.mechanism import plot_linear_probe
from labelprobe.probes.deeper.probe import Probe, means
from labelprobe.store.run import Run


def _say(run: Run, table: pd.DataFrame) -> str:
    last = table[(table.layer == table.layer.max()) & (table.site == "read position")].set_index("model")
    own, trained = run.record.measures[run.split(run.probe_split("linear_probe"))].accuracy, last.loc["trained"]
    if trained.low <= own + 0.1 and ("pretrained" not in last.index or trained.high >= last.low["pretrained"]):
        return ""
    start = f"With no label shown, a linear probe on the last layer's read position gets {trained.value:.0%} right"
    if "pretrained" not in last.index:
        return f"{start}, and the model's own head {own:.0%}."
    lost = (
        "training has also cost some of the task"
        if trained.high < last.low["pretrained"]
        else "only the readout is lost"
    )
    return f"{start} ({last.value['pretrained']:.0%} before training), and the run's own head {own:.0%}: {lost}."


PROBE = Probe(
    "linear_probe",
    "Linear probe",
    "A ridge classifier on each layer's states, with no label in the input. A collapsed run that keeps up "
    "with the pretrained model has lost only its readout. Bands are 95% intervals over texts.",
    measure="labelprobe.probes.layer_readouts:linear_probe_table",
    summed=means("measure", "model", "site", "layer"),
    draw=plot_linear_probe,
    say=_say,
    texts=200,
)
