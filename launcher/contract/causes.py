"""Tells the failure that caused the rest from the knock-on errors, alike in a container and in `launch why`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from launcher.contract.events import Failure

# Both must match: a download that loses its connection is the script's own error.
_COLLECTIVE_LAYER = re.compile(r"gloo|nccl|c10d|TCPStore|Dist(Network|Backend|Store)Error", re.IGNORECASE)
_LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Connection (was likely )?(closed|reset|refused)|Broken pipe|Read error|"
    r"remote process exited|ncclRemoteError|communicator was aborted|Timed out|operation timeout|Failed to recv",
    re.IGNORECASE,
)


def lost_a_peer(text: str) -> bool:
    return bool(_COLLECTIVE_LAYER.search(text) and _LOST_PEER.search(text))


def root_cause(failures: Iterable[Failure]) -> Failure:
    """The earliest real error. Failing that, the loss of a host says more than the errors that it caused."""
    return min(failures, key=lambda each: (each.knock_on, each.knock_on and each.rank is not None, each.time))
