"""`prove`: what a marker costs."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from labelprobe.analysis.proof import Proof
from labelprobe.data.loading import load_task
from labelprobe.data.task import Task
from labelprobe.examining.examine import split_settings
from labelprobe.notices import keeping_notices, notices_so_far
from labelprobe.repairing import proving
from labelprobe.running.markers import MarkerOptions
from labelprobe.running.progress import bars
from labelprobe.scanning.reading import TICKETS
from labelprobe.spec import RunSpec
from perturbations import InputError, baseline

log = logging.getLogger("labelprobe")

PROVING_MODEL = "distilbert/distilbert-base-uncased"


@keeping_notices()
def prove(
    data: Any = None,
    *,
    model: str = PROVING_MODEL,
    marker: str | None = None,
    marker_column: str | None = None,
    served_as: str | None = None,
    eval: Any = None,
    tokens: int = proving.TRAIN_TOKENS,
    out: str | Path | None = None,
    device: str = "auto",
    progress: bool = True,
    **options: Any,
) -> Proof:
    """Train `model` briefly on the data as it is and mended, on `tokens` tokens each, and say what the marker costs.

    The marker is the scan's, unless one is named. `options` are those of `load_task`, and `seed`, `max_length`,
    `dtype` and `trust_remote_code`.
    """
    reading, settings = split_settings("prove", data, options, ("seed", "max_length", "dtype", "trust_remote_code"))
    if tokens < 1:
        raise InputError("--prove-tokens is a number of tokens above 0.")
    wanted = MarkerOptions(marker or (None if marker_column else "auto"), marker_column, served_as, eval)
    task, spec = _raw(TICKETS if data is None else data, reading), RunSpec.checked({**settings, "model": str(model)})
    marking = wanted.marking(task, baseline("lab"))
    with bars(progress) as shown:
        bar = shown.add_task("two short runs", total=1)
        proof = proving.prove(task, marking, spec, device, tokens, lambda share: shown.update(bar, completed=share))
    proof = replace(proof, set_aside=proof.split in task.made, notices=notices_so_far(*task.notices))
    if out is not None:
        log.info(f"The proof's page is {proof.write_report(Path(out).expanduser())}.")
    return proof


def _raw(data: Any, reading: dict[str, Any]) -> Task:
    return data if isinstance(data, Task) else load_task(data, **{"raw": True, **reading})
