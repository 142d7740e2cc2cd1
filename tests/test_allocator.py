"""A worker's fit reuses freed memory, whatever Dask has told glibc."""

import os
import platform
import subprocess
import sys

import dask
import distributed  # noqa: F401  It adds its defaults to Dask's config.
import pytest

# Prints whether large blocks get pages of their own: before a job, in it, after it, and after one that fails.
WORKER = """
import contextlib, ctypes, types
from labelprobe.experiments.job import Job
from labelprobe.experiments import cluster

class Info(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 3), ("mapped", ctypes.c_int), ("after", ctypes.c_int * 6)]

libc = ctypes.CDLL(None)
libc.mallinfo.restype = Info

def look(*_):
    before = libc.mallinfo().mapped
    blocks = [bytes(2**24) for _ in range(16)]
    print(libc.mallinfo().mapped - before > len(blocks) // 2)
    return []

job = cluster._Parcel(Job((types.SimpleNamespace(fit="a fit"),), None, "cpu"))
look()
cluster.run_job = look
cluster._work(job, None, None, None)
look()
cluster.run_job = lambda *_: 1 / 0
with contextlib.suppress(ZeroDivisionError):
    cluster._work(job, None, None, None)
look()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc reads these variables")
@pytest.mark.parametrize(("own", "in_job"), [({}, "False"), ({"MALLOC_MMAP_THRESHOLD_": "200000"}, "True")])
def test_a_job_reuses_memory_unless_told_not_to_and_leaves_the_worker_as_it_was(own, in_job):
    given = {name: str(value) for name, value in dask.config.get("distributed.nanny.pre-spawn-environ").items()}
    done = subprocess.run(
        [sys.executable, "-c", WORKER], env=os.environ | given | own, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["True", in_job, "True", "True"]
