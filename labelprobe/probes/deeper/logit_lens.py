"""In which layer the answer is formed."""

import pandas as pd

from labelprobe.plots.mechanism import plot_logit_lens
from labelprobe.probes.deeper.probe import MOST, Probe, means
from labelprobe.store.run import Run


def _say(run: Run, table: pd.DataFrame) -> str:
    right = table[table.measure == "accuracy"].pivot(index="layer", columns="shown", values="value")
    gap = right["true label"] - right["wrong label"]
    if gap.iloc[-1] < MOST:
        return ""
    settled = (gap >= MOST * gap.iloc[-1])[::-1].cummin()
    if (first := settled[settled].index.min()) == 0:
        return "The lens reads the label off the embedding, before any layer."
    return f"The lens shows the label deciding the answer after {first} of {gap.index[-1]} layers."


PROBE = Probe(
    "logit_lens",
    "Logit lens",
    "What the model would answer if it stopped early: its own head, applied to the read position after each layer. "
    "Where the lines for the true and the wrong label part, the label has begun to decide the answer. Bands are 95% "
    "intervals over texts.",
    measure="labelprobe.probes.layer_readouts:lens_table",
    summed=means("measure", "shown", "layer"),
    draw=plot_logit_lens,
    say=_say,
    texts=40,
)
