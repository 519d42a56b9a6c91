"""Calls whose answer is welcome, but which nobody should have to wait for."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from launcher.aws.account import Account

_Value = TypeVar("_Value")


def side_by_side(calls: Mapping[str, Callable[[], _Value]], seconds: float) -> dict[str, Future[_Value]]:
    """Starts every call at once, and returns when all are done or the time is up."""

    def run(call: Callable[[], _Value], future: Future[_Value]) -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    futures: dict[str, Future[_Value]] = {name: Future() for name in calls}
    for name, call in calls.items():
        # Not an executor: its threads would hold up the exit while a call hangs.
        threading.Thread(target=run, args=(call, futures[name]), daemon=True).start()
    wait(futures.values(), seconds)
    return futures


def impatient_client(account: Account, service: str, region: str | None = None) -> Any:
    """A client that still backs off when throttled, but takes a server error for an answer."""
    client = account.client(service, region)
    event = f"needs-retry.{client.meta.service_model.service_id.hyphenize()}"
    client.meta.events.register_first(event, _not_after_a_server_error, unique_id="launch-impatient")
    return client


def _not_after_a_server_error(response: Any, **_: Any) -> bool | None:
    """False ends the retries; None leaves the decision to botocore."""
    return False if response and response[0].status_code >= 500 else None
