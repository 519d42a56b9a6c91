"""Shares this machine's cores and GPUs among the hosts."""

import logging
import os
import shutil
import subprocess
import sys

logger = logging.getLogger(__name__)

THREADS_VARIABLE = "OMP_NUM_THREADS"


def threads_for(world_size: int) -> int:
    """Threads for each rank: what the shell asks for, or an equal share of the cores."""
    asked = os.environ.get(THREADS_VARIABLE, "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // world_size)


def visible_gpus() -> list[str]:
    """Their indices or UUIDs. CUDA_VISIBLE_DEVICES narrows them down."""
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout.splitlines()
    gpus = [str(index) for index in range(sum(line.startswith("GPU ") for line in listed))]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not gpus:
        return gpus
    return [gpu for gpu in chosen.replace(" ", "").split(",") if gpu in gpus or gpu.startswith(("GPU-", "MIG-"))]


def gpus_per_host(gpus: list[str], hosts: int, processes_per_host: int | None) -> int:
    """Zero where the ranks would have to share GPUs, which NCCL refuses."""
    share = len(gpus) // hosts
    if gpus and share < (processes_per_host or 1):
        logger.warning(
            "%d processes cannot each have one of this machine's %d GPUs, so all run on the CPU. To use the GPUs, "
            "lower resources.instance_count or resources.processes_per_host under local:.",
            hosts * (processes_per_host or 1),
            len(gpus),
        )
        return 0
    return share
