"""Which attention heads carry the label."""

import pandas as pd

from labelprobe.plots.mechanism import plot_ablation
from labelprobe.probes.deeper.probe import MOST, Probe, matters, means
from labelprobe.store.run import Run
from perturbations.errors import and_list


def carrying_heads(ablation: pd.DataFrame) -> pd.Series | None:
    """The fewest top heads without which most of the label's effect is gone, where random heads leave most of it."""
    effects = ablation[ablation.measure == "label effect"]
    intact = effects[effects.chosen == "none"].iloc[0]
    if not matters(intact):
        return None
    top, random = (effects[effects.chosen == chosen].set_index("count") for chosen in ("top", "random"))
    left = top.assign(left=top.value / intact.value, random=random.value / intact.value)
    carrying = left[(left.left < MOST) & (left.random - left.left > MOST / 2)]
    return carrying.reset_index().iloc[0] if len(carrying) else None


def _say(run: Run, table: pd.DataFrame) -> str:
    effects = table[table.measure == "label effect"]
    if not matters(intact := effects[effects.chosen == "none"].iloc[0]):
        return ""
    if (found := carrying_heads(table)) is None:
        most = effects[effects.chosen == "top"].iloc[-1]
        random = effects[effects.chosen == "random"].iloc[-1]
        return (
            f"No few heads carry it: ablating the top {most['count']} leaves {most.value / intact.value:.0%} "
            f"of the effect, and as many random ones {random.value / intact.value:.0%}."
        )
    heads = f"{'heads' if found['count'] > 1 else 'head'} {and_list(found.heads.split())} (layer.head)"
    return (
        f"Ablating {heads} leaves {found.left:.0%} of the effect on other texts, "
        f"and as many random ones {found.random:.0%}."
    )


PROBE = Probe(
    "ablation",
    "Head ablation",
    "What is left of the label's effect when some attention heads are switched off. Heads are ranked by patching on "
    "half of the texts, and set to their mean at the read position. The other half measures what is left of the "
    "label's effect. Heads matter if the top ones bring it down and random ones do not.",
    measure="labelprobe.probes.head_ablation:ablation_table",
    summed=means("measure", "chosen", "count", "heads"),
    draw=plot_ablation,
    say=_say,
    needs_label=True,
)
