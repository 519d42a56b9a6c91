"""Names an object as the script does."""

from __future__ import annotations

import inspect
from typing import Any


def variable_for(value: Any) -> str | None:
    """Looks in the script's functions that are running, and in their modules."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("launcher", "torch", "contextlib"):
            for name, each in (*frame.f_locals.items(), *frame.f_globals.items()):
                if each is value:
                    return name
    return None


def describe(value: Any) -> str:
    kind, variable = type(value).__name__, variable_for(value)
    return f"`{variable}` ({kind})" if variable else f"an object of the class {kind}"
