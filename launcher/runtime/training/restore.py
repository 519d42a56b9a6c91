"""Finds the newest checkpoint that is whole on every host, and reads it."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from launcher.contract.catalog import Found, survey
from launcher.contract.manifest import STATE_FILE, TENSOR_FILE, CheckpointError, Damaged, FileFacts
from launcher.runtime.checkpoints import tree
from launcher.runtime.checkpoints.place import Place
from launcher.runtime.checkpoints.tensorfile import TensorFile
from launcher.runtime.training.peers import Peers

_START_ANEW = "To start a new run, use another checkpoint location."


class Restored:
    """A checkpoint whose files have been checked on this host."""

    def __init__(self, folder: Path, where: str, mesh: Any) -> None:
        self.facts = json.loads((folder / STATE_FILE).read_bytes())
        self._states = self.facts.pop("state")
        self._folder, self._where, self._mesh = folder, where, mesh
        self.names = list(self._states)
        self.sharded = any(_sharded(self._states))

    def mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(f"cannot resume from {self._where}: {reason}. Set it back to resume. {_START_ANEW}")

    def shard_files(self, ranks: Iterable[int], world_size: int) -> set[str]:
        """Those that these ranks will read."""
        if not self.sharded:
            return set()
        from launcher.runtime.checkpoints.shards import files_needed

        nodes, saved_by = list(_sharded(self._states)), self.facts["world_size"]
        if not self._mesh:
            ranks, world_size = [0], 1
        return set().union(*(files_needed(nodes, saved_by, rank, world_size) for rank in ranks))

    def load(self, name: str, device: torch.device | None) -> Any:
        """One entry of `state`. Tensors that were on a GPU go to `device`, if one is given."""
        common, shards = TensorFile(self._folder / TENSOR_FILE), {}
        if nodes := list(_sharded(self._states[name])):
            from launcher.runtime.checkpoints.shards import load

            shards = load(self._folder, nodes, self.facts["world_size"], self._mesh)

        def fetch(node: tree.Node) -> torch.Tensor:
            if node["kind"] == "sharded":
                return shards[node["name"]]
            return _laid_out(common[node["name"]], node["stride"]).to(device if node["on_device"] else None)

        return tree.decode(self._states[name], fetch)


def _laid_out(tensor: torch.Tensor, stride: list[int]) -> torch.Tensor:
    """An optimizer takes its state as it comes, and a fused step needs it laid out like the channels-last weights."""
    if tensor.numel() < 2 or list(tensor.stride()) == stride:
        return tensor
    # empty_like keeps the order of the dimensions, and closes the gaps and overlaps of a view.
    return torch.empty_like(tensor.new_empty_strided(tensor.shape, stride)).copy_(tensor)


def _sharded(node: Any) -> Iterator[tree.Node]:
    if isinstance(node, dict) and node.get("kind") == "sharded":
        yield node
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _sharded(item)


@dataclass
class History:
    """What earlier attempts left in the place, oldest first. It is the same on every rank."""

    place: Place
    peers: Peers
    found: list[Found]

    @classmethod
    def read(cls, place: Place, peers: Peers) -> History:
        found = peers.from_first(survey(place.store) if peers.rank == 0 else [])
        for manifest in (each.manifest for each in found if each.manifest):
            if place.run and manifest.run not in (None, place.run):
                raise CheckpointError(
                    f"{place} holds checkpoints of the run {manifest.run}, and this is {place.run}. "
                    f"To continue that run, use `launch resume {manifest.run}`. {_START_ANEW}"
                )
        return cls(place, peers, found)

    @property
    def has_begun(self) -> bool:
        """False if no checkpoint was ever whole in the store, so that starting from zero loses nothing."""
        return not all(map(self._never_arrived, self.found))

    def _never_arrived(self, found: Found) -> bool:
        # SageMaker's agent may upload a manifest before the files that it names.
        return found.unfinished and (not found.manifest or (self.place.mirrored and found.manifest.follows is None))

    def restore(self, mesh: Any, say: Callable[[str], None]) -> Restored | None:
        """Marks in `found` those that prove to be damaged."""
        for index, found in reversed(list(enumerate(self.found))):
            fault = found.fault or self._fetch_everywhere(found, mesh)
            if not fault:
                return Restored(self.place.files / found.name, f"step {found.step} in {self.place}", mesh)
            self.found[index] = replace(found, fault=fault)
            say(f"Skipping the checkpoint at step {found.step}: {fault}.")
        if self.has_begun:
            faults = "; ".join(f"step {found.step}: {found.fault}" for found in reversed(self.found))
            raise CheckpointError(f"no checkpoint in {self.place} is usable ({faults}). {_START_ANEW}")
        if self.found:
            say("No checkpoint had been stored whole before the interruption, so training starts from step 0.")
        return None

    def discard_downloads(self) -> None:
        self.peers.barrier()
        if self.place.remote and self.peers.leads_host:
            shutil.rmtree(self.place.files, ignore_errors=True)

    def _fetch_everywhere(self, found: Found, mesh: Any) -> str | None:
        fault = None
        if self.peers.leads_host:
            try:
                self._fetch(found, [STATE_FILE])
                restored = Restored(self.place.files / found.name, found.name, mesh)
                self._fetch(found, [TENSOR_FILE, *restored.shard_files(self.peers.neighbours, self.peers.size)])
            except Damaged as error:
                fault = f"{error} on host {self.peers.host}" if max(self.peers.hosts) else str(error)
        return next(filter(None, self.peers.gather(fault)), None)

    def _fetch(self, found: Found, files: list[str]) -> None:
        """A store that cannot be reached is an error, and no reason to fall back to an older checkpoint."""

        def fetch(file: str) -> None:
            path = self.place.files / found.name / file
            try:
                if self.place.remote:
                    self.place.remote.download(f"{found.name}/{file}", path)
                facts = FileFacts.of(path)
            except FileNotFoundError:
                raise Damaged(f"{file} is missing") from None
            if not found.manifest or facts != found.manifest.files.get(file):
                raise Damaged(f"{file} does not match its SHA-256")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fetch, files))
