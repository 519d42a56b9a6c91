"""What a script leaves behind, and what that says about settings that it may have ignored."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from launcher.contract.events import Failure
from launcher.contract.markers import MARKERS
from launcher.runtime.heartbeat import heartbeats
from launcher.runtime.restarted import offered_micro_batch
from launcher.runtime.signals import LASTING_SIGNALS, Signal, was_told
from launcher.runtime.supervisor.framework_use import unused_key
from launcher.runtime.supervisor.host import Host
from launcher.runtime.supervisor.outcome import HostEnding
from launcher.runtime.supervisor.ranks import SIGNALS_FOLDER, Rank

_RUNTIME_INIT_SECONDS = 300
_OR_THE_KEY = " For the Hugging Face Trainer or Lightning, set `framework` in the spec."


class Evidence:
    def __init__(self, host: Host, scratch: Path) -> None:
        self._host = host
        self.scratch = scratch
        self.signals = scratch / SIGNALS_FOLDER
        self.signals.mkdir()
        self._restored = _files_in(host.layout.checkpoints)
        self._first_rank_seen: float | None = None
        self._next_look = 0.0

    def forget_ranks(self) -> None:
        """Before others take their place."""
        for path in self.signals.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in LASTING_SIGNALS:
                path.unlink()

    def ignored_direct_sync(self, ranks: list[Rank]) -> Failure | None:
        """Only the runtime uploads under `sync: direct`, so without it every checkpoint would be lost."""
        settings = self._host.settings
        # A framework's script may download and tokenize for hours before it builds its trainer. Its end is judged.
        if settings.framework or settings.checkpoints.sync != "direct" or not any(rank.pid for rank in ranks):
            return None
        now = time.monotonic()
        self._first_rank_seen = self._first_rank_seen or now
        finished = all(rank.exit_code == 0 for rank in ranks)
        if (now < self._next_look and not finished) or self._signalled("runtime"):
            return None
        self._next_look = now + 1
        if finished:
            symptom = "finished without calling runtime.init()"
        elif self._wrote_checkpoints() and not self._signalled("runtime"):
            symptom = "writes checkpoints of its own, and has not called runtime.init()"
        elif now - self._first_rank_seen > _RUNTIME_INIT_SECONDS:
            symptom = f"has not called runtime.init() in {_RUNTIME_INIT_SECONDS} s"
        else:
            return None
        return Failure(
            self._host.name,
            f"checkpoints.sync is direct, but {self._host.record.code.entrypoint} {symptom}",
            kind="script",
            advice="Nothing would upload its checkpoints. Use `sync: managed`, or call launcher.runtime.init() first."
            + _OR_THE_KEY,
        )

    def ending(self, ranks: list[Rank]) -> HostEnding:
        # After SIGTERM, 0 may only mean that a handler has saved. job.loop has its own code for that.
        # So has a framework's first training, but Lightning leaves a test or a second fit with 0.
        looped = self._signalled("loop")
        trusted = looped and not self._host.settings.framework
        return HostEnding(
            finished=all(rank.exit_code == 0 and (trusted or not rank.signalled_at) for rank in ranks),
            left_early=[rank.number for rank in ranks if rank.exit_code == 0 and not rank.signalled_at],
            started=any(rank.pid for rank in ranks),
            alone=all(rank.joined is False for rank in ranks),
            has_model=bool(_files_in(self._host.layout.model)),
            saved=self._signalled("saved") or (not looped and self._wrote_checkpoints()),
            built=self._signalled("runtime"),
            trained=looped,
            own_loop=self._signalled("own-loop"),
            heartbeats=[
                (rank, beat.step, time.monotonic() - beat.time, beat.training)
                for rank, beat in heartbeats(self.signals).items()
            ],
            micro_batch=offered_micro_batch(self.signals),
            failed_evaluating=self._signalled("failed-evaluating"),
        )

    def warnings(self, endings: Collection[HostEnding]) -> Iterator[str]:
        """About the job as a whole, for the first host to print."""
        host, framework = self._host, self._host.settings.framework
        trained = any(each.trained for each in endings)
        if finished := all(each.finished for each in endings):
            if unused := unused_key(host, endings):
                yield unused
            only_evaluated = framework and not trained and any(each.built for each in endings)
            if not only_evaluated and not any(each.has_model for each in endings):
                how = "Call trainer.save_model(), or save" if trained and framework == "transformers" else "Save"
                yield f"the model folder is empty, so the job has no model. {how} into SM_MODEL_DIR."
            if host.distributed and host.world_size > 1 and all(each.alone for each in endings):
                yield (
                    f"no rank joined a process group, so the {host.world_size} ranks ran as independent copies. "
                    "Call torch.distributed.init_process_group() or launcher.runtime.init(), or use one process."
                    + _OR_THE_KEY
                    * (not framework)
                )
        if host.settings.spot and any(each.started for each in endings) and not any(each.saved for each in endings):
            if not framework:
                yield (
                    "this spot attempt saved no checkpoint, so an interruption loses all of its work. "
                    f"Save into {host.layout.checkpoints} (${{checkpoint_dir}} in the spec), or use job.loop."
                    + _OR_THE_KEY
                )
            elif not finished:
                when = "it had saved a checkpoint" if trained else f"a trainer of {framework} had begun to train"
                yield f"this spot attempt ended before {when}, so the next one does its work again."

    def _signalled(self, what: Signal) -> bool:
        return was_told(self.signals, what)

    def _wrote_checkpoints(self) -> bool:
        return bool(_files_in(self._host.layout.checkpoints) - self._restored)


def _files_in(folder: Path) -> set[tuple[str, int]]:
    """Paths with their modification times, without the markers of SageMaker's uploader."""
    found = set()
    for parent, folders, names in os.walk(folder):
        names += [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for path in (os.path.join(parent, name) for name in names if not name.endswith(MARKERS)):
            with contextlib.suppress(OSError):
                found.add((path, os.lstat(path).st_mtime_ns))
    return found
