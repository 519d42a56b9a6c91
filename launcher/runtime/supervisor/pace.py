"""How far a host's ranks are and how long their steps take, from their heartbeats."""

from __future__ import annotations

import statistics
import time
from collections import deque
from pathlib import Path

from launcher.runtime.heartbeat import Heartbeat, heartbeats

_MEASUREMENTS = 25


class StepPace:
    """Of one start of the ranks."""

    def __init__(self, signals: Path) -> None:
        self.beats: dict[int, Heartbeat] = {}
        self._signals = signals
        self._began = time.monotonic()
        self._last: Heartbeat | None = None
        self._seconds: deque[float] = deque(maxlen=_MEASUREMENTS)

    @property
    def step(self) -> int | None:
        return self._last.step if self._last else None

    @property
    def steps_seen(self) -> int:
        """Since the loop began. The rank counts them, as many may pass between two looks."""
        return self._last.steps_in_loop if self._last else 0

    @property
    def step_seconds(self) -> float | None:
        return statistics.median_high(self._seconds) if self._seconds else None

    def look(self) -> bool:
        """Whether a step has finished since the last look."""
        # The ranks of an earlier start may have left theirs.
        self.beats = {rank: beat for rank, beat in heartbeats(self._signals).items() if beat.time >= self._began}
        if not self.beats:
            return False
        before, now = self._last, max(self.beats.values(), key=lambda beat: beat.step)
        self._last = now
        # A loop's first step may compile, so it is never measured.
        if before and 0 < before.steps_in_loop < now.steps_in_loop and now.step > before.step and not before.over:
            self._seconds.append((now.time - before.time) / (now.step - before.step))
        elif now.steps_in_loop > 1 and not self._seconds:
            self._seconds.append(now.step_seconds)
        return before is None or now.step != before.step
