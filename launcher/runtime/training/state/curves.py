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
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from launcher.contract.manifest import CheckpointError
from launcher.runtime.training.state.retune import BASE_RATES, MEMBER_KEYS, Change

_ADDED_AT = "added_at"  # in a group that was added in training: how often the scheduler had stepped by then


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
                group.setdefault(_ADDED_AT, max(_count(each) for each in self._outer if each.optimizer is optimizer))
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
                functions = [each for each in _within(scheduler) if isinstance(each, LambdaLR) and at.other_length]
                if reshaped or any(_function_differs(each, changes) for each in functions):
                    self._move(scheduler.optimizer, at, say)

    def _move(self, optimizer: Optimizer, at: ResumePoint, say: Callable[[str], None]) -> None:
        together = [each for each in self._outer if each.optimizer is optimizer]
        before = float(optimizer.param_groups[0]["lr"])
        # A LambdaLR sets the LR, and the others multiply it.
        replayed = sorted(
            filter(_replayable, together), key=lambda each: (not isinstance(each, LambdaLR), _count(each))
        )
        self._replay(optimizer, replayed, at)
        if not math.isclose(before, after := float(optimizer.param_groups[0]["lr"])):
            say(f"The LR follows the new curve, which has {after:.6g} here. The old one had {before:.6g}.")
            if len(replayed) < len(together):
                say("Warning: what a scheduler such as ReduceLROnPlateau had taken off the LR is not carried over.")

    def _replay(self, optimizer: Optimizer, schedulers: list[LRScheduler], at: ResumePoint) -> None:
        """Steps them from their start. A group that was added in training joins where it did then."""
        counts = [_count(each) - self._start[id(each)].count for each in schedulers]
        groups, known = optimizer.param_groups, len(self._start[id(schedulers[0])].groups)
        added, groups[known:] = groups[known:], []
        for each in schedulers:
            self._start[id(each)].apply(each)

        def join(until: float) -> None:
            while added and added[0].get(_ADDED_AT, 0) <= until:
                groups.append(added.pop(0))
                groups[-1]["lr"] = deepcopy(groups[-1].get("initial_lr", groups[-1]["lr"]))
                self.extend(optimizer)

        with warnings.catch_warnings():
            # torch objects to a scheduler that steps before its optimizer.
            warnings.simplefilter("ignore")
            for each, count in zip(schedulers, counts, strict=True):
                # One that has stepped with every step keeps its place in the epochs when the batch size changes.
                for done in range(at.position if count == at.position_then else count):
                    join(done)
                    each.step()
        join(math.inf)


class _Position:
    """A scheduler's state, and the settings of its optimizer's groups."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.count, self._state = _count(scheduler), deepcopy(scheduler.state_dict())
        self.groups = [
            {key: deepcopy(value) for key, value in group.items() if key not in MEMBER_KEYS}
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


def _function_differs(scheduler: LambdaLR, changes: Sequence[Change]) -> bool:
    """A function's own settings cannot be seen, so a change shows only in its value."""
    if scheduler.last_epoch < 0:
        return False
    base = next((change.then for change in changes if change.path.endswith("base_lrs/0")), scheduler.base_lrs[0])
    now = float(base * scheduler.lr_lambdas[0](scheduler.last_epoch))
    return not math.isclose(now, float(scheduler.get_last_lr()[0]), rel_tol=1e-6)
