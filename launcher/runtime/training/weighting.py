"""A step's gradient as a weighted mean, whose divisor is known only at the last micro-batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch

from launcher.runtime.training.peers import Peers


class WeightedMean:
    """Earlier micro-batches are divided by an estimate, and their gradients are corrected before the last is added.

    The estimate is the same on all ranks, because FSDP mixes their gradients after every micro-batch. It is near the
    true sum, so that float16 keeps its range.
    """

    def __init__(self, peers: Peers, micro_batches: int, parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        """`parameters` may get gradients without being in a loss's graph, as under FSDP or reentrant checkpointing."""
        self._peers, self._micro_batches, self._parameters = peers, micro_batches, parameters
        self._own = 0.0
        self._divisor: float | None = None
        self._earlier: dict[
            int, tuple[torch.Tensor, torch.Tensor | None]
        ] = {}  # each with its gradient before the step
        self.settled = False

    def add(self, loss: torch.Tensor, weight: float, *, last: bool) -> None:
        """Call it before the loss's backward pass, and then `settle` if it is the last."""
        self._own += weight
        first = self._divisor is None
        if first and self._micro_batches > 1:
            self._divisor = self._peers.sum([weight])[0] * self._micro_batches or 1.0
        if not last:
            for leaf in chain(self._parameters() if first else (), leaves_of(loss)):
                if id(leaf) not in self._earlier:
                    self._earlier[id(leaf)] = leaf, None if leaf.grad is None else leaf.grad.clone()
                    if leaf.grad is not None:
                        leaf.grad.zero_()

    def factor(self, weight: float) -> float:
        assert self._divisor
        # DDP and FSDP average over the ranks.
        return weight * self._peers.size / self._divisor

    def settle(self) -> float:
        """Gives the factor by which the gradients so far were corrected."""
        total = self._peers.sum([self._own])[0] or 1.0
        correction = (self._divisor or total) / total
        self._divisor, self.settled = total, True
        for leaf, carried in self._earlier.values():
            if leaf.grad is not None:
                leaf.grad.mul_(correction)
                if carried is not None:
                    leaf.grad.add_(carried)
        self._earlier = {}
        return correction


def as_weight(weight: Any) -> float:
    try:
        if 0 <= (number := float(weight.detach() if isinstance(weight, torch.Tensor) else weight)) < math.inf:
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"step.backward got weight={weight!r}. Give one number from 0 up, such as the count of tokens.")


@contextmanager
def discarding_gradients(loss: torch.Tensor, parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """A mean over nothing is NaN, and so is 0 times that. The backward pass must still run, for the other ranks."""
    with ExitStack() as hooks:
        for leaf in chain(leaves_of(loss), (each for each in parameters if each.requires_grad)):
            hooks.callback(leaf.register_hook(lambda each: None if each is None else torch.zeros_like(each)).remove)
        yield


def leaves_of(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that its backward pass gives a gradient, as far as its graph shows."""
    seen: set[Any] = {None}
    waiting: list[Any] = [(loss * 1).grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting.extend(each for each, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable
