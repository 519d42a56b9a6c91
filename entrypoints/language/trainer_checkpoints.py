"""Makes the Hugging Face Trainer's checkpoints safe on spot capacity.

The Trainer resumes from the folder with the highest number, whole or not. Under SageMaker's sync a folder's files come
from several hosts and reach S3 in any order, so only a list of all of them, with checksums, shows that one is whole.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import sys
import zlib
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

MANIFEST = "contents.json"
VERSION = 1
STOPPED_EXIT_CODE = 143
_MARKER = ".sagemaker-"
_UPLOADING = ".sagemaker-uploading"
_UPLOADED = ".sagemaker-uploaded"


class CannotResume(RuntimeError):
    """There are checkpoints, but training cannot go on from any of them."""


class SpotCheckpoints(TrainerCallback):
    """Seals each checkpoint, prunes old ones on every host, and on SIGTERM saves one and exits.

    Every rank must make one, and call `newest_whole`. It stands in for `enable_jit_checkpoint`, under which each rank
    stops at a step of its own, perhaps in the middle of it.
    """

    def __init__(self, args: TrainingArguments) -> None:
        if args.enable_jit_checkpoint or args.save_on_each_node or args.save_only_model:
            raise ValueError(
                "enable_jit_checkpoint, save_on_each_node and save_only_model each write checkpoints that cannot be "
                "resumed exactly. Remove them: this script saves on SIGTERM by itself."
            )
        if args.save_total_limit == 1:
            raise ValueError("save_total_limit 1 would delete a checkpoint before the next is in S3. Use 2 or more.")
        self._args = args
        self._root = Path(args.output_dir)
        self._speaks_for_host = args.local_process_index == 0
        # The Trainer would prune on the first host only, count half-written folders, and go by download times.
        self._keep, args.save_total_limit = args.save_total_limit, None
        self._whole_steps: list[int] = []
        self._stored_step = -1  # the newest that is known to be in S3
        # Outside a job, and until an agent shows itself, the disk is the store.
        self._mirrored = "TRAINING_JOB_NAME" in os.environ
        self._inherited = {(path, path.stat().st_mtime_ns) for path in _files(self._root)}
        self._signalled = self._stopping = False

    def newest_whole(self) -> str | None:
        """The folder to resume from, or None to start afresh. Says why it passes over any other."""
        steps = sorted(set(gather_object(self._steps())), reverse=True)
        # Resumed at max_steps, the Trainer would take one step too many.
        steps = [step for step in steps if not 0 < self._args.max_steps <= step]
        for step in steps:
            folder = self._folder(step)
            faults = gather_object(_faults(folder) if self._speaks_for_host else [])
            if not faults:
                self._say(f"Resuming from {folder.name}")
                self._whole_steps += [*sorted(each for each in steps if each < step), step]
                self._stored_step = step
                return str(folder)
            self._say(f"Passing over {folder.name}: {faults[0]}")
        # Pruning leaves two or more, so a lone folder is a first save that was cut short.
        if len(steps) > 1:
            raise CannotResume(
                f"none of the {len(steps)} checkpoints in {self._root} is whole; the log says why. "
                "Restore one, or start over with another checkpoint location."
            )
        if steps:
            self._say("There is no earlier checkpoint, so training starts over")
        return None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        signal.signal(signal.SIGTERM, self._note_signal)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # An epoch's evaluation draws random numbers, so after its last step the checkpoint waits for that.
        if not state.epoch.is_integer():
            self._vote(control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._vote(control)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._seal(state.global_step)
        self._prune(state.best_global_step)
        if self._stopping:
            self._say(f"Saved {self._folder(state.global_step).name}; stopping as asked")
            # With exit code 0 the job would read as Completed.
            sys.exit(STOPPED_EXIT_CODE)

    def _note_signal(self, *_: Any) -> None:
        self._signalled = True

    def _vote(self, control: TrainerControl) -> None:
        """Ranks get the signal at different moments, or not at all, and must save at one step."""
        votes = torch.tensor(int(self._signalled), device=self._args.device)
        if self._args.world_size > 1:
            torch.distributed.all_reduce(votes)
        if votes.item() and not control.should_training_stop:
            self._stopping = control.should_save = True

    def _seal(self, step: int) -> None:
        folder = self._folder(step)
        self._args.distributed_state.wait_for_everyone()
        written = [
            (path.relative_to(folder).as_posix(), _fingerprint(path))
            for path in self._written(step)
            if path.name != MANIFEST
        ]
        files = dict(gather_object(written))
        if self._args.process_index == 0:
            unfinished = folder / f"{MANIFEST}{_MARKER}ignore"
            unfinished.write_text(json.dumps({"version": VERSION, "files": files}, indent=1), encoding="utf-8")
            unfinished.replace(folder / MANIFEST)
        if step not in self._whole_steps:
            self._whole_steps.append(step)

    def _written(self, step: int) -> list[Path]:
        """This host's files. A folder that an earlier attempt left half-written also holds stale ones of the others."""
        files = _files(self._folder(step)) if self._speaks_for_host else []
        return [path for path in files if (path, path.stat().st_mtime_ns) not in self._inherited]

    def _prune(self, best_step: int | None) -> None:
        """A deletion reaches S3 at once and cancels an upload, and a file with no marker may not have set out yet.

        So the newest checkpoint that is marked as uploaded stays, and the next, or a slow agent might never finish one.
        """
        if not self._keep:
            return
        steps = self._whole_steps
        newer = [step for step in steps if step > self._stored_step]
        waiting = gather_object([step for step in newer if not all(map(_is_uploaded, self._written(step)))])
        uploading = gather_object([step for step in steps if _is_uploading(self._folder(step))])
        uploaded = set(newer).difference(waiting)
        self._stored_step = max(uploaded, default=self._stored_step)
        self._mirrored |= bool(uploading or uploaded)
        needed = {*steps[-self._keep :], *uploading, best_step}
        if self._mirrored:
            needed.update([self._stored_step, *[step for step in steps if step > self._stored_step][:1]])
        self._whole_steps = [step for step in steps if step in needed]
        for step in self._steps() if self._speaks_for_host else []:
            if step < steps[-1] and step not in needed:
                # The sync agent adds and removes markers meanwhile.
                shutil.rmtree(self._folder(step), ignore_errors=True)

    def _steps(self) -> list[int]:
        names = (path.name for path in self._root.glob("checkpoint-*"))
        return [int(match[1]) for name in names if (match := re.fullmatch(r"checkpoint-(\d+)", name))]

    def _folder(self, step: int) -> Path:
        return self._root / f"checkpoint-{step}"

    def _say(self, message: str) -> None:
        if self._args.process_index == 0:
            print(message, flush=True)


def _faults(folder: Path) -> list[str]:
    """The first reason why the folder is not whole, if there is one."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        return [f"it has no readable {MANIFEST}, which is written last"]
    if manifest["version"] > VERSION:
        raise CannotResume(f"{folder} is in format {manifest['version']}, and this script reads {VERSION}. Upgrade.")
    for name, fingerprint in manifest["files"].items():
        if not (folder / name).is_file():
            return [f"{name} is missing"]
        if _fingerprint(folder / name) != fingerprint:
            return [f"{name} is cut short or damaged"]
    return []


def _fingerprint(path: Path) -> dict[str, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}


def _files(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names if _MARKER not in name]


def _is_uploaded(path: Path) -> bool:
    return path.with_name(path.name + _UPLOADED).exists()


def _is_uploading(folder: Path) -> bool:
    return any(name.endswith(_UPLOADING) for _, _, names in os.walk(folder) for name in names)
