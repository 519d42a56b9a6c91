"""A few bytes that stand for a tensor's every bit. They come out the same on any device, for one pass over it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from launcher.runtime.checkpoints.tensors.compound import is_wrapper, local, parts_of

_COLUMNS = 1021  # a prime, so that a tensor's own rows do not line up with these
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@torch.no_grad()
def fingerprints(values: Iterable[tuple[str, Any]]) -> dict[str, int | str]:
    """A number for each tensor, or for this rank's shard of it, and the text of each other value."""
    found: dict[str, int | str] = {}
    waiting: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for path, value in values:
        if isinstance(value, np.ndarray | np.generic):
            value = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        if not isinstance(value, torch.Tensor):
            found[path] = repr(sorted(map(repr, value)) if isinstance(value, set) else value)
        elif not (is_lazy(value) or value.is_meta):
            found[path], checksum = 0, _checksum(value)
            waiting[checksum.device][path] = checksum
    # Reading makes the host wait for a GPU, so it is done once.
    for checksums in waiting.values():
        found |= zip(checksums, torch.stack(list(checksums.values())).tolist(), strict=True)
    return found


def _checksum(tensor: Any) -> torch.Tensor:
    tensor = local(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        tensor = tensor.to_sparse_coo()
    if parts := parts_of(tensor):
        return _checksum(torch.stack([_checksum(part).to(tensor.device) for part in parts.values()]))
    if is_wrapper(tensor):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    elif tensor.is_quantized or tensor.layout != torch.strided:
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    words = flat.view(_WORDS[flat.element_size()])
    # Sums of integers wrap around, and so do not depend on their order.
    if whole := len(words) - len(words) % _COLUMNS:
        words = torch.cat([words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype), words[whole:]])
    return (words * _multipliers(words.device)[: len(words)]).sum()


def memory_of(tensor: torch.Tensor) -> tuple[int, int] | int:
    """The same for a tensor and the view of it that a state dict holds, if it is an ordinary one."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (tensor.data_ptr(), tensor.numel()) if ordinary else id(tensor)


@cache
def _multipliers(device: torch.device) -> torch.Tensor:
    """Odd, so that no single change is lost, and unrelated, so that changes do not cancel."""
    return torch.from_numpy(np.random.RandomState(0).randint(2**62, size=2 * _COLUMNS, dtype=np.int64) | 1).to(device)
