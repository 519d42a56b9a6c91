"""Tensors in the safetensors layout, which holds no code. The package is not in every image, and copies on save."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def serialized(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """The file's bytes, in pieces that are views of the contiguous CPU tensors."""
    # Widest first, so that every tensor is aligned for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header, end = {}, 0
    for name, tensor in ordered:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        yield _memory(tensor)


class TensorFile(Mapping[str, torch.Tensor]):
    """Reads a tensor each time that it is asked for, into memory of its own."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._start = 8 + int.from_bytes(file.read(8), "little")
            if self._start > path.stat().st_size:
                raise ValueError(f"{path} is not a safetensors file.")
            self._header: dict[str, Any] = json.loads(file.read(self._start - 8))
        self._header.pop("__metadata__", None)

    def __getitem__(self, name: str) -> torch.Tensor:
        entry = self._header[name]
        tensor = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="cpu")
        with self._path.open("rb") as file:
            file.seek(self._start + entry["data_offsets"][0])
            if file.readinto(_memory(tensor)) != tensor.nbytes:
                raise ValueError(f"{self._path} ends in the middle of {name}.")
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)


def _memory(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
