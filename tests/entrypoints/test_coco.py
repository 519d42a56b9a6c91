import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from faster_coco_eval.core import mask as rle
from PIL import Image

from common.errors import DataError
from detection.coco import Coco
from detection.evaluator import Evaluator
from detection.generated import write_shapes
from tests.support.coco import check_data

ALONE = SimpleNamespace(is_main=True, gather=lambda value: [value])
WIDTH, HEIGHT = 40, 30


def rectangle(left, top, width, height):
    return [left, top, left + width, top, left + width, top + height, left, top + height]


def thing(image_id, box, category_id=3, **fields):
    return {"image_id": image_id, "category_id": category_id, "bbox": box, "segmentation": [rectangle(*box)], **fields}


def write(root, annotations, split="train", images=(1, 2), categories=(90, 3)):
    (root / f"{split}2017").mkdir()
    (root / "annotations").mkdir(exist_ok=True)
    for image_id in images:
        Image.new("L", (WIDTH, HEIGHT)).save(root / f"{split}2017/{image_id}.jpg")
    content = {
        "images": [{"id": key, "file_name": f"{key}.jpg", "width": WIDTH, "height": HEIGHT} for key in images],
        "categories": [{"id": key, "name": f"kind {key}"} for key in categories],
        "annotations": [{"id": 0, **each} for each in annotations],
    }
    (root / f"annotations/instances_{split}2017.json").write_text(json.dumps(content))
    return root


def read(root, split="train", masks=True):
    return Coco(root, split, lambda sample: sample, masks=masks)


def perfect_scores(val):
    evaluator = Evaluator(val.ground_truth, masks=True)
    for index in range(len(val)):
        sample = val[index]
        found = {"boxes": sample.boxes, "labels": sample.labels, "masks": sample.masks.bool()}
        evaluator.add(sample.image_id, {**found, "scores": torch.ones(len(sample.labels))})
    return evaluator.scores(ALONE)


def test_sparse_category_ids_become_labels_from_one(tmp_path):
    sample = read(write(tmp_path, [thing(1, [2, 3, 10, 5], 90), thing(1, [0, 0, 4, 4], 3)]))[0]
    assert sample.labels.tolist() == [2, 1]
    assert sample.boxes.tolist() == [[2, 3, 12, 8], [0, 0, 4, 4]]
    assert sample.image.mode == "RGB"


def test_image_ids_may_be_digits_in_quotes(tmp_path):
    assert read(write(tmp_path, [thing("2", [2, 3, 10, 5])], images=("1", "2")))[0].image_id == 2


def test_training_leaves_out_and_counts_what_it_cannot_learn_from(tmp_path):
    annotations = [
        thing(1, [30, -5, 20, 10]),
        thing(1, [5, 5, 0, 10]),
        thing(1, [50, 5, 10, 10]),
        thing(1, [5, 5, 9, 9], segmentation=[[5, 5, 9, 9]]),
        thing(2, [0, 0, 9, 9], iscrowd=1, segmentation={"size": [HEIGHT, WIDTH], "counts": [0, WIDTH * HEIGHT]}),
    ]
    train = read(write(tmp_path, annotations, images=(1, 2, 3)))
    assert len(train) == 1
    assert train[0].boxes.tolist() == [[30, 0, 40, 5]]
    assert "crowd regions: 1, images with no object: 2, objects with no mask: 1, zero-size boxes: 2" in str(train)
    assert len(read(tmp_path, masks=False)[0].boxes) == 2


def test_every_form_of_outline_gives_its_mask(tmp_path):
    wanted = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    wanted[:5, :2] = wanted[10:20, 2:3] = 1
    compressed = rle.encode(wanted)
    outlines = [
        [rectangle(0, 0, 2, 5), [1, 1, 30, 20], rectangle(2, 10, 1, 10)],
        {"size": [HEIGHT, WIDTH], "counts": [0, 5, 25, 5, 35, 10, WIDTH * HEIGHT - 80]},
        {"size": [HEIGHT, WIDTH], "counts": compressed["counts"].decode()},
    ]
    masks = read(write(tmp_path, [thing(1, [0, 0, 3, 20], segmentation=outline) for outline in outlines]))[0].masks
    assert masks.tolist() == [wanted.tolist()] * 3


