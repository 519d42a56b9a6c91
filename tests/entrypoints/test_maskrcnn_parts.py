import json

import pytest
import torch
from PIL import Image
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.ops import FrozenBatchNorm2d, masks_to_boxes

from detection.coco import Sample
from detection.maskrcnn_config import ConfigError, load_config
from detection.maskrcnn_model import Detector, training_input
from tests.support.command import REPOSITORY

TINY = REPOSITORY / "entrypoints/detection/configs/maskrcnn_tiny.yaml"


def test_pairs_replace_the_file_which_replaces_the_defaults(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("DTYPE: float16\nSOLVER:\n  STEPS: (120, 160)\n  WEIGHT_DECAY: 5e-4\n  MAX_ITER: 200\n")
    pairs = [
        "SOLVER.MAX_ITER",
        "300",
        "PER_EPOCH_EVAL",
        "true",
        "INPUT.MIN_SIZE_TRAIN",
        "[640, 800]",
        "MODEL.WEIGHT",
        "7",
    ]
    changed = {key: value for key, value in load_config(file, pairs).items() if value != load_config()[key]}
    assert changed == {
        "DTYPE": "float16",
        "SOLVER.STEPS": (120, 160),
        "SOLVER.WEIGHT_DECAY": 5e-4,
        "SOLVER.MAX_ITER": 300,
        "PER_EPOCH_EVAL": True,
        "INPUT.MIN_SIZE_TRAIN": (640, 800),
        "MODEL.WEIGHT": "7",
    }


def test_a_saved_config_reads_back(tmp_path):
    config = load_config(TINY, ["SOLVER.WEIGHT_DECAY", "1e-5"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_config(tmp_path / "config.json") == config


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["SOLVER.MAX_ITERS", "5"], "unknown key. Did you mean SOLVER.MAX_ITER?"),
        (["SOLVER.MAX_ITER", "0"], "'0' is not a whole number from 1 up"),
        (["SOLVER.MAX_ITER", "True"], "is not a whole number"),
        (["SOLVER.STEPS", "(1, x)"], "is not a list"),
        (["MODEL.RPN.ANCHOR_SIZES", "32,64"], "is not a list of 5"),
        (["MIN_BBOX_MAP", "37.7"], "is not a number from 0 to 1"),
        (["DTYPE", "half"], "is not one of float32"),
        (["DTYPE"], "KEY VALUE pairs"),
    ],
)
def test_a_wrong_setting_is_explained(pairs, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, pairs)


@pytest.mark.parametrize("text", ["SOLVER: {NOPE: 1}", "[1]", "a: [", None])
def test_a_wrong_file_is_named(tmp_path, text):
    if text:
        (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"config\.yaml"):
        load_config(tmp_path / "config.yaml")


def test_the_default_model_is_torchvisions_with_frozen_batch_norm_stem_and_first_stage():
    with torch.device("meta"):
        ours = Detector(load_config(), 80, "random")
        theirs = maskrcnn_resnet50_fpn(weights_backbone=None, num_classes=81)
    shapes = {key: value.shape for key, value in theirs.state_dict().items() if "num_batches" not in key}
    assert {key: value.shape for key, value in ours.state_dict().items()} == shapes
    assert {type(layer) for layer in ours.modules() if "BatchNorm" in type(layer).__name__} == {FrozenBatchNorm2d}
    frozen = {name.split(".")[2] for name, parameter in ours.named_parameters() if not parameter.requires_grad}
    assert frozen == {"conv1", "layer1"}


def test_boxes_keep_float32_precision_under_bfloat16():
    model = Detector(
        load_config(TINY, ["INPUT.MIN_SIZE_TEST", "32", "INPUT.MAX_SIZE_TEST", "1280"]), 3, "random"
    ).eval()
    anchors = []
    model.rpn.anchor_generator.register_forward_hook(lambda module, inputs, output: anchors.append(output[0]))
    image = torch.zeros(3, 32, 1280, dtype=torch.uint8)
    with torch.no_grad():
        model([image])
        with torch.autocast("cpu", torch.bfloat16):
            [found] = model([image])
    assert anchors[0].max() > 1280
    assert torch.equal(*anchors)
    assert {found[key].dtype for key in ("boxes", "scores", "masks")} == {torch.float32}


def test_a_flip_moves_the_image_the_box_and_the_mask_together():
    mask = torch.zeros(1, 10, 20, dtype=torch.uint8)
    mask[0, 2:5, 3:9] = 1
    image = Image.fromarray(mask[0].numpy()).convert("RGB")
    pixels, target = training_input(Sample(1, image, torch.tensor([[3.0, 2, 9, 5]]), torch.tensor([1]), mask), 1.0)
    assert target["boxes"].tolist() == [[11, 2, 17, 5]]
    assert masks_to_boxes(target["masks"]).tolist() == [[11, 2, 16, 4]]
    assert torch.equal(pixels[:1], target["masks"])
