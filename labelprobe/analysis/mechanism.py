"""How a run uses its label, in sentences computed from the deeper probes."""

from collections.abc import Callable

import pandas as pd

from labelprobe.analysis.naming import and_list
from labelprobe.analysis.panels import Panel, Variant
from labelprobe.analysis.progression import score_with_interval
from labelprobe.store.probe_views import probe_view
from labelprobe.store.run import Run

REPAIRED = "-repaired"
LEAST_EFFECT = 1.0  # In log-odds. Shares of anything smaller are shares of noise.
MOST = 0.5


def mechanism(run: Run) -> list[str]:
    """A sentence for each probe that has been run and has something to say."""
    return [text for name in WRITERS if (text := sentence(run, name))]


def sentence(run: Run, probe: str) -> str:
    table = probe_view(run, probe) if run.spec.layout.shows_label else None
    return "" if table is None else WRITERS[probe](run, table)


def carrying_heads(ablation: pd.DataFrame) -> pd.Series | None:
    """The fewest top heads without which most of the label's effect is gone, where random heads leave most of it."""
    effects = ablation[ablation.measure == "label effect"]
    intact = effects[effects.chosen == "none"].iloc[0]
    if not _matters(intact):
        return None
    top, random = (effects[effects.chosen == chosen].set_index("count") for chosen in ("top", "random"))
    left = top.assign(left=top.value / intact.value, random=random.value / intact.value)
    carrying = left[(left.left < MOST) & (left.random - left.left > MOST / 2)]
    return carrying.reset_index().iloc[0] if len(carrying) else None


def repair_table(panel: Panel) -> pd.DataFrame:
    """Each repaired layout, before and after."""
    by_name, rows = {variant.runs[0].spec.layout.name: variant for variant in reversed(panel.variants)}, []
    for name, before in reversed(by_name.items()):
        if after := by_name.get(name + REPAIRED):
            change = "read at the label" if after.runs[0].spec.layout.shows_label else "drop the label"
            rows += [
                {"layout": name, "change": change, "stage": stage, **_repair_row(variant)}
                for stage, variant in (("before", before), ("after", after))
            ]
    return pd.DataFrame(rows)


def _repair_row(variant: Variant) -> dict[str, object]:
    return {"verdict": variant.verdict, **score_with_interval(variant), "outcome": variant.outcome}


def _matters(effect: pd.Series) -> bool:
    return effect.low > 0 and effect.value >= LEAST_EFFECT


def _attribution(run: Run, table: pd.DataFrame) -> str:
    shares = table[table.measure == "share"].set_index("role")
    if not {"label", "text"} <= set(shares.index):
        return ""
    incomplete, texts = shares.incomplete.iloc[0], shares.texts.max()
    doubt = f"; on {incomplete} of {texts} texts the attributions do not add up" if incomplete else ""
    label, text = shares.value["label"], shares.value["text"]
    return f"The label gets {label:.0%} of the attribution, the text {text:.0%} and the fixed words the rest{doubt}."


def _patching(run: Run, table: pd.DataFrame) -> str:
    whole = table[table.layer.isna()].set_index("part")
    total = whole.loc["label"]
    if not _matters(total):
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


def _ablation(run: Run, table: pd.DataFrame) -> str:
    effects = table[table.measure == "label effect"]
    if not _matters(intact := effects[effects.chosen == "none"].iloc[0]):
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


def _knockout(run: Run, table: pd.DataFrame) -> str:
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


def _lens(run: Run, table: pd.DataFrame) -> str:
    right = table[table.measure == "accuracy"].pivot(index="layer", columns="shown", values="value")
    gap = right["true label"] - right["wrong label"]
    if gap.iloc[-1] < MOST:
        return ""
    settled = (gap >= MOST * gap.iloc[-1])[::-1].cummin()
    if (first := settled[settled].index.min()) == 0:
        return "The lens reads the label off the embedding, before any layer."
    return f"The lens shows the label deciding the answer after {first} of {gap.index[-1]} layers."


def _linear_probe(run: Run, table: pd.DataFrame) -> str:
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


def _onset(run: Run, table: pd.DataFrame) -> str:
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


WRITERS: dict[str, Callable[[Run, pd.DataFrame], str]] = {
    "attribution": _attribution,
    "patching": _patching,
    "ablation": _ablation,
    "knockout": _knockout,
    "logit_lens": _lens,
    "linear_probe": _linear_probe,
    "onset": _onset,
}
