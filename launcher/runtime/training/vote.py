"""How the ranks come to save, stop or leave at one step without waiting for each other at every step."""

from __future__ import annotations

from enum import Flag, auto
from functools import reduce
from operator import and_, or_
from typing import Any

import torch
import torch.distributed as dist

from launcher.runtime.training.peers import Peers


class Wish(Flag):
    NONE = 0
    SAVE = auto()
    MILESTONE = auto()
    STOP = auto()  # the script is done
    LEAVE = auto()  # SIGTERM


class Vote:
    """After each step every rank casts its wishes, and normally reads the result a step later, when it is long in.

    A rank with a wish waits for the result. If all ranks have that wish, all are waiting and it is granted at once.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers.another_line()
        self._ballots = torch.zeros(peers.size, dtype=torch.int32, device="cpu")
        self._counting: Any = None
        self._carried = Wish.NONE

    def outstanding(self) -> Wish:
        """What some rank wished earlier and was not yet granted. The same on every rank."""
        self._carried |= self._result()[0]
        return self._carried

    def decide(self, mine: Wish, *, landmark: bool) -> Wish:
        """What all ranks do now. At a `landmark`, which must be the same on each, all wait and nothing is put off."""
        earlier = self.outstanding()
        ballot = torch.tensor([mine.value], dtype=torch.int32, device="cpu")
        if self._peers.group:
            # Gathering goes round gloo's ring once, and reducing twice.
            self._counting = dist.all_gather(list(self._ballots.split(1)), ballot, self._peers.group, async_op=True)
        else:
            self._ballots = ballot
        all_wait = landmark or bool(earlier)
        if not (all_wait or mine):
            return Wish.NONE
        wished, unanimous = self._result()
        # A stop on some ranks takes one more step, also when a timer or a signal happens to have everyone waiting.
        # Otherwise an interruption would change where the run ends.
        put_off = Wish.STOP in wished and Wish.STOP not in unanimous | earlier and not landmark
        if put_off or not (all_wait or unanimous):
            return Wish.NONE
        self._carried = Wish.NONE
        self._ballots.zero_()
        return earlier | wished

    def _result(self) -> tuple[Wish, Wish]:
        """What any rank wished in the last vote, and what all did."""
        if self._counting:
            self._counting.wait()
            self._counting = None
        ballots = self._ballots.tolist()
        return Wish(reduce(or_, ballots)), Wish(reduce(and_, ballots))
