"""ResNets for both detectors, and where their ImageNet weights come from."""

from __future__ import annotations

from pathlib import Path

import torch
from torchvision import models

from common.errors import DataError

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
WEIGHTS_HELP = "imagenet (torchvision's download), hf://OWNER/MODEL, a .pth or .safetensors file, or random"


def load_backbone(resnet: models.ResNet, name: str, source: str) -> None:
    """Fills `resnet`, which is the architecture `name`, from a source that WEIGHTS_HELP describes."""
    try:
        weights = _read(name, source)
    except Exception as error:  # each reader has errors of its own, and few of them name the file
        raise DataError(
            f"The backbone's weights could not be read from {source}: {error}. Without a network, put them in an "
            f"input channel. The choices are {WEIGHTS_HELP}."
        ) from error
    # The classifier is cut off, and only some files count batches.
    wanted = {key: value for key, value in resnet.state_dict().items() if _is_needed(key)}
    given = {key: value for key, value in weights.items() if _is_needed(key)}
    for key in [*wanted, *given]:
        if key not in wanted or key not in given or wanted[key].shape != given[key].shape:
            raise DataError(f"{source} does not hold the weights of a {name}: they differ at {key}.")
    resnet.load_state_dict(given, strict=False)


def _is_needed(key: str) -> bool:
    return not key.startswith("fc.") and not key.endswith("num_batches_tracked")


def _read(name: str, source: str) -> dict[str, torch.Tensor]:
    if source == "imagenet":
        # Both recipes were tuned on these, not on the later V2 weights.
        return models.get_model_weights(name)["IMAGENET1K_V1"].get_state_dict(progress=False, check_hash=True)
    if source.startswith("hf://"):
        from huggingface_hub import hf_hub_download

        source = hf_hub_download(source.removeprefix("hf://"), "model.safetensors")
    if Path(source).suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(source)
    return torch.load(source, map_location="cpu", weights_only=True)
