"""`runtime.tokens`."""

from __future__ import annotations

import hashlib
import mmap
import operator
import os
import re
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary, finalize

import numpy as np
import torch

from launcher.contract.folders import printable
from launcher.contract.shards.blocks import ShardError, block_samples
from launcher.contract.shards.listing import COMPRESSORS
from launcher.runtime.training.data.streaming.blocks import EvenBlocks
from launcher.runtime.training.data.streaming.dataset import BlockDataset, ReadBlock, Transform
from launcher.runtime.training.data.streaming.files import Selection
from launcher.runtime.training.data.streaming.mounts import is_on_fuse, read_range

# llm.c and its descendants put 256 numbers before the tokens, of which the first is one of these.
_HEADERS = dict.fromkeys((magic.to_bytes(4, "little") for magic in (20240520, 20240801)), 1024)
_SHORTER = "the file has become shorter."
_COMPRESSED = re.compile(rf"\.({COMPRESSORS})$", re.IGNORECASE)
_MOST_OPEN = 256
_PROBES = 64
_HASHED_WHOLE = 16 << 20


def tokens(
    folder: str | os.PathLike[str], *, length: int, dtype: Any, transform: Transform | None = None
) -> BlockDataset:
    """Windows of `length` tokens from flat .bin files, as tensors of int64. `folder` may be a file or a pattern."""
    return TokenFiles(Selection.of(folder), length, dtype, transform)


class _Mapped:
    """An open file. Each window is mapped by itself, so the process's memory does not grow with what it has seen."""

    def __init__(self, path: str) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        finalize(self, os.close, self.descriptor)

    def cut(self, start: int, size: int) -> bytes:
        lead = start % mmap.ALLOCATIONGRANULARITY
        try:
            with mmap.mmap(self.descriptor, lead + size, access=mmap.ACCESS_READ, offset=start - lead) as mapped:
                return mapped[lead:]
        except ValueError:
            raise ShardError.at(self.path, f"byte {start:,}", _SHORTER) from None


