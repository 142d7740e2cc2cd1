"""Choosing a device, and every command on one that is not the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import labelprobe as lp
from labelprobe.models.devices import choose_device


def test_every_command_runs_on_a_second_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("on_second_device.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "message"), [("gpu", 'Unknown device "gpu"'), ("cuda:x", "Unknown"), ("meta", "There is no device meta")]
)
def test_a_device_that_is_not_there(name, message):
    with pytest.raises(lp.InputError, match=message):
        choose_device(name)


def test_auto_is_the_cpu_where_there_is_no_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    assert choose_device("auto") == torch.device("cpu")
