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


@dataclass(frozen=True)
class Workbench:
    """What all the steps of a loop share."""

    seed: int
    peers: Peers
    feed: Feed
    batches: Iterator[Any]
    replicas: Sequence[DistributedDataParallel]
    scaler: torch.amp.GradScaler | None


class Step:
    """Iterate over it for this rank's micro-batches."""

    def __init__(self, planned: PlannedStep, bench: Workbench) -> None:
        self.index = planned.start.step
        self.epoch = planned.start.epoch
        self.ends_epoch = planned.ends_epoch
        self.samples = 0  # in the current micro-batch; 0 in a filler
        self._planned, self._bench = planned, bench
        self._waiting = bench.feed.mine(planned)
        self._weight: float | None = None
        self._own_loss: torch.Tensor | None = None
        self._loss: float | None = None
        self._updated = self._milestone = False
        reseed(bench.seed, "before", self.index)

    def __iter__(self) -> Iterator[Any]:
        bench = self._bench
        if not self._waiting:
            raise RuntimeError("a step gives its micro-batches once. Make every pass inside one `for batch in step`.")
        while self._waiting:
            places, batch = self._waiting.pop(0), next(bench.batches)
            self.samples = len(places or ())
            # DDP and FSDP average over the ranks, and the ranks' shares of the step may differ.
            self._weight = self.samples * bench.feed.share.size / self._planned.samples
            reseed(*bench.feed.seed_of(self._planned, places))
            with ExitStack() as accumulating:
                for replica in bench.replicas if self._waiting else ():
                    accumulating.enter_context(replica.no_sync())
                yield batch
        self._weight = None
        reseed(bench.seed, "after", self.index)

    def backward(self, loss: torch.Tensor) -> None:
        """Takes the micro-batch's mean loss, so that the step's gradient is the mean over the global batch."""
        if self._weight is None:
            raise RuntimeError("step.backward belongs inside `for batch in step`, once for each micro-batch.")
        if loss.numel() != 1:
            raise ValueError(f"step.backward takes the micro-batch's mean loss, not a tensor of {tuple(loss.shape)}.")
        weighted = loss.float() if self._weight == 1 else loss.float() * self._weight
        (self._bench.scaler.scale(weighted) if self._bench.scaler else weighted).backward()
        share = weighted.detach().reshape(())
        self._own_loss = share if self._own_loss is None else self._own_loss + share

    @property
    def loss(self) -> float:
        """The mean over the global batch. Every rank must read it, or none; reading waits for the device."""
        if self._own_loss is None or self._waiting:
            raise RuntimeError("step.loss is known only after the last micro-batch's step.backward.")
        if self._loss is None:
            self._loss = self._bench.peers.sum([self._own_loss.item()])[0] / self._bench.peers.size
        return self._loss

    def update(self, optimizer: torch.optim.Optimizer, *, clip: float | None = None) -> None:
        """Unscales the gradients, clips their norm, steps and clears them."""
        scaler = self._bench.scaler
        if clip:
            if scaler:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_([each for group in optimizer.param_groups for each in group["params"]], clip)
        if scaler:
            scaler.step(optimizer)
        else:
            optimizer.step()
        optimizer.zero_grad()
        self._updated = True

    def milestone(self) -> None:
        """Asks for a checkpoint after this step that is never pruned. Call it on every rank."""
        self._milestone = True

    def _finish(self) -> tuple[torch.Tensor | None, bool]:
        """For the loop: this rank's part of the loss, and whether the script asked for a milestone."""
        if self._waiting and self._own_loss is not None:
            raise RuntimeError(
                f"the step trained on only some of its micro-batches, and left {len(self._waiting)}. How many a rank "
                "gets depends on the cluster, so take them all with `for batch in step`."
            )
        for _ in self._waiting:
            next(self._bench.batches)
        if self._bench.scaler and self._own_loss is not None:
            if not self._updated:
                raise RuntimeError("float16 scales the gradients. Call step.update(optimizer), not optimizer.step().")
            self._bench.scaler.update()
        return self._own_loss, self._milestone
