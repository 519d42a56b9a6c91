"""The start of a safetensors file: the length of a JSON header, and that header, which describes the tensors."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

_WIDTHS = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "I16": 2, "F16": 2, "BF16": 2}
_WIDTHS |= {"I32": 4, "F32": 4, "I64": 8, "F64": 8, "C64": 8}
_LENGTH_BYTES = 8
_LONGEST = 100 << 20  # the limit of the safetensors library


def read_header(read: Callable[[int], bytes], longest: int = _LONGEST) -> tuple[int, dict[str, Any]]:
    """Where the tensors begin, and each one's entry, unchecked. `read` gives the file's next so many bytes."""
    if (length := int.from_bytes(read(_LENGTH_BYTES), "little")) > longest:
        raise ValueError(f"a header of {length} bytes is not that of a safetensors file.")
    if not isinstance(header := json.loads(read(length)), dict):
        raise ValueError("the header of a safetensors file is a JSON object.")
    header.pop("__metadata__", None)
    return _LENGTH_BYTES + length, header


def encode_header(header: Mapping[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def tensor_bytes(dtype: str, shape: Sequence[int]) -> int:
    return prod(shape) * _WIDTHS[dtype]


def places_of(tensors: Mapping[str, tuple[str, Sequence[int]]]) -> dict[str, tuple[int, int]]:
    """Given each one's dtype and shape: where it begins and ends after the header, in the file's order."""
    places, end = {}, 0
    # Widest first, so that every tensor is aligned for readers that map the file.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -_WIDTHS[item[1][0]]):
        places[name] = end, (end := end + tensor_bytes(dtype, shape))
    return places
