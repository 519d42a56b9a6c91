"""Where this job's checkpoints go."""

from __future__ import annotations

import json
import os
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from launcher.contract.layout import DEFAULT_ROOT, Layout
from launcher.contract.manifest import CheckpointError
from launcher.contract.record import CheckpointSettings, JobRecord
from launcher.contract.storage import FolderStore, Store
from launcher.runtime.job_store import open_job_store
from launcher.runtime.restarted import Restarted
from launcher.runtime.signals import signals_folder

FOLDER_VARIABLE = "LAUNCH_CHECKPOINT_DIR"


@dataclass(frozen=True)
class Place:
    folder: Path  # on this host
    remote: Store | None  # with `sync: direct`, where the runtime uploads to
    mirrored: bool  # SageMaker's agent copies the folder to S3, late and in any order
    settings: CheckpointSettings
    run: str | None = None
    volume_gb: int | None = None
    may_restart: bool = False
    restarted: Restarted | None = None
    staging: Path | None = None  # where files wait for their upload, if not in `folder`

    @property
    def store(self) -> Store:
        return self.remote or FolderStore(self.folder)

    @property
    def scratch(self) -> Path:
        return self.staging or self.folder

    @property
    def files(self) -> Path:
        """Where checkpoints are written and read on this host."""
        return self.scratch / "in-transit" if self.remote else self.folder

    def workspace(self, token: str, host: int) -> Path:
        """A folder of this host's that is neither stored nor mirrored. It is not yet made."""
        return (signals_folder() or Path(tempfile.gettempdir())) / f"launch-{token}-{host}"

    def __str__(self) -> str:
        return self.remote.uri if self.remote else str(self.folder)


def find_place(layout: Layout, record: JobRecord | None) -> Place | None:
    """None where nothing names a place, as under plain python."""
    agents, named = _agents_folder(layout), os.environ.get(FOLDER_VARIABLE)
    folder = Path(named).absolute() if named else agents
    if record is None:
        return Place(folder, None, folder == agents, CheckpointSettings()) if folder else None
    settings, remote = record.settings.checkpoints, None
    if settings.sync == "direct" and settings.uri:
        remote = open_job_store(record, settings.uri)
    elif named and folder != (agents or layout.checkpoints):
        raise CheckpointError(
            f"{FOLDER_VARIABLE} is {named}, which SageMaker does not upload, so every checkpoint would be lost. "
            "Remove the variable, or set checkpoints.sync to direct."
        )
    staging = _in_tmp(layout, record) if remote and remote.uri.startswith("s3://") and not folder else None
    folder = folder or layout.checkpoints
    volume_gb, may_restart = record.settings.volume_gb, record.settings.restarts > 0
    restarted = Restarted.current()
    return Place(folder, remote, remote is None, settings, record.run, volume_gb, may_restart, restarted, staging)


def _in_tmp(layout: Layout, record: JobRecord) -> Path:
    """AWS promises room in /tmp, and in /opt/ml/checkpoints only to a job that has it mirrored."""
    if signals := signals_folder():
        return signals.parent / "checkpoints"  # the supervisor's folder, which it removes
    return Path(tempfile.gettempdir(), f"launch-{record.name}-{zlib.crc32(bytes(layout.root)):08x}")


def _agents_folder(layout: Layout) -> Path | None:
    if not layout.checkpoint_config.exists():
        return None
    path = Path(json.loads(layout.checkpoint_config.read_bytes()).get("LocalPath") or layout.checkpoints)
    return layout.root / path.relative_to(DEFAULT_ROOT) if path.is_relative_to(DEFAULT_ROOT) else path
