"""What `--dtype auto` stands for on this machine, for given models. docs/performance.md has the measurements."""

from collections.abc import Mapping

import torch

from labelprobe.encoding.pretrained import Pretrained, open_pretrained
from labelprobe.models.backbone import shared_backbone
from labelprobe.models.devices import choose_device, gpu_has_bfloat16, has_fast_bfloat16
from labelprobe.models.errors import is_out_of_memory
from labelprobe.models.rows import Row
from labelprobe.spec import RunSpec
from perturbations import InputError

LEAST_WIDTH = 384  # A narrower model is no faster in bfloat16 on a CPU.
MOST_ROUNDING = 0.1  # Most models stay under half of this, and Pythia has three times as much.


def native_dtype(device_name: str, models: Mapping[str, bool]) -> str:
    """One type for all of `models`, so that they compare. Each says whether its own code may run."""
    device = choose_device(device_name)
    on_cpu = device.type == "cpu"
    if not (has_fast_bfloat16() if on_cpu else gpu_has_bfloat16()):
        return "float32"
    opened = [open_pretrained(name, trusted) for name, trusted in models.items()]
    faster = not on_cpu or any(_width(own) >= LEAST_WIDTH for own in opened)
    # Last model first, so that the one left loaded is the one needed first.
    sound = faster and all(rounding(own, device_name) < MOST_ROUNDING for own in opened[::-1])
    return "bfloat16" if sound else "float32"


def dtype_of_short_run(spec: RunSpec, device_name: str) -> str:
    """On a CPU, a run of seconds would not win back the time of the check."""
    if spec.dtype != "auto":
        return spec.dtype
    if choose_device(device_name).type == "cpu":
        return "float32"
    return native_dtype(device_name, {spec.model: spec.trust_remote_code})


def _width(pretrained: Pretrained) -> int:
    return getattr(pretrained.config.get_text_config(), "hidden_size", 0)


@torch.no_grad()
def rounding(pretrained: Pretrained, device_name: str) -> float:
    """How far bfloat16 moves the model's last hidden states, as a share of how far they lie apart."""

    def states(dtype: str) -> torch.Tensor:
        backbone, length = shared_backbone(pretrained, device_name, dtype), min(32, pretrained.max_length or 32)
        return backbone.hidden(backbone.pad([Row((backbone.sample_ids(length, k),), range(length)) for k in (0, 1)]))

    try:
        exact = states("float32")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"{pretrained.location} does not fit in memory in float32, so it cannot be checked whether bfloat16 rounds "
            "it too much. Give --dtype bfloat16 to train it unchecked."
        ) from error
    try:
        return float((states("bfloat16") - exact).norm() / (exact - exact.mean(dim=0)).norm())
    except Exception:  # A model that cannot run in bfloat16 fails in a way of its own.
        return torch.inf
