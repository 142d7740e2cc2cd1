"""The heads that a run can be given. A new one is a class here, and its place in HEADS."""

from labelprobe.models.heads import lab, voc
from perturbations.errors import Named

HEADS = Named("head", [lab.Lab(), voc.Voc(), voc.Answer()])
