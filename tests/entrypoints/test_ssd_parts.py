import math
import random

import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from torchvision import models

from common.errors import DataError
from detection.backbones import RESNETS
from detection.coco import Sample
from detection.ssd_boxes import DefaultBoxes
from detection.ssd_inputs import TrainingInput, choose_crop
from detection.ssd_loss import multibox_loss
from detection.ssd_model import SSD300

BOXES = DefaultBoxes()


def decode_targets(offsets, labels):
    return BOXES.decode(offsets, 20.0 * torch.nn.functional.one_hot(labels, 4).T)


@pytest.mark.parametrize(
    ("index", "pixels"),
    [
        (0, (4, 4, 21, 21)),
        (1, (12, 4, 21, 21)),
        (38, (4, 12, 21, 21)),
        (38 * 38, (4, 4, 30.741, 30.741)),
        (2 * 38 * 38, (4, 4, 29.698, 14.849)),
        (3 * 38 * 38, (4, 4, 14.849, 29.698)),
        (5776 + 4 * 19 * 19, (8, 8, 77.942, 25.981)),
        (8731, (150, 150, 184.555, 300)),
    ],
)
def test_default_boxes_go_by_shape_then_row_then_column(index, pixels):
    assert len(BOXES.centred) == 8732
    assert (BOXES.centred[index] * 300).tolist() == pytest.approx(pixels, abs=1e-3)


def test_offsets_are_in_tenths_and_fifths():
    offsets, labels = BOXES.encode(torch.tensor([[25.5, 19.5, 286.5, 299.5]]) / 300, torch.tensor([3]))
    assert labels[8728] == 3
    assert offsets[:, 8728].tolist() == pytest.approx([60 / 261, 95 / 261, 0, 5 * math.log(280 / 261)], abs=1e-4)


def test_decoding_undoes_encoding_even_for_an_object_that_overlaps_no_box_by_half():
    boxes = torch.tensor([[0.1, 0.2, 0.6, 0.9], [0.8, 0.8, 0.81, 0.82], [0.12, 0.2, 0.7, 0.7]])
    offsets, labels = BOXES.encode(boxes, torch.tensor([1, 2, 3]))
    assert (labels == 2).sum() == 1 < (labels == 1).sum()
    found = decode_targets(offsets, labels)
    torch.testing.assert_close(found["boxes"][found["labels"].argsort()], boxes)


def test_decoding_keeps_at_most_200_and_nothing_unlikely():
    logits = torch.randn(9, 8732, generator=torch.Generator().manual_seed(0))
    assert len(BOXES.decode(torch.zeros(4, 8732), logits)["boxes"]) == 200
    assert len(BOXES.decode(torch.zeros(4, 8732), torch.zeros(81, 8732))["boxes"]) == 0


def test_loss_takes_the_three_hardest_negatives_for_each_positive():
    logits = torch.zeros(2, 2, 7)
    logits[:, 1] = torch.tensor([-9.0, 1, 4, -1, 3, 2, 0])
    labels = torch.zeros(2, 7, dtype=torch.int64)
    labels[0, 0] = 1
    loss = multibox_loss(torch.full((2, 4, 7), 2.0), logits, torch.zeros(2, 4, 7), labels)
    first_image = 4 * 1.5 + sum(math.log1p(math.exp(margin)) for margin in (9, 4, 3, 2))
    assert loss.item() == pytest.approx((first_image + 0) / 2)


def test_loss_is_per_positive():
    labels = torch.tensor([[1, 1] + [0] * 20])
    loss = multibox_loss(torch.zeros(1, 4, 22), torch.zeros(1, 2, 22), torch.zeros(1, 4, 22), labels)
    assert loss.item() == pytest.approx(8 * math.log(2) / 2)


def test_boxes_follow_the_image_through_crops_and_flips():
    image = Image.new("RGB", (200, 120))
    ImageDraw.Draw(image).rectangle((20, 30, 89, 79), fill="white")
    sample = Sample(1, image, torch.tensor([[20.0, 30, 90, 80]]), torch.tensor([2]), None)
    prepare, seen = TrainingInput(), set()
    for seed in range(12):
        torch.manual_seed(seed)
        random.seed(seed)
        pixels, offsets, labels = prepare(sample)
        rows, columns = (pixels[0] > pixels[0].min() / 2 + pixels[0].max() / 2).nonzero().T.tolist()
        bright = (min(columns), min(rows), max(columns) + 1, max(rows) + 1)
        assert (decode_targets(offsets, labels)["boxes"] * 300).tolist() == [pytest.approx(bright, abs=2)]
        seen.add(bright)
    assert len(seen) > 6


