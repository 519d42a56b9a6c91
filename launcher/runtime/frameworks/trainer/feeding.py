"""Gives the Trainer its micro-batches and their seeds, whatever the world size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.data import DataLoader

from launcher.runtime.frameworks.batches import MicroBatches, Slot
from launcher.runtime.frameworks.patching import replacing_method
from launcher.runtime.frameworks.trainer.loss_scale import ignores_the_count
from launcher.runtime.training.seeds import reseed

_IGNORED = -100


class _Counter(DataLoader):
    """Nobody looks at what it gives, so it skips a loader's fetching and collating."""

    def __iter__(self) -> Any:
        return iter(range(len(self)))


class Feeding:
    """The Trainer's own loader only counts. The batches come from here, by the number of the step."""

    def __init__(self, trainer: Any, batches: MicroBatches, seed: int, timing: Callable[[Any], Iterator[Any]]) -> None:
        self._trainer, self._batches, self._seed, self._timing = trainer, batches, seed, timing
        self._loading: tuple[int, Iterator[Any]] | None = None  # the step that comes next, and its source
        self._slots: list[Slot] = []
        self._idle, self._is_filler = 0, False
        self.loss_is_a_mean: bool | None = None  # found at the run's first step

    def install(self, patches: ExitStack) -> None:
        trainer, batches = self._trainer, self._batches
        turns: Any = range(batches.steps_per_epoch * batches.plan.accumulation)
        counters = [_Counter(turns)]
        methods: dict[str, Callable[..., Any]] = {
            "get_train_dataloader": lambda own: counters.pop() if counters else own(),
            "num_examples": lambda own, loader: len(batches.source) if type(loader.dataset) is range else own(loader),
            "get_batch_samples": self._batch_samples,
            "training_step": self._training_step,
            "compute_loss": self._compute_loss,
        }
        for name, method in methods.items():
            patches.enter_context(replacing_method(trainer, name, method))
        patches.enter_context(replacing_method(trainer.callback_handler, "on_train_begin", self._show_the_loader))
        patches.callback(setattr, self, "_loading", None)

    def _show_the_loader(self, own: Any, *args: Any) -> Any:
        self._trainer.callback_handler.train_dataloader = self._batches.source.loader
        return own(*args)

    def _batch_samples(self, own: Any, _: Any, __: int, *rest: Any) -> tuple[list[Any], Any]:
        done = self._trainer.state.global_step
        epoch, step = divmod(done, self._batches.steps_per_epoch)
        if not step or not self._loading or self._loading[0] != done:
            self._loading = done, self._timing(self._batches.load(epoch, step))
        self._slots = self._batches.slots(step)
        samples = [next(self._loading[1]) for _ in self._slots]
        self._loading = done + 1, self._loading[1]
        reseed(self._seed, "before", done)
        counted = (
            each if slot.place >= 0 else _unlabelled(each) for each, slot in zip(samples, self._slots, strict=True)
        )
        # An epoch's short last step is made up with turns that do nothing. transformers 4 loses it after a resume.
        self._idle = self._batches.plan.accumulation - len(samples)
        return [{}] * self._idle + samples, own(counted, len(samples), *rest)[1]

    def _training_step(self, own: Any, model: Any, batch: Any, count: Any = None) -> Any:
        if self._idle:
            self._idle -= 1
            return torch.zeros((), device=self._trainer.args.device)
        trainer, slot = self._trainer, self._slots.pop(0)
        if self.loss_is_a_mean is None:
            self.loss_is_a_mean = ignores_the_count(trainer, model, batch, count, self._batches.peers)
        # What the Trainer divides a mean loss by. DDP then averages over the ranks.
        trainer.current_gradient_accumulation_steps = slot.in_step / trainer.args.world_size
        reseed(self._seed, "micro-batch", trainer.state.global_step, slot.place)
        self._is_filler = slot.place < 0
        try:
            return own(model, batch, None if self.loss_is_a_mean else count)
        finally:
            self._is_filler = False
            if not self._slots:
                reseed(self._seed, "after", trainer.state.global_step)

    def _compute_loss(self, own: Any, *args: Any, **kwargs: Any) -> Any:
        loss = own(*args, **kwargs)
        return loss * 0 if self._is_filler else loss


def _unlabelled(batch: Any) -> Any:
    """So that a filler adds nothing to the step's count of tokens."""
    keys = [key for key in ("labels", "shift_labels") if isinstance(batch.get(key), torch.Tensor)]
    return {**batch, **{key: torch.full_like(batch[key], _IGNORED) for key in keys}}
