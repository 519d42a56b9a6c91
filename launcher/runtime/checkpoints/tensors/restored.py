"""Reads a snapshot's files back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from launcher.contract.manifest import CheckpointError
from launcher.runtime.checkpoints.reader import START_ANEW
from launcher.runtime.checkpoints.tensors import tree
from launcher.runtime.checkpoints.tensors.snapshot import STATE_FILE, TENSOR_FILE
from launcher.runtime.checkpoints.tensors.tensorfile import TensorFile


def files_needed(folder: Path, ranks: Iterable[int], world_size: int) -> Iterator[Iterable[str]]:
    """The reader's `Needs`, for a host with these ranks."""
    yield [STATE_FILE]
    facts, shards = json.loads((folder / STATE_FILE).read_bytes()), set()
    if nodes := list(_sharded(facts["state"])):
        from launcher.runtime.checkpoints.tensors.shards import files_holding

        shards = files_holding(nodes, facts["world_size"], ranks, world_size)
    yield [TENSOR_FILE, *shards]


class Restored:
    """A checkpoint whose files have been checked on this host."""

    def __init__(self, folder: Path, where: str, mesh: Any, originals: Mapping[str, Any] | None = None) -> None:
        self.facts = json.loads((folder / STATE_FILE).read_bytes())
        self._states = self.facts.pop("state")
        self._folder, self._where, self._mesh = folder, where, mesh
        self._originals, self._common = originals or {}, TensorFile(folder / TENSOR_FILE)
        self.names = list(self._states)
        self.sharded = any(_sharded(self._states))

    def mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(f"cannot resume from {self._where}: {reason}. Set it back to resume. {START_ANEW}")

    def load(self, name: str, device: torch.device | None) -> Any:
        """One entry of `state`. Tensors that were on a GPU go to `device`, if one is given."""
        loaded = {}
        if nodes := list(_sharded(self._states[name])):
            from launcher.runtime.checkpoints.tensors.shards import load

            loaded = load(self._folder, nodes, self.facts["world_size"], self._mesh)

        def fetch(node: tree.Node) -> torch.Tensor:
            # What was one tensor under two paths is one again.
            if node["name"] not in loaded:
                tensor = _laid_out(self._common[node["name"]], node["stride"])
                loaded[node["name"]] = tensor.to(device if node["on_device"] else None)
            return loaded[node["name"]]

        return tree.decode(self._states[name], fetch, self._originals)


def _laid_out(tensor: torch.Tensor, stride: list[int]) -> torch.Tensor:
    """An optimizer takes its state as it comes, and a fused step needs it laid out like the channels-last weights."""
    if tensor.numel() < 2 or list(tensor.stride()) == stride:
        return tensor
    # empty_like keeps the order of the dimensions, and closes the gaps and overlaps of a view.
    return torch.empty_like(tensor.new_empty_strided(tensor.shape, stride)).copy_(tensor)


def _sharded(node: Any) -> Iterator[tree.Node]:
    return (each for each in tree.nodes_in(node) if each.get("kind") == "sharded")
