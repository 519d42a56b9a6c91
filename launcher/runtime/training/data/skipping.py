"""`skip_bad_samples`: leaves out the samples that cannot be loaded, and has all ranks know before their step begins.

A step's mean needs the count of its samples on all ranks. So each rank loads two steps ahead, and a notice in the vote
that follows every step anyway says whether there is anything to tell. Only then do the ranks exchange more.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import astuple, dataclass, field
from itertools import chain, count, tee
from typing import Any

import torch
from torch.utils.data import default_collate

from launcher.runtime.training.data.batches import BatchRequest, BatchSource, Collate, load_batches, load_on_host
from launcher.runtime.training.data.feed import Feed
from launcher.runtime.training.data.order import PlannedStep
from launcher.runtime.training.data.samples import SampleError
from launcher.runtime.training.data.transfer import onto_device
from launcher.runtime.training.peers import Peers

_RETRY_PAUSES_SECONDS = (0.0, 0.5)
_STAND_INS_TRIED = 100
_FAULT_CHARACTERS = 300
# Each of the first few is saved at once. In a dataset with thousands, that would be all that the job does.
_SAVED_AT_ONCE, _SAVE_SECONDS = 10, 60


@dataclass(frozen=True, order=True)
class BadSample:
    step: int  # in which it was first left out
    part: int  # the host, where each has its own data
    index: int
    fault: str


@dataclass(frozen=True)
class Thinned:
    """A step that has lost samples."""

    mine: list[int]  # what is left in each of this rank's micro-batches
    samples: float  # in place of `PlannedStep.samples`


@dataclass
class _LoadedStep:
    planned: PlannedStep
    batches: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    faults: list[BadSample] = field(default_factory=list)  # this rank's, and once they are shared all ranks'
    lost_in_all: int = 0


class BadSamples:
    """Every rank has one and makes the same calls. A sample that is listed is never used again, even if it loads."""

    def __init__(self, limit: int, peers: Peers, feed: Feed) -> None:
        if isinstance(limit, bool) or not hasattr(limit, "__index__") or limit < 0:
            raise ValueError(
                f"job.loop got skip_bad_samples={limit!r}. Give the most to skip, a whole number from 0 up."
            )
        self._limit, self._peers, self._feed = limit, peers, feed
        self._listed: list[BadSample] = []  # of the steps that have begun
        self._known: set[tuple[int, int]] = set()  # of those that are loaded too
        self._ahead: deque[_LoadedStep] = deque()
        self._now: deque[Any] = deque()
        self._asked_for, self._asked_at = 0, 0.0

    @property
    def _in_use(self) -> bool:
        return bool(self._limit or self._listed)

    def facts(self) -> dict[str, Any]:
        """For a checkpoint."""
        return {"bad_samples": [astuple(each) for each in self._listed]} if self._listed else {}

    def take_up(self, facts: dict[str, Any]) -> None:
        self._listed = [BadSample(*each) for each in facts.get("bad_samples", [])]
        self._known = {(each.part, each.index) for each in self._listed}
        self._asked_for = len(self._listed)

    @contextmanager
    def loading(
        self,
        dataset: Any,
        steps: Iterable[PlannedStep],
        collate: Collate | None,
        workers: int,
        device: torch.device,
        timing: Callable[[Iterator[Any]], Iterator[Any]],
    ) -> Iterator[Iterator[Any]]:
        """Collective. Gives this rank's batches for those steps, on the device. `timing` wraps what has to wait."""
        if not self._in_use:
            with closing(load_batches(dataset, self._feed.requests(steps), collate, workers, device)) as batches:
                yield timing(batches)
            return
        self._steps, requested = tee(steps)
        self._sifter = _Sifter(dataset, collate or default_collate)
        requests = map(self._without_known, self._feed.requests(requested))
        with closing(load_on_host(self._sifter, requests, workers, device)) as loaded:
            self._loaded = timing(loaded)
            for _ in range(2):
                if self._load_a_step():
                    self._share(self._ahead[-1])
            try:
                yield onto_device((self._now.popleft() for _ in count()), workers, device)
            finally:
                if self._listed:
                    self._peers.say(f"Skipped {_tally(self._listed)}:\n" + self._lines(self._listed))

    def begin_step(self) -> Thinned | None:
        if not self._in_use:
            return None
        step = self._ahead.popleft()
        self._now.extend(step.batches)
        found = [*self._listed, *step.faults]
        if step.faults and len(found) > self._limit:
            raise SampleError(
                f"{_tally(found)} cannot be loaded, and skip_bad_samples allows {self._limit}:\n{self._lines(found)}"
            )
        for each in step.faults:
            self._listed.append(each)
            self._peers.say(
                f"Warning: skipping a sample ({len(self._listed)} of at most {self._limit}): {self._line(each)}"
            )
        parts = len(self._feed.share.sizes)
        return Thinned(step.sizes, step.planned.samples - step.lost_in_all / parts) if step.lost_in_all else None

    def look_ahead(self, noticed: Callable[[], bool]) -> bool:
        """Call it after each step. `noticed` is whether this returned True on any rank the last time."""
        if not self._in_use:
            return False
        if noticed():
            self._share(self._ahead[-1])
        return self._load_a_step() and bool(self._ahead[-1].faults)

    def wants_a_save(self) -> bool:
        """Until a skip is in a checkpoint, a later attempt would train on that sample if it loaded by then."""
        if len(self._listed) == self._asked_for:
            return False
        if len(self._listed) > _SAVED_AT_ONCE and time.monotonic() < self._asked_at + _SAVE_SECONDS:
            return False
        self._asked_for, self._asked_at = len(self._listed), time.monotonic()
        return True

    def _without_known(self, request: BatchRequest) -> _Sifting:
        part = self._feed.share.part
        return _Sifting(request, frozenset(index for index in request.indices if (part, index) in self._known))

    def _load_a_step(self) -> bool:
        if not (planned := next(self._steps, None)):
            return False
        self._ahead.append(step := _LoadedStep(planned))
        for places in self._feed.mine(planned):
            sifted = next(self._loaded)
            # The workers run further ahead than what is known, and by another distance in each attempt.
            if not (sifting := self._without_known(sifted["request"])).without <= sifted["faults"].keys():
                sifted = self._sifter[sifting]
            step.batches.append(sifted["batch"])
            lost = [index for index in sifting.request.indices if index in sifted["faults"]] if places else []
            step.sizes.append(len(places or ()) - len(lost))
            at = planned.start.step, self._feed.share.part
            step.faults += [BadSample(*at, index, sifted["faults"][index]) for index in lost]
        return True

    def _share(self, step: _LoadedStep) -> None:
        lost = sorted(chain.from_iterable(self._peers.gather(step.faults)))
        new = {(each.part, each.index): each for each in lost if (each.part, each.index) not in self._known}
        step.faults, step.lost_in_all = list(new.values()), len(lost)
        self._known.update(new)

    def _line(self, sample: BadSample) -> str:
        host = f"host {sample.part}'s " if len(self._feed.share.sizes) > 1 else ""
        return f"in step {sample.step}, {host}{sample.fault}"

    def _lines(self, samples: list[BadSample]) -> str:
        return "\n".join(f"  {self._line(each)}" for each in samples)


