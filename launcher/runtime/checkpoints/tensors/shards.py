"""Restores FSDP's shards on any world size, through torch.distributed.checkpoint.

Its own file reader unpickles its metadata. This one builds the metadata from the checkpoint's JSON.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, empty
from torch.futures import Future

from launcher.contract.snapshot_files import shard_file, shard_rows
from launcher.runtime.checkpoints.tensors.tensorfile import DTYPES, TensorFile
from launcher.runtime.checkpoints.tensors.tree import Node

_Files = Callable[[str], TensorFile]


def files_holding(nodes: Sequence[Node], saved_by: int, ranks: Iterable[int], world_size: int) -> set[str]:
    """The files, of the `saved_by` that exist, that hold some of these ranks' rows."""
    needed, lengths = set(), {node["shape"][node["dim"]] for node in nodes}
    for length, rank, writer in product(lengths, ranks, range(saved_by)):
        mine, theirs = shard_rows(length, rank, world_size), shard_rows(length, writer, saved_by)
        if max(mine.start, theirs.start) < min(mine.stop, theirs.stop):
            needed.add(shard_file(writer))
    return needed


def load(
    files: _Files, nodes: Sequence[Node], saved_by: int, mesh: DeviceMesh | None, targets: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """This rank's shard of each tensor; without a mesh, the whole tensor. It is read into its target, if it has one."""
    tensors = {node["name"]: targets[node["name"]] for node in nodes if node["name"] in targets}
    for node in nodes:
        if node["name"] not in tensors:
            make = partial(empty, device_mesh=mesh, placements=[Shard(node["dim"])]) if mesh else torch.empty
            tensors[node["name"]] = make(node["shape"], dtype=DTYPES[node["dtype"]])
    with warnings.catch_warnings():
        # Each rank plans its own reads, which torch takes for a missing process group.
        warnings.filterwarnings("ignore", "torch.distributed is")
        try:
            dcp.load(tensors, storage_reader=_Reader(files, nodes, saved_by), no_dist=True)
        except dcp.CheckpointException as wrapped:
            [(error, _)] = wrapped.failures.values()
            raise error from None
    return tensors


class _Reader(dcp.FileSystemReader):
    def __init__(self, files: _Files, nodes: Sequence[Node], saved_by: int) -> None:
        super().__init__(".")
        self._files, self._nodes, self._saved_by = files, nodes, saved_by

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata({node["name"]: self._describe(node) for node in self._nodes})

    def _describe(self, node: Node) -> TensorStorageMetadata:
        shape, dim, chunks = node["shape"], node["dim"], []
        for rank in range(self._saved_by):
            rows = shard_rows(shape[dim], rank, self._saved_by)
            offsets, sizes = [0] * len(shape), list(shape)
            offsets[dim], sizes[dim] = rows.start, len(rows)
            chunks.append(ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
        return TensorStorageMetadata(TensorProperties(DTYPES[node["dtype"]]), torch.Size(shape), chunks)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            if all(item.lengths):
                # A chunk's place in the metadata is the rank that wrote it.
                shard = self._files(shard_file(item.storage_index.index or 0))[item.storage_index.fqn]
                part = tuple(slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths, strict=True))
                planner.commit_tensor(item, planner.resolve_tensor(item).copy_(shard[part]))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        """All that it needs came with the constructor."""
