"""What `--dtype auto` stands for: bfloat16 where the device is faster in it, and it rounds no model too much."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch
from torch import Tensor

from labelprobe.encoding.pretrained import Pretrained, open_pretrained
from labelprobe.models.backbone import shared_backbone
from labelprobe.models.devices import choose_device, is_out_of_memory, supports_bfloat16
from labelprobe.spec import RunSpec
from perturbations import InputError
from perturbations.errors import option

LEAST_WIDTH = 384  # A narrower model is no faster in bfloat16 on a CPU.
MOST_ROUNDING = 0.1  # Most models stay under half of this, and Pythia has three times as much.


def native_dtype(device_name: str, models: Mapping[str, bool], quantize: str | None = None) -> str:
    """One type for all of `models`, so that they compare. Each says whether its own code may run."""
    device = choose_device(device_name)
    if not supports_bfloat16(device):
        return "float32"
    opened = [open_pretrained(name, trusted) for name, trusted in models.items()]
    faster = device.type != "cpu" or any(_width(model) >= LEAST_WIDTH for model in opened)
    # Last model first, so that the one left loaded is the one needed first.
    sound = faster and all(rounding(model, device_name, quantize) < MOST_ROUNDING for model in opened[::-1])
    return "bfloat16" if sound else "float32"


def dtype_of_short_run(spec: RunSpec, device_name: str) -> str:
    """On a CPU, a run of seconds would not win back the time of the check."""
    if spec.dtype != "auto":
        return spec.dtype
    if choose_device(device_name).type == "cpu":
        return "float32"
    return native_dtype(device_name, {spec.model: spec.trust_remote_code}, spec.quantize)


def _width(pretrained: Pretrained) -> int:
    return getattr(pretrained.config.get_text_config(), "hidden_size", 0)


@torch.no_grad()
def rounding(pretrained: Pretrained, device_name: str, quantize: str | None = None) -> float:
    """How far bfloat16 moves the model's last hidden states, as a share of how far they lie apart."""

    def states(dtype: str, widened: bool = False) -> Tensor:
        backbone = shared_backbone(pretrained, device_name, dtype, quantize)
        length = min(32, pretrained.max_length or 32)
        rows = [backbone.sample_row(backbone.sample_ids(length, seed), range(length)) for seed in (0, 1)]
        with backbone.in_float32() if widened else nullcontext():
            return backbone.hidden(backbone.pad(rows))

    def exact_states() -> Tensor:
        """Weights that were saved in 16 bits lose nothing by being held in them."""
        saved = str(pretrained.config.dtype).removeprefix("torch.")
        if saved in ("bfloat16", "float16"):
            try:
                return states(saved, widened=True)
            except (RuntimeError, InputError) as error:  # It overflows, or a kernel takes only 16 bits.
                if is_out_of_memory(error):
                    raise
        return states("float32")

    try:
        exact = exact_states()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"{pretrained.location} does not fit in memory as it was saved, so it cannot be checked whether bfloat16 "
            f"rounds it too much. Give {option('dtype', 'bfloat16')} to train it unchecked, or "
            f"{option('quantize', '4bit')}."
        ) from error
    try:
        return float((states("bfloat16") - exact).norm() / (exact - exact.mean(dim=0)).norm())
    except Exception:  # A model that cannot run in bfloat16 fails in a way of its own.
        return torch.inf
