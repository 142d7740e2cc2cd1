"""A study in a process of its own, which kills itself at a chosen moment."""

import os
import signal
from multiprocessing import forkserver, get_context

import tiny
import torch

import labelprobe as lp
from labelprobe.models.training import Fit
from labelprobe.probing import measuring
from labelprobe.store import folder

SETTINGS = {"cases": [0, 3, 8], "epochs": 2, "batch_size": 4, "progress": False}
LIBRARIES = ["labelprobe.experiments.perturb", "peft", "transformers.models.gpt2.modeling_gpt2"]
MOMENTS = {"step": (Fit, "step"), "write": (folder, "_write"), "measure": (measuring, "measured_files")}


def die_after(owner, name, count):
    original, calls = getattr(owner, name), iter(range(1, 10**6))

    def counted(*arguments):
        result = original(*arguments)
        if next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, counted)


def study(model, out, moment, count):
    torch.set_num_threads(1)
    die_after(*MOMENTS[moment], count)
    lp.perturb(tiny.frame(), model=model, out=out, **SETTINGS)


def fork_server():
    """It imports the libraries once for all processes, since that takes longer than a tiny study."""
    forkserver.set_forkserver_preload(LIBRARIES)
    forkserver.ensure_running()
    return get_context("forkserver")


def start(model, out, moment="step", count=0):
    process = fork_server().Process(target=study, args=(model, out, moment, count))
    process.start()
    return process


def exit_code(process):
    process.join()
    return process.exitcode
