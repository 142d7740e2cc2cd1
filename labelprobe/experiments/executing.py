"""Carry out plans, with progress. Finished runs are skipped and interrupted ones go on. Only this module writes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import Any

from filelock import BaseFileLock, Timeout
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from labelprobe.data.task import Task
from labelprobe.experiments.cluster import Cluster, connected
from labelprobe.experiments.continuing import recognise
from labelprobe.experiments.job import Job, check_model, run_job, train_in_one_batch, unmeasured
from labelprobe.experiments.plan import Planned
from labelprobe.experiments.tracking import check_logger
from labelprobe.models.precision import native_dtype
from labelprobe.models.together import kind_of_fit
from labelprobe.notices import Notice, log
from labelprobe.report.panels import short_model
from labelprobe.store.folder import Folder, write_atomically
from labelprobe.store.record import Plan
from labelprobe.store.run import Files
from perturbations.errors import InputError, RunError, option

MEASURING_STEPS = 12  # What measuring one run costs, roughly, in training steps.

MOST_SUBMITTED = 200  # Each holds a lock file open.


def describe(plan: Plan) -> str:
    spec = plan.spec
    point = "".join(f", {name} {getattr(spec, name)}" for name in plan.tuning.grid) if plan.tuning else ""
    return f"{short_model(spec.model)} {spec.strategy} {spec.layout.name} seed {spec.seed}{point}"


def steps_of(plan: Plan) -> int:
    return plan.spec.steps(plan.data.rows["train"])


class Tracker:
    """Follows a study's fits. `steps` has the training steps that each one still needs."""

    def __init__(self, bars: Progress, steps: dict[str, int], plans: Sequence[Plan]) -> None:
        self.bars, self.steps = bars, steps
        self.done = dict.fromkeys(steps, 0)
        self.runs, self.finished = len(plans), 0
        self.total = sum(steps.values()) + MEASURING_STEPS * len(plans)
        self.study = bars.add_task("study", total=self.total)
        self.fit = bars.add_task("", visible=False)
        self.started = monotonic()

    def start(self, plan: Plan, others: int = 0) -> None:
        description = describe(plan) + (f", and {others} more" if others else "")
        self.bars.reset(self.fit, total=steps_of(plan), description=description, visible=True)

    def step(self, plan: Plan, step: int) -> None:
        self.bars.update(self.fit, completed=step)
        self.advance(plan.fit, step)

    def advance(self, fit: str, step: int) -> None:
        """Word from a cluster may come late, or be of another study's fit."""
        if fit in self.steps:
            self.done[fit] = max(self.done[fit], min(step, self.steps[fit]))
            self.bars.update(self.study, completed=self._completed)

    def finish(self, plan: Plan, result: str) -> None:
        self.done[plan.fit] = self.steps[plan.fit]
        self.finished += 1
        self.bars.update(self.study, completed=self._completed)
        left = (monotonic() - self.started) * (self.total / self._completed - 1)
        remaining = f" ({timedelta(seconds=round(left))} left)" if self.finished < self.runs else ""
        print_line(self.bars, f"[{self.finished}/{self.runs}] {describe(plan)}: {result}{remaining}")

    @property
    def _completed(self) -> int:
        return sum(self.done.values()) + MEASURING_STEPS * self.finished


def bars(show: bool) -> Progress:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    return Progress(
        *columns, console=console, transient=True, disable=not show, refresh_per_second=2, speed_estimate_period=600
    )


def print_line(progress: Progress, line: str) -> None:
    if not progress.disable and not progress.console.is_jupyter:
        progress.console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)


