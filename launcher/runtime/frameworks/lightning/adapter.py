"""Wraps the Trainer's constructor, `fit` and `save_checkpoint`."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial, wraps
from importlib import import_module
from itertools import count
from typing import Any
from unittest.mock import patch

import torch

from launcher.runtime.frameworks.lightning.cluster import Placement
from launcher.runtime.frameworks.lightning.saving import saved_files
from launcher.runtime.frameworks.lightning.training import SteeredFit
from launcher.runtime.frameworks.saying import check_version, print_metrics, say_once
from launcher.runtime.signals import tell_supervisor

TESTED = ("2.4", "2.6")
_fits, _placement = count(), Placement()


def adapt(pl: Any) -> None:
    trainer_class = pl.Trainer
    own_init, own_fit, own_save = trainer_class.__init__, trainer_class.fit, trainer_class.save_checkpoint

    @wraps(own_init)
    def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        tell_supervisor("runtime")
        check_version("Lightning", pl.__version__, *TESTED)
        own_init(trainer, *args, **_placement.arguments(pl, kwargs))
        # Its handler of SIGTERM can deadlock, and otherwise exits with 0.
        trainer._signal_connector.register_signal_handlers = _nothing
        trainer._logger_connector.log_metrics = partial(_log_metrics, trainer)

    @wraps(own_fit)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> None:
        run = partial(own_fit, trainer, *args, **kwargs)
        if trainer.fast_dev_run or any(getattr(each, "_early_exit", False) for each in trainer.callbacks):
            return run()  # a trial, as the Tuner's are
        with saved_files().after_fitting(pl, trainer):
            if not next(_fits):
                return SteeredFit(pl, trainer).run(run)
            say_once(
                "Warning: only the first fit() has checkpoints and `scaling`. The cluster, the metrics and the model "
                "work for this one too, but after an interruption it starts again."
            )
            return run()

    @wraps(own_save)
    def save_checkpoint(trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        own_save(trainer, filepath, *args, **kwargs)
        saved_files().note(filepath)

    trainer_class.__init__, trainer_class.fit, trainer_class.save_checkpoint = init, fit, save_checkpoint
    _keep_evaluations_whole(import_module(f"{pl.__name__}.trainer.connectors.data_connector")._DataConnector)
    _keep_metrics_apart(import_module(f"{pl.__name__}.loops")._EvaluationLoop)
    _report_rates(pl.callbacks.LearningRateMonitor)


def _keep_evaluations_whole(connector_class: Any) -> None:
    own = connector_class._prepare_dataloader

    @wraps(own)
    def prepare(connector: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        if mode == "train" or not _placement.evaluates_alone:
            return own(connector, loader, shuffle, mode)
        accelerator = connector.trainer._accelerator_connector
        before, accelerator.use_distributed_sampler = accelerator.use_distributed_sampler, False
        try:
            return own(connector, loader, shuffle, mode)
        finally:
            accelerator.use_distributed_sampler = before

    connector_class._prepare_dataloader = prepare


def _keep_metrics_apart(loop_class: Any) -> None:
    """Where each rank has evaluated all samples, torchmetrics would count each once for every rank."""
    own = loop_class.run

    @wraps(own)
    def run(loop: Any) -> Any:
        with patch("torchmetrics.Metric.sync", _nothing) if _placement.evaluates_alone else nullcontext():
            return own(loop)

    loop_class.run = run


def _report_rates(monitor_class: Any) -> None:
    """It writes straight to the loggers."""
    own = monitor_class._extract_stats

    @wraps(own)
    def extract_stats(monitor: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (rates := own(monitor, trainer, *args, **kwargs)) and trainer.is_global_zero:
            print_metrics(trainer.fit_loop.epoch_loop._batches_that_stepped, {n: float(r) for n, r in rates.items()})
        return rates

    monitor_class._extract_stats = extract_stats


def _log_metrics(trainer: Any, metrics: dict[str, Any], step: int | None = None) -> None:
    """A logger of our own would move the script's checkpoints, which lie beside its first logger's files."""
    # A step is given for an evaluation's batches, which Lightning counts anew in each attempt.
    if metrics and step is None and trainer.is_global_zero:
        numbers = {name: float(each) for name, each in metrics.items() if isinstance(each, torch.Tensor | int | float)}
        at = int(numbers.get("step", trainer.fit_loop.epoch_loop._batches_that_stepped))
        print_metrics(at, {"epoch": trainer.current_epoch} | numbers)
    connector = trainer._logger_connector
    type(connector).log_metrics(connector, metrics, step)


def _nothing(*_: Any, **__: Any) -> None:
    pass
