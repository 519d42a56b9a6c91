"""The handle on a job, alike for this machine and SageMaker."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ClassVar, Literal

from launcher.contract.record import JobRecord
from launcher.errors import LaunchError, ServiceError
from launcher.jobs.artifacts import make_results_folder, unpack
from launcher.jobs.logs import LogLine, LogQuery, select_lines
from launcher.jobs.metrics import last_values
from launcher.jobs.status import BackendName, Status

if TYPE_CHECKING:
    from launcher.contract.catalog import StoredCheckpoint

Artifact = Literal["model", "output"]


class Job(ABC):
    """A job that exists. The methods with an underscore are between this package and the back ends."""

    _backend: ClassVar[BackendName]
    _poll_seconds: float

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<{self._backend} job {self.name}>"

    def status(self) -> Status:
        """The state now, with the last metrics and the last stored checkpoint. Does not block."""
        status = self._priced(self._describe())
        try:
            status = replace(
                status, metrics=status.metrics | last_values(self._log_backwards(), self._metric_regexes())
            )
            if stored := self._checkpoints():
                status = replace(status, checkpoint_step=stored[-1].step, checkpoint_time=stored[-1].time)
        except ServiceError:
            # Someone who may see a job but not its logs or its bucket still gets its state.
            pass
        return status

    def wait(self, on_change: Callable[[Status], None] | None = None) -> Status:
        """Blocks until the job has ended. `on_change` is told each new phase."""
        phase = None
        while True:
            status = self._describe()
            if on_change and (status.status, status.phase) != phase:
                phase = (status.status, status.phase)
                on_change(status)
            if status.has_ended:
                return self.status()
            time.sleep(self._poll_seconds)

    def stop(self) -> Status:
        """Asks the job to save and stop. Does not block, and is safe to repeat."""
        if self._describe().status == "InProgress":
            self._request_stop()
        return self.status()

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        since: float | None = None,
        host: str | None = None,
        rank: int | None = None,
        grep: str | None = None,
        raw: bool = False,
    ) -> Iterator[LogLine]:
        """The lines of all hosts in time order. With `follow` it blocks until the job has ended."""
        return select_lines(self, LogQuery(follow, tail, since, host, rank, grep, raw))

    def fetch(self, folder: str | Path) -> list[Path]:
        """Unpacks the artifacts into `folder`/model and `folder`/output, and returns those that exist."""
        status = self._describe()
        if not status.has_ended:
            raise LaunchError(f"{self.name} is still running, and its model is stored when it ends. See `launch wait`.")
        unpacked = []
        kinds: tuple[Artifact, ...] = ("model", "output")
        for kind in kinds:
            if archive := self._open_artifact(kind):
                with archive:
                    make_results_folder(Path(folder))
                    unpack(archive, Path(folder) / kind)
                unpacked.append(Path(folder) / kind)
        if not unpacked:
            raise LaunchError(f"{self.name} is {status.status} and stored no model and no output.")
        return unpacked

    def _metric_regexes(self) -> dict[str, str]:
        record = self._record()
        return record.spec.get("metrics", {}) if record else {}

    def _foreign_settings(self) -> dict[str, Any]:
        """For a job with no record, what is known of its settings, under the spec's keys."""
        return {}

    def _priced(self, status: Status) -> Status:
        """Adds `cost`, which may take a look-up that polling should not repeat."""
        return status

    @abstractmethod
    def _describe(self) -> Status:
        """What one cheap call tells; no log or checkpoint is read."""

    @abstractmethod
    def _sibling(self, name: str) -> Job:
        """Another job in the same place, such as this one's parent."""

    @abstractmethod
    def _record(self) -> JobRecord | None:
        """None for a job that launch did not submit. Read once."""

    @abstractmethod
    def _log(self, *, follow: bool = False, since: float | None = None, host: str | None = None) -> Iterator[LogLine]:
        """Every line once, untouched, in time order, in bounded memory. `since` is inclusive."""

    @abstractmethod
    def _log_backwards(self, *, host: str | None = None) -> Iterator[LogLine]:
        """Newest first, reading no more than is asked of it."""

    @abstractmethod
    def _checkpoints(self) -> list[StoredCheckpoint]:
        """The run's whole checkpoints in storage, oldest first."""

    @abstractmethod
    def _request_stop(self) -> None:
        """Sends the stop. A job that has just ended is no error."""

    @abstractmethod
    def _artifact_uri(self, kind: Artifact) -> str:
        """Where model.tar.gz or output.tar.gz is, or will be."""

    @abstractmethod
    def _open_artifact(self, kind: Artifact) -> IO[bytes] | None:
        """That archive as a stream; None where there is none."""
