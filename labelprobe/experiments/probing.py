"""The deeper probes on several runs, with progress."""

import logging
from collections.abc import Sequence
from time import monotonic

from labelprobe.experiments.progress import bars, describe, print_line
from labelprobe.models.classifier import Classifier
from labelprobe.probes.bench import Bench
from labelprobe.probes.deeper import PROBES
from labelprobe.probes.deeper.probe import ProbeOptions, Unavailable
from labelprobe.store.folder import write_atomically
from labelprobe.store.run import Run

log = logging.getLogger("labelprobe")


def probe_runs(
    runs: Sequence[Run], names: Sequence[str], options: ProbeOptions, progress: bool, given: Classifier | None = None
) -> None:
    with bars(progress) as shown:
        task = shown.add_task("", total=len(runs) * len(names))
        for at, run in enumerate(runs, start=1):
            bench, started = Bench(run, options, given), monotonic()
            for name in names:
                shown.update(task, description=f"{describe(run.record)}: {name}")
                _attempt(bench, name)
                shown.advance(task)
            print_line(shown, f"[{at}/{len(runs)}] {describe(run.record)}: probed in {monotonic() - started:.0f} s")


def _attempt(bench: Bench, name: str) -> None:
    """Run a probe, or say and note why not. One that needs a label is passed over where none is shown."""
    try:
        if bench.run.shows_label or not PROBES[name].needs_label:
            bench.table(name)
    except Unavailable as reason:
        log.warning(f"{describe(bench.run.record)}: no {name} probe. {reason}")
        write_atomically(bench.skipped(name), str(reason).encode())
