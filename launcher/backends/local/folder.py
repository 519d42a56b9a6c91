"""The files of one local job, which are all that another terminal knows of it."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from launcher.contract.formats import lenient, too_new
from launcher.contract.layout import RECORD_FILE
from launcher.contract.storage import replacing
from launcher.errors import LaunchError
from launcher.home import home
from launcher.jobs.status import Phase

FORMAT = 1

_RESERVE_BYTES = 2**16


def jobs_folder() -> Path:
    return home() / "jobs"


@dataclass
class JobState:
    """What DescribeTrainingJob would say, and how this machine ran the job."""

    engine: str
    threads: int
    instance_type: str
    instance_count: int
    spot: bool
    created: float
    exact_image: bool = False
    status: str = "InProgress"
    failure_reason: str | None = None
    interruptions: int = 0
    training_seconds: float | None = None
    ended: float | None = None
    phases: list[Phase] = field(default_factory=list)


class JobFolder:
    def __init__(self, name: str) -> None:
        self.root = jobs_folder() / name
        self.state = self.root / "state.json"
        self.record = self.root / "record" / RECORD_FILE
        self.log = self.root / "log.tsv"
        self.stop_request = self.root / "stop"
        self._lock = self.root / "lock"
        self._reserve = self.root / "reserve"
        # These go when the job ends.
        self.scratch = self.root / "scratch"
        self.hosts = self.scratch / "hosts"
        self.downloads = self.scratch / "downloads"

    def artifact(self, kind: str) -> Path:
        return self.root / "output" / f"{kind}.tar.gz"

    def plain_artifact(self, kind: str) -> Path:
        return self.root / "output" / kind

    def write_state(self, state: JobState) -> None:
        with replacing(self.state) as unfinished:
            unfinished.write_text(json.dumps({"format": FORMAT, **asdict(state)}, indent=1))

    def reserve_space(self) -> None:
        """For `write_last_state`, so that a job which fills the disk can say so."""
        # Zeros would take no room on a disk that compresses.
        self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def write_last_state(self, state: JobState) -> None:
        self._reserve.unlink(missing_ok=True)
        self.write_state(state)

    def read_state(self) -> JobState:
        try:
            stored = json.loads(self.state.read_bytes())
            if stored["format"] > FORMAT:
                raise LaunchError(too_new(str(self.state), stored["format"], FORMAT))
            stored["phases"] = [Phase(each["name"], each["started"], each["message"]) for each in stored["phases"]]
            return lenient(JobState, stored)
        except (ValueError, KeyError, TypeError) as error:
            raise LaunchError(f"{self.state} is damaged: {error!r}. Remove its folder to forget the job.") from None

    @contextmanager
    def running(self) -> Iterator[int]:
        """Gives a locked descriptor. The job counts as running while any process holds it, however the others die."""
        with self._lock.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def is_running(self) -> bool:
        try:
            # Only read, so that a job on a read-only disk, or another user's, can be looked at.
            with self._lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False