def test_images_are_told_apart_by_shape(tmp_path):
    train = read(write_shapes(tmp_path))
    assert train.is_wide == [train[index].image.width > train[index].image.height for index in range(len(train))]
    assert len(set(train.is_wide)) == 2


def test_a_missing_image_is_named_before_training(tmp_path):
    write(tmp_path, [thing(1, [0, 0, 5, 5]), thing(2, [0, 0, 5, 5])])
    (tmp_path / "train2017/2.jpg").unlink()
    with pytest.raises(DataError, match=r"train2017/2\.jpg is missing \(1 of the 2"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), r"1\.jpg cannot be read"),
        (lambda path: Image.new("RGB", (20, 15)).save(path), r"1\.jpg is 20x15, but .* 40x30"),
    ],
)
def test_a_bad_image_is_named(tmp_path, spoil, message):
    spoil(write(tmp_path, [thing(1, [0, 0, 5, 5])]) / "train2017/1.jpg")
    with pytest.raises(DataError, match=message):
        read(tmp_path)[0]


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (thing(7, [0, 0, 5, 5]), "image_id 7, which is not listed"),
        (thing(1, [0, 0, 5, 5], category_id=4), "category_id 4, which is not listed"),
        ({"image_id": 1, "category_id": 3, "bbox": [0, 0, 5, 5]}, "lacks the key 'segmentation'"),
        (thing(1, [0, 0, 5, 5], segmentation={"size": [4, 4], "counts": [16]}), r"a mask of \[4, 4\]"),
        (thing(1, [0, 0, 5, 5], segmentation={"size": [HEIGHT, WIDTH], "counts": [9, 9999]}), "do not add up"),
        (thing(1, [0, 0, 5, 5], segmentation=[]), "needs a box and a mask"),
    ],
)
def test_bad_annotations_name_their_file(tmp_path, annotation, message):
    with pytest.raises(DataError, match=rf"instances_train2017\.json .*{message}"):
        read(write(tmp_path, [annotation]))


def test_an_absent_or_truncated_annotation_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"instances_train2017\.json does not exist.*val2017/"):
        read(tmp_path)
    file = write(tmp_path, []) / "annotations/instances_train2017.json"
    file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(DataError, match=r"instances_train2017\.json is not a COCO instances file"):
        read(tmp_path)


def test_splits_must_list_the_same_categories(tmp_path):
    train = read(write(tmp_path, [thing(1, [0, 0, 5, 5])]))
    val = read(write(tmp_path, [thing(1, [0, 0, 5, 5])], "val", categories=[3]), "val")
    with pytest.raises(DataError, match="'kind 90' with the id 90"):
        val.require_categories_of(train)


def test_the_truth_scores_one_whatever_its_ids(tmp_path):
    val = read(write(tmp_path, [thing(1, [2, 3, 10, 5], 90), thing(1, [20, 9, 6, 15])], "val"), "val")
    assert len(val) == 2
    scores = perfect_scores(val)
    assert (scores["box_ap"], scores["mask_ap"]) == pytest.approx((1, 1))
    assert "box_ap_large" not in scores


def test_an_object_with_no_outline_is_scored_as_missed(tmp_path):
    val = read(write(tmp_path, [thing(1, [2, 3, 10, 5], 90), thing(1, [9, 9, 6, 6], segmentation=[])], "val"), "val")
    assert perfect_scores(val)["mask_ap"] == pytest.approx(0.5)


def test_no_detections_score_zero(tmp_path):
    val = read(write(tmp_path, [thing(1, [2, 3, 10, 5])], "val"), "val")
    assert set(Evaluator(val.ground_truth, masks=True).scores(ALONE).values()) == {0}


def test_real_coco_loads_and_scores_one_against_itself():
    train, val = read(check_data("coco")), read(check_data("coco"), "val")
    assert (len(train), len(val), len(val.categories)) == (49, 50, 80)
    assert sum(len(train[index].masks) for index in range(len(train))) == 470 - 5
    scores = perfect_scores(val)
    assert (scores["box_ap50"], scores["mask_ap"]) == pytest.approx((1, 1))
