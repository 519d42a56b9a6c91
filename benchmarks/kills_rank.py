"""A run whose steps sleep, as the CPU does while a GPU works. It saves by launch, by a peer, or not at all."""

from __future__ import annotations

import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

WHO, FOLDER, STEPS, UPTIME = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
TRACE = Path(sys.argv[5]).open("a", buffering=1)  # noqa: SIM115 (until the kill)
STEP_SECONDS, MEBIBYTES = 0.25, 256
UNFINISHED = ".sagemaker-ignore"

model = torch.nn.ParameterList(torch.zeros(MEBIBYTES * 2**18 // 16) for _ in range(16))
state: dict[str, Any] = {"model": model.state_dict(), "step": torch.tensor(0)}


def train_one_step() -> None:
    # Every page changes, so that nothing is the same as at the last save.
    for number, tensor in enumerate(state["model"].values(), 1):
        tensor[::1024] += number
    time.sleep(STEP_SECONDS)
    TRACE.write(f"{os.getpid()} {time.time()}\n")


def by_launch() -> None:
    from launcher import runtime

    for _ in runtime.init(scaling={"device_batch": 1}).loop(range(STEPS), epochs=1, state={"model": model}):
        train_one_step()


def by_hand(save: Callable[[], None] | None) -> None:
    """At the best interval for the true rate of faults and the pauses so far, by Young's formula."""
    due, pauses = 0.0, []
    for step in range(int(state["step"]), STEPS):
        train_one_step()
        if save and (start := time.monotonic()) >= due:
            state["step"].fill_(step + 1)
            save()
            pauses.append(time.monotonic() - start)
            due = time.monotonic() + math.sqrt(2 * sorted(pauses)[(len(pauses) - 1) // 2] * UPTIME)


def by_torch_save() -> None:
    path = FOLDER / "last.pt"

    def save() -> None:
        torch.save(state, f"{path}{UNFINISHED}")
        os.replace(f"{path}{UNFINISHED}", path)

    if path.exists():
        stored = torch.load(path, mmap=True)
        model.load_state_dict(stored["model"])
        state["step"].copy_(stored["step"])
    by_hand(save)


def by_async_save() -> None:
    from torch.distributed import checkpoint

    saving: list[Any] = []

    def save() -> None:
        while saving:
            saving.pop().result()
        for old in sorted(FOLDER.iterdir())[:-1]:
            shutil.rmtree(old, ignore_errors=True)
        saving.append(checkpoint.async_save(state, checkpoint_id=FOLDER / f"{int(state['step']):09d}", no_dist=True))

    for folder in sorted(FOLDER.iterdir(), reverse=True):
        try:
            checkpoint.load(state, checkpoint_id=folder, no_dist=True)
            break
        except checkpoint.CheckpointException:  # it had not all reached S3
            shutil.rmtree(folder)
    by_hand(save)


{"ours": by_launch, "torch": by_torch_save, "dcp": by_async_save, "floor": lambda: by_hand(None)}[WHO]()
