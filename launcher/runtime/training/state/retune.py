"""Lets settings that changed since a checkpoint take effect, where torch's load_state_dict would undo them.

A checkpoint records how the script had set up each optimizer and scheduler. What the script now sets up otherwise is a
deliberate change; everything else comes from the checkpoint.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from launcher.contract.manifest import CheckpointError

BASE_RATES = ("base_lrs", "base_values")  # in the state of torch's schedulers, and of timm's
MEMBER_KEYS = ("params", "param_names")  # all else in an optimizer's group is a setting


class Change(NamedTuple):
    path: str
    then: Any
    now: Any
    added: int = 0  # groups that were added in training, and so have no part in it

    @property
    def announcement(self) -> str | None:
        if self.added:
            return f"Warning: {self.path} has {self.added} that were added in training, and keep the settings they had."
        if {"initial_lr", *BASE_RATES}.isdisjoint(self.path.split("/")):
            return f"{self.path} changed from {self.then} to {self.now}, which takes effect from here."
        return None


def setup_of(holder: Any) -> dict[str, Any]:
    """Call it before the first step. Only optimizers, schedulers and what holds them have settings."""
    if isinstance(holder, Optimizer):
        settings = _settings_in({"param_groups": holder.param_groups})
    elif isinstance(holder, LRScheduler):
        settings = holder.state_dict()
    else:
        return {"class": None, "settings": _plain(_settings_in(holder.state_dict()))}
    return {"class": type(holder).__name__, "settings": _plain(settings)}


def _settings_in(state: Any) -> dict[str, Any] | None:
    """Knows optimizers and schedulers by their keys, as they may be timm's, or inside an object of the script's."""
    if type(state) is not dict:
        return None
    if "param_groups" in state:
        # A scheduler has already changed `lr`, and kept the script's own in `initial_lr`.
        groups = [{**group, "lr": group.get("initial_lr", group["lr"])} for group in state["param_groups"]]
        return {"param_groups": groups}
    if any(key in state for key in BASE_RATES):
        return state
    return {key: found for key, item in state.items() if (found := _settings_in(item))} or None


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items() if key not in (*MEMBER_KEYS, "_last_lr")}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else deepcopy(value)


def retune(saved: Any, then: Any, now: Any, path: str) -> tuple[Any, list[Change]]:
    """The saved state, with the differences between the two set-ups applied, and those differences."""
    changes: list[Change] = []
    return _retune(saved, then, now, path, changes), changes


def _retune(saved: Any, then: Any, now: Any, path: str, changes: list[Change]) -> Any:
    if then == now:
        return saved
    if type(saved) is type(then) is type(now) is dict:
        return saved | {
            key: _retune(saved[key], then[key], value, f"{path}/{key}", changes)
            if key in saved and key in then
            else value
            for key, value in now.items()
        }
    if type(saved) is type(then) is type(now) is list and _line_up(len(saved), len(then), len(now), path):
        triples = enumerate(zip(saved, then, now, strict=False))
        retuned = [_retune(*triple, f"{path}/{index}", changes) for index, triple in triples]
        if saved[len(now) :] and path.endswith("/param_groups"):
            changes.append(Change(path, then, now, len(saved) - len(now)))
        return retuned + saved[len(then) :]
    if path.endswith("/param_groups"):
        raise CheckpointError(f"{path}: the checkpoint has {len(saved)} groups and the script has {len(now)}.")
    if _plain(saved) == then:
        result = torch.tensor(now, dtype=saved.dtype) if isinstance(saved, torch.Tensor) else now
    elif path.endswith("/lr") and then:
        result = saved * (now / then)
    else:
        raise CheckpointError(
            f"{path} was set up as {then} and now as {now}, but training has since moved it to {saved}, so the change "
            "cannot be applied. Set it back to resume, or start a new run."
        )
    changes.append(Change(path, then, now))
    return result


def _line_up(saved: int, then: int, now: int, path: str) -> bool:
    """What has an item for each group may have grown in training."""
    return saved == then == now or (then <= now <= saved and path.endswith(("param_groups", "lr_lambdas", *BASE_RATES)))
