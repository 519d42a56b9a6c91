"""With `sync: managed`, reads from the marks of SageMaker's agent which checkpoints it has uploaded."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from launcher.contract.catalog import list_folders
from launcher.contract.markers import MARKERS, UPLOADED, UPLOADING
from launcher.runtime.checkpoints.group import RankGroup
from launcher.runtime.checkpoints.place import Place
from launcher.runtime.checkpoints.retention import Retention


class AgentUploads:
    """Every rank has one. `confirm` and `wait` are collective, and tell `retention` what is stored."""

    def __init__(self, place: Place, writers: RankGroup, retention: Retention) -> None:
        self._place, self._writers, self._retention = place, writers, retention
        self._own_keys: dict[str, Collection[str]] = {}  # by checkpoint, oldest first
        self._unmarked = 0  # of those keys, on all ranks
        self._has_marks = False

    def expect(self, checkpoint: str, keys: Collection[str]) -> None:
        """`keys` are the files that this rank answers for."""
        if self._place.mirrored:
            self._own_keys[checkpoint] = keys

    def forget(self, checkpoint: str) -> None:
        self._own_keys.pop(checkpoint, None)

    @property
    def newest_files(self) -> list[Path]:
        """This rank's, of the last save."""
        return [self._place.folder / key for key in next(reversed(self._own_keys.values()), ())]

    def confirm(self) -> set[str]:
        """Notes what has been uploaded in full. Returns the checkpoints that are being uploaded, on any host."""
        if not self._place.mirrored:
            return set()
        there = {key: name for name, keys in list_folders(self._place.store, with_pool=True).items() for key in keys}
        markers = {(name, marker) for key, name in there.items() for marker in MARKERS if key.endswith(marker)}
        waiting = Counter(name for name, keys in self._own_keys.items() for key in keys if key + UPLOADED not in there)
        all_markers, all_waiting = zip(*self._writers.gather((markers, waiting)), strict=True)
        self._unmarked, self._has_marks = sum(each.total() for each in all_waiting), any(all_markers)
        self._retention.stored |= set(self._retention.steps).difference(*all_waiting)
        return {name for each in all_markers for name, marker in each if marker == UPLOADING}

    def wait(self, patience: float) -> None:
        """For the last save, if the agent shows how far it is. It promises no final flush."""
        deadline, unmarked = 0.0, None
        while self._own_keys:
            self.confirm()
            if not self._has_marks or next(reversed(self._own_keys)) in self._retention.stored:
                return
            # For as long as it gets on, since a large checkpoint may need all of the grace period.
            if unmarked != self._unmarked:
                deadline, unmarked = time.monotonic() + patience, self._unmarked
            if any(self._writers.gather(time.monotonic() > deadline)):
                self._writers.say("Warning: SageMaker has not finished uploading the last checkpoint.")
                return
            time.sleep(0.1)
