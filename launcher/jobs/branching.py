"""Copies one checkpoint into the store of a new run. The run that it comes from is only read."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from launcher.contract.catalog import survey
from launcher.contract.manifest import MICRO_BATCH_NOTE, CheckpointError, FileFacts, Manifest, manifest_key
from launcher.contract.storage import Store, side_by_side
from launcher.errors import LaunchError, UsageError
from launcher.jobs.job import TrainingJob
from launcher.units import format_size

log = logging.getLogger(__name__)

_PARALLEL_FILES = 8

# Copies the file with that key from the first store to the second, and says what the copy holds.
CopyFile = Callable[[str], FileFacts]


@dataclass(frozen=True)
class KeptCheckpoint:
    job: str  # as the user named it
    store: Store
    name: str
    manifest: Manifest

    @property
    def keys(self) -> list[str]:
        """All that a copy may consist of, in the order in which to delete it."""
        files = (self.manifest.key_of(self.name, file) for file in self.manifest.files)
        return [manifest_key(self.name), *files, MICRO_BATCH_NOTE]

    def copy_to(self, target: Store, run: str, copy_file: CopyFile) -> None:
        """The manifest goes last, so a copy that was cut short is no checkpoint."""
        manifest = self.manifest

        def copy(file: str) -> None:
            try:
                facts = copy_file(manifest.key_of(self.name, file))
            except FileNotFoundError:
                raise self._unusable("was pruned while it was being copied") from None
            if facts != manifest.files[file]:
                raise self._unusable(f"is damaged: {file} does not match its SHA-256")

        log.info("Copying the checkpoint of step %d, of %s.", manifest.step, format_size(manifest.size))
        with side_by_side(_PARALLEL_FILES) as threads:
            list(threads.map(copy, manifest.files))
        with suppress(FileNotFoundError):
            target.write(MICRO_BATCH_NOTE, self.store.read(MICRO_BATCH_NOTE))
        # With `follows`, a container that finds a file missing fails, and does not start from step 0.
        target.write(manifest_key(self.name), replace(manifest, run=run, follows=manifest.step).to_json())

    def _unusable(self, fate: str) -> LaunchError:
        return LaunchError(
            f"the checkpoint of step {self.manifest.step} {fate}, so no job was started. "
            f"Choose another from `launch checkpoints {self.job}`."
        )


def kept_checkpoint(job: TrainingJob, step: int) -> KeptCheckpoint:
    """The whole one of that step. Raises UsageError, which lists the steps that have one."""
    store = job.checkpoint_store()
    try:
        found = survey(store) if store else []
    except CheckpointError as error:
        raise LaunchError(f"{job.name}: {error}") from None
    whole = {each.step: (each.name, each.manifest) for each in found if each.manifest and not each.fault}
    if store and step in whole:
        return KeptCheckpoint(job.name, store, *whole[step])
    if not found:
        raise UsageError(
            f"--step: {job.name} has no checkpoint to branch from. launch knows those of job.loop and of `framework`, "
            "and not what a script saves by itself."
        )
    fault = next((each.fault for each in found if each.step == step), None)
    problem = f"the checkpoint of step {step} is not whole: {fault}" if fault else f"step {step} is not kept"
    raise UsageError(f"--step: {problem}. The steps that {job.name} has are: {', '.join(map(str, whole)) or 'none'}.")
