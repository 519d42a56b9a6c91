"""Gives Lightning its micro-batches and their seeds, whatever the world size."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from launcher.contract.scaling import ScalingError
from launcher.runtime.frameworks.batch_plan import BatchPlan
from launcher.runtime.frameworks.batches import MicroBatches, Slot, Source
from launcher.runtime.frameworks.saying import replaced, say_once
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.seeds import reseed


def source_of(trainer: Any, loader: Any, peers: Peers) -> Source | str:
    """Or why Lightning keeps the script's loader."""
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", trainer.world_size)
    parameters = inspect.signature(trainer.lightning_module.training_step).parameters
    reasons = {
        "a batch is divided among several devices": replicas != trainer.world_size,
        "a callback changes the accumulation": any(
            type(each).__name__ == "GradientAccumulationScheduler" for each in trainer.callbacks
        ),
        "the script divides the samples among the ranks itself": not (
            trainer._accelerator_connector.use_distributed_sampler
            or isinstance(getattr(loader, "sampler", None), DistributedSampler)
        ),
        "overfit_batches is set": trainer.overfit_batches,
        "training_step takes the batches itself": "dataloader_iter" in parameters,
    }
    return next((reason for reason, applies in reasons.items() if applies), None) or Source.of(loader, peers)


class Pace:
    """The script's settings that count batches. They are kept as steps, which do not depend on the cluster."""

    def __init__(self, trainer: Any) -> None:
        self.accumulation = trainer.accumulate_grad_batches
        self._limit, self._interval = trainer.limit_train_batches, trainer.val_check_interval

    def steps_in_epoch(self, whole: int) -> int:
        return self._steps(self._limit, whole)

    def steps_between_validations(self, trainer: Any, in_epoch: int) -> int | None:
        """None where Lightning needs no help: once an epoch, or by the clock."""
        if self._interval == 1.0 and isinstance(self._interval, float):
            return None
        if getattr(trainer, "_val_check_time_interval", None):
            return None
        steps = self._steps(self._interval, in_epoch)
        return steps if trainer.check_val_every_n_epoch is None else min(steps, in_epoch)

    def _steps(self, batches: float, whole: int) -> int:
        return -(-batches // self.accumulation) if isinstance(batches, int) else max(1, int(whole * batches))


def without_accumulation(plan: BatchPlan, peers: Peers) -> BatchPlan:
    """Under manual optimization the script takes the steps, one for each batch."""
    if plan.global_batch % peers.size:
        reason = f"{plan.global_batch} does not divide among {peers.size} processes, as manual optimization needs."
        raise ScalingError("global_batch", reason)
    if plan.device_batch != (share := plan.global_batch // peers.size):
        say_once(
            f"Warning: manual optimization has no accumulation, so a rank's batch is {share} and not "
            f"{plan.device_batch}. Its dropout and batch statistics therefore depend on the number of processes."
        )
    return BatchPlan(plan.global_batch, share)


class StandInLoader:
    """Stands in for the script's loader, and shows its attributes."""

    def __init__(self, trainer: Any, batches: MicroBatches, pace: Pace, seed: int, timing: Callable[..., Any]) -> None:
        self._trainer, self._batches, self._seed, self._timing = trainer, batches, seed, timing
        plan, reason = batches.plan, f"for a global batch of {batches.plan.global_batch}"
        self.batch_size = replaced("batch_size", batches.source.batch_size, plan.device_batch, reason)
        trainer.accumulate_grad_batches = replaced(
            "accumulate_grad_batches", pace.accumulation, plan.accumulation, reason
        )
        if batches.steps_per_epoch != (alone := -(-len(batches.source.loader) // pace.accumulation)):
            say_once(
                f"An epoch has {batches.steps_per_epoch} steps, and not the {alone} of the script's loader. "
                "A schedule should take its length from trainer.estimated_stepping_batches."
            )
        batches.limit(pace.steps_in_epoch(batches.steps_per_epoch))
        trainer.limit_train_batches = 1.0
        self._validates_every = pace.steps_between_validations(trainer, batches.steps_per_epoch)
        if isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch is not None:
            # Lightning checks it against this rank's batches.
            trainer.val_check_interval = min(trainer.val_check_interval, len(batches))
        self.slot, self.ends_step = Slot(0, 0, 1, 1), True

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        # Lightning would save and restore the state of a loader that is not in use.
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self._batches.source.loader, name)

    def __iter__(self) -> Iterator[Any]:
        """Looks at the position only when the first batch is asked for: Lightning starts it before it restores."""
        trainer, batches = self._trainer, self._batches
        loop, epoch = trainer.fit_loop.epoch_loop, trainer.current_epoch
        first = loop.batch_progress.current.ready // batches.plan.accumulation
        loading = self._timing(batches.load(epoch, first))
        for step in range(first, batches.steps_per_epoch):
            slots = batches.slots(step)
            for turn, slot in enumerate(slots, 1):
                batch, self.slot, self.ends_step = next(loading), slot, turn == len(slots)
                if every := self._validates_every:
                    done = loop._batches_that_stepped if trainer.check_val_every_n_epoch is None else step
                    trainer.val_check_batch = 1 if self.ends_step and (done + 1) % every == 0 else sys.maxsize
                reseed(self._seed, "micro-batch", epoch, step, self.slot.place)
                yield batch

    @property
    def weight(self) -> float:
        """Lightning divides a loss by the accumulation, and DDP by the ranks. This makes it the step's mean."""
        whole = self._batches.plan.accumulation * self._trainer.world_size
        return whole / self.slot.in_step if self.slot.place >= 0 else 0.0
