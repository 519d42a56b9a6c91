"""Optimizers by name."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn

OPTIMIZERS = ("sgd", "adam", "adamw", "lamb")


def parameter_groups(model: nn.Module, weight_decay: float, *, decay_all: bool = False) -> list[dict[str, Any]]:
    """The trainable parameters. Biases and norm scales, which have one dimension, decay only with `decay_all`."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    decayed = [parameter for parameter in trainable if decay_all or parameter.ndim > 1]
    spared = [parameter for parameter in trainable if not decay_all and parameter.ndim <= 1]
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": spared, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def build_optimizer(
    name: str,
    model: nn.Module,
    *,
    lr: float | None,
    weight_decay: float,
    decay_all: bool = False,
    momentum: float = 0.9,
    **options: Any,
) -> torch.optim.Optimizer:
    """Call it once the model is on its device. `momentum` is SGD's; `options`, such as `betas`, go to the class."""
    if lr is None:
        raise ValueError("there is no learning rate. Set scaling.base_lr in the spec.")
    groups = parameter_groups(model, weight_decay, decay_all=decay_all)
    if name == "lamb":
        from timm.optim import Lamb  # torch has none, and importing timm takes seconds

        kind: Any = Lamb
    else:
        kind = {
            "sgd": partial(torch.optim.SGD, momentum=momentum),
            "adam": torch.optim.Adam,
            "adamw": torch.optim.AdamW,
        }[name]
        # A fused step takes float16's overflow flag on the device, where the plain one waits to read it.
        if groups[0]["params"][0].is_cuda:
            options.setdefault("fused", True)
    optimizer = kind(groups, lr=lr, **options)
    if name == "sgd" and momentum and options.get("fused"):
        # Fused SGD leaves these uninitialised if its first step is skipped, as float16's usually is.
        for group in groups:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
