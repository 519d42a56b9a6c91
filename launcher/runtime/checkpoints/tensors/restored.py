"""Reads a snapshot's files back."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from launcher.contract.manifest import CheckpointError
from launcher.contract.snapshot_files import STATE_FILE, TENSOR_FILE
from launcher.runtime.checkpoints.reader import START_ANEW
from launcher.runtime.checkpoints.tensors import tree
from launcher.runtime.checkpoints.tensors.compound import is_sharded
from launcher.runtime.checkpoints.tensors.tensorfile import DTYPES, TensorFile


def files_needed(folder: Path, ranks: Iterable[int], world_size: int) -> Iterator[Iterable[str]]:
    """The reader's `Needs`, for a host with these ranks."""
    yield [STATE_FILE]
    facts, shards = json.loads((folder / STATE_FILE).read_bytes()), set()
    if nodes := list(_sharded(facts["state"])):
        from launcher.runtime.checkpoints.tensors.shards import files_holding

        shards = files_holding(nodes, facts["world_size"], ranks, world_size)
    yield [TENSOR_FILE, *sorted(shards)]


class Restored:
    """A checkpoint on this host. Whatever is read from it has been verified."""

    def __init__(
        self,
        folder: Path,
        where: str,
        mesh: Any,
        originals: Mapping[str, Any] | None = None,
        opener: Callable[[str], Any] | None = None,
    ) -> None:
        self.facts = json.loads((folder / STATE_FILE).read_bytes())
        self._states = self.facts.pop("state")
        self._where, self._mesh, self._originals = where, mesh, originals or {}
        self._file = cache(lambda name: TensorFile(folder / name, opener and partial(opener, name)))
        self._read: dict[str, dict[str, torch.Tensor]] = {}  # for each entry, its tensors by their names
        self.names = list(self._states)
        self.sharded = any(_sharded(self._states))

    def mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(f"cannot resume from {self._where}: {reason}. Set it back to resume. {START_ANEW}")

    def read_into(self, name: str, live: Mapping[str, torch.Tensor]) -> None:
        """Fills those of a module's own tensors that the entry has alike. `load` then gives these very ones."""
        state, targets = self._states.get(name), dict[str, torch.Tensor]()
        for key, node in state.get("items", ()) if isinstance(state, dict) and state["kind"] == "dict" else ():
            if isinstance(key, str) and key in live and isinstance(node, dict) and self._fits(node, live[key]):
                targets.setdefault(node["name"], live[key])
        nodes = [node for node in _sharded(state) if node["name"] in targets]
        self._read[name] = read = self._shards(nodes, targets)
        read |= {each: self._file(TENSOR_FILE).read_into(each, targets[each]) for each in targets if each not in read}

    def read_ahead(self, name: str, device: torch.device | None) -> None:
        """Reads an entry's tensors now, for a later `load`. Those that were on a GPU go to `device`, if given."""
        read = self._read.setdefault(name, {})
        nodes = [node for node in tree.nodes_in(self._states.get(name)) if node.get("kind") in ("sharded", "tensor")]
        read |= self._shards([node for node in nodes if node["kind"] == "sharded" and node["name"] not in read], {})
        for node in nodes:
            # What was one tensor under two paths is one again.
            if node["name"] not in read:
                tensor = _laid_out(self._file(TENSOR_FILE)[node["name"]], node["stride"])
                read[node["name"]] = tensor.to(device if node["on_device"] else None)

    def load(self, name: str, device: torch.device | None) -> Any:
        """One entry of `state`."""
        self.read_ahead(name, device)
        read = self._read.pop(name)
        return tree.decode(self._states[name], lambda node: read[node["name"]], self._originals)

    def _fits(self, node: tree.Node, tensor: Any) -> bool:
        if node["kind"] == "tensor":
            return not is_sharded(tensor) and self._file(TENSOR_FILE).fits(node["name"], tensor)
        if node["kind"] != "sharded" or (DTYPES[node["dtype"]], node["shape"]) != (tensor.dtype, list(tensor.shape)):
            return False
        return tensor.placements[0].is_shard(node["dim"]) if is_sharded(tensor) else not self._mesh

    def _shards(self, nodes: list[tree.Node], targets: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not nodes:
            return {}
        from launcher.runtime.checkpoints.tensors.shards import load

        return load(self._file, nodes, self.facts["world_size"], self._mesh, targets)


def _laid_out(tensor: torch.Tensor, stride: list[int]) -> torch.Tensor:
    """An optimizer takes its state as it comes, and a fused step needs it laid out like the channels-last weights."""
    if tensor.numel() < 2 or list(tensor.stride()) == stride:
        return tensor
    # empty_like keeps the order of the dimensions, and closes the gaps and overlaps of a view.
    return torch.empty_like(tensor.new_empty_strided(tensor.shape, stride)).copy_(tensor)


def _sharded(node: Any) -> Iterator[tree.Node]:
    return (each for each in tree.nodes_in(node) if each.get("kind") == "sharded")
