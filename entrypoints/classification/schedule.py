"""Learning-rate curves: given in epochs, and followed step by step."""

from __future__ import annotations

import argparse

from torch.optim import Optimizer

from launcher import runtime


def build_schedule(optimizer: Optimizer, args: argparse.Namespace, steps_per_epoch: int) -> runtime.Schedule:
    warmup = round(args.warmup_epochs * steps_per_epoch)
    if args.schedule == "cosine":
        peak = optimizer.param_groups[0]["lr"]
        if args.min_lr > peak:
            raise ValueError(f"--min-lr {args.min_lr} is above the learning rate of {peak}. Lower it.")
        curve = runtime.cosine(args.epochs * steps_per_epoch, floor=args.min_lr and args.min_lr / peak, start=warmup)
    else:
        every = range(args.decay_every, args.epochs, args.decay_every)
        drops = every if args.schedule == "step" else args.decay_epochs
        curve = runtime.step_decay([epoch * steps_per_epoch for epoch in drops], args.gamma)
    return runtime.Schedule(optimizer, curve, warmup=warmup)
