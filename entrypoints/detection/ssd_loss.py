"""SSD's loss, with hard-negative mining."""

from __future__ import annotations

import torch
import torch.nn.functional as F

_NEGATIVES_PER_POSITIVE = 3


def multibox_loss(
    offsets: torch.Tensor, logits: torch.Tensor, wanted_offsets: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """The mean over the images of their loss per matched box. An image with no match adds zero."""
    positive = labels > 0
    positives = positive.sum(dim=1)
    misplacement = F.smooth_l1_loss(offsets, wanted_offsets, reduction="none").sum(dim=1)
    confusion = F.cross_entropy(logits, labels, reduction="none")
    # Ranks, not a top-k for each image, so that the host never waits for a count from the device.
    hardest_first = confusion.detach().masked_fill(positive, -1).argsort(dim=1, descending=True, stable=True)
    hard = hardest_first.argsort(dim=1) < _NEGATIVES_PER_POSITIVE * positives[:, None]
    totals = (misplacement * positive + confusion * (positive | hard)).sum(dim=1)
    return (totals / positives.clamp(min=1)).mean()
