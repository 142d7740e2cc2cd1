"""A fit's course in TensorBoard: its loss at each step, and at each validation how far it leans on the label."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from labelprobe.data.splits import stratified_rows
from labelprobe.data.task import Task
from labelprobe.models.classifier import Classifier
from perturbations import InputError
from perturbations.errors import option

Log = Callable[[int, dict[str, float]], None]


def check_logger(name: str) -> None:
    if name != "tensorboard":
        raise InputError(f'There is no logger "{name}". Give {option("report_to", "tensorboard")}.')
    if not find_spec("tensorboard"):
        raise InputError(f"{option('report_to', name)} needs TensorBoard. Install it with: pip install tensorboard")


@contextmanager
def tensorboard_log(folder: Path, classifier: Classifier, task: Task, first_step: int) -> Iterator[Log]:
    """A function for `Fit.run`. What an interrupted fit logged after its checkpoint at `first_step` is dropped."""
    from torch.utils.tensorboard import SummaryWriter

    from labelprobe.probing.gauge import Gauge

    validation, gauge = task.splits["validation"], None
    if classifier.marking or classifier.spec.layout.shows_label:
        gauge = Gauge(
            classifier, validation.take(stratified_rows(validation, classifier.spec.probe_rows)), task.classes
        )

    with SummaryWriter(str(folder), purge_step=first_step + 1 if first_step else 0) as writer:

        def log(step: int, values: dict[str, float]) -> None:
            if gauge and (not values or "validation/macro_f1" in values):
                values = values | {f"labelprobe/{name}": value for name, value in gauge.measure().items()}
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        if not first_step:
            log(0, {})
        yield log
