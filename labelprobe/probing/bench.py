"""Bench: a stored run as a probe gets it. Tables are kept with the run, and made again only if need be."""

from functools import cached_property
from pathlib import Path

import pandas as pd
import torch

from labelprobe.encoding.marking import run_marking
from labelprobe.models.backbone import find_layers
from labelprobe.models.classifier import Classifier, restore
from labelprobe.probing.bridge import Bridge
from labelprobe.probing.contrast import Contrast
from labelprobe.probing.probe import Probe, ProbeOptions, Unavailable
from labelprobe.spec import digest
from labelprobe.store.folder import write_atomically
from labelprobe.store.migrate import is_outdated_probe
from labelprobe.store.record import FORMAT, read_table, table_bytes
from labelprobe.store.run import Run


class Bench:
    """Loads the run's model when first needed, in the dtype that it was trained in unless the options give one."""

    def __init__(self, run: Run, options: ProbeOptions, classifier: Classifier | None = None) -> None:
        self.run, self.options, self._given = run, options, classifier
        usable = (name for name in (run.split(), *run.record.measures) if run.has_gold_replies(name))
        self.split_name = run.split(options.split or next(usable, None))
        self.split = run.task.splits[self.split_name]
        self._no_bridge: Unavailable | None = None

    def table(self, probe: Probe) -> pd.DataFrame:
        """A probe's table, with a row for each text."""
        name, texts = probe.name, self.options.texts or probe.texts
        if probe.needs_label and not self.run.shows_class:
            raise Unavailable("no-label-to-swap")
        if not self.run.has_gold_replies(self.split_name):
            raise Unavailable("split-without-replies", split=self.split_name)
        wanted = {"split": self.split_name, "texts": texts} | probe.settings(self.options)
        wanted |= {"dtype": self.options.dtype} if self.options.dtype else {}
        stored = self.run.probe_files(name)
        for path, options in stored.items():
            if wanted.items() <= options.items() and not is_outdated_probe(options, self.run.spec.layout):
                return read_table(path)
        with torch.no_grad():
            table = probe.measure(self, texts).reset_index(drop=True)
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

    def require_plain_positions(self) -> None:
        """For probes that edit all of an input's positions, in one stack of layers."""
        if self.run.record.prompt.architecture.has_target:
            raise Unavailable("two-stacks")
        if self.classifier.backbone.virtual_tokens:
            raise Unavailable("virtual-tokens")

    @cached_property
    def classifier(self) -> Classifier:
        if self._given:
            return self._given
        where = self.options.model, self.options.device, self.options.trust_remote_code
        classifier = restore(self.run, *where, dtype=self.options.dtype or "", borrows=True)
        classifier.marking = run_marking(self.run.record.marking, self.run.task)
        return classifier

    @cached_property
    def layers(self) -> torch.nn.ModuleList:
        if (layers := find_layers(self.classifier.backbone.model)) is None:
            raise Unavailable("no-stack-of-layers")
        return layers

    @cached_property
    def bridge(self) -> Bridge:
        self.require_plain_positions()
        if self._no_bridge is None:
            try:
                return Bridge(self.classifier, self.contrast(2))
            except Unavailable as reason:
                self._no_bridge = reason
        raise self._no_bridge
