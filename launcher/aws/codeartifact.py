"""A login for a CodeArtifact repository, with the user's credentials."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import quote

if TYPE_CHECKING:
    from launcher.aws.account import Account

_TOKEN_SECONDS = 3600


def index_url(account: Account, arn: str) -> str:
    """A URL for pip, with a token in it. `arn` has passed the plan's checks."""
    _, _, _, region, owner, resource = arn.split(":", 5)
    _, domain, repository = resource.split("/")
    client, place = account.client("codeartifact", region), {"domain": domain, "domainOwner": owner}
    token = client.get_authorization_token(**place, durationSeconds=_TOKEN_SECONDS)["authorizationToken"]
    endpoint = client.get_repository_endpoint(**place, repository=repository, format="pypi")["repositoryEndpoint"]
    return f"{endpoint.rstrip('/')}/simple/".replace("://", f"://aws:{quote(token, safe='')}@", 1)
