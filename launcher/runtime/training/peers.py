"""Small exchanges between ranks. They go over gloo, so they never wait for a GPU or mix with its collectives."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")


@dataclass
class Peers:
    rank: int = 0
    hosts: tuple[int, ...] = (0,)  # for each rank, its host's number
    group: Any = None  # None: there is nobody else

    @classmethod
    def meet(cls, host_name: str) -> Peers:
        if not dist.is_initialized():
            return cls()
        peers = cls(dist.get_rank(), (0,) * dist.get_world_size()).another_line()
        names = peers.gather(host_name)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        return replace(peers, hosts=tuple(numbers[name] for name in names))

    def another_line(self) -> Peers:
        """The same ranks, for exchanges whose order is independent of ours. Every rank must ask."""
        return replace(self, group=dist.new_group(backend="gloo")) if self.size > 1 else self

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def host(self) -> int:
        return self.hosts[self.rank]

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this host, this one among them."""
        return [rank for rank, host in enumerate(self.hosts) if host == self.host]

    @property
    def leads_host(self) -> bool:
        return self.rank == self.neighbours[0]

    def say(self, line: str) -> None:
        """Speaks for all ranks, and so only on rank 0."""
        if self.rank == 0:
            # One write, because the background thread speaks too.
            sys.stdout.write(line + "\n")
            sys.stdout.flush()

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.group:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_integer(self, value: int) -> list[int]:
        """Of 64 bits. It takes one exchange, where a pickled value takes one for its size first."""
        values = torch.full((self.size,), value, dtype=torch.int64, device="cpu")
        if self.group:
            dist.all_gather(list(values.split(1)), values[:1].clone(), self.group)
        return values.tolist()

    def from_first(self, value: _T) -> _T:
        return self.from_rank(0, value)

    def from_rank(self, rank: int, value: _T) -> _T:
        values = [value]
        if self.group:
            dist.broadcast_object_list(values, src=rank, group=self.group)
        return values[0]

    def sum(self, values: list[float]) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.group:
            dist.all_reduce(totals, group=self.group)
        return totals.tolist()

    def barrier(self) -> None:
        if self.group:
            dist.barrier(group=self.group)
