"""From a COCO sample to what SSD300 takes. Images stay uint8 until the model normalises them.

torchvision's RandomIoUCrop and ColorJitter would take two thirds of a loader's time, and leave a GPU waiting.
"""

from __future__ import annotations

import math
import random

import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_iou
from torchvision.transforms.v2.functional import pil_to_tensor

from detection.coco import Sample
from detection.ssd_boxes import IMAGE_SIZE, DefaultBoxes

_MINIMUM_OVERLAPS = (None, 0.0, 0.1, 0.3, 0.5, 0.7, 0.9)  # None keeps the whole image
_CROP_TRIALS = 40
_LUMA = np.array([0.299, 0.587, 0.114])


class TrainingInput:
    """The image, and the offsets and labels of the default boxes."""

    def __init__(self, augment: bool = True) -> None:
        self._augment = augment
        self._default_boxes = DefaultBoxes()

    def __call__(self, sample: Sample) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        size = torch.tensor(sample.image.size * 2)
        boxes, labels = sample.boxes / size, sample.labels
        if not self._augment:
            return pil_to_tensor(_resize(sample.image)), *self._default_boxes.encode(boxes, labels)
        crop, kept = choose_crop(boxes)
        image = _jitter(_resize(sample.image, tuple((crop * size).tolist())))
        boxes = ((boxes[kept] - crop[:2].repeat(2)) / (crop[2:] - crop[:2]).repeat(2)).clamp(0, 1)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            boxes[:, [0, 2]] = 1 - boxes[:, [2, 0]]
        return pil_to_tensor(image), *self._default_boxes.encode(boxes, labels[kept])


def evaluation_input(sample: Sample) -> tuple[torch.Tensor, int, torch.Tensor]:
    """The image, its id, and the factors that take a box back to the original's pixels."""
    return pil_to_tensor(_resize(sample.image)), sample.image_id, torch.tensor(sample.image.size * 2)


def choose_crop(boxes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A crop's corners, from 0 to 1 as the boxes' are, and which boxes have their centre in it.

    One of those boxes overlaps the crop by at least a minimum that is drawn by chance.
    """
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    while (minimum := random.choice(_MINIMUM_OVERLAPS)) is not None:
        sides = torch.empty(_CROP_TRIALS, 2).uniform_(0.3, 1)
        starts = torch.rand(_CROP_TRIALS, 2) * (1 - sides)
        crops = torch.cat([starts, starts + sides], dim=1)
        inside = ((crops[:, None, :2] < centres) & (centres < crops[:, None, 2:])).all(dim=2)
        fitting = (inside & (box_iou(crops, boxes) >= minimum)).any(dim=1) & (sides.amax(1) <= 2 * sides.amin(1))
        if fitting.any():
            first = fitting.nonzero()[0, 0]
            return crops[first], inside[first]
    return torch.tensor([0.0, 0, 1, 1]), torch.ones(len(boxes), dtype=torch.bool)


def _resize(image: Image.Image, part: tuple[float, ...] | None = None) -> Image.Image:
    return image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR, box=part)  # type: ignore[arg-type]


def _jitter(image: Image.Image) -> Image.Image:
    """Hue, saturation, contrast and brightness as one colour matrix, and so in one pass over the pixels."""
    angle = 2 * math.pi * random.uniform(-0.05, 0.05)
    saturation, contrast, brightness = random.uniform(0.5, 1.5), random.uniform(0.5, 1.5), random.uniform(0.875, 1.125)
    same = np.eye(3)
    about_grey = np.cross(same, np.full(3, 1 / math.sqrt(3)))
    rotation = same + math.sin(angle) * about_grey + (1 - math.cos(angle)) * about_grey @ about_grey
    mixing = contrast * (saturation * same + (1 - saturation) * _LUMA) @ rotation
    matrix = brightness * np.column_stack([mixing, np.full(3, (1 - contrast) * 128)])
    return image.convert("RGB", tuple(matrix.flat))
