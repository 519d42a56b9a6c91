"""Keeps torch's and timm's LR schedulers on their curves when a resume changes those, or an optimizer gains a group.

Most of torch's work out each LR from the one before. Given a longer curve they would go on from the end of the old
one, where the LR is 0, and stay there.
"""

from __future__ import annotations

import inspect
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from launcher.contract.manifest import CheckpointError
from launcher.runtime.training.state.retune import BASE_RATES, Change


@dataclass(frozen=True)
class ResumePoint:
    """Where a resume takes up."""

    epoch: int
    position_then: int  # in steps of the checkpoint's batch size
    position: int  # in steps of today's
    other_length: bool  # the run has another number of steps than it had


class Schedulers:
    """Make it before the restore, while the schedulers stand at the start of the curves that are now wanted."""

    def __init__(self, schedulers: Iterable[Any]) -> None:
        self._all = [each for each in schedulers if isinstance(each, LRScheduler)]
        nested = {id(inner) for each in self._all for inner in vars(each).get("_schedulers", ())}
        self._outer = [each for each in self._all if id(each) not in nested]
        self._start = {id(each): _Position(each) for each in self._outer}

    def extend(self, optimizer: Optimizer, *, restoring: bool = False) -> None:
        """Gives the optimizer's schedulers what they need for groups that it did not have when they were made.

        When `restoring`, that is only what their state dicts cannot hold.
        """
        groups = optimizer.param_groups
        for scheduler in (each for each in self._all if each.optimizer is optimizer):
            own, kind = vars(scheduler), type(scheduler).__name__
            functions = own.get("lr_lambdas", [])
            if len(set(map(id, functions))) == 1:
                own["lr_lambdas"] = functions[:1] * len(groups)
            if restoring:
                continue
            cyclic = len(own.get("max_lrs", groups)) < len(groups) or (
                isinstance(scheduler, OneCycleLR) and "max_lr" not in groups[-1]
            )
            if cyclic or len(set(map(id, functions))) > 1:
                raise CheckpointError(
                    f"the optimizer has gained a group, and its {kind} has no curve for it that a resume could "
                    "rebuild. Make all groups before the scheduler and freeze the layers that must wait, or use "
                    "runtime.Schedule."
                )
            for group in groups[len(own.get("base_lrs", groups)) :]:
                own["base_lrs"].append(group.setdefault("initial_lr", deepcopy(group["lr"])))

    def follow(
        self, held: Sequence[Any], changes: Sequence[Change], at: ResumePoint, say: Callable[[str], None]
    ) -> None:
        """Call it after the restore, for the objects behind one entry of `state` and the changes to that entry."""
        for scheduler in held:
            reshaped = any(_reshapes(change, _count(scheduler)) for change in changes)
            if hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs") and reshaped:
                # timm's heed one of the two, and work out the LR from the number alone.
                scheduler.step(at.epoch)
                scheduler.step_update(at.position)
            elif id(scheduler) in self._start and _replayable(scheduler):
                # A function's own settings cannot be seen, so a change shows only in its values.
                hidden = at.other_length and any(
                    "lr_lambdas" in vars(each) for each in self._beside(scheduler, self._all)
                )
                if reshaped or hidden:
                    self._move(scheduler, at, say, reshaped=reshaped)

    def _beside(self, scheduler: LRScheduler, among: list[LRScheduler]) -> list[LRScheduler]:
        return [each for each in among if each.optimizer is scheduler.optimizer]

    def _move(self, scheduler: LRScheduler, at: ResumePoint, say: Callable[[str], None], *, reshaped: bool) -> None:
        together = self._beside(scheduler, self._outer)
        restored = {id(each): _Position(each) for each in together}
        counts = {id(each): _count(each) - self._start[id(each)].count for each in together if _replayable(each)}
        # One that has stepped with every step keeps its place in the epochs when the batch size changes.
        moved = {key: at.position if count == at.position_then else count for key, count in counts.items()}
        before = _rates(scheduler)
        self._replay(together, moved if reshaped else counts)
        if all(map(_close, before, _rates(scheduler))) and (moved == counts or not reshaped):
            for each in together:
                restored[id(each)].apply(each)
            return
        if moved != counts and not reshaped:
            self._replay(together, moved)
        say(
            f"The LR follows the new curve, which has {_rates(scheduler)[0]:.6g} here. The old one had {before[0]:.6g}."
        )
        if len(counts) < len(together):
            say("Warning: what a scheduler such as ReduceLROnPlateau had taken off the LR is not carried over.")

    def _replay(self, together: list[LRScheduler], counts: dict[int, int]) -> None:
        together = [each for each in together if id(each) in counts]
        groups = together[0].optimizer.param_groups
        known = len(self._start[id(together[0])].groups)
        added, groups[known:] = groups[known:], []
        with warnings.catch_warnings():
            # torch objects to a scheduler that steps before its optimizer.
            warnings.simplefilter("ignore")
            for each in together:
                self._start[id(each)].apply(each)
            for each in together:
                for _ in range(counts[id(each)]):
                    each.step()
        groups.extend(added)
        self.extend(together[0].optimizer)
        for group in added:
            group["lr"] = group["initial_lr"] * float(groups[0]["lr"] / groups[0]["initial_lr"])


class _Position:
    """A scheduler's state, and the settings of its optimizer's groups."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.count, self._state = _count(scheduler), deepcopy(scheduler.state_dict())
        self.groups = [
            {key: deepcopy(value) for key, value in group.items() if key not in ("params", "param_names")}
            for group in scheduler.optimizer.param_groups
        ]
        self._functions = [(each, list(each.lr_lambdas)) for each in _within(scheduler) if "lr_lambdas" in vars(each)]

    def apply(self, scheduler: LRScheduler) -> None:
        for each, functions in self._functions:
            each.lr_lambdas = list(functions)
        scheduler.load_state_dict(deepcopy(self._state))
        for group, settings in zip(scheduler.optimizer.param_groups, self.groups, strict=False):
            group.update(deepcopy(settings))


def _within(scheduler: Any) -> list[Any]:
    return [scheduler, *(each for inner in vars(scheduler).get("_schedulers", ()) for each in _within(inner))]


def _count(scheduler: Any) -> int:
    """A ChainedScheduler leaves the counting to its parts."""
    parts = _within(scheduler) if isinstance(scheduler, LRScheduler) else []
    return next((each.last_epoch for each in parts if hasattr(each, "last_epoch")), 0)


def _replayable(scheduler: LRScheduler) -> bool:
    """Not so if it steps by a metric."""
    return all(each.default is not each.empty for each in inspect.signature(scheduler.step).parameters.values())


def _reshapes(change: Change, count: int) -> bool:
    """A new rate of decay applies from here on, and a new base rate has been applied in proportion."""
    if not {"param_groups", "gamma", "max_lrs", *BASE_RATES}.isdisjoint(change.path.split("/")):
        return False
    if isinstance(change.now, Counter):
        return any(milestone <= count for milestone in (change.then - change.now) + (change.now - change.then))
    return True


def _rates(scheduler: LRScheduler) -> list[float]:
    return [float(group["lr"]) for group in scheduler.optimizer.param_groups]


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-9)
