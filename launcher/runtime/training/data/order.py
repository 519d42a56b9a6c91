"""Which samples make up each step. It follows from the seed and the cursor alone, whatever the world size."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np


@dataclass(frozen=True)
class Cursor:
    step: int = 0  # optimizer steps finished
    epoch: int = 0
    offset: int = 0  # samples of this epoch that are done
    grouping: tuple[int, ...] = ()  # the run lengths that this epoch's order was grouped for, if it has begun


@dataclass(frozen=True)
class PlannedStep:
    start: Cursor
    end: Cursor
    micro_batches: list[range]  # places in the epoch's order

    @property
    def samples(self) -> int:
        return self.micro_batches[-1].stop - self.micro_batches[0].start

    @property
    def ends_epoch(self) -> bool:
        return self.end.epoch > self.start.epoch

    def dealt_to(self, rank: int, world_size: int) -> list[range | None]:
        """Every rank gets as many as the busiest, so that their collectives pair up. None is a filler."""
        mine: list[range | None] = list(self.micro_batches[rank::world_size])
        return mine + [None] * (len(self.micro_batches[::world_size]) - len(mine))


@dataclass(frozen=True)
class SampleOrder:
    length: int  # samples in an epoch
    global_batch: int
    device_batch: int
    drop_last: bool = False
    grouping: tuple[int, ...] = ()

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_after(0)

    def steps_left(self, cursor: Cursor, epochs: int) -> int:
        return max(0, epochs * self.steps_per_epoch - self.position(cursor))

    def position(self, cursor: Cursor) -> int:
        """The cursor in steps of today's batch size. It equals `cursor.step` unless a resume changed that size."""
        return (cursor.epoch + 1) * self.steps_per_epoch - self._steps_after(cursor.offset)

    def steps(self, cursor: Cursor) -> Iterator[PlannedStep]:
        """Endless."""
        if not self._steps_after(cursor.offset):
            cursor = Cursor(cursor.step, cursor.epoch + 1)
        while True:
            start = cursor if cursor.offset else Cursor(cursor.step, cursor.epoch, 0, self.grouping)
            stop = min(start.offset + self.global_batch, self.length)
            if self._steps_after(stop):
                cursor = Cursor(start.step + 1, start.epoch, stop, start.grouping)
            else:
                cursor = Cursor(start.step + 1, start.epoch + 1)
            cuts = range(start.offset, stop, self.device_batch)
            yield PlannedStep(start, cursor, [range(cut, min(cut + self.device_batch, stop)) for cut in cuts])

    def _steps_after(self, offset: int) -> int:
        whole, rest = divmod(self.length - offset, self.global_batch)
        return whole + (rest > 0 and not self.drop_last)


def number_keys(keys: Sequence[Hashable]) -> np.ndarray:
    """Numbers the keys in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    # A tensor's elements hash by identity.
    values = keys.tolist() if hasattr(keys, "tolist") else keys
    return np.array([numbers.setdefault(key, len(numbers)) for key in values])


def shuffled(seed: int, size: int, length: int, keys: np.ndarray | None, grouping: tuple[int, ...]) -> np.ndarray:
    """One epoch's sample indices. Where `length` is more than `size`, the order starts over."""
    # RandomState's stream is frozen, so a resume on another NumPy gets the same order.
    order = np.random.RandomState(seed).permutation(size)
    order = order if length == size else np.resize(order, length)
    return order if keys is None else order[_grouped(keys[order], grouping)]


def _grouped(keys: np.ndarray, grouping: tuple[int, ...]) -> np.ndarray:
    """Rearranges places so that runs of the lengths in `grouping` hold one key each. What is left over goes last."""
    queues = np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(keys))[:-1])
    # The key whose next sample comes first in the shuffle goes next, which spreads each key over the whole epoch.
    heads = sorted((int(queue[0]), key) for key, queue in enumerate(queues) if len(queue))
    runs, left_over, lengths = [], [], cycle(grouping)
    length = next(lengths)
    while heads:
        _, key = heapq.heappop(heads)
        run, queues[key] = queues[key][:length], queues[key][length:]
        if len(run) < length:
            left_over.append(run)
            continue
        runs.append(run)
        length = next(lengths)
        if len(queues[key]):
            heapq.heappush(heads, (int(queues[key][0]), key))
    return np.concatenate(runs + left_over)
