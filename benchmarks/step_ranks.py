"""Run by torchrun: steps of about 50 ms under `job.loop`, taking turns with hand-written DDP loops."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from benchmarks.measure import paired
from launcher import runtime
from launcher.runtime.training.seeds import reseed_cpu

BATCH, ROUNDS, STEPS_IN_A_TURN = 28, 200, 3
SEEDS = BATCH + 4  # also for the collation, the micro-batch, and the script's draws before and after it


class Images(Dataset):
    def __init__(self) -> None:
        self._images = torch.randn(256, 3, 32, 32)

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._images[index % 256]


def network() -> nn.Module:
    blocks = [layer for _ in range(2) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.ReLU())]
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), *blocks, nn.Conv2d(16, 3, 1))


def by_hand(dataset: Dataset, *, exact: bool = False) -> Callable[[], None]:
    """`exact` adds the two things that no exact resume can do without: fixed buckets, and derived seeds."""
    model = nn.parallel.DistributedDataParallel(network(), find_unused_parameters=exact, gradient_as_bucket_view=exact)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    batches = iter(DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset)))

    def step() -> None:
        for index in range(SEEDS * exact):
            reseed_cpu(index)
        images = next(batches)
        mse_loss(model(images), images).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_an_exchange(step: Callable[[], None]) -> Callable[[], None]:
    """The least that lets ranks stop at one step: a number from each after every step, which is read a step later."""
    group, numbers = dist.new_group(backend="gloo"), [torch.zeros(1) for _ in range(dist.get_world_size())]
    mine, pending = torch.zeros(1), list[Any]()

    def exchanging() -> None:
        step()
        while pending:
            pending.pop().wait()
        pending.append(dist.all_gather(numbers, mine, group, async_op=True))

    return exchanging


def under_the_loop(job: runtime.Job, dataset: Dataset) -> Callable[[], None]:
    model = job.wrap(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loop = job.loop(dataset, epochs=1, state={"model": model, "optimizer": optimizer})

    def step() -> None:
        current = next(loop)
        for images in current:
            current.backward(mse_loss(model(images), images))
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    job, dataset = runtime.init(scaling={"device_batch": BATCH}), Images()
    steps = {"floor": by_hand(dataset), "ours": under_the_loop(job, dataset), "the floor again": by_hand(dataset)}
    steps["with fixed buckets and seeds"] = by_hand(dataset, exact=True)
    steps["with those and an exchange"] = with_an_exchange(by_hand(dataset, exact=True))
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            for _ in range(STEPS_IN_A_TURN):
                step()
            seconds[name].append((time.perf_counter() - start) / STEPS_IN_A_TURN)
    if job.is_main:
        print("RESULT", json.dumps(paired(seconds)))


if __name__ == "__main__":
    main()
