"""Carries over what a script keeps in attributes while it trains, such as a counter or an average of the weights.

The frameworks save only what an object offers them, and a script that knows nothing of checkpoints offers nothing.
"""

from __future__ import annotations

import io
import pickle
import random
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from launcher.runtime.checkpoints.tensors.tree import leaves
from launcher.runtime.frameworks.rank_state import digest
from launcher.runtime.frameworks.saying import say_once
from launcher.runtime.training.fingerprint import memory_of

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
MOST_VALUES = 100_000  # in one attribute; more would be data, and would hold up every save
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.Tensor, np.ndarray, np.generic)
_NO_HELPERS = (*_PLAIN, *GENERATORS, type, Enum, Mapping, Sequence, nn.Module, torch.utils.data.Dataset)
# By name too, since an image may have them anywhere.
_FRAMEWORKS = {"accelerate", "launcher", "lightning", "peft", "pytorch_lightning", "torch", "transformers", "trl"}
_FROZEN = "frozen"
_NOT_PLAIN = object()
_OF_MODULES = frozenset(vars(nn.Module()))


def is_the_scripts(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    package = kind.__module__.partition(".")[0]
    if package in _FRAMEWORKS or package in sys.stdlib_module_names - {"__main__"}:
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def owners_in(model: nn.Module, callbacks: Iterable[Any]) -> dict[str, Any]:
    """The script's own modules and callbacks, and torchmetrics' running sums."""
    owners = {
        f"model.{name}".rstrip("."): module
        for name, module in model.named_modules()
        if is_the_scripts(type(module)) or hasattr(module, "metric_state")
    }
    own_callbacks = (each for each in callbacks if is_the_scripts(type(each)))
    return owners | {f"{type(each).__name__}[{place}]": each for place, each in enumerate(own_callbacks)}


class Attributes:
    """Only what has changed since this was made is carried, so a setting still comes from the script."""

    def __init__(self, owners: dict[str, Any], model: nn.Module, left_out: Mapping[str, Collection[str]]) -> None:
        """`left_out` has the names that belong to the framework, for each owner that has such."""
        self._roots, self._model, self._left_out = owners, model, left_out
        self._helpers: set[str] | None = None
        self._before = {key: mark for key, _, mark in self._survey(self._owners())}

    def begin(self, saved: dict[str, Any]) -> None:
        """Call it before an attempt's first step, with what an earlier one's `changed` gave."""
        owners = self._owners()
        # One that is made later would not be there to take its state.
        self._helpers = set(owners)
        if _FROZEN in saved:
            frozen = set(saved[_FROZEN])
            for name, each in self._model.named_parameters():
                each.requires_grad_(name not in frozen)
        for key, value in saved.items():
            label, _, name = key.rpartition(":")
            if label in owners:
                # It is saved from now on, also if it returns to the value that it began with.
                self._before.pop((label, name), None)
                _assign(owners[label], name, value)
            elif label:
                say_once(f"Warning: {label} does not exist yet in this attempt, so its state is not restored.")

    def changed(self) -> dict[str, Any]:
        owners = self._owners()
        found = {key: value for key, value, mark in self._survey(owners) if mark != self._before.get(key)}
        for owner, name in (key for key, value in found.items() if value is _NOT_PLAIN):
            if is_the_scripts(type(owners[owner])):
                say_once(
                    f"Warning: {owner}.{name} was set during training and cannot be saved. If training depends on it, "
                    "a resume is not exact. Keep state in numbers, tensors, lists, dicts or modules."
                )
        # A flag may say that such an object has been made already.
        doubtful = {owner for (owner, _), value in found.items() if value is _NOT_PLAIN}
        return {_FROZEN: [name for name, each in self._model.named_parameters() if not each.requires_grad]} | {
            f"{owner}:{name}": value
            for (owner, name), value in found.items()
            if value is not _NOT_PLAIN and not (owner in doubtful and isinstance(value, bool))
        }

    def _owners(self) -> dict[str, Any]:
        """With the helper objects that they hold, such as a class that averages the weights."""
        owners, waiting = dict(self._roots), list(self._roots)
        seen = set(map(id, owners.values()))
        for label in waiting:
            for name, value in self._attributes(label, owners[label]):
                path = f"{label}.{name}"
                if id(value) not in seen and _is_helper(value) and (self._helpers is None or path in self._helpers):
                    seen.add(id(value))
                    owners[path] = value
                    waiting.append(path)
        return owners

    def _attributes(self, label: str, owner: Any) -> list[tuple[str, Any]]:
        left_out = self._left_out.get(label, ())
        return [(name, each) for name, each in vars(owner).items() if name not in _OF_MODULES and name not in left_out]

    def _survey(self, owners: dict[str, Any]) -> Iterator[tuple[tuple[str, str], Any, Any]]:
        """Each attribute with what would be saved of it, and a mark that changes when it does."""
        in_model = {memory_of(each) for each in (*self._model.parameters(), *self._model.buffers())}
        elsewhere = {id(self._model), *map(id, owners.values())}
        for label, owner in owners.items():
            for name, value in self._attributes(label, owner):
                if id(value) in elsewhere:
                    continue
                if isinstance(value, GENERATORS):
                    yield (label, name), value, _state_of(value)
                    continue
                state = value.state_dict() if isinstance(value, nn.Module) else value
                parts = [each for _, each in islice(leaves(state, ""), MOST_VALUES + 1)]
                if any(
                    isinstance(each, torch.Tensor) and each.numel() and memory_of(each) in in_model for each in parts
                ):
                    continue
                plain = len(parts) <= MOST_VALUES and all(map(_is_plain, parts))
                if plain and _can_pickle(value):
                    # A module is saved whole, since a resumed script may not have made it yet.
                    yield (label, name), value, digest(state)
                elif plain and isinstance(value, defaultdict) and _can_pickle(bare := _without_factories(value)):
                    yield (label, name), bare, digest(state)
                else:
                    yield (label, name), _NOT_PLAIN, id(value)


def _is_helper(value: Any) -> bool:
    if isinstance(value, _NO_HELPERS) or callable(getattr(value, "__get__", None)) or not hasattr(value, "__dict__"):
        return False
    kind = type(value)
    # Such as a library's class for averaging. Data modules and callbacks of the frameworks are saved by those.
    offers_state = hasattr(kind, "load_state_dict") and kind.__module__.partition(".")[0] not in _FRAMEWORKS
    return not hasattr(kind, "train_dataloader") and (offers_state or is_the_scripts(kind))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return digest(generator.get_state())
    return None if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (set, frozenset) else isinstance(value, _PLAIN)


class _WithoutArrays(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return 0 if isinstance(value, torch.Tensor | np.ndarray) else None


def _can_pickle(value: Any) -> bool:
    """A defaultdict or a module may hold a lambda."""
    try:
        _WithoutArrays(io.BytesIO()).dump(value)
    except Exception:  # a class can raise anything
        return False
    return True


def _without_factories(value: Any) -> Any:
    return {key: _without_factories(each) for key, each in value.items()} if isinstance(value, defaultdict) else value


def _refill(live: defaultdict[Any, Any], saved: dict[Any, Any]) -> None:
    live.clear()
    for key, each in saved.items():
        if type(each) is dict and live.default_factory and isinstance(live[key], defaultdict):
            _refill(live[key], each)
        else:
            live[key] = each


def _assign(owner: Any, name: str, value: Any) -> None:
    """In place where that can be, since something else may hold the same object."""
    live = vars(owner).get(name)
    if isinstance(live, defaultdict) and type(value) is dict:
        _refill(live, value)
    elif type(live) is type(value) and isinstance(live, list | deque):
        live.clear()
        live.extend(value)
    elif type(live) is type(value) and isinstance(live, dict | set):
        live.clear()
        live.update(value)
    else:
        vars(owner)[name] = value
