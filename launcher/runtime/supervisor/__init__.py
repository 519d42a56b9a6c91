"""The container's entrypoint: it prepares one host, runs its ranks, and says how they ended."""

from __future__ import annotations

import sys


def main() -> int:
    """Runs the job that /opt/ml describes. Returns the container's exit code."""
    # The user's folder comes first on the path, where a file such as select.py would replace a standard module.
    sys.path.append(sys.path.pop(0))
    # Imported here because every rank imports this package too, on its way to the shim.
    from launcher.runtime.supervisor.lifecycle import supervise

    return supervise()
