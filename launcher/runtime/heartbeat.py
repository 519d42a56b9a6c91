"""Where each rank's training stands, for its supervisor. It is in a file, so it outlasts a rank that crashes."""

from __future__ import annotations

import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.runtime.signals import signals_folder

_PREFIX = "heartbeat-"
_ROW = struct.Struct("qdqd??")


class Heartbeat(NamedTuple):
    step: int  # steps finished
    time: float  # when, on the monotonic clock
    steps_in_loop: int  # of those, the ones since this loop began or resumed
    step_seconds: float  # what the last of them took
    training: bool  # False once the loop has run to its end
    left: bool = False  # the script has left the loop in any way, such as by a `break`

    @property
    def over(self) -> bool:
        return self.left or not self.training


class HeartbeatFile:
    """A rank's own. Without a supervisor it does nothing."""

    def __init__(self, rank: int) -> None:
        folder = signals_folder()
        self._pid = os.getpid()
        self._last: Heartbeat | None = None
        self._descriptor = os.open(folder / f"{_PREFIX}{rank}", os.O_WRONLY | os.O_CREAT) if folder else None

    def beat(self, step: int, *, training: bool = True) -> None:
        if self._descriptor is not None:
            self._last = self._next(step, training)
            # A full disk is reported by whatever needs it.
            with suppress(OSError):
                os.pwrite(self._descriptor, _ROW.pack(*self._last), 0)

    def _next(self, step: int, training: bool) -> Heartbeat:
        last, now = self._last, time.monotonic()
        if last is None or last.over or step < last.step:
            return Heartbeat(step, now, 0, 0.0, training)
        new = step - last.step
        seconds = (now - last.time) / new if new else last.step_seconds
        return Heartbeat(step, now, last.steps_in_loop + new, seconds, training)

    def __del__(self) -> None:
        if self._descriptor is not None:
            if os.getpid() == self._pid:
                with suppress(OSError):
                    os.pwrite(self._descriptor, b"\1", _ROW.size - 1)
            os.close(self._descriptor)


def heartbeats(signals: Path) -> dict[int, Heartbeat]:
    """Of this host's ranks that have begun `job.loop` or a framework's training."""
    found = {}
    for path in signals.glob(f"{_PREFIX}*"):
        with suppress(OSError, struct.error):
            found[int(path.name.removeprefix(_PREFIX))] = Heartbeat(*_ROW.unpack(path.read_bytes()))
    return found
