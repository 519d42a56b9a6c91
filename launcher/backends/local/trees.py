"""Each host's /opt/ml tree: what SageMaker puts there at the start, and takes from it at the end."""

import filecmp
import json
import logging
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.backends.local.folder import JobFolder
from launcher.contract.layout import Layout
from launcher.contract.storage import replacing

logger = logging.getLogger(__name__)


def make_tree(tree: Layout, request: dict[str, Any], resource_config: dict[str, Any]) -> None:
    for folder in (tree.config, tree.input / "data", tree.model, tree.output_data, tree.checkpoints):
        folder.mkdir(parents=True)
    # An image may run as any user. The job's scratch folder, above, keeps other people out.
    for folder in (tree.root, tree.model, tree.output, tree.output_data, tree.checkpoints):
        folder.chmod(0o777)
    channels = {channel["ChannelName"]: _channel_config(channel, request) for channel in request["InputDataConfig"]}
    tree.hyperparameters.write_text(json.dumps(request["HyperParameters"]))
    tree.input_config.write_text(json.dumps(channels))
    tree.resource_config.write_text(json.dumps(resource_config))
    if checkpoints := request.get("CheckpointConfig"):
        tree.checkpoint_config.write_text(
            json.dumps({"LocalPath": checkpoints.get("LocalPath", "/opt/ml/checkpoints")})
        )


def resource_config(host: str, hosts: list[str], instance_type: str, interface: str) -> dict[str, Any]:
    group = "homogeneousCluster"
    return {
        "current_host": host,
        "current_instance_type": instance_type,
        "current_group_name": group,
        "hosts": sorted(hosts),
        "instance_groups": [{"instance_group_name": group, "instance_type": instance_type, "hosts": sorted(hosts)}],
        "network_interface_name": interface,
    }


def _channel_config(channel: dict[str, Any], request: dict[str, Any]) -> dict[str, str]:
    return {
        "TrainingInputMode": channel.get("InputMode", request["AlgorithmSpecification"]["TrainingInputMode"]),
        "S3DistributionType": channel["DataSource"]["S3DataSource"].get("S3DataDistributionType", "FullyReplicated"),
        "RecordWrapperType": "None",
    }


def pack_artifacts(folder: JobFolder) -> None:
    """Merges the hosts' model folders into one archive, and their output into another. Empty ones make none."""
    trees = [Layout(root) for root in sorted(folder.hosts.glob("*"))]
    _pack([tree.model for tree in trees], folder.artifact("model"))
    _pack([tree.output_data for tree in trees], folder.artifact("output"))


def _pack(folders: list[Path], archive: Path) -> None:
    members: dict[Path, Path] = {}
    clashes = []
    for folder in folders:
        for path in _walk(folder):
            name = path.relative_to(folder)
            first = members.setdefault(name, path)
            if first != path and path.is_file() and not filecmp.cmp(first, path, shallow=False):
                clashes.append(name)
    if clashes:
        logger.warning(
            "several hosts wrote %s, with different contents, and %s keeps the first host's. On SageMaker any host's "
            "may win: write it on one host, or put the host's name in it.",
            clashes[0],
            archive.name,
        )
    if members:
        # Weights hardly compress, so a higher level would only cost time.
        with replacing(archive) as unfinished, tarfile.open(unfinished, "w:gz", compresslevel=1) as packed:
            for name, path in members.items():
                packed.add(path, name, recursive=False)


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in sorted(folders + files))


def wipe(folder: Path) -> None:
    """Removes links and never what they point to, so inputs are safe."""
    if not folder.exists():
        return
    for path in _walk(folder):
        # A script may leave read-only folders behind, as unpacked archives and module caches do.
        if not path.is_symlink() and path.is_dir() and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            path.chmod(0o700)
    shutil.rmtree(folder)
