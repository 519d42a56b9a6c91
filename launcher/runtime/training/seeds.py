"""Random state is derived from where training stands, and so never has to be saved."""

from __future__ import annotations

import random
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
import torch

_T = TypeVar("_T")
_THREE_SEEDS = struct.Struct("<QQI")
_passes: Counter[int] = Counter()  # of evaluations over each dataset, since the loop last seeded


def derive(*where: int | str) -> tuple[int, int, int]:
    """Unrelated seeds for torch, `random` and NumPy. Hashed, as torch's CPU generator reads only the low 32 bits."""
    return _THREE_SEEDS.unpack(blake2b(repr(where).encode(), digest_size=_THREE_SEEDS.size).digest())


def reseed_cpu(*where: int | str) -> int:
    """Returns torch's seed. torch.manual_seed would take a hundred times as long, and wake CUDA in a loader worker."""
    for_torch, for_python, for_numpy = derive(*where)
    torch.default_generator.manual_seed(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy)
    return for_torch


def reseed(*where: int | str) -> None:
    """For the loop, as training moves on."""
    global _passes
    _passes = Counter()
    _reseed_all(*where)


def _reseed_all(*where: int | str) -> None:
    seed = reseed_cpu(*where)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


def _way_back() -> Callable[[], None]:
    """Gives a function that puts the generators back to where they are now."""
    for_torch, for_python, for_numpy = torch.get_rng_state(), random.getstate(), np.random.get_state()
    for_cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def go_back() -> None:
        torch.set_rng_state(for_torch)
        random.setstate(for_python)
        np.random.set_state(for_numpy)
        if for_cuda is not None:
            torch.cuda.set_rng_state(for_cuda)

    return go_back


@contextmanager
def undisturbed() -> Iterator[None]:
    """Whatever is seeded or drawn inside, the generators go on afterwards from where they were."""
    go_back = _way_back()
    try:
        yield
    finally:
        go_back()


def each_under_its_seed(batches: Iterator[_T], seeds: Iterable[tuple[int | str, ...]], dataset: Any) -> Iterator[_T]:
    """What the script draws for an evaluation's batch is the same on whichever rank, and leaves no trace afterwards.

    A second pass over the dataset draws anew. Once training has moved on, its own seeds are left alone.
    """
    passes, go_back = _passes, _way_back()
    again = [passes[id(dataset)]] if passes[id(dataset)] else []
    passes[id(dataset)] += 1
    try:
        for seed in seeds:
            # Without workers, loading seeds this process's own generators.
            with undisturbed():
                batch = next(batches)
            if passes is _passes:
                _reseed_all(*seed, *again)
            yield batch
    finally:
        if passes is _passes:
            go_back()
