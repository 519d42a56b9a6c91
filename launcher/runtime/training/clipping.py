"""One norm over gradients that may be dense, sparse or sharded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from launcher.runtime.checkpoints.tensors.compound import is_sharded, local, whole
from launcher.runtime.training.state.groups import parameters_in


@torch.no_grad()
def clip_together(optimizers: Sequence[Optimizer], limit: float) -> torch.Tensor:
    """Gives the norm as it was before."""
    parameters: list[Any] = []
    for optimizer in optimizers:
        earlier = set(map(id, parameters))
        parameters += [each for each in with_gradients(optimizer) if id(each) not in earlier]
    sparse = [each for each in parameters if each.grad.is_sparse]
    sharded = [each for each in parameters if is_sharded(each)]
    dense = [each for each in parameters if not (each.grad.is_sparse or is_sharded(each))]
    if len(parameters) in (len(dense), len(sharded)):
        return whole(clip_grad_norm_(parameters, limit))
    norms = [whole(clip_grad_norm_(kind, math.inf)) for kind in (dense, sharded) if kind]
    norms += [each.grad.coalesce().values().norm() for each in sparse]
    norm = torch.stack([each.float().to(norms[0].device) for each in norms]).norm()
    scale = (limit / (norm + 1e-6)).clamp(max=1.0)
    for each in parameters:
        local(each.grad).mul_(scale.to(each.device))
    return norm


def with_gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for each in parameters_in(optimizer) if each.grad is not None]
