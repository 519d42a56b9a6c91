"""torchrun, with a quicker start."""

from __future__ import annotations

import gc
from importlib import import_module
from types import ModuleType


def imported() -> ModuleType:
    """A tenth of the import's time would go into searching torch's objects for cycles. They all live to the end."""
    gc.disable()
    # By name, since the supervisor imports this module too and must not load torch.
    torchrun = import_module("torch.distributed.run")
    gc.freeze()
    gc.enable()
    return torchrun


if __name__ == "__main__":
    imported().main()
