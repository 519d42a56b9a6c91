"""What `job.loop` does between steps, for a loop that a framework owns: vote, save, report, and leave on SIGTERM."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from launcher.contract.events import LoopEvent, format_event
from launcher.contract.layout import STOPPED_EXIT_CODE, Layout
from launcher.contract.manifest import LISTING_FILE, CheckpointError, is_pooled
from launcher.contract.position import POSITION_FILE, Position
from launcher.contract.record import CheckpointSettings
from launcher.runtime.checkpoints import spans
from launcher.runtime.checkpoints.place import Place, find_place
from launcher.runtime.checkpoints.reader import START_ANEW, CheckpointReader
from launcher.runtime.checkpoints.saver import Saver, Taken
from launcher.runtime.checkpoints.sealing import Streams
from launcher.runtime.checkpoints.tensors.buffers import likely_bytes
from launcher.runtime.frameworks import rank_state, replicas
from launcher.runtime.frameworks.batch_plan import BatchPlan, scaling
from launcher.runtime.frameworks.model_files import not_kept, put_back_unlisted
from launcher.runtime.frameworks.saying import say_once
from launcher.runtime.frameworks.trackers.slots import note_training
from launcher.runtime.frameworks.trackers.stops import note_stop
from launcher.runtime.heartbeat import HeartbeatFile
from launcher.runtime.job_record import job_record
from launcher.runtime.restarted import offer_micro_batch
from launcher.runtime.signals import tell_supervisor
from launcher.runtime.training.carrying import Carrier
from launcher.runtime.training.data.streaming.arrangement import Arrangement, check_alike, misfit
from launcher.runtime.training.drill import Drill
from launcher.runtime.training.micro_batch import largest_micro_batch, lowered
from launcher.runtime.training.peer_wait import PeerWait
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.throughput import ThroughputMeter
from launcher.runtime.training.time_split import TimeSplit
from launcher.runtime.training.vote import Action, Vote

_VOTE_SECONDS = 0.5
_LONGEST_STRIDE = 8


class Steered(Protocol):
    """A framework's training. Every rank is asked."""

    def position(self) -> Position: ...

    def take(self, folder: Path, spare: Path | None) -> Callable[[], None] | None:
        """Writes the framework's files. What it returns finishes that in the background.

        A rank that is given a `spare` folder writes there what the first rank writes, if it has all of it too.
        """

    def rank_state(self) -> dict[str, Any]:
        """What those files leave out."""


@dataclass(frozen=True)
class Resumed:
    folder: Path  # lasts until `Steering.begin`
    position: Position
    rank_state: dict[str, Any]


