"""The objects in a loop's `state`: what a checkpoint takes from them, and how they get it back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from launcher.contract.manifest import CheckpointError
from launcher.runtime.checkpoints.tensors import tree
from launcher.runtime.checkpoints.tensors.restored import Restored
from launcher.runtime.checkpoints.tensors.snapshot import is_sharded
from launcher.runtime.training.models import differences, unwrap
from launcher.runtime.training.retune import retune, setup_of
from launcher.runtime.training.schedule import Schedule

_SCALER = "@scaler"
_SETUP = "@setup"


class TrainingState:
    def __init__(self, holders: Mapping[str, Any], scaler: Any, say: Callable[[str], None]) -> None:
        for name, holder in holders.items():
            if not isinstance(name, str) or name.startswith("@"):
                raise TypeError(f"state has the key {name!r}. Use text that does not start with @.")
            if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
                raise TypeError(
                    f"state[{name!r}] is a {type(holder).__name__}, which has no state_dict and load_state_dict. "
                    "Pass the object itself, not its state."
                )
        self._holders = {name: unwrap(holder) for name, holder in holders.items()}
        self.scaler, self._say = scaler, say
        self._setup = {name: setup_of(holder) for name, holder in self._holders.items()}
        self.schedules = list(self._all(Schedule).values())
        parameters = {
            f"{name}/{key}": parameter
            for name, model in self._all(nn.Module).items()
            for key, parameter in model.named_parameters()
        }
        self.trained = [path for path, parameter in parameters.items() if parameter.requires_grad]
        self.mesh: Any = None  # that of the sharded tensors, once `rehearse` has found any
        optimizers = self._all(Optimizer)
        if not self.schedules and not any(self._setup[name]["settings"] for name in holders.keys() - optimizers):
            for name, optimizer in optimizers.items():
                if "initial_lr" in optimizer.param_groups[0]:
                    say(f"Warning: state[{name!r}] has an LR schedule that is not in `state`. Add it.")

    def __bool__(self) -> bool:
        return bool(self._holders)

    def _all(self, kind: Any) -> dict[str, Any]:
        return {name: holder for name, holder in self._holders.items() if isinstance(holder, kind)}

    def holds(self, model: nn.Module) -> bool:
        """Whether a restore is known to replace all of its parameters."""
        held = {id(each) for holder in self._all(nn.Module).values() for each in holder.parameters()}
        return all(id(each) in held for each in model.parameters())

    def capture(self) -> dict[str, Any]:
        states = {name: holder.state_dict() for name, holder in self._holders.items()}
        return {**states, _SETUP: self._setup, _SCALER: self.scaler.state_dict() if self.scaler else None}

    def rehearse(self) -> None:
        """Fails before the first step, and not at the first save, on a value that a checkpoint cannot hold."""
        for name, state in self.capture().items():
            tree.encode(state, name, self._note_mesh)

    def _note_mesh(self, path: str, tensor: Any) -> tree.Node:
        if is_sharded(tensor):
            self.mesh = tensor.device_mesh
            if self.mesh.shape != (dist.get_world_size(),):
                raise CheckpointError(
                    f"state {path} lies on a device mesh of shape {self.mesh.shape}. A checkpoint holds only tensors "
                    "that are sharded one way over all ranks, as job.wrap(model, shard=...) makes them."
                )
        return {}

    def restore(self, checkpoint: Restored, device: torch.device) -> None:
        saved = sorted(name for name in checkpoint.names if not name.startswith("@"))
        if saved != sorted(self._holders):
            raise checkpoint.mismatch(
                f"it holds {', '.join(saved)}, and `state` has {', '.join(sorted(self._holders))}"
            )
        if self.mesh and not checkpoint.sharded:
            raise checkpoint.mismatch("it was saved without sharding, and the model is now sharded")
        setup, scaler = checkpoint.load(_SETUP, device), checkpoint.load(_SCALER, device)
        # Models first: theirs is the clearest error, and an optimizer's state would only repeat it.
        for name, holder in (self._all(nn.Module) | self._holders).items():
            # These two move tensors to the device themselves, so it never holds two copies.
            state = checkpoint.load(name, None if isinstance(holder, nn.Module | Optimizer) else device)
            then, now = setup[name], self._setup[name]
            if then["class"] != now["class"]:
                theirs, ours = then["class"] or "of another kind", type(holder).__name__
                raise checkpoint.mismatch(f"its {name} is {theirs}, and this job's is {ours}")
            state = retune(state, then["settings"], now["settings"], name, self._say)
            try:
                holder.load_state_dict(state)
            except (RuntimeError, ValueError, KeyError) as error:
                found = differences(holder.state_dict(), state) if isinstance(holder, nn.Module) else None
                raise checkpoint.mismatch(f"state[{name!r}] does not fit it: {found or error}") from error
        if self.scaler and scaler:
            self.scaler.load_state_dict(scaler)
        elif self.scaler or scaler:
            self._say(f"The precision changed {'to' if self.scaler else 'from'} float16, which takes effect from here.")
