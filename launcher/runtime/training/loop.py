"""`job.loop`: restores, hands out steps, and saves between them."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from launcher.contract.events import LoopEvent, format_event
from launcher.contract.layout import STOPPED_EXIT_CODE
from launcher.contract.manifest import step_of
from launcher.contract.record import JobRecord
from launcher.runtime.checkpoints.reader import CheckpointReader
from launcher.runtime.checkpoints.saver import Saver, Taken
from launcher.runtime.checkpoints.sealing import Streams
from launcher.runtime.checkpoints.tensors.buffers import likely_bytes
from launcher.runtime.checkpoints.tensors.restored import Restored, files_needed
from launcher.runtime.checkpoints.tensors.snapshot import Snapshot
from launcher.runtime.heartbeat import HeartbeatFile
from launcher.runtime.signals import tell_supervisor
from launcher.runtime.training.carrying import Carrier
from launcher.runtime.training.conditions import Conditions
from launcher.runtime.training.data.batches import Collate
from launcher.runtime.training.data.feed import Feed
from launcher.runtime.training.data.order import Cursor, PlannedStep
from launcher.runtime.training.data.skipping import BadSamples
from launcher.runtime.training.drill import Drill
from launcher.runtime.training.guards.finite import LossGuard, check_weights
from launcher.runtime.training.guards.patrol import Guards
from launcher.runtime.training.peer_wait import PeerWait
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.seeds import reseed
from launcher.runtime.training.state.curves import ResumePoint
from launcher.runtime.training.state.holders import TrainingState
from launcher.runtime.training.step import Step, StepContext
from launcher.runtime.training.throughput import ThroughputMeter
from launcher.runtime.training.time_split import TimeSplit
from launcher.runtime.training.vote import Action, Vote


@dataclass(frozen=True)
class RunLength:
    """The run's length. Either `epochs` or `steps` is given."""

    epochs: int | None
    steps: int | None
    pause_after: int | None

    def __post_init__(self) -> None:
        if (self.epochs is None) == (self.steps is None):
            raise TypeError("job.loop takes either epochs= or steps=.")
        for name, value in asdict(self).items():
            if value is not None and not (hasattr(value, "__index__") and value >= 0):
                raise ValueError(f"job.loop got {name}={value!r}. Give a whole number from 0 up.")


