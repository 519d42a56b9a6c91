"""SSD300 v1.1: a ResNet cut after its third stage, five more blocks, and two convolutions on each of the six maps."""

from __future__ import annotations

import torch
from torch import nn
from torchvision import models

from detection.backbones import load_backbone
from detection.ssd_boxes import FEATURE_MAPS

_MAP_CHANNELS = {"resnet18": (256, 512, 512, 256, 256, 128), "resnet34": (256, 512, 512, 256, 256, 256)}
_BOTTLENECK_MAP_CHANNELS = (1024, 512, 512, 256, 256, 256)
# Middle width, stride and padding.
_BLOCKS = ((256, 2, 1), (256, 2, 1), (128, 2, 1), (128, 1, 0), (128, 1, 0))


class SSD300(nn.Module):
    """From uint8 images (N x 3 x 300 x 300) to float32 offsets (N x 4 x 8732) and logits (N x classes x 8732)."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, backbone: str, categories: int, backbone_weights: str) -> None:
        super().__init__()
        channels = _MAP_CHANNELS.get(backbone, _BOTTLENECK_MAP_CHANNELS)
        self.classes = categories + 1
        self.trunk = _trunk(backbone, backbone_weights)
        self.blocks = nn.ModuleList(
            _block(channels[index], channels[index + 1], *block) for index, block in enumerate(_BLOCKS)
        )
        self.offset_heads = _heads(channels, 4)
        self.class_heads = _heads(channels, self.classes)
        for part in (self.blocks, self.offset_heads, self.class_heads):
            for parameter in part.parameters():
                if parameter.dim() > 1:
                    nn.init.xavier_uniform_(parameter)
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        maps = [self.trunk(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        return _predict(self.offset_heads, maps, 4), _predict(self.class_heads, maps, self.classes)


def _trunk(name: str, weights: str) -> nn.Sequential:
    resnet = models.get_model(name)
    if weights != "random":
        load_backbone(resnet, name, weights)
    for layer in resnet.layer3[0].modules():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (1, 1)  # keeps the first map at 38 x 38
    stem = [resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool]
    return nn.Sequential(*stem, resnet.layer1, resnet.layer2, resnet.layer3)


def _block(inputs: int, outputs: int, middle: int, stride: int, padding: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, middle, 1, bias=False),
        nn.BatchNorm2d(middle),
        nn.ReLU(inplace=True),
        nn.Conv2d(middle, outputs, 3, stride, padding, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def _heads(channels: tuple[int, ...], values: int) -> nn.ModuleList:
    return nn.ModuleList(
        nn.Conv2d(inputs, values * len(each.shapes), 3, padding=1)
        for inputs, each in zip(channels, FEATURE_MAPS, strict=True)
    )


def _predict(heads: nn.ModuleList, maps: list[torch.Tensor], values: int) -> torch.Tensor:
    # A head's channels are value by shape, so this leaves each map's boxes in shape, row, column order.
    outputs = [head(each).reshape(len(each), values, -1) for head, each in zip(heads, maps, strict=True)]
    return torch.cat(outputs, dim=2).float()
