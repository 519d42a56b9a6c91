"""`runtime.init`: the device, the process group and the job's settings."""

from __future__ import annotations

import atexit
import os
import socket
import sys
import time
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from launcher.runtime import cuda_start
from launcher.runtime.collective_timeout import collective_timeout
from launcher.runtime.job_record import job_record
from launcher.runtime.signals import tell_supervisor
from launcher.runtime.training.batch_settings import merge_scaling
from launcher.runtime.training.cluster import DistributedEnv, find_distributed_env
from launcher.runtime.training.job import Job
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.precision import dtype_named
from launcher.runtime.training.seeds import reseed

_GLOO_SETTLE_SECONDS = 0.2
_DEFAULTS = (0, "float32", None, None)
_started: tuple[Job, tuple[Any, ...]] | None = None


def init(
    seed: int = 0,
    *,
    precision: str = "float32",
    scaling: Mapping[str, Any] | None = None,
    default_scaling: Mapping[str, Any] | None = None,
) -> Job:
    """Joins the other ranks, seeds every generator alike, and returns the job. A second call returns the same job.

    `scaling` (a script's own flags) overrides the spec's, which overrides `default_scaling` (the script's recipe).
    """
    global _started
    arguments = (seed, precision, scaling, default_scaling)
    if _started:
        if arguments not in (_DEFAULTS, _started[1]):
            raise RuntimeError("runtime.init() was called again with other arguments, which could have no effect.")
        return _started[0]
    tell_supervisor("runtime")
    record = job_record()
    cluster = find_distributed_env(os.environ)
    device = take_device(cluster)
    dtype = dtype_named(precision, "precision")
    join(cluster, device)
    peers = meet()
    spec_scaling = record.settings.scaling if record else {}
    settings = merge_scaling(scaling or {}, spec_scaling, default_scaling or {}, peers.say)
    job = Job(int(seed), device, cluster.local_rank, peers, dtype, settings, record)
    reseed(job.seed, "start")
    _started = job, arguments
    return job


def meet() -> Peers:
    """The ranks of the process group, if there is one."""
    # Local hosts share one name, so the launcher's own idea of the host counts too.
    peers = Peers.meet(" ".join([socket.gethostname(), *map(str, map(os.getenv, ("SM_CURRENT_HOST", "GROUP_RANK")))]))
    atexit.register(_let_gloo_finish, peers)
    return peers


def take_device(cluster: DistributedEnv) -> torch.device:
    if not torch.cuda.is_available():
        if cuda_start.expects_a_gpu():
            raise cuda_start.explained(torch)
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if count > 1 and cluster.local_rank >= count:
        raise RuntimeError(f"local rank {cluster.local_rank} has no GPU: this host has {count}. Start fewer processes.")
    # A launcher may show each process its own GPU alone.
    device = torch.device("cuda", cluster.local_rank if count > 1 else 0)
    torch.cuda.set_device(device)
    return device


def join(cluster: DistributedEnv, device: torch.device) -> None:
    if dist.is_initialized() or cluster.world_size == 1:
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if cluster.smddp:
        import_module("smdistributed.dataparallel.torch.torch_smddp")
        backend = "smddp"
    # Libraries in the script look for torchrun's names.
    os.environ.update(
        MASTER_ADDR=cluster.address,
        MASTER_PORT=str(cluster.port),
        RANK=str(cluster.rank),
        WORLD_SIZE=str(cluster.world_size),
        LOCAL_RANK=str(cluster.local_rank),
    )
    dist.init_process_group(backend, timeout=collective_timeout())
    atexit.register(_leave)


def _leave() -> None:
    # After an exception the peers are in some other collective, and NCCL would wait for them.
    if dist.is_initialized() and not (hasattr(sys, "last_value") and dist.get_backend() != "gloo"):
        dist.destroy_process_group()


def _let_gloo_finish(peers: Peers) -> None:
    """gloo's threads take the GIL to free the last collective's tensors, and they outlive a destroyed group.

    One that still waits for it when Python shuts down aborts the process, and a finished job would read Failed.
    torch offers no way to join them.
    """
    if peers.size > 1 or dist.is_initialized():
        time.sleep(_GLOO_SETTLE_SECONDS)
