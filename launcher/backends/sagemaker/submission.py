"""Creates a plan's job exactly once, though CreateTrainingJob has no idempotency token."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from launcher.aws.errors import AwsError
from launcher.aws.objects import Objects
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.backends.sagemaker.ownership import Claim
from launcher.errors import LaunchError, ServiceError
from launcher.plan.model import Plan


def create_job(
    objects: Objects, plan: Plan, claim: Claim, *, repeatable: bool, send: Callable[[], object] | None = None
) -> SageMakerJob:
    """The job's name is the token. It is `repeatable` where another client may be creating the same job."""
    job = SageMakerJob(objects.account, plan.name)
    job.choices = plan.record.choices  # spares `submit` a read of the record that it has just written
    record = plan.record.to_json().encode()
    if repeatable:
        objects.write(plan.record_uri, record)
    elif not objects.swap(plan.record_uri, record, None):
        raise LaunchError(f"another job has just taken the name {plan.name}. Submit again.")
    try:
        claim.take()
        if send:
            send()
        else:
            objects.account.client("sagemaker").create_training_job(**plan.request)
    except AwsError as error:
        # A retry after a lost reply is refused on account of our own job: for its name, or for the quota it uses.
        if error.code == "ResourceInUse" or _exists(job):
            return job
        claim.release()
        raise
    except BaseException as error:
        exists = _exists(job)
        if exists and isinstance(error, ServiceError):
            return job
        if exists is False:
            claim.release()
        elif isinstance(error, ServiceError):
            raise ServiceError(f"{error}\nThe job may have been created: see `launch status {job.name}`.") from error
        else:
            error.add_note(f"The job may have been created: see `launch status {job.name}`.")
        raise
    return job


def _exists(job: SageMakerJob) -> bool | None:
    with suppress(ServiceError):
        return job.exists()
    return None
