"""Holds rank 0 at a known point, so that the signal from `launch drill` lands there however fast the job is."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from launcher.contract.events import DrillEvent, format_event
from launcher.runtime.training.peers import Peers


class Drill:
    """LAUNCH_DRILL is `term:N`, `kill:N` or `kill-saving:N`, where N counts finished steps."""

    def __init__(self, peers: Peers) -> None:
        self._kind, _, step = os.environ.get("LAUNCH_DRILL", "").partition(":")
        self._step = int(step) if step and peers.rank == 0 else None
        self._say = peers.say

    def after_step(self, step: int, finish_saving: Callable[[], None], signalled: Callable[[], bool]) -> None:
        if step == self._step and self._kind != "kill-saving":
            finish_saving()
            self._hold(step, signalled)

    def while_saving(self, step: int) -> None:
        if self._step is not None and step >= self._step and self._kind == "kill-saving":
            self._hold(step, lambda: False)

    def _hold(self, step: int, until: Callable[[], bool]) -> None:
        self._say(format_event(DrillEvent(step)))
        while not until():
            time.sleep(0.01)
