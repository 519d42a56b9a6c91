import gzip
import os
import shutil
from pathlib import Path

import pytest

import mnist
from tests.support.command import REPOSITORY, launch_json

SAMPLE = REPOSITORY / "job_specs" / "data" / "mnist-sample"
IMAGES = "train-images-idx3-ubyte"


def test_the_sample_is_balanced_and_its_splits_share_no_digit():
    train, test = mnist.read_split(SAMPLE, "train"), mnist.read_split(SAMPLE, "t10k")
    assert train.tensors[1].bincount().tolist() == [400] * 10
    assert test.tensors[1].bincount().tolist() == [100] * 10
    assert len({image.numpy().tobytes() for split in (train, test) for image in split.tensors[0]}) == 5000


def test_plain_files_are_found_at_any_depth(tmp_path):
    (tmp_path / "MNIST" / "raw").mkdir(parents=True)
    (tmp_path / "MNIST" / "raw" / IMAGES).write_bytes(gzip.decompress((SAMPLE / f"{IMAGES}.gz").read_bytes()))
    assert mnist.read_idx(tmp_path, "train-images", 3).equal(mnist.read_idx(SAMPLE, "train-images", 3))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-100],
        lambda data: b"",
        lambda data: gzip.compress(gzip.decompress(data)[:-1], 1),
        bytes.lower,
    ],
    ids=["cut", "empty", "cut-inside", "garbled"],
)
def test_a_bad_file_is_named(tmp_path, spoil):
    (tmp_path / f"{IMAGES}.gz").write_bytes(spoil((SAMPLE / f"{IMAGES}.gz").read_bytes()))
    with pytest.raises(ValueError, match=IMAGES):
        mnist.read_idx(tmp_path, "train-images", 3)


def test_missing_and_mismatched_files_are_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"inputs\.train"):
        mnist.read_split(tmp_path, "train")
    shutil.copy(SAMPLE / f"{IMAGES}.gz", tmp_path)
    shutil.copy(SAMPLE / "t10k-labels-idx1-ubyte.gz", tmp_path / "train-labels-idx1-ubyte.gz")
    with pytest.raises(ValueError, match="1000 labels"):
        mnist.read_split(tmp_path, "train")


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_the_whole_data_set_reaches_99_percent():
    if "CHECK_DATA" not in os.environ:
        pytest.skip("set CHECK_DATA to a folder that holds mnist/")
    settings = [
        f"inputs.train={Path(os.environ['CHECK_DATA'], 'mnist').absolute()}",
        "hyperparameters.epochs=5",
        "hyperparameters.log-interval=200",
        "checkpoints.every=5m",
    ]
    flags = [part for setting in settings for part in ("--set", setting)]
    job = launch_json("local", REPOSITORY / "job_specs" / "mnist.yaml", "--engine", "process", *flags, timeout=7000)
    print(job["metrics"])
    assert job["metrics"]["accuracy"] >= 0.99
