"""The deeper probes on one run. Each table is kept in the run's folder, and computed again only for other options."""

import logging
from collections.abc import Sequence
from functools import cached_property
from time import monotonic

import pandas as pd
import torch

from labelprobe.data.task import Split
from labelprobe.models.backbone import Backbone, choose_device, choose_dtype
from labelprobe.models.classifier import Classifier
from labelprobe.models.restoring import open_model, restore
from labelprobe.models.weights import from_files, set_weights
from labelprobe.probes.activation_patching import patching_table
from labelprobe.probes.attention_blocking import knockout_table
from labelprobe.probes.bridge import Bridge
from labelprobe.probes.head_ablation import ablation_table
from labelprobe.probes.integrated_gradients import attribution_table
from labelprobe.probes.layer_readouts import lens_table, linear_probe_table
from labelprobe.probes.pairs import Pairs, Unavailable, make_pairs, require_label
from labelprobe.probes.replay import measure_at, onset_table
from labelprobe.running.job import longest_in
from labelprobe.running.progress import bars, describe, print_line
from labelprobe.store.folder import write_atomically
from labelprobe.store.probe_views import PROBES, ProbeOptions
from labelprobe.store.run import Run, table_bytes

log = logging.getLogger("labelprobe")


def probe_runs(
    runs: Sequence[Run], names: Sequence[str], options: ProbeOptions, progress: bool, given: Classifier | None = None
) -> None:
    with bars(progress) as shown:
        task = shown.add_task("", total=len(runs) * len(names))
        for at, run in enumerate(runs, start=1):
            prober, started = Prober(run, options, given), monotonic()
            for name in names:
                shown.update(task, description=f"{describe(run.record)}: {name}")
                prober.attempt(name)
                shown.advance(task)
            print_line(shown, f"[{at}/{len(runs)}] {describe(run.record)}: probed in {monotonic() - started:.0f} s")


class Prober:
    """Loads the run's model when first needed, in float32, since interventions look for small differences."""

    def __init__(self, run: Run, options: ProbeOptions, classifier: Classifier | None = None) -> None:
        self.run, self.options, self._given = run, options, classifier
        self.split_name = run.split(options.split)
        self._no_bridge: Unavailable | None = None

    def table(self, name: str) -> pd.DataFrame:
        wanted = {"split": self.split_name, "texts": self.options.texts or PROBES[name].texts}
        wanted |= {"steps": self.options.onset_steps} if name == "onset" else {}
        stored = self.run.probe_table(name)
        if stored is not None and stored.attrs == wanted:
            return stored
        with torch.no_grad():
            table = getattr(self, f"_{name}")(wanted["texts"]).reset_index(drop=True)
        table.attrs = wanted
        write_atomically(self.run.probe_path(name), table_bytes(table))
        self.run.probe_path(name).with_suffix(".skipped").unlink(missing_ok=True)
        return table

    def attempt(self, name: str) -> None:
        """Run a probe, or say and note why not. One that needs a label is passed over where none is shown."""
        try:
            if self.run.spec.layout.shows_label or not PROBES[name].needs_label:
                self.table(name)
        except Unavailable as reason:
            log.warning(f"{describe(self.run.record)}: no {name} probe. {reason}")
            write_atomically(self.run.probe_path(name).with_suffix(".skipped"), str(reason).encode())

    @cached_property
    def classifier(self) -> Classifier:
        options = self.options
        return self._given or restore(
            self.run, options.model, options.device, options.trust_remote_code, dtype="float32"
        )

    @property
    def _split(self) -> Split:
        return self.run.task.splits[self.split_name]

    @cached_property
    def _bridge(self) -> Bridge:
        if self._no_bridge is None:
            try:
                return Bridge(self.classifier, make_pairs(self.classifier, self._split, 2).true)
            except Unavailable as reason:
                self._no_bridge = reason
        raise self._no_bridge

    def _aligned_pairs(self, texts: int) -> Pairs:
        require_label(self.classifier)
        return make_pairs(self.classifier, self._split, texts, aligned=True)

    def _attribution(self, texts: int) -> pd.DataFrame:
        return attribution_table(self.classifier, self._split, texts)

    def _patching(self, texts: int) -> pd.DataFrame:
        pairs = self._aligned_pairs(texts)
        return patching_table(self._bridge, pairs)

    def _ablation(self, texts: int) -> pd.DataFrame:
        pairs = self._aligned_pairs(texts)
        return ablation_table(self._bridge, pairs, self.table("patching"))

    def _logit_lens(self, texts: int) -> pd.DataFrame:
        return lens_table(self.classifier, self._split, texts)

    def _knockout(self, texts: int) -> pd.DataFrame:
        return knockout_table(self.classifier, self._split, texts)

    def _linear_probe(self, texts: int) -> pd.DataFrame:
        return linear_probe_table(self.classifier, self.run.task.splits["train"], self._split, texts)

    def _onset(self, texts: int) -> pd.DataFrame:
        run, fitting = self.run, self.run.record.fitting
        if fitting is None:
            raise Unavailable("It was trained elsewhere, so its steps cannot be taken again.")
        pretrained = open_model(run, self.options.model, self.options.trust_remote_code)
        device = choose_device(self.options.device)
        if device.type != fitting.device:
            log.warning(f"Run {run.key} was trained on {fitting.device}, so a replay here draws other dropout masks.")
        backbone = Backbone(pretrained, device, choose_dtype(fitting.dtype, device))
        steps, prompt = min(self.options.onset_steps, fitting.steps), run.record.prompt
        with Classifier(backbone, run.spec, prompt, longest_in(run.task, prompt, pretrained)) as classifier:
            tables = [onset_table(classifier, run.task, self._split, texts, steps)]
            for step, name in {fitting.best_step: "best", fitting.steps: "last"}.items():
                if step > steps:
                    set_weights(classifier, from_files(run.checkpoint_files(name)))
                    tables.append(measure_at(classifier, self._split, texts, step))
        return pd.concat(tables)
