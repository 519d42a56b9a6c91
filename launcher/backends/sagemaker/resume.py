"""Continues a run as a new job, from the record and the bundle of one that has ended."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

from launcher.aws.objects import Objects
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.backends.sagemaker.submit import Draft, announce
from launcher.backends.sagemaker.uploads import OnProgress
from launcher.contract.record import JobRecord
from launcher.errors import LaunchError, ServiceError, SpecError, UsageError
from launcher.plan.choices import choices
from launcher.plan.instances import has_gpus
from launcher.plan.locations import Locations
from launcher.plan.names import job_name
from launcher.spec.load import respec
from launcher.spec.model import JobSpec

log = logging.getLogger(__name__)

_SAME_CODE = "a resume runs the code that the job ran. To run other code, submit the spec."
_SAME_PLACE = "a resume goes on where the run's checkpoints and code are stored."
_FIXED = {
    **dict.fromkeys(("entrypoint", "source", "include", "requirements", "image.dockerfile", "image.base"), _SAME_CODE),
    **dict.fromkeys(("checkpoints.uri", "checkpoints.sync", "aws.bucket", "aws.region"), _SAME_PLACE),
}


def resume(job: SageMakerJob, overrides: Sequence[str] = (), *, on_upload: OnProgress | None = None) -> SageMakerJob:
    """Starts the run's next job, and returns without waiting for it. Needs nothing from this machine."""
    status = job._describe()
    if not status.has_ended:
        raise UsageError(f"{job.name} is {status.status}. Wait for it with `launch wait`, or `launch stop` it first.")
    record = job._record()
    if not record:
        raise UsageError(f"{job.name} has no job record, so launch did not submit it or its record was deleted.")
    spec = respec(record.spec, overrides)
    _refuse_what_must_stay(record, spec)
    draft = continuing(job, record, spec, job_name(spec.name))
    plan = draft.plan()
    if not draft.objects.head(record.bundle_uri):
        raise LaunchError(f"the code of {job.name} is gone from {record.bundle_uri}, or you may not read it.")
    claim = draft.check(plan)
    announce(plan)
    _say_where_it_starts(job, record)
    return draft.start(plan, claim, on_upload=on_upload)


def continuing(job: SageMakerJob, record: JobRecord, spec: JobSpec, name: str, choice: int = 0) -> Draft:
    """The next job of the run: its code, its checkpoints, and its image where that still fits."""
    before = respec(record.spec)
    had_gpus = has_gpus(choices(before)[record.choice].spec.resources.instance_type)
    has = has_gpus(choices(spec)[choice].spec.resources.instance_type)
    if record.baked and has and not had_gpus:
        log.warning("the run's image was built for instances without GPUs, and may not be able to use these.")
    same_image = record.baked or (has, spec.image, spec.distribution) == (had_gpus, before.image, before.distribution)
    locations = Locations(record.bundle_uri.rpartition("/bundles/")[0])
    return Draft.of(job.account, spec, record.code, name, locations).with_context(
        image=record.image if same_image else None,
        baked=record.baked,
        run=record.run,
        parent=job.name,
        checkpoint_uri=record.settings.checkpoints.uri,
        choice=choice,
    )


def _refuse_what_must_stay(record: JobRecord, spec: JobSpec) -> None:
    before = respec(record.spec)
    fixed = _FIXED | ({"image": "the run's code is baked into its image."} if record.baked else {})
    problems = [
        spec.problem(key, f"cannot change: {reason}")
        for key, reason in fixed.items()
        if reduce(getattr, key.split("."), spec) != reduce(getattr, key.split("."), before)
    ]
    if spec.uses_toolkit != before.uses_toolkit:
        key = "supervisor" if spec.supervisor != before.supervisor else "distribution"
        problems.append(spec.problem(key, "cannot change who supervises: the bundle was packed for the other one."))
    if problems:
        raise SpecError(problems)


def _say_where_it_starts(job: SageMakerJob, record: JobRecord) -> None:
    with suppress(ServiceError):
        if stored := job._checkpoints():
            log.info("It goes on from the checkpoint of step %d.", stored[-1].step)
        elif not Objects(job.account).sizes(str(record.settings.checkpoints.uri), limit=1):
            log.warning("%s stored no checkpoint, so the training starts from the beginning.", job.name)
