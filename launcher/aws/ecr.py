"""Images in ECR: their names, whether they exist, and the password for a registry."""

from __future__ import annotations

import base64
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.aws.errors import AwsError

if TYPE_CHECKING:
    from launcher.aws.account import Account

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
    try:
        # BatchGetImage is what a pull calls, so AWS's own repositories allow it, unlike DescribeImages.
        found = account.client("ecr", image.region).batch_get_image(
            registryId=image.owner, repositoryName=image.repository, imageIds=[wanted]
        )
    except AwsError as error:
        if error.code == "RepositoryNotFoundException":
            return None
        raise
    return found["images"][0]["imageId"]["imageDigest"] if found["images"] else None


def ensure_repository(account: Account, name: str) -> EcrImage:
    """The account's repository of that name, created if there is none. Safe to repeat."""
    ecr = account.client("ecr")
    try:
        (repository,) = ecr.describe_repositories(repositoryNames=[name])["repositories"]
    except AwsError as error:
        if error.code != "RepositoryNotFoundException":
            raise
        try:
            repository = ecr.create_repository(repositoryName=name)["repository"]
        except AwsError as race:
            if race.code != "RepositoryAlreadyExistsException":
                raise
            (repository,) = ecr.describe_repositories(repositoryNames=[name])["repositories"]
    return EcrImage(repository["repositoryUri"].partition("/")[0], repository["registryId"], account.region, name)


def login_for(account: Account, region: str) -> tuple[str, str]:
    """A user and password that are good for twelve hours, for every registry of the region that the caller may use."""
    (granted,) = account.client("ecr", region).get_authorization_token()["authorizationData"]
    user, _, password = base64.b64decode(granted["authorizationToken"]).decode().partition(":")
    return user, password
