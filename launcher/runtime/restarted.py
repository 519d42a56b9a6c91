"""What a supervisor tells the ranks that it has started again, and what it needs to know of them for that."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from launcher.runtime.signals import signals_folder

_ORDERS, _MICRO_BATCH = "restarted.json", "micro-batch"


@dataclass(frozen=True)
class Restarted:
    device_batch: int | None = None  # the largest micro-batch allowed, since a GPU ran out of memory
    disks: list[str] = field(default_factory=list)  # where the other hosts serve their checkpoint folders
    written: list[str] = field(default_factory=list)  # the files in this host's that did not come from S3

    def tell(self, signals: Path) -> None:
        (signals / _ORDERS).write_text(json.dumps(asdict(self)))

    @classmethod
    def current(cls) -> Restarted | None:
        """None for an attempt's first ranks."""
        path = _signal(_ORDERS)
        return cls(**json.loads(path.read_bytes())) if path and path.exists() else None


def offer_micro_batch(size: int) -> None:
    """Says that these ranks train with this size, and could with a smaller one."""
    if path := _signal(_MICRO_BATCH):
        path.write_text(str(size))


def offered_micro_batch(signals: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int((signals / _MICRO_BATCH).read_text())
    return None


def _signal(name: str) -> Path | None:
    folder = signals_folder()
    return folder and folder / name
