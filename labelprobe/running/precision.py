"""What `--dtype auto` stands for on this machine, for given models. docs/performance.md has the measurements."""

from collections.abc import Mapping

import torch

from labelprobe.encoding.pretrained import Pretrained, open_pretrained
from labelprobe.models.backbone import shared_backbone
from labelprobe.models.devices import choose_device, choose_dtype, has_matrix_tiles
from labelprobe.models.rows import Row

LEAST_WIDTH = 384  # A narrower model is no faster in bfloat16.
MOST_ROUNDING = 0.1  # Most models stay under half of this, and Pythia has three times as much.


def native_dtype(device_name: str, models: Mapping[str, bool]) -> str:
    """One type for all of `models`, so that they compare. Each says whether its own code may run."""
    device = choose_device(device_name)
    if device.type != "cpu" or not has_matrix_tiles():
        return str(choose_dtype("auto", device)).removeprefix("torch.")
    opened = [open_pretrained(name, trusted) for name, trusted in models.items()]
    faster = any(getattr(own.config.get_text_config(), "hidden_size", 0) >= LEAST_WIDTH for own in opened)
    # Last model first, so that the one left loaded is the one needed first.
    return "bfloat16" if faster and all(rounding(own) < MOST_ROUNDING for own in opened[::-1]) else "float32"


@torch.no_grad()
def rounding(pretrained: Pretrained) -> float:
    """How far bfloat16 moves the model's last hidden states, as a share of how far they lie apart."""

    def states(dtype: str) -> torch.Tensor:
        backbone, length = shared_backbone(pretrained, "cpu", dtype), min(32, pretrained.max_length or 32)
        return backbone.hidden(backbone.pad([Row((backbone.sample_ids(length, k),), range(length)) for k in (0, 1)]))

    exact = states("float32")
    try:
        return float((states("bfloat16") - exact).norm() / (exact - exact.mean(dim=0)).norm())
    except Exception:  # A model that cannot run in bfloat16 fails in a way of its own.
        return torch.inf
