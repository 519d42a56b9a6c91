"""Takes checkpoints that are written on this host to where they are safe, and removes the old ones.

Every rank that writes has a Keeper, and they go through the same calls in step.
"""

from __future__ import annotations

import shutil
import time
from dataclasses import dataclass
from threading import Event

from launcher.contract.catalog import Found, list_folders
from launcher.contract.events import StoredEvent
from launcher.contract.manifest import MANIFEST_FILE, CheckpointError, Manifest
from launcher.runtime.checkpoints.place import Place
from launcher.runtime.checkpoints.retention import Markers, Retention
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.report import Report

FINAL_PATIENCE_SECONDS = 60.0  # half of SageMaker's grace period
OUTAGE_PATIENCE_SECONDS = 30 * 60.0
_LONGEST_BACKOFF_SECONDS = 15


@dataclass
class _Written:
    name: str
    manifest: Manifest
    unsent: list[str]  # of this rank's files


class Keeper:
    def __init__(self, place: Place, writers: Peers, found: list[Found]) -> None:
        self._place, self._store, self._writers = place, place.store, writers
        self._report = Report(writers.rank)
        # The agent need not mark its uploads, and the newest checkpoint may be on this disk alone.
        self.retention = Retention(max(place.settings.keep, 2 if place.mirrored else 1))
        self._known = {each.name for each in found}
        self._debris = {each.name for each in found if _is_debris(each)}
        for each in found:
            if each.manifest and not each.fault:
                self.retention.add(each.name, each.step, milestone=each.manifest.milestone, stored=True)
        self._backlog: list[_Written] = []
        self._own_files: dict[str, list[str]] = {}
        self.failing_since: float | None = None

    def accept(self, name: str, manifest: Manifest, own_files: list[str]) -> None:
        """A newer checkpoint takes the place of any that still wait, except milestones."""
        for waiting in [each for each in self._backlog if not each.manifest.milestone]:
            self._backlog.remove(waiting)
            self._debris.add(waiting.name)
            shutil.rmtree(self._place.files / waiting.name, ignore_errors=True)
        self._known.add(name)
        self._own_files[name] = [*own_files, MANIFEST_FILE] if self._writers.rank == 0 else own_files
        self._backlog.append(_Written(name, manifest, list(own_files) if self._place.remote else []))

    def deliver(self, hurry: Event) -> None:
        """Retries until the store has everything, or until `hurry` says that something newer is waiting."""
        self._deliver(hurry, OUTAGE_PATIENCE_SECONDS)

    def flush(self) -> None:
        """The last chance: raises if the store does not get everything."""
        if self._backlog:
            self.failing_since = time.monotonic()
            self._deliver(Event(), FINAL_PATIENCE_SECONDS)

    def await_agent(self) -> None:
        """Gives SageMaker's agent time to upload, if it shows how far it is. It promises no final flush."""
        deadline = time.monotonic() + FINAL_PATIENCE_SECONDS
        while self._place.mirrored and self._own_files:
            markers = self._read_markers()
            newest = next(reversed(self._own_files))
            if newest in self.retention.stored or not any(each.seen for each in markers):
                return
            if any(self._writers.gather(time.monotonic() > deadline)):
                self._report.say("Warning: SageMaker has not finished uploading the last checkpoint.")
                return
            time.sleep(0.1)

    def _deliver(self, hurry: Event, patience: float) -> None:
        backoff = 0.5
        while self._backlog:
            written = self._backlog[0]
            if not (fault := self._send(written)):
                self.failing_since = None
                self._commit(self._backlog.pop(0))
                continue
            self.failing_since = self.failing_since or time.monotonic()
            newest = self.retention.newest_stored
            safe = "No checkpoint is stored yet." if newest is None else f"The last stored checkpoint is step {newest}."
            problem = f"the checkpoint at step {written.manifest.step} is not stored: {fault.rstrip('.')}. {safe}"
            if any(self._writers.gather(time.monotonic() - self.failing_since >= patience)):
                raise CheckpointError(f"{problem} Check the bucket and the role's permissions, then resume.")
            self._report.say(f"Warning: {problem} Trying again.")
            if any(self._writers.gather(hurry.wait(backoff))):
                return
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)

    def _send(self, written: _Written) -> str | None:
        """The manifest goes last, once every rank's files are there. Returns the first rank's fault."""
        fault = None
        try:
            for file in list(written.unsent):
                self._store.upload(self._place.files / written.name / file, f"{written.name}/{file}")
                written.unsent.remove(file)
        except OSError as error:
            fault = str(error)
        if not (fault := next(filter(None, self._writers.gather(fault)), None)) and self._writers.rank == 0:
            try:
                self._store.write(f"{written.name}/{MANIFEST_FILE}", written.manifest.to_json())
            except OSError as error:
                if not self._place.remote:
                    raise
                fault = str(error)
        return self._writers.from_first(fault)

    def _commit(self, written: _Written) -> None:
        manifest, place = written.manifest, self._place
        self.retention.add(written.name, manifest.step, milestone=manifest.milestone, stored=not place.mirrored)
        self._report.event(StoredEvent(manifest.step))
        if place.remote:
            shutil.rmtree(place.files / written.name, ignore_errors=True)
        uploading = {name for each in self._read_markers() for name in each.uploading} if place.mirrored else set()
        for name in self.retention.release(uploading):
            self._debris.add(name)
            self._own_files.pop(name, None)
        if self._writers.rank == 0 or (self._writers.leads_host and not place.remote):
            try:
                self._prune()
            except OSError as error:
                self._report.say(f"Warning: old checkpoints were not removed: {error}")

    def _read_markers(self) -> list[Markers]:
        markers = self._writers.gather(Markers.read(list_folders(self._store), self._own_files))
        self.retention.confirm(markers)
        return markers

    def _prune(self) -> None:
        folders = list_folders(self._store)
        if strangers := [name for name, files in folders.items() if name not in self._known and MANIFEST_FILE in files]:
            raise CheckpointError(
                f"another job is saving to {self._place}: {strangers[0]} is not this job's. Nothing was overwritten. "
                "Stop one of the two, and give each run a checkpoint location of its own."
            )
        for name in self._debris & folders.keys():
            # The manifest goes first, so that a half-deleted checkpoint never looks like a damaged one.
            for file in sorted(folders[name], key=lambda file: file != MANIFEST_FILE):
                self._store.delete(f"{name}/{file}")
        self._debris &= folders.keys()


def _is_debris(found: Found) -> bool:
    """A damaged milestone stays, and so does one that might be a milestone: someone may want to salvage it."""
    return found.unfinished or bool(found.fault and found.manifest and not found.manifest.milestone)
