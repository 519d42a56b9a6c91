"""The script's objects that have state, and which of them a checkpoint reaches.

An entry of `state` may be an object of the script's own, with a model or an optimizer somewhere behind it. What it
holds shows only in whose `state_dict` it calls.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from types import FunctionType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from launcher.runtime.checkpoints.tensors.compound import with_subclasses


def stateful_objects() -> list[Any]:
    """All in this process whose class has a `state_dict`. Some may be garbage, so ranks may find different ones."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if _definers(kind)}
    return [each for each in objects if type(each) in kinds]


class Census:
    """Shows cheaply that an object with a `state_dict` has come or gone: there are far fewer classes than objects."""

    def __init__(self) -> None:
        # Weakly, as a class that a function has made may hold that function's model.
        self._kinds: list[weakref.ref[type]] = []
        self._stateful: list[weakref.ref[type]] = []

    def take(self) -> dict[int, int]:
        """For each class with a `state_dict`, a count that rises with each instance, since that refers to its class."""
        self._add_new_classes()
        return {id(kind): sys.getrefcount(kind) for kind in _alive(self._stateful)}

    def _add_new_classes(self) -> None:
        old = _alive(self._kinds)
        known = set(map(id, old))
        children = chain.from_iterable(map(type.__subclasses__, old)) if old else [object]
        new = with_subclasses([kind for kind in children if id(kind) not in known])
        if new:
            self._kinds = list(map(weakref.ref, old + new))
            self._stateful += (weakref.ref(kind) for kind in new if _has_state_dict(kind))


def reached_by(calls: Mapping[str, Callable[[], Any]], candidates: Iterable[Any]) -> dict[str, list[Any]]:
    """For each call, the objects whose `state_dict` it asks for, the outer ones first."""
    kinds = {nn.Module, Optimizer, *map(type, candidates)}
    asked: dict[int, Any] = {}
    reached = {}
    with ExitStack() as noting:
        for definer in {each for kind in kinds for each in _definers(kind)}:
            noting.enter_context(_noting(definer, asked))
        for name, call in calls.items():
            call()
            reached[name] = list(asked.values())
            asked.clear()
    return reached


def outermost(objects: Iterable[Any]) -> list[nn.Module]:
    """The modules among them that are part of no other."""
    modules = [each for each in objects if isinstance(each, nn.Module)]
    # A module whose constructor failed has no children.
    inner = {id(child) for module in modules for child in vars(module).get("_modules", {}).values()}
    return [module for module in modules if id(module) not in inner and "_modules" in vars(module)]


def _alive(references: list[weakref.ref[type]]) -> list[type]:
    return [kind for each in references if (kind := each()) is not None]


def _has_state_dict(kind: type) -> bool:
    # Not by `vars`, which would run a metaclass's own code.
    read = type.__getattribute__
    return any("state_dict" in read(base, "__dict__") for base in read(kind, "__mro__"))


def _definers(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if type(vars(base).get("state_dict")) is FunctionType]


@contextmanager
def _noting(kind: Any, asked: dict[int, Any]) -> Iterator[None]:
    original = vars(kind)["state_dict"]

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        asked[id(self)] = self
        return original(self, *args, **kwargs)

    kind.state_dict = state_dict
    try:
        yield
    finally:
        kind.state_dict = original
