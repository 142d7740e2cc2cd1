"""What an output folder has settled already, so that the same command goes on where it left off."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from labelprobe.data.task import Task
from labelprobe.encoding.pretrained import open_pretrained
from labelprobe.experiments.plan import Planned
from labelprobe.models.methods import METHODS
from labelprobe.notices import Notice, log
from labelprobe.spec import RunSpec, digest
from labelprobe.store.folder import MARKER, Folder
from labelprobe.store.migrate import earlier_dtypes, earlier_split
from labelprobe.store.record import About, Plan, Record, TextTokens, frame_signature

MachineDtype = Callable[[Mapping[str, bool], str | None], str]


class FolderHistory:
    """The split and the number types that a folder's runs have, which new ones take too.

    `machine_dtype` asks the machine what `auto` stands for. Without it, as in a dry run, it is not asked.
    `dtypes` has the answers by model revision, and the folder must be given them before anything trains.
    """

    def __init__(self, out: str | Path, machine_dtype: MachineDtype | None = None) -> None:
        self.out, self.machine_dtype = out, machine_dtype
        folder = Folder(out) if (Path(out).expanduser() / MARKER).is_file() else None
        self.records = [run.record for run in folder.runs()] if folder else []
        about = folder.about() if folder else About()
        self.dtypes, self.alpha = earlier_dtypes(self.records) | about.dtypes, about.alpha
        self.has_trained = any(record.fitting for record in self.records) or bool(folder and folder.has_checkpoints())

    def with_split(self, task: Task) -> Task:
        if (earlier := earlier_split(task, self.records)) is None:
            return task
        log.warning(notice := Notice("earlier-split-kept", out=str(self.out), data=task.name))
        return replace(earlier, notices=(*earlier.notices, notice))

    def with_dtypes(self, specs: Sequence[RunSpec]) -> list[RunSpec]:
        """A folder that has trained in float32 goes on in it. In one that rounds, a model that joins is checked."""
        models = {spec.model: spec.trust_remote_code for spec in specs if _may_round(spec)}
        revisions = {name: open_pretrained(name, trusted).revision for name, trusted in models.items()}
        new = {name: trusted for name, trusted in models.items() if revisions[name] not in self.dtypes}
        if new and self.machine_dtype and (not self.has_trained or "bfloat16" in self.dtypes.values()):
            dtype = self.machine_dtype(new, specs[0].quantize)
            self.dtypes |= {revisions[name]: dtype for name in new}
            if dtype == "bfloat16":
                log.info(Notice("training-in-bfloat16"))
        dtypes = {name: self.dtypes.get(revision, "float32") for name, revision in revisions.items()}
        return [spec.model_copy(update={"dtype": dtypes[spec.model]}) if _may_round(spec) else spec for spec in specs]


def _may_round(spec: RunSpec) -> bool:
    return spec.dtype == "auto" and not METHODS[spec.method].needs_float32


def recognise(planned: Sequence[Planned], folder: Folder) -> list[Planned]:
    """The plans, with the folder's own keys for each run, fit and baseline that it has.

    A stored key may have been made in any way, so each record is keyed again from what it recorded, as a plan is.
    """
    records, names = _comparable_records(planned, folder), folder.finished()
    finished = {record.run_key(): record for record in records}
    keys = {key: record.key for key, record in finished.items()}
    fits = {record.fit_key(): record.fit for record in records}
    rooms = {_series(record): record.prompt.room for record in records}
    for plan, *_ in planned:
        # A baseline that failed or was deleted is trained under the key by which the finished runs know it.
        if plan.key in finished and not names & {plan.baseline, finished[plan.key].baseline}:
            keys.setdefault(plan.baseline, finished[plan.key].baseline)

    def as_stored(plan: Plan) -> Plan:
        if record := finished.get(plan.key):
            stored = {name: getattr(record, name) for name in ("key", "fit", "baseline", "prompt", "marking")}
            return plan.model_copy(update=stored)
        # Where it changes no token, a run takes the room of its other seeds, so that the report has them together.
        room = rooms.get(_series(plan), plan.prompt.room)
        is_same = plan.text_tokens is not None and plan.text_tokens.longest <= min(room, plan.prompt.room)
        changes = {
            "key": keys.get(plan.key, plan.key),
            "fit": fits.get(plan.fit, plan.fit),
            "baseline": keys.get(plan.baseline, plan.baseline),
            "prompt": replace(plan.prompt, room=room) if is_same else plan.prompt,
        }
        return plan.model_copy(update=changes)

    _warn_of_other_tokens([plan for plan, *_ in planned if plan.key not in finished], records, folder)
    return [item._replace(plan=as_stored(item.plan)) for item in planned]


def _comparable_records(planned: Sequence[Planned], folder: Folder) -> list[Record]:
    """The trained runs on the plans' data and models. One that recorded no tokens gets those of its stored rows."""
    vocabularies = {(plan.data.fingerprint, plan.model.revision): model.vocabulary for plan, _, model in planned}
    records, tokens = [], dict[tuple[object, ...], TextTokens]()
    for run in folder.runs():
        record, source = run.record, (run.record.data.fingerprint, run.record.model.revision)
        if record.fitting is None or source not in vocabularies:
            continue
        if record.text_tokens is None:
            inputs = *source, record.data.sample, record.prompt.train, record.prompt.eval
            if inputs not in tokens:
                tokens[inputs] = TextTokens.of(record.prompt, vocabularies[source], run.task)
            record = record.model_copy(update={"text_tokens": tokens[inputs]})
        records.append(record)
    return records


def _series(plan: Plan) -> tuple[str, str]:
    return plan.condition("seed", "layout", "train_per_class"), frame_signature(plan.prompt)


def _warn_of_other_tokens(new: Sequence[Plan], records: Sequence[Record], folder: Folder) -> None:
    def settings(plan: Plan) -> str:
        return digest(plan.condition(), plan.spec.keyed(), plan.data.sample, plan.is_trial)

    stored = set(map(settings, records))
    if layouts := [plan.spec.layout.name for plan in new if settings(plan) in stored]:
        log.warning(Notice("tokens-changed", out=str(folder.path), layouts=list(dict.fromkeys(layouts))))
