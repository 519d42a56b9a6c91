"""Writes each module of a checkpoint of `job.loop` as a safetensors file.

Each stored file is read once, from front to back. Only the weights go to disk, each straight to its final place.
"""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from launcher.contract.folders import check_room, some_of
from launcher.contract.manifest import Damaged
from launcher.contract.snapshot_files import STATE_FILE, TENSOR_FILE, shard_file, shard_rows
from launcher.contract.tensor_header import encode_header, places_of, read_header, tensor_bytes
from launcher.errors import LaunchError
from launcher.jobs.checkpoints.modules import Node, SavedModule, modules_in
from launcher.jobs.checkpoints.source import CheckpointSource

log = logging.getLogger(__name__)


class _Target(NamedTuple):
    """Where a stored tensor goes: in `runs` stretches of `length` bytes, which begin `stride` apart."""

    descriptor: int
    offset: int
    length: int
    runs: int = 1
    stride: int = 0


_Targets = Mapping[str, list[_Target]]  # by the stored tensor's name


class _IncomingFile:
    """A stored safetensors file, read once from front to back. Its header is not yet verified when it is parsed."""

    def __init__(self, source: CheckpointSource, file: str) -> None:
        self._file, self._blocks, self._rest = file, source.blocks(file), memoryview(b"")
        try:
            first, header = read_header(lambda size: b"".join(self._take(size)))
            self.tensors = {name: {"dtype": each["dtype"], "shape": each["shape"]} for name, each in header.items()}
            self._spans: list[Any] = sorted((*each["data_offsets"], name) for name, each in header.items())
            end = 0
            for start, stop, name in self._spans:
                if (start, stop) != (end, end := end + _size(self.tensors[name])):
                    raise ValueError(name)
            if first + end != source.manifest.size_of(file):
                raise ValueError(file)
        except (ValueError, KeyError, TypeError, AttributeError):
            self.close()
            raise Damaged(f"the header of {file} is damaged") from None

    def close(self) -> None:
        self._blocks.close()

    def scatter(self, targets: _Targets) -> None:
        sizes = {name: stop - start for start, stop, name in self._spans}
        for name, wanted in targets.items():
            if any(sizes.get(name) != each.length * each.runs for each in wanted):
                raise Damaged(f"{self._file} does not hold {name} as {STATE_FILE} describes it")
        for name, size in sizes.items():
            done = 0
            for block in self._take(size):
                for target in targets.get(name, ()):
                    _write(target, done, block)
                done += len(block)
        for _ in self._blocks:
            pass  # to the end, where the hash is checked

    def _take(self, size: int) -> Iterator[memoryview]:
        while size:
            self._rest = self._rest or memoryview(next(self._blocks, b""))
            if not self._rest:
                raise Damaged(f"{self._file} ends too early")
            block, self._rest = self._rest[:size], self._rest[size:]
            size -= len(block)
            yield block


def write_modules(source: CheckpointSource, folder: Path) -> None:
    document = json.loads(b"".join(source.blocks(STATE_FILE)))
    modules, step = list(modules_in(document["state"])), source.manifest.step
    if not modules:
        names = [name for name in document["state"] if not name.startswith("@")]
        raise LaunchError(
            f"the checkpoint at step {step} holds no torch module, only {some_of(names)}. Put the model itself in "
            "job.loop's `state`."
        )
    with ExitStack() as stack:
        common = stack.enter_context(closing(_IncomingFile(source, TENSOR_FILE)))
        headers = [_header(module, common.tensors) for module in modules]
        check_room(folder, sum(_size(entry) for header in headers for entry in header.values()))
        whole: dict[str, list[_Target]] = defaultdict(list)
        shards: dict[str, dict[str, list[_Target]]] = defaultdict(partial(defaultdict, list))
        for module, header in zip(modules, headers, strict=True):
            file = stack.enter_context(_free_path(folder, module.name).open("xb"))
            start = file.write(_encoded(header, step))
            for key, node in module.tensors.items():
                target = _Target(file.fileno(), start + header[key]["data_offsets"][0], _size(header[key]))
                if node["kind"] == "tensor":
                    whole[node["name"]].append(target)
                elif target.length:
                    for rank, share in _shares(node, target, document["world_size"]):
                        shards[shard_file(rank)][node["name"]].append(share)
        reads = [partial(_scatter, source, name, targets) for name, targets in shards.items()]
        source.side_by_side([partial(common.scatter, whole), *reads])
    for module in modules:
        if module.misfits:
            log.warning(
                "%s has entries that are no plain tensors: %s. The file has only the tensors inside them, as KEY.PART, "
                "so it loads only with strict=False.",
                *(module.name, some_of(module.misfits)),
            )


def _scatter(source: CheckpointSource, file: str, targets: _Targets) -> None:
    with closing(_IncomingFile(source, file)) as incoming:
        incoming.scatter(targets)


def _header(module: SavedModule, common: Mapping[str, Node]) -> dict[str, Node]:
    entries = {}
    for key, node in module.tensors.items():
        if not (facts := node if node["kind"] == "sharded" else common.get(node["name"])):
            raise Damaged(f"{TENSOR_FILE} does not hold {node['name']}")
        entries[key] = {"dtype": facts["dtype"], "shape": facts["shape"]}
    places = places_of({key: (entry["dtype"], entry["shape"]) for key, entry in entries.items()})
    return {key: entry | {"data_offsets": places[key]} for key, entry in entries.items()}


def _encoded(header: Mapping[str, Any], step: int) -> bytes:
    # transformers refuses a file that does not name its format.
    return encode_header({"__metadata__": {"format": "pt", "step": str(step)}, **header})


def _size(tensor: Node) -> int:
    return tensor_bytes(tensor["dtype"], tensor["shape"])


def _shares(node: Node, whole: _Target, world_size: int) -> Iterator[tuple[int, _Target]]:
    """Each rank that has a part of the tensor, and that part's place."""
    shape, dim = node["shape"], node["dim"]
    runs, length = prod(shape[:dim]), shape[dim]
    row = whole.length // runs // length
    for rank in range(world_size):
        if rows := shard_rows(length, rank, world_size):
            yield rank, _Target(whole.descriptor, whole.offset + rows.start * row, len(rows) * row, runs, length * row)


def _write(target: _Target, done: int, block: memoryview) -> None:
    while block:
        run, within = divmod(done, target.length)
        place = target.offset + run * target.stride + within
        written = os.pwrite(target.descriptor, block[: target.length - within], place)
        done, block = done + written, block[written:]


def _free_path(folder: Path, name: str) -> Path:
    """A key of `state` may be any text, and a disk may not tell `G` from `g`."""
    name = re.sub(r"[/\\\0-\x1f\ud800-\udfff]", "_", name)
    while (path := folder / f"{name}.safetensors").exists():
        name += "'"
    return path
