"""Saves checkpoints in the background. Training stands still only while the state is copied."""

from __future__ import annotations

import errno
import hashlib
import secrets
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from threading import Event, Thread
from typing import Any

from launcher.contract.events import CheckpointEvent
from launcher.contract.manifest import CheckpointError, FileFacts, Manifest, folder_name
from launcher.contract.storage import replacing
from launcher.runtime.checkpoints.snapshot import Snapshot
from launcher.runtime.training.drill import Drill
from launcher.runtime.training.finite import check_weights
from launcher.runtime.training.keeper import Keeper
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.report import Report, tell_supervisor
from launcher.runtime.training.restore import History
from launcher.runtime.training.state import TrainingState


class Saver:
    """Every rank has one and makes the same calls. Unless the model is sharded, only rank 0's writes."""

    def __init__(self, history: History, state: TrainingState, drill: Drill) -> None:
        self._place, self._peers, self._state, self._drill = history.place, history.peers, state, drill
        self._attempt = self._peers.from_first(secrets.token_hex(4))
        self._writes = bool(state.mesh) or self._peers.rank == 0
        self._writers = self._peers.another_line() if state.mesh else Peers()
        self._keeper = Keeper(self._place, self._writers, history.found)
        self._snapshot = Snapshot(self._peers.rank)
        self._thread: Thread | None = None
        self._hurry = Event()
        self._error: BaseException | None = None
        self._last_save = time.monotonic()

    def falls_on(self, step: int) -> bool:
        every = self._place.settings.every_steps
        return every is not None and step % every == 0

    @property
    def overdue(self) -> bool:
        """By rank 0's clock. A slow upload puts off the next save, and does not hold up training."""
        settings = self._place.settings
        if self._peers.rank or settings.every_steps or not settings.every_seconds:
            return False
        uploading = self._thread and self._thread.is_alive() and not self._keeper.failing_since
        return time.monotonic() - self._last_save >= settings.every_seconds and not uploading

    def save(self, step: int, facts: Mapping[str, Any], *, milestone: bool) -> None:
        start = time.monotonic()
        # On every rank, as a state_dict may gather from the others.
        states = self._state.capture()
        if self._writes:
            self.wait()
            self._snapshot.take(facts, states)
        else:
            tell_supervisor("saved")
        self._last_save = time.monotonic()
        Report(self._peers.rank).event(CheckpointEvent(step, round(self._last_save - start, 4)))
        if self._writes:
            self._thread = Thread(target=self._in_background, args=(step, milestone), name="checkpoint", daemon=True)
            self._thread.start()

    def check(self) -> None:
        """Raises what went wrong in the background."""
        if error := self._error:
            self._error = None
            raise error

    def wait(self) -> None:
        """Until the save in progress is stored, or has failed its current try at the store."""
        if self._thread:
            self._hurry.set()
            self._thread.join()
            self._hurry.clear()
        self.check()

    def flush(self) -> None:
        """After `wait`: returns once the last checkpoint is stored."""
        self._keeper.flush()

    def await_agent(self) -> None:
        """One host's exit ends the others, so all wait."""
        self._keeper.await_agent()
        self._peers.barrier()

    def _in_background(self, step: int, milestone: bool) -> None:
        try:
            self._store(step, milestone)
        except OSError as error:
            self._error = self._explained(error, step)
            self._error.__cause__ = error
        except BaseException as error:
            self._error = error

    def _store(self, step: int, milestone: bool) -> None:
        taken, name = time.time(), folder_name(step, self._attempt)
        check_weights(step, self._snapshot.copies(self._state.trained))
        own = {}
        for file, pieces in self._snapshot.files().items():
            own[file] = _write(self._place.files / name / file, pieces)
            self._drill.while_saving(step)
        files = {file: facts for theirs in self._writers.gather(own) for file, facts in theirs.items()}
        manifest = Manifest(step, taken, self._place.run, milestone, self._keeper.retention.newest_stored, files)
        self._keeper.accept(name, manifest, list(own))
        self._keeper.deliver(self._hurry)
        if not self._keeper.failing_since:
            tell_supervisor("saved")

    def _explained(self, error: OSError, step: int) -> CheckpointError:
        folder = self._place.files
        problem = f"cannot write the checkpoint at step {step} to {folder}: {error.strerror or error}."
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return CheckpointError(problem)
        volume = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).total
        asked = f" (resources.volume_gb is {self._place.volume_gb})" if self._place.volume_gb else ""
        return CheckpointError(
            f"{problem} The volume holds {volume / 2**30:.1f} GiB{asked}. Earlier checkpoints are intact. "
            "Raise resources.volume_gb or lower checkpoints.keep, then resume."
        )


def _write(path: Path, pieces: Iterable[bytes | memoryview]) -> FileFacts:
    digest = hashlib.sha256()
    with replacing(path) as unfinished, unfinished.open("wb") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        return FileFacts(file.tell(), digest.hexdigest())
