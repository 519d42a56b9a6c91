"""Fits a Trainer's arguments to the ranks that the job has started."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

import torch

from launcher.runtime.cuda_start import ask_for_the_cpu
from launcher.runtime.frameworks import fsdp_on_cpus
from launcher.runtime.frameworks.saying import replaced, say_once
from launcher.runtime.training.cluster import world_size

_REASON = "for this cluster"
_STARTS_PROCESSES = ("ddp_spawn", "ddp_fork", "ddp_notebook")


class Placement:
    """Remembers what the script's first Trainer asked for."""

    def __init__(self) -> None:
        self._for_one_process: bool | None = None

    @property
    def evaluates_alone(self) -> bool:
        """A script for one process gathers nothing, so each rank's metrics and predictions must be the whole."""
        return bool(self._for_one_process) and world_size() > 1

    def arguments(self, pl: Any, theirs: dict[str, Any]) -> dict[str, Any]:
        given = {"accelerator": "auto", "strategy": "auto", "devices": "auto", "num_nodes": 1} | theirs
        one_device = _count(given["devices"]) == 1 and given["num_nodes"] == 1
        if self._for_one_process is None:
            alone = given["strategy"] == "auto" or _is_single(pl, given["strategy"])
            self._for_one_process = alone and given["num_nodes"] == 1 and _count(given["devices"]) in (1, None)
            if self.evaluates_alone:
                say_once("Each rank evaluates and predicts all samples. To divide them, give the Trainer a strategy.")
        elif one_device and not self._for_one_process:
            # As Lightning advises for a test, often on the first rank alone.
            return theirs | _accelerator(given)
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        ours = {"devices": devices, "num_nodes": world_size() // devices}
        for name, value in ours.items():
            if given[name] != "auto":
                replaced(name, given[name], value, _REASON)
        return theirs | _accelerator(given) | ours | _strategy(pl, given)


def _count(devices: Any) -> int | None:
    """None for all that there are."""
    if isinstance(devices, str):
        devices = int(devices) if devices.isdigit() else [each for each in devices.split(",") if each.strip()]
        if devices in (["auto"], ["-1"]):
            return None
    return None if devices == -1 else devices if isinstance(devices, int) else len(devices)


def _accelerator(given: dict[str, Any]) -> dict[str, Any]:
    if given["accelerator"] == "cpu":
        ask_for_the_cpu()
    if torch.cuda.is_available():
        return {}
    ours: dict[str, Any] = {"accelerator": "cpu", "devices": 1}
    if given["accelerator"] != "auto":
        replaced("accelerator", given["accelerator"], "cpu", "since this host has no GPU")
    if given.get("sync_batchnorm"):
        ours["sync_batchnorm"] = replaced("sync_batchnorm", True, False, "since it needs GPUs")
    return ours


def _strategy(pl: Any, given: dict[str, Any]) -> dict[str, Any]:
    strategy, ours = given["strategy"], {}
    if isinstance(strategy, str) and strategy.startswith(_STARTS_PROCESSES):
        name = "ddp" + next(strategy.removeprefix(each) for each in _STARTS_PROCESSES if strategy.startswith(each))
        strategy = replaced("strategy", strategy, name, "since the job starts the processes")
    elif world_size() > 1 and (strategy == "auto" or _is_single(pl, strategy)):
        # A script that has not chosen DDP may have layers that a step does not use, as a GAN does.
        name = strategy if isinstance(strategy, str) else "single_device"
        strategy = replaced("strategy", name, "ddp_find_unused_parameters_true", _REASON)
    elif getattr(strategy, "_start_method", "popen") != "popen":
        strategy._start_method = replaced("start_method", strategy._start_method, "popen", _REASON)
    if not torch.cuda.is_available():
        strategy = _sharding_on_cpus(pl, strategy)
    if world_size() > 1:
        # Scripts for SageMaker often bring one that reads its variables by hand.
        plugins = given.get("plugins") or []
        plugins = plugins if isinstance(plugins, list | tuple) else [plugins]
        environments = import_module(f"{pl.__name__}.plugins.environments")
        ours["plugins"] = [each for each in plugins if not isinstance(each, environments.ClusterEnvironment)]
        ours["plugins"].append(environments.TorchElasticEnvironment())
        if isinstance(strategy, pl.strategies.ParallelStrategy):
            strategy.cluster_environment = strategy.parallel_devices = None
    return ours | {"strategy": strategy}


def _is_single(pl: Any, strategy: Any) -> bool:
    return strategy == "single_device" or isinstance(strategy, pl.strategies.SingleDeviceStrategy)


def _sharding_on_cpus(pl: Any, strategy: Any) -> Any:
    """Lightning refuses FSDP without a GPU, though torch can do it, and a local run should rehearse it."""
    fsdp = pl.strategies.FSDPStrategy
    if strategy in ("fsdp", "fsdp_cpu_offload"):
        strategy = fsdp()
    if isinstance(strategy, fsdp):
        fsdp_on_cpus.allow()
        # It refuses only this very class.
        strategy.__class__ = type(type(strategy).__name__, (type(strategy),), {})
    return strategy


def replicate_with_frozen(pl: Any, trainer: Any, replicate: Any, model: Any) -> Any:
    """DDP averages only what requires a gradient now, and a callback for fine-tuning thaws more."""
    thaws = any(isinstance(each, pl.callbacks.BaseFinetuning) for each in trainer.callbacks)
    frozen = [each for each in model.parameters() if thaws and not each.requires_grad and each.is_floating_point()]
    if frozen:
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True
    for each in frozen:
        each.requires_grad_(True)
    replica = replicate(model)
    for each in frozen:
        each.requires_grad_(False)
    return replica
