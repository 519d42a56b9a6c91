"""Which checkpoints may be deleted."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field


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