def _tally(samples: list[BadSample]) -> str:
    return f"{len(samples)} sample{'s' * (len(samples) != 1)}"


@dataclass(frozen=True)
class _Sifting:
    request: BatchRequest
    without: frozenset[int]


class _Sifter(BatchSource):
    """Gives a dict, so that the loader finds the batch in it to pin."""

    def __getitem__(self, sifting: Any) -> dict[str, Any]:
        request, samples = sifting.request, []
        faults = dict.fromkeys(sifting.without, "")
        for index in (index for index in request.indices if index not in faults):
            try:
                samples.append(self._patiently(request, index))
            except SampleError as error:
                faults[index] = " ".join(str(error).replace(" cannot be loaded:", ":", 1).split())[:_FAULT_CHARACTERS]
        return {"request": request, "batch": self.collated(request, samples or self._filler(request)), "faults": faults}

    def _patiently(self, request: BatchRequest, index: int) -> Any:
        """A passing error changes nothing, as each try is under the same seed."""
        for pause in _RETRY_PAUSES_SECONDS:
            with suppress(SampleError):
                return self.sample(request, index)
            time.sleep(pause)
        return self.sample(request, index)

    def _filler(self, request: BatchRequest) -> list[Any]:
        """The rank must still run the micro-batch, for the others' collectives. It has no weight."""
        size, first = len(self.dataset), request.indices[0]
        # Spread out, since it may be a whole shard that is bad.
        for offset in range(1, size, max(1, size // _STAND_INS_TRIED)):
            with suppress(SampleError):
                return [self.sample(request, (first + offset) % size) for _ in request.indices]
        return [self.sample(request, first) for _ in request.indices]
