"""From a COCO sample to what SSD300 takes. Images stay uint8 until the model normalises them."""

from __future__ import annotations

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from detection.coco import Sample
from detection.ssd_boxes import IMAGE_SIZE, DefaultBoxes


class TrainingInput:
    """The image, and the offsets and labels of the default boxes."""

    def __init__(self, augment: bool = True) -> None:
        self._augment = augment
        self._default_boxes = DefaultBoxes()
        self._crop_and_flip = v2.Compose([v2.RandomIoUCrop(), v2.RandomHorizontalFlip()])
        self._jitter = v2.ColorJitter(brightness=0.125, contrast=0.5, saturation=0.5, hue=0.05)

    def __call__(self, sample: Sample) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        image, boxes = sample.image, sample.boxes
        if self._augment:
            tagged = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(image.height, image.width))
            image, tagged = self._crop_and_flip(image, tagged)
            boxes = tagged.as_subclass(torch.Tensor)
        boxes = boxes / torch.tensor(image.size * 2)
        # The crop shrinks the boxes whose centre it leaves out to nothing.
        kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        image = _resize(image)
        if self._augment:
            image = self._jitter(image)
        return v2.functional.pil_to_tensor(image), *self._default_boxes.encode(boxes[kept], sample.labels[kept])


def evaluation_input(sample: Sample) -> tuple[torch.Tensor, int, torch.Tensor]:
    """The image, its id, and the factors that take a box back to the original's pixels."""
    return v2.functional.pil_to_tensor(_resize(sample.image)), sample.image_id, torch.tensor(sample.image.size * 2)


def _resize(image: Image.Image) -> Image.Image:
    return image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