class Steering:
    """Every rank has one and makes the same calls."""

    def __init__(self, peers: Peers, steered: Steered, own_folder: str) -> None:
        """`own_folder` takes the checkpoints of a script that runs outside a job."""
        self.peers, self._steered = peers, steered
        self.place = find_place(Layout.current(), job_record()) or Place(
            Path(own_folder).absolute(), None, False, CheckpointSettings()
        )
        self._reader = CheckpointReader(self.place, peers)
        self._vote, self._drill, self._heart = Vote(peers), Drill(peers), HeartbeatFile(peers.rank)
        self._largest = largest_micro_batch(self.place, job_record(), peers)
        self._own_folder = own_folder
        self._signalled = self.begun = False
        self._hooks = ExitStack()

    def restore(self, framework: str) -> Resumed | None:
        """The newest checkpoint that is whole on every host."""
        self._carrier = Carrier(self.place, self.peers, passed_over=not_kept(framework, self._own_folder))
        if not (folder := self._reader.restore(self._needs)):
            return None
        file = folder / POSITION_FILE
        position = Position.from_json(file.read_bytes()) if file.exists() else None
        if not position or position.framework != framework:
            raise self.mismatch(f"it was not written under `framework: {framework}`")
        if position.pinned and position.world_size != self.peers.size:
            raise self.mismatch(
                f"it needs {position.world_size} processes and not {self.peers.size}, since {position.pinned}"
            )
        rank = self.peers.rank if position.world_size == self.peers.size else 0
        return Resumed(folder, position, rank_state.read(folder, rank))

    def _needs(self, folder: Path, files: list[str]) -> Iterator[Iterable[str]]:
        yield [file for file in files if not is_pooled(file) and file != LISTING_FILE]
        yield from self._carrier.needs(folder, files)

    def continued(self, plan: BatchPlan, then: Position) -> BatchPlan:
        """A position is counted in steps, so a run keeps its global batch on any cluster."""
        if "global_batch" in scaling() or then.pinned:
            self.require("global batch", then.global_batch, plan.global_batch)
        elif then.global_batch != plan.global_batch:
            say_once(f"The run keeps its global batch of {then.global_batch}, in place of {plan.global_batch}.")
        return BatchPlan.within(then.global_batch, plan.device_batch)

    def arranged(self, streaming: Arrangement | None, resumed: Resumed | None) -> Arrangement | None:
        """Collective. The order of shards or tokens as the run began it."""
        if streaming:
            check_alike(streaming.dataset, self.peers)
        then = resumed.position.streaming if resumed else None
        self.refuse(misfit(then, streaming) if resumed else None)
        return streaming.continuing(then) if streaming and then else streaming

    def fitted(self, plan: BatchPlan) -> BatchPlan:
        """For a training that can take any micro-batch."""
        if self._largest and self._largest < plan.device_batch:
            asked, plan = plan.device_batch, plan.at_most(self._largest)
            say_once(lowered(plan.device_batch, asked))
        offer_micro_batch(plan.device_batch)
        return plan

    def require(self, name: str, then: Any, now: Any) -> None:
        if then != now:
            raise self.mismatch(f"its {name} is {then} and this job's is {now}")

    def refuse(self, reason: str | None) -> None:
        if reason:
            raise self.mismatch(reason)

    def mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(f"cannot resume from {self.place}: {reason}. Set it back to resume. {START_ANEW}")

    @contextmanager
    def steering(self) -> Iterator[None]:
        """Around the framework's whole training."""
        try:
            with self._hooks:
                yield
        finally:
            if self.begun:
                # After an error, the save in progress is good.
                self._saver.wait()

    def begin(self, model: nn.Module, resumed: Resumed | None) -> None:
        """Call it once the framework has read the checkpoint. `model` is the one that is called, in its wrapper."""
        peers, reader, position = self.peers, self._reader, self._steered.position()
        # In place of any handler of the script's, which might save on one rank alone, or exit with 0.
        _on_sigterm(lambda *_: setattr(self, "_signalled", True))
        tell_supervisor("loop")
        note_training()
        self._carrier.put_back(resumed.folder if resumed else None)
        if resumed and peers.rank == 0:
            put_back_unlisted(resumed.folder)
        reader.discard_downloads()
        self._saver = Saver(reader, peers.another_line(), job_record(), lambda: tell_supervisor("saved"))
        self._saver.expect(size := likely_bytes(model.parameters()))
        self._has_a_spare = size >= spans.JOINED_BYTES and peers.leads_host and peers.rank > 0
        self._model, self._global_batch = model, position.global_batch
        self._first_step = self._step = self._saved_step = position.step
        self._stride, self._paced = 1, time.monotonic()
        self.meter, self.begun = ThroughputMeter(peers.say, position.total), True
        waits = PeerWait([replica] if (replica := replicas.replica_in(model)) and peers.size > 1 else [])
        self._hooks.enter_context(waits.watching())
        self._times = TimeSplit(peers, self.meter, self._vote, waits)
        if (busy := position.global_batch // position.device_batch) < peers.size:
            peers.say(
                f"Warning: a step has only {busy} micro-batches of {position.device_batch} for {peers.size} ranks, "
                "so the others add nothing. Lower scaling.device_batch, or use fewer processes."
            )
        if resumed:
            ended = " The script had ended its training there, so no further step is taken." * resumed.position.stopped
            peers.say(f"Resuming from step {position.step}.{ended}")
        event = LoopEvent(position.step, position.total, position.global_batch, peers.size, resumed=position.step > 0)
        peers.say(format_event(event))
        self._heart.beat(position.step)

    def after_step(self, step: int, *, last: bool = False) -> None:
        """Call it where the framework's state is whole. On SIGTERM it does not return."""
        saver, taken = self._saver, step - self._first_step
        if step > self._step:
            self.meter.count(self._global_batch)
            self._times.count(step)
        elif not last:
            return
        self._step = step
        if self.meter.due or last:
            self.meter.tell(step)
        self._drill.after_step(step, saver.wait, lambda: self._signalled)
        saver.after_step()
        due, decision = saver.due(step), Action.NONE
        if last or taken % self._stride == 0 or (due and self.place.settings.every_steps):
            mine = (Action.SAVE if due else Action.NONE) | (Action.LEAVE if self._signalled else Action.NONE)
            decision = self._vote.decide(mine, landmark=last)
        if last or taken.bit_count() == 1:
            replicas.check_agreement(self._model, self.peers, step)
            self._choose_stride(taken)
        if (decision or last) and step > self._saved_step:
            self._saved_step = step
            with self._times.saving():
                saver.save(step, self._take, milestone=False)
        self._heart.beat(step, training=not last)
        if last or Action.LEAVE in decision:
            self._times.tell(step)
            self._finish(step)

    def _choose_stride(self, taken: int) -> None:
        """A vote costs a millisecond, so short steps share one. A drill's signal is meant for the very step."""
        since, self._paced = self._paced, time.monotonic()
        if self.peers.size > 1 and "LAUNCH_DRILL" not in os.environ:
            steps = int(_VOTE_SECONDS * taken / 2 / (self._paced - since))
            self._stride = self.peers.gather_integer(min(max(steps, 1), _LONGEST_STRIDE))[0]

    def _take(self) -> Taken:
        self._saver.wait()
        position = self._steered.position()
        files = rank_state.files(self._steered.rank_state(), self.peers)
        writer = self._saver.writer
        finish = self._steered.take(writer.folder(position.step), writer.spare if self._has_a_spare else None)
        results = self._carrier.take(position.step)
        if self.peers.rank == 0:
            files[POSITION_FILE] = position.to_json()

        def streams() -> Streams:
            if finish:
                finish()
            self._drill.while_saving(position.step)
            yield from ((name, [data]) for name, data in files.items())
            yield from results

        return lambda: (streams(), 1)

    def _finish(self, step: int) -> None:
        saver = self._saver
        saver.wait()
        saver.writer.flush()
        # A signal that came during the last save must not be lost, or the job would run on into the SIGKILL.
        if any(self.peers.gather(self._signalled)):
            saver.writer.await_agent()
            # One host's exit ends the others.
            self.peers.barrier()
            self.peers.say(f"Stopping after {step} steps, all saved.")
            note_stop()
            raise SystemExit(STOPPED_EXIT_CODE)
        _on_sigterm(signal.SIG_DFL)
        if self._signalled:
            os.kill(os.getpid(), signal.SIGTERM)


def _on_sigterm(handler: Any) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("under `framework:` the script must train in its main thread, which alone hears SIGTERM.")
    signal.signal(signal.SIGTERM, handler)