@dataclass(frozen=True)
class Machine:
    """Where runs train, and where their progress goes. None of it enters a key."""

    device: str = "auto"
    workers: int = 1
    scheduler: str | None = None
    client: Any = None
    progress: bool = True
    report_to: str | None = None
    together: int = 1

    def __post_init__(self) -> None:
        if self.report_to is not None:
            check_logger(self.report_to)
        if self.together < 1:
            raise InputError(f"{option('together')} must be at least 1, not {self.together}.")
        if self.together > 1 and (self.workers > 1 or self.scheduler or self.client or self.report_to):
            raise InputError(
                f"{option('together')} trains in this process, and logs nothing. "
                f"Leave it out, or else the cluster and {option('report_to')}."
            )

    def dtype(self, models: Mapping[str, bool], quantize: str | None = None) -> str:
        """What `auto` stands for where the runs will train."""
        if self.scheduler is None and self.client is None:
            return native_dtype(self.device, models, quantize)
        with connected(self.workers, self.scheduler, self.client) as cluster:
            assert cluster is not None
            return cluster.dtype(self.device, models, quantize)

    def train(self, planned: Sequence[Planned], folder: Folder) -> list[str]:
        """Leave every plan in the folder as a run or as a failure, and return the keys that they have there."""
        if not planned:
            return []
        for key, task in {item.plan.data.sample: item.task for item in planned}.items():
            folder.add_task(key, task)
        planned = recognise(planned, folder)
        left = [item for item in planned if not _is_done(folder, item.plan, item.task)]
        if finished := len(planned) - len(left):
            log.info(Notice("runs-finished-already", finished=finished, runs=len(planned), out=str(folder.path)))
        if left:
            self._execute(left, folder)
        return [item.plan.key for item in planned]

    def _execute(self, planned: Sequence[Planned], folder: Folder) -> None:
        # Runs of one fit may hold other fields after the answer. Each such sample is a job, and the first one trains.
        by_fit: dict[tuple[str, str], list[Planned]] = defaultdict(list)
        for item in planned:
            by_fit[item.plan.fit, item.plan.data.sample].append(item)
        jobs = [Job(tuple(item.plan for item in items), items[0].task, self.device) for items in by_fit.values()]
        if self.report_to:
            jobs = [replace(job, logs=folder.path / self.report_to / _log_name(job.plans)) for job in jobs]
        plans = [plan for job in jobs for plan in job.plans]
        stored = {run.record.fit for run in folder.runs()}
        steps = {plan.fit: 0 if plan.fit in stored else steps_of(plan) for plan in plans}
        with connected(self.workers, self.scheduler, self.client) as cluster:
            # Last model first, so that the one left loaded is the one needed first.
            (cluster.check_model if cluster else check_model)(plans[::-1], self.device)
            folder.forget_earlier_failures(plans)
            with bars(self.progress) as shown:
                tracker = Tracker(shown, steps, plans)
                with cluster.reporting(tracker.advance) if cluster else nullcontext():
                    _Executor(folder, tracker, cluster, self.together).run(jobs)


def _batches(jobs: Sequence[Job], size: int) -> list[list[Job]]:
    """Groups of up to `size` different fits that can share a batch, in the order of their first ones."""
    batches, filling = list[list[Job]](), dict[object, list[Job]]()
    for job in jobs:
        plan = job.plans[0]
        kind = kind_of_fit(plan.spec, plan.prompt)
        batch = filling.get(kind, [])
        if kind is None or not 0 < len(batch) < size or any(other.plans[0].fit == plan.fit for other in batch):
            batches.append(batch := [])
            filling[kind] = batch
        batch.append(job)
    return batches


def _log_name(plans: Sequence[Plan]) -> str:
    """A fit's folder, by its first run."""
    return re.sub(r"[^\w.-]+", "_", f"{describe(plans[0])[-100:]} {plans[0].fit[:6]}")


def _is_done(folder: Folder, plan: Plan, task: Task) -> bool:
    return folder.has(plan.key) and not unmeasured(folder.run(plan.key), plan, task)


