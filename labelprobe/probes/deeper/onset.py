"""When in training the shortcut sets in."""

import pandas as pd

from labelprobe.plots.mechanism import plot_onset
from labelprobe.probes.deeper.probe import MOST, Probe, means
from labelprobe.store.run import Run


def _say(run: Run, table: pd.DataFrame) -> str:
    follows = table[table.measure == "swap_follow"].set_index("step").value.sort_index()
    if follows.empty or follows.iloc[-1] < MOST:
        return ""
    held = (follows >= MOST)[::-1].cummin()[::-1]
    step = held.idxmax()
    if step == 0:
        return f"The pretrained model follows a swap on {follows.iloc[0]:.0%} of texts before any step."
    return (
        f"Most texts follow a swap from step {step} on; at step {follows.index[follows.index < step][-1]} they did not."
    )


PROBE = Probe(
    "onset",
    "Onset",
    "The run's first steps, taken again, and its stored checkpoints. Where swap follow rises and accuracy without the "
    "label does not, the model is learning to follow the label and not the text. Bands are 95% intervals over texts.",
    measure="labelprobe.probes.replay:onset_table",
    summed=means("measure", "step"),
    draw=plot_onset,
    say=_say,
    needs_training=True,
)
