"""Takes over a script's DataLoader, so that a step's micro-batches follow from the seed and the step alone."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from launcher.runtime.frameworks.batch_plan import BatchPlan
from launcher.runtime.frameworks.saying import say_once
from launcher.runtime.training.data.batches import outlast_sigterm
from launcher.runtime.training.data.samples import load_sample
from launcher.runtime.training.data.streaming.arrangement import Arrangement
from launcher.runtime.training.data.streaming.dataset import Streamed
from launcher.runtime.training.data.streaming.mixing import Mixture, check_not_wrapped, refusal
from launcher.runtime.training.data.streaming.reading import Fetched, read_ahead
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.seeds import derive, reseed_cpu, undisturbed


class Slot(NamedTuple):
    """One micro-batch of one rank."""

    step: int  # within the epoch
    place: int  # among the step's micro-batches; -1 for a filler, which keeps a rank in step and has no weight
    in_step: int  # the step's micro-batches, fillers aside
    on_rank: int  # those that each rank runs in the step, fillers included


@dataclass(frozen=True)
class Source:
    """What the script's loader draws from, and how."""

    loader: Any
    sampler: Any
    batch_size: int
    drop_last: bool

    @classmethod
    def of(cls, loader: Any, peers: Peers) -> Source | str:
        """Collective. Or why it cannot be taken over."""
        found = cls._of(loader)
        sizes = set(peers.gather(None if isinstance(found, str) else len(found)))
        return found if len(sizes) == 1 else "the ranks have datasets of different sizes"

    @classmethod
    def _of(cls, loader: Any) -> Source | str:
        if not isinstance(loader, DataLoader):
            return f"the training data is a {type(loader).__name__}, and not one DataLoader"
        if isinstance(loader.dataset, IterableDataset):
            return "the dataset is iterable, and has no position to return to"
        kind = next(each for each in type(loader).__mro__ if {"__iter__", "_get_iterator"} & vars(each).keys())
        if kind is not DataLoader and not kind.__module__.startswith("accelerate."):
            return f"{kind.__name__} goes through its batches in a way of its own"
        batches = loader.batch_sampler
        # Accelerate wraps it in one that deals the batches.
        batches = getattr(batches, "batch_sampler", batches)
        if type(batches) is not torch.utils.data.BatchSampler:
            return "the loader makes its batches in a way of its own"
        if isinstance(batches.sampler, DistributedSampler) and type(batches.sampler) is not DistributedSampler:
            return f"{type(batches.sampler).__name__} divides the samples among the ranks in a way of its own"
        return cls(loader, batches.sampler, batches.batch_size, batches.drop_last)

    def __len__(self) -> int:
        return len(self.loader.dataset if isinstance(self.sampler, DistributedSampler) else self.sampler)

    @property
    def shuffles(self) -> bool:
        """In the plain way, which takes each sample once."""
        sampler = self.sampler
        plain = isinstance(sampler, RandomSampler) and not sampler.replacement and len(self) == len(self.loader.dataset)
        return plain or (isinstance(sampler, DistributedSampler) and sampler.shuffle)

    @property
    def keeps_order(self) -> bool:
        return not self.shuffles and isinstance(self.sampler, SequentialSampler | DistributedSampler)

    def arrangement(self, seed: int, plan: BatchPlan) -> Arrangement | None:
        if not isinstance(dataset := self.loader.dataset, Streamed):
            check_not_wrapped(dataset)
            return None
        if isinstance(dataset, Mixture) and not self.shuffles:
            raise ValueError(refusal("a loader without shuffle=True, or with a sampler of its own,"))
        sizes = {"global_batch": plan.global_batch, "device_batch": plan.asked or plan.device_batch}
        return Arrangement.chosen(dataset, seed, sizes)

    def order(self, seed: int, epoch: int) -> Sequence[int]:
        sampler, own = self.sampler, derive(seed, "order", epoch)[2]
        if self.shuffles:
            return np.random.RandomState(own).permutation(len(self)).tolist()
        if self.keeps_order:
            return range(len(self))
        with undisturbed():
            reseed_cpu(seed, "order", epoch)
            for generator in getattr(sampler, "__dict__", {}).values():
                _seed(generator, own)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            return list(sampler)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(seed)


