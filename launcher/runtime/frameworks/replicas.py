"""What a model under DDP needs, to resume exactly and to be sure that the ranks train one model."""

from __future__ import annotations

from hashlib import blake2b

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from launcher.runtime.training.fingerprint import fingerprints
from launcher.runtime.training.guards.agreement import ReplicasDiffer
from launcher.runtime.training.peers import Peers


def settle_buckets(model: nn.Module) -> None:
    """DDP lays out its buckets anew after the first backward pass, which changes the order of a sum of three or more.

    So the first step after a resume would round otherwise. An empty pass gets that over with.
    """
    if not (replica := replica_in(model)) or dist.get_world_size() < 3:
        return
    sparse = any(getattr(each, "sparse", None) is True for each in replica.modules())
    if replica.find_unused_parameters or replica.static_graph or sparse:
        return
    with torch.enable_grad():
        zero = torch.stack([each.sum().float() * 0 for each in _trained(replica).values()]).sum()
        replica.reducer.prepare_for_forward()
        replica.reducer.prepare_for_backward([])
        zero.backward()
    replica.zero_grad()


def check_agreement(model: nn.Module, peers: Peers, step: int) -> None:
    """Collective. Raises on all ranks, or on none."""
    if not (replica := replica_in(model)) or peers.size == 1:
        return
    mine = fingerprints(_trained(replica).items())
    # One number for them all settles the usual case.
    digest = blake2b(repr(mine).encode(), digest_size=8).digest()
    if len(set(peers.gather_integer(int.from_bytes(digest, "little", signed=True)))) == 1:
        return
    first = peers.from_first(mine)
    for rank, names in enumerate(peers.gather([name for name in mine if mine[name] != first.get(name)][:1])):
        if names:
            raise ReplicasDiffer(
                f"after {step} steps {names[0]} differs between rank 0 and rank {rank}, so they no longer train one "
                "model. DDP averages only the parameters that required a gradient when training began, and each rank "
                "must apply the same LR. To train on one process, set resources.instance_count and "
                "resources.processes_per_host to 1."
            )


def replica_in(model: nn.Module) -> DistributedDataParallel | None:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    return model if isinstance(model, DistributedDataParallel) else None


def _trained(replica: DistributedDataParallel) -> dict[str, nn.Parameter]:
    named = replica.module.named_parameters()
    return {name: each for name, each in named if each.requires_grad and name not in replica.parameters_to_ignore}
