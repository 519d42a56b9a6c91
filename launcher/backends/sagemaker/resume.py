"""Starts a run's next job, or a branch of it, from an earlier job's record."""

import logging
import os
from contextlib import nullcontext

from launcher.aws.errors import AwsError
from launcher.aws.objects import Objects
from launcher.backends.sagemaker.branching import BranchPrefix
from launcher.backends.sagemaker.draft import Draft, announce
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.backends.sagemaker.submit import send_code
from launcher.backends.sagemaker.uploads import is_stored_whole
from launcher.contract.hyperparameters import TUNING_PARAMETER
from launcher.contract.layout import HIDDEN_CHANNELS
from launcher.contract.record import JobRecord
from launcher.errors import LaunchError, ServiceError, SpecError
from launcher.jobs.backend import Continuation, OnUpload
from launcher.plan.choices import choices
from launcher.plan.instances import has_gpus
from launcher.plan.locations import Locations
from launcher.plan.names import job_name
from launcher.spec.load import respec
from launcher.spec.model import JobSpec

log = logging.getLogger(__name__)


def resume(
    job: SageMakerJob, record: JobRecord, spec: JobSpec, how: Continuation, *, build: bool, on_upload: OnUpload | None
) -> SageMakerJob:
    """Needs nothing from this machine, unless it brings other code. `build` bakes that into an image."""
    draft = continuing(job, record, spec, job_name(spec.name), how=how)
    if how.bundle and (build or record.baked or spec.image.needs_build):
        _check_dockerfile(spec)
        draft = draft.with_context(image=None, baked=True)
    plan = draft.plan()
    if not how.bundle:
        _check_bundle(draft.objects, record)
    prefix = BranchPrefix(draft.objects, how.checkpoint, plan.record) if how.checkpoint else None
    if prefix:
        prefix.check()
    claim = draft.check(plan)
    announce(plan, draft.account)
    _warn_of_other_inputs(job, record, spec)
    if TUNING_PARAMETER in job.description.get("HyperParameters", {}) and "CheckpointConfig" in job.description:
        log.warning("a trial's model and output files are not put back, unless its checkpoints hold them.")
    with prefix.filled() if prefix else nullcontext():
        if how.bundle:
            plan = send_code(draft, plan, how.bundle, on_upload)
    if how.checkpoint:
        log.info("It is a run of its own, from the checkpoint of step %d.", how.checkpoint.manifest.step)
    else:
        _say_where_it_starts(job, record)
    try:
        return draft.start(plan, claim, on_upload=on_upload)
    except AwsError as error:
        if prefix and not error.may_have_acted:
            prefix.discard()
        raise


def continuing(
    job: SageMakerJob, record: JobRecord, spec: JobSpec, name: str, choice: int = 0, how: Continuation | None = None
) -> Draft:
    """The job after this one: its code, its checkpoints, and its image where that still fits."""
    before, how = respec(record.spec), how or Continuation()
    had_gpus = has_gpus((job.choices[record.choice] if job.choices else before.resources).instance_type)
    has = has_gpus(choices(spec)[choice].spec.resources.instance_type)
    if record.baked and not how.bundle and has and not had_gpus:
        log.warning("the run's image was built for instances without GPUs, and may not be able to use these.")
    same_image = record.baked or (has, spec.image, spec.distribution) == (had_gpus, before.image, before.distribution)
    draft = Draft.of(job.account, spec, how.code(record), name, Locations.of_bundle(record.bundle_uri))
    image = record.image if same_image else None
    return draft.with_context(image=image, baked=record.baked, choice=choice, **how.context(job))


def _warn_of_other_inputs(job: SageMakerJob, record: JobRecord, spec: JobSpec) -> None:
    """An estimator's `fit`, a tuner or a pipeline may have given the job inputs that its record lacks."""
    planned = respec(record.spec).inputs
    # Under network isolation, the SDK sends the code through a channel of its own.
    hidden = (*HIDDEN_CHANNELS, "code") if record.is_isolated else HIDDEN_CHANNELS
    for name in (each["ChannelName"] for each in job.description.get("InputDataConfig", [])):
        uri, given = job.channel_uri(name), spec.inputs.get(name)
        if name in hidden or not uri or given != planned.get(name):
            continue
        if not (given and given.uri and given.uri.rstrip("/") == uri.rstrip("/")):
            message = "%s read its input %s from %s, which is not in its spec. To keep that, add --set inputs.%s=%s"
            log.warning(message, job.name, name, uri, name, uri)


def _check_bundle(objects: Objects, record: JobRecord) -> None:
    if not (head := objects.head(record.bundle_uri)):
        raise LaunchError(f"the code of {record.name} is gone from {record.bundle_uri}, or you may not read it.")
    if not record.baked and is_stored_whole(objects, record.bundle_uri, head, record.code.sha256) is False:
        raise LaunchError(f"the code of {record.name} is damaged in {record.bundle_uri}. A submit of it mends that.")


def _check_dockerfile(spec: JobSpec) -> None:
    """A record has the path on the machine that the job was submitted from."""
    if (path := spec.image.dockerfile) and not os.path.isfile(path):
        message = f"the new code needs a new image, and {path} is not here. Name it with --set image.dockerfile=PATH."
        raise SpecError([spec.problem("image.dockerfile", message)])


def _say_where_it_starts(job: SageMakerJob, record: JobRecord) -> None:
    try:
        if stored := job.checkpoints():
            log.info("It goes on from the checkpoint of step %d.", stored[-1].step)
        elif record.settings.framework or not Objects(job.account).sizes(str(record.settings.checkpoints.uri), limit=1):
            log.warning("%s stored no checkpoint, so the training starts from the beginning.", job.name)
    except ServiceError as error:
        log.warning("cannot tell which checkpoint it goes on from, if any: %s", error)
