"""Tensors in the safetensors layout, which holds no code. The package is not in every image, and copies on save."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from launcher.contract.tensor_header import encode_header, places_of, read_header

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


Described = tuple[str, tuple[int, ...]]  # a tensor's dtype and shape


def described(tensors: Mapping[str, torch.Tensor]) -> dict[str, Described]:
    return {name: (DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}


def laid_out(tensors: Mapping[str, Described]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """The start of the file, and where each tensor begins and ends after that, in their order."""
    places = places_of(tensors)
    header = {
        name: {"dtype": tensors[name][0], "shape": tensors[name][1], "data_offsets": places[name]} for name in places
    }
    return encode_header(header), places


class TensorFile(Mapping[str, torch.Tensor]):
    """Reads a tensor each time that it is asked for, into memory of its own."""

    def __init__(self, path: Path, opener: Callable[[], Any] | None = None) -> None:
        """`opener` stands in for a file that is not at its path."""
        self._path, self._opener = path, opener
        with self._open() as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            try:
                # A state of very many tensors may pass the library's limit, and must still be restored.
                self._start, self._header = read_header(file.read, longest=size)
            except ValueError as error:
                raise ValueError(f"{path} is not a safetensors file.") from error

    def __getitem__(self, name: str) -> torch.Tensor:
        entry = self._header[name]
        return self.read_into(name, torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="cpu"))

    def fits(self, name: str, tensor: torch.Tensor) -> bool:
        entry = self._header[name]
        return (DTYPES[entry["dtype"]], entry["shape"]) == (tensor.dtype, list(tensor.shape))

    def read_into(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor must fit."""
        if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
            return tensor.copy_(self[name])
        with self._open() as file:
            file.seek(self._start + self._header[name]["data_offsets"][0])
            if file.readinto(memory_in(tensor)) != tensor.nbytes:
                raise ValueError(f"{self._path} ends in the middle of {name}.")
        return tensor

    def _open(self) -> Any:
        return self._opener() if self._opener else self._path.open("rb")

    def __iter__(self) -> Iterator[str]:
        return iter(self._header)

    def __len__(self) -> int:
        return len(self._header)


def memory_in(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous one on the CPU, for as long as that lives. `numpy()` would forbid ever resizing it."""
    if not tensor.numel():
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
