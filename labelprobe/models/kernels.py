"""Cheaper equals of two stock modules. Together they are a fifth of a training step on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

LEVELS = 2**16


def dropout(states: Tensor, p: float) -> Tensor:
    """Dropout on the CPU from 16 random bits a value, where PyTorch spends a whole serial draw.

    The seed comes from PyTorch's generator, so seeding and gradient checkpointing work as usual.
    """
    dropped = min(round(p * LEVELS), LEVELS - 1)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((states.numel() + 3) // 4)
    kept = (bits.view(np.uint16)[: states.numel()] >= dropped) * np.float32(LEVELS / (LEVELS - dropped))
    return states * torch.from_numpy(kept).view(states.shape).to(states.dtype)


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p else input


def stand_ins(model: nn.Module, device: torch.device) -> dict[str, nn.Module]:
    """Replacements by module name, each in the mode of the module it replaces."""
    from transformers.activations import NewGELUActivation

    modules: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if type(module) is NewGELUActivation:
            modules[name] = nn.GELU(approximate="tanh")
        elif type(module) is nn.Dropout and device.type == "cpu":
            modules[name] = _Dropout(module.p).train(module.training)
    return modules
