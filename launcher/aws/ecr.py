"""Images in ECR: their names, whether they exist, and the password for a registry."""

from __future__ import annotations

import base64
import re
from dataclasses import dataclass

from launcher.aws.account import Account
from launcher.aws.errors import NotSetUp, tolerating
from launcher.packaging.docker import log_in

_URI = re.compile(
    r"(?P<registry>(?P<owner>\d{12})\.dkr[.-]ecr(?:-fips)?\.(?P<region>[a-z0-9-]+)\.[a-z0-9.-]+)"
    r"/(?P<repository>[^:@]+)(?::(?P<tag>[^:@]+))?(?:@(?P<digest>.+))?"
)


@dataclass(frozen=True)
class EcrImage:
    registry: str
    owner: str
    region: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @classmethod
    def parse(cls, uri: str) -> EcrImage | None:
        """None for an image of any other registry."""
        parts = _URI.fullmatch(uri)
        return cls(**parts.groupdict()) if parts else None


def find_digest(account: Account, image: EcrImage) -> str | None:
    """None if the image or its repository does not exist."""
    wanted = {"imageDigest": image.digest} if image.digest else {"imageTag": image.tag or "latest"}
    with tolerating("RepositoryNotFoundException"):
        # BatchGetImage is what a pull calls, so AWS's own repositories allow it, unlike DescribeImages.
        found = account.client("ecr", image.region).batch_get_image(
            registryId=image.owner, repositoryName=image.repository, imageIds=[wanted]
        )
        return found["images"][0]["imageId"]["imageDigest"] if found["images"] else None
    return None


def ensure_repository(account: Account, name: str) -> EcrImage:
    """The account's repository of that name, created if there is none. Safe to repeat."""
    ecr, repository = account.client("ecr"), None
    with tolerating("RepositoryNotFoundException"):
        (repository,) = ecr.describe_repositories(repositoryNames=[name])["repositories"]
    with tolerating("RepositoryAlreadyExistsException"):
        repository = repository or ecr.create_repository(repositoryName=name)["repository"]
    repository = repository or ecr.describe_repositories(repositoryNames=[name])["repositories"][0]
    return EcrImage(repository["repositoryUri"].partition("/")[0], repository["registryId"], account.region, name)


def sign_in(account: Account, image: EcrImage) -> None:
    """Gives Docker a login for the image's registry, which is good for twelve hours."""
    (granted,) = account.client("ecr", image.region).get_authorization_token()["authorizationData"]
    user, _, password = base64.b64decode(granted["authorizationToken"]).decode().partition(":")
    log_in(image.registry, user, password)


def sign_in_to_pull(account: Account, name: str) -> None:
    """Other registries are left to the user's own `docker login`."""
    if image := EcrImage.parse(name):
        try:
            sign_in(account, image)
        except NotSetUp as error:
            raise NotSetUp(
                f"pulling {name} needs AWS credentials. Run `aws configure` or `aws sso login`, "
                "or set image.base to an image from another registry."
            ) from error
