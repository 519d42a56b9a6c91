"""What a rank tells the log and its supervisor."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from launcher.contract.events import Event, format_event
from launcher.contract.layout import SIGNAL_VARIABLE


def say(line: str) -> None:
    # One write, because the background thread speaks too.
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


class Report:
    """Speaks for all ranks, and so only on rank 0."""

    def __init__(self, rank: int) -> None:
        self._speaks = rank == 0

    def say(self, line: str) -> None:
        if self._speaks:
            say(line)

    def event(self, event: Event) -> None:
        self.say(format_event(event))


def tell_supervisor(what: str) -> None:
    if folder := os.environ.get(SIGNAL_VARIABLE):
        Path(folder, what).touch()
