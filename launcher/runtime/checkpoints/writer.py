"""Seals a folder of files as a checkpoint, takes it to where it is safe, and removes the old ones."""

from __future__ import annotations

import errno
import secrets
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from threading import Event

from launcher.contract.catalog import Found, list_folders
from launcher.contract.events import StoredEvent, format_event
from launcher.contract.folders import disk_of
from launcher.contract.manifest import (
    JOINED_FORMAT,
    MANIFEST_FILE,
    POOL,
    CheckpointError,
    Manifest,
    folder_name,
    is_pooled,
    manifest_key,
    step_of,
)
from launcher.contract.storage import CONNECTIONS, side_by_side
from launcher.runtime.checkpoints.agent import AgentUploads
from launcher.runtime.checkpoints.group import RankGroup
from launcher.runtime.checkpoints.pieces import PieceWriter
from launcher.runtime.checkpoints.place import Place
from launcher.runtime.checkpoints.pool import Pool, discard_staged
from launcher.runtime.checkpoints.retention import Retention
from launcher.runtime.checkpoints.sealing import Sealing, Streams

FINAL_PATIENCE_SECONDS = 60.0  # half of SageMaker's grace period
OUTAGE_PATIENCE_SECONDS = 30 * 60.0
_LONGEST_BACKOFF_SECONDS = 15


