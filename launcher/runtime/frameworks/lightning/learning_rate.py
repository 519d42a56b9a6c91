"""Gives a Lightning script the rate from `scaling`."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from launcher.runtime.frameworks.rates import RateCurves, change_rate, peak_rate
from launcher.runtime.frameworks.saying import replaced


class LearningRate:
    def __init__(self, trainer: Any) -> None:
        """Make it once the script has made its optimizers, and before a checkpoint is loaded into them."""
        self._trainer, self._schedulers = trainer, [each.scheduler for each in trainer.lr_scheduler_configs]
        self.value = next(filter(None, map(peak_rate, trainer.optimizers)), None)
        self.curves = RateCurves(self._schedulers)

    def choose(self, rate: float | None, *, fresh: bool) -> None:
        if not (rate and (theirs := self.value)):
            return
        self.value = replaced("The learning rate", theirs, rate, "by `scaling`")
        if fresh:
            self.change_from(theirs)
        module = self._trainer.lightning_module
        # Where Lightning's Tuner looks, and where a warm-up by hand reads it.
        for holder in (each for each in (vars(module), module.hparams) if isinstance(each, MutableMapping)):
            for name in ("lr", "learning_rate"):
                if isinstance(holder.get(name), float) and holder[name] == theirs:
                    holder[name] = rate

    def change_from(self, old: float | None) -> None:
        if old and self.value and old != self.value:
            change_rate(self._trainer.optimizers, self._schedulers, old, self.value)
