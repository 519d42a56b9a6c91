"""The input channels, from SageMaker's variables."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from launcher.contract.layout import HIDDEN_CHANNELS

_PREFIX = "SM_CHANNEL_"
_SHARDED = "ShardedByS3Key"


def find(env: Mapping[str, str]) -> dict[str, Path]:
    """A variable has its channel's name in capitals. Outside a job, SM_CHANNEL_TRAIN alone makes `train`."""
    spellings = {name.upper(): name for name in json.loads(env.get("SM_CHANNELS", "[]"))}
    folders = {key.removeprefix(_PREFIX): Path(value) for key, value in env.items() if key.startswith(_PREFIX)}
    channels = {spellings.get(key, key.lower()): folder for key, folder in sorted(folders.items())}
    return {name: folder for name, folder in channels.items() if name not in HIDDEN_CHANNELS}


def sharded(env: Mapping[str, str]) -> list[bool]:
    """For each channel, whether SageMaker gave each host only a part of its files."""
    return list(_is_sharded(env).values())


def sharded_folders(env: Mapping[str, str]) -> list[Path]:
    is_sharded = _is_sharded(env)
    return [path for name, path in find(env).items() if is_sharded.get(name)]


def _is_sharded(env: Mapping[str, str]) -> dict[str, bool]:
    config = json.loads(env.get("SM_INPUT_DATA_CONFIG", "{}"))
    return {
        name: each.get("S3DistributionType") == _SHARDED for name, each in config.items() if name not in HIDDEN_CHANNELS
    }