class CheckpointWriter:
    """Every rank has one. Making it is collective and blocks, as do `save`, `flush` and `await_agent`."""

    def __init__(self, place: Place, writers: RankGroup, found: list[Found]) -> None:
        """`found` is the reader's, after its restore."""
        self._place, self._store, self._writers = place, place.store, writers
        self._pool = Pool(place, found)
        self._pieces = PieceWriter(place, self._pool)
        self._attempt = writers.from_first(secrets.token_hex(4))
        self._workspace = place.workspace(self._attempt, writers.hosts[writers.rank])
        # The agent need not mark its uploads, and the newest checkpoint may be on this disk alone.
        self._retention = Retention(max(place.settings.keep, 2 if place.mirrored else 1))
        self._known = {each.name for each in found}
        self._debris = {each.name for each in found if _is_debris(each)}
        self._agent = AgentUploads(place, writers, self._retention)
        self._last: Manifest | None = None
        self._lacking: set[str] | None = None  # its pieces that this rank has looked for in vain
        # What ranks before these sealed on this disk may not have left it yet.
        unconfirmed = place.restarted if place.mirrored else None
        for each in found:
            if each.manifest and not each.fault:
                self._last = each.manifest
                self._retention.add(each.name, each.step, milestone=each.manifest.milestone, stored=not unconfirmed)
                if unconfirmed:
                    keys = {each.manifest.key_of(each.name, file) for file in (MANIFEST_FILE, *each.manifest.files)}
                    self._agent.expect(each.name, [key for key in unconfirmed.written if key in keys])
        if unconfirmed:
            self._agent.confirm()
        self._backlog: dict[str, tuple[Manifest, list[str]]] = {}  # with this rank's files that are not yet uploaded
        self.failing_since: float | None = None
        self.hurry = Event()  # another thread sets it while something newer is waiting
        self.new_bytes = 0  # in the last save, of the host that wrote the most
        self.stored_at = 0.0  # when it was stored, on the monotonic clock

    def folder(self, step: int) -> Path:
        """The folder to make and fill on this host. Steps must rise, as a name may never be written twice."""
        # A large file is stored as pieces, so SageMaker's agent must not see the file itself.
        return (self._workspace if self._place.mirrored else self._place.files) / folder_name(step, self._attempt)

    @property
    def spare(self) -> Path:
        """Where another host may write its own copies of the first one's files, so as to take a share of the upload."""
        return self._workspace / "spare"

    @property
    def left_to_the_agent(self) -> list[Path]:
        """This rank's files of the last save."""
        return self._agent.newest_files

    def save(self, step: int, streams: Streams = (), *, milestone: bool, format: int = 1) -> None:
        """Writes the streams, seals them with all else in the hosts' folders, stores that checkpoint and prunes.

        A stream with a pooled name that the last checkpoint lists is not read: that file is listed again.
        Retries until the store has it. Under `hurry` it returns after a failed try, and leaves it to a later call.
        """
        try:
            self._seal(step, streams, milestone, format)
            self._deliver(OUTAGE_PATIENCE_SECONDS)
        except OSError as error:
            raise self._explained(error, step, self._place.files) from error

    def flush(self) -> None:
        """The last chance: raises if the store does not get everything."""
        if self._backlog:
            self.failing_since = time.monotonic()
            self._deliver(FINAL_PATIENCE_SECONDS)

    def await_agent(self) -> None:
        """Gives SageMaker's agent time to upload the last save."""
        self._agent.wait(FINAL_PATIENCE_SECONDS)

    def _seal(self, step: int, streams: Streams, milestone: bool, format: int) -> None:
        taken, place, writers, name = time.time(), self._place, self._writers, folder_name(step, self._attempt)
        # Past this exchange no rank is pruning, which would take the new pieces for leftovers.
        self._pieces.go_on_from(self._last, self._gone_pieces())
        sealing = Sealing(step, place.files / name, self.folder(step), self.spare, writers, self._pool, self._pieces)
        try:
            sealed = sealing.seal(streams)
        except OSError as error:
            # A framework writes to the workspace first, which may be on a smaller disk.
            folders = [place.files, *([self._workspace.parent] if self._workspace.exists() else [])]
            raise self._explained(error, step, min(folders, key=lambda each: disk_of(each).total)) from error
        finally:
            if writers.leads_host:
                shutil.rmtree(self._workspace, ignore_errors=True)
        follows, format = self._retention.newest_stored, JOINED_FORMAT if sealed.joined else format
        manifest = self._last = Manifest(
            step, taken, place.run, milestone, follows, sealed.files, format, sealed.joined
        )
        self.new_bytes = sealed.new_bytes
        # It takes the place of any that still wait, except milestones.
        replaced = [each for each, (waiting, _) in self._backlog.items() if not waiting.milestone]
        for each in replaced:
            del self._backlog[each]
            self._debris.add(each)
            shutil.rmtree(place.files / each, ignore_errors=True)
        self._pool.note(name, manifest)
        self._known.add(name)
        own = [*sealed.own, *sorted(self._pool.written & manifest.files.keys())]
        self._agent.expect(name, [manifest.key_of(name, file) for file in own + [MANIFEST_FILE] * (writers.rank == 0)])
        self._backlog[name] = manifest, own if place.remote else []
        if replaced:
            self._discard_staged(())

    def _gone_pieces(self) -> set[str]:
        """Those of the last checkpoint that something else had deleted when it was stored, such as an expiry rule."""
        lacking = [each for each in self._writers.gather(self._lacking) if each is not None]
        self._lacking = None
        if gone := set.intersection(*lacking) if lacking else set():
            self._writers.say(
                f"Warning: something has deleted {min(gone)} from {self._place}, so the checkpoints that share it are "
                "unusable. This save stores it again. Does the bucket have a rule that expires objects?"
            )
        return gone

    def _discard_staged(self, kept: Iterable[str]) -> None:
        if self._place.remote and self._writers.leads_host:
            discard_staged(self._place, set(kept).union(*(waiting.files for waiting, _ in self._backlog.values())))

    def _deliver(self, patience: float) -> None:
        backoff = 0.5
        for name, (manifest, unsent) in list(self._backlog.items()):
            while fault := self._send(name, manifest, unsent):
                self.failing_since = self.failing_since or time.monotonic()
                last = self._retention.newest_stored
                safe = "No checkpoint is stored yet." if last is None else f"The last stored checkpoint is step {last}."
                problem = f"the checkpoint at step {manifest.step} is not stored: {fault.rstrip('.')}. {safe}"
                if any(self._writers.gather(time.monotonic() - self.failing_since >= patience)):
                    raise CheckpointError(f"{problem} Check the bucket and the role's permissions, then resume.")
                self._writers.say(f"Warning: {problem} Trying again.")
                if any(self._writers.gather(self.hurry.wait(backoff))):
                    return
                backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
            self.failing_since = None
            del self._backlog[name]
            self._commit(name, manifest)

    def _send(self, name: str, manifest: Manifest, unsent: list[str]) -> str | None:
        """The manifest goes last, once every rank's files are there. Returns the first rank's fault."""
        fault = None

        def upload(file: str) -> None:
            if is_pooled(file):
                self._pool.upload(file, keep=self._place.may_restart and file in manifest.pieces)
            else:
                self._store.upload(self._place.files / name / file, manifest.key_of(name, file))
            unsent.remove(file)

        try:
            with side_by_side(CONNECTIONS) as threads:
                list(threads.map(upload, list(unsent)))
        except OSError as error:
            fault = str(error)
        if not (fault := next(filter(None, self._writers.gather(fault)), None)) and self._writers.rank == 0:
            try:
                self._store.write(manifest_key(name), manifest.to_json())
            except OSError as error:
                if not self._place.remote:
                    raise
                fault = str(error)
        return self._writers.from_first(fault)

    def _commit(self, name: str, manifest: Manifest) -> None:
        place, self.stored_at = self._place, time.monotonic()
        self._retention.add(name, manifest.step, milestone=manifest.milestone, stored=not place.mirrored)
        self._writers.say(format_event(StoredEvent(manifest.step)))
        # A restart takes the newest from here.
        oldest_kept = manifest.step + (not place.may_restart)
        for folder in place.files.glob("*") if place.remote else ():
            if (step := step_of(folder.name)) is not None and step < oldest_kept:
                shutil.rmtree(folder, ignore_errors=True)
        self._discard_staged(manifest.pieces if place.may_restart else ())
        for released in self._retention.release(self._agent.confirm()):
            self._debris.add(released)
            self._agent.forget(released)
        self._pool.release(self._debris)
        if self._writers.rank == 0 or (self._writers.leads_host and not place.remote):
            try:
                self._prune(manifest)
            except OSError as error:
                self._writers.say(f"Warning: old checkpoints were not removed: {error}")

    def _prune(self, newest: Manifest) -> None:
        folders = list_folders(self._store, with_pool=True)
        if newest is self._last:
            self._lacking = newest.pieces.difference(folders.get(POOL, ()))
        if strangers := [name for name in folders if name not in self._known and manifest_key(name) in folders[name]]:
            raise CheckpointError(
                f"another job is saving to {self._place}: {strangers[0]} is not this job's. Nothing was overwritten. "
                "Stop one of the two, and give each run a checkpoint location of its own."
            )
        for name in self._debris & folders.keys():
            # The manifest goes first, so that a half-deleted checkpoint never looks like a damaged one.
            for key in sorted(folders[name], key=lambda key: key != manifest_key(name)):
                self._store.delete(key)
        self._pool.prune(folders.get(POOL, ()))
        self._debris &= folders.keys()

    def _explained(self, error: OSError, step: int, folder: Path) -> CheckpointError:
        problem = f"cannot write the checkpoint at step {step} to {folder}: {error.strerror or error}."
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return CheckpointError(problem)
        volume = disk_of(folder).total
        asked = f" (resources.volume_gb is {self._place.volume_gb})" if self._place.volume_gb else ""
        return CheckpointError(
            f"{problem} The volume holds {volume / 2**30:.1f} GiB{asked}. Earlier checkpoints are intact. "
            f"{'Raise resources.volume_gb' if asked else 'Take a larger disk'} or lower checkpoints.keep, then resume."
        )


def _is_debris(found: Found) -> bool:
    """A damaged milestone stays, and so does one that might be a milestone: someone may want to salvage it."""
    return found.unfinished or bool(found.fault and found.manifest and not found.manifest.milestone)
