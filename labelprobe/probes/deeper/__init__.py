"""The deeper probes, in the order that they run and are told. A new one is a file here, and its place in PROBES."""

from collections.abc import Sequence

from labelprobe.probes.deeper import ablation, attribution, knockout, linear_probe, logit_lens, onset, patching
from perturbations.errors import Named

PROBES = Named("probe", [m.PROBE for m in (attribution, patching, logit_lens, ablation, knockout, linear_probe, onset)])


def probe_names(probes: Sequence[str] | None) -> list[str]:
    names = [probes] if isinstance(probes, str) else PROBES if probes is None or "all" in probes else probes
    wanted = [name.strip().lower().replace("-", "_") for name in names]
    asked = {PROBES[name].name for name in wanted if name not in ("all", "none")}
    return [name for name in PROBES if name in asked or "all" in wanted]
