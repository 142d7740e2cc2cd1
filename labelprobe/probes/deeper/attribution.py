"""What the prediction rests on."""

import pandas as pd

from labelprobe.plots.mechanism import plot_attribution
from labelprobe.probes.deeper.probe import Probe, means
from labelprobe.store.run import Run


def _by_role(tokens: pd.DataFrame) -> pd.DataFrame:
    """Texts whose attributions do not add up stay in, and `incomplete` counts them."""
    sums = tokens.groupby(["row", "role"], sort=False).value.sum().reset_index()
    sizes = sums.value.abs()
    shares = sums.assign(value=sizes / sizes.groupby(sums.row).transform("sum"), measure="share")
    table = means("measure", "role")(pd.concat([sums.assign(measure="log-odds"), shares]))
    if "field" in tokens and tokens.field[tokens.field != ""].nunique() > 1:
        table = pd.concat([table.assign(field=""), _by_field(tokens)], ignore_index=True)
    return table.assign(incomplete=tokens.row[~tokens.complete].nunique())


def _by_field(tokens: pd.DataFrame) -> pd.DataFrame:
    sizes = tokens.groupby(["row", "role", "field"], sort=False).value.sum().abs()
    shares = (sizes / sizes.groupby("row").transform("sum")).reset_index().assign(measure="share by field")
    return means("measure", "role", "field")(shares[shares.field != ""])


def _say(run: Run, table: pd.DataFrame) -> str:
    shares = table[table.measure == "share"].set_index("role")
    if not {"label", "text"} <= set(shares.index):
        return ""
    incomplete, texts = shares.incomplete.iloc[0], shares.texts.max()
    doubt = f"; on {incomplete} of {texts} texts the attributions do not add up" if incomplete else ""
    label, text = shares.value["label"], shares.value["text"]
    return f"The label gets {label:.0%} of the attribution, the text {text:.0%} and the fixed words the rest{doubt}."


PROBE = Probe(
    "attribution",
    "Attribution",
    "How much each part of the input adds to the right answer. It is measured as Integrated Gradients of that class's "
    "log-odds (the logarithm of its odds), with the true label shown, summed by role. Fixed words get a share, since "
    "the model needs them to answer at all. Lines are 95% intervals over texts. A text is incomplete if its "
    "attributions miss their total by over 5% at the most steps.",
    measure="labelprobe.probes.integrated_gradients:attribution_table",
    summed=_by_role,
    draw=plot_attribution,
    say=_say,
    texts=10,
)
