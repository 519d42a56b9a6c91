"""A model's weights as one plain state dict: gathered, written, and held against another's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from launcher.contract.storage import replacing
from launcher.runtime.checkpoints.tensors.compound import whole
from launcher.runtime.training.models import unwrap


def whole_weights(model: nn.Module, *, wanted: bool) -> dict[str, Any]:
    """The model's state on the CPU; empty unless `wanted`. If the model is sharded, every rank must call."""
    net = unwrap(model)
    weights = net.state_dict()
    for name, value in weights.items():
        gathered = whole(value)
        weights[name] = gathered.cpu() if wanted and isinstance(gathered, torch.Tensor) else value
    return weights if wanted else {}


def write_weights(weights: Mapping[str, Any], path: Path) -> None:
    # Through a file object, or torch puts the temporary name inside and equal models make different files.
    with replacing(path) as unfinished, unfinished.open("wb") as file:
        torch.save(weights, file)


def misfits(own: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, str]:
    """What is wrong with each name that keeps `other` from being loaded into a model whose state is `own`."""
    found = {name: "is missing" for name in own if name not in other}
    for name, value in other.items():
        if name not in own:
            found[name] = "is not in the model"
        elif isinstance(value, torch.Tensor) and value.shape != own[name].shape:
            found[name] = f"is {tuple(value.shape)} and the model's is {tuple(own[name].shape)}"
    return found


def differences(own: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    found = [f"{name} {fault}" for name, fault in misfits(own, other).items()]
    return "; ".join(found[:3]) + (f"; and {len(found) - 3} more" if len(found) > 3 else "")
