"""The photos and the two datasets that the ImageNet benchmarks compare."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from torchvision import datasets, transforms

# The scripts import their modules from their own folder.
sys.path.append(str(Path(__file__).parents[1] / "entrypoints"))

from classification.crops import MEAN, STD, TrainingCrop
from classification.data import Images
from classification.folders import ImageFiles
from classification.generated import CLASSES, generated_jpeg

MOST_PHOTOS = 2000


@contextmanager
def photo_tree(folder: Path | None) -> Iterator[Path]:
    """A one-class ImageFolder tree of links to the JPEGs under `folder`, or of 100 generated ones."""
    with tempfile.TemporaryDirectory() as root:
        photos = Path(root, "photos")
        photos.mkdir()
        if folder:
            found = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
            if not found:
                sys.exit(f"{folder} holds no JPEG files.")
            for index, path in enumerate(found[:MOST_PHOTOS]):
                (photos / f"{index:04}.jpg").symlink_to(path.resolve())
        else:
            random = np.random.default_rng(0)
            for index in range(100):
                (photos / f"{index:04}.jpg").write_bytes(generated_jpeg(random, index % CLASSES, (500, 375)))
        yield Path(root)


def plain_dataset(tree: Path, size: int) -> datasets.ImageFolder:
    """What the usual ImageNet script does to each image."""
    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(tree, transforms.Compose([*steps, transforms.Normalize(MEAN, STD)]))


def our_dataset(tree: Path, size: int) -> Images:
    return Images(ImageFiles(tree), TrainingCrop(size))
