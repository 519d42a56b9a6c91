"""Brings a request's input channels to the hosts."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from launcher.aws.account import Account
from launcher.aws.errors import translated
from launcher.contract.layout import Layout
from launcher.contract.storage import path_of, split_s3
from launcher.errors import UsageError
from launcher.packaging.contents import list_files, walk

logger = logging.getLogger(__name__)

# Up to this size each host gets a copy of its own, which it may change as it could on SageMaker.
COPIED_BYTES = 256 * 2**20
COPIED_FILES = 2000

_PARALLEL_DOWNLOADS = 8
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Channel:
    name: str
    source: Path  # a folder or a file on this machine
    sharded: bool
    copied: bool


def fetch_channels(request: Mapping[str, Any], downloads: Path, account: Account) -> list[Channel]:
    """Downloads the channels that are in S3."""
    channels = []
    for channel in request["InputDataConfig"]:
        name, data = channel["ChannelName"], channel["DataSource"]["S3DataSource"]
        if data["S3Uri"].startswith("s3://"):
            source = downloads / name
            with translated("s3:GetObject"):
                _download(account.client("s3"), name, data["S3Uri"], source)
        else:
            source = path_of(data["S3Uri"])
            if not source.exists():
                raise UsageError(f"inputs.{name}: {source} does not exist. Give another path with --set.")
        sharded = data.get("S3DataDistributionType") == "ShardedByS3Key"
        channels.append(Channel(name, source, sharded, copied=_is_small(source)))
    return channels


def deliver(channel: Channel, trees: list[Layout], link: Callable[[Layout, Path, Path], None]) -> None:
    """Fills the channel's folder on each host. `link(tree, source, place)` shows a file or folder without copying."""
    if not (channel.copied or channel.sharded) and channel.source.is_dir():
        for tree in trees:
            link(tree, channel.source, tree.channel(channel.name))
        return
    files = list_files(channel.source)
    for index, tree in enumerate(trees):
        folder = tree.channel(channel.name)
        folder.mkdir()
        for file in files[index :: len(trees)] if channel.sharded else files:
            place = folder / file.name
            place.parent.mkdir(parents=True, exist_ok=True)
            if channel.copied:
                shutil.copyfile(file.path, place)
            else:
                link(tree, Path(file.path), place)


def _is_small(source: Path) -> bool:
    """Stops counting at the limit, so that a million files cost no more than a few."""
    if not source.is_dir():
        return source.stat().st_size <= COPIED_BYTES
    files = list(islice(walk(str(source)), COPIED_FILES + 1))
    return len(files) <= COPIED_FILES and sum(file.size for file in files) <= COPIED_BYTES


def _download(client: Any, channel: str, uri: str, folder: Path) -> None:
    bucket, prefix = split_s3(uri)
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    items = [item for page in pages for item in page.get("Contents", []) if not item["Key"].endswith("/")]
    keys = [item["Key"] for item in items]
    if not keys:
        raise UsageError(f"inputs.{channel}: nothing is stored under {uri}. Check the bucket and the prefix.")
    names = {key: _file_name(key, prefix) for key in keys}
    if outside := [key for key, name in names.items() if ".." in name.parts]:
        raise UsageError(f"inputs.{channel}: the key {outside[0]} would leave the channel's folder. Rename it.")
    megabytes = sum(item["Size"] for item in items) / 1e6
    logger.info("inputs.%s: downloading %s MB from %s.", channel, f"{megabytes:,.1f}", uri)

    def download(key: str) -> None:
        path = folder / names[key]
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(client.get_object(Bucket=bucket, Key=key)["Body"], file, _CHUNK_BYTES)

    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
    try:
        list(pool.map(download, keys))
    finally:
        pool.shutdown(cancel_futures=True)


def _file_name(key: str, prefix: str) -> PurePosixPath:
    """A prefix is matched as text, so it may name a folder, one object, or the start of several names."""
    folder = prefix if key.startswith(prefix.rstrip("/") + "/") else prefix.rpartition("/")[0]
    return PurePosixPath(key.removeprefix(folder).lstrip("/"))
