"""Random state is derived from where training stands, and so never has to be saved."""

from __future__ import annotations

import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import numpy as np
import torch

_THREE_SEEDS = struct.Struct("<QQI")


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
    seed = reseed_cpu(*where)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(seed)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Whatever is seeded or drawn inside, the CPU's generators go on afterwards from where they were."""
    for_torch, for_python, for_numpy = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(for_torch)
        random.setstate(for_python)
        np.random.set_state(for_numpy)
