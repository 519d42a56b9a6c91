"""Writes a checkpoint in the Trainer's own layout, and checks that the Trainer has read all of it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from copy import copy, deepcopy
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from launcher.contract.manifest import CheckpointError
from launcher.contract.position import OWN_FOLDER
from launcher.runtime.checkpoints.tensors.compound import local
from launcher.runtime.frameworks.copies import Copier
from launcher.runtime.frameworks.files import files_in, link, staged
from launcher.runtime.frameworks.saying import say_once
from launcher.runtime.training.fingerprint import fingerprints, memory_of
from launcher.runtime.training.guards.finite import check_weights
from launcher.runtime.training.peers import Peers

# The Trainer takes any folder directly in a checkpoint that holds an adapter for one more adapter.
_BEST = f"{OWN_FOLDER}/best"
_CHECKSUMS = f"{OWN_FOLDER}/weights.json"
_FOR_RESUMING = ("optimizer", "scheduler.pt", "scaler.pt", "rng_state")


class TrainerFiles:
    def __init__(self, trainer: Any, peers: Peers, *, by_trainer: bool) -> None:
        """`by_trainer`: the Trainer writes while training waits, as only it knows its shards or its random state."""
        self._trainer, self._peers, self._copier = trainer, peers, Copier()
        self._by_trainer = by_trainer

    def take(self, folder: Path, spare: Path | None) -> Callable[[], None] | None:
        if self._by_trainer:
            self._let_the_trainer_write(folder)
        self._link_best(folder)
        target = spare if self._peers.rank else folder
        return self._copy_for(target) if target and not self._by_trainer else None

    def _let_the_trainer_write(self, folder: Path) -> None:
        trainer, args = self._trainer, self._trainer.args
        settings: dict[str, Any] = {
            "save_only_model": False,
            "save_total_limit": None,
            "push_to_hub": False,
            "save_on_each_node": False,
        }
        check_weights(trainer.state.global_step, {name: local(each) for name, each in self.model.named_parameters()})
        with (
            staged(folder, self._peers, f"checkpoint-{trainer.state.global_step}") as written,
            patch.multiple(args, output_dir=str(written.parent), **settings),
            patch.object(trainer, "state", deepcopy(trainer.state)),
        ):
            # Or it would take this one for the best, which is the script's own.
            trainer.state.best_global_step, best_step = None, trainer.state.best_global_step
            trainer._save_checkpoint(trainer.model_wrapped, None)  # noqa: SLF001 (no public method writes all of one)
            trainer.state.best_global_step = best_step
            if self._peers.rank == 0:
                _with_callbacks(trainer).save_to_json(str(written / "trainer_state.json"))

    def _copy_for(self, folder: Path) -> Callable[[], None]:
        trainer, model = self._trainer, self.model
        # Elsewhere a frozen weight may still change, as an averaged teacher's does. PEFT does not write them.
        unsaved = model.parameters() if hasattr(model, "peft_config") else ()
        frozen = {memory_of(each) for each in unsaved if not each.requires_grad}
        parts = {"optimizer.pt": trainer.optimizer, "scheduler.pt": trainer.lr_scheduler}
        parts |= {"scaler.pt": trainer.accelerator.scaler} if trainer.accelerator.scaler else {}
        states = {name: part.state_dict() for name, part in parts.items()}
        weights, states = self._copier.copy([model.state_dict(), states], frozen)
        state, trained = _with_callbacks(trainer), self._trained_names()
        tokenizer = self._tokenizer_files if self._peers.rank == 0 else {}

        def write() -> None:
            check_weights(state.global_step, {name: weights[name] for name in trained})
            (folder / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
            (folder / _CHECKSUMS).write_text(json.dumps(fingerprints((name, weights[name]) for name in trained)))
            _save_weights(model, weights, folder)
            for name, each in states.items():
                torch.save(each, folder / name)
            state.save_to_json(str(folder / "trainer_state.json"))
            for name, data in tokenizer.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)

        return write

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        """Taken once, and in the thread that trains: a fast tokenizer refuses to be used by two at a time."""
        trainer = self._trainer
        tokenizer = trainer.processing_class
        if tokenizer is None:
            tokenizer = getattr(trainer.data_collator, "tokenizer", None)
        if not hasattr(tokenizer, "save_pretrained"):
            return {}
        with TemporaryDirectory() as folder:
            try:
                tokenizer.save_pretrained(folder)
            except Exception as error:  # a script's own class may not be able to, and no resume needs it
                say_once(f"Warning: checkpoints will hold no tokenizer, since its save_pretrained raises {error!r}.")
                return {}
            return {name: path.read_bytes() for name, path in files_in(Path(folder)).items()}

    @property
    def model(self) -> Any:
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    def _trained_names(self) -> list[str]:
        saved = self.model.state_dict().keys()
        return [name for name, each in self.model.named_parameters() if each.requires_grad and name in saved]

    def _link_best(self, folder: Path) -> None:
        """The script's own checkpoints are gone after an interruption."""
        best = self.best()
        if best and self._peers.leads_host:
            for name, path in files_in(best).items():
                if not name.startswith(_FOR_RESUMING):
                    link(path, folder / _BEST / name)

    def best(self) -> Path | None:
        """Collective. This host's folder for the script's best checkpoint, which only the first may know of."""
        trainer = self._trainer
        if trainer.args.metric_for_best_model is None:
            return None
        best = self._peers.from_first(trainer.state.best_model_checkpoint)
        return Path(trainer.args.output_dir, Path(best).name) if best else None

    def put_back_best(self, folder: Path) -> Path | None:
        """Collective. Returns where it is now."""
        old = json.loads((folder / "trainer_state.json").read_bytes())["best_model_checkpoint"]
        if not old:
            return None
        best = Path(self._trainer.args.output_dir, Path(old).name)
        if self._peers.leads_host:
            link(folder / _BEST, best)
        self._peers.barrier()
        return best if best.is_dir() else None

    def check_loaded(self, folder: Path) -> None:
        """The Trainer only logs the weights that it could not place."""
        if (folder / _CHECKSUMS).exists():
            saved, live = json.loads((folder / _CHECKSUMS).read_bytes()), self.model.state_dict()
            found = fingerprints((name, live[name]) for name in saved if name in live)
            if wrong := [name for name in saved if found.get(name) != saved[name]]:
                raise CheckpointError(
                    f"the Trainer did not restore {wrong[0]} from {folder.name}. The script must build the same model "
                    "as before, and its save_pretrained must write every weight that is trained."
                )


def _with_callbacks(trainer: Any) -> Any:
    from transformers.trainer_callback import ExportableState

    state = deepcopy(trainer.state)
    exported: dict[str, list[Any]] = {}
    for each in trainer.callback_handler.callbacks:
        if isinstance(each, ExportableState):
            exported.setdefault(type(each).__name__, []).append(deepcopy(each.state()))
    state.stateful_callbacks |= {name: each if each[1:] else each[0] for name, each in exported.items()}
    return state


def _save_weights(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    if not hasattr(model, "save_pretrained"):
        torch.save(weights, folder / "pytorch_model.bin")
        return
    if hasattr(type(model), "should_save_on_this_rank") and not model.should_save_on_this_rank(True):
        # Or it would write no spare copy.
        model = copy(model)
        model.should_save_on_this_rank = lambda _: True
    # The Trainer loads by the model's own names, and not by those of the file that the model came from.
    renames = "save_original_format" in inspect.signature(model.save_pretrained).parameters
    model.save_pretrained(folder, state_dict=weights, **({"save_original_format": False} if renames else {}))
