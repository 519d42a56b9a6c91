"""Which variables can change what pip installs."""

from __future__ import annotations

import re
from collections.abc import Mapping

_NAMED = re.compile(r"\$\{([A-Z0-9_]+)\}")  # the only form that pip expands


def read_by_pip(variables: Mapping[str, str], requirements: str) -> dict[str, str]:
    """Its own settings, as each of its options has a variable, and the `${NAME}` of the requirements."""
    named = _NAMED.findall(requirements)
    return {name: value for name, value in variables.items() if name.startswith("PIP_") or name in named}
