"""Learning-rate schedules that are pure functions of the step, and so have nothing to restore."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer

Curve = Callable[[int], float]


class Schedule:
    """Goes in the loop's `state`. Before each step, sets every group's LR to its base LR x curve x warm-up."""

    def __init__(self, optimizer: Optimizer, curve: Curve, *, warmup: float = 0, warmup_from: float = 0.0) -> None:
        self._optimizer, self._curve, self._warmup, self._warmup_from = optimizer, curve, warmup, warmup_from
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])

    def apply(self, step: int) -> None:
        factor = self._curve(step)
        if step < self._warmup:
            factor *= self._warmup_from + (1 - self._warmup_from) * step / self._warmup
        for group in self._optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The step is all the state there is, and the loop restores that."""


def cosine(total: int, floor: float = 0.0, start: float = 0) -> Curve:
    """1 until step `start`, then half a cosine down to `floor` at step `total`."""

    def curve(step: int) -> float:
        progress = min(max(step - start, 0) / max(total - start, 1), 1)
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2

    return curve


def step_decay(milestones: Iterable[int], gamma: float) -> Curve:
    """Multiplies by `gamma` at each of these steps."""
    steps = sorted(milestones)
    return lambda step: gamma ** bisect_right(steps, step)
