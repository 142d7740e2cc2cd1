"""Bench: a stored run as a deeper probe gets it. Tables are kept with the run, and made again only if need be."""

from functools import cached_property
from pathlib import Path

import pandas as pd
import torch

from labelprobe.encoding.marking import run_marking
from labelprobe.models.classifier import Classifier, restore
from labelprobe.probes.bridge import Bridge
from labelprobe.probes.contrast import Contrast
from labelprobe.probes.deeper import PROBES
from labelprobe.probes.deeper.probe import ProbeOptions, Unavailable
from labelprobe.spec import digest
from labelprobe.store.folder import write_atomically
from labelprobe.store.record import FORMAT, read_table, table_bytes
from labelprobe.store.run import Run


class Bench:
    """Loads the run's model when first needed, in float32, since interventions look for small differences."""

    def __init__(self, run: Run, options: ProbeOptions, classifier: Classifier | None = None) -> None:
        self.run, self.options, self._given = run, options, classifier
        self.split_name = run.split(options.split)
        self.split = run.task.splits[self.split_name]
        self.swaps = run.shows_class
        self._no_bridge: Unavailable | None = None

    def table(self, name: str) -> pd.DataFrame:
        """A probe's table, with a row for each text."""
        probe = PROBES[name]
        if probe.needs_label and not self.swaps:
            raise Unavailable("Its layout shows no label, or only a {random} one.")
        wanted = {"split": self.split_name, "texts": self.options.texts or probe.texts}
        wanted |= {"steps": self.options.onset_steps} if probe.needs_training else {}
        stored = self.run.probe_files(name)
        for path, options in stored.items():
            if wanted.items() <= options.items() and not self.run.is_outdated(options):
                return read_table(path)
        with torch.no_grad():
            table = probe.measured(self, self.options.texts or probe.texts).reset_index(drop=True)
        table.attrs = wanted | {"format": FORMAT}
        stem = f"{name}.{digest(table.attrs)[:8]}" if stored else name
        write_atomically(self.run.folder / "probes" / f"{stem}.parquet", table_bytes(table))
        self.skipped(name).unlink(missing_ok=True)
        return table

    def skipped(self, name: str) -> Path:
        """The file that says why a probe could not be run."""
        return self.run.folder / "probes" / f"{name}.skipped"

    def contrast(self, texts: int, aligned: bool = False) -> Contrast:
        return Contrast.of(self.classifier, self.split, texts, aligned)

    @cached_property
    def classifier(self) -> Classifier:
        if self._given:
            return self._given
        where = self.options.model, self.options.device, self.options.trust_remote_code
        classifier = restore(self.run, *where, dtype="float32")
        classifier.marking = run_marking(self.run.record.marking, self.run.task)
        return classifier

    @cached_property
    def bridge(self) -> Bridge:
        if self._no_bridge is None:
            try:
                return Bridge(self.classifier, self.contrast(2))
            except Unavailable as reason:
                self._no_bridge = reason
        raise self._no_bridge
