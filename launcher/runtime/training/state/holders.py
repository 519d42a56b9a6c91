"""The objects in a loop's `state`: what a checkpoint takes from them, and how they get it back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from launcher.contract.manifest import CheckpointError
from launcher.runtime.checkpoints.tensors import tree
from launcher.runtime.checkpoints.tensors.compound import is_sharded, is_wrapper, local
from launcher.runtime.checkpoints.tensors.restored import Restored
from launcher.runtime.checkpoints.tensors.snapshot import CHANGES
from launcher.runtime.training.fingerprint import fingerprints
from launcher.runtime.training.models import WrappedModel, unwrap
from launcher.runtime.training.schedule import Schedule
from launcher.runtime.training.state.curves import ResumePoint, Schedulers
from launcher.runtime.training.state.gradients import LeftoverGradients
from launcher.runtime.training.state.groups import ParameterGroups, parameters_in
from launcher.runtime.training.state.inventory import outermost, reached_by
from launcher.runtime.training.state.loading import fillable, load_module, loading_faithfully
from launcher.runtime.training.state.modes import Modes
from launcher.runtime.training.state.retune import Change, retune, setup_of
from launcher.runtime.training.state_dicts import differences

_SCALER = "@scaler"
_SETUP = "@setup"
_LAYOUT = "@layout"


class TrainingState:
    def __init__(
        self,
        holders: Mapping[str, Any],
        scaler: Any,
        say: Callable[[str], None],
        *,
        wrapped: Sequence[WrappedModel],
        candidates: Iterable[Any],
        saved: bool,
    ) -> None:
        """`candidates` may be behind a holder. Unless the state is `saved`, no optimizer is asked for its own."""
        for name, holder in holders.items():
            if not isinstance(name, str) or name.startswith("@"):
                raise TypeError(f"state has the key {name!r}. Use text that does not start with @.")
            if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
                raise TypeError(
                    f"state[{name!r}] is a {type(holder).__name__}, which has no state_dict and load_state_dict. "
                    "Pass the object itself, not its state."
                )
        self.holders = {name: unwrap(holder) for name, holder in holders.items()}
        self.scaler, self.wrapped, self.saved, self._say = scaler, wrapped, saved and bool(holders), say
        self._setup = {name: setup_of(holder) for name, holder in self.holders.items()}
        self.schedules = list(self._all(Schedule).values())
        asked = {
            name: (lambda holder=holder: holder.state_dict()) if saved or not isinstance(holder, Optimizer) else list
            for name, holder in self.holders.items()
        }
        # For each entry, the object and all that it holds.
        self.behind = {
            name: [holder, *(each for each in reached if each is not holder)]
            for (name, holder), reached in zip(
                self.holders.items(), reached_by(asked, candidates).values(), strict=True
            )
        }
        self.optimizers = self._named(self._all(Optimizer), lambda held: [o for o in held if isinstance(o, Optimizer)])
        self.models = self._find_models()
        self.parameters = _parameters_of(self.models)
        self._unfrozen = {path for path, each in self.parameters.items() if each.requires_grad}
        self.groups = ParameterGroups(self.optimizers, self.parameters)
        self.gradients = LeftoverGradients(self.parameters)
        self._modes = Modes(self.models, self.parameters)
        self._schedulers = Schedulers(self.held.values())
        self._numbers: dict[str, int] = {}  # as the script sets up objects of its own, once `rehearse` has noted them
        self.mesh: Any = None  # that of the sharded tensors, once `rehearse` has found any
        self.originals: dict[str, Any] = {}  # the wrapper tensors that the script makes before the loop, by path

    def __bool__(self) -> bool:
        return bool(self.holders)

    @property
    def held(self) -> dict[int, Any]:
        return {id(each): each for objects in self.behind.values() for each in objects}

    @property
    def trained(self) -> list[str]:
        """The parameters in `state` that are not frozen, or were not at first."""
        trained = (path for path, each in self.parameters.items() if each.requires_grad or path in self._unfrozen)
        return [path for path in trained if not path.startswith("@")]

    def _all(self, kind: Any) -> dict[str, Any]:
        return {name: holder for name, holder in self.holders.items() if isinstance(holder, kind)}

    def _named(self, named: dict[str, Any], choose: Callable[[list[Any]], list[Any]]) -> dict[str, Any]:
        """Adds those behind the holders, under names that are the same in every attempt."""
        for name, held in self.behind.items():
            for each in choose(held):
                _name(named, f"{name}.{type(each).__name__}", each)
        return named

    def _find_models(self) -> dict[str, nn.Module]:
        models = self._all(nn.Module)
        for each in self.wrapped:
            _name(models, f"@{type(each.module).__name__}", each.module)
        return self._named(models, outermost)

    def holds(self, model: nn.Module) -> bool:
        """Whether a restore is known to replace all of its parameters."""
        held = {id(each) for holder in self._all(nn.Module).values() for each in holder.parameters()}
        return all(id(each) in held for each in model.parameters())

    def take_in_new_groups(self, position: int) -> None:
        """Puts groups that an optimizer has gained under its schedule."""
        for name in self.groups.resized():
            optimizer = self.optimizers[name]
            if self.saved:
                self.groups.check_resumable(name)
            self._schedulers.extend(optimizer)
            rates = [(group, group["lr"]) for group in optimizer.param_groups if "initial_lr" in group]
            for schedule in self.schedules:
                schedule.apply(position)
            for group, rate in rates:
                group["lr"] = rate

    def capture(self) -> dict[str, Any]:
        states = {name: holder.state_dict() for name, holder in self.holders.items()}
        states |= {_SETUP: self._setup, _SCALER: self.scaler.state_dict() if self.scaler else None}
        states[_LAYOUT] = {"groups": self.groups.members(), "dtypes": self._dtypes(), "numbers": self._numbers}
        states[_LAYOUT]["modules"] = list(self._all(nn.Module))  # for `launch fetch`, which cannot ask the objects
        changes = {
            "modes": self._modes.switched(),
            "groups": self.groups.changed(),
            "gradients": self.gradients.needed(),
        }
        return {**states, CHANGES: changes} if any(changes.values()) else states

    def _dtypes(self) -> set[str]:
        return {str(each.dtype) for optimizer in self.optimizers.values() for each in parameters_in(optimizer)}

    def rehearse(self) -> None:
        """Fails before the first step, and not at the first save, on a value that a checkpoint cannot hold."""
        for name, state in self.capture().items():
            if name in self.holders and not self._setup[name]["settings"] and type(state) is dict:
                self._numbers |= {f"{name}/{key}": each for key, each in state.items() if type(each) is int}
            tree.encode(state, name, self._note_mesh)
            for path, leaf in tree.leaves(state, name):
                if isinstance(leaf, torch.Tensor) and is_wrapper(local(leaf)):
                    self.originals[path] = leaf

    def _note_mesh(self, path: str, tensor: Any) -> tree.Node:
        if is_sharded(tensor):
            self.mesh = tensor.device_mesh
            if self.mesh.shape != (dist.get_world_size(),):
                raise CheckpointError(
                    f"state {path} lies on a device mesh of shape {self.mesh.shape}. A checkpoint holds only tensors "
                    "that are sharded one way over all ranks, as job.wrap(model, shard=...) makes them."
                )
        return {}

    def early_reader(self, device: torch.device) -> Callable[[Restored], None]:
        """Collective. Gives a function that reads the bulk of a checkpoint, to where it will stay, before `restore`."""
        models = fillable(self._all(nn.Module))

        def read(checkpoint: Restored) -> None:
            for name, tensors in models.items():
                checkpoint.read_into(name, tensors)
            for name, optimizer in self._all(Optimizer).items():
                # Otherwise the optimizer knows best where each tensor goes.
                on_one = {each.device for each in parameters_in(optimizer)} == {device}
                checkpoint.read_ahead(name, device if on_one else None)

        return read

    def restore(self, checkpoint: Restored, device: torch.device, at: ResumePoint) -> None:
        saved = sorted(name for name in checkpoint.names if not name.startswith("@"))
        if saved != sorted(self.holders):
            odd = [f"{name} is {'gone' if name in saved else 'new'}" for name in sorted({*saved} ^ {*self.holders})]
            both = f"it holds {', '.join(saved)}, and `state` has {', '.join(sorted(self.holders))}"
            raise checkpoint.mismatch(f"{both} ({', '.join(odd)})")
        if self.mesh and not checkpoint.sharded:
            raise checkpoint.mismatch("it was saved without sharding, and the model is now sharded")
        setup, scaler = checkpoint.load(_SETUP, device), checkpoint.load(_SCALER, device)
        layout: dict[str, Any] = checkpoint.load(_LAYOUT, None) if _LAYOUT in checkpoint.names else {}
        changes: dict[str, Any] = checkpoint.load(CHANGES, None) if CHANGES in checkpoint.names else {}
        # Models first: theirs is the clearest error, and an optimizer's state would only repeat it.
        models = self._all(nn.Module)
        retuned = {name: self._load(name, checkpoint, setup[name], None) for name in models}
        if misfit := self.groups.misfit(layout.get("groups", {}), changes.get("groups", []), self.holders):
            raise checkpoint.mismatch(misfit)
        self.groups.restore(layout.get("groups", {}), changes.get("groups", []), self._say)
        for name in changes.get("groups", []):
            self._schedulers.extend(self.optimizers[name], restoring=True)
        # Where the script has changed the weights' dtype, the optimizers' state is meant to follow.
        with loading_faithfully(self.optimizers.values(), uncast=layout.get("dtypes") == self._dtypes()):
            for name in [name for name in self.holders if name not in models]:
                retuned[name] = self._load(name, checkpoint, setup[name], device)
        if at.other_length:
            self._warn_of_undone(layout.get("numbers", {}))
        for name, held in self.behind.items():
            self._schedulers.follow(held, retuned[name], at, self._say)
        self._restore_gradients(changes.get("gradients", {}))
        self._modes.restore(changes.get("modes", {}))
        if self.scaler and scaler:
            self.scaler.load_state_dict(scaler)
        elif self.scaler or scaler:
            self._say(f"The precision changed {'to' if self.scaler else 'from'} float16, which takes effect from here.")

    def _load(self, name: str, checkpoint: Restored, then: Mapping[str, Any], device: Any) -> list[Change]:
        holder, now = self.holders[name], self._setup[name]
        if then["class"] != now["class"]:
            theirs, ours = then["class"] or "of another kind", type(holder).__name__
            raise checkpoint.mismatch(f"its {name} is {theirs}, and this job's is {ours}")
        # These two move tensors to the device themselves, so it never holds two copies.
        standard = isinstance(holder, nn.Module | Optimizer)
        state, changes = checkpoint.load(name, None if standard else device), list[Change]()
        # An entry that gathers its state on rank 0 shows no settings on the others.
        if now["settings"] is not None:
            state, changes = retune(state, then["settings"], now["settings"], name)
        for line in filter(None, (change.announcement for change in changes)):
            self._say(line)
        given = {} if standard else fingerprints(tree.leaves(state, name))
        try:
            load_module(holder, state) if isinstance(holder, nn.Module) else holder.load_state_dict(state)
        except (RuntimeError, ValueError, KeyError) as error:
            found = differences(holder.state_dict(), state) if isinstance(holder, nn.Module) else None
            raise checkpoint.mismatch(f"state[{name!r}] does not fit it: {found or error}") from error
        taken = {} if standard else fingerprints(tree.leaves(holder.state_dict(), name))
        if lost := [path for path, value in given.items() if taken.get(path) != value]:
            self._say(f"Warning: {lost[0]} is not what the checkpoint holds. See that load_state_dict restores it.")
        return changes

    def _warn_of_undone(self, then: Mapping[str, int]) -> None:
        """In an object of the script's own, a setting cannot be told from state."""
        for path in sorted(then.keys() & self._numbers.keys()):
            if then[path] != self._numbers[path]:
                self._say(
                    f"Warning: {path} was set up as {then[path]} and now as {self._numbers[path]}, but it is restored "
                    "from the checkpoint. If it is a setting, leave it out of state_dict()."
                )

    def _restore_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        dense = {id(self.parameters.get(path)) for path, gradient in gradients.items() if not gradient.is_sparse}
        for each in self.wrapped if dense else ():
            each.put_gradients_in_buckets(dense)
        self.gradients.restore(gradients)


def _name(named: dict[str, Any], name: str, value: Any) -> None:
    if not any(value is each for each in named.values()):
        while name in named:
            name += "'"
        named[name] = value


def _parameters_of(models: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    """Each under its first name."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for name, model in models.items():
        for key, parameter in model.named_parameters():
            found.setdefault(id(parameter), (f"{name}/{key}", parameter))
    return dict(found.values())
