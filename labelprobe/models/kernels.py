"""Cheaper equals of stock modules, which stand in for them on the fast path and in the probes."""

from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from labelprobe.models.backbone import Backbone, replaced

LEVELS = 2**16
WHOLE_NUMBERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def dropout(states: Tensor, p: float) -> Tensor:
    """Dropout on the CPU from 16 random bits a value, where PyTorch spends a whole serial draw.

    The seed comes from PyTorch's generator, so seeding and gradient checkpointing work as usual.
    """
    dropped = min(round(p * LEVELS), LEVELS - 1)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((states.numel() + 3) // 4)
    kept = bits.view(np.uint16)[: states.numel()] >= dropped
    # NumPy has no bfloat16, so the mask is built from the scale's bits.
    scale = torch.tensor([LEVELS / (LEVELS - dropped)], dtype=states.dtype).view(WHOLE_NUMBERS[states.itemsize])
    return states * torch.from_numpy(kept * scale.numpy()[0]).view(states.dtype).view(states.shape)


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def stand_ins(backbone: Backbone) -> AbstractContextManager[None]:
    """A block in which they stand in, each in the mode of the module that it replaces. Inputs may be padded."""
    from transformers.activations import NewGELUActivation

    modules, prepacked = dict[str, nn.Module](), backbone.prepacked()
    for name, module in backbone.model.named_modules():
        if module in prepacked:
            modules[name] = prepacked[module]
        elif type(module) is NewGELUActivation:
            modules[name] = nn.GELU(approximate="tanh")
        elif type(module) is nn.Dropout and backbone.device.type == "cpu":
            modules[name] = _Dropout(module.p).train(module.training)
    return replaced(backbone.model, modules)
