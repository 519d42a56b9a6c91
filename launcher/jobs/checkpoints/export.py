"""Puts a stored checkpoint on this machine: where the user asks, or in LAUNCH_HOME as another job's input."""

import hashlib
import logging
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from launcher.contract.folders import check_room
from launcher.contract.manifest import LISTING_FILE, MEASURES_FILE, Manifest, is_pooled
from launcher.contract.position import OWN_FOLDER, POSITION_FILE
from launcher.contract.snapshot_files import STATE_FILE, TENSOR_FILE
from launcher.contract.storage import Store
from launcher.home import home
from launcher.jobs.artifacts import IGNORE_FILE, make_results_folder
from launcher.jobs.checkpoints.choice import Which, use_checkpoint
from launcher.jobs.checkpoints.folder import FetchedFolder
from launcher.jobs.checkpoints.source import CheckpointSource
from launcher.jobs.checkpoints.weights import write_modules
from launcher.units import format_size

log = logging.getLogger(__name__)

_QUIET_BYTES = 10**8


def copies_folder() -> Path:
    return home() / "checkpoint-inputs"


def fetch_checkpoint(job: str, store: Store, which: Which, parent: Path) -> tuple[Path, int]:
    """Returns `parent`/checkpoint, and the step that it now holds."""
    fetched, is_new = FetchedFolder(parent), not parent.exists()

    def fetch(name: str, manifest: Manifest) -> int:
        make_results_folder(parent)
        with fetched.locked():
            fetched.check_replaceable()
            fetched.replace(partial(_export, CheckpointSource(store, name, manifest)))
        return manifest.step

    try:
        return fetched.path, use_checkpoint(job, store, which, fetch)
    finally:
        with suppress(OSError):
            if is_new and os.listdir(parent) == [IGNORE_FILE]:
                shutil.rmtree(parent)


def copy_newest(job: str, store: Store) -> tuple[Path, int]:
    """A folder that never changes, whatever becomes of the checkpoint, and its step. Each is read only once."""

    def copy(name: str, manifest: Manifest) -> tuple[Path, int]:
        parent = copies_folder() / f"step-{manifest.step}-{hashlib.sha256(manifest.to_json()).hexdigest()[:16]}"
        parent.mkdir(parents=True, exist_ok=True)
        fetched = FetchedFolder(parent)
        with fetched.locked():
            if not fetched.is_intact():
                # The process engine cannot keep a script from writing to its inputs.
                shutil.rmtree(fetched.path, ignore_errors=True)
                fetched.replace(partial(_export, CheckpointSource(store, name, manifest)))
            # `launch clean` goes by this.
            os.utime(parent)
        return fetched.path, manifest.step

    return use_checkpoint(job, store, "last", copy)


def _export(source: CheckpointSource, folder: Path) -> None:
    manifest = source.manifest
    if manifest.size > _QUIET_BYTES:
        log.info("Reading the checkpoint at step %d, of %s.", manifest.step, format_size(manifest.size))
    if POSITION_FILE not in manifest.files and {STATE_FILE, TENSOR_FILE} <= set(manifest.names):
        write_modules(source, folder)
        return
    theirs = [
        file
        for file in manifest.names
        if not (file.startswith(f"{OWN_FOLDER}/") or is_pooled(file) or file in (LISTING_FILE, MEASURES_FILE))
    ]
    check_room(folder, sum(map(manifest.size_of, theirs)))
    source.side_by_side(partial(_copy, source, file, folder / file) for file in theirs)


def _copy(source: CheckpointSource, file: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as copy:
        copy.writelines(source.blocks(file))
