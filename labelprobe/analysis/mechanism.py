"""How a run uses its label, in sentences computed from the deeper probes."""

import pandas as pd

from labelprobe.analysis.panels import Panel, Variant
from labelprobe.analysis.progression import score_with_interval
from labelprobe.probes.deeper import PROBES
from labelprobe.store.run import Run

REPAIRED = "-repaired"


def mechanism(run: Run) -> list[str]:
    """A sentence for each probe that has been run and has something to say."""
    return [text for probe in PROBES.values() if (text := probe.sentence(run))]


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
