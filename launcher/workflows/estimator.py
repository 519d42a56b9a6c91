"""A spec as the SageMaker SDK's PyTorch estimator."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.aws.account import Account
from launcher.backends.sagemaker.images import push_image
from launcher.backends.sagemaker.submit import Draft
from launcher.errors import SpecError
from launcher.plan.choices import choices
from launcher.plan.model import Plan
from launcher.plan.names import job_name
from launcher.spec.load import respec
from launcher.spec.model import JobSpec
from launcher.workflows.prepare import load, prepare

if TYPE_CHECKING:
    from sagemaker import Session
    from sagemaker.pytorch import PyTorch


def to_estimator(
    spec: JobSpec | str | Path, overrides: Sequence[str] = (), *, session: Session | None = None
) -> PyTorch:
    """A `sagemaker.pytorch.PyTorch` for this spec, whose `inputs` are the spec's. It needs the extra `sdk`.

    An image that the spec builds is pushed now; all else is uploaded by `fit` or by a tuner.
    `session`, such as a PipelineSession, also chooses the region and the profile.
    """
    from launcher.backends.sagemaker.sdk import arguments, pytorch

    spec = respec(spec, overrides) if isinstance(spec, JobSpec) else load(spec, overrides)
    if len(choices(spec)) > 1:
        raise SpecError([spec.problem("resources.fallback", "an estimator asks for one cluster. Remove it.")])
    bundle = prepare(spec)
    draft = Draft.of(_account_of(session), spec, bundle.code, job_name(spec.name))
    if spec.image.needs_build:
        draft = draft.with_context(baked=True, image=push_image(draft.account, draft.spec, bundle))
    return pytorch.PyTorch.from_draft(draft, bundle, session or arguments.plain_session(draft.account))


def check_for_sdk(spec: JobSpec, plan: Plan) -> None:
    """Loads the SDK quietly. Raises where it is not installed, or cannot send the plan."""
    for name in ("sagemaker", "sagemaker.config"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # The SDK logs to the stdout that it finds as it loads, and ours is for the job's name.
    with redirect_stdout(sys.stderr):
        from launcher.backends.sagemaker.sdk import arguments
    arguments.check_sendable(spec, plan)


def submit_through_sdk(account: Account, spec: JobSpec, plan: Plan) -> None:
    """Has the SDK's own estimator create the job, after `check_for_sdk` and the uploads."""
    from launcher.backends.sagemaker.sdk import arguments

    session = arguments.plain_session(account, sagemaker_client=account.client("sagemaker"))
    estimator = arguments.estimator_for(arguments.PyTorch, spec, plan, session)
    estimator.fit(arguments.channels(plan), wait=False, job_name=plan.name)


def _account_of(session: Session | None) -> Account:
    if session is None:
        return Account()
    # boto3 calls the profile "default" also where there is no such profile.
    profile = session.boto_session.profile_name
    return Account(session.boto_region_name, None if profile == "default" else profile)
