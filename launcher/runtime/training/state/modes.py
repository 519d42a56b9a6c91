"""Which parameters are frozen and which layers are in eval mode. No state dict says so."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn


class Modes:
    """Only what training has switched is saved, so what the script sets up otherwise on a resume takes effect."""

    def __init__(self, models: Mapping[str, nn.Module], parameters: Mapping[str, nn.Parameter]) -> None:
        layers = {f"{name}/{key}": layer for name, model in models.items() for key, layer in model.named_modules()}
        self._owners: dict[str, Mapping[str, Any]] = {"requires_grad": parameters, "training": layers}
        self._setup = {
            (flag, path): getattr(owner, flag)
            for flag, owners in self._owners.items()
            for path, owner in owners.items()
        }

    def switched(self) -> dict[str, dict[str, bool]]:
        found: dict[str, dict[str, bool]] = {}
        for (flag, path), at_first in self._setup.items():
            if (now := getattr(self._owners[flag][path], flag)) != at_first:
                found.setdefault(flag, {})[path] = now
        return found

    def restore(self, switched: Mapping[str, Mapping[str, bool]]) -> None:
        for flag, values in switched.items():
            for path in values.keys() & self._owners[flag].keys():
                setattr(self._owners[flag][path], flag, values[path])
