"""Logs what a script's optimizers are given, so that `launch drill` can compare it between host counts.

Training amplifies rounding until the final weights no longer tell it from a fault. The first gradient still does.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from launcher.contract.events import UpdateEvent, format_event

_SAMPLED_VALUES = 1000


def install() -> None:
    """Changes nothing that the script computes."""
    updates: Counter[int] = Counter()

    # After the update, since a closure computes the gradient inside it.
    def trace(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        updates[id(optimizer)] += 1
        count, groups = updates[id(optimizer)], optimizer.param_groups
        # The first, the second, the fourth and so on.
        if count.bit_count() != 1:
            return
        gradient = _sample([each for group in groups for each in group["params"]]) if count == 1 else []
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            event = UpdateEvent(updates.total(), [float(group.get("lr") or 0) for group in groups], gradient)
            print(format_event(event), file=sys.__stdout__, flush=True)

    register_optimizer_step_post_hook(trace)


def _sample(parameters: list[torch.Tensor]) -> list[float]:
    """Collective where the model is sharded."""
    stride = math.ceil(sum(each.numel() for each in parameters) / _SAMPLED_VALUES) | 1
    values: list[float] = []
    for parameter in parameters:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        whole = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.to_dense()
        values += whole.flatten()[::stride].real.tolist()
    return values
