"""Sees every optimizer that steps, also where the script calls `optimizer.step()` itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from launcher.runtime.training.guards.names import variable_for
from launcher.runtime.training.state.groups import parameters_in
from launcher.runtime.training.state.holders import TrainingState
from launcher.runtime.training.state.inventory import outermost
from launcher.runtime.training.weighting import leaves_of


class Optimizers:
    """Those that train the run's weights, and not those made for one batch, as for an adversarial input."""

    def __init__(self, state: TrainingState, objects: Sequence[Any]) -> None:
        self._state = state
        self._named = set(map(id, state.parameters.values()))
        self._modules = weakref.WeakValueDictionary({id(each): each for each in outermost(objects)})
        self._known: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._paths: dict[int, str] = {}
        self.in_the_loss: set[int] = set()  # those of `other_parameters` that step.backward has reached
        for each in (*state.optimizers.values(), *objects):
            if isinstance(each, Optimizer) and hasattr(each, "param_groups"):
                self._known[id(each)] = each

    @contextmanager
    def watching(self, on_step: Callable[[Optimizer], None]) -> Iterator[None]:
        def hook(optimizer: Optimizer, *_: Any) -> None:
            if not torch.compiler.is_compiling() and (id(optimizer) in self._known or self._trains_a_model(optimizer)):
                on_step(optimizer)

        handle = register_optimizer_step_pre_hook(hook)
        try:
            yield
        finally:
            handle.remove()

    def _trains_a_model(self, optimizer: Optimizer) -> bool:
        return any(id(each) in self._named for each in parameters_in(optimizer))

    def add(self, optimizer: Optimizer) -> None:
        self._known[id(optimizer)] = optimizer

    def note_loss(self, loss: torch.Tensor) -> None:
        if unseen := {id(each) for each in self.own_parameters()} - self._named - self.in_the_loss:
            self.in_the_loss |= unseen.intersection(map(id, leaves_of(loss)))

    def all_parameters(self) -> Iterator[torch.Tensor]:
        yield from self._state.parameters.values()
        yield from self.own_parameters()

    def own_parameters(self) -> Iterator[torch.Tensor]:
        for optimizer in list(self._known.values()):
            yield from parameters_in(optimizer)

    def other_parameters(self) -> dict[str, torch.Tensor]:
        """Those in none of the state's models, each under a name that the script would know."""
        found = {id(each): each for each in self.own_parameters() if id(each) not in self._named}
        if found.keys() - self._paths.keys():
            for module in list(self._modules.values()):
                name = variable_for(module) or type(module).__name__
                for inner, parameter in module.named_parameters():
                    if id(parameter) in found:
                        self._paths.setdefault(id(parameter), f"{name}/{inner}")
        others: dict[str, torch.Tensor] = {}
        for key, each in found.items():
            path = self._paths.get(key) or variable_for(each) or f"a parameter of shape {tuple(each.shape)}"
            while path in others:
                path += "'"
            others[path], self._paths[key] = each, path
        return others
