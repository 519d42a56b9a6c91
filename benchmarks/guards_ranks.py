"""Run by torchrun: trains a ResNet-18 until its first checkpoint at the default interval, and times the guards in it.

Their share is below the noise between two runs, so each of their entry points is timed within one.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

from launcher import runtime
from launcher.runtime.training import job as job_module
from launcher.runtime.training.guards.patrol import Guards
from launcher.runtime.training.state.gradients import LeftoverGradients
from launcher.runtime.training.state.holders import TrainingState

SECONDS = 305
GUARDS = {
    job_module: ["stateful_objects"],
    TrainingState: ["__init__", "take_in_new_groups"],
    LeftoverGradients: ["before_backward", "after_step"],
    Guards: ["__init__", "begin", "before_backward", "before_update", "after_step", "before_save", "check"],
}
spent = dict.fromkeys(["once", "steps", "checks"], 0.0)


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    once = function.__name__ in ("stateful_objects", "__init__", "begin")
    part = "once" if once else "checks" if function.__name__ in ("before_save", "check") else "steps"

    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            spent[part] += time.perf_counter() - start

    return call


def main() -> None:
    for owner, names in GUARDS.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    job = runtime.init(scaling={"device_batch": 8})
    dataset = TensorDataset(torch.randn(1024, 3, 32, 32), torch.randint(10, (1024,)))
    model = job.wrap(resnet18(num_classes=10))
    optimizer = torch.optim.AdamW(model.parameters())
    start = time.perf_counter()
    for step in job.loop(dataset, steps=10**6, state={"model": model, "optimizer": optimizer}):
        for images, labels in step:
            step.backward(torch.nn.functional.cross_entropy(model(images), labels))
        step.update(optimizer)
        if time.perf_counter() - start > SECONDS:
            job.stop()
    if job.is_main:
        print("RESULT", json.dumps({"seconds": time.perf_counter() - start, "count": step.index + 1, **spent}))


if __name__ == "__main__":
    main()
