"""A small dataset of coloured shapes in COCO's layout, for runs that have no data."""

from __future__ import annotations

import atexit
import json
import math
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

# Category id: name, corners, colour. The ids have gaps, as COCO's do.
_SHAPES = {1: ("triangle", 3, (220, 50, 50)), 4: ("diamond", 4, (50, 200, 70)), 9: ("disc", 16, (60, 90, 230))}
_SIZES = ((128, 96), (128, 96), (96, 128))


def temporary_shapes() -> Path:
    """A copy for this process alone, so that no rank waits for another."""
    root = Path(tempfile.mkdtemp(prefix="shapes-"))
    atexit.register(shutil.rmtree, root)
    return write_shapes(root)


def write_shapes(root: Path, train: int = 32, val: int = 8) -> Path:
    """Writes the same files on every call."""
    (root / "annotations").mkdir(parents=True)
    for split, count in (("train", train), ("val", val)):
        folder = root / f"{split}2017"
        folder.mkdir()
        chance = random.Random(split)
        images: list[dict[str, object]] = []
        annotations: list[dict[str, object]] = []
        for image_id in range(1, count + 1):
            image = Image.new("RGB", chance.choice(_SIZES), (chance.randrange(90, 160),) * 3)
            for _ in range(chance.randint(1, 2)):
                annotations.append({"id": len(annotations) + 1, "image_id": image_id, **_draw_shape(image, chance)})
            name = f"{image_id:012d}.jpg"
            image.save(folder / name, quality=90)
            images.append({"id": image_id, "file_name": name, "width": image.width, "height": image.height})
        categories = [{"id": key, "name": shape[0]} for key, shape in _SHAPES.items()]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}2017.json").write_text(json.dumps(content), encoding="utf-8")
    return root


def _draw_shape(image: Image.Image, chance: random.Random) -> dict[str, Any]:
    category_id = chance.choice(list(_SHAPES))
    _, corners, colour = _SHAPES[category_id]
    radius = chance.randint(16, 30)
    x, y = (chance.randint(radius, side - radius) for side in image.size)
    angles = [2 * math.pi * corner / corners for corner in range(corners)]
    points = [(round(x + radius * math.sin(angle)), round(y - radius * math.cos(angle))) for angle in angles]
    ImageDraw.Draw(image).polygon(points, fill=colour)
    xs, ys = zip(*points, strict=True)
    return {
        "category_id": category_id,
        "bbox": [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)],
        "segmentation": [[value for point in points for value in point]],
        "area": corners * radius**2 * math.sin(2 * math.pi / corners) / 2,
        "iscrowd": 0,
    }
