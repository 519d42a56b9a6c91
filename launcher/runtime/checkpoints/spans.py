"""Cuts a large file where its tensors begin and end, so that a change to one leaves the rest as it was stored.

Any cut gives the same file back. A poor one only stores more.
"""

from __future__ import annotations

import os
import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from launcher.contract.storage import REQUEST_BYTES
from launcher.contract.tensor_header import read_header

JOINED_BYTES = 16 << 20  # a smaller file is stored whole
SPAN_BYTES = REQUEST_BYTES
# Each piece costs a request, so a smaller span shares one with its neighbours.
OWN_PIECE_BYTES = 1 << 20
SHARED_PIECE_BYTES = 8 << 20

_ZIP_ENTRY = struct.Struct("<26xHH")  # before a member's bytes: the lengths of its name and of its padding


@dataclass(frozen=True)
class Span:
    offset: int  # in the file
    size: int
    read: Callable[[], bytes | memoryview]


@dataclass(frozen=True)
class FileShare:
    """The part of a large file that one rank stores."""

    file: str
    size: int  # of the whole file
    spans: list[Span]


def cut(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Offsets and sizes."""
    return ((offset, min(SPAN_BYTES, stop - offset)) for offset in range(start, stop, SPAN_BYTES))


def share_of(file: str, path: Path) -> FileShare:
    """All of it."""
    size = path.stat().st_size
    try:
        edges = _in_safetensors(path) if path.suffix == ".safetensors" else _in_zip(path)
    except (ValueError, KeyError, TypeError, AttributeError, struct.error, zipfile.BadZipFile, NotImplementedError):
        edges = []
    stretches = pairwise(sorted({0, size, *(edge for edge in edges if 0 < edge < size)}))
    parts = (each for start, stop in stretches for each in cut(start, stop))
    return FileShare(file, size, [Span(*each, partial(_read, path, *each)) for each in parts])


def _in_safetensors(path: Path) -> list[int]:
    with path.open("rb") as file:
        start, header = read_header(file.read)
    return [start + int(edge) for each in header.values() for edge in each.get("data_offsets", ())]


def _in_zip(path: Path) -> list[int]:
    """torch.save writes each tensor as a member that is not compressed."""
    edges = []
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            lengths = _ZIP_ENTRY.unpack(_read(path, member.header_offset, _ZIP_ENTRY.size))
            start = member.header_offset + _ZIP_ENTRY.size + sum(lengths)
            edges += [start, start + member.compress_size]
    return edges


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        return os.pread(file.fileno(), size, offset)
