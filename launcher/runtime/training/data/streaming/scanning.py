"""Gets the index of some shards: the stored one if it is current, and otherwise one that the ranks build together."""

from __future__ import annotations

import hashlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from launcher.contract.folders import printable
from launcher.contract.layout import Layout
from launcher.contract.shards.blocks import ShardError, block_bytes
from launcher.contract.shards.index import IndexedShard, index_from_json, index_to_json, scan_shard
from launcher.contract.shards.listing import INDEX_FILE
from launcher.runtime.training.cluster import is_first_rank
from launcher.runtime.training.data.streaming.files import Selection

WRITE_AGAIN = "Write the index again with `launch data index`."
_FOLDERS_ABOVE = 2
_THREADS = 4
_BUFFER = 4 << 20


def indexed(selection: Selection, sizes: dict[str, int]) -> list[IndexedShard]:
    """In the order of `sizes`."""
    stored = _stored(selection, sizes)
    return _scanned(selection, sizes) if stored is None else stored


def _stored(selection: Selection, sizes: dict[str, int]) -> list[IndexedShard] | None:
    for folder in (selection.folder, *selection.folder.parents[:_FOLDERS_ABOVE]):
        if not (file := folder / INDEX_FILE).is_file():
            continue
        prefix = "".join(f"{part}/" for part in selection.folder.relative_to(folder).parts)
        inside = (each for each in index_from_json(file.read_bytes(), str(file)) if each.name.startswith(prefix))
        shards = (replace(each, name=each.name.removeprefix(prefix)) for each in inside)
        known = {each.name: each for each in shards if selection.takes(each.name)}
        if (prefix or selection.pattern) and not known:
            continue
        for name in sorted(known.keys() | sizes.keys()):
            if fault := _difference(known.get(name), sizes.get(name)):
                raise ShardError(f"{printable(str(file))} is stale: {printable(prefix + name)} {fault}. {WRITE_AGAIN}")
        return [known[name] for name in sizes]
    return None


def _difference(shard: IndexedShard | None, size: int | None) -> str | None:
    if not shard:
        return "is not in it"
    if size is None:
        return "is missing"
    return f"has {size:,} bytes and not {shard.size:,}" if size != shard.size else None


def _scanned(selection: Selection, sizes: dict[str, int]) -> list[IndexedShard]:
    names, total = list(sizes), sum(sizes.values())
    if is_first_rank():
        sys.stdout.write(
            f"{selection} has no index, so the job reads its {total / 1e6:,.1f} MB to build one, in every attempt. "
            "`launch data index` on that folder spares it that.\n"
        )
        sys.stdout.flush()

    def scan(number: int) -> IndexedShard:
        path = selection.folder / (name := names[number])
        with path.open("rb", buffering=_BUFFER) as file:
            return replace(scan_shard(str(path), file, sizes[name], block_bytes(total)), name=name)

    if not dist.is_initialized() or multiprocessing.current_process().daemon:
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(pool.map(scan, range(len(names))))
    # Hosts that share a machine each have their inputs under a root of their own.
    place = str(selection).removeprefix(str(Layout.current().root))
    task = hashlib.sha256(json.dumps([*sizes.items(), place]).encode())
    store = dist.distributed_c10d._get_default_store()  # noqa: SLF001 (torch has no public name for it)
    return _shared_out(scan, len(names), dist.PrefixStore(f"launch-index/{task.hexdigest()}", store))


def _shared_out(scan: Callable[[int], IndexedShard], count: int, store: Any) -> list[IndexedShard]:
    """Each rank that wants the index takes the next shard that nobody has. No collective, as not every rank may."""

    def work(_: int) -> None:
        while (number := store.add("taken", 1) - 1) < count:
            try:
                store.set(str(number), index_to_json([scan(number)]))
            except BaseException as error:
                store.set(str(number), b"!" + os.fsencode(str(error)))
                if isinstance(error, ShardError):
                    return
                raise

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(work, range(_THREADS)))
    shards = []
    for key in map(str, range(count)):
        # A wait in the store would give up before a large shard is read.
        while not store.check([key]):
            time.sleep(0.05)
        if (result := store.get(key)).startswith(b"!"):
            raise ShardError(os.fsdecode(result[1:]))
        shards += index_from_json(result, key)
    return shards
