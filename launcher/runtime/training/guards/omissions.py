"""Warns of what changes during training, or between attempts, and is not in `state`.

It only might be wrong: the script may set it anew at each step, or never use it again.
"""

from __future__ import annotations

import gc
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from launcher.runtime.checkpoints.tensors.compound import is_sharded
from launcher.runtime.checkpoints.tensors.tree import items_of, leaves
from launcher.runtime.training.best import Best
from launcher.runtime.training.fingerprint import fingerprints, memory_of
from launcher.runtime.training.guards.names import describe
from launcher.runtime.training.schedule import Schedule
from launcher.runtime.training.state.holders import TrainingState
from launcher.runtime.training.state.inventory import Census, outermost, stateful_objects

_MOST_ITEMS = 10_000  # a longer list is a dataset
_KINDS = (nn.Module, Optimizer, LRScheduler, Schedule, Best)  # each has a check of its own
_FIRST_SEARCH_SECONDS, _SEARCH_SHARE = 0.5, 0.002
_SEARCH_AFTER_SECONDS = 60.0


class Omissions:
    """For rank 0. It reads attributes and calls nothing of the script's, since that might wait for the other ranks."""

    def __init__(
        self, state: TrainingState, states: Mapping[str, Any], objects: Sequence[Any], warn: Callable[[str], None]
    ) -> None:
        """`states` is what a checkpoint would take now."""
        self._warn, self._held = warn, state.held
        self._began, self._searched, self._search_after = time.monotonic(), 0.0, _SEARCH_AFTER_SECONDS
        self._census = Census()
        self._new = weakref.WeakValueDictionary[int, Any]()  # found since the last save
        self._strays = weakref.WeakValueDictionary[int, Optimizer]()
        # Weakly, or a model that the script has dropped would keep its memory.
        self._known = weakref.WeakValueDictionary({id(each): each for each in objects if hasattr(each, "__weakref__")})
        objects = [each for each in self._known.values() if each is not state.scaler]
        for each in objects:
            self._warn_at_sight(each, applied=any(each is schedule for schedule in state.schedules))
        layers = [each for each in self._held.values() if isinstance(each, nn.Module)]
        self._reached = {id(tensor) for layer in layers for tensor in _own_tensors(layer)}
        self._saved = _saved_among(layers, states)
        models = outermost(objects) if state.saved else []
        plain = [
            each for each in objects if state.saved and id(each) not in self._held and not isinstance(each, _KINDS)
        ]
        self._watched = [(weakref.ref(each), fingerprints(self._values(each, self._saved))) for each in models + plain]
        self._digests = [
            (weakref.ref(model), _digest(values))
            for model in models
            if not any(map(is_sharded, model.parameters()))
            and (values := fingerprints(self._values(model, self._reached)))
        ]
        self._counted = self._count() if state.saved else None  # after the last search

    @property
    def digests(self) -> list[str]:
        """Of each model outside `state`, as it was when the loop began."""
        return sorted(digest for _, digest in self._digests)

    def unlike(self, digests: list[str]) -> list[str]:
        """The models outside `state` that are not as they were in the attempt that gave these digests."""
        strangers = [reference for reference, digest in self._digests if digest not in digests]
        if strangers:
            gc.collect()
        return [describe(model) for reference in strangers if (model := reference()) is not None]

    def note_step(self, optimizer: Optimizer) -> None:
        # A wrapper may share its state with the optimizer inside it.
        own = vars(optimizer).get("state", self)
        if id(optimizer) in self._held or id(optimizer) in self._strays:
            return
        if not any(vars(each).get("state") is own for each in self._held.values() if isinstance(each, Optimizer)):
            self._strays[id(optimizer)] = optimizer
            self._warn(
                f"the optimizer {describe(optimizer)} steps, but is not in `state`, so an interruption would reset it. "
                "Make it before the loop, and add it."
            )

    def check(self, states: Mapping[str, Any]) -> None:
        saved: set[Any] | None = None
        for reference, before in list(self._watched):
            now = {} if (each := reference()) is None else fingerprints(self._values(each, self._saved))
            if changed := [key for key, value in now.items() if value != before.get(key)]:
                # An entry of `state` may save it by its value, without asking for its state dict.
                saved = saved or set(fingerprints(leaves(states, "")).values())
                if lost := [key for key in changed if now[key] not in saved]:
                    self._watched.remove((reference, before))
                    self._warn(
                        f"{describe(each)} changes during training ({lost[0]}), and nothing in `state` saves that, so "
                        "an interruption would reset it. Add it."
                    )

    def after_step(self, *, first: bool) -> None:
        """Searches outside a save's pause. What it finds may be gone by the next save, so it warns of nothing.

        The first step imports much, which changes the census. And a script may drop a reference to a class as it makes
        an instance, which does not, so some searches go by the clock.
        """
        if (seconds := time.monotonic() - self._began) >= self._search_after:
            self._search_after = 2 * seconds
            self._search()
        elif first and self._count() != self._counted:
            self._search()

    def look_for_latecomers(self, *, last: bool) -> None:
        """At a save. A search is slow, so all but the last wait for the census to change, and have a share of time."""
        start = time.monotonic()
        has_time = self._searched <= _FIRST_SEARCH_SECONDS + _SEARCH_SHARE * (start - self._began)
        if last or (has_time and self._count() != self._counted):
            self._search()
            self._searched += time.monotonic() - start
        if found := self._latecomers():
            gc.collect()
        for each in (each for reference in found if (each := reference()) is not None):
            self._warn(
                f"{describe(each)} was made after the loop began, so no checkpoint holds it. Unless a restarted script "
                "would make the very same, make it before the loop and put it in `state`."
            )

    def _count(self) -> tuple[int, dict[int, int]]:
        """An object that replaces another leaves the references to its class as they were, but one fewer is known."""
        return len(self._known), self._census.take()

    def _search(self) -> None:
        new = {
            id(each): each
            for each in stateful_objects()
            if hasattr(each, "__weakref__") and id(each) not in self._known
        }
        self._known.update(new)
        self._new.update(new)
        self._counted = self._count()

    def _latecomers(self) -> list[weakref.ref[Any]]:
        new = list(self._new.values())
        self._new.clear()
        whole = [*outermost(new), *(each for each in new if not isinstance(each, nn.Module | Optimizer))]
        return [
            weakref.ref(each) for each in whole if isinstance(each, Schedule) or any(self._values(each, self._reached))
        ]

    def _warn_at_sight(self, each: Any, *, applied: bool) -> None:
        """These may change only after the first epoch."""
        if isinstance(each, Schedule) and not applied:
            self._warn(f"the LR schedule {describe(each)} is not in `state`, so the loop does not apply it. Add it.")
        elif id(each) in self._held:
            return
        elif isinstance(each, Best):
            self._warn(
                f"{describe(each)}, from job.best, is not in `state`, so after an interruption its file would not hold "
                "the best weights. Add it."
            )
        elif isinstance(each, LRScheduler) or "base_values" in getattr(each, "__dict__", {}):  # torch's, or timm's
            self._warn(f"the LR schedule {describe(each)} is not in `state`, so a resume would restart it. Add it.")

    def _values(self, each: Any, passed_over: set[int]) -> Iterator[tuple[str, Any]]:
        if isinstance(each, nn.Module):
            tensors = (*each.named_parameters(), *each.named_buffers())
            yield from ((key, tensor) for key, tensor in tensors if id(tensor) not in passed_over)
            return
        for name, value in getattr(each, "__dict__", {}).items():
            items = items_of(value) if isinstance(value, dict | list) and len(value) <= _MOST_ITEMS else None
            for path, item in [(f"{name}/{key}", item) for key, item in items or ()] or [(name, value)]:
                if isinstance(item, torch.Tensor | int | float):
                    yield path, item


def _own_tensors(layer: nn.Module) -> list[torch.Tensor]:
    return [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]


def _saved_among(layers: list[nn.Module], states: Mapping[str, Any]) -> set[int]:
    """An entry may ask a model for its state dict and keep only part, as a LoRA script does."""
    taken = {memory_of(leaf) for _, leaf in leaves(states, "") if isinstance(leaf, torch.Tensor)}
    caches = [getattr(layer, name) for layer in layers for name in vars(layer).get("_non_persistent_buffers_set", ())]
    tensors = [tensor for layer in layers for tensor in _own_tensors(layer)]
    # A shard or a wrapper cannot be recognised by its memory.
    return {id(each) for each in tensors if memory_of(each) in taken or memory_of(each) == id(each)} | set(
        map(id, caches)
    )


def _digest(values: Mapping[str, Any]) -> str:
    # Without the names, which DDP prefixes.
    return blake2b(repr(list(values.values())).encode(), digest_size=8).hexdigest()