class TokenFiles(BlockDataset):
    window_bytes = 256 << 20
    fewest_in_window = 2

    def __init__(self, selection: Selection, length: int, dtype: Any, transform: Transform | None) -> None:
        super().__init__(str(selection), transform)
        if isinstance(length, bool) or not hasattr(length, "__index__") or length < 1:
            raise ValueError(f"runtime.tokens got length={length!r}. Give a whole number from 1 up.")
        self._dtype = _whole_numbers(dtype)
        self._bytes = operator.index(length) * self._dtype.itemsize
        found = selection.sizes()
        names = sorted(name for name in found if name.endswith(".bin")) or sorted(found if selection.pattern else ())
        for name in found:
            stem = _COMPRESSED.sub("", name)
            if stem != name and (name in names or (stem.endswith(".bin") and stem not in found)):
                raise ShardError(f"{printable(name)} is compressed, so it cannot be mapped. Decompress it.")
        selection.check_one_split(names)
        self._paths = [str(selection.folder / name) for name in names if found[name]]
        self._sizes = [found[name] for name in names if found[name]]
        if not self._paths:
            raise ShardError(f"{selection} holds no .bin file with tokens.")
        self._header = _header_of(_Mapped(self._paths[0]))
        self._checked = {0}  # the files that are known to have such a header
        for path, size in zip(self._paths, self._sizes, strict=True):
            if size % self._dtype.itemsize:
                fault = f"the file ends within a token of {self._dtype.name}. It is cut short, or of another dtype."
                raise ShardError.at(path, f"byte {size:,}", fault)
        self._firsts = [0, *accumulate(max(0, size - self._header) // self._bytes for size in self._sizes)]
        if not self._firsts[-1]:
            raise ShardError(f"no file of {selection} has {length} tokens.")

    @cached_property
    def blocks(self) -> EvenBlocks:
        each = block_samples(self._bytes, self._firsts[-1] * self._bytes)
        return EvenBlocks(self._firsts[-1], each, each * self._bytes)

    @cached_property
    def fingerprint(self) -> str:
        """Large data cannot be read for this, so its files' sizes and some of its windows stand for it."""
        digest = hashlib.sha256(repr([self._sizes, self._bytes, self._dtype.str]).encode())
        if sum(self._sizes) <= _HASHED_WHOLE:
            for path, size in zip(self._paths, self._sizes, strict=True):
                digest.update(_Mapped(path).cut(0, size))
        else:
            with ThreadPoolExecutor(16) as pool:
                probes = ((len(self) - 1) * each // (_PROBES - 1) for each in range(_PROBES))
                digest.update(b"".join(pool.map(self._probe, probes)))
        return digest.hexdigest()[:16]

    def _probe(self, index: int) -> bytes:
        file, start = self._find(index)
        return os.pread(file.descriptor, self._bytes, start)

    @cached_property
    def _opened(self) -> WeakValueDictionary[int, _Mapped]:
        return WeakValueDictionary()

    def _find(self, index: int) -> tuple[_Mapped, int]:
        number = bisect_right(self._firsts, index) - 1
        if not (file := self._opened.get(number)):
            file = _Mapped(self._paths[number])
            if number not in self._checked and _header_of(file) != self._header:
                raise ShardError.at(
                    file.path, "byte 0", f"only one of it and {printable(self._paths[0])} has a header."
                )
            self._checked.add(number)
            self._opened[number] = file
        return file, self._header + (index - self._firsts[number]) * self._bytes

    def read(self, block: int) -> ReadBlock:
        """Brings it into the system's cache in one long read, where a mapping would fetch page after page."""
        start, stop = self.blocks.start(block), self.blocks.start(block + 1)
        at, files, pieces = start, list[_Mapped](), list[bytes]()
        while at < stop:
            file, offset = self._find(at)
            until = min(stop, self._firsts[bisect_right(self._firsts, at)])
            pieces.append(read_range(file.path, offset, size := (until - at) * self._bytes))
            if len(pieces[-1]) < size:
                raise ShardError.at(file.path, f"byte {offset + len(pieces[-1]):,}", _SHORTER)
            at, files = until, [*files, file] if len(self._opened) <= _MOST_OPEN else files
        # A mount keeps nothing in that cache, and each window would wait for S3 again.
        return _Held(b"".join(pieces), self._bytes) if is_on_fuse(file.path) else _Windows(self, start, files)

    def stored(self, index: int) -> bytes:
        # `_last` keeps the file open for the next window.
        file, start = self._last = self._find(index)
        return file.cut(start, self._bytes)

    def decode(self, stored: bytes) -> torch.Tensor:
        return torch.from_numpy(np.frombuffer(stored, self._dtype).astype(np.int64))

    def place_of(self, index: int) -> str:
        file, start = self._find(index)
        return f"{printable(file.path)}, byte {start:,}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_last"}


class _Windows:
    def __init__(self, dataset: TokenFiles, first: int, files: list[_Mapped]) -> None:
        self._dataset, self._first = dataset, first
        self._files = files  # keeps them open

    def __getitem__(self, number: int) -> bytes:
        return self._dataset.stored(self._first + number)


class _Held:
    def __init__(self, data: bytes, size: int) -> None:
        self._data, self._size = data, size

    def __getitem__(self, number: int) -> bytes:
        return self._data[number * self._size : (number + 1) * self._size]


def _header_of(file: _Mapped) -> int:
    start = os.pread(file.descriptor, 6, 0)
    if start == b"\x93NUMPY":
        raise ShardError.at(file.path, "byte 0", "this is a .npy file. Write the tokens alone, as with array.tofile.")
    return _HEADERS.get(start[:4], 0)


def _whole_numbers(dtype: Any) -> np.dtype[Any]:
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind not in "iu":
        raise ValueError(f'runtime.tokens got dtype={dtype!r}. Give that of the files, such as "uint16".')
    return found
