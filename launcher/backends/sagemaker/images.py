"""Bakes a job into an image for SageMaker, and pushes it to the account's ECR."""

import logging
import threading
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

from launcher.aws import ecr
from launcher.aws.account import Account
from launcher.contract.credentials import codeartifact_index
from launcher.contract.pip_variables import read_by_pip
from launcher.errors import ServiceError
from launcher.packaging.bake import CLOUD_PLATFORM, bake_image
from launcher.packaging.bundle import Bundle
from launcher.packaging.docker import docker, docker_aloud, engine_info
from launcher.packaging.image import build_image, leaves_base_open, named_base, tag_for
from launcher.plan.images import base_image
from launcher.plan.instances import has_gpus
from launcher.spec.model import JobSpec

log = logging.getLogger(__name__)

# The jobs of a sweep share one image, so the first builds it and the others find it there.
_building = threading.Lock()


def bake(account: Account, spec: JobSpec, bundle: Bundle) -> str:
    """The tag of the job's image on this machine. AWS is called only for a base in ECR or for a private index."""
    try:
        engine_info()
    except ServiceError as error:
        raise ServiceError(f"building the image needs Docker, and {error}.") from error
    wants_aws_base = _is_on_aws_image(spec) or leaves_base_open(spec)
    base = build_image(
        spec,
        gpu=has_gpus(spec.resources.instance_type),
        before_pull=partial(ecr.sign_in_to_pull, account),
        platform=CLOUD_PLATFORM,
        default_base=base_image(spec, account.region) if wants_aws_base else None,
    )
    as_written = _for_pip(spec.env | spec.secrets, bundle)
    return bake_image(base, bundle, pip_variables=_pip_variables(account, spec, bundle), as_written=as_written)


def push_image(account: Account, spec: JobSpec, bundle: Bundle) -> str:
    """The URI of the job's image, pinned by its digest. An image that is in ECR already is not pushed again."""
    with _building:
        if _is_on_aws_image(spec):
            # Named for its ingredients, so that another machine finds it without Docker and a 10 GB pull.
            code, index = bundle.code, (_for_pip(spec.env | spec.secrets, bundle), spec.aws.codeartifact)
            wanted = code.requirements, code.project and asdict(code.project)
            local, name = None, tag_for(base_image(spec, account.region), code.sha256, wanted, index)
        else:
            local = name = bake(account, spec, bundle)
        image = replace(ecr.ensure_repository(account, spec.image.repository), tag=name.rpartition(":")[2])
        repository = f"{image.registry}/{image.repository}"
        if digest := ecr.find_digest(account, image):
            log.info("%s:%s is in ECR already.", repository, image.tag)
            return f"{repository}@{digest}"
        local = local or bake(account, spec, bundle)
        ecr.sign_in(account, image)
        return _push(local, repository, f"{repository}:{image.tag}")


def _is_on_aws_image(spec: JobSpec) -> bool:
    return not (spec.image.uri or spec.image.dockerfile or named_base(spec))


def _for_pip(variables: dict[str, str], bundle: Bundle) -> dict[str, str]:
    return read_by_pip(variables, "\n".join(bundle.requirement_lines))


def _pip_variables(account: Account, spec: JobSpec, bundle: Bundle) -> dict[str, str]:
    """What pip would find in the container's environment. Secrets that it has no use for are not read."""
    variables = _for_pip(spec.env, bundle)
    variables |= {name: account.secret(reference) for name, reference in _for_pip(spec.secrets, bundle).items()}
    if spec.aws.codeartifact:
        variables["PIP_INDEX_URL"] = codeartifact_index(spec.aws.codeartifact, account.client, durationSeconds=3600)
    return variables


def _push(local: str, repository: str, remote: str) -> str:
    log.info("Pushing %s.", remote)
    docker("tag", local, remote)
    try:
        docker_aloud("push", remote)
        pinned = docker("image", "inspect", "--format", '{{join .RepoDigests " "}}', remote).split()
        return next(name for name in pinned if name.startswith(f"{repository}@"))
    finally:
        # A second name would keep `launch clean` from freeing the image.
        with suppress(ServiceError):
            docker("image", "rm", remote)
