"""Reads the blocks of coming micro-batches in the background, and keeps each for as long as its window lasts."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from launcher.runtime.training.data.streaming.dataset import ReadBlock, Streamed
from launcher.runtime.training.data.streaming.shuffle import Draw

_T = TypeVar("_T")
_BlockName = tuple[int, int]

# Enough to hide S3's delay.
_THREADS = 16
_AHEAD_BYTES, _AHEAD_SAMPLES = 128 << 20, 32768
# The first step does not wait for all that to be planned.
_RAMP = 16


class Fetched(NamedTuple):
    """Stands in for the dataset, with some of its samples as they are stored. A worker then reads no file."""

    stored: dict[int, Any]
    turns: dict[int, int]  # those that are not 0


@dataclass
class _Planned:
    request: Any
    draws: Sequence[Draw]
    sources: list[tuple[Future[ReadBlock], int]]
    new_bytes: float = 0.0


def read_ahead(
    dataset: Streamed, wanted: Iterable[tuple[_T, Sequence[Draw]]]
) -> Generator[tuple[_T, Fetched], None, None]:
    """Each request with its samples. Only blocks that hold one of those are read."""
    pool, coming = ThreadPoolExecutor(_THREADS, "reading"), iter(wanted)
    shelves, queue = _Shelves(dataset, pool), deque[_Planned]()
    new_bytes, samples = 0.0, 0
    try:
        while True:
            for _ in range(_RAMP):
                is_full = len(queue) > 1 and (new_bytes > _AHEAD_BYTES or samples > _AHEAD_SAMPLES)
                if is_full or not (upcoming := next(coming, None)):
                    break
                queue.append(planned := shelves.plan(*upcoming))
                new_bytes, samples = new_bytes + planned.new_bytes, samples + len(planned.draws)
            if not queue:
                return
            planned = queue.popleft()
            new_bytes, samples = new_bytes - planned.new_bytes, samples - len(planned.draws)
            pairs = zip(planned.draws, planned.sources, strict=True)
            stored = {draw.sample: block.result()[number] for draw, (block, number) in pairs}
            yield planned.request, Fetched(stored, {draw.sample: draw.turn for draw in planned.draws if draw.turn})
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Shelves:
    """A block lives while a shelf or a planned request holds it."""

    def __init__(self, dataset: Streamed, pool: ThreadPoolExecutor) -> None:
        self._dataset, self._pool = dataset, pool
        self._alive: WeakValueDictionary[_BlockName, Future[ReadBlock]] = WeakValueDictionary()
        self._shelves: dict[Hashable, tuple[Hashable, dict[_BlockName, Future[ReadBlock]]]] = {}

    def plan(self, request: Any, draws: Sequence[Draw]) -> _Planned:
        planned = _Planned(request, draws, [])
        for draw in draws:
            part, index = self._dataset.locate(draw.sample)
            block = part.blocks.slot_of(index)
            window, shelf = self._shelves.get(draw.shelf) or (self, {})
            if window != draw.window:
                self._shelves[draw.shelf] = draw.window, (shelf := {})
            if not (read := shelf.get(name := (id(part), block)) or self._alive.get(name)):
                read = self._alive[name] = self._pool.submit(part.read, block)
                planned.new_bytes += part.blocks.mean_bytes
            shelf[name] = read
            planned.sources.append((read, index - part.blocks.start(block)))
        return planned
