"""Run a PyTorch training job on this machine or on Amazon SageMaker.

The names in `__all__` and `launcher.runtime` are the public API. Every other module is private and may change.
"""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from launcher.api import Job, find_job, run_local, submit
    from launcher.errors import LaunchError
    from launcher.workflows.estimator import to_estimator

__all__ = ["Job", "LaunchError", "find_job", "run_local", "submit", "to_estimator"]

# Loaded on first use, so that `launch --help` and a training script pay for none of them.
_HOMES = {"LaunchError": "errors", "to_estimator": "workflows.estimator"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(import_module(f"launcher.{_HOMES.get(name, 'api')}"), name)
