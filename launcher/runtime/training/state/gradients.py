"""Gradients that outlive a step, as where a script updates only every few steps."""

from __future__ import annotations

from collections.abc import Mapping

import torch


class LeftoverGradients:
    """Most scripts that end a step with gradients clear them at the start of the next. Those are not worth saving."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self._left: list[str] = []
        self._carried: set[str] = set()
        self._cleared: set[str] = set()
        self._unwatched = self._applied = False

    def before_backward(self) -> None:
        """Call it before a step's first backward pass."""
        for path in self._left:
            (self._cleared if self._parameters[path].grad is None else self._carried).add(path)

    def after_step(self, *, watched: bool, applied: bool) -> None:
        """`watched`: `before_backward` was called in this step. `applied`: an optimizer stepped."""
        self._left = [path for path, parameter in self._parameters.items() if parameter.grad is not None]
        self._unwatched, self._applied = not watched, applied

    def needed(self) -> dict[str, torch.Tensor | None]:
        def may_be_used(path: str) -> bool:
            return not self._applied or path in self._carried or not (path in self._cleared or self._unwatched)

        return {path: self._parameters[path].grad for path in self._left if may_be_used(path)}

    def restore(self, gradients: Mapping[str, torch.Tensor]) -> None:
        self._left = [path for path in gradients if path in self._parameters]
        for path in self._left:
            parameter, gradient = self._parameters[path], gradients[path]
            if parameter.grad is None or gradient.is_sparse:
                parameter.grad = gradient.to(parameter.device, parameter.dtype)
            else:
                parameter.grad.copy_(gradient)
