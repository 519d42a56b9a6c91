"""Where the ranks' time goes, for `launch status` and `launch report`."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

from launcher.contract.events import TimeEvent, format_event
from launcher.runtime.training.peer_wait import PeerWait
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.throughput import ThroughputMeter, gpu_use
from launcher.runtime.training.vote import Vote

_INTERVAL_SECONDS = 60.0
_FIRST_SECONDS = 2.0
_MOST_GROWTH = 64  # since a step or two may be far faster than the rest


class RankTimes(NamedTuple):
    """Seconds."""

    whole: float
    data: float
    peers: float
    saving: float


class TimeSplit:
    """Every rank has one and makes the same calls. The first step is left out, as it starts workers and compiles."""

    def __init__(self, peers: Peers, meter: ThroughputMeter, vote: Vote, waits: PeerWait) -> None:
        self._peers, self._meter, self._vote, self._waits = peers, meter, vote, waits
        self._saving, self._steps, self._next = 0.0, -1, 1
        self._zero = self._now()
        self._gpu: list[float] = []

    @contextmanager
    def saving(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._saving += time.perf_counter() - start

    def count(self, step: int) -> None:
        self._steps += 1
        if not self._steps:
            self._zero = self._now()
        elif self._steps == self._next:
            self.tell(step, always=False)

    def tell(self, step: int, *, always: bool = True) -> None:
        """The ranks' clocks differ, so each exchange fixes the step of the next."""
        if self._steps < 1:
            return
        if (use := gpu_use()) is not None:
            self._gpu.append(use)
        mine = RankTimes(*(now - then for now, then in zip(self._now(), self._zero, strict=True)))
        use = fmean(self._gpu) if self._gpu else None
        times, uses, memories = zip(*self._peers.gather((mine, use, _gpu_memory())), strict=True)
        seconds = times[0].whole
        self._next = next_exchange(self._steps, seconds)
        if always or seconds >= _FIRST_SECONDS:
            known = self._waits.seconds is not None or self._peers.size == 1
            gpu = None if None in uses else round(fmean(uses), 3)
            fullest = max(memories, key=lambda each: each.get("gpu_memory", 0))
            event = summed_up(step, self._steps, times, knows_peers=known)
            self._peers.say(format_event(replace(event, gpu=gpu, **fullest)))

    def _now(self) -> RankTimes:
        # While the host waits for a vote, a GPU still has work.
        voting = 0.0 if self._waits.on_gpu else self._vote.waited
        return RankTimes(time.perf_counter(), self._meter.waited, (self._waits.seconds or 0) + voting, self._saving)


def next_exchange(steps: int, seconds: float) -> int:
    """The span doubles until it is a minute. Until the first report, it skips the exchanges that would tell nothing."""
    if seconds < _FIRST_SECONDS / 2:
        return int(steps * min(_FIRST_SECONDS / seconds, _MOST_GROWTH)) + 1
    return steps + max(1, min(steps, int(steps * _INTERVAL_SECONDS / seconds)))


def summed_up(step: int, steps: int, ranks: Sequence[RankTimes], *, knows_peers: bool) -> TimeEvent:
    """The rank that waits least is the one that the others wait for."""
    saving = max(each.saving for each in ranks)
    # While one rank saves, the others wait for it.
    waits = [max(0.0, each.peers - (saving - each.saving)) for each in ranks]
    event = TimeEvent(
        step, steps, round(ranks[0].whole, 4), round(fmean(each.data for each in ranks), 4), round(saving, 4)
    )
    if not knows_peers:
        return event
    slowest = min(range(len(ranks)), key=waits.__getitem__)
    if not (others := waits[:slowest] + waits[slowest + 1 :]):
        return replace(event, peers=0.0)
    lag, data = median(others) - waits[slowest], ranks[slowest].data
    return replace(
        event,
        peers=round(fmean(waits), 4),
        slowest_rank=slowest,
        slowest_lag=round(lag, 4),
        slowest_data=round(data, 4),
    )


def _gpu_memory() -> dict[str, Any]:
    if not torch.cuda.is_initialized():
        return {}
    whole = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return {"gpu_memory": torch.cuda.max_memory_reserved(), "gpu_capacity": whole}
