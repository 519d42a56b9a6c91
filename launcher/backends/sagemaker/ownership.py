"""A checkpoint prefix belongs to one run, and to one job of it at a time.

The owner file lies beside the prefix, not in it, because scripts test their checkpoint folder for emptiness.
"""

import json
import time
from contextlib import suppress
from dataclasses import dataclass

from launcher.aws.account import Account
from launcher.aws.errors import DENIED, tolerating
from launcher.aws.objects import Objects, Stored
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.contract.formats import too_new
from launcher.contract.record import JobRecord
from launcher.contract.storage import split_s3
from launcher.errors import NoSuchJob, ServiceError, UsageError
from launcher.jobs.status import Status

FORMAT = 1
# A claim is made just before its job. If the job has not appeared after this long, the client died in between.
CLAIM_SECONDS = 180


def is_whole_bucket(prefix: str) -> bool:
    """Nothing can be kept beside such a prefix."""
    return not split_s3(prefix)[1].strip("/")


def owner_uri(prefix: str) -> str:
    if is_whole_bucket(prefix):
        raise UsageError(f"checkpoints.uri: {prefix} is a whole bucket. Give the run a prefix of its own in it.")
    return f"{prefix.rstrip('/')}.launch-owner.json"


@dataclass(frozen=True)
class _Owner:
    run: str | None = None  # None: given back by a submit that failed
    job: str | None = None
    region: str | None = None

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}).encode()


def _parse(body: bytes, prefix: str) -> _Owner:
    uri = owner_uri(prefix)
    try:
        stored = json.loads(body)
        if stored["format"] <= FORMAT:
            return _Owner(stored["run"], stored["job"], stored["region"])
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{uri} is damaged. Delete it if no job writes to {prefix}.") from None
    raise UsageError(too_new(uri, stored["format"], FORMAT))


def owning_job(job: SageMakerJob) -> SageMakerJob | None:
    """The later job of the same run that has taken over this one's prefix, if there is one."""
    if not job.record or is_whole_bucket(prefix := str(job.record.settings.checkpoints.uri)):
        return None
    found = None
    with tolerating(*DENIED):
        found = Objects(job.account).read(owner_uri(prefix))
    owner = _parse(found.body, prefix) if found else _Owner()
    if owner.run != job.record.run or owner.job == job.name:
        return None
    later = job.sibling(str(owner.job))
    return later if later.exists() and later.record else None


class Claim:
    """One job's claim on its checkpoint prefix: `check`, then `take`, then `release` if the job was not created."""

    def __init__(self, objects: Objects, record: JobRecord) -> None:
        self._objects = objects
        self._record = record
        self._prefix = str(record.settings.checkpoints.uri)
        self._uri = owner_uri(self._prefix)
        self._found: Stored | None = None
        self._before = _Owner()
        self._etag: str | None = None

    def check(self) -> None:
        """Refuses a prefix that is another run's, or that an earlier job of this run still writes to."""
        # Without ListBucket an absent file reads as denied. If it is there after all, `take` fails.
        with tolerating(*DENIED):
            self._found = self._objects.read(self._uri)
        if not self._found:
            return
        owner = _parse(self._found.body, self._prefix)
        if owner.job is None or owner.job == self._record.name:
            return
        self._before = owner
        status = self._status_of(owner)
        if not status and (age := time.time() - self._found.modified) < CLAIM_SECONDS:
            raise UsageError(
                f"{self._prefix} was just claimed for {owner.job}, which is still being submitted. "
                f"If that submit was killed, try again in {CLAIM_SECONDS - age:.0f} s."
            )
        if status and not status.has_ended:
            raise UsageError(
                f"{owner.job} is still writing to {self._prefix}. Wait for it or `launch stop` it, and then go on with "
                f"`launch resume {owner.job}`. A new run needs a checkpoints.uri of its own."
            )
        if self._record.choice and status and owner.job != self._record.parent:
            raise UsageError(f"the run has gone on as {owner.job}, so this older job's fallback list is not walked.")
        # A run that failed before it saved anything has nothing to lose, and its mended script is a new run.
        abandoned = not status or status.status == "Failed"
        if owner.run != self._record.run and not (abandoned and self._is_empty()):
            raise UsageError(
                f"{self._prefix} belongs to the run {owner.run}. Continue it with `launch resume {owner.job}`, or set "
                f"another checkpoints.uri. To use the prefix again, delete it and {self._uri}."
            )

    def take(self) -> None:
        ours = _Owner(self._record.run, self._record.name, self._objects.account.region)
        self._etag = self._objects.swap(self._uri, ours.to_json(), self._found and self._found.etag)
        if not self._etag:
            raise UsageError(f"another job has just taken {self._prefix}. {self._uri} names it.")

    def release(self) -> None:
        """Puts the earlier owner back, by a write, as users need not be allowed to delete."""
        if self._etag:
            with suppress(ServiceError):
                self._objects.swap(self._uri, self._before.to_json(), self._etag)

    def _status_of(self, owner: _Owner) -> Status | None:
        account = self._objects.account
        if owner.region != account.region:
            account = Account(owner.region, account.profile)
        try:
            return SageMakerJob(account, str(owner.job)).describe()
        except NoSuchJob:
            return None

    def _is_empty(self) -> bool:
        with tolerating(*DENIED):
            return not self._objects.sizes(self._prefix, limit=1)
        return False
