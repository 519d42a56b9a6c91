"""Which checkpoints may be deleted."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from launcher.contract.markers import MARKERS, UPLOADED, UPLOADING


@dataclass(frozen=True)
class Markers:
    """What the sync agent's markers on one host say, by checkpoint."""

    uploading: set[str]
    waiting: set[str]  # some file that this rank wrote is not marked as uploaded
    seen: bool  # there are markers at all; AWS does not promise them

    @classmethod
    def read(cls, folders: dict[str, dict[str, int]], written: dict[str, list[str]]) -> Markers:
        uploading = {name for name, files in folders.items() if any(file.endswith(UPLOADING) for file in files)}
        waiting = {
            name for name, files in written.items() if any(f + UPLOADED not in folders.get(name, ()) for f in files)
        }
        seen = any(file.endswith(MARKERS) for files in folders.values() for file in files)
        return cls(uploading, waiting, seen)


@dataclass
class Retention:
    """Knows the whole checkpoints, oldest first, and which of them have reached the store."""

    keep: int
    steps: dict[str, int] = field(default_factory=dict)
    milestones: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)

    def add(self, name: str, step: int, *, milestone: bool, stored: bool) -> None:
        self.steps[name] = step
        if milestone:
            self.milestones.add(name)
        if stored:
            self.stored.add(name)

    def confirm(self, markers: Iterable[Markers]) -> None:
        """Takes every writer's markers."""
        self.stored |= set(self.steps).difference(*(each.waiting for each in markers))

    @property
    def newest_stored(self) -> int | None:
        return max((step for name, step in self.steps.items() if name in self.stored), default=None)

    def release(self, uploading: Collection[str] = ()) -> list[str]:
        """Forgets and returns those that are no longer needed."""
        names = list(self.steps)
        anchor = max((index for index, name in enumerate(names) if name in self.stored), default=-1)
        # A delete reaches S3 at once and cancels an upload. So a slow agent must be left the newest checkpoint that it
        # has finished, and the one after that, or it might never finish another.
        needed = {*names[max(anchor, 0) : anchor + 2], *self.milestones, *uploading}
        needed.update([name for name in names if name not in self.milestones][-self.keep :])
        released = [name for name in names if name not in needed]
        for name in released:
            del self.steps[name]
        return released
