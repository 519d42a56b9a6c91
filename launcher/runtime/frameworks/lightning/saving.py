"""Brings a Lightning script's model into the model folder, and its saved files to every host."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from launcher.runtime.frameworks.files import files_in, link, share, staged
from launcher.runtime.frameworks.lightning.files import is_one_file
from launcher.runtime.frameworks.results import at_exit, model_folder
from launcher.runtime.training.cluster import is_first_rank
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.start import meet

LAST, BEST = "model.ckpt", "best.ckpt"
_WEIGHTS = (".bin", ".ckpt", ".onnx", ".pt", ".pt2", ".pth", ".safetensors")
# What `load_from_checkpoint` does without. It holds this attempt's paths and counts.
_FOR_RESUMING = ("callbacks", "loops", "lr_schedulers", "optimizer_states")


class SavedFiles:
    def __init__(self) -> None:
        self.fitting = False  # what is saved meanwhile is a checkpoint
        self._peers: Peers | None = None
        self._theirs: list[Path] = []  # by save_checkpoint
        self._shared: list[Path] = []  # this host's copies of another's
        self._checkpoint_folders: set[Path] = set()
        self._waiting: Path | None = None
        at_exit(self._gather)

    @contextmanager
    def after_fitting(self, pl: Any, trainer: Any) -> Iterator[None]:
        """Around a `fit`. A script expects its checkpoints on the disk of each rank, as on one machine."""
        self.fitting = True
        try:
            yield
            self.fitting = True
            self._peers = self._peers or (meet() if trainer.world_size > 1 else None)
            callbacks = [each for each in trainer.callbacks if isinstance(each, pl.callbacks.ModelCheckpoint)]
            for callback in callbacks:
                self._checkpoint_folders.add(Path(callback.dirpath).resolve())
                for name in ("best_model_path", "last_model_path"):
                    self._share_their_own(callback, name)
            if model_folder():
                best = next((each.best_model_path for each in callbacks if each.monitor), None)
                self._write_weights(pl, trainer, best)
        finally:
            self.fitting = False

    def note(self, filepath: Any) -> None:
        if not self.fitting and "://" not in str(filepath):
            self._theirs.append(Path(filepath).resolve())
            if self._peers:
                self._shared += share(self._theirs[-1], self._peers)

    def _share_their_own(self, callback: Any, name: str) -> None:
        # Each rank may have named the file after a metric of its own.
        if self._peers and (path := self._peers.from_first(getattr(callback, name))) and "://" not in path:
            setattr(callback, name, path)
            self._shared += share(Path(path).resolve(), self._peers)

    def _write_weights(self, pl: Any, trainer: Any, best: str | None) -> None:
        """Now, since a test may load other weights. They wait outside the model folder until the script has ended."""
        if self._waiting:
            shutil.rmtree(self._waiting)
        self._waiting = Path(tempfile.mkdtemp(prefix="launch-"))
        if not is_one_file(pl, trainer.strategy):
            with staged(self._waiting / LAST, self._peers or Peers()) as path:
                trainer.save_checkpoint(path, weights_only=True)
            return
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=True)
        if trainer.is_global_zero:
            _save_weights(checkpoint, self._waiting / LAST)
            if best and Path(best).is_file():
                _save_weights(torch.load(best, "cpu", weights_only=False), self._waiting / BEST)

    def _gather(self, model: Path) -> None:
        for path in self._shared:
            # SageMaker merges the hosts' model folders.
            if path.is_relative_to(model):
                path.unlink(missing_ok=True)
        for path in self._theirs if is_first_rank() else ():
            if not path.is_relative_to(model):
                link(path, model / path.name)
        if not self._waiting:
            return
        weights = [each for each in files_in(model).values() if each.suffix in _WEIGHTS]
        checkpoints = self._checkpoint_folders
        if not self._theirs and all(each.suffix == ".ckpt" and checkpoints & {*each.parents} for each in weights):
            for path in self._waiting.glob("*"):
                if not (model / path.name).exists():
                    link(path, model / path.name)
        shutil.rmtree(self._waiting, ignore_errors=True)


saved_files = cache(SavedFiles)


def _save_weights(checkpoint: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({key: value for key, value in checkpoint.items() if key not in _FOR_RESUMING}, path)
