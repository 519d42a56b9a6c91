"""Lets the Trainer run DDP, FSDP and DeepSpeed without a GPU, so that a local run rehearses the cloud's.

Left to itself on CPUs, Accelerate has each rank train alone, or with `use_cpu` drops FSDP and DeepSpeed in silence.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from transformers import HfArgumentParser, Trainer

from common.options import boolean, optional


def parse_for_this_machine(parser: HfArgumentParser) -> tuple[Any, Any]:
    """The script's own options and the TrainingArguments, whose making starts the process group."""
    # The Trainer's own flag takes "True" for the name of a sharding strategy.
    parser.add_argument("--fsdp", type=optional(boolean), nargs="?", const=True, help="shard with FSDP2")
    if not torch.cuda.is_available():
        if parser.parse_known_args()[0].deepspeed:
            os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
            PartialState(backend="gloo")
            parser.set_defaults(accelerator_config='{"use_configured_state": true}', dataloader_pin_memory=False)
        else:
            parser.set_defaults(use_cpu=True)
    options, args = parser.parse_args_into_dataclasses()
    if args.fsdp and args.distributed_state.distributed_type == DistributedType.MULTI_CPU:
        # Accelerate asks this only to allow FSDP; the device stays the CPU.
        args.distributed_state.distributed_type = DistributedType.MULTI_GPU
    return options, args


def check_parallelism(trainer: Trainer, global_batch: int) -> None:
    """Refuses to train in another way than was asked for."""
    args = trainer.args
    if (args.fsdp and not trainer.is_fsdp_enabled) or (args.deepspeed and not trainer.is_deepspeed_enabled):
        raise ValueError(
            "The Trainer would ignore --fsdp or --deepspeed here. Give one of them only, leave out --use_cpu, "
            "and start the script with launch (distribution: ddp) or torchrun."
        )
    if args.world_size != (started := int(os.environ.get("WORLD_SIZE", 1))):
        raise ValueError(f"Each of the {started} ranks would train alone. Without GPUs, leave out --use_cpu False.")
    if global_batch and (batch := trainer.get_total_train_batch_size(args)) != global_batch:
        raise ValueError(
            f"The Trainer gives every rank equal work, so a step would take {batch} samples and not {global_batch}. "
            f"Make scaling.global_batch a multiple of scaling.device_batch x the processes ({args.world_size})."
        )
