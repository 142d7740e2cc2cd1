"""Bench: a stored run as a deeper probe gets it. Tables are kept with the run, and made again only if need be."""

from functools import cached_property

import pandas as pd
import torch

from labelprobe.models.classifier import Classifier
from labelprobe.models.restoring import restore
from labelprobe.probes.bridge import Bridge
from labelprobe.probes.contrast import Contrast
from labelprobe.probes.deeper import PROBES
from labelprobe.probes.deeper.probe import ProbeOptions, Unavailable
from labelprobe.store.folder import write_atomically
from labelprobe.store.run import Run, table_bytes


class Bench:
    """Loads the run's model when first needed, in float32, since interventions look for small differences."""

    def __init__(self, run: Run, options: ProbeOptions, classifier: Classifier | None = None) -> None:
        self.run, self.options, self._given = run, options, classifier
        self.split_name = run.split(options.split)
        self.split = run.task.splits[self.split_name]
        self._no_bridge: Unavailable | None = None

    def table(self, name: str) -> pd.DataFrame:
        """A probe's table, with a row for each text."""
        probe = PROBES[name]
        if probe.needs_label and not self.run.spec.layout.shows_label:
            raise Unavailable("Its layout shows no label.")
        wanted = {"split": self.split_name, "texts": self.options.texts or probe.texts}
        wanted |= {"steps": self.options.onset_steps} if probe.needs_training else {}
        stored = self.run.probe_table(name)
        if stored is not None and stored.attrs == wanted:
            return stored
        with torch.no_grad():
            table = probe.measured(self, self.options.texts or probe.texts).reset_index(drop=True)
        table.attrs = wanted
        write_atomically(self.run.probe_path(name), table_bytes(table))
        self.run.probe_path(name).with_suffix(".skipped").unlink(missing_ok=True)
        return table

    def contrast(self, texts: int, aligned: bool = False) -> Contrast:
        return Contrast.of(self.classifier, self.split, texts, aligned)

    @cached_property
    def classifier(self) -> Classifier:
        where = self.options.model, self.options.device, self.options.trust_remote_code
        return self._given or restore(self.run, *where, dtype="float32")

    @cached_property
    def bridge(self) -> Bridge:
        if self._no_bridge is None:
            try:
                return Bridge(self.classifier, self.contrast(2).true)
            except Unavailable as reason:
                self._no_bridge = reason
        raise self._no_bridge
