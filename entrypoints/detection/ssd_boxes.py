"""SSD300's 8,732 default boxes, and the way between objects and offsets from them. Coordinates run from 0 to 1."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torchvision.ops import batched_nms, box_convert, box_iou

IMAGE_SIZE = 300
_MATCH_IOU = 0.5
_CENTRE_UNIT, _SIZE_UNIT = 0.1, 0.2
_MIN_SCORE, _NMS_IOU, _MAX_DETECTIONS = 0.05, 0.5, 200


class FeatureMap(NamedTuple):
    cells: int  # along each side
    step: int  # this and the sizes are in pixels
    size: int
    next_size: int
    ratios: tuple[int, ...]

    @property
    def shapes(self) -> list[tuple[float, float]]:
        """The width and height of each box of a cell."""
        between = math.sqrt(self.size * self.next_size)
        shapes = [(self.size, self.size), (between, between)]
        for root in map(math.sqrt, self.ratios):
            shapes += [(self.size * root, self.size / root), (self.size / root, self.size * root)]
        return shapes


FEATURE_MAPS = (
    FeatureMap(38, 8, 21, 45, (2,)),
    FeatureMap(19, 16, 45, 99, (2, 3)),
    FeatureMap(10, 32, 99, 153, (2, 3)),
    FeatureMap(5, 64, 153, 207, (2, 3)),
    FeatureMap(3, 100, 207, 261, (2,)),
    FeatureMap(1, 300, 261, 315, (2,)),
)


class DefaultBoxes:
    """Ordered by map, shape, row and column, as the model's outputs are."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        boxes = [
            ((column + 0.5) * each.step, (row + 0.5) * each.step, width, height)
            for each in FEATURE_MAPS
            for width, height in each.shapes
            for row in range(each.cells)
            for column in range(each.cells)
        ]
        self.centred = (torch.tensor(boxes, device=device) / IMAGE_SIZE).clamp(0, 1)
        self.corners = box_convert(self.centred, "cxcywh", "xyxy")

    def encode(self, boxes: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The offsets (4 x 8732) and labels (8732, 0 for the background) that the model should give for objects."""
        if not len(boxes):
            return torch.zeros(4, len(self.centred)), torch.zeros(len(self.centred), dtype=torch.int64)
        overlaps = box_iou(boxes, self.corners)
        best_overlap, owner = overlaps.max(dim=0)
        matched = best_overlap > _MATCH_IOU
        # One at a time: where two objects claim one box, an indexed assignment would leave the winner undefined.
        for index, claimed in enumerate(overlaps.argmax(dim=1).tolist()):
            owner[claimed], matched[claimed] = index, True
        wanted = box_convert(boxes, "xyxy", "cxcywh")[owner]
        centres = (wanted[:, :2] - self.centred[:, :2]) / self.centred[:, 2:] / _CENTRE_UNIT
        sizes = (wanted[:, 2:] / self.centred[:, 2:]).log() / _SIZE_UNIT
        return torch.cat([centres, sizes], dim=1).T * matched, labels[owner] * matched

    def decode(self, offsets: torch.Tensor, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        """One image's `boxes`, `labels` and `scores`, best first, from the model's outputs."""
        centres = offsets[:2].T * _CENTRE_UNIT * self.centred[:, 2:] + self.centred[:, :2]
        sizes = (offsets[2:].T * _SIZE_UNIT).exp() * self.centred[:, 2:]
        corners = box_convert(torch.cat([centres, sizes], dim=1), "cxcywh", "xyxy").clamp(0, 1)
        scores, places = logits.softmax(dim=0)[1:].topk(_MAX_DETECTIONS, dim=1)
        likely = scores > _MIN_SCORE
        boxes, labels, scores = corners[places[likely]], likely.nonzero()[:, 0] + 1, scores[likely]
        kept = batched_nms(boxes, scores, labels, _NMS_IOU)[:_MAX_DETECTIONS]
        return {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}
