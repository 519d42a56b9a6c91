"""The copy of the training state that the background writes while training goes on."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from launcher.contract.snapshot_files import STATE_FILE, TENSOR_FILE, shard_file
from launcher.runtime.checkpoints import spans
from launcher.runtime.checkpoints.group import RankGroup
from launcher.runtime.checkpoints.sealing import Streams
from launcher.runtime.checkpoints.spans import FileShare, Span
from launcher.runtime.checkpoints.tensors import tree
from launcher.runtime.checkpoints.tensors.buffers import Buffers
from launcher.runtime.checkpoints.tensors.compound import is_sharded, is_wrapper, local
from launcher.runtime.checkpoints.tensors.dealing import Dealt, deal
from launcher.runtime.checkpoints.tensors.tensorfile import DTYPE_NAMES, described, memory_in

CHANGES = "@changes"  # the entry for what training has changed outside the state dicts, if it has

# Equal on two ranks only if their tensors are. None where that is not known.
Checksums = Callable[[torch.Tensor], Any]


@dataclass
class _Encoded:
    """The states as JSON, and the live tensors that it names."""

    states: dict[str, Any] = field(default_factory=dict)
    common: dict[str, torch.Tensor] = field(default_factory=dict)
    shards: dict[str, torch.Tensor] = field(default_factory=dict)
    _names: dict[tuple[Any, ...], str] = field(default_factory=dict)

    @classmethod
    def of(cls, states: Mapping[str, Any]) -> _Encoded:
        encoded = cls()
        encoded.states = {name: tree.encode(state, name, encoded._set_apart) for name, state in states.items()}
        return encoded

    def _set_apart(self, path: str, tensor: Any) -> tree.Node:
        # The keys 1 and "1" make one path.
        while path in self.common or path in self.shards:
            path += "'"
        if is_sharded(tensor) and tensor.placements[0].is_shard():
            self.shards[path] = tensor.to_local()
            shape = {"shape": tensor.shape, "dim": tensor.placements[0].dim, "dtype": DTYPE_NAMES[tensor.dtype]}
            return {"kind": "sharded", "name": path, **shape}
        tensor = local(tensor)
        # Tied weights are stored once.
        name = self._names.setdefault(_identity(tensor), path)
        self.common[name] = tensor
        return {"kind": "tensor", "name": name, "on_device": not tensor.is_cpu, "stride": tensor.stride()}


class Snapshot:
    """One rank's part of a checkpoint: its shards, and its share of what the ranks have in common."""

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self.buffers = Buffers()
        self._document: dict[str, Any] = {}
        self._files: dict[str, Dealt] = {}
        self._copies: dict[tuple[str, int], torch.Tensor] = {}  # by the tensor's name and the byte that they begin at

    def prepare(self, states: Mapping[str, Any]) -> None:
        """Gets the memory ready that `take` is likely to need. No save may be under way."""
        # The guards report a state that cannot be stored, and a lazy module has no sizes yet.
        with suppress(RuntimeError, ValueError):
            encoded = _Encoded.of(states)
            live = encoded.common | encoded.shards
            files = self._deal(encoded, described(encoded.common), ())
            self.buffers.prepare((part.size, live[part.name].is_cuda) for file in files.values() for part in file.parts)

    def take(self, facts: Mapping[str, Any], states: Mapping[str, Any], checksums: Checksums = lambda _: None) -> None:
        """Collective."""
        encoded, ranks = _Encoded.of(states), self._ranks
        self._document = {**facts, "state": encoded.states}
        mine = {name: (each, checksums(encoded.common[name])) for name, each in described(encoded.common).items()}
        is_large = sum(each.nbytes for each in encoded.common.values()) >= spans.JOINED_BYTES
        if first := ranks.from_first(mine if is_large else None):
            unlike = ranks.gather([name for name, each in first.items() if each[1] is None or each != mine.get(name)])
        else:
            first, unlike = mine if ranks.rank == 0 else {}, [list(mine)]
        self._files = self._deal(encoded, {name: each[0] for name, each in first.items()}, set().union(*unlike))
        self._copy(encoded.common | encoded.shards)

    def _deal(self, encoded: _Encoded, common: Mapping[str, Any], only_first: Collection[str]) -> dict[str, Dealt]:
        rank = self._ranks.rank
        files = {shard_file(rank): deal(described(encoded.shards))} if encoded.shards else {}
        return files | {TENSOR_FILE: deal(common, rank, self._ranks.hosts, only_first)}

    @torch.no_grad()
    def _copy(self, live: Mapping[str, torch.Tensor]) -> None:
        parts = [part for file in self._files.values() for part in file.parts]
        self._copies = {}
        buffers = self.buffers.lend([(part.size, live[part.name].is_cuda) for part in parts])
        flat_name, flat = None, torch.empty(0)
        for part, buffer in zip(parts, buffers, strict=True):
            source = live[part.name]
            copy = self._copies[part.name, part.start] = buffer.view(source.dtype)
            if part.size == source.nbytes:
                copy.view(source.shape).copy_(source, non_blocking=source.is_cuda)
                continue
            if part.name != flat_name:
                flat_name, flat = part.name, _plain(source).reshape(-1)
            copy.copy_(flat.narrow(0, part.start // flat.element_size(), len(copy)), non_blocking=flat.is_cuda)
        await_copies(live[part.name] for part in parts)

    def copies(self, paths: Iterable[str]) -> list[tuple[str, torch.Tensor]]:
        """What this rank holds of the tensors at these paths, in flat parts."""
        wanted = set(paths)
        return [(name, copy) for (name, _), copy in self._copies.items() if name in wanted]

    @property
    def format(self) -> int:
        """The oldest that can hold it, so that earlier releases open all that they would read rightly."""
        states = self._document["state"]
        newer = CHANGES in states or any(node.get("kind") in tree.KINDS_OF_FORMAT_2 for node in tree.nodes_in(states))
        return 2 if newer else 1

    def files(self) -> Streams:
        for name, file in self._files.items():
            own = [Span(0, len(file.header), partial(bytes, file.header))] if file.header else []
            for part in file.parts:
                own.append(Span(part.offset, part.size, partial(memory_in, self._copies[part.name, part.start])))
            if own:
                yield FileShare(name, file.size, own) if file.is_joined else (name, (span.read() for span in own))
        if self._ranks.rank == 0:
            yield STATE_FILE, [_text(self._document)]


@torch.no_grad()
def read_back(states: Mapping[str, Any], originals: Mapping[str, Any]) -> dict[str, Any]:
    """The states as a restore would read them, but with this rank's shards, and without a copy of plain tensors."""
    encoded = _Encoded.of(states)
    held = {name: _plain(tensor).detach() for name, tensor in (encoded.common | encoded.shards).items()}
    nodes = json.loads(_text(encoded.states))
    return {name: tree.decode(node, lambda each: held[each["name"]], originals) for name, node in nodes.items()}


def _text(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Of a subclass, only the values are stored."""
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).as_subclass(torch.Tensor)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    if is_wrapper(tensor):
        return (id(tensor),)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *view


def await_copies(sources: Iterable[torch.Tensor]) -> None:
    """A copy runs on the GPU that its source is on, and one process may spread its model over several."""
    for device in {each.device for each in sources if each.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
