"""Fits TrainingArguments to the cluster and to the spec's `scaling`."""

from __future__ import annotations

import os
import sys
from functools import wraps
from typing import Any

import torch

from launcher.runtime.collective_timeout import collective_timeout
from launcher.runtime.cuda_start import ask_for_the_cpu
from launcher.runtime.frameworks import fsdp_on_cpus
from launcher.runtime.frameworks.batch_plan import BatchPlan
from launcher.runtime.frameworks.saying import replaced
from launcher.runtime.training.cluster import world_size


def adapt(module: Any) -> None:
    original = module.TrainingArguments.__post_init__
    # On several CPU ranks, transformers 4 loads its optimizer onto `cpu:0`, which torch does not know.
    torch.serialization.register_package(11, lambda _: None, lambda storage, to: storage if to == "cpu:0" else None)

    @wraps(original)
    def post_init(args: Any) -> None:
        if args.use_cpu or getattr(args, "no_cuda", False):
            ask_for_the_cpu()
        if args.ddp_timeout == module.TrainingArguments.ddp_timeout:
            args.ddp_timeout = round(collective_timeout().total_seconds())
        on_cpus = not torch.cuda.is_available()
        if on_cpus:
            _train_together_on_cpus(args)
        if args.deepspeed:
            # Its configuration is filled in here.
            prepare(args)
        original(args)
        if on_cpus and args.fsdp and world_size() > 1:
            from accelerate import DistributedType

            fsdp_on_cpus.allow()
            # Accelerate asks this only to allow FSDP, which it would drop in silence. The device stays the CPU.
            args.distributed_state.distributed_type = DistributedType.MULTI_GPU

    module.TrainingArguments.__post_init__ = post_init


def _train_together_on_cpus(args: Any) -> None:
    """Left to itself, Accelerate has each rank train alone."""
    if not args.deepspeed:
        args.use_cpu = True
        return
    from accelerate import PartialState

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    args.use_cpu, args.accelerator_config = False, {"use_configured_state": True}


def apply_plan(args: Any, plan: BatchPlan) -> None:
    values = {"per_device_train_batch_size": plan.device_batch, "gradient_accumulation_steps": plan.accumulation}
    for name, value in values.items():
        setattr(args, name, replaced(name, getattr(args, name), value, f"for a global batch of {plan.global_batch}"))
    if plan.lr is not None:
        args.learning_rate = replaced("learning_rate", args.learning_rate, plan.lr, "by `scaling`")


def prepare(args: Any) -> None:
    """Call it before the Trainer is made."""
    apply_plan(args, BatchPlan.of(args.per_device_train_batch_size, args.gradient_accumulation_steps))
    for name, reason in _TURNED_OFF.items():
        if getattr(args, name, False):
            setattr(args, name, replaced(name, True, False, reason))
    # Otherwise early stopping forgets its patience.
    args.restore_callback_states_from_checkpoint = True
    if args.ddp_find_unused_parameters is None and _is_reentrant(args):
        # For a PEFT model the Trainer would turn it on, and DDP cannot do both.
        args.ddp_find_unused_parameters = False
    if world_size() > 1:
        reason = "so that a token weighs the same on any number of ranks"
        args.average_tokens_across_devices = replaced(_AVERAGE, args.average_tokens_across_devices, True, reason)


def _is_reentrant(args: Any) -> bool:
    if not vars(args).get("gradient_checkpointing"):
        return False
    by_default = sys.modules["transformers"].__version__.startswith("4.")
    return (vars(args).get("gradient_checkpointing_kwargs") or {}).get("use_reentrant", by_default)


_AVERAGE = "average_tokens_across_devices"
_TURNED_OFF = {
    "enable_jit_checkpoint": "since launch saves on SIGTERM, at a step that all ranks agree on",
    "auto_find_batch_size": "since another batch would change the run",
    "ignore_data_skip": "since a resume goes on in mid-epoch without reading what it skips",
}
