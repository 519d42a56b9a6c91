"""Times the steps of a benchmark."""

from __future__ import annotations

import statistics
import time
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    """Starts when it is made, and passes over the first `warmup` laps."""

    def __init__(self, job: Any, warmup: int) -> None:
        self._job, self._warmup = job, warmup
        self._times: list[float] = []
        self.lap()

    def lap(self) -> None:
        if self._job.device.type == "cuda":
            torch.cuda.synchronize()
        self._times.append(time.perf_counter())

    def report(self, images: int) -> dict[str, float]:
        """Logs and returns the slowest rank's figures, for laps in which all ranks together take `images`."""
        own = [end - start for start, end in pairwise(self._times[self._warmup :])]
        laps = max(self._job.gather(own), key=sum)
        figures = {
            "iterations": len(laps),
            "images_per_second": images * len(laps) / sum(laps),
            "median_step_seconds": statistics.median(laps),
            "longest_step_seconds": max(laps),
        }
        self._job.log(**figures)
        return figures
