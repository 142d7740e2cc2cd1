"""How a run uses its label, in sentences computed from the deeper probes."""

import pandas as pd

from labelprobe.analysis.panels import Panel, Variant
from labelprobe.analysis.plain_names import REPAIRED
from labelprobe.analysis.progression import score_with_interval
from labelprobe.probes.deeper import PROBES
from labelprobe.store.run import Run

__all__ = ["REPAIRED", "mechanism", "repair_table"]


def mechanism(run: Run) -> list[str]:
    """A sentence for each probe that has been run and has something to say."""
    said = [text for probe in PROBES.values() if (text := probe.sentence(run))]
    return [text.replace("label", "marker") for text in said] if run.record.marking else said


def repair_table(panel: Panel, through: Run | None = None) -> pd.DataFrame:
    """Each repaired layout, before and after. With `through`, only that run's."""
    rows = []
    for before in panel.variants:
        spec = before.runs[0].spec
        if before.verdict != "leak" or (through and through.key not in {run.key for run in before.runs}):
            continue
        repairs = {
            "read at the label" if own.shows_label else "drop the label": variant
            for variant in panel.variants
            if (own := variant.runs[0].spec.layout).name == spec.layout.name + REPAIRED
            and (spec.read_at == "last" or not own.shows_label)
        }
        if repairs:
            change = "read at the label" if "read at the label" in repairs else "drop the label"
            rows += [
                {"layout": before.name, "change": change, "stage": stage, **_repair_row(variant)}
                for stage, variant in (("before", before), ("after", repairs[change]))
            ]
    return pd.DataFrame(rows)


def _repair_row(variant: Variant) -> dict[str, object]:
    return {"verdict": variant.verdict, **score_with_interval(variant), "outcome": variant.outcome}
