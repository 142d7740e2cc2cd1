"""Where a fit stands, in a form that survives the process."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

import torch
from safetensors.torch import load, save

from labelprobe.models.methods.method import Weights


@dataclass
class Tally:
    """`losses` and `gradient_norms` cover the steps since the last validation."""

    micro_batch_tokens: int
    step: int = 0
    seconds: float = 0.0
    tokens: int = 0
    validation_seconds: float = 0.0
    validation_tokens: int = 0
    peak_bytes: int = 0
    best_step: int = 0
    best_f1: float = -1.0
    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    curve: list[dict[str, float]] = field(default_factory=list)


@dataclass
class State:
    """Random state needs no saving, since each step is seeded afresh."""

    tally: Tally
    last: Weights = field(default_factory=dict)
    best: Weights = field(default_factory=dict)
    optimizer: Weights = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        groups = {"last": self.last, "best": self.best, "optimizer": self.optimizer}
        tensors = {f"{group}/{name}": t for group, weights in groups.items() for name, t in weights.items()}
        tally = torch.frombuffer(bytearray(json.dumps(asdict(self.tally)), "utf-8"), dtype=torch.uint8)
        return save({"tally": tally, **tensors})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        tensors = load(data)
        state = cls(Tally(**json.loads(tensors.pop("tally").numpy().tobytes())))
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            getattr(state, group)[name] = tensor
        return state
