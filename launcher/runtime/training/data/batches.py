"""Loads batches, each sample and each collation under a seed of its own, in this process or in workers."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from launcher.runtime.training.data.samples import load_sample
from launcher.runtime.training.data.slots import ThroughSlots, workers_fork
from launcher.runtime.training.data.streaming.dataset import Streamed
from launcher.runtime.training.data.streaming.reading import Fetched, read_ahead
from launcher.runtime.training.data.streaming.shuffle import Draw
from launcher.runtime.training.data.transfer import onto_device
from launcher.runtime.training.seeds import reseed_cpu

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class BatchRequest:
    indices: Sequence[int]
    sample_seed: tuple[int | str, ...]  # each sample's index is added to it
    collate_seed: tuple[int | str, ...]
    fetched: Fetched | None = None  # for a streamed dataset


def with_samples(dataset: Streamed, wanted: Iterable[tuple[BatchRequest, Sequence[Draw]]]) -> Iterator[BatchRequest]:
    return (replace(request, fetched=fetched) for request, fetched in read_ahead(dataset, wanted))


def size_of(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"{type(dataset).__name__} is not a map-style dataset. The runtime picks samples by index, so pass "
            "something with __len__ and __getitem__, and no DataLoader around it."
        )
    return len(dataset)


def load_batches(
    dataset: Any, requests: Iterable[BatchRequest], collate: Collate | None, workers: int, device: torch.device
) -> Generator[Any, None, None]:
    """One batch for each request, on the device. The workers end when the generator is closed."""
    with closing(load_on_host(BatchSource(dataset, collate or default_collate), requests, workers, device)) as loaded:
        yield from onto_device(loaded, workers, device)


def load_on_host(
    source: Any, requests: Iterable[Any], workers: int, device: torch.device
) -> Generator[Any, None, None]:
    """`source[request]` for each."""
    loaded: Iterable[Any] = (source[request] for request in requests)
    if workers:
        if isinstance(source, BatchSource) and isinstance(source.dataset, Streamed) and workers_fork():
            with suppress(OSError):  # a limit on addresses
                source = ThroughSlots(source, workers)
                requests = map(source.packed, requests)
        loaded = DataLoader(
            source,
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=device.type == "cuda",
            worker_init_fn=outlast_sigterm,
            generator=torch.Generator(),
        )
    yield from loaded


@dataclass
class BatchSource:
    dataset: Any
    collate: Collate

    def __post_init__(self) -> None:
        self._may_draw = not _only_looks_up(self.dataset)

    def __getitem__(self, request: BatchRequest) -> Any:
        return self.collated(request, [self.sample(request, index) for index in request.indices])

    def sample(self, request: BatchRequest, index: int) -> Any:
        if self._may_draw:
            turn = request.fetched and request.fetched.turns.get(index)
            reseed_cpu(*request.sample_seed, index, *([turn] if turn else []))
        return load_sample(self.dataset, index, request.fetched)

    def collated(self, request: BatchRequest, samples: list[Any]) -> Any:
        reseed_cpu(*request.collate_seed)
        return self.collate(samples)


def _only_looks_up(dataset: Any) -> bool:
    """Such a dataset draws no random numbers, and seeding would cost more than its samples do."""
    if isinstance(dataset, Streamed):
        return not any(part.transform for part, _ in dataset.parts)
    if type(dataset) is Subset:
        return _only_looks_up(dataset.dataset)
    return type(dataset) in (TensorDataset, torch.Tensor, list, range)


def _unchanged(batch: Any) -> Any:
    return batch


def outlast_sigterm(worker: int) -> None:
    """torchrun and Slurm signal the workers too, and the rank needs them until it has saved."""
    if not hasattr(signal, "sigwaitinfo"):  # macOS
        return
    rank = getattr(multiprocessing.parent_process(), "pid", None)

    def end_when_the_rank_says_so() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != rank:
            pass
        os._exit(0)

    # Ignoring the signal would hang a rank at exit, where multiprocessing terminates its children and waits for them.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=end_when_the_rank_says_so, daemon=True).start()