class _Executor:
    def __init__(self, folder: Folder, tracker: Tracker, cluster: Cluster | None, together: int = 1) -> None:
        self.folder, self.tracker, self.cluster, self.together = folder, tracker, cluster, together
        self.run_of_fit: dict[str, str] = {}
        self.seen: set[str] = set()
        self.running: dict[Any, tuple[Job, BaseFileLock]] = {}
        self.completed = cluster.completed() if cluster else None

    def run(self, jobs: list[Job]) -> None:
        """Fits that another process holds are put off, so that two processes divide a study between them."""
        try:
            put_off = []
            for batch in _batches(jobs, self.together):
                if len(batch) > 1:
                    self._train_together(batch)
                put_off += [job for job in batch if not self._start(job, wait=False)]
            self._collect(0)
            for job in put_off:
                self._start(job, wait=True)
                self._collect(0)  # Never wait for one lock while holding another.
        finally:
            for future, (_, lock) in self.running.items():
                future.cancel()
                lock.release()

    def _train_together(self, jobs: list[Job]) -> None:
        """Those that no other process holds. After a failure each goes on alone, so that only the faulty one fails."""
        with ExitStack() as held:
            untrained = []
            for job in jobs:
                with suppress(Timeout):
                    held.enter_context(self.folder.lock(job.plans[0].fit).acquire(blocking=False))
                    untrained += [left] if (left := self._with_weights(job)).trained is None else []
            if len(untrained) < 2:
                return
            self.tracker.start(untrained[0].plans[0], others=len(untrained) - 1)
            try:
                train_in_one_batch(
                    untrained,
                    self.tracker.step,
                    lambda plan, state: write_atomically(self.folder.checkpoint(plan.fit), state),
                )
            except (RunError, InputError, RuntimeError, MemoryError):
                log.debug("A batch of fits failed.", exc_info=True)

    def _start(self, job: Job, wait: bool) -> bool:
        first = job.plans[0]
        lock = self.folder.lock(first.fit)
        with ExitStack() as held:
            try:
                held.enter_context(lock.acquire(blocking=wait))
            except Timeout:
                return False
            job = self._what_is_left(job)
            if job.plans and self.cluster and self.completed is not None:
                future = self.cluster.submit(job, self.folder.checkpoint(first.fit))
                self.running[future] = job, lock
                self.completed.add(future)
                held.pop_all()
            elif job.plans:
                self.tracker.start(first)
                save = partial(write_atomically, self.folder.checkpoint(first.fit))
                # Closing takes the adapter off the shared backbone, also after Ctrl-C.
                with closing(run_job(job, partial(self.tracker.step, first), save)) as results:
                    self._store(job, lambda: results)
        self._collect(MOST_SUBMITTED)
        return True

    def _collect(self, leaving: int) -> None:
        while self.completed is not None and len(self.running) > leaving:
            future = next(self.completed)
            job, lock = self.running.pop(future)
            try:
                self._store(job, future.result)
            finally:
                lock.release()

    def _what_is_left(self, job: Job) -> Job:
        """Called under the fit's lock, since another process may have got there first."""
        job, left = (
            self._with_weights(job),
            tuple(plan for plan in job.plans if not _is_done(self.folder, plan, job.task)),
        )
        for plan in job.plans:
            if plan not in left:
                self.tracker.finish(plan, "finished by another process")
        stored = [self.folder.run(plan.key) for plan in left if self.folder.has(plan.key)]
        return replace(job, plans=left, measured={run.key: tuple(run.record.measures) for run in stored})

    def _with_weights(self, job: Job) -> Job:
        """With its fit, if a stored run has it, or else with its checkpoint, if there is one."""
        fit = job.plans[0].fit
        for key in self.folder.finished() - self.seen:
            self.run_of_fit[self.folder.run(key).record.fit] = key
            self.seen.add(key)
        if fit in self.run_of_fit:
            from labelprobe.probing.measuring import Trained

            run = self.folder.run(self.run_of_fit[fit])
            checkpoints = {name: run.checkpoint_files(name) for name in ("best", "last")}
            return replace(job, trained=Trained(run.record.fitting, run.curves, checkpoints))
        checkpoint = self.folder.checkpoint(fit)
        return replace(job, resume=checkpoint.read_bytes() if checkpoint.exists() else None)

    def _store(self, job: Job, results: Callable[[], Iterable[tuple[str, Files]]]) -> None:
        waiting = {plan.key: plan for plan in job.plans}
        try:
            for key, files in results():
                self.folder.add_run(key, files)
                self.folder.checkpoint(job.plans[0].fit).unlink(missing_ok=True)
                run = self.folder.run(key)
                score = run.record.measures[run.split()].macro_f1
                self.tracker.finish(waiting.pop(key), f"{run.split()} macro-F1 {100 * score:.1f}")
        except OSError:
            raise  # A full disk is not this run's fault, and would fail the next one too.
        except Exception as error:
            log.debug("A run failed.", exc_info=True)
            cause = str(error) if isinstance(error, RunError | InputError) else f"{type(error).__name__}: {error}"
            for plan in waiting.values():
                self._fail(plan, cause)

    def _fail(self, plan: Plan, cause: str) -> None:
        spec = plan.spec
        failure = {
            "run": plan.key,
            "model": spec.model,
            "strategy": spec.strategy,
            "layout": spec.layout.name,
        }
        failure |= {"further": "test sets"} if self.folder.has(plan.key) else {}
        self.folder.add_failure(plan.key, {**failure, "seed": spec.seed, "cause": cause})
        self.tracker.finish(plan, f"failed. {cause}")
