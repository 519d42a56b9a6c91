"""Watches the hosts' checkpoint folders, which is all that can be seen of a script that does not use the runtime."""

import hashlib
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from launcher.contract.storage import Entry, FolderStore

_WATCHED_FILES = 200  # below the 256 descriptors that macOS allows by default
_SAMPLE_BYTES = 2**16


class Written(NamedTuple):
    size: int
    fingerprint: bytes


class FolderWatch:
    """One attempt's folders, from when they have been restored."""

    def __init__(self, folders: list[Path]) -> None:
        self._stores = [FolderStore(folder) for folder in folders]
        self._known = self._list()
        self.restored = bool(self._known)
        self.written: set[Written] = set()
        # A read shows in a file's access time, on file systems that keep one.
        self.unread = 0 < len(self._known) <= _WATCHED_FILES and _keeps_access_times(folders[0].parent)
        self._open = ExitStack()
        self._untouched: dict[int, int] = {}  # descriptor -> modification time
        for path in self._known if self.unread else ():
            modified = path.stat().st_mtime_ns
            os.utime(path, ns=(0, modified))
            # Held open, because the script may replace or delete the file once it has read it.
            self._untouched[self._open.enter_context(path.open("rb")).fileno()] = modified

    def poll(self) -> bool:
        """Whether a file has appeared or changed since the last call."""
        before, self._known = self._known, self._list()
        changed = [path for path, entry in self._known.items() if before.get(path) != entry]
        self._note_reads()
        for path in changed:
            with suppress(OSError):
                self.written.add(_sample(path))
        return bool(changed)

    def close(self) -> None:
        self._note_reads()
        self._untouched.clear()
        self._open.close()

    def _note_reads(self) -> None:
        for descriptor, modified in list(self._untouched.items()):
            facts = os.fstat(descriptor)
            self.unread &= facts.st_atime_ns == 0
            if facts.st_mtime_ns != modified:
                # Overwritten in place: from now on the reads may be ours, or the mirror's.
                del self._untouched[descriptor]

    def _list(self) -> dict[Path, Entry]:
        return {store.root / entry.key: entry for store in self._stores for entry in store.list()}


def _keeps_access_times(folder: Path) -> bool:
    probe = folder / "access-time-probe"
    probe.write_bytes(b"?")
    os.utime(probe, ns=(0, probe.stat().st_mtime_ns))
    probe.read_bytes()
    keeps = probe.stat().st_atime_ns != 0
    probe.unlink()
    return keeps


def _sample(path: Path) -> Written:
    """The start, the middle and the end. The end of a torch.save file holds the checksums of all its tensors."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for start in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return Written(size, digest.digest())
