"""The script's objects that have state, and which of them a checkpoint reaches.

An entry of `state` may be an object of the script's own, with a model or an optimizer somewhere behind it. What it
holds shows only in whose `state_dict` it calls.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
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


def class_references() -> dict[int, int]:
    """For each class with a `state_dict`, a count that rises with each instance, since that refers to its class.

    There are far fewer classes than objects, so this takes an eighth of the time of `stateful_objects`.
    """
    kinds = with_subclasses([object])
    # Not by `vars`, which would run a metaclass's own code.
    stateful = with_subclasses([kind for kind in kinds if "state_dict" in type.__getattribute__(kind, "__dict__")])
    return {id(kind): sys.getrefcount(kind) for kind in stateful}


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
