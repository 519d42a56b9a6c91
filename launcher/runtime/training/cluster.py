"""Finds this process's place in the cluster, whatever started it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from launcher.contract.layout import SHARED_MACHINE_PORT_VARIABLE

_DEFAULT_PORT = 29500
_LOOPBACK = "127.0.0.1"
# Rank, world size, local rank and local size, as torchrun, Open MPI, MPICH and srun name them.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class DistributedEnv:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    address: str = _LOOPBACK
    port: int = _DEFAULT_PORT
    smddp: bool = False


def find_distributed_env(env: Mapping[str, str]) -> DistributedEnv:
    hosts = json.loads(env.get("SM_HOSTS", "[]"))
    names = next((names for names in _LAUNCHERS if names[0] in env and names[1] in env), None)
    if names:
        rank, world_size, local_rank, local_size = (int(env.get(name, 0)) for name in names)
    elif len(hosts) > 1:
        # No launcher: SageMaker started one plain process on each host.
        rank, world_size, local_rank, local_size = hosts.index(env["SM_CURRENT_HOST"]), len(hosts), 0, 1
    else:
        return DistributedEnv()
    shared_port = env.get(SHARED_MACHINE_PORT_VARIABLE)
    if "MASTER_ADDR" in env:
        address = env["MASTER_ADDR"]
    elif shared_port or world_size in (1, local_size):
        address = _LOOPBACK
    elif hosts:
        address = hosts[0]
    elif "SLURM_STEP_NODELIST" in env:
        address = _first_node(env["SLURM_STEP_NODELIST"])
    else:
        raise RuntimeError(f"rank {rank} of {world_size} cannot find rank 0. Set MASTER_ADDR to its host's name.")
    # Slurm jobs may share a node, so each takes a port of its own.
    port = env.get("MASTER_PORT") or shared_port or _DEFAULT_PORT + int(env.get("SLURM_JOB_ID", 0)) % 2000
    smddp = json.loads(env.get("SM_FRAMEWORK_PARAMS", "{}")).get("sagemaker_distributed_dataparallel_enabled")
    return DistributedEnv(rank, world_size, local_rank, address, int(port), bool(smddp))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_first_rank() -> bool:
    """Works before the ranks have met, and after they have parted."""
    return os.environ.get("RANK", "0") == "0"


def _first_node(nodes: str) -> str:
    """`gpu[03-05,9],login` starts with gpu03."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
