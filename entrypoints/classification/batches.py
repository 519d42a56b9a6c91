"""What happens to a batch on the device: normalising, mixing and the loss. None of it makes the host wait."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from classification.crops import MEAN, STD


class Normalise:
    """From uint8 N x H x W x 3 to a model's input, in one kernel. The pixels are channels-last as they come."""

    def __init__(self, device: torch.device, *, channels_last: bool) -> None:
        mean, std = torch.tensor([MEAN, STD], device=device)
        self._scale, self._shift = 1 / (255 * std), -mean / std
        self._channels_last = channels_last

    def __call__(self, pixels: Tensor) -> Tensor:
        images = torch.addcmul(self._shift, pixels, self._scale).permute(0, 3, 1, 2)
        return images if self._channels_last else images.contiguous()


class Mix:
    """Mixup or CutMix, with even odds if both are on. It draws from the generator that the loop seeds."""

    def __init__(self, classes: int, *, mixup: float, cutmix: float) -> None:
        kinds = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
        mixers = [kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds if alpha]
        self._mixer = v2.RandomChoice(mixers) if mixers else None

    def __call__(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self._mixer(images, labels) if self._mixer else (images, labels)


def classification_loss(logits: Tensor, targets: Tensor, *, bce: bool, smoothing: float) -> Tensor:
    """`targets` are labels, or mixed probabilities. BCE is averaged over classes too, as A3's rates assume."""
    if not bce:
        return F.cross_entropy(logits, targets, label_smoothing=smoothing)
    classes = logits.shape[1]
    if targets.ndim == 1:
        targets = F.one_hot(targets, classes).float()
    return F.binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / classes)
