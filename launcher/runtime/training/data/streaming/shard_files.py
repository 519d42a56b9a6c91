"""`runtime.shards`."""

from __future__ import annotations

import hashlib
import os
import pickle
import zlib
from bisect import bisect_right
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from launcher.contract.folders import printable
from launcher.contract.shards import lines, parquet, tars
from launcher.contract.shards.blocks import Block, ShardError
from launcher.contract.shards.index import BLOCK, IndexedShard
from launcher.contract.shards.listing import choose_shards, format_of
from launcher.runtime.training.data.streaming.blocks import ListedBlocks
from launcher.runtime.training.data.streaming.dataset import BlockDataset, ReadBlock, Transform
from launcher.runtime.training.data.streaming.files import Selection
from launcher.runtime.training.data.streaming.mounts import read_range
from launcher.runtime.training.data.streaming.scanning import WRITE_AGAIN, indexed

_PACKED = np.dtype([(name, "<u8" if name == "offset" else "<u4") for name in Block._fields])


def shards(folder: str | os.PathLike[str], transform: Transform | None = None) -> BlockDataset:
    """The samples of WebDataset tars, JSON Lines or Parquet files, as dicts. `folder` may end in a pattern."""
    return ShardFiles(Selection.of(folder), transform)


class ShardFiles(BlockDataset):
    def __init__(self, selection: Selection, transform: Transform | None) -> None:
        super().__init__(str(selection), transform)
        sizes = selection.sizes()
        names = choose_shards(sizes, str(selection.folder))
        selection.check_one_split(names)
        self._selection, self._sizes, self._format = (
            selection,
            {name: sizes[name] for name in names},
            format_of(names[0]),
        )
        if other := next((name for name in names if format_of(name) != self._format), None):
            both = f"{printable(names[0])} and {printable(other)}"
            raise ShardError(f'{selection} holds two formats, {both}. Name one, as in folder / "*.tar".')

    @cached_property
    def _shards(self) -> list[IndexedShard]:
        """Late, since under a framework the ranks meet only after the script has made its datasets."""
        return indexed(self._selection, self._sizes)

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """All blocks, the numbers of those with samples, and the number of each shard's first."""
        table = np.frombuffer(b"".join(each.blocks for each in self._shards), _PACKED)
        firsts = [0, *accumulate(len(each.blocks) // BLOCK.size for each in self._shards)]
        return table, np.flatnonzero(table["samples"]), firsts

    @cached_property
    def blocks(self) -> ListedBlocks:
        table, filled, _ = self._table
        if not len(filled):
            raise ShardError(f"the shards of {self.folder} hold no sample.")
        return ListedBlocks(table["samples"][filled], max(1.0, float(table["memory"][filled].mean())))

    @cached_property
    def fingerprint(self) -> str:
        table, filled, _ = self._table
        return hashlib.sha256(
            b"".join(table[key][filled].tobytes() for key in ("samples", "crc", "memory"))
        ).hexdigest()[:16]

    def _find(self, block: int) -> tuple[str, int, Block]:
        """Its file, its number within that, and its entry."""
        table, filled, firsts = self._table
        shard = bisect_right(firsts, number := filled.item(block)) - 1
        return (
            str(self._selection.folder / self._shards[shard].name),
            number - firsts[shard],
            Block(*table.item(number)),
        )

    def read(self, block: int) -> ReadBlock:
        path, number, entry = self._find(block)
        data = read_range(path, entry.offset, entry.size)
        if len(data) != entry.size or zlib.crc32(data) != entry.crc:
            place = f"bytes {entry.offset:,} to {entry.offset + entry.size:,}"
            raise ShardError.at(
                path, place, f"they have changed since they were indexed. If that is meant: {WRITE_AGAIN}"
            )
        if self._format == "parquet":
            return parquet.RowBlock(path, _footer(path, self.fingerprint), number, entry, data)
        return tars.TarBlock(data) if self._format == "tar" else lines.LineBlock(data)

    def decode(self, stored: Any) -> Any:
        """A copy, since a transform may change its sample and then be given the same one again."""
        if self._format == "lines":
            return lines.decode(stored)
        return dict(stored) if self._format == "tar" else pickle.loads(pickle.dumps(stored))

    def place_of(self, index: int) -> str:
        path, _, _ = self._find(self.blocks.slot_of(index))
        firsts = [0, *accumulate(each.samples for each in self._shards)]
        return f"{printable(path)}, sample {index - firsts[bisect_right(firsts, index) - 1] + 1} in it"


@lru_cache(maxsize=64)
def _footer(path: str, fingerprint: str) -> Any:
    """The fingerprint keeps that of an earlier file of the same name from being used."""
    return parquet.metadata_of(path)
