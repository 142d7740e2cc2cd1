"""What an output folder has settled already, so that the same command goes on where it left off."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from labelprobe.data.task import Task
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.experiments.plan import Planned
from labelprobe.models.methods import METHODS
from labelprobe.spec import RunSpec
from labelprobe.store.folder import MARKER, Folder
from labelprobe.store.record import Plan, Record
from perturbations.errors import listing

log = logging.getLogger("labelprobe")


class Begun:
    """`machine_dtype` asks the machine what `auto` stands for. Without it, as in a dry run, it is not asked.

    `dtypes` has the answers by model revision, and the folder must be given them before anything trains.
    """

    def __init__(self, out: str | Path, machine_dtype: Callable[[Mapping[str, bool]], str] | None = None) -> None:
        self.out, self.machine_dtype = out, machine_dtype
        folder = Folder(out) if (Path(out).expanduser() / MARKER).is_file() else None
        self.records = [run.record for run in folder.runs()] if folder else []
        self.dtypes = dict(folder.about().dtypes) if folder else {}
        self.has_trained = any(record.fitting for record in self.records) or bool(folder and folder.has_checkpoints())

    def task(self, task: Task) -> Task:
        """The rows as the folder's runs have them."""
        stored = {record.data.fingerprint for record in self.records}
        kept = next((version for version in task.versions if version.fingerprint in stored), task)
        if kept is task:
            return task
        notice = (
            f"{self.out} holds runs for which an earlier labelprobe read or split {task.name} another way, and that "
            "way is kept. Give a new --out for the present one, which keeps near copies on one side and reads pairs."
        )
        return replace(kept, name=task.name, notices=(*kept.notices, notice))

    def specs(self, specs: Sequence[RunSpec]) -> list[RunSpec]:
        """A key says `auto` for the folder's own type, which is float32 in a new folder. Another type is spelt out."""
        models = {spec.model: spec.trust_remote_code for spec in specs if _is_open(spec)}
        revisions = {name: open_pretrained(name, trusted).revision for name, trusted in models.items()}
        new = {name: trusted for name, trusted in models.items() if revisions[name] not in self.dtypes}
        # In a folder whose `auto` is bfloat16, a model that joins must not take that type unchecked.
        rounded = auto_dtype(self.records) == "bfloat16"
        trained = {record.model.revision for record in self.records if record.fitting}
        new = {name: trusted for name, trusted in new.items() if not (rounded and revisions[name] in trained)}
        if new and self.machine_dtype and (not self.has_trained or rounded or "bfloat16" in self.dtypes.values()):
            dtype = self.machine_dtype(new)
            self.dtypes |= {revisions[name]: dtype for name in new}
            if dtype == "bfloat16":
                log.info("Training in bfloat16, which is faster on this machine. --dtype float32 rounds less.")

        def spelt(model: str) -> str:
            if self.dtypes.get(revisions[model]) == "bfloat16":
                return "bfloat16"
            theirs = {r.spec.dtype for r in self.records if r.fitting and r.model.revision == revisions[model]}
            return "float32" if theirs == {"float32"} or (rounded and not theirs) else "auto"

        return [spec.model_copy(update={"dtype": spelt(spec.model)}) if _is_open(spec) else spec for spec in specs]


def _is_open(spec: RunSpec) -> bool:
    return spec.dtype == "auto" and not METHODS[spec.method].needs_float32


def auto_dtype(records: Sequence[Record]) -> str | None:
    """What the runs whose key says `auto` were trained in."""
    return next((record.fitting.dtype for record in records if record.fitting and _is_open(record.spec)), None)


def as_finished(planned: Sequence[Planned], folder: Folder) -> list[Planned]:
    """Plans whose run is finished are that run, so that nothing trains again.

    Such a run keeps the fit and the marking that it was stored with. One of format 1 may have other tokens too.
    """

    def as_stored(plan: Plan) -> Plan:
        record = folder.run(plan.key).record
        return plan.model_copy(update={"fit": record.fit, "marking": record.marking})

    def settings(plan: Plan) -> tuple[str, bool]:
        return plan.condition(), plan.is_trial

    planned = [item._replace(plan=as_stored(item.plan)) if folder.has(item.plan.key) else item for item in planned]
    if not (new := [item.plan for item in planned if not folder.has(item.plan.key)]):
        return list(planned)
    earlier = {settings(run.record): run.record for run in folder.runs() if run.record.format == 1}
    kept = {plan.key: earlier[settings(plan)] for plan in new if settings(plan) in earlier}
    if kept:
        names = listing(dict.fromkeys(own.spec.layout.name for own in kept.values()))
        log.warning(
            f"{folder.path} holds runs of {names} whose inputs an earlier labelprobe wrote in other tokens than "
            "running text or the chat template has. They are kept. Give a new --out to train them with the right ones."
        )
    plans = [
        Plan(**{name: getattr(kept[plan.key], name) for name in Plan.model_fields})
        if plan.key in kept
        else plan.model_copy(update={"baseline": kept[plan.baseline].key if plan.baseline in kept else plan.baseline})
        for plan, *_ in planned
    ]
    return [item._replace(plan=plan) for item, plan in zip(planned, plans, strict=True)]