def test_a_crop_keeps_to_its_limits_and_to_the_objects_centred_in_it():
    torch.manual_seed(0)
    random.seed(0)
    boxes, kept_sets = torch.tensor([[0.0, 0, 0.2, 0.2], [0.5, 0.5, 0.9, 0.9]]), set()
    for _ in range(200):
        crop, kept = choose_crop(boxes)
        left, top, right, bottom = crop.tolist()
        assert min(left, top) >= 0 and max(right, bottom) <= 1
        assert min(right - left, bottom - top) >= max(0.3, (right - left) / 2, (bottom - top) / 2)
        assert kept.tolist() == [left < centre < right and top < centre < bottom for centre in (0.1, 0.7)]
        kept_sets.add(tuple(kept.tolist()))
    assert kept_sets == {(True, True), (True, False), (False, True)}


def test_colour_jitter_varies_a_colour_and_leaves_grey_grey():
    random.seed(0)
    image = Image.new("RGB", (20, 20), (90, 90, 90))
    grey = Sample(1, image, torch.tensor([[0.0, 0, 20, 20]]), torch.tensor([1]), None)
    red = Sample(1, Image.new("RGB", (20, 20), (180, 60, 60)), grey.boxes, grey.labels, None)
    prepare = TrainingInput()
    greys, reds = (torch.stack([prepare(each)[0][:, 0, 0] for _ in range(12)]).int() for each in (grey, red))
    assert (greys.amax(1) - greys.amin(1)).max() <= 1 < greys.max() - greys.min()
    assert (reds.argmax(1) == 0).all()
    assert (reds[:, 1] > reds[:, 2]).any() and (reds[:, 1] < reds[:, 2]).any()


@pytest.mark.parametrize("backbone", RESNETS)
def test_every_backbone_predicts_for_every_default_box(backbone):
    with torch.device("meta"):
        offsets, logits = SSD300(backbone, 80, "random").eval()(torch.empty(2, 3, 300, 300, dtype=torch.uint8))
    assert (offsets.shape, logits.shape) == ((2, 4, 8732), (2, 81, 8732))


def test_outputs_are_in_the_order_of_the_default_boxes():
    model = SSD300("resnet18", 1, "random").eval()
    cells = (torch.arange(38) + 0.5) * 8
    planes = [cells.expand(38, 38)] * 4 + [cells[:, None].expand(38, 38)] * 4
    planes += [torch.full((38, 38), side) for side in (21, 30.741, 29.698, 14.849, 21, 30.741, 14.849, 29.698)]
    model.offset_heads[0].register_forward_hook(lambda *_: torch.stack(planes)[None])
    with torch.no_grad():
        offsets, _ = model(torch.zeros(1, 3, 300, 300, dtype=torch.uint8))
    torch.testing.assert_close(offsets[0, :, :5776].T, BOXES.centred[:5776] * 300, atol=1e-3, rtol=0)


def test_backbone_weights_load_from_a_file_or_are_refused_by_name(tmp_path):
    weights = models.resnet18(num_classes=7).state_dict()
    torch.save(weights, tmp_path / "weights.pth")
    save_file(weights, tmp_path / "weights.safetensors")
    for name in ("weights.pth", "weights.safetensors"):
        assert torch.equal(SSD300("resnet18", 1, str(tmp_path / name)).trunk[0].weight, weights["conv1.weight"])
    with pytest.raises(DataError, match=r"weights\.pth does not hold the weights of a resnet34"):
        SSD300("resnet34", 1, str(tmp_path / "weights.pth"))
    with pytest.raises(DataError, match=r"absent\.pth.*input channel"):
        SSD300("resnet18", 1, str(tmp_path / "absent.pth"))
    (tmp_path / "cut.pth").write_bytes((tmp_path / "weights.pth").read_bytes()[:999])
    with pytest.raises(DataError, match=r"cut\.pth"):
        SSD300("resnet18", 1, str(tmp_path / "cut.pth"))
