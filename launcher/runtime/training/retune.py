"""Lets settings that changed since a checkpoint take effect, where torch's load_state_dict would undo them.

A checkpoint records how the script had set up each optimizer and scheduler. What the script now sets up otherwise is a
deliberate change; everything else comes from the checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from launcher.runtime.checkpoints.manifest import CheckpointError


def setup_of(holder: Any) -> dict[str, Any]:
    """Call it before the first step. Only optimizers and schedulers have one."""
    if isinstance(holder, Optimizer):
        # A scheduler has already changed `lr`, and kept the script's own in `initial_lr`.
        groups = [{**group, "lr": group.get("initial_lr", group["lr"])} for group in holder.param_groups]
        settings = {"param_groups": groups}
    elif isinstance(holder, LRScheduler):
        settings = holder.state_dict()
    else:
        return {"class": None, "settings": None}
    return {"class": type(holder).__name__, "settings": _plain(settings)}


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items() if key not in ("params", "param_names", "_last_lr")}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else deepcopy(value)


def retune(saved: Any, then: Any, now: Any, path: str, say: Callable[[str], None]) -> Any:
    """The saved state, with the differences between the two set-ups applied."""
    if then == now:
        return saved
    if type(saved) is type(then) is type(now) is dict:
        return saved | {
            key: retune(saved[key], then[key], value, f"{path}/{key}", say) if key in saved and key in then else value
            for key, value in now.items()
        }
    if type(saved) is type(then) is type(now) is list and len(saved) == len(then) == len(now):
        triples = enumerate(zip(saved, then, now, strict=True))
        return [retune(*triple, f"{path}/{index}", say) for index, triple in triples]
    if path.endswith("/param_groups"):
        raise CheckpointError(f"{path}: the checkpoint has {len(then)} groups and the script has {len(now)}.")
    if _plain(saved) == then:
        result = now
    elif path.endswith("/lr") and then:
        result = saved * (now / then)
    else:
        raise CheckpointError(
            f"{path} was set up as {then} and now as {now}, but training has since moved it to {saved}, so the change "
            "cannot be applied. Set it back to resume, or start a new run."
        )
    if not path.endswith("/initial_lr") and "/base_lrs/" not in path:
        say(f"{path} changed from {then} to {now}, which takes effect from here.")
    return result
