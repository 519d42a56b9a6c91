"""One split of a dataset in COCO's 2017 layout, checked before training starts."""

from __future__ import annotations

import json
import os
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from faster_coco_eval.core import mask as rle
from PIL import Image
from torch.utils.data import Dataset

from common.errors import DataError

LAYOUT = "a folder that holds train2017/, val2017/ and annotations/instances_{train,val}2017.json"
# In pixels. A thinner box can round to zero size in float32 once it is flipped or scaled.
_THINNEST = 0.01


@dataclass(frozen=True)
class Sample:
    image_id: int
    image: Image.Image  # RGB
    boxes: torch.Tensor  # objects x 4: left, top, right, bottom, in pixels
    labels: torch.Tensor  # 1 to the number of categories; 0 is the background
    masks: torch.Tensor | None  # objects x height x width, uint8


def read_annotations(path: Path, *, masks: bool) -> dict[str, Any]:
    """The file's images, categories and annotations, with optional fields filled in and references checked."""
    try:
        content = json.loads(path.read_bytes())
        images = {image["id"]: _image(image) for image in content["images"]}
        categories = {category["id"]: category["name"] for category in content["categories"]}
        annotations = []
        for number, annotation in enumerate(content["annotations"], start=1):
            for key, known in (("image_id", images), ("category_id", categories)):
                if annotation[key] not in known:
                    raise ValueError(f"annotation {number} has the {key} {annotation[key]!r}, which is not listed")
            annotations.append(_annotation(annotation, number, images[annotation["image_id"]], masks))
    except FileNotFoundError:
        raise DataError(f"{path} does not exist. The data must be {LAYOUT}.") from None
    except KeyError as error:
        raise DataError(f"{path} is not a COCO instances file: an entry lacks the key {error}.") from None
    except (TypeError, ValueError) as error:
        raise DataError(f"{path} is not a COCO instances file: {error}.") from None
    return {
        "images": [images[key] for key in sorted(images)],
        "categories": [{"id": key, "name": categories[key]} for key in sorted(categories)],
        "annotations": annotations,
    }


def _image(image: dict[str, Any]) -> dict[str, Any]:
    return {key: kind(image[key]) for key, kind in (("id", int), ("file_name", str), ("width", int), ("height", int))}


def _annotation(annotation: dict[str, Any], number: int, image: dict[str, Any], masks: bool) -> dict[str, Any]:
    left, top, width, height = map(float, annotation["bbox"])
    kept = {
        "id": number,  # COCO's scoring takes the id 0 for "unmatched", and confuses repeated ids.
        "image_id": image["id"],
        "category_id": annotation["category_id"],
        "bbox": [left, top, width, height],
        "area": annotation.get("area", width * height),
        "iscrowd": int(annotation.get("iscrowd", 0)),
    }
    if masks:
        outline, size = annotation["segmentation"], [image["height"], image["width"]]
        if isinstance(outline, list):
            # Fewer than three points enclose nothing, and the mask library reads two points as a box.
            outline = [polygon for polygon in outline if len(polygon) >= 6]
        elif outline["size"] != size:
            raise ValueError(f"annotation {number} has a mask of {outline['size']} on an image of {size}")
        elif isinstance(outline["counts"], list) and sum(outline["counts"]) != size[0] * size[1]:
            raise ValueError(f"annotation {number} has run lengths that do not add up to its image of {size}")
        kept["segmentation"] = outline
    return kept


