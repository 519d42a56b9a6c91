"""Notes where a script saves its model, and gathers those folders into the model folder when it ends."""

from __future__ import annotations

import fcntl
import inspect
import os
import re
import shutil
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch

from launcher.runtime.frameworks.files import files_in, share
from launcher.runtime.frameworks.results import at_exit, copy_model
from launcher.runtime.signals import signals_folder
from launcher.runtime.training.cluster import is_first_rank
from launcher.runtime.training.peers import Peers

_READING_SECONDS = 300
_CHECKPOINT = re.compile(r"checkpoint-\d+")


class Saves:
    def __init__(self) -> None:
        self.training = False  # what is saved meanwhile is a checkpoint
        self.output_dirs: set[Path] = set()
        self._folders: dict[Path, bool] = {}  # oldest first; true for those of save_model
        self.peers: Peers | None = None  # once the ranks have trained together
        self._calls: Counter[Path] = Counter()
        self._for_this_host: list[Path] = []
        self._readers: IO[str] | None = None
        at_exit(self._gather)

    def train_with(self, peers: Peers) -> None:
        """From now until its end, this rank may read what the host's first rank saves."""
        self.peers = peers
        if not self._readers and (signals := signals_folder()):
            self._readers = (signals / "model-readers").open("a")
            fcntl.flock(self._readers, fcntl.LOCK_SH)

    def save_on_every_host(self, trainer: Any, folder: Path, save: Callable[[], None]) -> None:
        """A script may go on to load what it has saved, on every rank. Or it may call this on the first alone."""
        peers = self.peers
        if self.training or not peers or peers.size == 1:
            return save()
        before = files_in(folder)
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            save()
            share(folder, peers)
        else:
            pushes = trainer.args.push_to_hub and not peers.rank
            with (
                patch.multiple(trainer.args, save_on_each_node=True, push_to_hub=pushes),
                # Later releases of transformers overrule the Trainer's choice of rank.
                patch("transformers.PreTrainedModel.should_save_on_this_rank", lambda _, asked: asked, create=True),
            ):
                save()
            self._await_the_writer(folder, peers)
        if peers.host and peers.leads_host:
            self._for_this_host += [path for name, path in files_in(folder).items() if name not in before]
        return None

    def _await_the_writer(self, folder: Path, peers: Peers) -> None:
        if signals := signals_folder():
            self._calls[folder] += 1
            mark = Path(signals, f"saved-{zlib.crc32(bytes(folder))}-{self._calls[folder]}")
            if peers.leads_host:
                mark.touch()
            while not mark.exists():
                time.sleep(0.05)

    def note(self, folder: Any, *, by_trainer: bool) -> None:
        if not self.training and threading.current_thread() is threading.main_thread():
            path = Path(folder).resolve()
            self._folders[path] = self._folders.pop(path, False) or by_trainer

    def _gather(self, model: Path) -> None:
        if self._readers:
            fcntl.flock(self._readers, fcntl.LOCK_UN)
        if not self._folders or os.environ.get("LOCAL_RANK", "0") != "0":
            return
        # SageMaker merges the hosts' model folders.
        copies = [each for each in self._for_this_host if each.is_relative_to(model)]
        if copies and self._readers:
            _await_the_others(self._readers)
        for path in copies:
            path.unlink(missing_ok=True)
        for folder in (each for each in self.output_dirs if each.is_relative_to(model)):
            for path in folder.glob("checkpoint-*"):
                if _CHECKPOINT.fullmatch(path.name) and path not in self._folders:
                    shutil.rmtree(path)
        if not is_first_rank():
            return
        there = [each for each in self._folders if each.is_dir()]
        outside = [each for each in there if not each.is_relative_to(model)]
        # Two models in one folder would spoil each other, so all but one get a folder of their own.
        main = None if model in there else max(reversed(outside), key=self._folders.__getitem__, default=None)
        for folder in outside:
            target = model if folder == main else _unused(model / folder.name)
            copy_model(folder, target, {model, *there})
            print(f"Copied the model in {folder} to {target}.", flush=True)


saves = cache(Saves)


def adapt_models(module: Any) -> None:
    """For scripts that save the model by itself, as after merging an adapter."""
    model_class = getattr(module, "PeftModel", None) or module.PreTrainedModel
    own = model_class.save_pretrained

    @wraps(own)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        result = own(*args, **kwargs)
        saves().note(inspect.signature(own).bind(*args, **kwargs).arguments["save_directory"], by_trainer=False)
        return result

    model_class.save_pretrained = save_pretrained


def _await_the_others(lock: IO[str]) -> None:
    """Not for ever, since one may be waiting for this rank in a collective."""
    deadline = time.monotonic() + _READING_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)
    return None


def _unused(path: Path) -> Path:
    while path.exists():
        path = path.with_name(f"{path.name}_")
    return path
