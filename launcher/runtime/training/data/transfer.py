"""Copies loaded batches to the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch


def onto_device(loaded: Iterable[Any], workers: int, device: torch.device) -> Iterator[Any]:
    stream = torch.cuda.Stream(device) if workers and device.type == "cuda" else None
    for batch in loaded:
        yield batch if device.type == "cpu" else _to_device(batch, device, stream)


def _to_device(value: Any, device: torch.device, stream: torch.cuda.Stream | None = None) -> Any:
    if isinstance(value, torch.Tensor):
        # torch has record_stream only for dense tensors.
        if stream is not None and value.layout == torch.strided and not value.is_nested:
            return _copy_aside(value, device, stream)
        return value.to(device, non_blocking=True)
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: _to_device(item, device, stream) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_to_device(item, device, stream) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _copy_aside(tensor: torch.Tensor, device: torch.device, stream: torch.cuda.Stream) -> torch.Tensor:
    """The host runs ahead of the GPU, so on a stream of its own the copy overlaps the step before it."""
    with torch.cuda.stream(stream):
        copy = tensor.to(device, non_blocking=True)
    computing = torch.cuda.current_stream(device)
    computing.wait_stream(stream)
    # Otherwise its memory could go to the next copy while a kernel still reads it.
    copy.record_stream(computing)
    return copy
