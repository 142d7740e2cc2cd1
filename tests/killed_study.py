"""Run a study that kills itself: python killed_study.py MODEL OUT MOMENT COUNT."""

import os
import signal
import sys

import tiny

import labelprobe as lp
from labelprobe.store import folder
from labelprobe.studies import job
from labelprobe.training.loop import Fit

SETTINGS = {"cases": [0, 3, 8], "epochs": 2, "batch_size": 4, "progress": False}
MOMENTS = {"step": (Fit, "step"), "write": (folder, "_write"), "measure": (job, "measure_task")}


def die_after(owner, name, count):
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def counted(*arguments):
        result = original(*arguments)
        if next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, counted)


if __name__ == "__main__":
    model, out, moment, count = sys.argv[1:]
    die_after(*MOMENTS[moment], int(count))
    lp.perturb(tiny.frame(), model=model, out=out, **SETTINGS)
