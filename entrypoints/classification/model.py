"""The network and its initial weights."""

from __future__ import annotations

import argparse
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torchvision import models

from classification.ghn import predict_weights
from common.errors import DataError
from launcher import runtime

HUB_PREFIX = "hf://"


def build_model(job: runtime.Job, args: argparse.Namespace, classes: int) -> nn.Module:
    """Ready to train: initialised, on the device, and wrapped."""
    net = create(args.arch, classes, args.test_size)
    for flag, size in (("--train-size", args.train_size), ("--test-size", args.test_size))[args.evaluate_only :]:
        _check_size(net, args.arch, flag, size)
    if not job.resuming:
        _initialise(job, args, net)
    torch.backends.cudnn.benchmark = True
    if args.channels_last:
        net.to(memory_format=torch.channels_last)
    model = job.wrap(net)
    return torch.compile(model, mode=args.compile) if args.compile else model  # type: ignore[return-value]


def create(arch: str, classes: int, size: int) -> nn.Module:
    options: dict[str, Any] = {}
    if arch in ("googlenet", "inception_v3"):
        # No auxiliary heads, and the input scaling that torchvision's weights expect.
        options = {"aux_logits": False, "transform_input": True, "init_weights": True}
    elif arch.startswith("vit_"):
        options = {"image_size": size}
    return models.get_model(arch, num_classes=classes, **options)


def _check_size(net: nn.Module, arch: str, flag: str, size: int) -> None:
    """Or a test size that the network cannot take would fail only after a whole epoch."""
    try:
        with torch.no_grad():
            net.eval()(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"{arch} cannot take images of {size} pixels a side. Change {flag}. ({error})") from error
    net.train()


def _initialise(job: runtime.Job, args: argparse.Namespace, net: nn.Module) -> None:
    """What rank 0 alone does here reaches the other ranks when the model is wrapped."""
    name, head = [each for each in net.named_modules() if isinstance(each[1], nn.Linear | nn.Conv2d)][-1]
    fresh = deepcopy(head.state_dict())
    if args.weights:
        _load_file(job, net, args.weights, spared=name if args.fresh_head else None)
    elif args.pretrained and job.is_main:
        _load_pretrained(net, args.arch, spared=name if args.fresh_head else None)
    elif args.ghn3 and job.is_main:
        predict_weights(net, args.ghn3, args.ghn3_noise)
    elif job.is_main:
        switched_off = "ghn3" in job.hyperparameters
        print("Starting from random weights" + (": GHN-3 is OFF, as `ghn3` is null here." if switched_off else "."))
    if args.fresh_head:
        head.load_state_dict(fresh)


def _load_file(job: runtime.Job, net: nn.Module, source: str, *, spared: str | None) -> None:
    """Every tensor must be there and fit, but for those of the module named `spared`."""
    if source.startswith(HUB_PREFIX):
        from huggingface_hub import hf_hub_download  # comes with timm

        source = hf_hub_download(source.removeprefix(HUB_PREFIX), "model.safetensors")
    missing: list[str] = []
    with net.register_load_state_dict_post_hook(lambda _, keys: missing.extend(keys.missing_keys)):
        try:
            job.load_weights(net, source, strict=not spared)
        except ValueError as error:
            raise DataError(f"{error} Check --weights and --arch; for other classes, add --fresh-head.") from error
    if unloaded := [key for key in missing if not key.startswith(f"{spared}.")]:
        raise DataError(f"{source} has no fitting {unloaded[0]}, so it is of another architecture. Check --arch.")


def _load_pretrained(net: nn.Module, arch: str, *, spared: str | None) -> None:
    try:
        published = models.get_model(arch, weights="DEFAULT", progress=False).state_dict()
    except OSError as error:
        raise OSError(
            f"could not download torchvision's weights for {arch}: {error}. Without a network, stage them and use "
            "--weights."
        ) from error
    own = net.state_dict()
    try:
        net.load_state_dict({key: own[key] if key.startswith(f"{spared}.") else published[key] for key in own})
    except RuntimeError as error:
        advice = "For other classes than ImageNet's 1,000, add --fresh-head."
        raise ValueError(f"torchvision's weights for {arch} do not fit. {advice} {error}") from error
    print(f"Starting from torchvision's weights for {arch}.")
