"""Tensors that are made of other tensors: sparse ones, and wrappers such as torchao's quantized ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from launcher.contract.manifest import CheckpointError


def is_sharded(tensor: Any) -> bool:
    """True of a DTensor. Importing that class takes longer than a small job's start."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    """This rank's shard, or the tensor itself."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(value: Any) -> Any:
    """All ranks' shards put together, for which every rank must call; or the value itself."""
    return value.full_tensor() if is_sharded(value) else value


def is_wrapper(tensor: torch.Tensor) -> bool:
    """A wrapper has a shape and a dtype, but no memory of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_sharded(tensor)


def parts_of(tensor: Any) -> dict[str, torch.Tensor]:
    """Empty for an ordinary tensor, and for a wrapper that does not say what it holds."""
    if tensor.layout == torch.sparse_coo:
        # Coalescing would change the order of later sums.
        return {"indices": tensor._indices(), "values": tensor._values()}  # noqa: SLF001 (the public ones need it)
    if is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__"):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {}


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def rewrap(name: str, parts: Mapping[str, torch.Tensor], context: Any, shape: list[int], stride: list[int]) -> Any:
    """Only a class that the script has loaded will do, so that a checkpoint can import nothing."""
    for kind in with_subclasses([torch.Tensor])[1:]:
        if class_name(kind) == name:
            return kind.__tensor_unflatten__(parts, context, torch.Size(shape), tuple(stride))
    raise CheckpointError(f"the checkpoint holds a {name}, and the script has not imported that class.")


def with_subclasses(kinds: list[Any]) -> list[Any]:
    """Extends the list by all that descend from those classes, each once."""
    seen = set(map(id, kinds))
    for kind in kinds:
        children: list[type] = type.__subclasses__(kind)
        for each in children:
            if id(each) not in seen:
                seen.add(id(each))
                kinds.append(each)
    return kinds
