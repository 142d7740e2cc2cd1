"""Whether attention to the label is the cause."""

import pandas as pd

from labelprobe.plots.mechanism import plot_knockout
from labelprobe.probes.deeper.probe import MOST, Probe, means
from labelprobe.store.run import Run


def _say(run: Run, table: pd.DataFrame) -> str:
    follows = table[table.measure == "swap_follow"].set_index("from_layer").value
    if follows.empty or (intact := follows.iloc[-1]) < MOST:
        return ""
    stopped = follows[follows <= MOST * intact]
    if stopped.empty:
        return (
            f"With all attention to the label blocked, {follows.iloc[0]:.0%} of texts still follow a swap, "
            "so the shortcut does not need attention."
        )
    everywhere = f", and in all layers to {follows.iloc[0]:.0%}" if follows.iloc[0] != stopped.iloc[-1] else ""
    return (
        f"Blocking attention to the label from layer {stopped.index[-1]} on cuts swap follow from {intact:.0%} to "
        f"{stopped.iloc[-1]:.0%}{everywhere}."
    )


PROBE = Probe(
    "knockout",
    "Blocked attention",
    "No token may attend to the label from the given layer on. The line is the share of texts that still follow a "
    "swapped label. Bands are 95% intervals over texts.",
    measure="labelprobe.probes.attention_blocking:knockout_table",
    summed=means("measure", "from_layer"),
    draw=plot_knockout,
    say=_say,
    needs_label=True,
)
