"""Made-up JPEGs, for trying the script without a dataset. A class is a colour, so there is something to learn."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageColor

CLASSES = 10


class GeneratedFiles:
    """Stands in for `ImageFiles`."""

    classes = tuple(f"hue-{label}" for label in range(CLASSES))

    def __init__(self, count: int, seed: int) -> None:
        self.labels = np.arange(count) % CLASSES
        self._seed = seed

    def name(self, index: int) -> str:
        return f"generated image {index}"

    def read(self, index: int) -> bytes:
        return generated_jpeg(np.random.default_rng([self._seed, index]), self.labels[index], (96, 72))


def generated_jpeg(random: np.random.Generator, label: int, size: tuple[int, int]) -> bytes:
    """Blobs and grain on the class's colour. At 500 x 375 it is about as large a file as an ImageNet photo."""
    colour = ImageColor.getrgb(f"hsv({360 * label // CLASSES},70%,70%)")
    blobs = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize(size)
    pixels = 0.7 * np.array(colour) + 0.3 * np.asarray(blobs) + random.normal(0, 14, (size[1], size[0], 1))
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92, subsampling=0)
    return file.getvalue()
