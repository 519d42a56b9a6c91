"""What ranks tell their supervisor, as empty files in a folder that a host's ranks share with it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal

from launcher.contract.layout import SIGNAL_VARIABLE

Signal = Literal[
    "runtime",  # the script has called runtime.init, or built a framework's trainer
    "loop",  # launch steers a training, in job.loop or under a framework
    "own-loop",  # that training is job.loop's
    "saved",  # launch has saved a checkpoint
    "failed-evaluating",  # an error left a job.evaluating block
]
# These still hold when new ranks take the place of those that gave them.
LASTING_SIGNALS: tuple[Signal, ...] = ("runtime", "saved")


def signals_folder() -> Path | None:
    """A rank's. None without a supervisor."""
    folder = os.environ.get(SIGNAL_VARIABLE)
    return Path(folder) if folder else None


def tell_supervisor(what: Signal) -> None:
    if folder := signals_folder():
        (folder / what).touch()


def was_told(signals: Path, what: Signal) -> bool:
    return (signals / what).exists()
