"""Small datasets in COCO's layout."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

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


def cached_resnet18():
    """The pretrained backbone of the learning checks, which tests cannot download."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors") or pytest.skip(
        "run `hf download timm/resnet18.a1_in1k model.safetensors` first"
    )


def run_here(script, folder, *arguments):
    """Runs a script's `main` in this process, as a new job in `folder`, which spares seconds of imports."""
    from launcher.runtime.training import start

    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder), patch("sys.argv", ["", *map(str, arguments)]), patch.object(start, "_started", None):
        script.main()
    return json.loads((folder / "output/summary.json").read_text())
