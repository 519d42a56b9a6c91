"""Bakes a spec into an image, apart from any job."""

from typing import Any

from launcher.aws.account import Account
from launcher.backends.sagemaker.backend import SageMakerBackend
from launcher.backends.sagemaker.images import bake, push_image
from launcher.spec.model import JobSpec
from launcher.spec.substitute import placeholders, resolve
from launcher.workflows.lookups import lookup_for
from launcher.workflows.prepare import prepare

_IMAGE_KEYS: Any = {"image": True, "env": True, "secrets": True, "aws": {"codeartifact"}}


def build(spec: JobSpec, account: Account, *, push: bool) -> str:
    """The image's tag on this machine, or with `push` its URI in ECR."""
    bundle = prepare(spec, baked=True)
    account = account.for_spec(spec)
    lookup = lookup_for(SageMakerBackend(account))
    # What stands in the inputs and hyperparameters is of no use to an image, and may not exist yet.
    used = {name for _, name in placeholders(spec.model_dump(include=_IMAGE_KEYS))}
    spec = resolve(spec, lambda name: lookup(name) if name in used else None)
    return (push_image if push else bake)(account, spec, bundle)
