"""Compares the tensors in two model folders, for `launch drill`. Runs wherever torch is, and unpickles no code.

python -m launcher.runtime.compare_weights FOLDER FOLDER prints one JSON object.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from launcher.runtime.checkpoints.tensors.tensorfile import TensorFile

_TORCH_STARTS = (b"PK", b"\x80\x02")  # a zip file, or the older format's pickle


def compare(one: Path, other: Path) -> dict[str, Any]:
    """`difference` is the largest absolute one; `scaled` is that divided by the tensor's largest value, if above 1."""
    found: dict[str, Any] = {"tensors": 0, "difference": 0.0, "scaled": 0.0, "worst": None, "unread": []}
    files = {path.relative_to(folder) for folder in (one, other) for path in folder.rglob("*") if path.is_file()}
    for file in sorted(files):
        try:
            these, those = _tensors(one / file), _tensors(other / file)
        except Exception:  # a refused or damaged pickle can raise anything
            found["unread"].append(str(file))
            continue
        for name in sorted({*these, *those}):
            difference, size = _difference(these.get(name), those.get(name))
            found["tensors"] += 1
            found["difference"] = max(found["difference"], difference)
            if difference / size > found["scaled"]:
                found.update(scaled=difference / size, worst=f"{file}: {name}" if name else str(file))
    return found


def _difference(one: torch.Tensor | None, other: torch.Tensor | None) -> tuple[float, float]:
    if one is None or other is None or one.shape != other.shape:
        return math.inf, 1.0
    if not one.numel():
        return 0.0, 1.0
    one, other = _as_doubles(one), _as_doubles(other)
    same = (one == other) | (one.isnan() & other.isnan())
    apart = (one - other).abs().nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(same, 0)
    return apart.max().item(), max(1.0, one.abs().nan_to_num(nan=0, posinf=0).max().item())


def _as_doubles(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return plain.to(torch.complex128 if plain.is_complex() else torch.float64)


def _tensors(path: Path) -> Mapping[str, torch.Tensor]:
    if not path.is_file():
        return {}
    if path.suffix == ".safetensors":
        return TensorFile(path)
    if path.suffix in (".npy", ".npz"):
        import numpy

        loaded = numpy.load(path, allow_pickle=False)
        arrays = {"": loaded} if path.suffix == ".npy" else loaded
        return {name: torch.from_numpy(array) for name, array in arrays.items() if array.dtype.kind in "biufc"}
    with path.open("rb") as file:
        if file.read(2) not in _TORCH_STARTS:
            return {}
    return dict(_leaves(torch.load(path, map_location="cpu", weights_only=True), ()))


def _leaves(value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(map(str, keys)), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*keys, key))


if __name__ == "__main__":
    print(json.dumps(compare(Path(sys.argv[1]), Path(sys.argv[2]))))