@dataclass
class Loop:
    job_name: str | None
    device: torch.device
    peers: Peers
    guards: Guards
    lacks_weights: bool  # job.load_weights went on without some
    reader: CheckpointReader | None  # None: no checkpoints
    state: TrainingState
    feed: Feed
    length: RunLength
    peer_wait: PeerWait
    bad_samples: BadSamples
    record: JobRecord | None
    rewritten: Collection[Path]  # the files that `state` writes again when it is restored

    def __post_init__(self) -> None:
        self.step = 0  # steps finished, counting the one in progress
        self.requested = Action.NONE
        self.evaluated = False
        self._cursor = Cursor()
        self._job_start = 0
        self._stopped = self._signalled = self._warned = False
        self._conditions = Conditions(self.peers, self.feed, self.guards.omissions, self.lacks_weights)
        self._losses = LossGuard(float16=self.state.scaler is not None)
        self._drill = Drill(self.peers)
        self._vote = Vote(self.peers)
        self._saver: Saver | None = None
        self._snapshot = Snapshot(self.peers)
        self._context: StepContext | None = None  # of the step in progress

    def run(self, dataset: Any, collate: Collate | None, workers: int) -> Iterator[Step]:
        tell_supervisor("loop")
        tell_supervisor("own-loop")
        if self.reader:
            self._resume(self.reader)
        start, order = self._cursor, self.feed.order
        if self.feed.streaming:
            self.peers.say(self.feed.streaming.description(order.global_batch, order.device_batch, self.peers.size))
        total, end = self._bounds()
        self.step = self._first_step = start.step
        self.guards.begin(resumed=start.step > 0)
        begun = LoopEvent(start.step, total, self._conditions.global_batch, self.peers.size, resumed=start.step > 0)
        self.peers.say(format_event(begun))
        meter, heart = ThroughputMeter(self.peers.say, total), HeartbeatFile(self.peers.rank)
        self._times = TimeSplit(self.peers, meter, self._vote, self.peer_wait)
        heart.beat(self.step)
        to_load = islice(order.steps(start), end - start.step)
        with (
            self._noting_sigterm(),
            self.peer_wait.watching(),
            self.guards.optimizers.watching(self._before_update),
            self.bad_samples.loading(dataset, to_load, collate, workers, self.device, meter.timing) as timed,
        ):
            try:
                for planned in islice(order.steps(start), end - start.step):
                    self._set_learning_rates(planned.start)
                    context = self._context = self._context_of(planned, timed)
                    self.step = planned.end.step
                    yield Step(context)
                    decision = self._conclude(context, meter, last=self.step == end)
                    heart.beat(self.step)
                    self._times.count(self.step)
                    if decision & (Action.STOP | Action.LEAVE):
                        break
            finally:
                # After a break or an error, maybe on this rank alone, the save in progress is good: let it finish.
                if self._saver:
                    self._saver.wait()
            meter.tell(self.step)
            self._times.tell(self.step)
            heart.beat(self.step, training=False)
            unfinished = self.step < total and not self._stopped
            if self._saver:
                self._saver.writer.flush()
                if unfinished:
                    self._await_agent(self._saver)
            # A signal that came during the last save must not be lost, or the job would run on into the SIGKILL.
            if any(self.peers.gather(self._signalled)):
                if self._saver and not unfinished:
                    self._await_agent(self._saver)
                self.peers.say(f"Stopping after {self.step} steps" + (", all saved." if self._saver else "."))
                raise SystemExit(STOPPED_EXIT_CODE)
        if unfinished:
            self.peers.say(f"Pausing after {self.step} of {total} steps. A later job can go on from here.")
        reseed(self.feed.seed, "end")

    def _bounds(self) -> tuple[int, int]:
        """The steps of the whole run, and the step at which this job leaves the loop."""
        done, length = self._cursor.step, self.length
        total = length.steps
        if total is None:
            total = done + self.feed.order.steps_left(self._cursor, length.epochs or 0)
        end = total if length.pause_after is None else min(total, self._job_start + length.pause_after)
        return total, done if self._stopped else max(done, end)

    def _position(self, cursor: Cursor) -> int:
        # A curve that is laid out in epochs has to follow the samples when a resume changes the batch.
        return cursor.step if self.length.epochs is None else self.feed.order.position(cursor)

    def _set_learning_rates(self, cursor: Cursor) -> None:
        for schedule in self.state.schedules:
            schedule.apply(self._position(cursor))

    def _context_of(self, planned: PlannedStep, batches: Iterator[Any]) -> StepContext:
        update, position = self._before_update, self._position(planned.start)
        thinned = self.bad_samples.begin_step()
        return StepContext(planned, self.peers, self.feed, batches, self.state, self.guards, update, position, thinned)

    def _before_update(self, optimizer: Optimizer) -> None:
        if context := self._context:
            self.state.take_in_new_groups(context.position)
            self.guards.before_update(optimizer, early=bool(context.waiting) and context.own_loss is not None)

    def _conclude(self, context: StepContext, meter: ThroughputMeter, *, last: bool) -> Action:
        saver, planned = self._saver, context.planned
        self._cursor = planned.end
        context.finish()
        self.state.take_in_new_groups(context.position)
        if saver:
            self.state.gradients.after_step(watched=context.own_loss is not None, applied=self.guards.has_updated)
        if self.guards.after_step():
            self.requested |= Action.CHECK
        if context.own_loss is not None:
            self._losses.note(planned.start.step, context.own_loss)
        elif len(planned.micro_batches) > 1 and not self._warned and self.state.trained:
            self._warned = True
            self.peers.say(
                f"Warning: step {planned.start.step} did not call step.backward(loss). loss.backward() does not weight "
                "the micro-batches, so its gradient depends on the number of ranks."
            )
        meter.count(planned.samples * len(self.feed.share.sizes))
        if meter.due:
            self._losses.check()
            meter.tell(self.step)
        self._drill.after_step(self.step, saver.wait if saver else lambda: None, lambda: self._signalled)
        # Most optimizers make their state in the first step.
        if saver and self.step == self._first_step + 1:
            self._snapshot.prepare(self.state.capture())
        decision = self._agree(milestone=context.milestone, landmark=last or planned.ends_epoch or self.evaluated)
        self._stopped = Action.STOP in decision
        if Action.CHECK in decision:
            self.guards.restart()
        if saver and (decision & ~Action.CHECK or last):
            take = partial(self._take, saver, last=last or bool(decision & (Action.STOP | Action.LEAVE)))
            with self._times.saving():
                saver.save(self.step, take, milestone=Action.MILESTONE in decision)
        elif self.guards.due or last or self._stopped:
            self._losses.check()
            self.guards.check(self.step)
        return decision

    def _take(self, saver: Saver, *, last: bool) -> Taken:
        self.guards.before_save(last=last)
        states, step, snapshot = self.guards.check(self.step), self.step, self._snapshot
        saver.wait()
        snapshot.take(self._facts(), states, self.guards.checksum_of)
        results = self._carrier.take(step)
        return lambda: (chain(_checked_files(self.state, self._drill, step, snapshot), results), snapshot.format)

    def _agree(self, *, milestone: bool, landmark: bool) -> Action:
        saver, mine = self._saver, self.requested
        self.requested, self.evaluated = Action.NONE, False
        notice = self.bad_samples.look_ahead(self._vote.noticed)
        if saver:
            saver.after_step()
            if self.bad_samples.wants_a_save() or saver.due(self.step):
                mine |= Action.SAVE
        if milestone:
            mine |= Action.MILESTONE
        if self._signalled:
            mine |= Action.LEAVE
        # No save can follow unless every rank passes this check first, as one that fails casts no vote.
        if mine or landmark or self._vote.outstanding():
            self._losses.check()
        return self._vote.decide(mine, landmark=landmark, notice=notice)

    @contextmanager
    def _noting_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("job.loop must run in the main thread, which alone can handle SIGTERM.")
        scripts_own = signal.getsignal(signal.SIGTERM)

        def note(number: int, frame: Any) -> None:
            self._signalled = True
            if callable(scripts_own):
                scripts_own(number, frame)

        signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, scripts_own)

    def _facts(self) -> dict[str, Any]:
        return {
            "cursor": asdict(self._cursor),
            "stopped": self._stopped,
            "job": self.job_name,
            "job_start": self._job_start,
            "total": self._bounds()[0],
            **self._conditions.facts(),
            **self.bad_samples.facts(),
        }

    def _resume(self, reader: CheckpointReader) -> None:
        self.state.rehearse()
        peers, place, mesh = self.peers, reader.place, self.state.mesh
        # A model that is not sharded needs every row, as a single rank would.
        ranks, world_size = (peers.neighbours, peers.size) if mesh else ([0], 1)
        self._carrier = Carrier(place, peers, rewritten=self.rewritten)

        def needs(folder: Path, files: list[str]) -> Iterable[Iterable[str]]:
            return chain(files_needed(folder, ranks, world_size), self._carrier.needs(folder, files))

        def load(folder: Path, opener: Callable[[str], Any]) -> None:
            where = f"step {step_of(folder.name)} in {place}"
            loaded[:] = [Restored(folder, where, mesh, self.state.originals, opener)]
            read(loaded[0])

        loaded: list[Restored] = []
        read = self.state.early_reader(self.device)
        if folder := reader.restore(needs, load):
            self._take_up(loaded.pop())
        self._carrier.put_back(folder)
        reader.discard_downloads()
        self._saver = Saver(reader, peers.another_line(), self.record, partial(tell_supervisor, "saved"))
        self._saver.expect(likely_bytes(self.state.parameters.values()), ready=lambda: self._snapshot.buffers.ready)
        # For a save at the very first step, as `every: auto` makes in a new run.
        if not folder:
            self._snapshot.prepare(self.state.capture())

    def _await_agent(self, saver: Saver) -> None:
        """One host's exit ends the others, so all wait."""
        saver.writer.await_agent()
        self.peers.barrier()

    def _take_up(self, checkpoint: Restored) -> None:
        facts, say = checkpoint.facts, self.peers.say
        self._conditions.check(checkpoint)
        if self.feed.streaming:
            self.feed.streaming = self.feed.streaming.continuing(facts["streaming"])
        self._cursor = cursor = Cursor(**{**facts["cursor"], "grouping": tuple(facts["cursor"]["grouping"])})
        self._stopped = facts["stopped"]
        self.bad_samples.take_up(facts)
        self._job_start = facts["job_start"] if self.job_name and facts["job"] == self.job_name else cursor.step
        say(f"Resuming from step {cursor.step}: epoch {cursor.epoch}, sample {cursor.offset}.")
        then = cursor.step if self.length.epochs is None else self._conditions.order_of(facts).position(cursor)
        at = ResumePoint(cursor.epoch, then, self._position(cursor), facts.get("total") != self._bounds()[0])
        self.state.restore(checkpoint, self.device, at)
        self._conditions.say_what_changed(facts)
        if self._stopped:
            say("The script had called job.stop(), so no step is left.")
        self._set_learning_rates(cursor)


def _checked_files(state: TrainingState, drill: Drill, step: int, snapshot: Snapshot) -> Streams:
    for path, part in snapshot.copies(state.trained):
        check_weights(step, {path: part})
    for stream in snapshot.files():
        yield stream
        drill.while_saving(step)
