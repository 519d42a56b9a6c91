"""What the container reads from AWS with the job's role: secrets, and a login for CodeArtifact."""

from __future__ import annotations

import json
import re
from functools import cache
from typing import Any
from urllib.parse import quote

from launcher.runtime.supervisor.failures import SetupError

_REPOSITORY_ARN = re.compile(r"arn:[\w-]+:codeartifact:([\w-]+):(\d+):repository/([^/]+)/([^/]+)")


def read_secrets(references: dict[str, str], region: str | None) -> dict[str, str]:
    """Each variable's value. An error never quotes one."""
    texts: dict[str, str | None] = {}
    values = {}
    for variable, reference in references.items():
        secret_id, _, key = reference.partition("#")
        where = f"secrets.{variable}"
        if secret_id not in texts:
            own_region = secret_id.split(":")[3] if re.match(r"arn:[\w-]+:secretsmanager:", secret_id) else region
            reply = _call(f"{where}: {secret_id}", "secretsmanager", own_region, "get_secret_value", SecretId=secret_id)
            texts[secret_id] = reply.get("SecretString")
        text = texts[secret_id]
        if text is None or "\0" in text:
            raise SetupError(f"{where}: {secret_id} is binary, and a variable holds only text. Store it as a string.")
        values[variable] = _json_field(text, key, f"{where}: {secret_id}") if key else text
    return values


def codeartifact_index(arn: str) -> str:
    """A URL for pip, with a token in it."""
    parts = _REPOSITORY_ARN.fullmatch(arn)
    if not parts:
        raise SetupError(f"{arn} is not of the form arn:aws:codeartifact:REGION:ACCOUNT:repository/DOMAIN/NAME.")
    region, owner, domain, repository = parts.groups()

    def ask(operation: str, **more: str) -> dict[str, Any]:
        return _call(arn, "codeartifact", region, operation, domain=domain, domainOwner=owner, **more)

    token = ask("get_authorization_token")["authorizationToken"]
    endpoint = ask("get_repository_endpoint", repository=repository, format="pypi")["repositoryEndpoint"]
    return endpoint.replace("://", f"://aws:{quote(token, safe='')}@", 1).rstrip("/") + "/simple/"


def _json_field(text: str, key: str, where: str) -> str:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise SetupError(f"{where} is not a JSON object, so it has no key {key}. Leave out #{key}.")
    if key not in fields:
        raise SetupError(f"{where} has no key {key}. It has: {', '.join(fields)}.")
    return fields[key] if isinstance(fields[key], str) else json.dumps(fields[key])


@cache
def _client(service: str, region: str | None) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=10, retries={"mode": "standard"})
    return boto3.Session().client(service, region_name=region, config=config)  # type: ignore[call-overload,unused-ignore]


def _call(where: str, service: str, region: str | None, operation: str, **parameters: str) -> dict[str, Any]:
    try:
        from botocore import exceptions

        try:
            return getattr(_client(service, region), operation)(**parameters)
        except exceptions.ClientError as error:
            if "AccessDenied" in error.response["Error"]["Code"]:
                advice = f"Allow {service}:{error.operation_name} in the job's role."
                raise SetupError(f"{where}: {error}. {advice}", kind="permission") from error
            raise SetupError(f"{where}: {error}") from error
        except exceptions.NoCredentialsError as error:
            advice = "Log in to AWS, or for a local run set this key to null under `local`."
            raise SetupError(f"{where}: there are no AWS credentials here. {advice}", kind="permission") from error
        except exceptions.ConnectionError as error:
            advice = f"A job in a VPC needs a route or an endpoint for {service}."
            raise SetupError(f"{where}: {error}. {advice}", kind="network") from error
        except exceptions.BotoCoreError as error:
            raise SetupError(f"{where}: {error}") from error
    except ImportError as error:
        raise SetupError(f"{where}: reading it needs boto3. Use an image that has it.", kind="import") from error
