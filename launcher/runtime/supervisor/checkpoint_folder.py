"""Does for a restart what SageMaker does when it starts a job: gives each host the checkpoints that all have saved."""

from __future__ import annotations

from typing import TYPE_CHECKING

from launcher.contract.manifest import is_scripts_own
from launcher.contract.markers import MARKERS, UNFINISHED, UPLOADED
from launcher.contract.storage import Entry, FolderStore
from launcher.runtime.supervisor.failures import SetupError
from launcher.runtime.supervisor.host import Host

if TYPE_CHECKING:
    from launcher.runtime.host_disks import Changes, DiskServer


class CheckpointFolder:
    """This host's, where SageMaker mirrors it and the job may restart. Otherwise it does nothing."""

    def __init__(self, host: Host) -> None:
        self._host, self._store = host, FolderStore(host.layout.checkpoints)
        self._in_use = bool(host.settings.restarts) and host.settings.checkpoints.sync == "managed"
        self._from_platform = self._shared = self._files()
        self._server: DiskServer | None = None

    def offer(self) -> str | None:
        """Once the ranks have ended. Returns where the other hosts find what they left."""
        host = self._host
        if not self._in_use or len(host.names) == 1:
            return None
        # Only now, as its HTTP modules are a tenth of the supervisor's start.
        from launcher.runtime.host_disks import DiskServer

        self._server = self._server or DiskServer(self._store.root, None if host.shares_machine else host.name)
        self._server.changes = self._changes_since(self._shared)
        return self._server.url

    def catch_up(self, urls: list[str]) -> None:
        """Repeats here what the scripts on the other hosts wrote and deleted. Of two writes the later one stands.

        A script whose ranks each look for a checkpoint would otherwise resume on one host and start anew on the rest.
        """
        if not self._server:
            return
        from launcher.runtime.host_disks import changes_on, download_from

        try:
            latest: dict[str, tuple[float, str]] = {}
            for url, changes in ((self._server.url, self._server.changes), *((url, changes_on(url)) for url in urls)):
                for key, written in changes.items():
                    latest[key] = max(latest.get(key, (0, "")), (written or 0, url))
            for key, (written, url) in sorted(latest.items(), key=lambda item: item[1]):
                if not written:
                    self._store.delete(key)
                # Of launch's own checkpoints the ranks fetch just what they need.
                elif url != self._server.url and is_scripts_own(key.partition("/")[0]):
                    download_from(url, key, self._store.root / key)
        except OSError as error:
            raise SetupError(f"cannot bring the other hosts' checkpoints here for the restart: {error}") from error
        self._shared = self._files()

    def written(self) -> list[str]:
        """Since the platform started this host."""
        return [key for key, when in self._changes_since(self._from_platform).items() if when]

    def is_uploading(self) -> bool:
        """Only if SageMaker's agent shows how far it is."""
        keys = {entry.key for entry in self._store.list()}
        return any(key.endswith(MARKERS) for key in keys) and any(key + UPLOADED not in keys for key in self.written())

    def _files(self) -> dict[str, Entry]:
        entries = self._store.list() if self._in_use else []
        return {each.key: each for each in entries if not each.key.endswith((UNFINISHED, *MARKERS))}

    def _changes_since(self, then: dict[str, Entry]) -> Changes:
        now = self._files()
        written = {key: each.modified for key, each in now.items() if each != then.get(key)}
        return {**dict.fromkeys(then.keys() - now.keys()), **written}
