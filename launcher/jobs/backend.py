"""What a command needs of the place where jobs run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from launcher.aws.account import Account
from launcher.contract.record import JobRecord
from launcher.jobs.job import TrainingJob
from launcher.jobs.logs import LogLine
from launcher.jobs.status import BackendName, Status

if TYPE_CHECKING:
    from launcher.packaging.bundle import Bundle
    from launcher.spec.model import JobSpec

OnLine = Callable[[LogLine], None]
# Told what is being sent, the bytes so far and the bytes in all. It is called from several threads.
OnUpload = Callable[[str, int, int], None]
_Job = TypeVar("_Job", bound=TrainingJob)


@dataclass(frozen=True)
class Backend(ABC, Generic[_Job]):
    """Cheap to build: what starting a job takes is loaded only then. Specs come with their look-ups made."""

    name: ClassVar[BackendName]
    blocks: ClassVar[bool]  # `start` and `resume` return only once the job has ended

    account: Account
    on_line: OnLine | None = None  # given the log while they block
    on_upload: OnUpload | None = None

    @abstractmethod
    def start(self, spec: JobSpec, bundle: Bundle, key: str | None = None) -> _Job:
        """Thread-safe. With a `key` it is safe to repeat: the same name and key give the same run."""

    @abstractmethod
    def pick_up(self, spec: JobSpec, key: str) -> _Job | None:
        """What `start` would give for a key that was used before. The spec's look-ups need not have been made."""

    @abstractmethod
    def resume(self, job: _Job, record: JobRecord, spec: JobSpec) -> _Job:
        """Starts the run's next job, from the code and the checkpoints of one that has ended."""

    @abstractmethod
    def find(self, name: str) -> _Job:
        """By its whole name. For one that does not exist, this or the job's first use raises NoSuchJob."""

    @abstractmethod
    def list_jobs(self, *, contains: str = "", status: str | None = None) -> Iterator[Status]:
        """Newest first, and with no metrics or cost."""

    def fixed_keys(self, record: JobRecord) -> dict[str, str]:
        """The keys, besides the code's, that a resume cannot change here, each with the reason."""
        return {}

    def fall_back(self, job: _Job, status: Status) -> _Job | None:
        """Told each status of a job that is waited for. Gives the next job, once this one has found no capacity."""
        return None
