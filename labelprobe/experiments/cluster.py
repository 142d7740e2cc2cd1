"""Jobs on a Dask cluster. Dask schedules them and reruns those of a lost worker; files come back to the caller."""

import ctypes
import logging
import os
import platform
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from labelprobe.data.task import Task
from labelprobe.experiments.job import Job, check_model, run_job
from labelprobe.models.devices import choose_device
from labelprobe.models.precision import native_dtype
from labelprobe.notices import Notice, log
from labelprobe.spec import digest
from labelprobe.store.folder import write_atomically
from labelprobe.store.record import Plan
from labelprobe.store.run import Files
from perturbations import InputError
from perturbations.errors import option

CONNECT_SECONDS = 15
STEPS_TOPIC, SECONDS_BETWEEN_REPORTS = "labelprobe-steps", 2
_ONE_AT_A_TIME = threading.Lock()  # A process has one backbone and one random state.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # The numbers are those of mallopt(3).
FIRST_THRESHOLD, HIGHEST_THRESHOLD = 2**17, 2**25


class Cluster:
    """`threads` is set where the workers are ours: each then takes that many cores, or a device by its number."""

    def __init__(self, client: Any, threads: int | None = None) -> None:
        self.client, self.threads = client, threads
        self._tasks: dict[str, Any] = {}

    def dtype(self, device: str, models: Mapping[str, bool], quantize: str | None) -> str:
        return self.client.submit(_dtype, device, _Parcel(models), quantize, pure=False).result()

    def check_model(self, plans: list[Plan], device: str) -> None:
        self.client.submit(_check, _Parcel(plans), device, self.threads, pure=False).result()

    def submit(self, job: Job, checkpoint: Path) -> Any:
        """Only our own workers write the checkpoint, since others need not share the caller's disk."""
        name = digest({name: split.fingerprint for name, split in job.task.splits.items()}, job.plans[0].data.sample)
        if name not in self._tasks:
            # A task, unlike scattered data, is computed again if the worker that holds it is lost.
            self._tasks[name] = self.client.submit(_unwrap, _Parcel(job.task), pure=False)
        bare = _Parcel(replace(job, task=replace(job.task, splits={})))
        shared = None if self.threads is None else checkpoint.absolute()
        return self.client.submit(_work, bare, self._tasks[name], self.threads, shared, pure=False)

    @contextmanager
    def reporting(self, on_step: Callable[[str, int], None]) -> Iterator[None]:
        """`on_step` gets a fit and the steps that it has taken, now and then, and in another thread."""
        self.client.subscribe_topic(STEPS_TOPIC, lambda event: on_step(*event[1]))
        try:
            yield
        finally:
            if self.client.status == "running":
                self.client.unsubscribe_topic(STEPS_TOPIC)

    def completed(self) -> Any:
        from distributed import as_completed

        return as_completed(loop=self.client.loop)


@contextmanager
def connected(workers: int, scheduler: str | None, client: Any) -> Iterator[Cluster | None]:
    """None where the study runs in this process."""
    if workers < 1:
        raise InputError(f"{option('workers')} must be at least 1, not {workers}.")
    if (workers > 1) + (scheduler is not None) + (client is not None) > 1:
        raise InputError(f"Give only one of {option('workers')}, {option('scheduler')} and a Dask client.")
    if client is not None:
        yield _running_cluster(client)
    elif scheduler is not None:
        try:
            joined = _distributed().Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from error
        with joined:
            yield _running_cluster(joined)
    elif workers > 1:
        distributed = _distributed()
        options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None, "memory_limit": 0}
        options |= {"n_workers": workers, "threads_per_worker": 1, "silence_logs": logging.ERROR}
        with (
            distributed.LocalCluster(**options) as local,
            distributed.Client(local, set_as_default=False) as joined,
        ):
            yield Cluster(joined, max(1, torch.get_num_threads() // workers))
    else:
        yield None


def _distributed() -> Any:
    try:
        import distributed
    except ImportError as error:
        raise InputError("Several workers need Dask. Install it with: pip install distributed") from error
    return distributed


def _running_cluster(client: Any) -> Cluster:
    threads = client.nthreads()
    if not threads:
        log.warning(Notice("cluster-without-workers"))
    elif max(threads.values()) > 1:
        log.warning(Notice("workers-with-threads"))
    return Cluster(client)


class _Parcel:
    """Dask takes dataclasses apart to look for futures in them. This it leaves whole."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _unwrap(parcel: _Parcel) -> Any:
    return parcel.content


def _dtype(device: str, models: _Parcel, quantize: str | None) -> str:
    with _ONE_AT_A_TIME:
        return native_dtype(device, models.content, quantize)


def _check(plans: _Parcel, device: str, threads: int | None) -> None:
    with _ONE_AT_A_TIME:
        check_model(plans.content, _settle(device, threads))


def _work(parcel: _Parcel, task: Task, threads: int | None, checkpoint: Path | None) -> list[tuple[str, Files]]:
    with _ONE_AT_A_TIME, reusing_memory():
        job = replace(parcel.content, task=task, device=_settle(parcel.content.device, threads))
        if checkpoint and checkpoint.exists():  # A lost worker may have got further since the job was sent.
            job = replace(job, resume=checkpoint.read_bytes())
        save = partial(write_atomically, checkpoint) if checkpoint else None
        return list(run_job(job, _reporter(job.plans[0].fit), save))


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Let a worker reuse the memory that it frees, with the thresholds that glibc reaches by itself.

    Dask starts a worker with MALLOC_TRIM_THRESHOLD_ set. That also stops glibc from raising its other threshold, so
    every tensor over 128 KiB gets fresh pages from the kernel, which has to clear them.
    """
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdecimal() or "MALLOC_MMAP_THRESHOLD_" in os.environ or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, HIGHEST_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, max(int(trim), 2 * HIGHEST_THRESHOLD))
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_THRESHOLD, FIRST_THRESHOLD)
        libc.mallopt(M_TRIM_THRESHOLD, int(trim))
        libc.malloc_trim(0)


def _reporter(fit: str) -> Callable[[int], None]:
    from distributed import get_worker

    due = 0.0

    def report(step: int) -> None:
        nonlocal due
        if monotonic() >= due:
            get_worker().log_event(STEPS_TOPIC, (fit, step))
            due = monotonic() + SECONDS_BETWEEN_REPORTS

    return report


def _settle(device: str, threads: int | None) -> str:
    """Give a local worker its share of the cores, and return its device."""
    from distributed import get_worker

    if threads is None:
        return device
    torch.set_num_threads(threads)
    chosen = choose_device(device)
    if chosen.type == "cpu" or chosen.index is not None:
        return device
    return f"{chosen.type}:{int(get_worker().name) % torch.get_device_module(chosen).device_count()}"
