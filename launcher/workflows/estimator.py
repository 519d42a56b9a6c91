"""A spec as the SageMaker SDK's PyTorch estimator."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.aws.account import Account
from launcher.backends.sagemaker.backend import SageMakerBackend
from launcher.backends.sagemaker.images import push_image
from launcher.errors import SpecError
from launcher.plan.choices import choices
from launcher.spec.load import respec
from launcher.spec.model import JobSpec
from launcher.workflows.lookups import looked_up
from launcher.workflows.prepare import load, prepare

if TYPE_CHECKING:
    from sagemaker import Session
    from sagemaker.pytorch import PyTorch


def to_estimator(
    spec: JobSpec | str | Path, overrides: Sequence[str] = (), *, session: Session | None = None
) -> PyTorch:
    """A `sagemaker.pytorch.PyTorch` for this spec, whose `inputs` are the spec's. It needs the extra `sdk`.

    The code is packed now, and an image that the spec builds is pushed; all else is uploaded by `fit` or by a tuner.
    `session`, such as a PipelineSession, also chooses the region and the profile.
    """
    from launcher.backends.sagemaker.sdk import arguments, pytorch

    spec = respec(spec, overrides) if isinstance(spec, JobSpec) else load(spec, overrides)
    if len(choices(spec)) > 1:
        raise SpecError([spec.problem("resources.fallback", "an estimator asks for one cluster. Remove it.")])
    bundle = prepare(spec)
    # Now, since a notebook may keep the estimator for hours, and a file that is edited meanwhile could not be packed.
    bundle.archive()
    backend = SageMakerBackend(_account_of(session))
    draft = backend.draft(looked_up(spec, backend), bundle)
    if spec.image.needs_build:
        draft = draft.with_context(image=push_image(draft.account, draft.spec, bundle))
    plan, session = draft.plan(), session or arguments.plain_session(draft.account)
    return arguments.estimator_for(pytorch.PyTorch, draft.spec, plan, session).adopt(draft, bundle, plan)


def _account_of(session: Session | None) -> Account:
    if session is None:
        return Account()
    # boto3 calls the profile "default" also where there is no such profile.
    profile = session.boto_session.profile_name
    return Account(session.boto_region_name, None if profile == "default" else profile)
