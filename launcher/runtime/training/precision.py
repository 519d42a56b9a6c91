"""The names of the precisions that a script may ask for."""

from __future__ import annotations

import torch

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dtype_named(name: str | torch.dtype, what: str) -> torch.dtype:
    dtype = _DTYPES.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"{what} is {name!r}. Use one of {', '.join(_DTYPES)}.")
    return dtype
