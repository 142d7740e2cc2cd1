"""Measurements of a model: those that every run gets, and the probes. A new probe is a file here, and a line below."""

from collections.abc import Sequence

from labelprobe.probing import (
    ablation,
    attribution,
    commitment,
    induction,
    knockout,
    linear_probe,
    logit_lens,
    onset,
    patching,
)
from perturbations.errors import Named

# In the order that they run and are told.
PROBES = Named(
    "probe",
    [
        commitment.PROBE,
        attribution.PROBE,
        patching.PROBE,
        logit_lens.PROBE,
        ablation.PROBE,
        induction.PROBE,
        knockout.PROBE,
        linear_probe.PROBE,
        onset.PROBE,
    ],
)


def probe_names(probes: Sequence[str] | None) -> list[str]:
    names = [probes] if isinstance(probes, str) else PROBES if probes is None or "all" in probes else probes
    wanted = [name.strip().lower().replace("-", "_") for name in names]
    asked = {PROBES[name].name for name in wanted if name not in ("all", "none")}
    return [name for name in PROBES if name in asked or "all" in wanted]
