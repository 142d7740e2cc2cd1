"""Where the label enters the read position."""

import pandas as pd

from labelprobe.plots.mechanism import plot_patching
from labelprobe.probes.deeper.probe import MOST, Probe, matters, means
from labelprobe.store.run import Run


def _say(run: Run, table: pd.DataFrame) -> str:
    whole = table[table.layer.isna()].set_index("part")
    total = whole.loc["label"]
    if not matters(total):
        return f"Swapping the label moves the log-odds by {total.value:.2f}, so there is no effect to trace."
    share = whole.value / total.value
    start = f"Swapping the label moves the log-odds by {total.value:.1f}."
    if run.record.verdict.route == "self":
        return (
            f"{start} The read position is the label: with attention held still, its own embedding gives "
            f"{share['embedding and MLPs']:.0%} of that ({share['direct path']:.0%} without the MLPs too), "
            f"and the heads alone give {share['all heads']:.0%}."
        )
    at_label = table[(table.part == "residual") & (table.role == "label")].set_index("layer").value / total.value
    gone = at_label.index[at_label < MOST]
    moved = f"; most of it has left the label's position once layer {gone[0] - 1} has run" if len(gone) else ""
    return f"{start} It reaches the read position through attention{moved}."


PROBE = Probe(
    "patching",
    "Activation patching",
    "The model is shown a wrong label, and one part of its pass is put back as it was with the true label. Red parts "
    "move the prediction towards the true label. The residual stream is a token's state between layers, and an MLP "
    "the part of a layer that works on one token. Layouts share each scale.",
    measure="labelprobe.probes.activation_patching:patching_table",
    summed=lambda table: means("part", "layer", "head", "role")(table).astype({"layer": "Int64", "head": "Int64"}),
    draw=plot_patching,
    say=_say,
    needs_label=True,
)
