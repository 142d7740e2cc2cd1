"""What a Trainer does that its batches do not show: its precision, its loss and the rows that it dropped."""

from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from labelprobe.encoding.vocabulary import IGNORED

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
Loss = Callable[[Any, dict[str, Any]], Tensor]


@dataclass(frozen=True)
class TrainingLoop:
    """By default, a loop of which nothing is known. Without `loss`, the model's own is taken for it."""

    autocast: torch.dtype | None = None
    loss: Loss | None = None
    dropped: int | None = None
    kept: int = 0
    max_length: int | None = None
    checkpoints: bool = False


def loop_of(args: Any, dataset: Any, trainer: Any = None) -> TrainingLoop:
    """A callback gets the arguments and the data set, but not the trainer."""
    # A trainer's loss may wait for the other processes, which need not be auditing.
    loss = _loss_of(trainer) if trainer is not None and args.world_size == 1 else None
    precision = "bf16" if args.bf16 else "fp16" if args.fp16 else getattr(args, "mixed_precision", "no")
    dropped, limit = _dropped(args, dataset), getattr(args, "max_length", None)
    kept = len(dataset) if dropped else 0
    return TrainingLoop(AUTOCAST.get(precision), loss, dropped, kept, limit, args.gradient_checkpointing)


def _loss_of(trainer: Any) -> Loss:
    def loss(model: Any, inputs: dict[str, Any]) -> Tensor:
        # A copy takes whatever compute_loss counts or logs.
        stand_in = copy(trainer)
        stand_in.state, stand_in._metrics = deepcopy((trainer.state, getattr(trainer, "_metrics", None)))
        stand_in.log, stand_in.current_gradient_accumulation_steps = lambda *_, **__: None, 1
        targets = inputs.get("shift_labels", inputs["labels"])
        return stand_in.compute_loss(model, inputs, num_items_in_batch=(targets != IGNORED).sum())

    return loss


def _dropped(args: Any, dataset: Any) -> int | None:
    """TRL's trainers filter out the rows that max_length leaves of no use. The table beneath still has them."""
    kinds = {kind.__name__ for kind in type(args).__mro__}
    if "SFTConfig" in kinds:
        filters = not (args.dataset_kwargs or {}).get("skip_prepare_dataset") and not args.packing
    elif "DPOConfig" in kinds:
        filters = args.truncation_mode == "keep_start"
    else:
        filters = "RewardConfig" in kinds
    if not filters or getattr(dataset, "_indices", None) is None or args.max_length is None:
        return None
    return dataset.data.num_rows - len(dataset)
