"""What training changes in a PEFT model beside its adapter. PEFT saves the adapter alone."""

from __future__ import annotations

from typing import Any

import torch

from launcher.runtime.frameworks.saying import say_once
from launcher.runtime.training.fingerprint import fingerprints


class BesideAdapter:
    """Such as norms that the script has unfrozen, a prompt's encoder, and batch norm's statistics."""

    def __init__(self, model: Any, *, sharded: bool) -> None:
        self._model, self._adapters = model, set(getattr(model, "peft_config", ()))
        self._names: set[str] = set()
        if sharded and self._adapters and (names := self._trained()):
            say_once(f"Warning: a sharded PEFT model's checkpoints may hold only its adapter, and not {min(names)}.")
        self._in_use = bool(self._adapters) and not sharded
        self._buffers = fingerprints(model.named_buffers()) if self._in_use else {}

    def taken(self) -> dict[str, torch.Tensor]:
        if not self._in_use:
            return {}
        now = fingerprints(self._model.named_buffers())
        self._names |= self._trained() | {name for name in now if now[name] != self._buffers.get(name)}
        return {name: each for name, each in self._model.state_dict().items() if name in self._names}

    def put_back(self, saved: dict[str, torch.Tensor]) -> None:
        self._names |= saved.keys()
        if saved:
            self._model.load_state_dict(saved, strict=False)

    def _trained(self) -> set[str]:
        trained = (name for name, each in self._model.named_parameters() if each.requires_grad)
        return {
            name for name in trained if name.startswith("prompt_encoder.") or not self._adapters & {*name.split(".")}
        }
