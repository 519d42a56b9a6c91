"""botocore clients that retry sensibly and raise only launch's errors."""

import logging
import os
from pathlib import Path
from typing import Any

import botocore.exceptions
import botocore.session
from botocore.config import Config

from launcher.aws.errors import EXPIRED, NoAccess, translated
from launcher.plan.service_model import ModelFiles

log = logging.getLogger(__name__)

# About a minute of backing off, which outlasts a burst of throttling or a laptop's change of network.
_ATTEMPTS = 10
_HOPELESS_ATTEMPTS = 2
_CONNECTIONS = 32
# Additions to botocore's service models. One declares a page of log events to be plain JSON, since walking every field
# of every event takes ten times as long as decoding it.
_MODELS = str(Path(__file__).with_name("models"))


class _Translating:
    """A base of each client's class, so that paginators and transfers are covered too."""

    meta: Any

    # Private to botocore, but no event can replace an error that the call raises.
    def _make_api_call(self, operation: str, parameters: dict[str, Any]) -> Any:
        with translated(f"{self.meta.service_model.signing_name}:{operation}", self.meta.region_name, parameters):
            return super()._make_api_call(operation, parameters)  # type: ignore[misc]


class Clients:
    """One botocore session. Not thread-safe, though the clients that it makes are."""

    def __init__(self, profile: str | None) -> None:
        self._answered: set[str] = set()
        self._session = botocore.session.Session(profile=profile)
        self._session.register("creating-client-class", lambda base_classes, **_: base_classes.insert(0, _Translating))

    def default_region(self) -> str | None:
        """boto3's own, or else AWS_REGION, which the AWS CLI and CI systems use and boto3 does not read."""
        with translated("reading the AWS settings"):
            found = self._session.get_config_variable("region")
        other = os.environ.get("AWS_REGION")
        if found and other and found != other:
            source = "AWS_DEFAULT_REGION" if os.environ.get("AWS_DEFAULT_REGION") else "the AWS profile"
            log.warning("AWS_REGION is %s, but launch uses %s, from %s. Pass --region to choose.", other, found, source)
        return found or other

    def create(self, service: str, region: str) -> Any:
        with translated(service, region):
            loader = self._session.get_component("data_loader")
            if _MODELS not in loader.search_paths:
                loader.search_paths.append(_MODELS)
                loader.file_loader = ModelFiles()
            attempts = self._session.get_config_variable("max_attempts") or _ATTEMPTS
            config = Config(
                retries={"mode": "standard", "total_max_attempts": attempts},
                connect_timeout=5,
                max_pool_connections=_CONNECTIONS,
            )
            try:
                client = self._session.create_client(service, region_name=region, config=config)
            except botocore.exceptions.BotoCoreError:
                raise
            except ValueError as error:
                raise NoAccess(f"{error}. Check AWS_ENDPOINT_URL and the region.") from error
        event = f"needs-retry.{client.meta.service_model.service_id.hyphenize()}"
        client.meta.events.register_first(event, self._give_up_early)
        return client

    def _give_up_early(
        self, endpoint: Any, attempts: int, response: Any, caught_exception: Exception | None, **_: Any
    ) -> bool | None:
        """Patience is for an endpoint that has answered before, with valid credentials. False ends the retries."""
        if caught_exception:
            hopeless = endpoint.host not in self._answered
        else:
            self._answered.add(endpoint.host)
            # botocore retries these too. Credentials that can renew themselves have done so by the second attempt.
            hopeless = response[1].get("Error", {}).get("Code") in EXPIRED
        return False if hopeless and attempts >= _HOPELESS_ATTEMPTS else None