class Coco(Dataset):
    """The images of `root`/`split`2017, each passed through `prepare` as a Sample.

    The train split leaves out the images that have no usable object. The val split keeps every image, and has the
    `ground_truth` to score against.
    """

    def __init__(self, root: Path, split: str, prepare: Callable[[Sample], Any], *, masks: bool = False) -> None:
        self.folder = root / f"{split}2017"
        self.annotation_file = root / "annotations" / f"instances_{split}2017.json"
        self._prepare, self._masks = prepare, masks
        content = read_annotations(self.annotation_file, masks=masks)
        self.categories = content["categories"]
        self.ground_truth = content if split == "val" else {}
        self.left_out: Counter[str] = Counter()

        records = self._records(content, keep_empty=split == "val")
        if not any(record["boxes"] for record in records):
            needs = "a box and a mask" if masks else "a box"
            raise DataError(f"{self.annotation_file} has no image with a usable object. An object needs {needs}.")
        self._require_files([record["file_name"] for record in records])
        self.is_wide = [record["width"] >= record["height"] for record in records]
        # One buffer, because reference counting makes each loader worker copy the Python objects that it reads:
        # gigabytes for COCO's polygons.
        packed = [pickle.dumps(record) for record in records]
        self._offsets = np.cumsum([0, *map(len, packed)])
        self._buffer = b"".join(packed)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        record = pickle.loads(self._buffer[self._offsets[index] : self._offsets[index + 1]])
        image = self._open(record)
        boxes = torch.tensor(record["boxes"], dtype=torch.float32).reshape(-1, 4)
        labels = torch.tensor(record["labels"], dtype=torch.int64)
        masks = _draw_masks(record["outlines"], *image.size) if self._masks else None
        return self._prepare(Sample(record["id"], image, boxes, labels, masks))

    def __str__(self) -> str:
        left_out = ", ".join(f"{what}: {count}" for what, count in sorted(self.left_out.items()))
        return f"{self.folder}: {len(self)} images, {len(self.categories)} categories" + (
            f" (left out {left_out})" if left_out else ""
        )

    def require_categories_of(self, other: Coco) -> None:
        """Labels are places in the category list, so two splits must list the same ones."""
        if self.categories != other.categories:
            odd = [each for each in other.categories if each not in self.categories]
            odd += [each for each in self.categories if each not in other.categories]
            raise DataError(
                f"{self.annotation_file} and {other.annotation_file} list different categories: only one of them has "
                f"{odd[0]['name']!r} with the id {odd[0]['id']}. Give both the same list."
            )

    def write_categories(self, folder: Path) -> None:
        """What a model's labels mean: label 1 is the first entry."""
        (folder / "categories.json").write_text(json.dumps(self.categories, indent=2) + "\n", encoding="utf-8")

    def _records(self, content: dict[str, Any], keep_empty: bool) -> list[dict[str, Any]]:
        labels = {category["id"]: label for label, category in enumerate(self.categories, start=1)}
        records = {image["id"]: {**image, "boxes": [], "labels": [], "outlines": []} for image in content["images"]}
        for annotation in content["annotations"]:
            record = records[annotation["image_id"]]
            left, top, width, height = annotation["bbox"]
            box = [max(left, 0), max(top, 0), min(left + width, record["width"]), min(top + height, record["height"])]
            if annotation["iscrowd"]:
                self.left_out["crowd regions"] += 1
            elif not (box[2] - box[0] > _THINNEST and box[3] - box[1] > _THINNEST):
                self.left_out["zero-size boxes"] += 1
            elif self._masks and not annotation["segmentation"]:
                self.left_out["objects with no mask"] += 1
            else:
                record["boxes"].append(box)
                record["labels"].append(labels[annotation["category_id"]])
                record["outlines"].append(annotation.get("segmentation"))
        kept = [record for record in records.values() if record["boxes"] or keep_empty]
        self.left_out += Counter({"images with no object": len(records) - len(kept)})
        return kept

    def _require_files(self, names: list[str]) -> None:
        # One listing, because a look-up for each of 118,000 files takes minutes on a mounted bucket.
        listed = set(os.listdir(self.folder)) if self.folder.is_dir() else set()
        missing = [name for name in names if name not in listed and not (self.folder / name).is_file()]
        if missing:
            raise DataError(
                f"{self.folder / missing[0]} is missing ({len(missing)} of the {len(names)} images are). "
                f"Copy the images there, or remove them from {self.annotation_file}."
            )

    def _open(self, record: dict[str, Any]) -> Image.Image:
        path = self.folder / record["file_name"]
        try:
            with Image.open(path) as file:
                image = file.convert("RGB")
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error}. Replace it.") from None
        if image.size != (record["width"], record["height"]):
            raise DataError(
                f"{path} is {image.width}x{image.height}, but {self.annotation_file} describes it as "
                f"{record['width']}x{record['height']}. Resize the annotations along with the images."
            )
        return image


def _draw_masks(outlines: list[Any], width: int, height: int) -> torch.Tensor:
    masks = np.empty((len(outlines), height, width), dtype=np.uint8)
    for mask, outline in zip(masks, outlines, strict=True):
        mask[:] = rle.decode(rle.segmToRle(outline, width, height))
    return torch.from_numpy(masks)
