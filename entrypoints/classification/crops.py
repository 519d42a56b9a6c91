"""From a file's bytes to a square of uint8 pixels: all the work that a loader worker does."""

from __future__ import annotations

import io
import struct

import torch
from PIL import Image
from torch.nn.functional import interpolate
from torchvision.transforms import RandomResizedCrop

AREA, ASPECT = [0.08, 1.0], [3 / 4, 4 / 3]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Box = tuple[int, int, int, int]  # left, top, right, bottom


class TrainingCrop:
    """A random resized crop, a flip, and RandAugment if a timm policy is given."""

    def __init__(self, size: int, policy: str | None = None) -> None:
        self.size = size
        self._augment = None
        if policy:
            from timm.data.auto_augment import rand_augment_transform  # importing timm takes seconds

            fill = tuple(round(255 * channel) for channel in MEAN)
            self._augment = rand_augment_transform(policy, {"img_mean": fill, "translate_const": int(0.45 * size)})

    def __call__(self, file: bytes) -> Image.Image:
        top, left, height, width = RandomResizedCrop.get_params(Image.open(io.BytesIO(file)), AREA, ASPECT)
        image = resize(decode_box(file, (left, top, left + width, top + height), self.size), self.size, self.size)
        if torch.rand(()) < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return self._augment(image) if self._augment else image


class CentreCrop:
    """The usual test protocol: scale the shorter side to `size / ratio`, and keep the central square."""

    def __init__(self, size: int, ratio: float) -> None:
        self.size = size
        self._shorter = int(size / ratio)

    def __call__(self, file: bytes) -> Image.Image:
        image = Image.open(io.BytesIO(file)).convert("RGB")
        width, height = (self._shorter * side // min(image.size) for side in image.size)
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        return resize(image, width, height).crop((left, top, left + self.size, top + self.size))


def decode_box(file: bytes, box: Box, size: int) -> Image.Image:
    """That part of the image in RGB. Of a JPEG it decodes no more than a result of `size` pixels a side needs."""
    stream = io.BytesIO(file)
    image: Image.Image = Image.open(stream)
    if image.format == "JPEG":
        left, top, right, bottom = box
        # The decoder can shrink by these factors as it goes, by leaving out the high frequencies.
        shrink = max(n for n in (1, 2, 4, 8) if n == 1 or n * size <= min(right - left, bottom - top))
        # A file without the end marker is decoded whole, so that it fails wherever the box falls.
        if file.endswith(b"\xff\xd9"):
            # Colour is interpolated between rows, so the box's last row depends on the next ones.
            image = _first_rows(file, stream.tell(), image.size, min(bottom + 2 * shrink, image.height))
        image.draft(None, (image.width // shrink, image.height // shrink))
        box = (left // shrink, top // shrink, right // shrink, bottom // shrink)
    image = image.crop(box)
    return image if image.mode == "RGB" else image.convert("RGB")


def _first_rows(jpeg: bytes, header_end: int, size: tuple[int, int], rows: int) -> Image.Image:
    """Lowers the height in the frame header, as Pillow has no way to ask for fewer rows."""
    width, height = size
    at = jpeg.rindex(struct.pack(">BHH", 8, height, width), 0, header_end) + 1
    return Image.open(io.BytesIO(jpeg[:at] + struct.pack(">H", rows) + jpeg[at + 2 :]))


def resize(image: Image.Image, width: int, height: int) -> Image.Image:
    """Pillow's bilinear filter, by torch's vectorised kernel. Both hold four bytes a pixel, so nothing is repacked."""
    pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    planes = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    resized = interpolate(planes, (height, width), mode="bilinear", antialias=True)
    return Image.frombytes("RGB", (width, height), resized.permute(0, 2, 3, 1).contiguous().numpy().data, "raw", "RGBX")
