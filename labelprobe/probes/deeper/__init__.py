"""The deeper probes, in the order that they run and are told. A new one is a file here, and its place in PROBES."""

from labelprobe.probes.deeper import ablation, attribution, knockout, linear_probe, logit_lens, onset, patching
from perturbations.errors import Named

PROBES = Named("probe", [m.PROBE for m in (attribution, patching, logit_lens, ablation, knockout, linear_probe, onset)])
