"""A state dict as JSON with its tensors set apart, so that loading one never runs code.

Scalars and lists stand for themselves. Every other value is an object whose `kind` says how to rebuild it.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from launcher.contract.manifest import CheckpointError
from launcher.runtime.checkpoints.tensors.tensorfile import DTYPE_NAMES

Node = dict[str, Any]

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set}


def encode(value: Any, path: str, set_apart: Callable[[str, torch.Tensor], Node]) -> Any:
    """`set_apart` takes each tensor with its path, and gives the node that stands for it."""

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{path}/{index}", set_apart) for index, item in enumerate(items)]

    if isinstance(value, torch.Tensor) and value.dtype in DTYPE_NAMES and value.layout == torch.strided:
        return set_apart(path, value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = value.shape if isinstance(value, np.ndarray) else None
        return {"kind": "numpy", "dtype": value.dtype.str, "shape": shape, "bytes": set_apart(path, raw)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, Mapping):
        items = [
            [encode(key, path, set_apart), encode(item, f"{path}/{key}", set_apart)] for key, item in value.items()
        ]
        node = {"kind": "counter" if isinstance(value, Counter) else "dict", "items": items}
        # Modules read the version of their own state from this attribute.
        return {**node, "metadata": value._metadata} if hasattr(value, "_metadata") else node  # noqa: SLF001 (torch has no public name for it)
    if isinstance(value, deque):
        return {"kind": "deque", "items": each(value), "maxlen": value.maxlen}
    if isinstance(value, bytes):
        return {"kind": "bytes", "hex": value.hex()}
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return {"kind": kind, "items": each(value)}
    what = f"{value.layout} {value.dtype} tensor" if isinstance(value, torch.Tensor) else type(value).__name__
    raise CheckpointError(
        f"state {path} is a {what}, which a checkpoint cannot hold because it stores no code. "
        "Have state_dict() return dense tensors, arrays, numbers, text, and lists or dicts of those."
    )


def decode(node: Any, fetch: Callable[[Node], torch.Tensor]) -> Any:
    """`fetch` gives the tensor for a node that `set_apart` made."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    kind, items = node["kind"], decode(node.get("items"), fetch)
    if kind == "dict" and "metadata" in node:
        versioned: Any = OrderedDict(items)
        versioned._metadata = node["metadata"]  # noqa: SLF001 (load_state_dict reads it by this name)
        return versioned
    if kind == "dict":
        return dict(items)
    if kind == "counter":
        return Counter(dict(items))
    if kind == "deque":
        return deque(items, node["maxlen"])
    if kind == "bytes":
        return bytes.fromhex(node["hex"])
    if kind == "numpy":
        array = fetch(node["bytes"]).numpy().view(node["dtype"])
        return array[0] if node["shape"] is None else array.reshape(node["shape"])
    return _COLLECTIONS[kind](items) if kind in _COLLECTIONS else fetch(node)
