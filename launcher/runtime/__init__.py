"""What a training script imports: `from launcher import runtime`.

The supervisor and the client import this package too, and neither may load torch, so the names load on first use.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.runtime.checkpoints.manifest import CheckpointError
    from launcher.runtime.training.best import Best
    from launcher.runtime.training.finite import NonFiniteLoss
    from launcher.runtime.training.job import Job
    from launcher.runtime.training.schedule import Schedule, cosine, step_decay
    from launcher.runtime.training.start import init
    from launcher.runtime.training.step import Step

__all__ = ["Best", "CheckpointError", "Job", "NonFiniteLoss", "Schedule", "Step", "cosine", "init", "step_decay"]

_MODULES = {
    "Best": "training.best",
    "CheckpointError": "checkpoints.manifest",
    "Job": "training.job",
    "NonFiniteLoss": "training.finite",
    "Schedule": "training.schedule",
    "Step": "training.step",
    "cosine": "training.schedule",
    "init": "training.start",
    "step_decay": "training.schedule",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
