import io
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from classification.batches import Mix, Normalise, classification_loss
from classification.crops import MEAN, STD, CentreCrop, TrainingCrop, decode_box, resize
from classification.data import Images, training_set, validation_set
from classification.flags import parse_flags
from classification.folders import ImageFiles
from common.errors import DataError
from tests.support.image_trees import write_tree

CPU = torch.device("cpu")


def picture(width=200, height=150, grain=True):
    noise = np.random.default_rng(0).integers(256, size=(height, width, 3) if grain else (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height))


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def difference(one, other):
    assert (one.size, one.mode) == (other.size, other.mode)
    return np.abs(np.asarray(one, dtype=int) - np.asarray(other, dtype=int))


ENCODINGS = {
    "subsampled": encoded(picture()),
    "full colour": encoded(picture(), subsampling=0),
    "progressive": encoded(picture(), progressive=True),
    "restart markers": encoded(picture(), restart_marker_rows=1),
    "thumbnail of the same size": encoded(picture(), comment=encoded(picture(grain=False))),
    "grey": encoded(picture().convert("L")),
    "cmyk": encoded(picture().convert("CMYK")),
    "rgba png": encoded(picture().convert("RGBA"), "PNG"),
    "palette png": encoded(picture().convert("P"), "PNG"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_decoding_only_a_box_gives_the_pixels_of_a_whole_decode(encoding):
    whole = Image.open(io.BytesIO(ENCODINGS[encoding])).convert("RGB")
    for bottom in (*range(30, 50), 149, 150):
        box = (7, 9, 120, bottom)
        assert difference(decode_box(ENCODINGS[encoding], box, 224), whole.crop(box)).max() == 0


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_truncation_is_noticed_below_the_box_too(encoding):
    with pytest.raises(OSError, match="truncated"):
        decode_box(ENCODINGS[encoding][:-100], (0, 0, 20, 20), 224)


@pytest.mark.parametrize(("size", "shrink"), [(300, 1), (200, 2), (100, 4), (20, 8)])
def test_a_large_box_is_decoded_smaller_but_never_below_the_result(size, shrink):
    file, box = encoded(picture(803, 601, grain=False)), (160, 80, 640, 560)
    decoded = decode_box(file, box, size)
    assert decoded.size == (480 // shrink, 480 // shrink)
    assert difference(decoded, Image.open(io.BytesIO(file)).crop(box).reduce(shrink)).mean() < 2


@pytest.mark.parametrize("size", [(64, 48), (300, 300), (200, 150), (1, 1)])
def test_resizing_matches_pillow(size):
    assert difference(resize(picture(), *size), picture().resize(size, Image.Resampling.BILINEAR)).max() <= 1


@pytest.mark.parametrize("shape", [(500, 375), (333, 500), (75, 56)])
@pytest.mark.parametrize(("ratio", "shorter"), [(0.875, 256), (0.95, 235)])
def test_validation_follows_the_usual_protocol(shape, ratio, shorter):
    file = encoded(picture(*shape))
    usual = transforms.Compose([transforms.Resize(shorter), transforms.CenterCrop(224)])
    assert difference(CentreCrop(224, ratio)(file), usual(Image.open(io.BytesIO(file)))).max() <= 1


def test_training_draws_the_usual_crops_and_flips():
    file = ENCODINGS["subsampled"]
    usual = transforms.Compose([transforms.RandomResizedCrop(96), transforms.RandomHorizontalFlip()])
    for seed in range(12):
        torch.manual_seed(seed)
        ours = TrainingCrop(96)(file)
        torch.manual_seed(seed)
        assert difference(ours, usual(Image.open(io.BytesIO(file)))).max() <= 1


def test_randaugment_changes_the_crop_and_follows_the_seed():
    def crop(policy):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return TrainingCrop(64, policy)(ENCODINGS["subsampled"])

    assert difference(crop("rand-m6-mstd0.5-p1"), crop("rand-m6-mstd0.5-p1")).max() == 0
    assert difference(crop("rand-m6-mstd0.5-p1"), crop(None)).mean() > 1


@pytest.mark.skipif("CHECK_DATA" not in os.environ, reason="CHECK_DATA is not set")
def test_the_oddities_of_the_real_dataset_load():
    folder = Path(os.environ["CHECK_DATA"], "image_oddities")
    files = [path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg")]
    assert len(files) == 5
    for path in files:
        for crop in (TrainingCrop(224), TrainingCrop(16), CentreCrop(224, 0.875)):
            assert np.array(crop(path.read_bytes())).shape == (crop.size, crop.size, 3)


def test_files_and_labels_are_torchvisions_less_hidden_ones(tmp_path):
    train = write_tree(tmp_path) / "train"
    (train / "b" / "deeper").mkdir()
    (train / "b" / "deeper" / "ü.PNG").write_bytes(ENCODINGS["rgba png"])
    (train / "b" / "notes.txt").touch()
    expected = datasets.ImageFolder(train).samples
    (train / ".ipynb_checkpoints").mkdir()
    (train / "a" / "._0.JPEG").touch()
    files = ImageFiles(train)
    assert [(files.name(index), label) for index, label in enumerate(files.labels)] == expected


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([], "val does not exist; {root} holds nothing"),
        (["ILSVRC"], "val does not exist; {root} holds ILSVRC"),
        (["train/a", "val"], "{root}/val holds no class folders"),
        (["train/a", "val/a"], "the class folder {root}/val/a holds no images"),
        (["train/a", "train/b", "val/a", "val/c"], "differ (only in train/: b; only in val/: c)"),
    ],
)
def test_a_wrong_tree_is_explained(tmp_path, folders, message):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    with pytest.raises((FileNotFoundError, DataError), match=re.escape(message.format(root=tmp_path))):
        validation_set(tmp_path, parse_flags([]))


@pytest.mark.parametrize("content", [ENCODINGS["subsampled"][:-100], ENCODINGS["subsampled"][:100], b"", b"<html>"])
def test_a_bad_image_is_named_and_fails_or_is_skipped(tmp_path, content, capsys):
    bad = write_tree(tmp_path) / "train" / "a" / "1.JPEG"
    bad.write_bytes(content)
    with pytest.raises(DataError, match=f"cannot decode {bad}.*--bad-images skip"):
        training_set(tmp_path, parse_flags([]))[1]
    lenient = training_set(tmp_path, parse_flags(["--bad-images", "skip", "--train-size", "8"]))
    assert [lenient[index][2] for index in range(3)] == [False, True, False]
    assert capsys.readouterr().out.count(f"Skipped: cannot decode {bad}") == 1


def test_skipping_gives_up_on_a_dataset_of_bad_images(tmp_path):
    for path in write_tree(tmp_path).rglob("*.JPEG"):
        path.write_bytes(b"")
    with pytest.raises(DataError, match="nor the 20 files before it"):
        Images(ImageFiles(tmp_path / "val"), CentreCrop(8, 1), skip_bad=True)[0]


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_normalising_on_the_device_equals_the_float_pipeline(layout):
    pixels = torch.from_numpy(np.array(picture()))[None]
    images = Normalise(CPU, channels_last=layout == torch.channels_last)(pixels)
    torch.testing.assert_close(images[0], transforms.Normalize(MEAN, STD)(transforms.ToTensor()(picture())))
    assert images.is_contiguous(memory_format=layout)


@pytest.mark.parametrize(("mixup", "cutmix"), [(1.0, 0), (0, 1.0), (0.1, 1.0)])
def test_targets_are_mixed_in_the_same_shares_as_pixels_even_in_an_odd_batch(mixup, cutmix):
    torch.manual_seed(1)
    # Image i is all ones in channel i, so a channel's mean is the share that came from that image.
    images, targets = Mix(3, mixup=mixup, cutmix=cutmix)(
        torch.eye(3)[..., None, None].repeat(1, 1, 16, 16), torch.arange(3)
    )
    torch.testing.assert_close(images.mean((2, 3)), targets)
    assert targets.max() < 1


@pytest.mark.parametrize("targets", [torch.tensor([0]), torch.tensor([[1.0, 0.0]])])
def test_losses_match_values_worked_out_by_hand(targets):
    logits = torch.tensor([[3.0, 1.0]]).log()
    # Smoothed targets are .9 and .1. Softmax gives 3/4 and 1/4; sigmoids give 3/4 and 1/2.
    softmax = 0.9 * 0.28768 + 0.1 * 1.38629
    assert classification_loss(logits, targets, bce=False, smoothing=0.2) == pytest.approx(softmax, abs=1e-4)
    binary = (softmax + 0.69315) / 2
    assert classification_loss(logits, targets, bce=True, smoothing=0.2) == pytest.approx(binary, abs=1e-4)
