"""Initial weights from a file, a folder, a job's model.tar.gz or S3. No format here can run code."""

from __future__ import annotations

import gzip
import pickle
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import nn

from launcher.contract.storage import open_store
from launcher.runtime.checkpoints.tensors.compound import is_sharded
from launcher.runtime.checkpoints.tensors.tensorfile import TensorFile
from launcher.runtime.training.models import unwrap
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.seeds import undisturbed
from launcher.runtime.training.state_dicts import differences, misfits

UNUSABLE = (OSError, ValueError)  # what load_weights raises for a source that is gone, damaged or does not fit
_USUAL_NAMES = ("model.pt", "model.safetensors", "model.tar.gz")
_ARCHIVES = (".tar.gz", ".tgz")
_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".safetensors", *_ARCHIVES)
_BLOCK_BYTES = 2**20


def load_weights(model: nn.Module, source: str, peers: Peers, say: Callable[[str], None], *, strict: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="launch-weights-") as scratch:
        # One rank of each host downloads and unpacks.
        path = _together(peers, lambda: _fetch(source, Path(scratch)) if peers.leads_host else None)[
            peers.neighbours[0]
        ]
        _together(peers, lambda: _assign(unwrap(model), _read(path, source), source, say, strict=strict))


def _together(peers: Peers, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result. If the weights are unusable on any, all raise, so that all can go on without them."""
    try:
        result = work()
    except UNUSABLE as error:
        peers.gather(error)
        raise
    results = peers.gather(result)
    for each in results:
        if isinstance(each, UNUSABLE):
            raise each
    return results


def _fetch(source: str, scratch: Path) -> Path:
    path = Path(source)
    if source.startswith("s3://"):
        prefix, _, key = source.rpartition("/") if source.endswith(_SUFFIXES) else (source, "", "")
        store = open_store(prefix)
        key = key or _choose((entry.key for entry in store.list()), source)
        path = scratch / PurePosixPath(key).name
        # boto3 draws a temporary name from `random`, which would put this rank out of step with the others.
        with undisturbed():
            store.download(key, path)
    elif path.is_dir():
        path /= _choose((entry.key for entry in open_store(path.absolute().as_uri()).list()), source)
    elif not path.exists():
        raise FileNotFoundError(f"there are no weights at {source}: no such file or folder.")
    if not path.name.endswith(_ARCHIVES):
        return path
    try:
        with tarfile.open(path) as archive:
            name = _choose((member.name for member in archive if not member.isdir()), source)
            # gzip checks its checksum only at the very end, where tarfile does not go.
            while archive.fileobj.read(_BLOCK_BYTES):
                pass
            # tarfile follows a link to another member, and raises KeyError for one that leads out.
            path = scratch / f"unpacked-{PurePosixPath(name).name}"
            with archive.extractfile(name) as packed, path.open("wb") as file:  # type: ignore[union-attr]
                shutil.copyfileobj(packed, file)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, KeyError) as error:
        raise ValueError(f"{source} is not a whole tar archive: {error}") from error
    return path


def _choose(names: Iterable[str], source: str) -> str:
    candidates = [name for name in names if name.endswith(_SUFFIXES)]
    for usual in _USUAL_NAMES:
        if matches := [name for name in candidates if PurePosixPath(name).name == usual]:
            candidates = matches
            break
    if not candidates:
        raise FileNotFoundError(f"{source} holds no weights: no file ends in {', '.join(_SUFFIXES)}.")
    if len(candidates) > 1:
        raise ValueError(f"{source} holds several sets of weights ({', '.join(candidates[:5])}). Name one.")
    return candidates[0]


def _read(path: Path, source: str) -> Mapping[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return dict(TensorFile(path))
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError) as error:
        raise ValueError(
            f"{source} is damaged, or holds more than tensors and plain values. Save the model's state_dict() alone."
        ) from error
    if not isinstance(weights, Mapping):
        raise ValueError(f"{source} holds a {type(weights).__name__}, not a state dict.")
    return next((weights[key] for key in ("state_dict", "model") if isinstance(weights.get(key), Mapping)), weights)


def _assign(
    model: nn.Module, weights: Mapping[str, Any], source: str, say: Callable[[str], None], strict: bool
) -> None:
    own = model.state_dict()
    weights = {
        name
        if name in own
        else name.removeprefix("_orig_mod.").removeprefix("module.").removeprefix("_orig_mod."): value
        for name, value in weights.items()
    }
    # Batch norm has not always counted its batches.
    weights = {name: value for name, value in own.items() if name.endswith("num_batches_tracked")} | weights
    left_out = misfits(own, weights)
    fitting = {name: _like(own[name], value) for name, value in weights.items() if name not in left_out}
    if left_out and (strict or all(name.endswith("num_batches_tracked") for name in fitting)):
        raise ValueError(f"the weights in {source} do not fit the model: {differences(own, weights)}.")
    model.load_state_dict(fitting, strict=False)
    say(
        f"Loaded {len(fitting)} tensors from {source}."
        + (f" Left out: {differences(own, weights)}." if left_out else "")
    )


def _like(own: Any, value: Any) -> Any:
    if not is_sharded(own):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, own.device_mesh, own.placements, src_data_rank=None)