class MicroBatches:
    """An epoch's last micro-batch is filled up from the epoch's start, as the frameworks do for several ranks."""

    def __init__(
        self, source: Source, plan: BatchPlan, seed: int, peers: Peers, streaming: Arrangement | None = None
    ) -> None:
        self.source, self.plan, self._seed, self.peers, self._streaming = source, plan, seed, peers, streaming
        if streaming and source.shuffles:
            say_once(streaming.description(plan.global_batch, plan.device_batch, peers.size))
        elif streaming and source.keeps_order:
            say_once(
                "Warning: the loader does not shuffle, so training goes through the shards in order, and every rank "
                "reads them all. Give it shuffle=True."
            )
        self._per_step = plan.global_batch // plan.device_batch
        samples = len(source) - len(source) % plan.global_batch if source.drop_last else len(source)
        filled = plan.asked or plan.device_batch
        self._count = -(-samples // filled) * filled // plan.device_batch
        self.steps_per_epoch = -(-self._count // self._per_step)
        if not self._count:
            raise ValueError(f"the dataset has {len(source)} samples, which leaves no step of {plan.global_batch}.")

    def limit(self, steps: int) -> None:
        """Ends each epoch early."""
        self.steps_per_epoch = min(self.steps_per_epoch, steps)

    def __len__(self) -> int:
        """This rank's micro-batches in an epoch."""
        return (self.steps_per_epoch - 1) * self.plan.accumulation + len(self.slots(self.steps_per_epoch - 1))

    def slots(self, step: int) -> list[Slot]:
        in_step = min(self._per_step, self._count - step * self._per_step)
        on_rank = -(-in_step // self.peers.size)
        places = (self.peers.rank + turn * self.peers.size for turn in range(on_rank))
        return [Slot(step, place if place < in_step else -1, in_step, on_rank) for place in places]

    def _requests(self, epoch: int, first_step: int) -> Iterator[_Request]:
        source, streaming, size = self.source, self._streaming, self.plan.device_batch
        # A filler from another rank's lane would have this one read that lane too.
        filler = self.peers.rank if streaming else 0
        numbers = (
            step * self._per_step + (slot.place if slot.place >= 0 else filler * (filler < slot.in_step))
            for step in range(first_step, self.steps_per_epoch)
            for slot in self.slots(step)
        )
        places = (((self._seed, epoch, each), range(each * size, (each + 1) * size)) for each in numbers)
        if not (streaming and (source.shuffles or source.keeps_order)):
            order = source.order(self._seed, epoch)
            return (_Request([order[at % len(order)] for at in each], seed) for seed, each in places)
        draw = partial(streaming.draw, epoch) if source.shuffles else streaming.dataset.in_file_order
        samples = len(source)
        drawn = ((seed, [draw(at % samples) for at in each]) for seed, each in places)
        wanted = ((_Request([each.sample for each in draws], seed), draws) for seed, draws in drawn)
        return (request._replace(fetched=fetched) for request, fetched in read_ahead(streaming.dataset, wanted))

    def load(self, epoch: int, first_step: int) -> Iterator[Any]:
        """This rank's micro-batches for the rest of the epoch. Nothing before them is read."""
        theirs = self.source.loader
        requests, workers = self._requests(epoch, first_step), theirs.num_workers
        return iter(
            DataLoader(
                _Collated(theirs.dataset, theirs.collate_fn),
                batch_size=None,
                sampler=requests,
                collate_fn=_unchanged,
                num_workers=workers,
                pin_memory=theirs.pin_memory and torch.cuda.is_available(),
                prefetch_factor=theirs.prefetch_factor,
                multiprocessing_context=theirs.multiprocessing_context,
                worker_init_fn=_WorkerStart(theirs.worker_init_fn),
                generator=torch.Generator(),
            )
        )


class _Request(NamedTuple):
    indices: list[int]
    seed: tuple[int, ...]
    fetched: Fetched | None = None


@dataclass
class _Collated(torch.utils.data.Dataset):
    dataset: Any
    collate: Any

    def __getitem__(self, request: _Request) -> Any:
        indices, seed, fetched = request
        reseed_cpu(*seed, "load")
        if not (together := getattr(self.dataset, "__getitems__", None)):
            return self.collate([load_sample(self.dataset, index, fetched) for index in indices])
        try:
            samples = together(indices)
        except Exception:
            # One at a time shows which it was, if the dataset can do that.
            singly = getattr(type(self.dataset), "__getitem__", None) not in (
                None,
                torch.utils.data.Dataset.__getitem__,
            )
            for index in indices if singly else ():
                load_sample(self.dataset, index)
            raise
        return self.collate(samples)


@dataclass
class _WorkerStart:
    scripts_own: Any

    def __call__(self, worker: int) -> None:
        outlast_sigterm(worker)
        # Scripts look there for their own dataset.
        about: Any = torch.utils.data.get_worker_info()
        object.__setattr__(about, "dataset", about.dataset.dataset)
        if self.scripts_own:
            self.scripts_own(worker)


def _unchanged(batch: Any) -> Any:
    return batch
