"""SageMaker's sync agent: keeps a store equal to the hosts' checkpoint folders."""

import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.contract.manifest import step_of
from launcher.contract.markers import UNFINISHED, UPLOADED
from launcher.contract.storage import Entry, FolderStore

_PERIOD_SECONDS = 0.5


class Mirror:
    def __init__(self, store: Path, folders: list[Path], reclaim: Callable[[], None]) -> None:
        """Gives every folder all that the store holds. `reclaim` makes the hosts' files readable to this user."""
        self._store = FolderStore(store)
        self._reclaim = reclaim
        stored = _finished(self._store)
        for folder in folders:
            for key in stored:
                (folder / key).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(store / key, folder / key)
        self._mirrored = {host: _finished(host) for host in map(FolderStore, folders)}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Mirrors in the background, and once more at the end, which is where a fault in copying is raised."""
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(_PERIOD_SECONDS):
                # A pass that fails changes nothing that the next one does not try again.
                with suppress(OSError):
                    self.sync()

        with ThreadPoolExecutor(1) as pool:
            repeating = pool.submit(repeat)
            try:
                yield
            finally:
                done.set()
                repeating.result()
                self.sync()

    def sync(self) -> None:
        present = {host: _finished(host) for host in self._mirrored}
        whole = True
        for host, entries in present.items():
            for entry in sorted(entries.values(), key=lambda entry: entry.modified):
                if self._mirrored[host].get(entry.key) != entry:
                    whole &= self._upload(host, entry)
        # Deleting waits for a pass that missed nothing, so an old checkpoint goes only once the new one is stored.
        if whole:
            for host, entries in present.items():
                for key in self._mirrored[host].keys() - entries.keys():
                    self._store.delete(key)
                    del self._mirrored[host][key]

    def _upload(self, host: FolderStore, entry: Entry) -> bool:
        """False where the file has gone since it was listed."""
        try:
            try:
                self._copy(host.root, entry.key)
            except PermissionError:
                self._reclaim()
                self._copy(host.root, entry.key)
        except FileNotFoundError:
            return False
        self._mirrored[host][entry.key] = entry
        return True

    def _copy(self, folder: Path, key: str) -> None:
        self._store.upload(folder / key, key)
        # The runtime prunes by these markers. Other scripts' folders are left as they wrote them.
        if "/" in key and step_of(key.partition("/")[0]) is not None:
            (folder / (key + UPLOADED)).touch()


def _finished(store: FolderStore) -> dict[str, Entry]:
    return {entry.key: entry for entry in store.list() if not entry.key.endswith((UNFINISHED, UPLOADED))}
