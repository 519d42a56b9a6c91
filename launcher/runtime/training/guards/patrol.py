"""When each guard runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from launcher.contract.manifest import CheckpointError
from launcher.runtime.checkpoints.tensors.snapshot import read_back
from launcher.runtime.training.fingerprint import memory_of
from launcher.runtime.training.guards.agreement import Agreement
from launcher.runtime.training.guards.omissions import Omissions
from launcher.runtime.training.guards.round_trip import Loss, losses_in
from launcher.runtime.training.guards.updates import Optimizers
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.state.holders import TrainingState

_IDLE_STEPS = 3
_NO_RATE = 1e-15


class Guards:
    """Checks come after 1, 2, 4, 8... steps of an attempt, and at each checkpoint. So a fault shows soon, for little.

    The count starts again when something begins to train that had not.
    """

    def __init__(self, peers: Peers, state: TrainingState, objects: Sequence[Any]) -> None:
        self._peers, self._state = peers, state
        self._said: set[str] = set()
        self.optimizers = Optimizers(state, objects)
        states = self._capture()
        self.omissions = Omissions(state, states, objects, self._warn) if state and peers.rank == 0 else None
        self._agreement = Agreement(peers, state, self.optimizers) if peers.size > 1 else None
        self._keys = {
            name: set(states[name]) for name, each in state.holders.items() if isinstance(each, nn.Module) and states
        }
        self._steps = self._idle = 0
        self._resumed = False
        self._frozen: list[nn.Parameter] = []
        self._filled: set[tuple[int, int]] = set()
        self._stepped: dict[int, Optimizer] = {}

    def begin(self, *, resumed: bool) -> None:
        """After the restore."""
        self._resumed = resumed
        self._frozen = [each for each in self._state.parameters.values() if not each.requires_grad]
        if self._agreement:
            self._agreement.begin(self._capture())

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._agreement and (self._steps + 1).bit_count() == 1:
            self.optimizers.note_loss(loss)

    def before_save(self, *, last: bool) -> None:
        if self.omissions:
            self.omissions.look_for_latecomers(last=last)

    def before_update(self, optimizer: Optimizer, *, early: bool) -> None:
        """`early`: the step has micro-batches left."""
        self.optimizers.add(optimizer)
        self._stepped[id(optimizer)] = optimizer
        if self.omissions:
            self.omissions.note_step(optimizer)
        if early:
            self._warn(
                "an optimizer steps inside `for batch in step`, before the last micro-batch. How many of those a rank "
                "gets depends on the cluster, and so does the result. Update after that loop."
            )

    @property
    def has_updated(self) -> bool:
        return bool(self._stepped)

    def after_step(self) -> bool:
        """Whether something has begun to train since the step before. The ranks may not all say the same."""
        stepped, self._stepped = list(self._stepped.values()), {}
        self._steps += 1
        if self.omissions and self._state.saved:
            self.omissions.after_step(first=self._steps == 1)
        if self._resumed and stepped:
            self._watch_rates([group.get("lr") for each in stepped for group in each.param_groups])
        filled = {
            (id(each), len(each.param_groups)) for each in self._state.optimizers.values() if vars(each).get("state")
        }
        frozen = [each for each in self._frozen if not each.requires_grad]
        news = len(frozen) < len(self._frozen) or not filled <= self._filled
        self._frozen, self._filled = frozen, filled | self._filled
        return news and self._steps > 1

    def restart(self) -> None:
        self._steps = 1

    @property
    def due(self) -> bool:
        return self._steps.bit_count() == 1

    def check(self, step: int) -> dict[str, Any]:
        """Collective. Gives the state that it has checked."""
        states = self._capture()
        if self._agreement:
            self._agreement.check(step, states)
        if self._state.saved and self._steps == 1:
            self._check_round_trip(states)
        if self.omissions and states:
            self.omissions.check(states)
        for name, keys in self._keys.items():
            if other := keys ^ set(states.get(name, keys)):
                self._warn(
                    f"{name} has gained or lost {min(other)} since the loop began, so a restarted script could not "
                    "load its checkpoint. Build the whole model before the loop."
                )
        return states

    def checksum_of(self, tensor: torch.Tensor) -> Any:
        """For a tensor of the state that `check` has just given. None if it was not compared."""
        return self._agreement and self._agreement.checksums.get(memory_of(tensor))

    def _capture(self) -> dict[str, Any]:
        return self._state.capture() if self._state.saved else {}

    def _check_round_trip(self, states: Mapping[str, Any]) -> None:
        losses, originals = [], self._state.originals
        if self._peers.rank == 0:
            try:
                losses = losses_in(states, read_back(states, originals), originals)
            except CheckpointError as error:
                losses = [Loss(str(error), True)]
        losses = self._peers.from_first(losses)
        if certain := [loss.problem for loss in losses if loss.certain]:
            advice = ". Have state_dict() return plain tensors that hold all of it, and load_state_dict() rebuild it."
            raise CheckpointError(certain[0] + ("" if certain[0].endswith(".") else advice))
        if losses:
            self._warn(f"{losses[0].problem}. See that load_state_dict() turns it back.")

    def _watch_rates(self, rates: list[Any]) -> None:
        self._idle = self._idle + 1 if all(isinstance(rate, float) and abs(rate) < _NO_RATE for rate in rates) else 0
        if self._idle == _IDLE_STEPS:
            self._warn("the LR is 0, so these steps change nothing. If the run was made longer, lengthen its schedule.")

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._peers.say(f"Warning: {text}")
