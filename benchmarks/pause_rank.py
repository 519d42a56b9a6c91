"""What a save of MEBIBYTES costs: the pause, the time until it is whole on disk, and the bytes that it adds."""

from __future__ import annotations

import argparse
import gc
import hashlib
import json
import os
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch
from torch.distributed import checkpoint

from benchmarks.state import state_of, tensors_in, timed
from launcher import runtime

SAVES = 10


def stored_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def hash_all(tensors: dict[str, torch.Tensor]) -> None:
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.numpy())


def write_and_sync(tensors: dict[str, torch.Tensor], path: Path, seconds: dict[str, list[float]]) -> None:
    seconds["save_file"].append(timed(lambda: safetensors.torch.save_file(tensors, path)))
    with path.open("rb+") as file:
        seconds["synced"].append(seconds["save_file"][-1] + timed(lambda: os.fsync(file.fileno())))
    path.unlink()


def peers_pauses(state: dict[str, torch.Tensor], folder: Path) -> dict[str, float]:
    plain, pauses = min(timed(lambda: torch.save(state, folder / "peer.pt")) for _ in range(2)), []
    for number in range(2):
        start = time.perf_counter()
        saving: Any = checkpoint.async_save(state, checkpoint_id=folder / f"peer-{number}", no_dist=True)
        pauses.append(time.perf_counter() - start)
        saving.result()
    return {"`torch.save`": plain, "`dcp.async_save`": min(pauses)}


def shapes_of(options: argparse.Namespace, device: torch.device) -> dict[str, torch.Size]:
    """From a twin, as the loop is to meet an optimizer that has no state yet."""
    model, optimizer = state_of(options.mebibytes, device, options.frozen)
    optimizer.step()
    return {name: each.shape for name, each in tensors_in(model, optimizer).items()}


def main(options: argparse.Namespace) -> None:
    job, process = runtime.init(), psutil.Process()
    folder, on_gpu = job.checkpoint_dir, job.device.type == "cuda"
    assert folder
    model, optimizer = state_of(options.mebibytes, job.device, options.frozen)
    kept = {name: torch.zeros(shape, pin_memory=on_gpu) for name, shape in shapes_of(options, job.device).items()}
    gc.collect()
    size, before, peak = sum(each.nbytes for each in kept.values()), process.memory_info().rss, 0

    def copy() -> None:
        for name, tensor in tensors_in(model, optimizer).items():
            kept[name].copy_(tensor, non_blocking=on_gpu)
        if on_gpu:
            torch.cuda.synchronize()

    loop = job.loop(range(4096), epochs=1, state={"model": model, "optimizer": optimizer})
    step, sizes = next(loop), [0]
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.first_at - 1):
        optimizer.step()
        step = next(loop)
    for number in range(1, SAVES + 1):
        optimizer.step()
        seconds["copy"].append(timed(copy))
        step.milestone()
        start = time.perf_counter()
        step = next(loop)
        seconds["pause"].append(time.perf_counter() - start)
        while len(list(folder.glob("*/manifest.json"))) < number:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
        seconds["whole"].append(time.perf_counter() - start)
        sizes.append(stored_bytes(folder))
        if options.peers:
            seconds["hash"].append(timed(lambda: hash_all(kept)))
            write_and_sync(kept, folder.parent / "peer.safetensors", seconds)

    moments = 0 if on_gpu else size - sum(each.nbytes for each in model.parameters())
    result = {
        "seconds": {name: statistics.median(times[1:]) for name, times in seconds.items()},
        "first": seconds["pause"][0],
        "copies": (peak - before - moments) / size,
        "stored": (sizes[-1] - sizes[1]) / (SAVES - 1) / size,
        "peers": peers_pauses(tensors_in(model, optimizer), folder.parent) if options.peers else {},
    }
    print("RESULT", json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mebibytes", type=int)
    parser.add_argument("--frozen", type=float, default=0, help="the share of the state that does not change")
    parser.add_argument("--first-at", type=int, default=10, help="the step of the first save")
    parser.add_argument("--peers", action="store_true")
    main(parser.parse_args())
