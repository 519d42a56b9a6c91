"""The batch and the rate that the spec's `scaling` asks of a framework's script."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from launcher.contract.scaling import ScalingError, resolve_scaling
from launcher.runtime.job_record import job_record
from launcher.runtime.training.cluster import world_size


def scaling() -> dict[str, Any]:
    record = job_record()
    return {key: value for key, value in record.settings.scaling.items() if value is not None} if record else {}


@dataclass(frozen=True)
class BatchPlan:
    """A step is whole micro-batches of one size, since the frameworks gather tensors of that size from all ranks."""

    global_batch: int
    device_batch: int
    asked: int | None = None  # the micro-batch, before a GPU ran out of memory. An epoch is still filled up to that

    @classmethod
    def of(cls, device_batch: int, accumulation: int) -> BatchPlan:
        """From the script's own values, where `scaling` leaves them open."""
        given = scaling()
        if total := given.get("global_batch"):
            return cls(total, given["device_batch"]) if "device_batch" in given else cls.within(total, device_batch)
        size = given.get("device_batch", device_batch)
        return cls(size * accumulation * world_size(), size)

    @classmethod
    def within(cls, global_batch: int, device_batch: int) -> BatchPlan:
        """The largest micro-batch that fits. It does not depend on the cluster, so neither does dropout."""
        return cls(global_batch, next(size for size in range(device_batch, 0, -1) if global_batch % size == 0))

    def at_most(self, largest: int) -> BatchPlan:
        return BatchPlan(self.global_batch, self.within(self.device_batch, largest).device_batch, self.device_batch)

    def __post_init__(self) -> None:
        if self.global_batch % self.device_batch:
            raise ScalingError("device_batch", f"{self.device_batch} does not divide {self.global_batch}.")

    @property
    def accumulation(self) -> int:
        return -(-self.global_batch // self.device_batch // world_size())

    @property
    def lr(self) -> float | None:
        sizes = {"global_batch": self.global_batch, "device_batch": self.device_batch}
        return resolve_scaling(scaling() | sizes, world_size()).lr
