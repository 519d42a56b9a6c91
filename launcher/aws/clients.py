"""botocore clients that retry sensibly and raise only launch's errors."""

from __future__ import annotations

from typing import Any

import botocore.exceptions
import botocore.session
from botocore.config import Config

from launcher.aws.errors import NoAccess, translated

# About a minute of backing off, which outlasts a burst of throttling or a laptop's change of network.
_ATTEMPTS = 10
_ATTEMPTS_BEFORE_ANY_ANSWER = 2
CONNECTIONS = 32


class _Translating:
    """A base of each client's class, so that paginators and transfers are covered too."""

    meta: Any

    def _make_api_call(self, operation: str, parameters: dict[str, Any]) -> Any:
        with translated(f"{self.meta.service_model.signing_name}:{operation}", self.meta.region_name, parameters):
            return super()._make_api_call(operation, parameters)  # type: ignore[misc]


class Clients:
    """One botocore session. Not thread-safe, though the clients that it makes are."""

    def __init__(self, profile: str | None) -> None:
        self._answered: set[str] = set()
        self._session = botocore.session.Session(profile=profile)
        self._session.register("creating-client-class", lambda base_classes, **_: base_classes.insert(0, _Translating))
        self._session.register("needs-retry", self._give_up_on_a_dead_endpoint)

    def default_region(self) -> str | None:
        with translated("reading the AWS settings"):
            return self._session.get_config_variable("region")

    def create(self, service: str, region: str) -> Any:
        with translated(service, region):
            attempts = self._session.get_config_variable("max_attempts") or _ATTEMPTS
            config = Config(
                retries={"mode": "standard", "total_max_attempts": attempts},
                connect_timeout=5,
                max_pool_connections=CONNECTIONS,
            )
            try:
                return self._session.create_client(service, region_name=region, config=config)
            except botocore.exceptions.BotoCoreError:
                raise
            except ValueError as error:
                raise NoAccess(f"{error}. Check AWS_ENDPOINT_URL and the region.") from error

    def _give_up_on_a_dead_endpoint(
        self, endpoint: Any, attempts: int, caught_exception: Exception | None, **_: Any
    ) -> None:
        """Patience is for an endpoint that has answered before; a wrong one is reported at once."""
        if caught_exception is None:
            self._answered.add(endpoint.host)
        elif endpoint.host not in self._answered and attempts >= _ATTEMPTS_BEFORE_ANY_ANSWER:
            raise caught_exception
