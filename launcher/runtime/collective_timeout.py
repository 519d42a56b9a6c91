"""How long a rank waits for its peers in one collective."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.contract.record import Settings

TIMEOUT_VARIABLE = "LAUNCH_COLLECTIVE_SECONDS"
# gloo's own, so that a wait which passes on CPUs passes on GPUs too. NCCL's is 10 minutes.
USUAL_SECONDS = 1800
_LEAST_WHEN_WATCHED = 7200
_STALLS = 4


def seconds_for(settings: Settings) -> int:
    """The watchdog can tell a hang from one rank's long evaluation, so with it this limit is only a backstop."""
    if not (settings.stall_seconds or settings.stall_auto):
        return USUAL_SECONDS
    # torch counts nanoseconds in 64 bits.
    return round(min(max(_STALLS * (settings.stall_seconds or 0), _LEAST_WHEN_WATCHED), 365 * 86400))


def collective_timeout() -> timedelta:
    return timedelta(seconds=float(os.environ.get(TIMEOUT_VARIABLE, USUAL_SECONDS)))


def make_default(constants: Any) -> None:
    """`constants` is torch.distributed's module, before anything has imported from it."""
    constants.default_pg_timeout = collective_timeout()
    if getattr(constants, "default_pg_nccl_timeout", None):
        constants.default_pg_nccl_timeout = collective_timeout()
