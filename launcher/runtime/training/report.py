"""What a rank tells its supervisor."""

from __future__ import annotations

import os
from pathlib import Path

from launcher.contract.layout import SIGNAL_VARIABLE


def tell_supervisor(what: str) -> None:
    if folder := os.environ.get(SIGNAL_VARIABLE):
        Path(folder, what).touch()
