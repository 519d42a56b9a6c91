"""A state dict as JSON with its tensors set apart, so that loading one never runs code.

Scalars and lists stand for themselves. Every other value is an object whose `kind` says how to rebuild it.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from launcher.contract.manifest import CheckpointError
from launcher.runtime.checkpoints.tensors.compound import class_name, parts_of, rewrap
from launcher.runtime.checkpoints.tensors.tensorfile import DTYPE_NAMES, DTYPES

Node = dict[str, Any]

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set}
KINDS_OF_FORMAT_2 = {"sparse", "wrapper", "dtype"}


def encode(value: Any, path: str, set_apart: Callable[[str, torch.Tensor], Node]) -> Any:
    """`set_apart` takes each tensor with its path, and gives the node that stands for it."""

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{path}/{index}", set_apart) for index, item in enumerate(items)]

    if isinstance(value, torch.Tensor):
        if parts := parts_of(value):
            return _encode_compound(value, encode(parts, path, set_apart), path, set_apart)
        if value.dtype in DTYPE_NAMES and value.layout == torch.strided:
            return set_apart(path, value)
    if isinstance(value, torch.dtype) and value in DTYPE_NAMES:
        return {"kind": "dtype", "name": DTYPE_NAMES[value]}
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
        "Have state_dict() return tensors, arrays, numbers, text, and lists or dicts of those."
    )


def _encode_compound(tensor: Any, parts: Node, path: str, set_apart: Callable[[str, torch.Tensor], Node]) -> Node:
    if tensor.layout == torch.sparse_coo:
        return {"kind": "sparse", "items": parts, "shape": tensor.shape, "coalesced": tensor.is_coalesced()}
    node = {"kind": "wrapper", "items": parts, "class": class_name(type(tensor)), "path": path}
    node |= {"shape": tensor.shape, "stride": tensor.stride()}
    context = tensor.__tensor_flatten__()[1]
    if all(type(leaf) in (type(None), bool, int, float, str, torch.dtype) for _, leaf in leaves(context, path)):
        node["context"] = encode(context, path, set_apart)
    return node


def decode(node: Any, fetch: Callable[[Node], torch.Tensor], originals: Mapping[str, Any]) -> Any:
    """`fetch` gives the tensor for a node that `set_apart` made.

    A wrapper whose settings are objects takes them from the script's own tensor at its path, in `originals`.
    """
    if isinstance(node, list):
        return [decode(item, fetch, originals) for item in node]
    if not isinstance(node, dict):
        return node
    kind, items = node["kind"], decode(node.get("items"), fetch, originals)
    if kind == "sparse":
        indices, values, coalesced = items["indices"], items["values"], node["coalesced"]
        return torch.sparse_coo_tensor(indices, values, node["shape"], is_coalesced=coalesced, check_invariants=True)
    if kind == "wrapper":
        context = decode(node["context"], fetch, originals) if "context" in node else _context_of(node, originals)
        return rewrap(node["class"], items, context, node["shape"], node["stride"])
    if kind == "dtype":
        return DTYPES[node["name"]]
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


def _context_of(node: Node, originals: Mapping[str, Any]) -> Any:
    original: Any = originals.get(node["path"])
    if class_name(type(original)) != node["class"]:
        raise CheckpointError(
            f"state {node['path']} is a {node['class']} whose settings are objects, which a checkpoint cannot hold "
            "because it stores no code. Make the tensor before the loop, or have state_dict() return its parts."
        )
    return original.__tensor_flatten__()[1]


def nodes_in(node: Any) -> Iterator[Node]:
    """Every object in an encoded state."""
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from nodes_in(item)


def items_of(value: Any) -> list[tuple[Any, Any]] | None:
    """What a dict or a sequence holds, each under its key or place. None for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple | deque) else None


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value in a live state, with its path."""
    items = None if isinstance(value, torch.Tensor) else items_of(value)
    if items is None:
        yield path, value
    for key, item in items or ():
        yield from leaves(item, f"{path}/{key}")
