"""One optimizer step, as the script sees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from launcher.runtime.training.data.feed import Feed
from launcher.runtime.training.data.order import PlannedStep
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.seeds import reseed


@dataclass
class StepContext:
    """The loop's side of a step: what it lends the script, and what the script has done so far."""

    planned: PlannedStep
    peers: Peers
    feed: Feed
    batches: Iterator[Any]
    replicas: Sequence[DistributedDataParallel]
    scaler: torch.amp.GradScaler | None

    def __post_init__(self) -> None:
        self.waiting = self.feed.mine(self.planned)
        self.own_loss: torch.Tensor | None = None  # this rank's part
        self.updated = self.milestone = False

    def finish(self) -> None:
        if self.waiting and self.own_loss is not None:
            raise RuntimeError(
                f"the step trained on only some of its micro-batches, and left {len(self.waiting)}. How many a rank "
                "gets depends on the cluster, so take them all with `for batch in step`."
            )
        for _ in self.waiting:
            next(self.batches)
        if self.scaler and self.own_loss is not None:
            if not self.updated:
                raise RuntimeError("float16 scales the gradients. Call step.update(optimizer), not optimizer.step().")
            self.scaler.update()


class Step:
    """Iterate over it for this rank's micro-batches."""

    def __init__(self, context: StepContext) -> None:
        self.index = context.planned.start.step
        self.epoch = context.planned.start.epoch
        self.ends_epoch = context.planned.ends_epoch
        self.samples = 0  # in the current micro-batch; 0 in a filler
        self._context = context
        self._weight: float | None = None
        self._loss: float | None = None
        reseed(context.feed.seed, "before", self.index)

    def __iter__(self) -> Iterator[Any]:
        context = self._context
        if not context.waiting:
            raise RuntimeError("a step gives its micro-batches once. Make every pass inside one `for batch in step`.")
        while context.waiting:
            places, batch = context.waiting.pop(0), next(context.batches)
            self.samples = len(places or ())
            # DDP and FSDP average over the ranks, and the ranks' shares of the step may differ.
            self._weight = self.samples * context.feed.share.size / context.planned.samples
            reseed(*context.feed.seed_of(context.planned, places))
            with ExitStack() as accumulating:
                for replica in context.replicas if context.waiting else ():
                    accumulating.enter_context(replica.no_sync())
                yield batch
        self._weight = None
        reseed(context.feed.seed, "after", self.index)

    def backward(self, loss: torch.Tensor) -> None:
        """Takes the micro-batch's mean loss, so that the step's gradient is the mean over the global batch."""
        if self._weight is None:
            raise RuntimeError("step.backward belongs inside `for batch in step`, once for each micro-batch.")
        if loss.numel() != 1:
            raise ValueError(f"step.backward takes the micro-batch's mean loss, not a tensor of {tuple(loss.shape)}.")
        weighted = loss.float() if self._weight == 1 else loss.float() * self._weight
        context = self._context
        (context.scaler.scale(weighted) if context.scaler else weighted).backward()
        share = weighted.detach().reshape(())
        context.own_loss = share if context.own_loss is None else context.own_loss + share

    @property
    def loss(self) -> float:
        """The mean over the global batch. Every rank must read it, or none; reading waits for the device."""
        if self._context.own_loss is None or self._context.waiting:
            raise RuntimeError("step.loss is known only after the last micro-batch's step.backward.")
        if self._loss is None:
            self._loss = self._context.peers.sum([self._context.own_loss.item()])[0] / self._context.peers.size
        return self._loss

    def update(self, optimizer: torch.optim.Optimizer, *, clip: float | None = None) -> None:
        """Unscales the gradients, clips their norm, steps and clears them."""
        scaler = self._context.scaler
        if clip:
            if scaler:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_([each for group in optimizer.param_groups for each in group["params"]], clip)
        if scaler:
            scaler.step(optimizer)
        else:
            optimizer.step()
        optimizer.zero_grad()
        self._context.updated = True

    def milestone(self) -> None:
        """Asks for a checkpoint after this step that is never pruned. Call it on every rank."""
        self._context.milestone = True
