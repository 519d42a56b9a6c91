"""Walks a run down its fallback list. All that it knows is in AWS, so any client can take the walk up."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from launcher.aws.errors import AwsError
from launcher.aws.objects import Objects
from launcher.backends.sagemaker.history import remember
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.backends.sagemaker.resume import continuing
from launcher.backends.sagemaker.submit import announce
from launcher.contract.layout import RECORD_CHANNEL
from launcher.contract.record import JobRecord
from launcher.errors import ServiceError, SpecError, UsageError
from launcher.jobs.job import Job
from launcher.jobs.status import Phase, Status
from launcher.plan.choices import choices
from launcher.spec.load import respec
from launcher.spec.model import JobSpec
from launcher.units import format_duration

log = logging.getLogger(__name__)

OnChange = Callable[[Status], None]

_WAITING = ("Starting", "Pending", "LaunchingMLInstances", "Interrupted")
_ENDINGS = ("Stopping", "Stopped", "Failed", "MaxWaitTimeExceeded")
_STOP_NOTE = b'{"format": 1, "stopped_for": "capacity"}'
# A job that ends later than this after the note was not stopped by whoever wrote it.
_STOP_SECONDS = 900


def follow_run(job: Job, on_change: OnChange | None = None) -> Job:
    """Blocks until the run has ended, moving on where a choice finds no capacity. Returns its last job."""
    while isinstance(job, SageMakerJob) and (record := _record_with_choices(job)):
        spec = respec(record.spec)
        status = _watch(job, on_change, choices(spec)[record.choice].wait, spec.aws.kms_key)
        following = _lacked_capacity(job, status) and _next_job(job, record, spec)
        if not following:
            return job
        job = following
    if isinstance(job, SageMakerJob):
        # Not `wait`, whose result takes a read of every host's log.
        _watch(job, on_change)
    else:
        job.wait(on_change)
    return job


def needs_walking(job: SageMakerJob) -> bool:
    """Whether its fallback list is more than SageMaker can try by itself."""
    return _record_with_choices(job) is not None


def _record_with_choices(job: SageMakerJob) -> JobRecord | None:
    try:
        record = job._record()
    except AwsError as error:
        # Someone who may not read the bucket can still wait for the job.
        if error.denied:
            return None
        raise
    has_list = record and record.spec.get("resources", {}).get("fallback")
    return record if record and has_list and len(choices(respec(record.spec))) > 1 else None


def _watch(
    job: SageMakerJob, on_change: OnChange | None, limit: float | None = None, kms_key: str | None = None
) -> Status:
    """Until the job has ended. Stops it when it has waited for capacity longer than `limit`."""
    seen = None
    while True:
        status = job._describe()
        # That there is no capacity is told only by a new message within the phase Starting.
        now = (status.status, status.phase, status.phases[-1:])
        if on_change and now != seen:
            seen = now
            on_change(status)
        if status.has_ended:
            return status
        since = _waiting_since(status.phases)
        if status.status == "InProgress" and limit and since and time.time() - since > limit:
            log.info("%s found no capacity in %s, so it is being stopped.", job.name, format_duration(limit))
            # The note comes first: it tells a later client that this stop was not the user's.
            Objects(job.account, kms_key).write(_note_uri(job), _STOP_NOTE)
            job._request_stop()
        time.sleep(job._poll_seconds)


def _waiting_since(phases: list[Phase]) -> float | None:
    """When the present wait for hosts began: at the start, or at the last interruption."""
    since = None
    for phase in phases:
        # Starting also covers setting up hosts that have been found.
        waits = phase.name in _WAITING and not phase.message.startswith("Preparing the instances")
        since = (since or phase.started) if waits else None
    return since


def _note_uri(job: SageMakerJob) -> str:
    return f"{str(job.channel_uri(RECORD_CHANNEL)).rpartition('/')[0]}/fallback.json"


def _lacked_capacity(job: SageMakerJob, status: Status) -> bool:
    if status.status == "Failed":
        return (status.failure_reason or "").startswith("CapacityError")
    if status.status != "Stopped":
        return False
    since = _waiting_since([each for each in status.phases if each.name not in (*_ENDINGS, status.phase)])
    if status.phase == "MaxWaitTimeExceeded":
        return bool(since)
    # The API has no status for a job that MaxPendingTimeInSeconds stopped, so only the length of its wait tells.
    limit = job.description.get("StoppingCondition", {}).get("MaxPendingTimeInSeconds")
    if since and limit and (status.ended or 0) - since >= limit:
        return True
    try:
        note = Objects(job.account).read(_note_uri(job))
    except AwsError as error:
        if error.denied:
            return False
        raise
    return bool(note and (status.ended or 0) - note.modified < _STOP_SECONDS)


def _next_job(job: SageMakerJob, record: JobRecord, spec: JobSpec) -> SageMakerJob | None:
    if started := job._successor():
        remember(started.name, job.account.region, job.account.profile)
        return started
    names = job._later_choices()
    spent = _spent(job) if names and spec.resources.max_cost else 0.0
    for choice, name in names.items():
        log.info("%s found no capacity. Falling back to choice %d of %d.", job.name, choice + 1, len(choices(spec)))
        draft = continuing(job, record, spec, name, choice).with_context(spent=spent)
        try:
            plan = draft.plan()
            announce(plan)
            return draft.start(plan, draft.check(plan), repeatable=True)
        except SpecError as error:
            log.warning("%s", error)
        except UsageError:
            # The prefix has a new owner, which is no conflict if another client has walked ahead.
            if (started := SageMakerJob(job.account, name)).exists():
                return started
            raise
        except AwsError as error:
            # No quota, or a type that the region lacks: neither says anything about the choices after it.
            if error.code not in ("ResourceLimitExceeded", "ValidationException"):
                raise
            log.warning("%s", error)
    log.warning("%s found no capacity, and no choice is left. `launch resume` starts the list again.", job.name)
    return None


def _spent(job: SageMakerJob) -> float:
    """The dollars that this job and the choices before it were billed."""
    status, record = job._priced(job._describe()), job._record()
    if status.billable_seconds and status.cost is None:
        raise ServiceError(f"the price of {status.instance_type} is unknown here, so max_cost cannot be kept.")
    earlier = _spent(SageMakerJob(job.account, record.parent)) if record and record.choice and record.parent else 0.0
    return earlier + (status.cost or 0.0)
