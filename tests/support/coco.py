"""Small datasets in COCO's layout."""

import json
import os
import shutil
from pathlib import Path

import pytest

# Photos of train2017 whose eight objects are large enough to find at a low resolution.
FEW_PHOTOS = (12448, 173350, 562150)


def check_data(name):
    if "CHECK_DATA" not in os.environ:
        pytest.skip(f"CHECK_DATA must name a folder that holds {name}/")
    return Path(os.environ["CHECK_DATA"]) / name


def few_photos(root):
    """Real photos that serve as both splits, with only the categories that occur in them."""
    source = check_data("coco")
    content = json.loads((source / "annotations/instances_train2017.json").read_bytes())
    images = [image for image in content["images"] if image["id"] in FEW_PHOTOS]
    annotations = [each for each in content["annotations"] if each["image_id"] in FEW_PHOTOS]
    present = {each["category_id"] for each in annotations}
    categories = [each for each in content["categories"] if each["id"] in present]
    (root / "annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        (root / split).mkdir()
        for image in images:
            shutil.copyfile(source / "train2017" / image["file_name"], root / split / image["file_name"])
        subset = {"images": images, "annotations": annotations, "categories": categories}
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(subset))
    return root
