"""Mixed precision."""

from __future__ import annotations

import torch

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dtype_named(name: str | torch.dtype, what: str) -> torch.dtype:
    dtype = _DTYPES.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"{what} is {name!r}. Use one of {', '.join(_DTYPES)}.")
    return dtype


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self._dtype = dtype_named(name, "precision")
        self._device_type = device.type
        self.scaler = torch.amp.GradScaler(device.type) if self._dtype == torch.float16 else None

    def autocast(self) -> torch.autocast:
        if self._dtype == torch.float32:
            return torch.autocast(self._device_type, enabled=False)
        return torch.autocast(self._device_type, self._dtype)
